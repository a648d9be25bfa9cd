"""Choose a slot's tier and hold. `native/sizer.h` does the same inside the slot loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cotenant import _native
from cotenant.sizer.model import Curve

_COMPUTE_SHARE, _SATURATING_SHARE = 0.3, 0.6


def speed(share: float) -> float:
    """Return inference's speed on a share of the SMs. Prefill needs all of them, and decoding enough to fill HBM."""
    return share / (_COMPUTE_SHARE + (1 - _COMPUTE_SHARE) * max(share, _SATURATING_SHARE))


class Choice(NamedTuple):
    tier: int
    hold: bool


@dataclass(frozen=True, slots=True)
class Sizer:
    """Of the choices that meet the deadline, takes the one that leaves the co-tenant the most.

    The co-tenant's throughput is taken to be the `speed` of its share of the SMs, times the
    share of the slot for which it is not held. When no choice meets the deadline, the quickest is taken.

    Attributes
    ----------
    unheld, held, critical : Curve
        The slot's time without and with a hold, and the length of the hold.
    tiers, holds : sequence
        What may be chosen. The earliest wins a tie.
    """

    unheld: Curve
    held: Curve
    critical: Curve
    tiers: Sequence[int]
    holds: Sequence[bool]
    total_sms: int
    slot_us: float
    deadline_us: float

    def tail_us(self, counts: Sequence[int], choice: Choice) -> float:
        return (self.held if choice.hold else self.unheld).tail_us(counts, choice.tier)

    def _excess_us(self, counts: Sequence[int], choice: Choice) -> float:
        return max(0.0, self.tail_us(counts, choice) - self.deadline_us)

    def _kept(self, counts: Sequence[int], choice: Choice) -> float:
        is_held = choice.hold and any(counts)
        stopped = min(1.0, self.critical.median_us(counts, choice.tier) / self.slot_us) if is_held else 0
        return speed(1 - choice.tier / self.total_sms) * (1 - stopped)

    def choose(self, counts: Sequence[int]) -> Choice:
        choices = (Choice(tier, hold) for tier in self.tiers for hold in self.holds)
        return min(choices, key=lambda choice: (self._excess_us(counts, choice), -self._kept(counts, choice)))

    def cost(
        self, worst: Sequence[int], usual: Mapping[tuple[int, ...], int], share: float = 1.0
    ) -> tuple[float, float]:
        """Rank sizers: by how late the ``worst`` slot is, then by ``share`` of what the ``usual`` ones leave."""
        kept = sum(weight * self._kept(counts, self.choose(counts)) for counts, weight in usual.items())
        return self._excess_us(worst, self.choose(worst)), -share * kept

    def fixed(self, worst: Sequence[int], usual: Mapping[tuple[int, ...], int]) -> Sizer:
        """Return this sizer with the one tier that has the lowest `cost`."""
        return min((replace(self, tiers=[tier]) for tier in self.tiers), key=lambda each: each.cost(worst, usual))

    def to_native(self) -> _native.Sizer:
        unheld, held, critical = (
            _native.Curve(curve.terms, curve.reserve_us) for curve in (self.unheld, self.held, self.critical)
        )
        limits = (self.total_sms, self.slot_us, self.deadline_us)
        return _native.Sizer(unheld, held, critical, self.tiers, self.holds, *limits)
