"""A card's fitted terms, stored as versioned JSON. `docs/formats.md` gives the format."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path

from calibration.stored import Measured, open_stored, read_identity, read_time_us
from cotenant.gpu.driver import GpuInfo
from cotenant.sizer.model import Curve, LatencyModel
from cotenant.storage import write_whole
from cotenant.workload import Kind

FORMAT = "cotenant-profile"
VERSION = 1

_CURVES = [curve.name for curve in fields(LatencyModel)]


@dataclass(frozen=True, slots=True)
class Terms:
    """One kind of work under one condition. ``median_error`` is the fit's, on its own samples."""

    setup_us: float
    parallel_sm_us: float
    serial_us: float
    reserve_us: float
    median_error: float

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in astuple(self)):
            raise ValueError("every term must be a number of at least 0")


@dataclass(frozen=True, slots=True)
class KindFit:
    """The terms of each curve, for up to ``max_count`` units a slot and deadlines up to ``range_us``."""

    max_count: int
    range_us: float
    curves: dict[str, Terms]


@dataclass(slots=True)
class Profile(Measured):
    FOLDER = "profiles"

    kinds: dict[str, KindFit] = field(default_factory=dict)

    @classmethod
    def find(cls, gpu: GpuInfo, build: str) -> Profile:
        return cls.of((gpu.name, gpu.num_sms, gpu.cuda_version, build))

    @classmethod
    def read(cls, path: Path) -> Profile:
        with open_stored(path, "profile", VERSION) as stored:
            kinds = {
                key: KindFit(
                    int(fit["max_count"]),
                    read_time_us(fit["range_us"]),
                    {name: Terms(**fit["curves"][name]) for name in _CURVES},
                )
                for key, fit in stored["kinds"].items()
            }
            return cls(*read_identity(stored), kinds)

    def save(self) -> None:
        write_whole(self.path, json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1).encode())

    def lacking(self, kinds: Sequence[Kind], deadline_us: float) -> list[int]:
        """Return the numbers of the kinds that were not swept, or not as far as they now go."""
        swept = {key: fit.max_count for key, fit in self.kinds.items() if fit.range_us >= deadline_us}
        return [number for number, kind in enumerate(kinds) if swept.get(kind.key, 0) < kind.max_count]

    def model(self, kinds: Sequence[Kind]) -> LatencyModel:
        """Compose the kinds' fits. As in Beaver, the largest reserve is added once."""

        def curve(name: str) -> Curve:
            terms = [self.kinds[kind.key].curves[name] for kind in kinds]
            return Curve([astuple(each)[:3] for each in terms], max(each.reserve_us for each in terms))

        return LatencyModel(*map(curve, _CURVES))
