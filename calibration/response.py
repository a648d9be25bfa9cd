"""A co-tenant's response curve: the throughput that it keeps, by how the radio uses the card.

While the radio has a share ``s`` of the SMs, the co-tenant runs at ``(1 - s) ** exponent`` of its ``ceiling``, and
during a hold it does not run. Those two numbers are fitted to measured runs. Each slot also costs it a switch to its
partition and one back, unless it loses less by staying there.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calibration.data_sheet import DataSheet, shipped_sheets
from calibration.stored import open_stored, read_numbers
from cotenant._native import TWO_SWITCHES_NS
from cotenant.base.errors import InputError
from cotenant.base.storage import cache_dir, cache_root
from cotenant.sizer.choice import Response

FORMAT, VERSION = "cotenant-curve", 1
SHIPPED = Path(__file__).with_name("curves")
USUAL_RELIEF = 0.5
"""That of a co-tenant whose own is not known."""

_FOLDER = "curves"
_CEILINGS, _EXPONENTS = np.linspace(0.02, 2, 397)[:, None], np.linspace(0, 2, 101)
_CEILING_DOUBT, _EXPONENT_DOUBT = 0.05, 0.3  # the deviations of what is assumed where the runs cannot tell
_RUN_NOISE, _LOSS_NOISE = 0.01, 0.08  # of a run's retained share, and of the part of it that the radio costs
_USUAL_POWER_WEIGHT = 0.003  # until a run has lost about 5%, the first token's time is inverse to the retained share
_OTHER_CARD_DOUBT = 0.15  # of a baseline that is scaled by data sheets


@dataclass(frozen=True, slots=True)
class Usage:
    """``busy`` has the share of the time for which the radio takes each share of the SMs. ``held`` is that of holds.

    ``slots_per_s`` counts the slots with work.
    """

    busy: Sequence[Sequence[float]] = ()
    held: float = 0.0
    slots_per_s: float = 0.0

    def kept(self) -> NDArray[np.float64]:
        """Return the share of its ceiling that a co-tenant keeps, for each of the exponents that are tried."""
        shares, times = np.array(self.busy, float).reshape(-1, 2).T
        times = times / max(times.sum(), 1)
        speeds = np.where(shares < 1, np.maximum(1 - shares, 1e-9) ** _EXPONENTS[:, None], 0)
        if not (busy := times.sum()):
            return np.ones_like(_EXPONENTS)
        speed, held = speeds @ times / busy, min(self.held, busy)
        switching = 1 - busy + (busy - held) * speed - self.slots_per_s * (TWO_SWITCHES_NS / 1e9)
        return np.asarray(np.maximum(switching, (1 - held) * speed))


@dataclass(frozen=True, slots=True)
class Measurement:
    """A run beside a radio, and its baseline. ``response`` is what the sizer had learnt by its end."""

    scenario: str
    usage: Usage
    retained: float
    baseline: float
    response: Mapping[str, float] | None = None
    first_token_ms: float | None = None
    baseline_first_token_ms: float | None = None
    baseline_decode_per_s: float | None = None

    @classmethod
    def of(cls, scenario: str, usage: Usage, run: Mapping[str, Any]) -> Self:
        """Take the rest from the keys of a summary's ``cotenant``, and its ``response``."""
        tokens, alone, learnt = run.get("tokens") or {}, run.get("baseline_tokens") or {}, run.get("response")
        response = learnt and {key: learnt[key] for key in ("elasticity", "hold_cost", "relief")}
        ms, alone_ms = (each.get("first_token_ms", {}).get("p50") for each in (tokens, alone))
        return cls(scenario, usage, run["retained"], run["baseline"], response, ms, alone_ms, alone.get("decode_per_s"))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        used = stored["usage"]
        usage = Usage(
            [read_numbers(each, 2) for each in used["busy"]], *read_numbers([used["held"], used.get("slots_per_s", 0)])
        )
        response = stored["response"] and {
            key: read_numbers([stored["response"][key]])[0] for key in ("elasticity", "hold_cost", "relief")
        }
        optional = ("first_token_ms", "baseline_first_token_ms", "baseline_decode_per_s")
        retained, baseline = read_numbers([stored["retained"], stored["baseline"]])
        if not (retained and baseline):
            raise ValueError("retained and baseline must be above 0")
        return cls(
            str(stored["scenario"]),
            usage,
            retained,
            baseline,
            response,
            *(stored[key] and read_numbers([stored[key]])[0] for key in optional),
        )


