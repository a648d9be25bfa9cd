"""The radio as a `Workload`: emulated cells whose UEs attach by PRACH and sound by SRS."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import count as count_from
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.errors import InputError
from cotenant.gpu.device import Gpu, Stream
from cotenant.scenarios import scenario as scenarios
from cotenant.workload import Kind, SlotWork, Workload, WorkloadSpec
from inline.batch import JobTable, Selection
from inline.checker import PrachChecker, SrsChecker
from inline.config.gnb import read_gnb
from inline.config.network import Network
from inline.config.radio_block import read_radio_block
from inline.emulator import RadioUnit, SentPrach
from inline.fronthaul.pool import PacketPool
from inline.job import Job
from inline.kernels import RadioKernels
from inline.schedule import PRACH_VARIANTS, Schedule
from inline.traffic.population import built_in_load
from inline.traffic.trace import Load

MAX_PACKET_BYTES = 2 << 30

_L2_MULTIPLE = 8
_MIN_MATCHED = 0.9


def read_network(scenario: scenarios.Scenario, num_cells: int | None) -> Network:
    if scenario.kind == "gnb":
        network = read_gnb(scenario.root, num_cells)
    else:
        network = read_radio_block(scenario.root.section("radio"), num_cells)
    size = sum(
        len({resource[:2] for resource in cell.srs_resources[: ues.most]})
        * (cell.srs.symbols_per_resource * cell.num_rx * cell.num_prbs * cell.link.compression.prb_bytes)
        for cell, ues in zip(network.cells, network.ues, strict=True)
        if cell.srs
    )
    if size > MAX_PACKET_BYTES:
        raise InputError(f"{scenario.name}: one SRS period has {size / 2**30:.1f} GiB of packets; the limit is 2 GiB")
    return network


def spec(scenario: scenarios.Scenario, num_cells: int | None, loads: Sequence[Load], seed: int) -> WorkloadSpec:
    """The scenario travels as text, so that a file that changes meanwhile makes no difference."""
    arguments = {
        "text": scenario.text,
        "name": scenario.name,
        "num_cells": num_cells,
        "loads": loads,
        "seed": seed,
    }
    return WorkloadSpec(f"{__name__}:RadioWorkload", arguments)


class RadioWorkload(Workload):
    """Makes all its packets beforehand. A slot picks the jobs that its traffic asks for."""

    notice_slots = None  # an attach is not known in advance

    def __init__(self, text: str, name: str, num_cells: int | None, loads: Sequence[Load], seed: int) -> None:
        self._network = network = read_network(scenarios.parse(text, name), num_cells)
        self._loads, self._seed = [Load(*each) for each in loads] or [built_in_load(seed)], seed
        self._num_copies = 1
        self.slot_us = network.cells[0].slot_us

        pool, by_cell = PacketPool(), []
        for number, (cell, ues) in enumerate(zip(network.cells, network.ues, strict=True)):
            unit = RadioUnit(number, cell, pool, np.random.default_rng([seed, number, 0]))
            prach = [unit.send_prach(num_preambles) for num_preambles in PRACH_VARIANTS]
            by_cell.append((prach, unit.send_srs(cell.srs, ues.most) if cell.srs else []))
        sent: dict[Job, Any] = {each.job: each for lists in by_cell for own in lists for each in own}
        self._table = table = JobTable(pool, list(sent))
        self._schedule = Schedule(network, table, by_cell)

        reference = cache(lambda job: job.compute(pool.samples(job.rows)))
        truths = [[sent[job] for job in group.jobs] for group in table.groups]
        self._checkers = [
            (PrachChecker if isinstance(own[0], SentPrach) else SrsChecker)(own, reference) for own in truths
        ]

        most = np.max(list(self._schedule.counts([ues.most for ues in network.ues])), axis=0).tolist()
        self.kinds = tuple(Kind(group.key, count) for group, count in zip(table.groups, most, strict=True))
        self.descriptor_words, self.result_bytes = table.descriptor_words(most), table.result_bytes(most)
        self.sources = tuple(sorted({kernel.source for kernel in table.kernels}))

    def _work(self, selection: Selection, turn: int) -> SlotWork:
        counts = tuple(map(len, selection))
        if not any(counts):
            return SlotWork(counts, np.zeros(0, np.uint32))
        return SlotWork(counts, self._table.describe(selection, turn % self._num_copies), selection)

    def slots(self) -> Iterator[SlotWork]:
        turn = 0
        for chosen in self._schedule.slots(self._loads, self._seed):
            yield self._work([np.array(own, np.intp) for own in chosen], turn)
            turn += any(chosen)

    def usual_counts(self) -> Counter[tuple[int, ...]]:
        """One period of the schedule, with every cell half way between its fewest UEs and its most."""
        return self._schedule.counts([(ues.fewest + ues.most) // 2 for ues in self._network.ues])

    def uniform(self, kind: int, count: int) -> Iterator[SlotWork]:
        selection = [np.zeros(0, np.intp)] * len(self.kinds)
        for turn in count_from():
            chosen = (turn * count + np.arange(count)) % len(self._table.groups[kind].jobs)
            yield self._work([*selection[:kind], chosen, *selection[kind + 1 :]], turn)

    def load(self, gpu: Gpu) -> None:
        # Each slot reads the next copy of the packets, as from a NIC's ring, so none is still in L2.
        # A count that shares no factor with the schedule's periods makes every part of every copy be read.
        fewest = math.ceil(_L2_MULTIPLE * gpu.info.l2_bytes / len(self._table.pool.memory))
        self._num_copies = next(count for count in count_from(fewest) if math.gcd(count, 210) == 1)
        self._kernels = RadioKernels(gpu, self._table, self._num_copies)

    def enqueue(self, stream: Stream, slot: int) -> None:
        self._kernels.enqueue(stream, slot)

    def compute(self, work: SlotWork, results: NDArray[np.uint8]) -> None:
        self._table.compute(work.note, results)

    def check(self, work: SlotWork, results: NDArray[np.uint8]) -> Counter[str]:
        tally: Counter[str] = Counter()
        for checker, chosen, records in zip(
            self._checkers, work.note, self._table.records(work.note, results), strict=True
        ):
            if len(chosen):
                tally.update(checker.check(chosen, records))
        return tally

    def failures(self, tally: Mapping[str, int]) -> list[str]:
        found = super().failures(tally)
        for good, total, words in (
            ("prach.detected", "prach.sent", "preambles were detected"),
            ("srs.matched", "srs.estimated", "SRS estimates match the channel that was sent"),
        ):
            if tally.get(good, 0) < _MIN_MATCHED * tally.get(total, 0):
                found.append(f"only {tally.get(good, 0)} of {tally[total]} {words}")
        return found
