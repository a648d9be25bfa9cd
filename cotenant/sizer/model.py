"""Beaver's latency model: the largest set-up term, plus each unit's terms, plus a reserve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Curve:
    """A workload's time under one condition.

    Attributes
    ----------
    terms : sequence of (float, float, float)
        For each kind of work: set-up in µs, SM-parallel work a unit in SM·µs, and SM-insensitive
        time a unit in µs.
    reserve_us : float
        What takes the predicted median GPU time to the p99.9 latency.
    """

    terms: Sequence[Sequence[float]]
    reserve_us: float = 0.0

    def median_us(self, counts: Sequence[int], tier: int) -> float:
        """Predict the GPU time of a slot with ``counts`` units of each kind, on ``tier`` SMs."""
        units = np.asarray(counts)
        setup, parallel, serial = np.asarray(self.terms, np.float64).T
        return float(setup[units > 0].max(initial=0) + (units * parallel).sum() / tier + (units * serial).sum())

    def tail_us(self, counts: Sequence[int], tier: int) -> float:
        return self.median_us(counts, tier) + self.reserve_us

    def plus(self, other: Curve, share: float) -> Curve:
        """Return this curve with ``share`` of the other's terms added."""
        return Curve((np.asarray(self.terms) + share * np.asarray(other.terms)).tolist(), self.reserve_us)


@dataclass(frozen=True, slots=True)
class LatencyModel:
    """A curve for each condition.

    Attributes
    ----------
    alone : Curve
        With no co-tenant.
    contended : Curve
        Beside a co-tenant that floods HBM.
    held : Curve
        Beside that co-tenant, with a hold.
    critical : Curve
        The memory-critical phase of ``held``: how long the hold lasts.
    """

    alone: Curve
    contended: Curve
    held: Curve
    critical: Curve

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> LatencyModel:
        return cls(**{name: Curve(**curve) for name, curve in fields.items()})
