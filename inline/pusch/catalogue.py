"""Every PUSCH transmission that an emulated run may need, as tables from which a slot is described in microseconds."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cotenant.base.errors import InputError
from cotenant.gpu.device import Gpu
from inline.config.reader import MAX_PACKET_BYTES
from inline.pusch.carriers import Carriers, shape_of
from inline.pusch.descriptor import EXTENT_FIELDS, JOB_DTYPE, Needs, assemble, cell_rows, tabulate
from inline.pusch.harq import MAX_BUFFERS, MAX_ITERATIONS
from inline.pusch.scheduler import Scheduler

_RECORD_BYTES, _NUM_BLOCKS, _FIRST_BUFFER = map(EXTENT_FIELDS.index, ("record_bytes", "num_blocks", "first_buffer"))
_CRC_STATUS = 16  # its offset in a record
_UNKNOWN, _PASSES, _FAILS = range(3)
_THREADS = 8


class Selection(NamedTuple):
    """A slot's transmissions: for each, its UE, the turn in which its block was first sent, and whether it repeats."""

    ues: NDArray[np.intp]
    turns: NDArray[np.intp]
    is_again: NDArray[np.bool_]


def _make_packets(carriers: Carriers, first: int) -> bytes:
    """Return the packets of the set that starts with the carrier ``first``."""
    with ThreadPoolExecutor(_THREADS) as threads:
        return b"".join(pool.memory for pool in threads.map(carriers.packets, range(first, first + carriers.count)))


