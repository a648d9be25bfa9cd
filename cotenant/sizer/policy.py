"""The sizer that each mode gives a workload, and whether the card's power is governed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from cotenant.base.errors import InputError
from cotenant.base.modes import TIER_STEP, Gate, Mode
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.demand import Demand
from cotenant.sizer.model import LatencyModel
from cotenant.sizer.policy_file import PolicyFile
from cotenant.sizer.sizing_policy import Beaver, RadioOnly, SizingPolicy, StaticSplit

DEFAULT_LOOKAHEAD_SLOTS = 4
MAX_LOOKAHEAD_SLOTS = 16

# How much longer the radio's own work takes at the SM clock that a co-tenant can cause, as measured on an
# H200: by using the tensor cores, and by driving the card into its power limit.
GOVERNED_SLOWDOWN = 0.12
THROTTLED_SLOWDOWN = 1.0
_MOST_KEPT_WHEN_GOVERNED = 0.8  # a co-tenant that is left more than about this share runs into the power limit
_OVERRUN_US = 30  # by which a co-tenant's piece may outlast its prediction, and so delay a slot
EDGE_US = 40  # a co-tenant's kernels start and end at other times than a slot does
_BUILT_IN = {Mode(each.mode): each for each in (RadioOnly, Beaver)}


@dataclass(frozen=True, slots=True)
class SharingConfig:
    """How a co-tenant that is a user's command must share the GPU. Unless it ``is_confined``, it needs no shim."""

    is_confined: bool
    is_gated: bool
    gate: Gate = Gate.TIMETABLE
    sm_step: int = TIER_STEP


class Plan(NamedTuple):
    sizer: Sizer
    is_governed: bool


def plan_together(classes: Sequence[Callable[[bool], Plan]]) -> list[Plan]:
    """Return a plan for each of a card's deadline classes. If any needs the power governed, all are sized for that.

    Each of ``classes`` is a `Policy.plan` that lacks only ``is_governed``.
    """
    plans = [plan(False) for plan in classes]
    return [plan(True) for plan in classes] if len({each.is_governed for each in plans}) > 1 else plans


@dataclass(frozen=True, slots=True)
class Policy:
    """How a run shares the GPU.

    Attributes
    ----------
    tier : int or None
        A static split, in place of the sizer's choice.
    always_hold : bool
        In ``full`` mode, hold in every slot with work, whether or not the deadline needs it.
    file : PolicyFile or None
        A user's sizing policy, in place of the mode's own.
    """

    mode: Mode
    deadline_us: float
    lookahead_slots: int = DEFAULT_LOOKAHEAD_SLOTS
    tier: int | None = None
    always_hold: bool = False
    file: PolicyFile | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Policy:
        return cls(**{**fields, "mode": Mode(fields["mode"]), "file": fields["file"] and PolicyFile(**fields["file"])})

    def settings(self) -> dict[str, Any]:
        """Return the settings for a run's record. A user's policy stands as the mode, by the name of its class."""
        settings = {name: value for name, value in asdict(self).items() if name != "file"}
        if self.file:
            settings |= {"mode": self.file.name, "policy": {"file": self.file.path, "mode": self.mode}}
        return settings

    def check_tier(self, tiers: Sequence[int], gpu_name: str) -> None:
        if self.tier is not None and self.tier not in tiers:
            raise InputError(f"--tier must be one of {', '.join(map(str, tiers))} on {gpu_name}, got {self.tier}")

    def _allowed(self, sizing: SizingPolicy, offered: Sequence[int]) -> Sequence[int]:
        if not self.mode.is_partitioned:
            return offered[-1:]
        if self.tier:
            return StaticSplit(self.tier).tiers(offered)
        return self.file.tiers(sizing, offered) if self.file else sizing.tiers(offered)

    def sizer(
        self, model: LatencyModel, workload: Demand, columns: Sequence[int], slowdown: float, with_margins: bool = True
    ) -> Sizer:
        """Return the sizer for a clock at which the radio takes longer by ``slowdown``. The last column is the card."""
        sizing = self.file.load() if self.file else _BUILT_IN.get(self.mode, SizingPolicy)()
        allowed = self._allowed(sizing, columns)
        holds = [False] if self.mode != Mode.FULL else [True] if self.always_hold else [False, True]
        alone, contended, held = (
            curve.table(columns, with_margins=with_margins) for curve in (model.alone, model.contended, model.held)
        )
        beside = held if self.mode.gate == Gate.FLAG else contended  # flags go up in every slot
        no_hold = alone if self.mode == Mode.RADIO_ONLY else beside.plus(alone, slowdown)
        overrun_us = _OVERRUN_US if with_margins and len(allowed) > 1 and not sizing.takes_fewest else 0
        tables = [replace(it, reserve_us=it.reserve_us + overrun_us) for it in (no_hold, held.plus(alone, slowdown))]
        sizer = Sizer(
            tables[0],
            tables[1],
            model.critical.table(columns),
            allowed,
            holds,
            workload.worst_counts,
            self.deadline_us,
            edge_us=EDGE_US + workload.arrival_us,
            usual_share=1 / (1 + slowdown),
            takes_fewest=bool(sizing.takes_fewest),
            follows_drift=bool(sizing.follows_drift),
            least_drift=-1 if self.mode == Mode.FULL else 0,
        )
        return self.file.tabulate(sizing, sizer) if self.file else sizer

    def plan(
        self,
        model: LatencyModel,
        workload: Demand,
        tiers: Sequence[int],
        total_sms: int,
        can_govern: bool,
        is_governed: bool = False,
    ) -> Plan:
        """Size for a throttled card, or govern its power: whichever leaves the co-tenant more.

        There is no such choice if the card ``is_governed`` for another deadline class.
        """
        sizer, worst = partial(self.sizer, model, workload, [*tiers, total_sms]), workload.worst_counts
        wait_us = workload.arrival_us if workload.rooms_us else 0  # queued work waits for the rest of its slot
        room_us = min(workload.rooms_us, default=math.inf)

        def rank(sizer: Sizer, most: float) -> tuple[float, float, bool, float]:
            sizer = replace(sizer, deadline_us=sizer.deadline_us - wait_us)
            tail_us, claimed_us = (
                sizer.tail_us(worst, it) for it in (sizer.choose(worst), Choice(sizer.worst_tier, False))
            )
            is_claim_safe = len(sizer.tiers) == 1 or claimed_us <= sizer.deadline_us
            kept = sizer.kept(workload.usual_counts(), workload.period_us)
            _, _, busy_us, _ = sizer.native.size(worst, 0, room_us)
            return -max(tail_us, sizer.deadline_us), min(room_us - busy_us, 0), is_claim_safe, min(most, kept)

        if self.mode == Mode.RADIO_ONLY:  # nothing lowers the clock
            return Plan(sizer(0), False)
        if self.mode == Mode.BEAVER:  # whose policy knows nothing of power
            return Plan(sizer(GOVERNED_SLOWDOWN), False)
        throttled = sizer(THROTTLED_SLOWDOWN)
        governed = sizer(GOVERNED_SLOWDOWN) if self.mode == Mode.FULL and can_govern else None
        if governed and (is_governed or rank(governed, _MOST_KEPT_WHEN_GOVERNED) > rank(throttled, 1)):
            return Plan(governed, True)
        return Plan(throttled, False)

    def sharing_config(self, sm_step: int = TIER_STEP) -> SharingConfig:
        gate = self.mode.gate
        return SharingConfig(self.mode != Mode.UNPROTECTED, gate is not None, gate or Gate.TIMETABLE, sm_step)
