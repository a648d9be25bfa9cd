"""The HBM flooder."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu, Stream
from cotenant.tenants.program import load

SOURCE = Path(__file__).with_name("flooder.cu")
_THREADS = 256
_BLOCK_BYTES = 512 << 10


class Flooder:
    """Reads ``size_bytes`` in every step."""

    unit = "GB/s"

    def __init__(self, gpu: Gpu, holds: int | None, size_bytes: int = 4 << 30) -> None:
        self._gpu = gpu
        self._num_blocks = size_bytes // _BLOCK_BYTES
        self.units_per_step = self._num_blocks * _BLOCK_BYTES / 1e9
        library = load(gpu, SOURCE, holds)
        self._flood = library.kernel("flood", _THREADS)
        self._data = gpu.allocate(size_bytes)
        self._num_sums = self._num_blocks * _THREADS // 32
        self._sums = gpu.allocate(4 * self._num_sums)
        gpu.stream.fill(library.kernel("scramble", _THREADS), self._data, size_bytes // 4)
        gpu.stream.wait()

    def enqueue(self, stream: Stream) -> None:
        stream.launch(self._flood, self._num_blocks, self._data, np.uint32(_BLOCK_BYTES // 16), self._sums)

    def output(self) -> NDArray[np.uint32]:
        return self._gpu.read(self._sums, np.uint32, self._num_sums)
