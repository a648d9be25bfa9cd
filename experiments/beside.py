"""Run the radio for as long as something else takes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cotenant.controller.policy import Policy
from cotenant.controller.slots import Length, Records
from cotenant.report.statistics import Statistics
from experiments.sharing import Bench

Figures = dict[str, Any]

_RADIO_KEYS = (
    "work_slots",
    "misses",
    "latency_us",
    "gpu_time_us",
    "tiers",
    "tier_changes",
    "held",
    "squeezed",
    "wrong",
)


def beside(
    bench: Bench, policy: Policy, work: Callable[[dict[str, Statistics]], Any], phase: Callable[[], str]
) -> Figures:
    """Return the result of ``work``, and the radio's figures by ``phase``."""
    phases: dict[str, Statistics] = {}
    started, names = threading.Event(), [(0.0, "")]

    def keep(records: Records, tally: Counter[str]) -> None:
        if time.monotonic() - names[0][0] > 0.05:
            names[0] = (time.monotonic(), phase())
        phases.setdefault(names[0][1], Statistics(bench.deadline_us)).add(records, tally)
        if len(records):
            started.set()

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(lambda: started.wait(30) and work(phases))
        outcome = bench.supervisor.run(policy, bench.model, Length(), keep, working.done)
    radio = {name: {key: each.figures()[key] for key in _RADIO_KEYS} for name, each in phases.items()}
    return {"result": working.result(), "radio": radio, "power": outcome.power, "failures": outcome.failures}
