"""``cotenant run``."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cotenant.cli.options import (
    Backend,
    BackendOption,
    CellsOption,
    DeadlineOption,
    JsonOption,
    ScenarioArgument,
    SeedOption,
)
from cotenant.modes import Mode, Program


def run(
    scenario: ScenarioArgument = "typical",
    traffic: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A traffic trace. Several share the cells.")
    ] = None,
    mode: Annotated[Mode, typer.Option(help="How the GPU is shared.")] = Mode.FULL,
    backend: BackendOption = Backend.AUTO,
    cotenant: Annotated[
        Program | None, typer.Option(help="The built-in co-tenant, in place of the scenario's.")
    ] = None,
    slots: Annotated[int | None, typer.Option(help="Stop after this many slots.")] = None,
    work_slots: Annotated[int | None, typer.Option(help="Stop after this many slots with work.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this much radio time. [default: 10; 0.1 on the CPU]")
    ] = None,
    cells: CellsOption = None,
    deadline_us: DeadlineOption = None,
    tier: Annotated[int | None, typer.Option(help="Give the radio this many SMs in every slot.")] = None,
    seed: SeedOption = 0,
    out: Annotated[Path | None, typer.Option(help="The folder for the run record. [default: runs/<time>]")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the radio beside a co-tenant, and check its deadline."""
    from cotenant.cli import running, setup
    from cotenant.report.terminal import render_summary

    request = running.Request(mode, backend, cotenant, slots, work_slots, seconds, tier, out)
    job = setup.read_job(scenario, traffic or [], cells, deadline_us, seed)
    summary = running.execute(job, request, {"traffic": [str(path) for path in traffic or []], "seed": seed})
    if as_json:
        print(json.dumps(summary))
    else:
        setup.console().print(render_summary(summary))
    raise typer.Exit(1 if summary["failures"] else 0)
