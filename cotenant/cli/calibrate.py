"""``cotenant calibrate``."""

import json
import time
from dataclasses import asdict

from cotenant.cli.options import CellsOption, DeadlineOption, JsonOption, ScenarioArgument, SeedOption


def calibrate(
    scenario: ScenarioArgument = "typical",
    cells: CellsOption = None,
    deadline_us: DeadlineOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Fit this card's profile for a scenario's kinds of work."""
    from rich.table import Table

    from cotenant.cli import setup
    from cotenant.controller.supervisor import Supervisor

    start = time.monotonic()
    job = setup.read_job(scenario, (), cells, deadline_us, seed)
    gpu = setup.require_gpu("calibration")
    with setup.interruptible() as interrupt, Supervisor(gpu, job.workload, interrupt) as supervisor:
        profile = setup.calibrated_profile(supervisor, job.scenario.deadline_us, afresh=True)
    fits = {kind.key: profile.kinds[kind.key] for kind in supervisor.kinds}
    seconds = round(time.monotonic() - start, 1)
    if as_json:
        kinds = {key: asdict(fit) for key, fit in fits.items()}
        print(json.dumps({"gpu": gpu.name, "seconds": seconds, "profile": str(profile.path), "kinds": kinds}))
        return
    console = setup.console()
    for key, fit in fits.items():
        columns = ("", "Set-up µs", "Parallel SM·µs", "Serial µs", "Reserve µs", "Fit error")
        table = Table(*columns, title=key, title_justify="left", box=None)
        for name, terms in fit.curves.items():
            times = (terms.setup_us, terms.parallel_sm_us, terms.serial_us, terms.reserve_us)
            table.add_row(name, *(f"{value:.2f}" for value in times), f"{terms.median_error:.1%}")
        console.print(table, "")
    console.print(f"Calibrated {gpu.name} in {seconds:g} s. The profile is {profile.path}", soft_wrap=True)
