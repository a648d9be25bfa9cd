"""Count and write the PUSCH that a slot loop has decoded, with no Python object for each transport block."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inline import _native
from inline.config.cell import Cell
from inline.pusch.channel import Pusch
from inline.pusch.grant_table import RECORD_ALIGNMENT, GrantTable
from inline.pusch.job import PuschJob
from inline.pusch.reception import PuschResult
from inline.pusch.results import record_dtype
from inline.receiver.plans import FALLBACK, LOST, PUSCH_KERNEL, STATUSES, UNHEARD
from inline.receiver.template import STAMPS, fill, with_marks
from inline.receiver.write_queue import Lines

_FORM_DTYPE = np.dtype(
    [(name, "<u4") for name in ("record_bytes", "num_blocks", "data", "pdu_bytes")]
    + [(name, "<f8") for name in ("ns_per_slope", "hz_per_rotation")]
)
"""``Form`` in `native/pusch_printer.h`."""

_MARKS = STAMPS | {"status": "\6", "backend": "\7"}
_LINE_BYTES = 512  # but for the transport block
_COUNTED = ("pusch.passed", "pusch.bytes", "pusch.code_blocks", "pusch.iterations")


def _form(job: PuschJob) -> tuple[float, ...]:
    own = job.codeword.matching.segmentation
    dtype = record_dtype(own)
    assert dtype.fields
    hz = 1 / (math.tau * job.cell.symbol_s) if len(job.grant.allocation.occasions) > 1 else math.nan
    sizes = (dtype.itemsize, own.num_blocks, dtype.fields["data"][1], own.tb_size // 8)
    return *sizes, -1e9 / (math.tau * job.cell.spacing_hz), hz


def _unmeasured(job: PuschJob, channel: Pusch) -> PuschResult:
    grant = job.grant
    result = PuschResult(
        job.cell.cell, channel, 0, 0, grant.allocation.start_symbol, [grant], [grant.rnti], True, "lost"
    )
    result.outcomes = [None]
    return result


class PuschLines:
    """The lines of the jobs of ``table``, which are those that a `PuschResult` would give."""

    def __init__(self, table: GrantTable, cells: Sequence[Cell]) -> None:
        channels = list(map(Pusch, cells))
        results = [_unmeasured(job, channels[job.cell.cell]) for job in table.jobs]
        self._example, self._templates = results[0], [with_marks(each.lines(), _MARKS) for each in results]
        forms = np.array(list(map(_form, table.jobs)), _FORM_DTYPE)
        self._sizes: list[int] = forms["record_bytes"].tolist()
        heads = [each[: each.index('"tb_crc_status"')] for each in self._templates]
        self._printer = _native.PuschPrinter(heads, forms.tobytes())

    def take(
        self, slot: int, occasions: NDArray[Any], jobs: NDArray[Any], memory: NDArray[np.uint8], counters: Counter[str]
    ) -> Iterator[Lines]:
        """Copy a slot's records out of ``memory``, and count them. Yield their lines."""
        own = occasions[(occasions["plan"]["kernel"] == PUSCH_KERNEL) & (occasions["status"] != UNHEARD)]
        if not len(own):
            return
        indices, groups = jobs["index"].tolist(), dict[str, tuple[list[int], list[memoryview]]]()
        plans = own["plan"][["backend", "first_job", "num_jobs"]].tolist()
        for (status, place), (backend, first, count) in zip(own[["status", "result"]].tolist(), plans, strict=True):
            chosen, parts = groups.setdefault("skipped" if backend == FALLBACK else STATUSES[status], ([], []))
            chosen += indices[first : first + count]
            if backend != FALLBACK and status != LOST:
                start, size = place + -place % RECORD_ALIGNMENT, sum(map(self._sizes.__getitem__, chosen[-count:]))
                parts.append(memory.data[start : start + size])
        stamps = replace(self._example, slot=slot).stamps()
        for name, (chosen, parts) in groups.items():
            if name in ("partial", "lost"):  # the slot loop's own records count what it skipped
                counters[f"incomplete.{name}"] += len(chosen)
            if not parts:
                templates = [self._templates[job] for job in chosen]
                append_to = partial(fill, templates, [*stamps, f'"{name}"', "null"], b"")
                yield Lines(append_to, len(chosen), _LINE_BYTES * len(chosen))
                continue
            records = b"".join(parts)
            counters["pusch.received"] += len(chosen)
            counters.update(dict(zip(_COUNTED, self._printer.count(chosen, records), strict=True)))
            append_to = partial(self._printer.print, chosen, records, [*stamps, f'"{name}"', '"gpu"'])
            yield Lines(append_to, len(chosen), _LINE_BYTES * len(chosen) + 2 * len(records))
