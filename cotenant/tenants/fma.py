"""The built-in co-tenant that keeps the FP32 units busy, and leaves memory alone."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.gated import Gates, load
from cotenant.tenants.program import BuiltIn

SOURCE = Path(__file__).with_name("fma.cu")
_THREADS = 256


class Fma(BuiltIn):
    """In every step, each thread of ``blocks`` does ``fmas`` multiply-adds, a multiple of 256."""

    unit = "GFLOP/s"

    def __init__(self, gpu: Gpu, gates: Gates | None, blocks: int = 8192, fmas: int = 16_384) -> None:
        self._gpu, self._num_blocks, self._fmas = gpu, blocks, np.uint32(fmas)
        self.units_per_step = 2 * blocks * _THREADS * fmas / 1e9
        self._kernel = load(gpu, SOURCE, gates).kernel("multiply_add", _THREADS)
        self._num_sums = blocks * _THREADS // 32
        self._sums = gpu.allocate(4 * self._num_sums)

    def enqueue(self, stream: Stream) -> None:
        stream.launch(self._kernel, self._num_blocks, self._fmas, self._sums)

    def output(self) -> NDArray[np.float32]:
        return self._gpu.read(self._sums, np.float32, self._num_sums)
