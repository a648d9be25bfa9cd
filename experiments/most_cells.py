"""Check the most cells that ``plan`` predicts: ``python -m experiments.most_cells OUT.json [PART...]``.

From the predicted count, it adds cells while p99.9 holds the deadline, or removes them until it does. The radio is
sized by the planner's model, so nothing is calibrated.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cotenant.app.card import require_gpu
from cotenant.app.job import read_job
from cotenant.app.planning import find_planner
from cotenant.base.modes import Mode, Program
from cotenant.cli.console import interruptible
from cotenant.host.built_in import measure_baseline
from cotenant.host.child_radio import ChildRadio
from cotenant.host.supervisor import Supervisor
from cotenant.report.page.results import ALLOWED_MISS_RATE, HEADLINE_SLOTS
from cotenant.scenarios.scenario import MAX_CELLS
from cotenant.scheduler.slots import Length
from experiments.bench import Bench
from experiments.parts import entry_point, parse, parser_of
from experiments.store import Figures, Runs, measure_parts

SCENARIOS = {
    "memory": "memory",
    "massive": "massive",
    "pusch": str(Path(__file__).parent / "paper/pusch-every-slot.yml"),
}

_TRIES = 3  # near the limit, one stall of the host fails a run


def most_that_hold(start: int, holds: Callable[[int], bool]) -> int:
    """Return the count that ``holds`` while the next does not, found by steps from ``start``."""
    if holds(start):
        return next((cells - 1 for cells in range(start + 1, MAX_CELLS + 1) if not holds(cells)), MAX_CELLS)
    return next(filter(holds, range(start - 1, 0, -1)), 0)


def most_cells(scenario: str, work_slots: int) -> Runs:
    gpu, job, allowed = require_gpu("this experiment"), read_job(scenario), int(ALLOWED_MISS_RATE * work_slots)
    planner, _ = find_planner(job, job.workload.build(), gpu.name)
    capacity, (planned,) = planner.capacity(), planner.classes
    with interruptible() as interrupt, Supervisor(gpu, ChildRadio(job.workload), interrupt) as supervisor:
        flooder = measure_baseline(supervisor, Program.FLOODER)

        def holds(mode: Mode, tried: list[Figures], cells: int) -> bool:
            own = read_job(scenario, cells=cells)
            supervisor.radio.prepare(own.workload)
            model = planned.model(supervisor.radio.kinds)
            bench = Bench(supervisor, model, own, Length(work_slots=work_slots))
            for _ in range(_TRIES):
                run = bench.run(mode, flooder if mode == Mode.FULL else None, max_misses=allowed)
                tried.append({"cells": cells, **run})
                if run["radio"]["misses"] <= allowed:
                    return True
            return False

        for mode, predicted in ((Mode.FULL, capacity.max_cells), (Mode.RADIO_ONLY, capacity.dedicated_cells)):
            tried: list[Figures] = []
            measured = most_that_hold(max(predicted, 1), partial(holds, mode, tried))
            yield mode, {"predicted": predicted, "measured": measured, "tried": tried}


@entry_point
def main() -> None:
    arguments = parse(parser_of(__doc__, HEADLINE_SLOTS), SCENARIOS)
    parts = {name: partial(most_cells, SCENARIOS[name], arguments.work_slots) for name in arguments.parts}
    measure_parts(arguments.out, parts, work_slots=arguments.work_slots)


if __name__ == "__main__":
    main()
