"""The Python side of a native receiver: it owns the memory, and reads the results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from cotenant.gpu.device import Gpu
from inline import _native
from inline.channels import CHANNELS
from inline.config.network import Network
from inline.cpu_worker import CpuWorker, Task
from inline.fronthaul import dpdk
from inline.fronthaul.bfp import WireRow
from inline.fronthaul.connection import Connection
from inline.fronthaul.uplane import NUM_FRAME_IDS
from inline.pusch.channel import Pusch, with_pusch
from inline.pusch.reception import COUNTERS, PuschResult, Reception
from inline.receiver.attendance import Attendance
from inline.receiver.backlog import Backlog
from inline.receiver.layout import check_size, make_layout
from inline.receiver.placement import MAX_PORTS, Placement
from inline.receiver.plans import (
    FALLBACK,
    GPU,
    JOB_DTYPE,
    LOST,
    PLAN_DTYPE,
    PUSCH_KERNEL,
    STATUSES,
    UNHEARD,
    Planner,
)
from inline.receiver.pusch_lines import PuschLines
from inline.receiver.results import Result
from inline.receiver.writer import Writer
from inline.srs.channel import Srs

_OCCASION_DTYPE = np.dtype(
    [("plan", PLAN_DTYPE), ("release_ns", "<i8")]
    + [(name, "<u4") for name in ("state", "status", "first_row", "table", "result", "num_missing", "next", "periodic")]
    + [("first_prb", "<u4"), ("num_needed", "<u4")]
)
"""``Occasion`` in `native/aggregator.h`."""

_PLAN_FIELDS = ["cell", "channel", "first_symbol", "backend", "kernel", "first_job", "num_jobs", "num_prbs"]
_SCHEDULED = 2**32 - 1  # the ``periodic`` field of an occasion that is not periodic
_SKIPPED = len(STATUSES)  # in place of an occasion's status, if neither the GPU nor the CPU had time for it


class Intake:
    """A native receiver with its plans. It is sized on creation, and takes packets once it is opened.

    Attributes
    ----------
    attendance : Attendance or None
        It gets every slot, once `take_attendance` has been called.
    periodic : list of Schedule
        The plans of each slot of the period.
    memory : uint8 array
        The packet ring, the tables of split rows and the GPU's results, and then the ``extra_bytes`` of `open`.
    counters : Counter
        The counts of the results so far.
    worker : CpuWorker or None
        Without one, `collect` computes the CPU's results itself.
    reception : Reception or None
        Decodes PUSCH within `collect`, unless a slot loop ``launches_pusch``. Its kernels take long to build, so it is
        made only when it is needed.
    writer : Writer or None
        It takes the results that it can, and `collect` yields only the others.
    """

    def __init__(
        self,
        network: Network,
        depth: int,
        *,
        has_gpu: bool,
        with_periodic_srs: bool = True,
        with_periodic_pusch: bool = True,
        takes_schedule: bool = False,
        kinds: Sequence[str] = (),
        launches_pusch: bool = False,
        pause_slots: int = 0,
    ) -> None:
        self.network, self.with_periodic_srs = network, with_periodic_srs
        self.planner = Planner(network, has_gpu=has_gpu, kinds=kinds, launches_pusch=launches_pusch)
        slots = network.by_slot(lambda channel, due: due if with_periodic_srs or type(channel) is not Srs else [])
        slots = with_pusch(network, slots, lambda _, due: due) if with_periodic_pusch else slots
        periodic = [self.planner.plan(chain(*each)) for each in slots]
        self.periodic, self._depth = periodic, depth
        self.attendance: Attendance | None = None
        probed = list(map(self.planner.with_probes, periodic))
        self.layout = make_layout(
            network, probed, depth, len(kinds), takes_schedule=takes_schedule, pause_slots=pause_slots
        )
        self._wrap = NUM_FRAME_IDS * network.cells[0].slots_per_frame
        self.counters: Counter[str] = Counter()
        self.worker: CpuWorker[tuple[Result, np.dtype[Any], list[WireRow]]] | None = None
        self.writer: Writer | None = None

    def open(
        self, gpu: Gpu | None, *, is_live: bool, extra_bytes: int = 0, connection: Connection | None = None
    ) -> None:
        """Allocate the memory and create the receiver. With ``gpu``, the memory is pinned, and the GPU frees it.

        If there is a ``connection`` through DPDK, this starts DPDK, whose memory that may need.
        """
        size = self.layout.memory_bytes + extra_bytes
        check_size(self.network, size)
        shared = dpdk.start(connection, size) if connection and connection.eal_args is not None else None
        if shared is None:
            self.memory = gpu.pinned(size) if gpu else np.zeros(size, np.uint8)
        else:
            self.memory = gpu.pin(shared) if gpu else shared
        self.receiver = _native.Receiver(self.layout, self.memory.ctypes.data, is_live)
        self.backlog = Backlog(self.receiver, self.planner, self._wrap)
        self.placement = Placement(self.network, is_live=is_live)
        self._gpu, grants = gpu, self.planner.grants
        self._pusch_lines = grants and PuschLines(grants, self.network.cells)
        decodes = self.network.has_pusch and not grants
        self.reception = Reception(gpu, len(self.network.cells)) if decodes else None

    def most_rows(self, *, of_pusch: bool) -> tuple[int, int]:
        """Return the most rows, and the most PRBs in them, that one deadline class has in a slot."""
        own = [each.plans[(each.plans["kernel"] == PUSCH_KERNEL) == of_pusch] for each in self.periodic]
        rows = [plans["num_ports"].astype(np.int64) * plans["num_symbols"] for plans in own]
        prbs = [each @ plans["num_prbs"] for each, plans in zip(rows, own, strict=True)]
        return int(max(map(np.sum, rows))), int(max(prbs))

    def take_attendance(self) -> Attendance:
        self.attendance = Attendance(self.network, self.periodic, self._depth)
        return self.attendance

    def collect(self, *, wait: bool = False) -> Iterator[tuple[int | None, list[Result]]]:
        """Empty the result tap. Yield each slot's position and results, and then None and the delayed results."""
        for _ in range(self.layout.num_results):  # bounded, since a live receiver keeps filling it
            if not self.receiver.has_result():
                break
            slot, position, occasions, jobs = self.receiver.front()
            heard = np.frombuffer(occasions, _OCCASION_DTYPE).copy()
            entry = (slot - self._wrap, position, heard, np.frombuffer(jobs, JOB_DTYPE))
            results = [*self._read(*entry), *self._read_pusch(*entry)]
            self.receiver.pop()
            statuses = heard["status"][heard["plan"]["num_jobs"] > 0]
            if self.attendance:
                self.attendance.add(position, slot, statuses)
            if (statuses != UNHEARD).any():
                yield position, self._counted(results)
        delayed: list[Result] = []
        for (result, dtype, rows), records in self.worker.finished(wait=wait) if self.worker else ():
            delayed += self.placement.review(_fill(result, dtype, records), rows.copy)
        delayed += self.placement.release(wait=wait)
        if delayed:
            yield None, self._counted(delayed)

    def _counted(self, results: list[Result]) -> list[Result]:
        for result in results:
            result.count(self.counters)
        return results

    def _gather(self, number: int, num_prbs: int, num_rows: int | None = None) -> list[WireRow]:
        return [WireRow(*row) for row in self.receiver.gather(number, num_prbs)[:num_rows]]

    def _read(self, slot: int, position: int, occasions: Any, jobs: Any) -> Iterator[Result]:
        """Yield one slot's results, but for the delayed ones. A misplaced occasion is set `LOST` in ``occasions``."""
        plans, statuses = occasions["plan"], occasions["status"]
        is_left = (statuses != UNHEARD) & (plans["num_jobs"] > 0) & (plans["kernel"] != PUSCH_KERNEL)
        is_skipped = (plans["backend"] == FALLBACK) & bool(self.worker and not self.worker.has_room)
        needs_no_cpu = (plans["backend"] == GPU) | (statuses == LOST) | is_skipped
        is_usual = is_left & needs_no_cpu & (occasions["periodic"] != _SCHEDULED)
        # The writer has a template for each periodic occasion and status.
        keys = (_SKIPPED + 1) * occasions["periodic"] + np.where(is_skipped, _SKIPPED, statuses).astype(np.uint32)
        if self.writer and is_usual.any():
            is_left[is_usual] = ~self.writer.take(slot, keys[is_usual], occasions["result"][is_usual])
        if not is_left.any():
            return
        indices, rntis, fields = jobs["index"].tolist(), jobs["rnti"].tolist(), plans[_PLAN_FIELDS].tolist()
        columns = occasions[["status", "result", "periodic"]].tolist()
        probes = {fields[number][:3]: number for number in np.flatnonzero(plans["num_jobs"] == 0).tolist()}
        for number in np.flatnonzero(is_left).tolist():
            (status, place, periodic), plan = columns[number], fields[number]
            cell, channel_number, symbol, backend, kernel, first, count, num_prbs = plan
            channel = self.network.cells[cell].channels[channel_number]
            locator = self.placement.locators[cell, channel_number]
            is_placed = locator.is_settled and not locator.finding
            table, own, is_periodic = self.planner.jobs[kernel], slice(first, first + count), periodic != _SCHEDULED
            configs, dtype = [table[index].config for index in indices[own]], table[indices[first]].result_dtype
            result = channel.result_type(
                cell, channel, slot, position, symbol, configs, rntis[own], is_periodic, STATUSES[status]
            )
            gather = partial(
                self._gather, probes.get(plan[:3], number), channel.packets.num_prbs, MAX_PORTS * configs[0].num_symbols
            )
            if status == LOST:
                yield result
            elif backend == GPU:
                result.backend = "gpu"
                result.records = self.memory[place : place + count * dtype.itemsize].copy().view(dtype)
                yield from self.placement.review(result, gather)
            elif self.worker and not self.worker.has_room:
                yield _fill(result, dtype, None)
            else:
                result.fallback = backend == FALLBACK
                task = Task(configs, self._gather(number, num_prbs))
                if self.worker:
                    self.worker.submit(task, (result, dtype, [] if locator.is_settled else gather()))
                else:
                    yield from self.placement.review(_fill(result, dtype, task.compute()), gather)
            if self.writer and is_usual[number] and is_placed:
                self.writer.learn(int(keys[number]), result)
            if is_periodic and locator.finding:
                occasions["status"][number] = LOST

    def _read_pusch(self, slot: int, position: int, occasions: Any, jobs: Any) -> list[PuschResult]:
        if self._pusch_lines:
            assert self.writer
            self.writer.add(self._pusch_lines.take(slot, occasions, jobs, self.memory, self.counters))
            return []
        heard = []
        for number in np.flatnonzero(occasions["plan"]["kernel"] == PUSCH_KERNEL).tolist():
            status, periodic = occasions[["status", "periodic"]][number].tolist()
            cell, _, symbol, _, _, first, count, num_prbs = occasions["plan"][_PLAN_FIELDS][number].tolist()
            booked = list(filter(None, map(self.planner.bookings.take, jobs["index"][first : first + count].tolist())))
            if status == UNHEARD:
                continue
            grants, channel = [each.grant for each in booked], Pusch(self.network.cells[cell])
            rntis, is_periodic = [each.rnti for each in grants], periodic != _SCHEDULED
            result = PuschResult(cell, channel, slot, position, symbol, grants, rntis, is_periodic, STATUSES[status])
            heard.append((result, booked, [] if status == LOST else self._gather(number, num_prbs)))
        if heard:
            self.reception = self.reception or Reception(self._gpu, len(self.network.cells))
            self.reception.fill(heard)
        return [result for result, _, _ in heard]

    def totals(self) -> dict[str, dict[str, int]]:
        """Return each channel's counters, by its name. PUSCH is left out unless it has had grants."""
        names = {each.name: each.result_type.counter_names for each in CHANNELS}
        if self.reception or self.planner.grants or self.counters["pusch.refused"]:
            names[Pusch.name] = COUNTERS
        return {channel: {name: self.counters[f"{channel}.{name}"] for name in own} for channel, own in names.items()}

    @property
    def has_results(self) -> bool:
        return any(any(own.values()) for own in self.totals().values())


def _fill(result: Result, dtype: np.dtype[Any], records: bytes | None) -> Result:
    if records is None:
        result.status, result.fallback = "skipped", False
    else:
        result.backend, result.records = "cpu", np.frombuffer(records, dtype)
    return result
