"""Run slots of one kind of work over tiers and counts: alone, beside the flooder, and beside it with a hold."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from calibration.options import CONDITIONS, SweepOptions
from calibration.samples import Sample
from cotenant.controller.slots import DONE, Records
from cotenant.controller.supervisor import Point, Supervisor
from cotenant.errors import CotenantError, InputError
from cotenant.workload import of_one_kind

WARM_UP = 4
"""Slots at the start of a point, while the flooder changes tier. They are not kept."""

_SHORTEST_PERIOD_US = 500.0
_PERIOD_FACTOR = 5  # contention makes a slot several times as long, and the next must not overlap it
_SLOTS_SHARE = 0.8  # of the time allowed; the rest goes on starting processes, and on the fit
_FEWEST_REPEATS, _FEWEST_TIERS = 12, 4


@dataclass(frozen=True, slots=True)
class Plan:
    """A kind's points, and a slot period that fits them."""

    points: list[Point]
    period_us: float

    @property
    def num_slots(self) -> int:
        return sum(WARM_UP + point.repeats for point in self.points)


def _plan_kind(supervisor: Supervisor, kind: int, range_us: float, options: SweepOptions) -> Plan:
    """Slots that take longer than ``range_us`` even alone are of no use to the sizer, and are left out."""
    most = supervisor.kinds[kind].max_count
    # One unit on the largest tier is the least that there is to measure.
    wanted_us = max(range_us, 2 * supervisor.gpu_time_us(kind, 1, supervisor.tiers[-1]))
    points, longest_us = [], 0.0
    for tier in options.tiers or supervisor.tiers:
        full_us = supervisor.gpu_time_us(kind, most, tier)
        top = max(1, min(most, int(most * wanted_us / full_us)))
        longest_us = max(longest_us, full_us * top / most)
        for count in sorted({max(1, round(percent * top / 100)) for percent in options.loads_percent}):
            points.append(Point(of_one_kind(kind, count, len(supervisor.kinds)), tier, False, options.repeats))
    return Plan(points, max(_SHORTEST_PERIOD_US, _PERIOD_FACTOR * longest_us))


def shortened(plans: Sequence[Plan], seconds: float) -> list[Plan]:
    """Fit the sweep into ``seconds`` if it can be: by fewer repeats first, and then by fewer tiers."""

    def excess(trial: Sequence[Plan]) -> float:
        return len(CONDITIONS) * sum(each.num_slots * each.period_us for each in trial) / (_SLOTS_SHARE * seconds * 1e6)

    def cut(plan: Plan, repeats: int, tiers: set[int]) -> Plan:
        return replace(plan, points=[replace(each, repeats=repeats) for each in plan.points if each.tier in tiers])

    tiers, wanted = sorted({point.tier for point in plans[0].points}), plans[0].points[0].repeats
    repeats = min(wanted, max(math.floor((WARM_UP + wanted) / excess(plans)) - WARM_UP, _FEWEST_REPEATS))
    for count in range(len(tiers), min(len(tiers), _FEWEST_TIERS) - 1, -1):
        kept = {tiers[round(place)] for place in np.linspace(0, len(tiers) - 1, count)}
        if excess(trial := [cut(plan, repeats, kept) for plan in plans]) <= 1:
            break
    return trial


def plan(supervisor: Supervisor, kinds: Sequence[int], range_us: float, options: SweepOptions) -> list[Plan]:
    if unknown := set(options.tiers) - set(supervisor.tiers):
        choices = ", ".join(map(str, supervisor.tiers))
        raise InputError(f"the sweep's tiers must be among {choices} on {supervisor.gpu.name}, got {min(unknown)}")
    return shortened([_plan_kind(supervisor, kind, range_us, options) for kind in kinds], options.seconds)


def under(supervisor: Supervisor, condition: str) -> AbstractContextManager[object]:
    return nullcontext() if condition == "alone" else supervisor.cotenant("flooder", partitioned=True, gated=True)


def measure(supervisor: Supervisor, plan: Plan, condition: str, advance: Callable[[int], None]) -> list[Sample]:
    """Return a sample for each point. The caller is `under` the condition."""
    batches = []

    def keep(records: Records, _: Counter[str]) -> None:
        batches.append(records)
        advance(len(records))

    points = [replace(each, hold=condition == "held", repeats=WARM_UP + each.repeats) for each in plan.points]
    if failures := supervisor.sweep(points, plan.period_us, keep).failures:
        raise CotenantError(f"calibration failed its checks: {'; '.join(failures)}")
    samples = []
    for point, records in zip(points, np.concatenate(batches).reshape(len(points), -1)[:, WARM_UP:], strict=True):
        ran = records[(records["status"] == DONE) & (records["tier"] == point.tier)]
        samples.append(Sample(point.counts, point.tier, ran, len(records) - len(ran)))
    if not any(len(each.records) for each in samples):
        raise CotenantError("calibration could not run its slots in time; is another job using the GPU or the CPU?")
    return samples
