"""Run mixed slots that the fit never saw, and score the model on them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from calibration import sweep
from calibration.calibrate import Progress, counting
from calibration.options import ValidationOptions
from calibration.profile import Profile
from calibration.samples import Sample, Samples, Validation
from cotenant.controller.supervisor import Point, Supervisor
from cotenant.errors import InputError
from cotenant.sizer.model import Curve
from cotenant.workload import Kind, of_one_kind

Counts = tuple[int, ...]

MAX_MISS_RATE = 0.001

_DRAWS_PER_MIX = 20
_ABSENT = 0.2  # the chance that a mix lacks a kind
_SHORTEST_PERIOD_US = 1000.0  # Python describes and checks every slot
_MIXES_AT_ONCE = 50


def smallest_safe(curve: Curve, counts: Counts, tiers: Sequence[int], deadline_us: float) -> int | None:
    return next((tier for tier in tiers if curve.tail_us(counts, tier) <= deadline_us), None)


def draw(
    curve: Curve,
    most: Counts,
    tiers: Sequence[int],
    deadline_us: float,
    seen: Collection[Counts],
    count: int,
    seed: int,
) -> list[tuple[Counts, int]]:
    """Return mixes, each with the tier that it should need. Those tiers take turns, however rare one is."""
    rng, shape = np.random.default_rng(seed), (_DRAWS_PER_MIX * count + 100, len(most))
    drawn = rng.integers(1, np.array(most) + 1, shape) * (rng.random(shape) > _ABSENT)
    by_tier = defaultdict(list)
    for counts in dict.fromkeys(map(tuple, drawn.tolist())):
        if any(counts) and counts not in seen and (tier := smallest_safe(curve, counts, tiers, deadline_us)):
            by_tier[tier].append((counts, tier))
    if not by_tier:
        raise InputError(f"there is nothing to validate: every slot that fits {deadline_us:g} µs has been swept")
    # A mix comes twice only when there are no others.
    ranked = sorted((rank, tier, mix) for tier, own in by_tier.items() for rank, mix in enumerate(own))
    return [mix for _, _, mix in islice(cycle(ranked), count)]


def _is_safe(sample: Sample, deadline_us: float) -> bool:
    """By GPU time and the host's usual delay. No tier is safe from a stall of the host."""
    gpu_us = sample.records["gpu_us"]
    return bool(len(gpu_us) and gpu_us.max() + np.median(sample.records["latency_us"] - gpu_us) <= deadline_us)


def validate(
    supervisor: Supervisor,
    profile: Profile,
    deadline_us: float,
    options: ValidationOptions,
    seed: int,
    progress: Progress,
) -> Validation:
    """Run each mix on its tier and both neighbours, and on the next smaller one if the smallest of those is safe."""
    samples, kinds, tiers = Samples.of(profile.identity), supervisor.kinds, supervisor.tiers
    curve = getattr(profile.model(kinds), options.condition)
    seen = {
        of_one_kind(number, each.counts[0], len(kinds))
        for number, kind in enumerate(kinds)
        for each in samples.kinds[kind.key].conditions[options.condition]
    }
    most = tuple(kind.max_count for kind in kinds)
    drawn = draw(curve, most, tiers, deadline_us, seen, options.mixes, seed)
    mixes: list[list[Sample]] = [[] for _ in drawn]
    places = [tiers.index(tier) for _, tier in drawn]
    wanted = [(number, tier) for number, place in enumerate(places) for tier in tiers[max(place - 1, 0) : place + 2]]
    advance = counting(progress, len(wanted) * (sweep.WARM_UP + options.repeats))

    def run(cases: list[tuple[int, int]]) -> None:
        for first in range(0, len(cases), 3 * _MIXES_AT_ONCE):
            own = cases[first : first + 3 * _MIXES_AT_ONCE]
            points = [Point(drawn[number][0], tier, False, options.repeats) for number, tier in own]
            period_us = max(_SHORTEST_PERIOD_US, *(2 * curve.tail_us(each.counts, each.tier) for each in points))
            measured = sweep.measure(supervisor, sweep.Plan(points, period_us), options.condition, advance)
            for (number, _), sample in zip(own, measured, strict=True):
                mixes[number].append(sample)

    with sweep.under(supervisor, options.condition):
        run(wanted)
        run(
            [
                (n, tiers[place - 2])
                for n, place in enumerate(places)
                if place > 1 and _is_safe(mixes[n][0], deadline_us)
            ]
        )
    samples.validation = Validation([kind.key for kind in kinds], tiers, options.condition, deadline_us, mixes)
    samples.save()
    return samples.validation


@dataclass(frozen=True, slots=True)
class Score:
    """The errors are of each mix's median GPU time on each tier that it ran on. The rest is of the chosen tiers.

    Attributes
    ----------
    tiers : list of int
        Those that the model chooses.
    short, loose : int
        Mixes whose tier was not safe; and those for which one two steps smaller was.
    unmeasured : int
        Mixes that did not run on their tier, because they were drawn for an earlier fit.
    """

    mixes: int
    median_error: float
    p95_error: float
    miss_rate: float
    tiers: list[int]
    short: int
    loose: int
    unmeasured: int

    @property
    def is_safe(self) -> bool:
        return self.miss_rate <= MAX_MISS_RATE and not self.short and self.unmeasured < self.mixes


def _curve(profile: Profile, validation: Validation) -> Curve:
    curve: Curve = getattr(profile.model([Kind(key, 0) for key in validation.kinds]), validation.condition)
    return curve


def medians_us(profile: Profile, validation: Validation) -> list[tuple[float, float, int]]:
    """Return the predicted and the measured median of each sample, and its tier."""
    curve, ran = _curve(profile, validation), (each for mix in validation.mixes for each in mix if len(each.records))
    return [
        (curve.median_us(each.counts, each.tier), float(np.median(each.records["gpu_us"])), each.tier) for each in ran
    ]


def score(profile: Profile, validation: Validation) -> Score:
    curve, tiers, deadline_us = _curve(profile, validation), validation.tiers, validation.deadline_us
    chosen, loose = [], 0
    for mix in validation.mixes:
        tier = smallest_safe(curve, mix[0].counts, tiers, deadline_us)
        chosen += [each for each in mix if each.tier == tier][:1]
        smaller = tiers[: max(tiers.index(tier) - 1, 0)] if tier else []
        loose += any(each.tier in smaller and _is_safe(each, deadline_us) for each in mix)
    misses = sum(each.lost + int((each.records["latency_us"] > deadline_us).sum()) for each in chosen)
    errors = [abs(predicted / measured - 1) for predicted, measured, _ in medians_us(profile, validation)]
    median_error, p95_error = np.quantile(errors or [1], [0.5, 0.95]).tolist()
    return Score(
        mixes=len(validation.mixes),
        median_error=median_error,
        p95_error=p95_error,
        miss_rate=misses / max(sum(each.lost + len(each.records) for each in chosen), 1),
        tiers=sorted({each.tier for each in chosen}),
        short=sum(not _is_safe(each, deadline_us) for each in chosen),
        loose=loose,
        unmeasured=len(validation.mixes) - len(chosen),
    )