class Range(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ResponseCurve:
    """The runs of one program under one ``load``, on the card ``gpu``. ``memory_gib`` is what it needs, if known."""

    name: str
    gpu: str
    unit: str
    load: str | None
    memory_gib: float | None
    measurements: Sequence[Measurement]

    @classmethod
    def read(cls, path: Path) -> Self:
        with open_stored(path, "curve", VERSION) as stored:
            if not (measurements := [Measurement.from_json(each) for each in stored["measurements"]]):
                raise ValueError("it has no measurement")
            memory_gib = stored["memory_gib"] and read_numbers([stored["memory_gib"]])[0]
            return cls(
                str(stored["name"]), str(stored["gpu"]), str(stored["unit"]), stored["load"], memory_gib, measurements
            )

    def to_bytes(self) -> bytes:
        """Return the file's content, with a line for each measurement."""
        fields = {"format": FORMAT, "version": VERSION, **asdict(self)}
        lines = ",\n".join(map(json.dumps, fields.pop("measurements")))
        return f'{json.dumps(fields)[:-1]}, "measurements": [\n{lines}\n]}}\n'.encode()

    def _learnt(self, key: str, usual: float) -> float:
        return median([each.response[key] for each in self.measurements if each.response] or [usual])

    @property
    def relief(self) -> float:
        return min(self._learnt("relief", USUAL_RELIEF), 1)

    @property
    def response(self) -> Response:
        return Response(*(self._learnt(key, usual) for key, usual in Response()._asdict().items()))

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        """How likely each ceiling and exponent is, given the runs and the exponent that the sizer learnt in them."""
        squares = ((_CEILINGS - 1) / _CEILING_DOUBT) ** 2
        squares = squares + ((_EXPONENTS - self.response.elasticity) / _EXPONENT_DOUBT) ** 2
        for run in self.measurements:
            kept = run.usage.kept()
            squares = squares + ((_CEILINGS * kept - run.retained) / _noise(float(np.median(kept)))) ** 2
        weights = np.exp((np.min(squares) - squares) / 2)
        return np.asarray(weights / weights.sum())

    def retained(self, usage: Usage) -> Range:
        """Predict the retained share. Its range is two deviations of the fit's doubt and of a run's own noise."""
        kept = usage.kept()
        mean = float((self._weights * _CEILINGS * kept).sum())
        doubt = float((self._weights * (_CEILINGS * kept - mean) ** 2).sum())
        reach = 2 * math.sqrt(doubt + _noise(float(np.median(kept))) ** 2)
        mean = min(mean, max(1, *(each.retained for each in self.measurements)))  # a gain counts only if it was seen
        return Range(mean, max(mean - reach, 0), mean + reach)

    def alone(self, gpu: str, sheet: DataSheet | None) -> tuple[Range | None, Range | None]:
        """Return its throughput and its first token's time with a card to itself.

        On another card than its own, decoding is scaled by the bandwidth, and prefill by the tensor cores' speed.
        """
        baseline = median(each.baseline for each in self.measurements)
        firsts_ms = [ms for each in self.measurements if (ms := each.baseline_first_token_ms)]
        decodes = [per_s for each in self.measurements if (per_s := each.baseline_decode_per_s)]
        own, doubt, slower = shipped_sheets().get(self.gpu), 0.0, 1.0
        if gpu != self.gpu or sheet != own:
            if not (own and sheet and decodes):
                return None, None
            decoding, doubt, slower = (
                min(baseline / median(decodes), 1),
                _OTHER_CARD_DOUBT,
                own.bf16_tflops / sheet.bf16_tflops,
            )
            baseline /= decoding * own.bandwidth_gb_s / sheet.bandwidth_gb_s + (1 - decoding) * slower
        values = (baseline, median(firsts_ms) * slower if firsts_ms else None)
        throughput, first_ms = (it and Range(it, it * (1 - doubt), it * (1 + doubt)) for it in values)
        return throughput or None, first_ms or None

    def first_token_ms(self, alone_ms: Range, retained: Range) -> Range | None:
        """Predict the median. It grows as a power of one over the retained share, and the runs scatter around that."""
        runs = [
            (-math.log(each.retained), math.log(each.first_token_ms / each.baseline_first_token_ms))
            for each in self.measurements
            if each.first_token_ms and each.baseline_first_token_ms
        ]
        if not (runs and retained.low):
            return None
        losses, delays = np.array(runs).T
        power = max((losses @ delays + _USUAL_POWER_WEIGHT) / (losses @ losses + _USUAL_POWER_WEIGHT), 0)
        factors = np.exp([0, *(delays - power * losses)])
        return Range(
            float(alone_ms.value / retained.value**power),
            float(alone_ms.low * factors.min() / retained.high**power),
            float(alone_ms.high * factors.max() / retained.low**power),
        )


def _noise(kept: float) -> float:
    return math.hypot(_RUN_NOISE, _LOSS_NOISE * (1 - kept))


def own_path(name: str, gpu: str) -> Path:
    """Return the file of a user's own curve."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
        raise InputError(f"a curve's name has up to 64 small letters, digits, dots and dashes; got {name[:70]!r}")
    return cache_dir(_FOLDER) / f"{name}+{re.sub(r'[^a-z0-9]+', '-', gpu.lower())[:100]}.json"


def _paths() -> Iterator[Path]:
    for folder in (cache_root() / _FOLDER, SHIPPED):
        yield from sorted(folder.glob("*.json"))


def find_curves(model: str) -> list[ResponseCurve]:
    """Return the curves of ``model``, which is a name or a file, with the user's own first."""
    if Path(model).is_file():
        return [ResponseCurve.read(Path(model))]
    names = {path: path.stem.partition("+")[0] for path in _paths()}
    if not (found := [ResponseCurve.read(path) for path, name in names.items() if name == model.lower()]):
        known = ", ".join(sorted(set(names.values())))
        raise InputError(f"--model {model}: no such file, and no curve of that name; there are those of {known}")
    return found
