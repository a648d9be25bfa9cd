"""Random legal jobs, and the comparison of a GPU with NumPy on them. As a program, it does that for a seed."""

import sys

import numpy as np

from cotenant.gpu.device import Gpu
from inline.emulator import add_preambles, add_sounding, noise
from inline.fronthaul.bfp import Compression, compress
from inline.fronthaul.pool import PacketPool
from inline.prach.config import PrachConfig
from inline.prach.job import PrachJob
from inline.srs.config import MAX_CYCLIC_SHIFTS, SrsConfig
from inline.srs.job import SrsJob
from inline.tables import table
from inline.verify.suite import run_jobs

COMPRESSIONS = [Compression("none", 16), *(Compression("bfp", width) for width in range(8, 17))]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def receive(rng, pool, grid):
    compression = pick(rng, COMPRESSIONS)
    headers = [bytes(int(rng.integers(30, 38))) for _ in range(grid.shape[0] * grid.shape[1])]
    return pool.receive(headers, compress(grid, compression), compression)


def random_prach(rng, pool):
    row = pick(rng, table("prach_thresholds"))
    shape = (row["format"], row["ra_scs_hz"], row["nof_rx_ports"])
    config = PrachConfig(*shape, int(rng.integers(138)), row["zcz"], int(rng.integers(5)))
    grid = noise(rng, config.num_ports, config.num_symbols, 12 * config.num_prbs)
    add_preambles(rng, config, int(rng.integers(4)), grid)
    return PrachJob(config, receive(rng, pool, grid))


def random_srs(rng, pool, num_rx):
    comb = pick(rng, (2, 4))
    config = SrsConfig(
        *(pick(rng, (15000, 30000)), num_rx, pick(rng, (1, 2, 4)), pick(rng, (1, 2, 4)), int(rng.integers(64)), comb),
        b_srs=pick(rng, (0, 0, 0, 1, 2, 3)),
        comb_offset=int(rng.integers(comb)),
        cyclic_shift=int(rng.integers(MAX_CYCLIC_SHIFTS[comb])),
        sequence_id=int(rng.integers(1024)),
        freq_position=int(rng.integers(68)),
        freq_shift=int(rng.integers(2)),
    )
    grid = noise(rng, num_rx, config.num_symbols, 12 * config.prbs.stop)
    add_sounding(rng, config, grid)
    return SrsJob(config, receive(rng, pool, grid))


def compare_with_numpy(gpu, seed, repeats):
    """All the jobs go in one launch, so that kernels meet a mix of shapes."""
    rng, pool = np.random.default_rng(seed), PacketPool()
    jobs = [random_prach(rng, pool) for _ in range(8 * repeats)]
    jobs += [random_srs(rng, pool, num_rx) for num_rx in (1, 2, 3, 4, 7, 16, 33, 64) * repeats]
    for job, found, expected in zip(jobs, run_jobs(pool, jobs, gpu), run_jobs(pool, jobs, None), strict=True):
        if isinstance(job, PrachJob):
            assert abs(found["rssi_db"] - expected["rssi_db"]) < 1e-3, job
            found, expected = found["windows"], expected["windows"]
            assert np.array_equal(found[["state", "delay_taps"]], expected[["state", "delay_taps"]]), job
            assert np.allclose(found["metric"], expected["metric"], rtol=1e-3, atol=0), job
            assert np.allclose(found["power_db"], expected["power_db"], rtol=0, atol=1e-3), job
            continue
        for name, tolerance in (("epre_db", 1e-3), ("rsrp_db", 1e-2), ("time_alignment_s", 1e-11)):
            assert abs(found[name] - expected[name]) < tolerance, (name, job)
        for name in ("noise_variance", "channel", "channel_matrix"):
            assert np.linalg.norm(found[name] - expected[name]) < 2e-3 * np.linalg.norm(expected[name]), (name, job)
    return len(jobs)


if __name__ == "__main__":
    with Gpu() as device:
        print(compare_with_numpy(device, int(sys.argv[1]), int(sys.argv[2])))
