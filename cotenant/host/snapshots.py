"""Snapshots of who had which SMs, from the radio's spans and the co-tenants' stays in the timetable."""

import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cotenant.report.summary import Snapshot
from cotenant.scheduler.timetable import TimetableFiles

LENGTH_NS = 10_000_000

_FIRST_EVERY_S, _MOST_KEPT = 0.05, 16


def _whole_entries(ring: NDArray[np.void], count: int, later_count: int) -> tuple[list[np.void], bool]:
    """Return the entries of a ring that nobody wrote while it was read, and whether it has lost earlier ones.

    ``count`` was read before the ring, and ``later_count`` after it.
    """
    first = max(0, max(count, later_count) + 1 - len(ring))
    return [ring[number % len(ring)] for number in range(first, count)], first > 0


def _words(entry: np.void, *names: str) -> tuple[int, ...]:
    return tuple(int(entry[name]) for name in names)


def _within(rows: list[tuple[int, ...]], start_ns: int, end_ns: int) -> Iterator[list[float]]:
    for from_ns, until_ns, *rest in rows:
        if (from_ns := max(from_ns, start_ns)) < (until_ns := min(until_ns, end_ns)):
            yield [round((from_ns - start_ns) / 1e3, 1), round((until_ns - start_ns) / 1e3, 1), *rest]


def take_snapshot(files: TimetableFiles, num_sms: int) -> Snapshot | None:
    """Return the time up to the co-tenants' last finished work, unless either side had no SMs in it.

    It lasts `LENGTH_NS`, or as far back as the rings reach. A co-tenant can write anything, so all is checked.
    """
    (table, claims), (later_table, later_claims) = files.read(), files.read()
    now_ns, known_from_ns = time.monotonic_ns(), [0]
    stays: list[tuple[int, ...]] = []
    for claim, later in zip(claims, later_claims, strict=True):
        entries, has_lost = _whole_entries(claim["stays"], int(claim["num_stays"]), int(later["num_stays"]))
        found = (_words(each, "start_ns", "end_ns", "tier") for each in entries)
        rows = [(at, end, num_sms - tier) for at, end, tier in found if 0 < at < end <= now_ns and 0 <= tier < num_sms]
        known_from_ns += [row[0] for row in rows[:1] if has_lost]
        stays += rows
    spans, has_lost = _whole_entries(table["spans"], int(table["num_spans"]), int(later_table["num_spans"]))
    known_from_ns += [int(span["start_ns"]) for span in spans[:1] if has_lost]
    # The radio lowers a span's lapse to its real end.
    slots = [_words(span, "start_ns", "lapse_ns", "tier") for span in spans if 0 < span["tier"] <= num_sms]
    holds = [_words(span, "hold_start_ns", "hold_end_ns", "lapse_ns") for span in spans if span["hold"]]
    end_ns = max((end for _, end, _ in stays), default=0)
    start_ns = max(end_ns - LENGTH_NS, *known_from_ns)
    snapshot = Snapshot(
        length_us=round((end_ns - start_ns) / 1e3, 1),
        reserved_sms=min(max(int(table["reserved"]), 0), num_sms),
        radio=list(_within(slots, start_ns, end_ns)),
        holds=list(_within([(start, min(ends)) for start, *ends in holds], start_ns, end_ns)),
        cotenant=sorted(_within(stays, start_ns, end_ns)),
    )
    return snapshot if snapshot["radio"] and snapshot["cotenant"] and snapshot["length_us"] else None


class Snapshots:
    """Keeps a few snapshots that are spread evenly over a run, whose length is not known."""

    def __init__(self, files: TimetableFiles, num_sms: int) -> None:
        self._files, self._num_sms = files, num_sms
        self._kept: list[Snapshot] = []
        self._every_s = _FIRST_EVERY_S
        self._due_s = time.monotonic() + self._every_s

    def poll(self) -> None:
        """Take a snapshot, if one is due."""
        if (now_s := time.monotonic()) < self._due_s:
            return
        snapshot = take_snapshot(self._files, self._num_sms)
        self._kept += [snapshot] if snapshot else []
        if len(self._kept) == _MOST_KEPT:
            self._kept, self._every_s = self._kept[1::2], 2 * self._every_s
        self._due_s = now_s + (self._every_s if snapshot else _FIRST_EVERY_S)

    def middle(self) -> Snapshot | None:
        return self._kept[len(self._kept) // 2] if self._kept else None
