"""Predict a run from a card's latency model, with no GPU."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibration.planned_class import PlannedClass, Sized, Slot, is_any_late, size_slot, slots_of, without_margins
from calibration.response import USUAL_RELIEF, ResponseCurve, Usage
from cotenant.scenarios.scenario import MAX_CELLS
from cotenant.scheduler.slots import Length
from cotenant.scheduler.workload import Workload
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.policy import GOVERNED_SLOWDOWN, THROTTLED_SLOWDOWN, plan_together

_USED_RESERVE = 1 / 3  # what the slowest slots take of their reserve, as `Prediction::excess` in native/sizer.h has it


def sample_slots(classes: Sequence[Workload], length: Length) -> list[Slot]:
    return list(length.limit(slots_of(classes), lambda slot: any(slot.counts[0])))


@dataclass(frozen=True, slots=True)
class ClassForecast:
    """The predicted figures of one deadline class, before a run has learnt anything of its co-tenant.

    Attributes
    ----------
    timeline : list of (int, int)
        The slot and the tier, for the first slot with work and for each whose tier differs from the one before.
    overloaded : int
        The slots for which no choice meets the deadline with the sizer's margins. A static split has none.
    """

    deadline_us: float
    work_slots: int
    timeline: list[tuple[int, int]]
    tiers: dict[str, int]
    held: int
    tail_us: float | None
    predicted_late: int
    overloaded: int


@dataclass(frozen=True, slots=True)
class Forecast:
    """``ml_share`` is the share of the SM time that the radio leaves, and ``held_share`` that of the time held."""

    slots: int
    classes: list[ClassForecast]
    ml_share: float
    held_share: float
    governed: bool


@dataclass(frozen=True, slots=True)
class Capacity:
    """The most cells whose worst slot meets the deadline.

    Attributes
    ----------
    max_cells, ungoverned_cells, dedicated_cells : int
        Beside a co-tenant; beside one whose power is not governed; and with the card to the radio alone.
    calibrated_cells : int
        Beyond these, the model is extrapolated.
    reading_share : float or None
        The share of the worst slot's time on the whole card that its input takes at the data sheet's bandwidth.
    """

    max_cells: int
    ungoverned_cells: int
    dedicated_cells: int
    calibrated_cells: int
    reading_share: float | None


def _class_forecast(own: PlannedClass, slots: Sequence[Sized | None], overloaded: int) -> ClassForecast:
    worked, timeline = [each for each in slots if each], list[tuple[int, int]]()
    for number, sized in enumerate(slots):
        if sized and (not timeline or timeline[-1][1] != sized.choice.tier):
            timeline.append((number, sized.choice.tier))
    late, tiers = sum(each.is_late for each in worked), Counter(each.choice.tier for each in worked)
    return ClassForecast(
        deadline_us=own.policy.deadline_us,
        work_slots=len(worked),
        timeline=timeline,
        tiers={str(tier): times for tier, times in sorted(tiers.items())},
        held=sum(each.choice.hold for each in worked),
        tail_us=max((each.tail_us for each in worked), default=None),
        predicted_late=late,
        overloaded=0 if own.policy.tier else overloaded,
    )


class Planner:
    """Predicts a workload of ``num_cells`` from its deadline classes, which are on one card."""

    def __init__(self, classes: Sequence[PlannedClass], num_cells: int) -> None:
        self.classes, self._num_cells = classes, num_cells
        for own, plan in zip(classes, plan_together([each.plan for each in classes]), strict=True):
            own.sizer, own.is_governed = plan
        slowdown = GOVERNED_SLOWDOWN if classes[0].is_governed else THROTTLED_SLOWDOWN
        self._marginless = [own.scaled(1, 1, slowdown, with_margins=False) for own in classes]

    def _usage(self, sizers: Sequence[Sizer], slots: Mapping[Slot, int], relief: float) -> Usage:
        first, held_us, busy_us = self.classes[0], 0.0, defaultdict[int, float](float)
        total_us = sum(slots.values()) * first.workload.slot_us
        for slot, times in slots.items():
            for own, counts, sized in zip(self.classes, slot.counts, size_slot(sizers, slot), strict=True):
                if sized:
                    tier, hold = sized.choice
                    busy_us[tier] += times * (own.usual_us(counts, sized.choice, relief) + own.sizer.edge_us)
                    held_us += times * own.sizer.hold_us(counts, tier) if hold else 0
        # Only a static split takes any SMs between slots.
        taken_us = {first.policy.tier: total_us} if first.policy.tier else busy_us
        total_us = max(total_us, sum(taken_us.values()))
        busy = [(tier / first.card.num_sms, time_us / total_us) for tier, time_us in sorted(taken_us.items())]
        work_slots = sum(times for slot, times in slots.items() if any(map(any, slot.counts)))
        return Usage(busy, min(held_us / total_us, 1), 1e6 * work_slots / total_us)

    def usage(self, slots: Mapping[Slot, int], curve: ResponseCurve) -> Usage:
        """Return how the radio uses the card in so many slots of each size, once the sizer has learnt the co-tenant."""
        return self._usage([own.learnt(curve) for own in self.classes], slots, curve.relief)

    def p999_us(self, slots: Mapping[Slot, int], curve: ResponseCurve) -> list[float | None]:
        """Return the p99.9 latency that each class should show beside that co-tenant, or None if it has no work."""
        sizers = [own.learnt(curve) for own in self.classes]
        latencies_us = [Counter[float]() for _ in sizers]
        for slot, times in slots.items():
            end_us, all_sized = 0.0, size_slot(sizers, slot)
            for place, sized in enumerate(without_margins(all_sized, self._marginless, slot)):
                if sized and is_any_late(all_sized):
                    latencies_us[place][sized.tail_us] += times
                elif sized:
                    sizer, choice = sizers[place], sized.choice
                    end_us += self.classes[place].slowest_us(slot.counts[place], choice, sizer, curve.relief)
                    latencies_us[place][end_us + _USED_RESERVE * sizer.reserve_us(choice)] += times
        return [
            float(np.quantile(list(own), 0.999, weights=list(own.values()), method="inverted_cdf")) if own else None
            for own in latencies_us
        ]

    def forecast(self, slots: Sequence[Slot]) -> Forecast:
        sizers, sizes = [own.sizer for own in self.classes], Counter(slots)
        sized, usage = {slot: size_slot(sizers, slot) for slot in sizes}, self._usage(sizers, sizes, USUAL_RELIEF)
        judged, classes = {slot: without_margins(own, self._marginless, slot) for slot, own in sized.items()}, []
        for place, own in enumerate(self.classes):
            overloaded = sum(times for slot, times in sizes.items() if (it := sized[slot][place]) and it.is_late)
            classes.append(_class_forecast(own, [judged[slot][place] for slot in slots], overloaded))
        return Forecast(
            slots=len(slots),
            classes=classes,
            ml_share=1 - sum(share * time for share, time in usage.busy),
            held_share=usage.held,
            governed=any(own.is_governed for own in self.classes),
        )

    def _most_cells(self, slowdown: float) -> int:
        """Return the most cells at which the worst work of every class fits into one slot, with the least room."""
        room_us = min(self.classes[-1].workload.rooms_us, default=math.inf)

        def is_too_many(cells: int) -> bool:
            sizers, marginless = (
                [own.scaled(cells, self._num_cells, slowdown, with_margins=with_margins) for own in self.classes]
                for with_margins in (True, False)
            )
            worst = Slot(tuple(tuple(sizer.worst_counts) for sizer in sizers), room_us)
            return is_any_late(without_margins(size_slot(sizers, worst), marginless, worst))

        return bisect_left(range(1, MAX_CELLS + 1), True, key=is_too_many)

    def _calibrated_cells(self, own: PlannedClass) -> int:
        swept = {} if own.card.is_estimate else {key: it.kind.max_count for key, it in own.card.profile.kinds.items()}
        return min(self._num_cells * swept.get(kind.key, 0) // max(kind.max_count, 1) for kind in own.workload.kinds)

    def capacity(self) -> Capacity:
        card = self.classes[0].card
        worst_us = sum(own.usual_us(own.workload.worst_counts, Choice(card.num_sms, False), 1) for own in self.classes)
        worst_bytes = sum(own.worst_bytes for own in self.classes)
        return Capacity(
            max_cells=self._most_cells(GOVERNED_SLOWDOWN),
            ungoverned_cells=self._most_cells(THROTTLED_SLOWDOWN),
            dedicated_cells=self._most_cells(0),
            calibrated_cells=min(map(self._calibrated_cells, self.classes)),
            reading_share=min(card.sheet.read_us(worst_bytes) / max(worst_us, 1e-3), 1) if card.sheet else None,
        )
