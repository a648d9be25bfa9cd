"""What the sizer knows of a job: its kinds of work, and how much of each a slot can hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Kind:
    """A unit of work with its own coefficients in the latency model, such as one shape of SRS.

    Attributes
    ----------
    key : str
        Names the unit in profiles. Units with equal keys cost the same.
    max_count : int
        The most that one slot holds.
    stage : str
        The kernel that does it. The kinds of one stage are adjacent, and are dealt out to its blocks in that order.
    blocks_per_sm, pieces : int
        How many of those blocks an SM holds, and over how many of them one unit can spread.
    family : str
        Kinds of a family differ only in their ``sizes``, so one that was never swept is estimated from the others.
    sizes : tuple of float
        Positive numbers that its time grows with, at most in proportion to each.
    is_queued : bool
        Whether each of its stage's blocks takes the next piece when it is free. The kinds must then be slowest first.
    """

    key: str
    max_count: int
    stage: str = ""
    blocks_per_sm: int = 1
    pieces: int = 1
    family: str = ""
    sizes: tuple[float, ...] = ()
    is_queued: bool = False


def num_stages(kinds: Sequence[Kind]) -> int:
    return len({kind.stage for kind in kinds})


def of_one_kind(kind: int, count: int, num_kinds: int) -> tuple[int, ...]:
    """Return the counts of a slot with ``count`` units of one kind, and no other work."""
    return tuple(count * (number == kind) for number in range(num_kinds))


class Demand:
    """All that the sizer knows of a job.

    Attributes
    ----------
    slot_us : float
        The period of the slot clock.
    kinds : tuple of Kind
    notice_slots : int or None
        How far ahead all work is known. With None, only the lookahead is.
    rooms_us : tuple of float
        Only for work that may span slots: for each slot of a period, the time until the next that may have any work.
        The job's slots are then queued, and run one at a time (`native/slot_loop.h`).
    may_end_early : bool
        Whether the data can make a slot quicker than calibrated. A quick slot then says nothing of contention.
    """

    slot_us: float
    kinds: tuple[Kind, ...]
    notice_slots: int | None
    rooms_us: tuple[float, ...] = ()
    may_end_early = False

    @property
    def worst_counts(self) -> tuple[int, ...]:
        return tuple(kind.max_count for kind in self.kinds)

    @property
    def period_us(self) -> float:
        """The time that each of `usual_counts` stands for."""
        return self.slot_us

    @property
    def arrival_us(self) -> float:
        """For how long after a slot's first work more of it may come."""
        return 0

    def turn_shares(self) -> tuple[float, ...]:
        """Return, for each kind, the share of a calibrated turn that its data takes on average. It may take seconds."""
        return (1.0,) * len(self.kinds)

    def usual_counts(self) -> Counter[tuple[int, ...]]:
        """Return how often periods of each size occur, idle ones too, as far as configuration tells."""
        return Counter([self.worst_counts])
