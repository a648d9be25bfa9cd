"""Measure what sharing costs each side: ``python -m experiments.sharing OUT.json [PART...]``.

Each part makes its runs side by side, on one prepared radio and against one baseline.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cotenant.cli import setup
from cotenant.controller.policy import Policy
from cotenant.controller.run import Baseline, measure_baseline, run_timed
from cotenant.controller.slots import DONE, Length, Records
from cotenant.controller.supervisor import Point, Supervisor
from cotenant.modes import Mode, Program
from cotenant.report.statistics import Statistics, percentiles
from cotenant.sizer.model import LatencyModel
from experiments.parts import parse

Figures = dict[str, Any]

MEMORY_TIER = 56
SIDE_WORK_SLOTS = 5_000  # for points that are no headline


class Kept(Statistics):
    """Also keeps the record of every slot that ran."""

    def __init__(self, deadline_us: float) -> None:
        super().__init__(deadline_us)
        self._batches: list[Records] = []

    def add(self, records: Records, tally: Counter[str]) -> None:
        super().add(records, tally)
        self._batches.append(records[records["status"] == DONE])

    def ran(self) -> Records:
        return np.concatenate(self._batches)


@dataclass(frozen=True, slots=True)
class Bench:
    supervisor: Supervisor
    model: LatencyModel
    deadline_us: float
    work_slots: int

    def in_mode(self, mode: Mode) -> "Bench":
        """Prepare the radio for a mode. That is needed before and after those with flags."""
        return replace(self, model=setup.prepare_for(self.supervisor, mode, self.deadline_us))

    def run(self, mode: Mode, baseline: Baseline | None, tier: int | None = None, hold: bool = False) -> Figures:
        policy, kept = Policy(mode, self.deadline_us, tier=tier, always_hold=hold), Kept(self.deadline_us)
        outcome = run_timed(self.supervisor, policy, self.model, Length(work_slots=self.work_slots), baseline, kept.add)
        ran = kept.ran()
        parts = {name: percentiles(ran[name]) for name in ("critical_us", "late_us")}
        return kept.figures() | parts | asdict(outcome)


def _calibrated(supervisor: Supervisor, deadline_us: float, work_slots: int) -> Bench:
    model = setup.calibrated_profile(supervisor, deadline_us).model(supervisor.kinds)
    return Bench(supervisor, model, deadline_us, work_slots)


def switch_to(scenario: str, bench: Bench) -> Bench:
    """Give the same host another radio."""
    job = setup.read_job(scenario)
    bench.supervisor.prepare(job.workload)
    return _calibrated(bench.supervisor, job.scenario.deadline_us, bench.work_slots)


@contextmanager
def open_bench(scenario: str, work_slots: int) -> Iterator[Bench]:
    job = setup.read_job(scenario)
    with (
        setup.interruptible() as interrupt,
        Supervisor(setup.require_gpu("this experiment"), job.workload, interrupt) as supervisor,
    ):
        yield _calibrated(supervisor, job.scenario.deadline_us, work_slots)


def memory(work_slots: int) -> Figures:
    """``memory`` beside the flooder, in each mode."""
    with open_bench("memory", work_slots) as bench:
        flooder = measure_baseline(bench.supervisor, Program.FLOODER)
        side = replace(bench, work_slots=min(work_slots, SIDE_WORK_SLOTS))
        return {
            "radio-only": bench.run(Mode.RADIO_ONLY, None, MEMORY_TIER),
            "full": bench.run(Mode.FULL, flooder, MEMORY_TIER, hold=True),
            "partition": side.run(Mode.PARTITION, flooder, MEMORY_TIER),
            "unprotected": side.run(Mode.UNPROTECTED, flooder),
        }


def flags(work_slots: int) -> Figures:
    """``memory`` beside the flooder, with flag gates and with the timetable's. Each mode chooses its own tier."""
    with open_bench("memory", work_slots) as bench:
        flooder = measure_baseline(bench.supervisor, Program.FLOODER)
        runs: Figures = {mode: bench.in_mode(mode).run(mode, flooder) for mode in (Mode.FULL, Mode.BEAVER)}
        side = replace(bench, work_slots=min(work_slots, SIDE_WORK_SLOTS))
        runs["beaver, static"] = side.in_mode(Mode.BEAVER).run(Mode.BEAVER, flooder, MEMORY_TIER)
        return runs | {Mode.GUARD: side.in_mode(Mode.GUARD).run(Mode.GUARD, flooder)}


def bursty(work_slots: int) -> Figures:
    """``bursty`` beside the engine: following the load, and on the tier that the sizer gives the peak."""
    with open_bench("bursty", work_slots) as bench:
        engine = measure_baseline(bench.supervisor, Program.ENGINE)
        following = bench.run(Mode.FULL, engine)
        return {"full": following, "static": bench.run(Mode.FULL, engine, max(map(int, following["tiers"])))}


def steps(work_slots: int) -> Figures:
    """``memory`` beside two co-tenants, with tiers in steps of 8 SMs and of 2.

    Both are sized by the first one's model, as the host's jitter in a second calibration would outweigh the step.
    """

    def beside_each(bench: Bench, step: int) -> Figures:
        return {f"{each.program}, step {step}": bench.run(Mode.FULL, each) for each in baselines}

    with open_bench("memory", work_slots) as bench:
        baselines = [measure_baseline(bench.supervisor, each) for each in (Program.FMA, Program.ENGINE)]
        runs, gpu = beside_each(bench, 8), bench.supervisor.gpu
    with (
        setup.interruptible() as interrupt,
        Supervisor(gpu, setup.read_job("memory").workload, interrupt, sm_step=2) as fine,
    ):
        return runs | beside_each(replace(bench, supervisor=fine), 2)


def switch(work_slots: int) -> Figures:
    """The host's time to read the claim, rebind and launch: when the tier has just changed, and when not."""
    with open_bench("typical", work_slots) as bench:
        supervisor, batches = bench.supervisor, []
        count = min(work_slots, 10_000) // 2
        tiers = np.random.default_rng(0).choice(supervisor.tiers, count).tolist()
        points = [Point((1, 0), tier, False, repeats=2) for tier in tiers]
        supervisor.sweep(points, 500, lambda records, _: batches.append(records))
    records = np.concatenate(batches)
    records = records[records["status"] == DONE]
    changed, launch_us = np.diff(records["tier"]) != 0, records["launch_us"][1:]
    return {
        name: {"slots": int(which.sum()), "launch_us": percentiles(launch_us[which])}
        for name, which in (("changed", changed), ("same", ~changed))
    }


PARTS: dict[str, Callable[[int], Figures]] = {each.__name__: each for each in (memory, flags, bursty, steps, switch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--work-slots", type=int, default=50_000)
    arguments = parse(parser, PARTS)
    gpu = setup.require_gpu("this experiment")
    results: Figures = {"format": "cotenant-sharing", "version": 1, "gpu": gpu.name, "cuda_version": gpu.cuda_version}
    for name in arguments.parts:
        results[name] = PARTS[name](arguments.work_slots)
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        for run, figures in results[name].items():
            print(name, run, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
