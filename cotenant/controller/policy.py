"""The sizer that each mode gives a workload, and whether the card's power is governed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cotenant.errors import InputError
from cotenant.modes import Mode
from cotenant.sizer.choice import Sizer
from cotenant.sizer.model import LatencyModel
from cotenant.workload import Workload

DEFAULT_LOOKAHEAD_SLOTS = 4
MAX_LOOKAHEAD_SLOTS = 16

# How much longer the radio's own work takes at the SM clock that a co-tenant can cause, as measured on an
# H200: by using the tensor cores, and by driving the card into its power limit.
_GOVERNED_SLOWDOWN = 0.12
_THROTTLED_SLOWDOWN = 1.0
_KEPT_WHEN_GOVERNED = 0.85
_WINDOW_MARGIN_US, _MIN_WINDOW_US = 20, 20


@dataclass(frozen=True, slots=True)
class Terms:
    """What a run asks of a co-tenant that is someone else's program.

    Attributes
    ----------
    tiers : list of int
        The few that the radio plans on, in rising order. With none, there is no partition.
    unheld_tier : int
        What the radio needs while the program runs a kernel that cannot honour holds.
    window_us : float
        The least time between two holds; 0 if none is planned.
    """

    tiers: list[int]
    unheld_tier: int
    window_us: float
    is_gated: bool


class Plan(NamedTuple):
    """The sizer's smallest tier is the floor, which the co-tenant must always leave free."""

    sizer: Sizer
    is_governed: bool


@dataclass(frozen=True, slots=True)
class Policy:
    """How a run shares the GPU.

    Attributes
    ----------
    tier : int or None
        A static split, in place of the sizer's choice.
    always_hold : bool
        In ``full`` mode, hold in every slot with work, whether or not the deadline needs it.
    """

    mode: Mode
    deadline_us: float
    lookahead_slots: int = DEFAULT_LOOKAHEAD_SLOTS
    tier: int | None = None
    always_hold: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Policy:
        return cls(**{**fields, "mode": Mode(fields["mode"])})

    def check_tier(self, tiers: Sequence[int], gpu_name: str) -> None:
        if self.tier is not None and self.tier not in tiers:
            raise InputError(f"--tier must be one of {', '.join(map(str, tiers))} on {gpu_name}, got {self.tier}")

    def plan(
        self, model: LatencyModel, workload: Workload, tiers: Sequence[int], total_sms: int, can_govern: bool
    ) -> Plan:
        """Size for a throttled card, or govern its power: whichever leaves the co-tenant more."""
        if self.mode == Mode.UNPROTECTED:
            tiers = [total_sms]
        elif self.tier:
            tiers = [self.tier]
        holds = [False] if self.mode != Mode.FULL else [True] if self.always_hold else [False, True]
        worst, usual = workload.worst_counts, workload.usual_counts()

        def sizer(slowdown: float) -> Sizer:
            contended, held = (curve.plus(model.alone, slowdown) for curve in (model.contended, model.held))
            unheld = model.alone if self.mode == Mode.RADIO_ONLY else contended
            free = Sizer(unheld, held, model.critical, tiers, holds, total_sms, workload.slot_us, self.deadline_us)
            # A co-tenant's step outlasts the lookahead, so with no notice only a tier that is kept can be counted on.
            return free.fixed(worst, usual) if workload.notice_slots is None else free

        throttled = sizer(_THROTTLED_SLOWDOWN)
        if self.mode != Mode.FULL or not can_govern:
            return Plan(throttled, False)
        governed = sizer(_GOVERNED_SLOWDOWN)
        if governed.cost(worst, usual, _KEPT_WHEN_GOVERNED) < throttled.cost(worst, usual):
            return Plan(governed, True)
        return Plan(throttled, False)

    def terms(self, sizer: Sizer, workload: Workload, tiers: Sequence[int]) -> Terms:
        if self.mode == Mode.UNPROTECTED:
            return Terms([], 0, 0, False)
        worst = workload.worst_counts
        choices = {counts: sizer.choose(counts) for counts in (worst, *workload.usual_counts())}
        chosen = sorted({sizer.tiers[0], *(choice.tier for choice in choices.values())})
        held_us = [sizer.critical.median_us(counts, choice.tier) for counts, choice in choices.items() if choice.hold]
        larger = [tier for tier in tiers if tier >= chosen[-1]] if not self.tier else chosen
        return Terms(
            tiers=sorted({chosen[0], chosen[len(chosen) // 2], chosen[-1]}),
            unheld_tier=replace(sizer, tiers=larger, holds=[False]).choose(worst).tier,
            window_us=max(workload.slot_us - max(held_us) - _WINDOW_MARGIN_US, _MIN_WINDOW_US) if held_us else 0,
            is_gated=self.mode == Mode.FULL,
        )
