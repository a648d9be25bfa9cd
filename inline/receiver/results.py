"""An occasion's results, and the indications that they become. `docs/outputs.md` explains the fields."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from numpy.typing import NDArray

from inline.channel import PacketChannel
from inline.fronthaul.uplane import NUM_FRAME_IDS
from inline.job import Config
from inline.receiver.template import STAMPS, with_marks

VERSION = 1

Status = Literal["complete", "partial", "lost", "skipped", "misplaced", "refused"]
Backend = Literal["gpu", "cpu"]

_ENCODER = json.JSONEncoder(separators=(",", ":"))


@dataclass(frozen=True, slots=True, kw_only=True)
class Indication:
    """The fields that every channel's indications have."""

    cell: int
    pci: int
    frame: int
    slot: int
    symbol: int
    time_s: float
    status: Status
    backend: Backend | None
    fallback: bool


@dataclass(slots=True)
class Result(ABC):
    """The records of one occasion's jobs. Each channel's subclass turns them into indications."""

    counter_names: ClassVar[tuple[str, ...]]  # the first counts the jobs that gave a record
    cell: int
    channel: PacketChannel
    slot: int  # in which it ended, counted from the last frame 0 before the first packet
    position: int  # of that slot in the run
    symbol: int
    configs: Sequence[Config]  # one for each job
    rntis: Sequence[int]  # one for each job
    is_periodic: bool
    status: Status
    backend: Backend | None = None
    fallback: bool = False
    records: NDArray[Any] | None = None  # one for each job

    @abstractmethod
    def indications(self) -> Iterator[Indication]: ...

    @abstractmethod
    def lines(self) -> str:
        """Return the indications as JSON Lines."""

    def template(self) -> str | None:
        """Return the lines with marks for the `stamps` and the records' floats, if those are all that changes."""
        return with_marks(self.lines(), STAMPS) if self.records is None else None

    def stamps(self) -> list[str]:
        common = self._common()
        return [repr(common[name]) for name in STAMPS]

    @abstractmethod
    def _counts(self, records: NDArray[Any]) -> tuple[int, ...]:
        """Return what ``records`` add to each of `counter_names`."""

    def _common(self) -> dict[str, Any]:
        """Return the fields of `Indication`."""
        cell, first = self.channel.cell, self.slot - self.channel.packets.slots_later
        frame, slot = divmod(first, cell.slots_per_frame)
        where = {"cell": self.cell, "pci": cell.pci, "frame": frame % NUM_FRAME_IDS, "slot": slot}
        how = {"status": self.status, "backend": self.backend, "fallback": self.fallback}
        return where | {"symbol": self.symbol, "time_s": first * cell.slot_us / 1e6} | how

    def _line(self, fields: dict[str, Any]) -> str:
        """Return one indication's line: the common fields, and then these."""
        return _ENCODER.encode({"version": VERSION, "type": self.channel.name, **self._common(), **fields}) + "\n"

    def count(self, counters: Counter[str]) -> None:
        """Add the result to a run's counters."""
        num_jobs = len(self.rntis)
        if self.status != "complete":
            counters["cpu.skipped" if self.status == "skipped" else f"incomplete.{self.status}"] += num_jobs
        if self.records is None:
            return
        if self.backend == "cpu":
            counters["cpu.computed"] += num_jobs
            counters["cpu.fallback"] += num_jobs * self.fallback
        for name, count in zip(self.counter_names, self._counts(self.records), strict=True):
            counters[f"{self.channel.name}.{name}"] += count
