"""What is recorded of each slot, and how long a run lasts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.workload import SlotWork

IDLE, SKIPPED, DONE = range(3)

RECORD_DTYPE = np.dtype(
    [(name, "<u4") for name in ("status", "planned_tier", "tier", "hold", "claimed_tier")]
    + [(name, "<f4") for name in ("predicted_us", "latency_us", "gpu_us", "critical_us", "late_us", "launch_us")]
)
"""``Record`` in `native/slot_loop.h`. `docs/formats.md` explains the fields."""

Records = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Length:
    """A run ends after this many slots, or this many with work: whichever is given."""

    slots: int | None = None
    work_slots: int | None = None

    def limit(self, slots: Iterator[SlotWork]) -> Iterator[SlotWork]:
        worked = 0
        for number, work in enumerate(slots, 1):
            yield work
            worked += any(work.counts)
            if number == self.slots or worked == self.work_slots:
                return
