"""A workload's graphs on every tier, the rings that feed them, and the native loop that launches them."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant import _native
from cotenant.base.cores import lock_memory, take_core
from cotenant.base.errors import CotenantError
from cotenant.base.modes import TIER_STEP
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.device import Gpu, Stream
from cotenant.scheduler.slot_io import SOURCE as SLOT_IO_SOURCE
from cotenant.scheduler.slot_io import SlotIo
from cotenant.scheduler.slots import DONE, IDLE, RECORD_DTYPE, SKIPPED, Records
from cotenant.scheduler.timetable import Timetable
from cotenant.scheduler.workload import SLOT_DTYPE, SlotWork, Workload

START_IN_NS = 50_000_000

_RESULT_RING_BYTES = 256 << 20
# One core cannot read and clear a megabyte of results in every slot.
_BYTES_FOR_THREADS, _CHECKING_THREADS = 256 << 10, 3
_POLL_S = 0.005
_FOLLOW_POLL_S = 0.002  # a source keeps fewer results than our ring
_TIMED_LAUNCHES = 41
_UNSET = [np.inf if name == "input_us" else 0 for name in RECORD_DTYPE.names or ()][4:]  # the fields behind `hold`


Report = Callable[[Records, Counter[str]], bool]


class Step(NamedTuple):
    """A slot to run. The tier and the hold count only in a run that has no sizer."""

    work: SlotWork
    tier: int = 0
    hold: bool = False


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _check(running: Future[None]) -> None:
    if error := running.exception():
        raise CotenantError(f"the slot loop stopped: {error}")


class SlotRunner:
    """Runs a loaded workload on ``gpu``, which owns all that is made here.

    Attributes
    ----------
    tiers : list of int
        The sizes of the radio's partitions, in SMs. A slot can run on the whole GPU too.
    realtime_status : dict
        The core, priority and locked memory of the last run: the summary's ``loop``.
    """

    def __init__(self, gpu: Gpu, timetable: Timetable, workload: Workload, sm_step: int = TIER_STEP) -> None:
        self._workload = workload
        self.realtime_status: dict[str, int | None] = {}
        self._pending: deque[SlotWork] = deque()  # fed, and not yet collected
        self._collected, self._check_every = 0, 1
        self._checkers = gpu.own(ThreadPoolExecutor(_CHECKING_THREADS, "checker"), ThreadPoolExecutor.shutdown)
        words, result_bytes = _round_up(workload.descriptor_words, 4), _round_up(workload.result_bytes, 128)
        # Python works this far ahead of the loop and behind it, so that its pauses cost no slot.
        self._depth = depth = int(np.clip(_RESULT_RING_BYTES // result_bytes, 512, 2048))
        self._records = np.zeros(depth, RECORD_DTYPE)
        self._counts = np.zeros((depth, len(workload.kinds)), np.uint32)
        self._descriptors = np.zeros((depth, words), np.uint32)
        self._results = gpu.pinned(depth * result_bytes).reshape(depth, result_bytes)

        library = gpu.load(compile_cubin(SLOT_IO_SOURCE, gpu.info.arch))
        begin, end = library.kernel("begin_slot", 256), library.kernel("end_slot", 1)
        slot_bytes = SLOT_DTYPE.itemsize + 4 * words
        in_flight = range(_native.MAX_IN_FLIGHT)
        mailboxes = [gpu.pinned(slot_bytes).ctypes.data for _ in in_flight]
        timestamps = [gpu.pinned(64).ctypes.data for _ in in_flight]
        slot_ios = [
            SlotIo(gpu.allocate(slot_bytes), slot_bytes, *host, gpu.upload(np.zeros(1, np.uint32)), begin, end)
            for host in zip(mailboxes, timestamps, strict=True)
        ]

        def prepare(stream: Stream) -> _native.Tier:
            graphs = [int(stream.capture(partial(workload.enqueue_slot, slot_io=each)).handle) for each in slot_ios]
            return _native.Tier(stream.num_sms, int(stream.handle), graphs)

        partitions = create_partitions(gpu, "radio", sm_step)
        self.tiers = list(partitions)
        holds = _native.HoldTable(int(gpu.new_stream().handle), timetable.holds)
        tiers = [prepare(stream) for stream in (*partitions.values(), gpu.stream)]
        buffers = [_native.InFlightSlot(each.mailbox, each.timestamps) for each in slot_ios]
        rings = _native.Rings(self._records.ctypes.data, self._counts, self._descriptors, self._results)
        self._loop = _native.SlotLoop(int(gpu.context), timetable.spans, timetable.claims, holds, tiers, buffers, rings)
        # A graph's first launch uploads it, and a kernel's first run fetches its code.
        for tier in (*self.tiers, gpu.info.num_sms):
            for _ in in_flight:
                self._loop.measure_us(tier)
        for kind in range(len(workload.kinds)):
            self._time(next(workload.uniform(kind, 1)), gpu.info.num_sms)

    def gpu_time_us(self, slots: Iterator[SlotWork], tier: int, repeats: int = _TIMED_LAUNCHES) -> float:
        """Return the median GPU time of ``slots``, run one at a time, off the clock."""
        return float(np.median([self._time(work, tier) for work in islice(slots, repeats)]))

    def set_forced_idle(self, forced_idle_us: float) -> None:
        """Hold the co-tenant this long before every slot of the run in progress."""
        self._loop.set_forced_idle(round(1000 * forced_idle_us))

    def response(self) -> tuple[float, float, int]:
        """Return the co-tenants' elasticity and hold cost in the last run, and the comparisons that they rest on."""
        return self._loop.response()

    def _time(self, work: SlotWork, tier: int) -> float:
        self._write(0, Step(work))
        return self._loop.measure_us(tier)

    def _write(self, slot: int, step: Step) -> None:
        place, work = slot % self._depth, step.work
        self._counts[place] = work.counts
        is_launched = work.has_work() or step.tier  # calibration times an empty graph too
        # Its input counts as never ready until the loop has planned it.
        self._records[place] = (SKIPPED if is_launched else IDLE, step.tier, 0, step.hold, *_UNSET)
        if is_launched:
            self._descriptors[place, : len(work.descriptor)] = work.descriptor
            self._descriptors[place, len(work.descriptor) :] = 0

    def run(
        self,
        steps: Iterator[Step],
        pace: _native.Pace,
        sizer: _native.Sizer | None,
        core: int | None,
        report: Report,
        check_every: int = 1,
    ) -> None:
        """Run ``steps`` on the slot clock, with the loop on ``core``, and check one slot in ``check_every``.

        ``report`` gets the finished slots and their checks as they come. When it returns False,
        the slots in flight are drained and the run ends.
        """
        loop = self._loop
        self._reset(sizer)
        if check_every != self._check_every:  # results that were not checked were not cleared
            self._results[:], self._check_every = 0, check_every
        self._feed(steps)
        with self._spinning(partial(loop.run, pace), core) as running:
            while not running.done() and report(*self._collect()):
                self._feed(steps)
                time.sleep(_POLL_S)
        report(*self._collect())
        # If Python fell a whole ring behind, the clock has passed slots that it never fed.
        while self._collected < loop.done() and self._feed(steps):
            report(*self._collect())
        _check(running)

    def follow(
        self,
        listen: Callable[[], int],
        pace: _native.Pace,
        sizer: _native.Sizer,
        core: int | None,
        report: Report,
    ) -> None:
        """Run the work of the source that ``listen`` starts, until ``report`` returns False. See `run`."""
        loop = self._loop
        self._reset(sizer)
        loop.begin(pace)
        loop.feed(self._depth)
        time.sleep(START_IN_NS / 1e9)

        def collect() -> Records:
            places = np.arange(self._collected, loop.done()) % self._depth
            records = self._records[places]
            self._collected += len(records)
            loop.feed(self._collected + self._depth)
            return records

        with self._spinning(partial(loop.follow, pace, listen()), core) as running:
            while not running.done() and report(collect(), Counter()):
                time.sleep(_FOLLOW_POLL_S)
        report(collect(), Counter())
        _check(running)

    def _reset(self, sizer: _native.Sizer | None) -> None:
        self.realtime_status = {"locked": lock_memory()}
        # The clocks are compared at every completion, and the last one may be long ago.
        self._descriptors[0] = 0
        for _ in range(_TIMED_LAUNCHES):
            self._loop.measure_us(self.tiers[0])
        self._results[0] = 0
        self._loop.reset(sizer)
        self._pending.clear()
        self._collected = 0

    @contextmanager
    def _spinning(self, loop: Callable[[], None], core: int | None) -> Iterator[Future[None]]:
        """Run ``loop`` on a thread of its own. Leaving the block stops and drains it."""

        def spin() -> None:
            self.realtime_status |= {"core": core, "real_time": take_core(core)}
            loop()

        with ThreadPoolExecutor(1, "slot-loop") as thread:
            try:
                yield thread.submit(spin)
            finally:
                self._loop.stop_at(0)

    def _feed(self, steps: Iterator[Step]) -> bool:
        """Fill the rings' free places, and return whether they hold any slot."""
        pending = self._pending
        for step in islice(steps, self._depth - len(pending)):
            self._write(self._collected + len(pending), step)
            pending.append(step.work)
            self._loop.feed(self._collected + len(pending))
        if len(pending) < self._depth:
            self._loop.stop_at(self._collected + len(pending))
        return bool(pending)

    def _collect(self) -> tuple[Records, Counter[str]]:
        count = min(self._loop.done() - self._collected, len(self._pending))
        places = (self._collected + np.arange(count)) % self._depth
        records = self._records[places]
        done = []
        for place, status in zip(places, records["status"], strict=True):
            self._workload.submit_cpu_work(work := self._pending.popleft())
            if status == DONE and place % self._check_every == 0:
                done.append((work, self._results[place]))
        self._collected += count
        if self._results.shape[1] < _BYTES_FOR_THREADS:
            return records, self._check_results(done)
        shares = (done[first::_CHECKING_THREADS] for first in range(_CHECKING_THREADS))
        counters: Counter[str] = Counter()
        for part in self._checkers.map(self._check_results, shares):
            counters.update(part)
        return records, counters

    def _check_results(self, done: list[tuple[SlotWork, NDArray[np.uint8]]]) -> Counter[str]:
        counters: Counter[str] = Counter()
        for work, results in done:
            counters.update(self._workload.check(work, results))
            results[:] = 0  # so that they cannot pass for later ones; now, while they are in the cache
        return counters
