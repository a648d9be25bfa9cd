"""Run the cases of a folder on one back end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu
from inline.batch import JobTable
from inline.fronthaul.bfp import Compression, compress
from inline.fronthaul.pool import PacketPool, Rows
from inline.job import Job
from inline.kernels import RadioKernels, decompress_row
from inline.prach.config import PrachConfig, preamble
from inline.prach.job import PrachJob
from inline.srs.config import SrsConfig, low_papr_sequence
from inline.srs.job import SrsJob
from inline.units import require
from inline.verify import compare
from inline.verify.vectors import Case


@dataclass(frozen=True, slots=True)
class Outcome:
    """A case passes when it has no problems."""

    case: Case
    problems: list[str]


def _receive(case: Case, pool: PacketPool, wire: NDArray[Any]) -> Rows:
    compression = Compression(**case.fields["compression"])
    if wire.dtype != np.uint8 or wire.ndim != 4 or not wire.size or wire.shape[-1] != compression.prb_bytes:
        raise ValueError(f"wire must be uint8 PRBs of {compression.prb_bytes} bytes, got {wire.dtype} {wire.shape}")
    # Stand-ins for the headers, of lengths that put the payloads at every alignment.
    headers = [bytes(34 + row % 4) for row in range(wire.shape[0] * wire.shape[1])]
    return pool.receive(headers, wire, compression)


def _prach_job(case: Case, pool: PacketPool) -> PrachJob:
    fields = case.fields["config"]
    require("restricted_set", fields["restricted_set"], ("unrestricted",))
    names = ("ra_scs_hz", "nof_rx_ports", "root_sequence_index", "zero_correlation_zone", "re_offset")
    numbers = [int(fields[name]) for name in (*names, "start_preamble_index", "nof_preamble_indices")]
    return PrachJob(PrachConfig(fields["format"], *numbers), _receive(case, pool, case.arrays["wire"]))


def _srs_job(case: Case, pool: PacketPool) -> SrsJob:
    fields = case.fields["config"]
    require("numerology", fields["numerology"], range(4))
    require("b_hop (hopping is not supported)", fields["b_hop"], range(fields["b_srs"], 4))
    names = ("nof_rx_ports", "nof_tx_ports", "nof_symbols", "c_srs", "comb_size", "b_srs", "comb_offset")
    more = ("cyclic_shift", "sequence_id", "freq_position", "freq_shift", "first_prb")
    config = SrsConfig(15000 << fields["numerology"], *(int(fields[name]) for name in names + more))
    return SrsJob(config, _receive(case, pool, case.arrays["wire"]))


def _check_bfp(case: Case, gpu: Gpu | None) -> Iterator[str]:
    require("kind", case.fields["kind"], ("compress", "decompress"))
    pool, wire = PacketPool(), case.arrays["wire"]
    rows = _receive(case, pool, wire[None, None])
    samples = decompress_row(gpu, pool, rows) if gpu else pool.samples(rows)
    yield from compare.elements("iq", samples, case.arrays["iq"])
    if case.fields["kind"] == "compress":
        yield from compare.elements("wire", compress(case.arrays["input"], rows.compression), wire)


def _check_sequence(case: Case) -> Iterator[str]:
    fields = case.fields["config"]
    require("kind", case.fields["kind"], ("prach", "low_papr"))
    if case.fields["kind"] == "prach":
        names = ("format", "root_sequence_index", "zero_correlation_zone", "preamble_index")
        found = preamble(*(fields[name] for name in names))
    else:
        require("v", fields["v"], (0,))
        require("length", fields["length"], range(6, 3301))
        found = low_papr_sequence(*(fields[name] for name in ("length", "u", "n_cs", "n_cs_max")))
    yield from compare.elements("sequence", found, case.arrays["sequence"], compare.SEQUENCE_RELATIVE)


def run_jobs(pool: PacketPool, jobs: Sequence[Job], gpu: Gpu | None) -> list[NDArray[Any]]:
    """Return the record of each job. On a GPU they all go in one graph launch."""
    if not jobs:
        return []
    table = JobTable(pool, jobs)
    selection = table.select_all()
    results = np.zeros(table.result_bytes([len(chosen) for chosen in selection]), np.uint8)
    (RadioKernels(gpu, table) if gpu else table).compute(selection, results)
    records = list(table.records(selection, results))
    return [records[group][index] for group, index in (table.places[job] for job in jobs)]


def verify(cases: Sequence[Case], gpu: Gpu | None) -> list[Outcome]:
    """Check ``cases`` on ``gpu``, or with NumPy. Sequences and compression are NumPy's on both."""
    outcomes, pool = [], PacketPool()
    pending: list[tuple[Case, PrachJob | SrsJob]] = []
    for case in cases:
        with case.reading():
            if case.family == "bfp":
                outcomes.append(Outcome(case, list(_check_bfp(case, gpu))))
            elif case.family == "sequences":
                outcomes.append(Outcome(case, list(_check_sequence(case))))
            else:
                pending.append((case, _prach_job(case, pool) if case.family == "prach" else _srs_job(case, pool)))
    for (case, job), record in zip(pending, run_jobs(pool, [job for _, job in pending], gpu), strict=True):
        with case.reading():
            if isinstance(job, PrachJob):
                outcomes.append(Outcome(case, list(compare.prach(case, job.config, record))))
            else:
                outcomes.append(Outcome(case, list(compare.srs(case, job.config, record))))
    return outcomes
