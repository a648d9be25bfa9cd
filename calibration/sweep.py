"""Run slots of one kind of work over tiers and counts: alone, beside the flooder, and beside it with a hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cotenant.controller.slots import DONE, Records
from cotenant.controller.supervisor import Point, Supervisor
from cotenant.errors import CotenantError

CONDITIONS = ("alone", "contended", "held")
REPEATS = 32

_WARM_UP = 4  # slots at the start of a point, while the flooder changes tier
_TIER_RATIO = 1.3
_SHARES = (0.08, 0.3, 0.6, 1.0)
_SHORTEST_PERIOD_US = 500.0
_PERIOD_FACTOR = 5  # contention makes a slot several times as long, and the next must not overlap it


@dataclass(frozen=True, slots=True)
class Sample:
    """The slots of one point that ran, without its warm-up."""

    point: Point
    records: Records


def _spread(tiers: Sequence[int]) -> list[int]:
    chosen = [tiers[0]]
    for tier in tiers[1:]:
        if tier >= _TIER_RATIO * chosen[-1] or tier == tiers[-1]:
            chosen.append(tier)
    return chosen


def plan(supervisor: Supervisor, kind: int, range_us: float) -> tuple[list[Point], float]:
    """Return a kind's points, and a slot period that fits them, from one timing on each tier.

    Slots that take longer than ``range_us`` even alone are of no use to the sizer, and are left out.
    """
    most = supervisor.kinds[kind].max_count
    # One unit on the largest tier is the least that there is to measure.
    wanted_us = max(range_us, 2 * supervisor.gpu_time_us(kind, 1, supervisor.tiers[-1]))
    points, longest_us = [], 0.0
    for tier in _spread(supervisor.tiers):
        full_us = supervisor.gpu_time_us(kind, most, tier)
        top = max(1, min(most, int(most * wanted_us / full_us)))
        longest_us = max(longest_us, full_us * top / most)
        counts = sorted({max(1, round(share * top)) for share in _SHARES})
        points += [Point(kind, count, tier, False, REPEATS) for count in counts]
    return points, max(_SHORTEST_PERIOD_US, _PERIOD_FACTOR * longest_us)


def _measure(
    supervisor: Supervisor, points: list[Point], period_us: float, advance: Callable[[int], None]
) -> list[Sample]:
    batches = []

    def keep(records: Records, _: Counter[str]) -> None:
        batches.append(records)
        advance(len(records))

    if failures := supervisor.sweep(points, period_us, keep).failures:
        raise CotenantError(f"calibration failed its checks: {'; '.join(failures)}")
    samples = []
    for point, records in zip(points, np.concatenate(batches).reshape(len(points), -1)[:, _WARM_UP:], strict=True):
        if (ran := records[(records["status"] == DONE) & (records["tier"] == point.tier)]).size:
            samples.append(Sample(point, ran))
    if not samples:
        raise CotenantError("calibration could not run its slots in time; is another job using the GPU or the CPU?")
    return samples


def sweep(
    supervisor: Supervisor, kinds: Sequence[int], range_us: float, progress: Callable[[int, int], None]
) -> dict[int, dict[str, list[Sample]]]:
    """Return the samples of each kind, by condition. ``progress`` gets the slots done, and their total."""
    plans = {kind: plan(supervisor, kind, range_us) for kind in kinds}
    total, done = len(CONDITIONS) * REPEATS * sum(len(points) for points, _ in plans.values()), 0

    def advance(slots: int) -> None:
        nonlocal done
        progress(done := done + slots, total)

    samples = {kind: {"alone": _measure(supervisor, *plans[kind], advance)} for kind in kinds}
    with supervisor.cotenant("flooder", partitioned=True, gated=True):
        for kind, (points, period_us) in plans.items():
            samples[kind]["contended"] = _measure(supervisor, points, period_us, advance)
            samples[kind]["held"] = _measure(
                supervisor, [replace(each, hold=True) for each in points], period_us, advance
            )
    return samples
