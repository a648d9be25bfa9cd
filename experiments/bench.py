"""A prepared radio, on which runs are made side by side."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from cotenant.app.card import prepare_for, require_gpu
from cotenant.app.job import Job
from cotenant.base.modes import TIER_STEP, Mode
from cotenant.cli.console import TERMINAL, interruptible
from cotenant.host.built_in import Baseline
from cotenant.host.child_radio import ChildRadio
from cotenant.host.run import RunOptions, host_run
from cotenant.host.supervisor import Supervisor
from cotenant.report.statistics import Statistics
from cotenant.report.summary import Outcome
from cotenant.scheduler.slots import DONE, Length, Records, split_classes
from cotenant.sizer.choice import Choice
from cotenant.sizer.model import LatencyModel
from cotenant.sizer.policy import Policy, plan_together
from experiments.store import Figures

MEMORY_TIER = 56

_UNUSED = ("launch_us", "predicted_late", "held_s", "prach", "srs", "cpu")


class RadioTotals(Statistics):
    """A run's statistics, with the SM time that the radio took."""

    def __init__(self, bench: "Bench") -> None:
        super().__init__(bench.deadline_us, bench.supervisor.radio.slot_us, bench.job.second_deadline_us)
        self._slot_sm_us = bench.supervisor.radio.slot_us * bench.supervisor.gpu.num_sms
        self._sm_us = 0.0

    def add(self, records: Records, counters: Counter[str]) -> None:
        super().add(records, counters)
        for own in split_classes(records)[: 2 if self.second else 1]:
            ran = own[own["status"] == DONE]
            self._sm_us += float(np.sum(ran["tier"] * ran["gpu_us"], dtype=float))

    @property
    def share(self) -> float:
        """The radio's SMs times its GPU time, over the card's."""
        return self._sm_us / (max(self.slots, 1) * self._slot_sm_us)


def radio_figures(statistics: Statistics) -> Figures:
    figures = {key: value for key, value in asdict(statistics.summary()).items() if key not in _UNUSED}
    return figures | ({"share": statistics.share} if isinstance(statistics, RadioTotals) else {})


def outcome_figures(outcome: Outcome) -> Figures:
    cotenant = outcome.cotenant and outcome.cotenant.to_json()
    figures = {"failures": outcome.failures, "power": outcome.power, "cotenant": cotenant}
    return figures | {"response": outcome.response, "gaps": list(outcome.gaps)}


class Kept(Statistics):
    """Also keeps the record of every slot that ran."""

    def __init__(self, deadline_us: float) -> None:
        super().__init__(deadline_us)
        self._batches: list[Records] = []

    def add(self, records: Records, counters: Counter[str]) -> None:
        super().add(records, counters)
        self._batches.append(records[records["status"] == DONE])

    def ran(self) -> Records:
        return np.concatenate(self._batches)


@dataclass(frozen=True, slots=True)
class Bench:
    supervisor: Supervisor[ChildRadio]
    model: LatencyModel
    job: Job
    length: Length

    @property
    def deadline_us(self) -> float:
        return self.job.scenario.deadline_us

    def in_mode(self, mode: Mode) -> "Bench":
        """Prepare the radio for a mode. That is needed before and after those with flags."""
        return replace(self, model=prepare_for(self.supervisor, mode, self.deadline_us, TERMINAL))

    def switch_to(self, job: Job, mode: Mode = Mode.FULL) -> "Bench":
        """Give the same host another radio."""
        self.supervisor.radio.prepare(job.workload)
        return replace(self, job=job).in_mode(mode)

    def smallest_tier(self, mode: Mode, *, hold: bool) -> int:
        """Return the smallest tier on which the worst slot is predicted to meet its deadline, or else the largest."""
        tiers, num_sms = self.supervisor.radio.tiers, self.supervisor.gpu.num_sms
        ends_us, is_safe = np.zeros(len(tiers)), np.ones(len(tiers), bool)
        deadlines_us, models = (self.deadline_us, self.job.second_deadline_us), (self.model, self.model.second)
        with closing(self.job.workload.build()) as workload:
            plans = plan_together(
                [
                    partial(Policy(mode, deadline_us).plan, model, own, tiers, num_sms, True)
                    for own, deadline_us, model in zip(workload.classes, deadlines_us, models, strict=False)
                    if deadline_us and model
                ]
            )
        for sizer, _ in plans:
            tails_us = [sizer.tail_us(sizer.worst_counts, Choice(it, hold)) for it in tiers]
            is_safe &= ends_us + tails_us <= sizer.deadline_us
            ends_us += [sizer.native.gpu_us(sizer.worst_counts, it, hold) for it in tiers]
        return tiers[int(is_safe.argmax())] if is_safe.any() else tiers[-1]

    @property
    def work_slots(self) -> int:
        return self.length.work_slots or 0

    def lasting(self, work_slots: int) -> "Bench":
        return replace(self, length=Length(work_slots=work_slots))

    def run(
        self,
        mode: Mode,
        baseline: Baseline | None,
        tier: int | None = None,
        hold: bool = False,
        max_misses: float = math.inf,
    ) -> Figures:
        """Run beside the program of ``baseline``, unless the mode has no co-tenant. More misses end the run early."""
        policy, statistics = Policy(mode, self.deadline_us, tier=tier, always_hold=hold), RadioTotals(self)
        options = RunOptions(is_over=lambda: statistics.misses > max_misses)
        outcome = host_run(self.supervisor, policy, self.model, self.length, statistics.add, baseline, options)
        self.supervisor.check_interrupt()
        retained = outcome.cotenant and outcome.cotenant.retained
        return {"retained": retained, "radio": radio_figures(statistics), **outcome_figures(outcome)}


@contextmanager
def open_bench(job: Job, work_slots: int, sm_step: int = TIER_STEP) -> Iterator[Bench]:
    """Any step is sized by the usual one's model, as the host's jitter in another calibration would outweigh it."""
    gpu, deadline_us = require_gpu("this experiment"), job.scenario.deadline_us
    with interruptible() as interrupt:
        with Supervisor(gpu, ChildRadio(job.workload), interrupt) as supervisor:
            model = prepare_for(supervisor, Mode.FULL, deadline_us, TERMINAL)
            bench = Bench(supervisor, model, job, Length(work_slots=work_slots))
            if sm_step == TIER_STEP:
                yield bench
                return
        with Supervisor(gpu, ChildRadio(job.workload, sm_step), interrupt) as supervisor:
            yield replace(bench, supervisor=supervisor)