class Catalogue:
    """The cells' `Carriers`. Cells of one shape take their sets in turn, each with its own copy and order.

    Attributes
    ----------
    jobs : list of PuschJob
        One for each UE of each shape of cell.
    shapes : intp array
        Each UE's index in ``jobs``.
    needs : Needs
        Those of the largest slot.
    """

    def __init__(self, scheduler: Scheduler, seed: int, source: str) -> None:
        shared: dict[object, Carriers] = {}
        self._by_cell, firsts = list[Carriers](), []
        for each in scheduler.channels:
            if (key := shape_of(each)) not in shared:
                shared[key] = Carriers(each, [seed, len(shared), 3])
            own = shared[key]
            firsts.append(self._by_cell.count(own) % own.num_sets * own.count)
            self._by_cell.append(own)
        self._firsts = np.array(firsts)  # by cell: its set's first carrier
        self._carriers, self._cells, self._num_processes = (
            list(shared.values()),
            scheduler.cells,
            scheduler.num_processes,
        )
        self._owners = [(own, ue) for own in self._carriers for ue in range(len(own.jobs))]
        self.jobs = [own.jobs[ue] for own, ue in self._owners]
        self.shapes = np.concatenate([self._owners.index((own, 0)) + np.arange(len(own.jobs)) for own in self._by_cell])
        self.most_carriers = max(each.count for each in self._carriers)
        self._outcomes = np.full((len(self.jobs), max(firsts) + self.most_carriers), _UNKNOWN)

        jobs, extents = tabulate(self.jobs)
        self._words, self._extents = jobs.view(np.uint32).reshape(len(jobs), -1), extents[self.shapes]
        self._num_columns = jobs["num_columns"][self.shapes]
        blocks = self._extents[:, _NUM_BLOCKS].astype(np.intp)
        self._first_buffers, self._process_buffers = np.cumsum(blocks) - blocks, int(blocks.sum())
        self.num_buffers = self._num_processes * self._process_buffers
        self._buffers = np.arange(MAX_BUFFERS, dtype=np.uint16)
        self._lay_out_packets(np.random.default_rng([seed, 4]))
        if self.num_buffers > MAX_BUFFERS or self.packet_bytes > MAX_PACKET_BYTES:
            raise InputError(
                f"{source}: PUSCH needs soft buffers for {self.num_buffers:,} code blocks, and "
                f"{self.packet_bytes / 2**30:.1f} GiB of packets; the limits are {MAX_BUFFERS:,} and 2 GiB"
            )
        ues = np.arange(len(self.shapes))
        needs = self.describe(Selection(ues, 0 * ues, ues < 0))[1]
        # Retransmissions have rows of their own, and another order of the jobs may pack into more batches.
        self.needs = needs._replace(descriptor_words=needs.descriptor_words + self._rows.size + len(ues))

    def _lay_out_packets(self, rng: np.random.Generator) -> None:
        """Put each cell's carriers end to end, and choose the one that it starts with."""
        self._carrier_bytes = np.array([len(own.blank.memory) for own in self._by_cell])
        counts = np.array([own.count for own in self._by_cell])
        sizes = counts * self._carrier_bytes
        self._starts, self.packet_bytes = np.cumsum(sizes) - sizes, int(sizes.sum())
        self._counts, self._offsets = counts[self._cells], rng.integers(counts)[self._cells]
        rows = [cell_rows(own.blank, own.slot) for own in self._by_cell]
        self._rows = np.array([np.pad(each, (0, max(map(len, rows)) - len(each))) for each in rows])

    def _carrier(self, ues: NDArray[np.intp], turns: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the carriers of the UEs' first transmissions in these turns."""
        return np.asarray(self._firsts[self._cells[ues]] + (turns + self._offsets[ues]) % self._counts[ues])

    def describe(self, selection: Selection, *, stops_early: bool = True) -> tuple[NDArray[np.uint32], Needs]:
        """Return a slot's descriptor. A cell's first transmissions are of one turn, and so are its others."""
        ues, turns, is_again = selection
        cells, carriers = self._cells[ues], self._carrier(ues, turns) ^ is_again
        _, firsts, tables = np.unique(2 * cells + is_again, return_index=True, return_inverse=True)
        cells, rows = cells[firsts], self._rows[cells[firsts]]
        starts = self._starts[cells] + (carriers[firsts] - self._firsts[cells]) * self._carrier_bytes[cells]
        rows[:, ::2] += starts.astype(np.uint32)[:, None]
        jobs, extents = self._words[self.shapes[ues]].view(JOB_DTYPE)[:, 0], self._extents[ues]
        jobs["rows"], jobs["serial"] = tables * rows.shape[1], turns + 1
        jobs["kept_columns"] = self._num_columns[ues] * is_again
        jobs["first_buffer"] = turns % self._num_processes * self._process_buffers + self._first_buffers[ues]
        extents[:, _FIRST_BUFFER] = jobs["first_buffer"]
        if not stops_early:
            jobs["first_iteration"] = MAX_ITERATIONS
        return assemble(jobs, extents, self._buffers, rows.ravel())

    def _sets(self) -> Iterator[tuple[bytes, list[int]]]:
        """Make each set's packets. Yield them, and where each of its cells has them."""
        starts = defaultdict(list)
        for own, first, start in zip(self._by_cell, self._firsts.tolist(), self._starts.tolist(), strict=True):
            starts[own, first].append(start)
        return ((_make_packets(*key), own) for key, own in starts.items())

    def upload(self, gpu: Gpu, num_copies: int) -> int:
        """Make the packets, and return the address of ``num_copies`` of them."""
        packets = gpu.allocate(num_copies * self.packet_bytes)
        for own, (first, *others) in self._sets():
            gpu.write(packets + first, np.frombuffer(own, np.uint8))
            for start in others:
                gpu.copy(packets + start, packets + first, len(own))
        for copy in range(1, num_copies):
            gpu.copy(packets + copy * self.packet_bytes, packets, self.packet_bytes)
        return packets

    def compute(self, selection: Selection, results: NDArray[np.uint8]) -> None:
        """Write the records with NumPy."""
        ues, turns, is_again = selection
        carriers, records = self._carrier(ues, turns) ^ is_again, bytearray()
        for shape, carrier, again in zip(self.shapes[ues].tolist(), carriers.tolist(), is_again.tolist(), strict=True):
            own, ue = self._owners[shape]
            records += own.record(carrier, ue, again).tobytes()
        results[: len(records)] = records

    def mean_iterations(self) -> NDArray[np.float64]:
        """Return each UE's `Carriers.mean_iterations`."""
        return np.asarray(np.concatenate([own.mean_iterations() for own in self._carriers])[self.shapes])

    def every_transmission(self) -> Iterator[Selection]:
        """Yield slots that between them have the first transmission of every UE on every carrier."""
        _, ues = np.unique([self.shapes, self._firsts[self._cells]], return_index=True, axis=1)
        for turn in range(self.most_carriers):
            yield Selection(ues, np.full(len(ues), turn), ues < 0)

    def learn(self, selection: Selection, results: NDArray[np.uint8]) -> None:
        """Note which of a slot's first transmissions failed."""
        ues, turns, is_again = selection
        sizes = self._extents[ues, _RECORD_BYTES]
        outcomes = np.where(results[np.cumsum(sizes) - sizes + _CRC_STATUS], _FAILS, _PASSES)
        self._outcomes[self.shapes[ues][~is_again], self._carrier(ues, turns)[~is_again]] = outcomes[~is_again]

    def fails(self, ues: NDArray[np.intp], turns: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Return which UEs' first transmissions in these turns are known to fail."""
        return np.asarray(self._outcomes[self.shapes[ues], self._carrier(ues, turns)] == _FAILS)

    @cached_property
    def _pdus(self) -> tuple[NDArray[np.uint8], NDArray[np.intp], NDArray[np.intp]]:
        """The bytes of all transport blocks, and by shape, where those of the first pair start and their size."""
        pdus = [[own.sent(pair)[ue].pdu for pair in range(own.count // 2)] for own, ue in self._owners]
        sizes, totals = np.array([(len(each[0]), len(each) * len(each[0])) for each in pdus]).T
        return np.frombuffer(b"".join(map(b"".join, pdus)), np.uint8), np.cumsum(totals) - totals, sizes

    @property
    def pdus(self) -> NDArray[np.uint8]:
        return self._pdus[0]

    def sent(self, selection: Selection, *, is_as_learnt: bool) -> NDArray[np.uint32]:
        """Return a ``Sent`` of `native/pusch.h` for each transmission. If ``is_as_learnt``, some must pass."""
        (ues, turns, is_again), (_, starts, sizes) = selection, self._pdus
        shapes, carriers, sent = self.shapes[ues], self._carrier(ues, turns), np.empty((len(ues), 5), np.uint32)
        sent[:, 0], sent[:, 1] = self._extents[ues, _RECORD_BYTES], self._extents[ues, _NUM_BLOCKS]
        sent[:, 2], sent[:, 3] = starts[shapes] + carriers % self._counts[ues] // 2 * sizes[shapes], sizes[shapes]
        sent[:, 4] = is_as_learnt & ~is_again & (self._outcomes[shapes, carriers] == _PASSES)
        return sent
