"""Predict a run from a profile, with no GPU."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from calibration.profile import Profile
from cotenant.base.errors import InputError
from cotenant.base.modes import TIER_STEP
from cotenant.base.storage import cache_root
from cotenant.gc.pairs import wanted_tiers
from cotenant.scenarios.scenario import MAX_CELLS
from cotenant.scheduler.slots import Length
from cotenant.scheduler.workload import SlotWork, Workload
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.demand import Kind
from cotenant.sizer.policy import Policy

SHIPPED = Path(__file__).with_name("profiles")


def find_profile(gpu: str, kinds: Sequence[Kind], build: str) -> Profile:
    """Return the best profile for ``gpu``, which is a profile's file or a word of a card's name.

    The best has swept the most of the ``kinds``. Ties go to this build, and then to this user's own profile.
    """
    if Path(gpu).is_file():
        found = [Profile.read(Path(gpu))]
    else:
        every = [
            Profile.read(path)
            for folder in (cache_root() / Profile.FOLDER, SHIPPED)
            for path in sorted(folder.glob("*.json"))
        ]
        found = [each for each in every if f" {gpu.lower()} " in f" {each.gpu.lower()} "]
        if not found:
            known = ", ".join(sorted({each.gpu for each in every}))
            raise InputError(f"--gpu {gpu}: no such file, and no profile of such a card; there are those of {known}")
    lacking = [
        [kind.key for kind in kinds if kind.key not in each.kinds and not each.relatives(kind)] for each in found
    ]
    if all(lacking):
        key = min(lacking, key=len)[0]
        raise InputError(f"--gpu {gpu}: no profile has the work `{key}`; calibrate this scenario on such a card")
    whole = (each for each, keys in zip(found, lacking, strict=True) if not keys)
    return min(whole, key=lambda each: (sum(kind.key not in each.kinds for kind in kinds), each.build != build))


@dataclass(frozen=True, slots=True)
class Forecast:
    """The predicted figures of a run, as ``cotenant plan`` prints them.

    Attributes
    ----------
    timeline : list of (int, int)
        The slot and the tier, for the first slot with work and for each whose tier differs from the one before.
    overloaded : int
        The slots for which no choice meets the deadline. A static split has none, however late it is.
    ml_share, held_share : float
        The share of the card's SM time that the radio leaves, and the share of the time that holds take.
    """

    slots: int
    work_slots: int
    timeline: list[tuple[int, int]]
    tiers: dict[str, int]
    held: int
    tail_us: float | None
    predicted_late: int
    overloaded: int
    ml_share: float
    held_share: float
    governed: bool
    max_cells: int
    calibrated_cells: int


def _plan(policy: Policy, profile: Profile, workload: Workload, sm_step: int) -> tuple[Sizer, bool]:
    tiers = wanted_tiers(profile.num_sms, sm_step)
    policy.check_tier(tiers, profile.gpu)
    return policy.plan(
        profile.model(workload.kinds, policy.deadline_us), workload, tiers, profile.num_sms, can_govern=True
    )


def _max_cells(policy: Policy, profile: Profile, workload: Workload, num_cells: int, sm_step: int) -> int:
    def is_too_many(cells: int) -> bool:
        scaled = copy(workload)
        scaled.kinds = tuple(
            replace(each, max_count=-(-each.max_count * cells // num_cells)) for each in workload.kinds
        )
        sizer, _ = _plan(policy, profile, scaled, sm_step)
        return not sizer.fits(scaled.worst_counts)

    return bisect_left(range(1, MAX_CELLS + 1), True, key=is_too_many)


def _radio_sms(sizer: Sizer, worked: Mapping[tuple[tuple[int, ...], Choice], int], total_us: float) -> float:
    """Return the mean of the SMs that the co-tenant does without. Only a static split takes any between slots."""
    if len(sizer.tiers) == 1:
        return sizer.tiers[0]
    sm_us = sum(
        times * choice.tier * (sizer.usual_share * sizer.native.gpu_us(counts, *choice) + sizer.edge_us)
        for (counts, choice), times in worked.items()
    )
    return min(sm_us / total_us, max((choice.tier for _, choice in worked), default=0))


def forecast(
    policy: Policy, profile: Profile, workload: Workload, num_cells: int, length: Length, sm_step: int = TIER_STEP
) -> Forecast:
    sizer, is_governed = _plan(policy, profile, workload, sm_step)
    worked: Counter[tuple[tuple[int, ...], Choice]] = Counter()
    timeline: list[tuple[int, int]] = []
    choose, num_slots = cache(sizer.choose), 0
    for work in length.limit(workload.slots(), SlotWork.has_work):
        if work.has_work():
            worked[work.counts, (choice := choose(work.counts))] += 1
            if not timeline or timeline[-1][1] != choice.tier:
                timeline.append((num_slots, choice.tier))
        num_slots += 1
    held = {(counts, choice): times for (counts, choice), times in worked.items() if choice.hold}
    tails_us = {each: sizer.tail_us(*each) for each in worked}
    tiers: Counter[int] = Counter()
    for (_, choice), times in worked.items():
        tiers[choice.tier] += times
    held_us = sum(
        times * min(sizer.hold_us(counts, choice.tier), workload.period_us) for (counts, choice), times in held.items()
    )
    late = sum(times for each, times in worked.items() if tails_us[each] > policy.deadline_us)
    total_us = num_slots * workload.slot_us
    return Forecast(
        slots=num_slots,
        work_slots=sum(worked.values()),
        timeline=timeline,
        tiers={str(tier): times for tier, times in sorted(tiers.items())},
        held=sum(held.values()),
        tail_us=max(tails_us.values(), default=None),
        predicted_late=late,
        overloaded=0 if policy.tier else late,
        ml_share=1 - _radio_sms(sizer, worked, total_us) / profile.num_sms,
        held_share=min(held_us / total_us, 1),
        governed=is_governed,
        max_cells=_max_cells(policy, profile, workload, num_cells, sm_step),
        calibrated_cells=min(
            num_cells * profile.kinds[each.key].kind.max_count // each.max_count if each.key in profile.kinds else 0
            for each in workload.kinds
        ),
    )
