"""Run the radio for as long as something else takes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from cotenant.base.errors import CotenantError
from cotenant.host.run import RunOptions, host_run
from cotenant.report.statistics import Statistics
from cotenant.scheduler.slots import Length, Records
from cotenant.sizer.policy import Policy
from cotenant.tenants.command import Command
from cotenant.tenants.joining import JoinInfo
from experiments.bench import Bench, RadioTotals, outcome_figures, radio_figures
from experiments.store import Figures


def logged(command: list[str], log: Path) -> list[str]:
    """Return ``command`` with all its output sent to ``log``, which starts empty."""
    log.write_text("")
    return ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *command]


def run_to_exit(bench: Bench, arguments: list[str], join_info: JoinInfo | None) -> Command:
    """Ctrl-C drains and ends it."""
    with closing(Command(arguments, join_info)) as command:
        while command.is_running:
            bench.supervisor.check_interrupt()
            time.sleep(0.1)
    return command


def beside(
    bench: Bench,
    policy: Policy,
    work: Callable[[dict[str, Statistics]], Any],
    phase: Callable[[], str],
    cancel: Callable[[], object] = bool,
) -> Figures:
    """Return the result of ``work``, and the radio's figures by ``phase``. If the radio ends first, call ``cancel``."""
    phases: dict[str, Statistics] = {}
    started, names = threading.Event(), [(0.0, "")]

    def keep(records: Records, counters: Counter[str]) -> None:
        if time.monotonic() - names[0][0] > 0.05:
            names[0] = (time.monotonic(), phase())
        if (name := names[0][1]) not in phases:
            phases[name] = RadioTotals(bench)
        phases[name].add(records, counters)
        if len(records):
            started.set()

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(lambda: started.wait(30) and work(phases))
        options = RunOptions(is_over=working.done)
        try:
            outcome = host_run(bench.supervisor, policy, bench.model, Length(), keep, None, options)
        finally:
            if has_ended_early := not working.done():
                cancel()
    bench.supervisor.check_interrupt()
    if has_ended_early:
        raise CotenantError(f"the radio ended early: {'; '.join(outcome.failures)}")
    radio = {name: radio_figures(each) for name, each in phases.items()}
    return {"result": working.result(), "radio": radio, **outcome_figures(outcome)}
