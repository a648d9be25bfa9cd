"""Spans and holds on a TDD pattern, for an unmodified gNB. This module runs as a process that publishes them."""

import ctypes
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from cotenant import _native
from cotenant.base.channel import Channel, serve
from cotenant.base.errors import CotenantError, InputError
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.device import WAIT_TIMEOUT_S, Gpu, Stream
from cotenant.gpu.driver import CudaError
from cotenant.scheduler.slot_io import SOURCE, STAMP_BYTES, SlotIo
from cotenant.scheduler.timetable import TIMETABLE_DTYPE, Timetable, TimetableFiles
from cotenant.scheduler.workload import SLOT_DTYPE

PERIOD_NS = 20_000_000
"""A period of ``CLOCK_REALTIME`` that every TDD pattern divides (TS 38.213, clause 11.1). One starts at each second."""

_AHEAD_NS, _TICK_S = 20_000_000, 0.004
_SAMPLE_EVERY_NS, _FIRST_SAMPLES = 20_000_000, 41
_SPIN_NS = 2_000_000


@dataclass(frozen=True, slots=True)
class Pattern:
    """The start and the length of each hold within `PERIOD_NS`, in ns. The holds are sorted and disjoint.

    Without ``stops_memory``, co-tenants only leave the radio's SMs for these times, and go on running on the rest.
    """

    holds: list[tuple[int, int]]
    stops_memory: bool = True

    @classmethod
    def merged(cls, spans: Iterable[tuple[int, int]]) -> "Pattern":
        """Join the ``spans`` that touch, modulo the period. Each is a start and an end. With no gap, none is left."""
        wrapped = [(start % PERIOD_NS, end - start) for start, end in spans]
        joined: list[list[int]] = []
        for start, length in sorted((at + n * PERIOD_NS, length) for at, length in wrapped for n in (-1, 0, 1)):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], start + length)
            else:
                joined.append([start, start + length])
        return cls(
            [(start, end - start) for start, end in joined if 0 <= start < PERIOD_NS and end - start < PERIOD_NS]
        )

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Pattern":
        return cls([(at, length) for at, length in fields["holds"]], fields["stops_memory"])

    @property
    def held_share(self) -> float:
        return self.stops_memory * sum(length for _, length in self.holds) / PERIOD_NS

    def between(self, after_ns: int, until_ns: int) -> Iterator[tuple[int, int]]:
        """Yield the holds that start after one time, and no later than the other."""
        for period_ns in range(after_ns - after_ns % PERIOD_NS, until_ns + 1, PERIOD_NS):
            yield from ((period_ns + at, length) for at, length in self.holds if after_ns < period_ns + at <= until_ns)


