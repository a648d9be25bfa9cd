"""One UE's sounding as a job for either back end."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inline.fronthaul.pool import WIRE_DTYPE, Rows
from inline.job import NUM_WARPS, ROW_STRIDE, KernelSpec
from inline.srs.config import MAX_RX, SrsConfig
from inline.srs.estimator import estimate, result_dtype
from inline.units import SUBCARRIERS_PER_PRB, Samples

_JOB_DTYPE = np.dtype([("wire", WIRE_DTYPE), ("counts", "<u4", 14), ("tap_s", "<f4")])

KERNELS = {
    size: KernelSpec(
        f"estimate_srs_{size}",
        Path(__file__).with_name("estimator.cu"),
        size,
        shared_bytes=8 * (size + 4 * MAX_RX) + NUM_WARPS * (size // 32 * (8 * ROW_STRIDE + 4 * 6) + 16),
    )
    for size in (128, 256, 512, 1024, 2048)
}


@dataclass(frozen=True, slots=True)
class SrsJob:
    config: SrsConfig
    rows: Rows

    def __post_init__(self) -> None:
        config, rows = self.config, self.rows
        needed = (config.num_rx, config.num_symbols, config.prbs.stop - config.first_prb)
        found = (rows.num_ports, rows.num_symbols, rows.num_prbs)
        if found[:2] != needed[:2] or found[2] < needed[2]:
            raise ValueError(f"this sounding needs (ports, symbols, PRBs) = {needed}, got {found}")

    @property
    def key(self) -> str:
        config = self.config
        return (
            f"srs {len(config.prbs)}prb comb{config.comb} {config.num_symbols}sym "
            f"{config.num_tx}tx {config.num_rx}rx {self.rows.compression}"
        )

    @property
    def kernel(self) -> KernelSpec:
        return KERNELS[self.config.dft_size]

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return result_dtype(self.config.num_rx, self.config.num_tx)

    def pack(self, place: Callable[[Samples], int]) -> NDArray[Any]:
        config = self.config
        counts = (
            *np.resize([place(pilots) for pilots in config.pilots()], 4),
            *np.resize(config.first_subcarriers, 2),
            SUBCARRIERS_PER_PRB * config.first_prb,
            *(config.length, config.comb, config.num_combs),
            *(config.num_rx, config.num_tx, config.num_symbols, config.search_taps),
        )
        return np.array((self.rows.pack(), counts, config.tap_s), _JOB_DTYPE)

    def compute(self, samples: Samples) -> NDArray[Any]:
        return estimate(self.config, samples)
