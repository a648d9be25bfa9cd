"""``cotenant exec``."""

import json
import os
import shlex
from contextlib import closing
from functools import partial
from typing import Annotated

import typer

from cotenant.cli import guests
from cotenant.cli.options import CountsOption, DeviceOption, JsonOption
from cotenant.cli.quiet import quiet_imports


def execute(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments, after --.")],
    load: guests.LoadOption = None,
    load_seconds: guests.LoadSecondsOption = None,
    throughput_pattern: guests.PatternOption = None,
    counts: CountsOption = None,
    write_counts: guests.WriteCountsOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a command as a co-tenant of the running host. Its output and exit status pass through."""
    with quiet_imports():
        from cotenant.cli.console import console, interruptible
        from cotenant.controller.cores import keep_to
        from cotenant.controller.door import Visit
        from cotenant.report.cotenants import cotenant_rows
        from cotenant.report.terminal import grid
        from cotenant.tenants.guest import Guest
        from cotenant.tenants.keeper import Keeper

    options = guests.read_options(
        command, load, load_seconds, throughput_pattern, counts, write_counts, is_quiet=as_json
    )
    assert options
    with interruptible() as interrupt, closing(Visit(shlex.join(command), device)) as visit:
        keep_to(os.sched_getaffinity(0) & set(visit.admission.cores) or os.sched_getaffinity(0))
        with closing(Keeper(partial(Guest, options, visit.admission), visit)) as keeper:
            keeper.run(interrupt)
    assert keeper.tenant
    figures = keeper.tenant.figures() | {"restarts": keeper.restarts}
    failures = keeper.tenant.failures() + keeper.failures
    if as_json:
        print(json.dumps({"cotenant": figures, "failures": failures}))
    else:
        console(stderr=True).print(grid([*cotenant_rows(figures), *(("Failed", each) for each in failures)]))
    status = 0 if figures["stopped"] and not interrupt.is_set() else figures["exit_status"]
    raise typer.Exit(status or int(bool(failures)))
