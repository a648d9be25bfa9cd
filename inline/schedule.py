"""Which of the prepared jobs each slot runs, as the cells' UEs come and go."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from inline.batch import JobTable
from inline.config.network import Network
from inline.emulator import PRACH_VARIANTS, SentPrach, SentSrs
from inline.traffic.population import MAX_ATTACHES, Population
from inline.traffic.trace import Load

Chosen = list[list[int]]
"""For each group of a `JobTable`, the indices of the jobs that a slot runs."""

_FRAME_US = 10_000


@dataclass(frozen=True, slots=True)
class _Occasion:
    """``variants`` holds the cell's prepared occasions, by their number of preambles."""

    cell: int
    group: int
    variants: list[list[int]]


@dataclass(frozen=True, slots=True)
class _Soundings:
    """A cell's UEs in one slot, in rising order, and their jobs."""

    cell: int
    group: int
    ues: list[int] = field(default_factory=list)
    jobs: list[int] = field(default_factory=list)


class Schedule:
    """One period of all the cells. It is indexed by slot, so that Python keeps ahead of the slot loop."""

    def __init__(
        self, network: Network, table: JobTable, sent: Sequence[tuple[list[SentPrach], list[SentSrs]]]
    ) -> None:
        self._network, self._num_groups = network, len(table.groups) + len(table.cpu_groups)
        self._period = network.period_slots
        self._occasions: list[list[_Occasion]] = [[] for _ in range(self._period)]
        self._soundings: list[list[_Soundings]] = [[] for _ in range(self._period)]
        for number, (cell, (prach, srs)) in enumerate(zip(network.cells, sent, strict=True)):
            occasion = _Occasion(number, table.places[prach[0].job][0], [[] for _ in range(MAX_ATTACHES + 1)])
            for variant, num_attaches in zip(prach, PRACH_VARIANTS, strict=True):
                occasion.variants[num_attaches].append(table.places[variant.job][1])
            for first, ending in cell.prach_occasions_by_slot.items():
                for occasions in self._occasions[first :: cell.prach_period_slots]:
                    occasions += [occasion] * len(ending)

            by_slot: dict[int, _Soundings] = {}
            for ue, sounding in enumerate(srs):
                group, job = table.places[sounding.job]
                own = by_slot.setdefault(sounding.slot, _Soundings(number, group))
                own.ues.append(ue)
                own.jobs.append(job)
            for first, own in by_slot.items():
                for soundings in self._soundings[first :: cell.srs_period_slots]:
                    soundings.append(own)

    def _choose_soundings(self, slot: int, connected: Sequence[int]) -> Chosen:
        chosen: Chosen = [[] for _ in range(self._num_groups)]
        for own in self._soundings[slot % self._period]:
            chosen[own.group] += own.jobs[: bisect_left(own.ues, connected[own.cell])]
        return chosen

    def period(self, connected: Sequence[int]) -> Iterator[Chosen]:
        """Yield the slots of one period in which no UE attaches, given each cell's number of UEs."""
        for slot, occasions in enumerate(self._occasions):
            chosen = self._choose_soundings(slot, connected)
            for occasion in occasions:
                chosen[occasion.group].append(occasion.variants[0][0])
            yield chosen

    def slots(self, loads: Sequence[Load], seed: int) -> Iterator[Chosen]:
        """Yield every slot's jobs. The cells take the traces in ``loads`` in turn."""
        ranges, slot_us = self._network.ues, self._network.cells[0].slot_us
        rngs = [np.random.default_rng([seed, cell, 1]) for cell in range(len(ranges))]
        populations = [Population(ues, loads[cell % len(loads)], rngs[cell]) for cell, ues in enumerate(ranges)]
        for slot in count():
            time_ms = slot * slot_us / 1000
            if slot * slot_us % _FRAME_US == 0:
                for population in populations:
                    population.advance(time_ms)
                connected = [population.connected for population in populations]
            chosen = self._choose_soundings(slot, connected)
            for occasion in self._occasions[slot % self._period]:
                variants = occasion.variants[populations[occasion.cell].attach(time_ms)]
                chosen[occasion.group].append(variants[int(rngs[occasion.cell].random() * len(variants))])
            yield chosen
