"""The built-in engine: a stack of half-precision linear layers with seeded, synthetic weights."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cotenant.gpu.device import Gpu, Stream
from cotenant.tenants.program import load

SOURCE = Path(__file__).with_name("engine.cu")
BATCH = 16
_THREADS = 256
TILE = 32
_PARTS = 2


class Engine:
    """By default 8 layers of 16,384 by 16,384: 4.3 GB of weights, all read in every step.

    Attributes
    ----------
    input : int
        The device address of ``[BATCH, width]`` values.
    layers : list of (int, int)
        The addresses of each layer's weights and bias. The weights ``[output, input]`` are stored as
        square tiles of side `TILE`, row by row.
    """

    unit = "samples/s"
    units_per_step = float(BATCH)

    def __init__(self, gpu: Gpu, holds: int | None, width: int = 16384, num_layers: int = 8) -> None:
        if width < 2048 or width % 2048:
            raise ValueError(f"width must be a multiple of 2048, got {width}")
        self._gpu, self._width = gpu, width
        library = load(gpu, SOURCE, holds)
        self._linear = library.kernel("linear", _THREADS)
        randomise = library.kernel("randomise", _THREADS)

        def random(count: int, seed: int, limit: float) -> int:
            address = gpu.allocate(2 * count)
            gpu.stream.fill(randomise, address, count, seed, np.float32(limit))
            return address

        self.input = random(BATCH * width, 0, 1)
        limit = math.sqrt(6 / width)  # He's initialisation keeps the activations' scale
        self.layers = [(random(width**2, 2 * n + 1, limit), random(width, 2 * n + 2, 0.1)) for n in range(num_layers)]
        self._outputs = [gpu.allocate(2 * BATCH * width) for _ in range(num_layers)]
        self._scratch = (gpu.allocate(4 * _PARTS * BATCH * width), gpu.upload(np.zeros(width // TILE, np.uint32)))
        gpu.stream.wait()

    def enqueue(self, stream: Stream) -> None:
        num_blocks, width = _PARTS * self._width // TILE, np.uint32(self._width)
        for x, (weights, bias), y in zip([self.input, *self._outputs], self.layers, self._outputs, strict=False):
            stream.launch(self._linear, num_blocks, x, weights, bias, y, width, *self._scratch)

    def output(self) -> NDArray[np.float16]:
        return self._gpu.read(self._outputs[-1], np.float16, BATCH * self._width).reshape(BATCH, -1)
