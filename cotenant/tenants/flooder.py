"""The built-in co-tenant that reads HBM as fast as it can."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.gated import Gates, load
from cotenant.tenants.program import BuiltIn

SOURCE = Path(__file__).with_name("flooder.cu")
_THREADS = 256


class Flooder(BuiltIn):
    """In every step, each of ``blocks`` reads its own ``block_kib``, a multiple of 32."""

    unit = "GB/s"

    def __init__(self, gpu: Gpu, gates: Gates | None, blocks: int = 8192, block_kib: int = 512) -> None:
        self._gpu, self._num_blocks, self._block_bytes = gpu, blocks, block_kib << 10
        size_bytes = blocks * self._block_bytes
        self.units_per_step = size_bytes / 1e9
        library = load(gpu, SOURCE, gates)
        self._flood = library.kernel("flood", _THREADS)
        self._data = gpu.allocate(size_bytes)
        self._num_sums = self._num_blocks * _THREADS // 32
        self._sums = gpu.allocate(4 * self._num_sums)
        gpu.stream.fill(library.kernel("scramble", _THREADS), self._data, size_bytes // 4)
        gpu.stream.wait()

    def enqueue(self, stream: Stream) -> None:
        stream.launch(self._flood, self._num_blocks, self._data, np.uint32(self._block_bytes // 16), self._sums)

    def output(self) -> NDArray[np.uint32]:
        return self._gpu.read(self._sums, np.uint32, self._num_sums)
