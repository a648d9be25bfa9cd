"""A deadline class on a card, and how the slot loop would size a slot's classes."""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from typing import NamedTuple

from calibration.cards import Card
from calibration.response import ResponseCurve
from cotenant import _native
from cotenant.base.modes import TIER_STEP, Mode
from cotenant.gc.pairs import wanted_tiers
from cotenant.scheduler.workload import Workload
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.demand import Kind
from cotenant.sizer.model import Coefficients, LatencyModel
from cotenant.sizer.policy import GOVERNED_SLOWDOWN, Policy

Counts = tuple[int, ...]


class Slot(NamedTuple):
    """Each class's work, and the time until the next slot that may have any, if the last class is queued."""

    counts: tuple[Counts, ...]
    room_us: float


def slots_of(classes: Sequence[Workload]) -> Iterator[Slot]:
    same: dict[Slot, Slot] = {}  # so that a long run takes a word for each slot
    works = zip(*(each.slots() for each in classes), strict=True)
    for own, room_us in zip(works, cycle(classes[-1].rooms_us or [math.inf]), strict=True):
        slot = Slot(tuple(work.counts for work in own), room_us)
        yield same.setdefault(slot, slot)


class Sized(NamedTuple):
    choice: Choice
    tail_us: float
    is_late: bool


def size_slot(sizers: Sequence[Sizer], slot: Slot) -> list[Sized | None]:
    """Size each class that has work, as ``SlotLoop::size`` does with no backlog. Work that would make one is late."""
    sized: list[Sized | None] = [None] * len(sizers)
    last, wait_us = sizers[-1], 0.0
    has_queued = any(slot.counts[-1]) and math.isfinite(slot.room_us)
    if len(sizers) > 1 and any(counts := slot.counts[0]):
        start_us = last.native.latest_start_us(slot.counts[-1], slot.room_us) if has_queued else math.inf
        tier, hold, busy_us, tail_us = sizers[0].native.size(counts, 0, start_us - _native.HANDOVER_US)
        sized[0], wait_us = (
            Sized(Choice(tier, hold), tail_us, tail_us > sizers[0].deadline_us),
            busy_us + _native.HANDOVER_US,
        )
    if any(slot.counts[-1]):
        tier, hold, busy_us, tail_us = last.native.size(slot.counts[-1], wait_us, slot.room_us)
        is_late = wait_us + tail_us > last.deadline_us or wait_us + busy_us > slot.room_us
        sized[-1] = Sized(Choice(tier, hold), wait_us + tail_us, is_late)
    return sized


def is_any_late(sized: Sequence[Sized | None]) -> bool:
    return any(each and each.is_late for each in sized)


def without_margins(sized: Sequence[Sized | None], sizers: Sequence[Sizer], slot: Slot) -> list[Sized | None]:
    """Judge a slot that the margins make late by ``sizers`` that have none. It keeps its choices.

    Margins decide how many SMs a slot gets. Where no more can be had, they say nothing of when it ends.
    """
    if not is_any_late(sized):
        return list(sized)
    judged, wait_us = list[Sized | None](), 0.0
    for sizer, counts, own in zip(sizers, slot.counts, sized, strict=True):
        if own:
            tail_us = wait_us + sizer.tail_us(counts, own.choice)
            end_us = tail_us - sizer.reserve_us(own.choice)
            own = Sized(own.choice, tail_us, tail_us > sizer.deadline_us or end_us > slot.room_us)
            wait_us = end_us + _native.HANDOVER_US
        judged.append(own)
    return judged


