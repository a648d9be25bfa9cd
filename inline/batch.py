"""Lay out any mix of jobs as one slot: a descriptor for the kernels, and a run of records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inline.fronthaul.pool import BUFFER_ALIGNMENT, PacketPool
from inline.job import Job

Selection = Sequence[NDArray[np.intp]]
"""For each of a table's groups, which of its jobs a slot runs."""


@dataclass(frozen=True, slots=True)
class Group:
    """The jobs of one shape. ``first`` is the first one's place among the jobs of their kernel."""

    key: str
    jobs: list[Job]
    kernel: int
    first: int
    result_dtype: np.dtype[Any]


def _by_key(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    by_key: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.kernel.name):
        by_key.setdefault(job.key, []).append(job)
    return by_key


class JobTable:
    """Every job that a run may ask for, with the packets that they read.

    Attributes
    ----------
    kernels : list of KernelSpec
    groups : list of Group
        In the order of their kernels.
    cpu_groups : list of Group
        Of the jobs that are never launched. In `places`, their numbers follow those of ``groups``.
    places : dict
        The group of each job, and its index there.
    """

    def __init__(self, pool: PacketPool, jobs: Sequence[Job], cpu_jobs: Sequence[Job] = ()) -> None:
        self.pool = pool
        self.kernels = sorted({job.kernel for job in jobs})
        self.groups: list[Group] = []
        for key, members in _by_key(jobs).items():
            kernel = self.kernels.index(members[0].kernel)
            first = sum(len(group.jobs) for group in self.groups if group.kernel == kernel)
            self.groups.append(Group(key, members, kernel, first, members[0].result_dtype))
        self.cpu_groups = [Group(key, own, -1, 0, own[0].result_dtype) for key, own in _by_key(cpu_jobs).items()]
        self.places = {
            job: (number, index)
            for number, group in enumerate(self.groups + self.cpu_groups)
            for index, job in enumerate(group.jobs)
        }

    def select_all(self) -> Selection:
        return [np.arange(len(group.jobs)) for group in self.groups]

    def descriptor_words(self, counts: Sequence[int]) -> int:
        return 1 + 2 * len(self.kernels) + 2 * sum(counts)

    def result_bytes(self, counts: Sequence[int]) -> int:
        return sum(count * group.result_dtype.itemsize for group, count in zip(self.groups, counts, strict=True))

    def describe(self, selection: Selection, copy: int = 0) -> NDArray[np.uint32]:
        """Return the descriptor (see `batch.cuh`) of a slot that reads the pool's ``copy``-th copy."""
        words = np.zeros(self.descriptor_words([len(chosen) for chosen in selection]), np.uint32)
        words[0] = copy * len(self.pool.memory) // BUFFER_ALIGNMENT
        position, offset = 1 + 2 * len(self.kernels), 0
        for group, chosen in zip(self.groups, selection, strict=True):
            if not words[2 + 2 * group.kernel]:
                words[1 + 2 * group.kernel] = position
            words[2 + 2 * group.kernel] += len(chosen)
            end, size = position + 2 * len(chosen), group.result_dtype.itemsize
            words[position:end:2] = group.first + chosen
            words[position + 1 : end : 2] = offset + size * np.arange(len(chosen))
            position, offset = end, offset + size * len(chosen)
        return words

    def records(self, selection: Selection, results: NDArray[np.uint8]) -> Iterator[NDArray[Any]]:
        """Yield each group's records, as views of ``results``."""
        offset = 0
        for group, chosen in zip(self.groups, selection, strict=True):
            end = offset + len(chosen) * group.result_dtype.itemsize
            yield results[offset:end].view(group.result_dtype)
            offset = end

    def compute(self, selection: Selection, results: NDArray[np.uint8]) -> None:
        """Write the records with NumPy."""
        samples = lru_cache(maxsize=8)(self.pool.samples)  # neighbouring UEs share their symbols
        for group, chosen, records in zip(self.groups, selection, self.records(selection, results), strict=True):
            for position, index in enumerate(chosen):
                job = group.jobs[index]
                records[position] = job.compute(samples(job.rows))
