"""Runs one slot again and again through the slot loop, and checks its results."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import count, islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from cotenant import _native
from cotenant.base.cores import split_cores
from cotenant.base.errors import CotenantError
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.driver import cu
from cotenant.gpu.gated import Gates
from cotenant.hbm_guard.holds import MAX_WAIT_NS
from cotenant.scheduler.radio import DRAIN_NS
from cotenant.scheduler.slot_io import SlotIo
from cotenant.scheduler.slot_runner import SlotRunner, Step
from cotenant.scheduler.slots import DONE, Records
from cotenant.scheduler.timetable import Timetable, TimetableFiles
from cotenant.scheduler.workload import SlotWork, Workload
from cotenant.sizer.demand import Kind
from cotenant.tenants.flooder import Flooder
from inline.batch import JobTable, Selection
from inline.channels import channel_of

_L2_MULTIPLE = 8
_COMPARED_JOBS = 8  # of each group
_WARM_UP = 10
_COOLING_S = 0.7  # a flooded card reaches its power limit, and lowers its clock for a while
_FLOOD_STEPS = 500  # each takes 1 ms or more


@cache
def _loop_core() -> int | None:
    """Keep a core for the slot loop, as a run does."""
    core, others = split_cores()
    os.sched_setaffinity(0, others)
    return core


class Kernels(Protocol):
    def enqueue(self, stream: Stream, slot: int, slot_io: SlotIo) -> None: ...


Implementation = Callable[[Gpu, JobTable, int], Kernels]


class _Repeated(Workload):
    """Each slot reads the next copy of the packets, so none is in L2."""

    slot_us, kinds, notice_slots, sources = 500.0, (Kind("slot", 1),), None, ()

    def __init__(self, table: JobTable, implementation: Implementation) -> None:
        self._table, self._implementation, self._turns = table, implementation, count()
        counts = [len(group.jobs) for group in table.groups]
        self.descriptor_words, self.result_bytes = table.descriptor_words(counts), table.result_bytes(counts)
        self.select(table.select_all())

    def select(self, selection: Selection) -> None:
        self._selection, self._descriptor = selection, self._table.describe(selection)[1]
        self.first: NDArray[np.uint8] | None = None

    def slots(self) -> Iterator[SlotWork]:
        for turn in self._turns:
            descriptor = self._descriptor.copy()
            descriptor[0] = self._table.copy_word(turn % self._num_copies)
            yield SlotWork((1,), descriptor)

    def mixed(self, counts: Sequence[int]) -> Iterator[SlotWork]:
        return self.slots()

    def load(self, gpu: Gpu) -> None:
        self._num_copies = math.ceil(_L2_MULTIPLE * gpu.info.l2_bytes / len(self._table.pool.memory))
        self._kernels = self._implementation(gpu, self._table, self._num_copies)

    def enqueue(self, stream: Stream, slot: int) -> None:
        raise NotImplementedError("the implementation brackets its slots")

    def enqueue_slot(self, stream: Stream, slot_io: SlotIo) -> None:
        self._kernels.enqueue(stream, slot_io.slot, slot_io)

    def compute(self, work: SlotWork, results: NDArray[np.uint8]) -> None:
        self._table.compute(self._selection, results)

    def check(self, work: SlotWork, results: NDArray[np.uint8]) -> Counter[str]:
        if self.first is None:
            self.first = results.copy()
        return Counter(wrong=int(not np.array_equal(self.first.view(np.uint64), results.view(np.uint64))))

    def compare_with_numpy(self) -> Iterator[str]:
        assert self.first is not None
        table = self._table
        for group, chosen, records in zip(
            table.groups, self._selection, table.records(self._selection, self.first), strict=True
        ):
            for position in np.linspace(0, len(chosen) - 1, min(len(chosen), _COMPARED_JOBS), dtype=int):
                job = group.jobs[chosen[position]]
                expected = job.compute(table.pool.samples(job.rows))
                yield from channel_of(job.config).verifier_type.disagreements(records[position], expected)


class Bench:
    """An implementation with all of ``table`` on every tier of ``gpu``."""

    def __init__(self, gpu: Gpu, table: JobTable, implementation: Implementation) -> None:
        self._gpu, self._workload = gpu, _Repeated(table, implementation)
        self._workload.load(gpu)
        with closing(TimetableFiles.create()) as files:
            self._timetable = Timetable(gpu, files, "radio")
        self._runner = SlotRunner(gpu, self._timetable, self._workload)
        self._flooder: Flooder | None = None

    def select(self, selection: Selection) -> None:
        self._workload.select(selection)

    def time(self, sms: int, slots: int, *, held: bool = False) -> dict[str, float]:
        """Return the medians of ``slots`` slots. Their results must be alike to the bit, and a sample NumPy's."""
        workload, is_new = self._workload, self._workload.first is None
        time_us = self._runner.gpu_time_us(workload.slots(), sms, repeats=3)
        period_us = max(workload.slot_us, 1.5 * time_us)
        steps = (Step(work, sms, held) for work in islice(workload.slots(), _WARM_UP + slots))
        pace = _native.Pace(round(1000 * period_us), 4, MAX_WAIT_NS - DRAIN_NS, DRAIN_NS, 0)
        batches, counters = [], Counter[str]()

        def keep(records: Records, checks: Counter[str]) -> bool:
            batches.append(records)
            counters.update(checks)
            return True

        self._runner.run(steps, pace, None, _loop_core(), keep)
        if problems := ["slots differ"] * bool(counters["wrong"]) + list(
            workload.compare_with_numpy() if is_new else ()
        ):
            raise CotenantError(f"wrong results on {sms} SMs: {'; '.join(problems[:3])}")
        records = np.concatenate(batches)[_WARM_UP:]
        records = records[records["status"] == DONE]
        times = {"latency_us": records["latency_us"] - records["late_us"], "gpu_us": records["gpu_us"]}
        times |= {name: records[name] for name in ("critical_us", "launch_us")}
        return {name: round(float(np.median(each)), 2) for name, each in times.items()} | {"slots": len(records)}

    @contextmanager
    def flooded(self, sms: int) -> Iterator[None]:
        """Run the gated flooder on all the other SMs, for about half a second."""
        if not self._flooder:
            self._flooder = Flooder(self._gpu, Gates(self._timetable.holds))
            self._halves = create_partitions(self._gpu, "cotenant")
        stream = self._halves[sms]
        for _ in range(_FLOOD_STEPS):
            self._flooder.enqueue(stream)
        yield
        if cu.cuStreamQuery(stream.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise CotenantError("the flooder ended before the measurement did")
        stream.wait()
        time.sleep(_COOLING_S)