def _with_shorter_turns(model: LatencyModel, shares: Sequence[float]) -> LatencyModel:
    """Return the model of work whose turns take ``shares`` of their calibrated time. A slot's last takes it all.

    A turn's time is the one fitted alone. Beside the flooder, a fit may count some of it as parallel work.
    """
    savings_us = [(1 - share) * terms.turn_us for terms, share in zip(model.alone.terms, shares, strict=True)]

    def shortened(terms: Coefficients, saved_us: float, pieces: int) -> Coefficients:
        return replace(
            terms,
            setup_us=[each + saved_us for each in terms.setup_us],
            parallel_sm_us=[each - pieces * max(saved_us - terms.turn_us, 0) for each in terms.parallel_sm_us],
            turn_us=max(terms.turn_us - saved_us, 0),
        )

    alone, contended, held = (
        replace(curve, terms=list(map(shortened, curve.terms, savings_us, curve.pieces)))
        for curve in (model.alone, model.contended, model.held)
    )
    return replace(model, alone=alone, contended=contended, held=held)


class PlannedClass:
    """One deadline class of a workload on a card. Its worst slot reads ``worst_bytes``."""

    def __init__(
        self, policy: Policy, card: Card, workload: Workload, worst_bytes: float, sm_step: int = TIER_STEP
    ) -> None:
        self.policy, self.card, self.workload, self.worst_bytes = policy, card, workload, worst_bytes
        tiers, self._unit_bytes = wanted_tiers(card.num_sms, sm_step), worst_bytes / max(sum(workload.worst_counts), 1)
        policy.check_tier(tiers, card.name)
        model, self._columns = self.model(workload.kinds), [*tiers, card.num_sms]
        self.plan = cache(partial(policy.plan, model, workload, tiers, card.num_sms, True))
        self.sizer, self.is_governed = self.plan(False)
        self._turn_shares = workload.turn_shares()
        usual = _with_shorter_turns(model, self._turn_shares)
        alone, contended, held = (curve.table(self._columns) for curve in (usual.alone, usual.contended, usual.held))
        # The native sizer sums a table far faster than NumPy does. These two have no margins, and choose nothing.
        self._alone = replace(self.sizer, no_hold=alone, held=alone).native
        self._beside = replace(self.sizer, no_hold=contended, held=held).native

    def model(self, kinds: Sequence[Kind]) -> LatencyModel:
        return self.card.model(kinds, self.policy.deadline_us, self._unit_bytes)

    def scaled(self, times: int, over: int, slowdown: float, *, with_margins: bool = True) -> Sizer:
        """Return the sizer for ``times / over`` of the work. With no ``slowdown``, the radio has the card to itself.

        Without margins, work that may end early takes its usual time. Work that was never measured on this card always
        keeps its profile's margins.
        """
        scaled, policy = copy(self.workload), self.policy
        scaled.kinds = tuple(replace(each, max_count=-(-each.max_count * times // over)) for each in scaled.kinds)
        policy = policy if slowdown else replace(policy, mode=Mode.RADIO_ONLY, tier=None)
        is_measured = not self.card.is_estimate and all(each.key in self.card.profile.kinds for each in scaled.kinds)
        model = self.model(scaled.kinds)
        if not with_margins:
            model = _with_shorter_turns(model, self._turn_shares)
        return policy.sizer(model, scaled, self._columns, slowdown, with_margins or not is_measured)

    def learnt(self, curve: ResponseCurve) -> Sizer:
        """Return the sizer as it is once it has run beside that co-tenant for a while."""
        return replace(self.sizer, drift=0 if self.workload.may_end_early else -curve.relief, response=curve.response)

    def slowest_us(self, counts: Counts, choice: Choice, sizer: Sizer, relief: float) -> float:
        """Return the GPU time of the slowest slots of this size, once ``sizer`` has learnt its co-tenant.

        The drift settles where the prediction just covers them. Work that may end early gets no relief, and so stays
        far inside its prediction.
        """
        if self.workload.may_end_early:
            return self.usual_us(counts, choice, relief)
        return sizer.tail_us(counts, choice) - sizer.reserve_us(choice)

    def usual_us(self, counts: Counts, choice: Choice, relief: float) -> float:
        """Return a slot's usual time: that alone, and what ``relief`` leaves of contention and of a lower clock."""
        alone_us, beside_us = (each.gpu_us(counts, *choice) for each in (self._alone, self._beside))
        return alone_us + (1 - relief) * (max(beside_us - alone_us, 0) + GOVERNED_SLOWDOWN * alone_us)
