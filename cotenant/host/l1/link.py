"""The messages and shared memory between the host and an L1. `native/l1/link.h` is the other side.

The L1 declares itself, and gets ``W`` (the card, MPS and three files) and ``K`` (the `SlotIo` kernels). It then lists
its tiers, and gets ``G`` to go. ``S`` brings its sizer, before that or later. ``R`` refuses it at any point.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cotenant import _native
from cotenant.base.errors import CotenantError
from cotenant.scheduler.slots import RECORD_DTYPE
from cotenant.scheduler.workload import MAX_COUNT, MAX_OWN_KINDS
from cotenant.sizer.demand import Demand, Kind
from cotenant.sizer.policy import MAX_LOOKAHEAD_SLOTS

PROTOCOL = 2
NUM_ENTRIES = 8192

ENTRY_DTYPE = np.dtype(
    [
        ("order", "<i8"),
        ("own_us", "<f4"),
        ("is_short_notice", "<u4"),
        ("counts", "<u4", MAX_OWN_KINDS),
        ("record", RECORD_DTYPE),
    ],
    align=True,
)
_HOSTS = dict.fromkeys(["order", "lease_ns", "drain_ns", "forced_idle_ns"], "<i8")
_L1S = dict.fromkeys(["announced", "written", "is_drained", "comparisons"], "<i8")
_L1S |= dict.fromkeys(["elasticity", "hold_cost"], "<f8")
SHARED_DTYPE = np.dtype(
    {
        "names": [*_HOSTS, *_L1S, "entries"],
        "formats": [*_HOSTS.values(), *_L1S.values(), (ENTRY_DTYPE, NUM_ENTRIES)],
        "offsets": [*range(0, 8 * len(_HOSTS), 8), *range(64, 64 + 8 * len(_L1S), 8), 128],
    }
)

Entries = NDArray[Any]


class Refusal(CotenantError):
    """The reason why an L1 is not served, which is sent to it."""


def _whole(value: object, name: str, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise Refusal(f"{name} must be from {low:,} to {high:,}, got {value!r:.40}")
    return value


def _name(value: object) -> str:
    if not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= 80):
        raise Refusal(f"a name must be 1 to 80 printable characters, got {value!r:.40}")
    return value


@dataclass
class Declaration(Demand):
    """A ``cotenant_config``."""

    name: str
    slot_us: float
    lookahead_slots: int
    kinds: tuple[Kind, ...]
    notice_slots: int | None = None

    @classmethod
    def read(cls, message: bytes) -> Self:
        ours = [PROTOCOL, SHARED_DTYPE.itemsize, _native.TIMETABLE_BYTES + _native.MAX_CLAIMS * _native.CLAIM_BYTES]
        try:
            fields = json.loads(message)
            if [fields.get(key) for key in ("protocol", "shared_bytes", "timetable_bytes")] != ours:
                raise Refusal("its libcotenant.so is of another release than this host")
            kinds = tuple(
                Kind(_name(name), _whole(most, f"the max_count of {name}", 1, MAX_COUNT), stage=name)
                for name, most in fields["kinds"]
            )
            if len({kind.key for kind in kinds}) != _whole(len(kinds), "num_kinds", 1, MAX_OWN_KINDS):
                raise Refusal("two kinds have the same name")
            lookahead = _whole(fields["lookahead_slots"], "lookahead_slots", 1, MAX_LOOKAHEAD_SLOTS)
            return cls(_name(fields["name"]), _whole(fields["slot_ns"], "slot_ns", 1, 10**9) / 1000, lookahead, kinds)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise Refusal("its first message is no declaration") from None

    @property
    def build(self) -> str:
        """The key of the L1's kernels in a profile."""
        return hashlib.sha256(f"l1 {self.name}".encode()).hexdigest()[:24]


def read_tiers(message: bytes, num_sms: int) -> list[int]:
    """Return the L1's tiers, without the whole card."""
    try:
        *tiers, whole = (_whole(each, "a tier", 1, num_sms) for each in json.loads(message)["tiers"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Refusal("its second message lists no tiers") from None
    if not tiers or whole != num_sms or sorted({*tiers, whole}) != [*tiers, whole]:
        raise Refusal(f"its tiers must rise to the card's {num_sms} SMs; it has {whole}")
    return tiers
