"""PUSCH as a `Workload`: emulated UEs send as their cells' traffic asks, and retransmit what fails."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu, Stream
from cotenant.scenarios import scenario as scenarios
from cotenant.scheduler.slot_io import SlotIo
from cotenant.scheduler.workload import SlotWork, Workload
from cotenant.sizer.demand import Kind
from inline import _native
from inline.config.reader import read_network
from inline.fronthaul.pool import BUFFER_ALIGNMENT
from inline.pusch import kernels
from inline.pusch.catalogue import Catalogue, Selection
from inline.pusch.descriptor import DECODER_WARPS
from inline.pusch.harq import MAX_ITERATIONS
from inline.pusch.job import PuschJob
from inline.pusch.scheduler import Scheduler
from inline.traffic.trace import Load

FACTORY = f"{__name__}:PuschWorkload"

_L2_MULTIPLE = 8
_MIN_PASSED = 0.5
_LARGE_BYTES, _SPOILED_EVERY = 1 << 20, 1024  # the largest code block has 1,053 bytes
_CALIBRATION_TURN = 1 << 30  # far from any run's, so that no run combines with calibration's soft bits


def kind_of(job: PuschJob) -> Kind:
    own, rows, code = job.grant.allocation, job.cell.rows, job.codeword.matching.segmentation
    shape = f"{own.num_prbs}prb {own.num_symbols}sym {len(own.dmrs_symbols)}dmrs {len(own.dmrs.ports)}x{rows.num_ports}"
    key = f"pusch {shape} {job.grant.mcs_table} mcs{job.grant.mcs_index} {rows.compression}"
    batches = math.ceil(code.num_blocks / 2) / (DECODER_WARPS // math.ceil(code.z / 32))
    sizes = (own.num_prbs * own.num_symbols * rows.num_ports * len(own.dmrs.ports), batches * job.codeword.num_edges)
    return Kind(key, 0, "pusch", pieces=math.ceil(batches), family="pusch", sizes=sizes, is_queued=True)


class PuschWorkload(Workload):
    """The emulated cells' PUSCH. A unit of work is one UE's transport block.

    A block that fails is sent once more, with the same redundancy version. Slots are described long before the results
    of earlier ones are known. So `load` receives every prepared transmission once, to learn which ones fail.
    """

    notice_slots = None
    may_end_early = True
    sources = kernels.SOURCES

    def __init__(self, text: str, name: str, num_cells: int | None, loads: Sequence[Load], seed: int) -> None:
        network = read_network(scenarios.parse(text, name), num_cells)
        self._loads, self._seed, self._num_copies = [Load(*each) for each in loads], seed, 1
        self._scheduler = scheduler = Scheduler(network)
        self._catalogue = catalogue = Catalogue(scheduler, seed, name)
        self.slot_us, self.rooms_us = network.cells[0].slot_us, scheduler.rooms_us()

        # The decoder takes the slowest blocks first.
        own = list(map(kind_of, catalogue.jobs))
        slowest = sorted(range(len(own)), key=lambda number: -catalogue.jobs[number].codeword.num_edges)
        kinds = list(dict.fromkeys(own[number] for number in slowest))
        self._kinds = np.array([kinds.index(each) for each in own])[catalogue.shapes]  # by UE
        most = np.max([np.bincount(self._kinds[each], minlength=len(kinds)) for each in scheduler.open_grants], axis=0)
        self.kinds = tuple(replace(kind, max_count=max(int(n), 1)) for kind, n in zip(kinds, most, strict=True))
        self._idle = SlotWork((0,) * len(kinds), np.zeros(0, np.uint32))
        self.descriptor_words, self.result_bytes = catalogue.needs[:2]
        self._mixed_turns = count(_CALIBRATION_TURN)  # continues across calls, so that no slot finds its packets in L2

    def _work(self, selection: Selection, turn: int, *, stops_early: bool = True) -> SlotWork:
        if not len(selection.ues):
            return self._idle
        catalogue = self._catalogue
        descriptor, needs = catalogue.describe(selection, stops_early=stops_early)
        descriptor[0] = (
            turn // catalogue.most_carriers % self._num_copies * (catalogue.packet_bytes // BUFFER_ALIGNMENT)
        )
        counts = np.bincount(self._kinds[selection.ues], minlength=len(self.kinds))
        return SlotWork(tuple(counts.tolist()), descriptor, (selection, stops_early, needs.result_bytes))

    def slots(self) -> Iterator[SlotWork]:
        scheduler, catalogue, turn = self._scheduler, self._catalogue, 0
        ues = np.arange(len(scheduler.cells))
        last_sent = np.full((scheduler.num_processes, len(ues)), -_CALIBRATION_TURN)  # each first transmission's turn
        for granted in scheduler.slots(self._loads, self._seed):
            if granted is None:
                yield self._idle
                continue
            turns = granted.turns[scheduler.cells]
            processes, earlier = turns % scheduler.num_processes, turns - scheduler.num_processes
            is_again = granted.is_open & (last_sent[processes, ues] == earlier) & catalogue.fails(ues, earlier)
            is_new = granted.is_granted & ~is_again
            last_sent[processes[is_new], is_new] = turns[is_new]
            chosen = np.flatnonzero(is_new | is_again)
            yield self._work(Selection(chosen, np.where(is_again, earlier, turns)[chosen], is_again[chosen]), turn)
            turn += 1

    def with_traffic(self, loads: Sequence[Load], seed: int) -> Self:
        """Return a copy whose slots follow other traffic, on the same packets."""
        other = copy(self)
        other._loads, other._seed = list(loads), seed
        return other

    @cached_property
    def _usual(self) -> Counter[tuple[int, ...]]:
        is_fixed = np.array([not each.plan.follows_traffic for each in self._scheduler.channels])[self._scheduler.cells]
        sizes = self._scheduler.open_grants * np.where(is_fixed, 1, 0.5)
        counts = (np.ceil(np.bincount(self._kinds, each, len(self.kinds))) for each in sizes)
        return Counter(tuple(map(int, each)) for each in counts)

    def usual_counts(self) -> Counter[tuple[int, ...]]:
        """Return the slot sizes of one period, at half the load in the cells that follow their traffic."""
        return self._usual

    def turn_shares(self) -> tuple[float, ...]:
        """Return each kind's mean share of the LDPC iterations. A turn decodes one batch, calibrated with all."""
        shares = self._catalogue.mean_iterations() / MAX_ITERATIONS
        return tuple((np.bincount(self._kinds, shares) / np.bincount(self._kinds)).tolist())

    def mixed(self, counts: Sequence[int]) -> Iterator[SlotWork]:
        """Yield the slowest slots: every block runs every iteration, and every other one is a retransmission."""
        ues = np.concatenate([np.flatnonzero(self._kinds == kind)[:n] for kind, n in enumerate(counts)])
        processes, places = self._scheduler.num_processes, np.arange(len(ues))
        for turn in self._mixed_turns:
            is_again = (places + turn // processes) % 2 == 1
            yield self._work(Selection(ues, turn - processes * is_again, is_again), turn, stops_early=False)

    def _load_packets(self, gpu: Gpu, spare_bytes: int = 0) -> int:
        """Return the address of the packets, whose copies are followed by ``spare_bytes``."""
        # A slot reads other carriers than those before it, in copies of more memory than L2 holds.
        self._num_copies = math.ceil(_L2_MULTIPLE * gpu.info.l2_bytes / self._catalogue.packet_bytes)
        return self._catalogue.upload(gpu, self._num_copies + math.ceil(spare_bytes / self._catalogue.packet_bytes))

    def load(self, gpu: Gpu) -> None:
        catalogue = self._catalogue
        self._backend = kernels.GpuBackend(gpu, catalogue.num_buffers, self.flags)
        self._memory = self._backend.allocate(catalogue.needs, self._load_packets(gpu))
        for selection in catalogue.every_transmission():
            catalogue.learn(selection, self._backend.run(*catalogue.describe(selection), self._memory))

    def enqueue(self, stream: Stream, slot: int, slot_io: SlotIo | None = None) -> None:
        self._backend.enqueue(stream, slot, self._memory, slot_io)

    def enqueue_slot(self, stream: Stream, slot_io: SlotIo) -> None:
        self.enqueue(stream, slot_io.slot, slot_io)

    def compute(self, work: SlotWork, results: NDArray[np.uint8]) -> None:
        self._catalogue.compute(work.note[0], results)
        self._catalogue.learn(work.note[0], results)

    def check(self, work: SlotWork, results: NDArray[np.uint8]) -> Counter[str]:
        if not work.has_work():
            return Counter()
        selection, stops_early, _ = work.note
        sent = self._catalogue.sent(selection, is_as_learnt=stops_early)
        passed, passed_bytes, wrong, blocks, iterations = _native.check_pusch(results, sent, self._catalogue.pdus)
        counts = {"received": len(sent), "retransmitted": int(selection.is_again.sum()), "passed": passed}
        counts |= {"bytes": passed_bytes, "code_blocks": blocks, "iterations": iterations}
        return Counter({f"pusch.{name}": value for name, value in counts.items()} | {"wrong": wrong})

    def clear(self, work: SlotWork, results: NDArray[np.uint8]) -> None:
        """Clear the records, or of large ones a byte in each KiB, since clearing takes as long as checking."""
        size = work.note[2] if work.has_work() else 0
        results[: size : 1 if size < _LARGE_BYTES else _SPOILED_EVERY] = 0

    def failures(self, counters: Mapping[str, int]) -> list[str]:
        passed, received = counters.get("pusch.passed", 0), counters.get("pusch.received", 0)
        too_few = [f"only {passed} of {received} transport blocks passed their CRC"]
        return super().failures(counters) + too_few * (passed < _MIN_PASSED * received)