class _Clock:
    """Maps ``CLOCK_REALTIME`` to the GPU's, by the timestamps of an empty slot."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        library, size = gpu.load(compile_cubin(SOURCE, gpu.info.arch)), SLOT_DTYPE.itemsize
        self._stream, self._timestamps = stream, gpu.pinned(STAMP_BYTES).view(np.uint64)
        kernels = library.kernel("begin_slot", 32), library.kernel("end_slot", 1)
        self._slot_io = SlotIo(gpu.upload(np.zeros(size, np.uint8)), size, 0, self._timestamps.ctypes.data, 0, *kernels)
        self.map, self._sampled_ns = _native.ClockMap(), 0
        for _ in range(_FIRST_SAMPLES):
            self._sample()

    def _sample(self) -> None:
        self._timestamps[:] = 1 << 32  # the slot's sequence number is 0
        started_ns = self._sampled_ns = time.monotonic_ns()
        self._slot_io.end(self._stream)
        while self._timestamps[0] >> 32 or self._timestamps[1] >> 32:
            if (waited_ns := time.monotonic_ns() - started_ns) > 1e9 * WAIT_TIMEOUT_S:
                raise CotenantError("the GPU did not report its time")
            if waited_ns > _SPIN_NS:
                self._stream.wait()
        seen_ns, gpu_ns = time.time_ns(), int(self._timestamps[1]) << 32 | int(self._timestamps[0])
        self.map.add(seen_ns - (time.monotonic_ns() - started_ns), seen_ns, gpu_ns)
        self._stream.wait()

    def keep_up(self) -> None:
        if time.monotonic_ns() - self._sampled_ns >= _SAMPLE_EVERY_NS:
            self._sample()


class _Publisher:
    """Keeps the pattern's next spans and holds in the timetable. Each lasts for its whole lease."""

    def __init__(self, timetable: Timetable, stream: Stream, tier: int, pattern: Pattern, clock: _Clock) -> None:
        self._holds, self._clock = _native.HoldTable(int(stream.handle), timetable.holds), clock
        memory = (ctypes.c_char * TIMETABLE_DTYPE.itemsize).from_address(timetable.spans)
        self._table = np.frombuffer(memoryview(memory), TIMETABLE_DTYPE)[0]
        self.published = self._num_spans = self._last_start_ns = 0  # the first counts holds
        self._ends_ns = deque[int]()  # of the spans that are not over
        self.change(tier, pattern)

    def change(self, tier: int, pattern: Pattern) -> None:
        """Use this tier and pattern for all that has not been announced yet."""
        self._tier, self._pattern, self._table["worst"] = tier, pattern, tier
        _native.fence()
        self._table["reserved"] = 0 if pattern.holds else tier

    def publish(self) -> None:
        now_ns, to_monotonic_ns = time.time_ns(), time.monotonic_ns() - time.time_ns()
        was_set_back = self._last_start_ns > now_ns + _AHEAD_NS
        self._holds.expire(over_ns := self._last_start_ns + PERIOD_NS if was_set_back else now_ns)
        while self._ends_ns and self._ends_ns[0] <= over_ns:
            self._ends_ns.popleft()
        num_open = len(self._ends_ns)
        coming = self._pattern.between(self._last_start_ns if num_open else now_ns, now_ns + _AHEAD_NS)
        try:
            for start_ns, length_ns in islice(coming, max(0, _native.HOLD_RING - 1 - num_open)):
                hold = self._hold(start_ns, length_ns) if self._pattern.stops_memory else 0
                self._announce(start_ns + to_monotonic_ns, length_ns, hold)
                self._ends_ns.append(start_ns + length_ns)
                self._last_start_ns = start_ns
            self._holds.release_expired()
        except RuntimeError as error:
            raise CudaError(str(error)) from None
        after_ns = max(self._last_start_ns, now_ns)
        if following := next(self._pattern.between(after_ns, after_ns + PERIOD_NS), None):
            _native.fence()
            self._table["announced_until_ns"] = following[0] + to_monotonic_ns

    def _hold(self, start_ns: int, length_ns: int) -> int:
        self.published += 1
        return self._holds.append(start_ns, self._clock.map.to_gpu(start_ns), length_ns, length_ns, self._tier)

    def _announce(self, start_ns: int, length_ns: int, hold: int) -> None:
        table, times = self._table, (start_ns, start_ns + length_ns, start_ns + length_ns)
        span = (self._tier, *times, 0, hold, *(times if hold else (0, 0, 0)))
        table["spans"][self._num_spans % len(table["spans"])] = span
        self._num_spans += 1
        _native.fence()  # an Arm core may reorder NumPy's stores
        table["num_spans"] = self._num_spans


def _main(channel: Channel) -> None:
    start = channel.wait()
    with Gpu() as gpu:
        streams = create_partitions(gpu, "radio")
        if (tier := start["tier"]) not in streams:
            raise InputError(f"--reserve-sms must be one of {', '.join(map(str, streams))} on {gpu.info.name}")
        timetable = Timetable(gpu, TimetableFiles(**start["files"]), "radio")
        clock = _Clock(gpu, streams[tier])
        publisher = _Publisher(timetable, gpu.stream, tier, Pattern.from_json(start["pattern"]), clock)
        channel.send("ready")
        while True:
            publisher.publish()
            if request := channel.receive(_TICK_S):
                if request["type"] == "change":
                    publisher.change(request["tier"], Pattern.from_json(request["pattern"]))
                channel.send("published", holds=publisher.published)
            clock.keep_up()


if __name__ == "__main__":
    serve(_main)
