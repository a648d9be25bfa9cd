"""List, choose and launch the kernels of `gemm.cu`. They form a ladder, in which each rung adds one optimisation."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cotenant.base.errors import InputError
from cotenant.base.modes import Precision, Rung
from cotenant.engine.linear import ALIGNMENT, VALUE_TYPES, WEIGHT_TYPES, Linear
from cotenant.engine.resources import Pool
from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.gated import Gates, load

SOURCE = Path(__file__).with_name("gemm.cu")

_THREADS = 256
_MAX_SPLIT_ROWS = 64  # up to this batch, a block's warps split the inputs
_MAX_PARTS = 4
_SPLIT_OUTPUTS = 32_768  # blocks split them too, until parts times outputs reach this
_UNFUSED = (Rung.NAIVE, Rung.TILED, Rung.COALESCED, Rung.DOUBLE_BUFFERED, Rung.REGISTER_BLOCKED, Rung.VECTORISED)


@dataclass(frozen=True, slots=True)
class Variant:
    """A GEMM kernel: its rung, and the tile of outputs that one block computes."""

    rung: Rung
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rung.replace('-', '_')}_{self.rows}x{self.columns}"


_SCALAR = (
    *(Variant(rung, 16, 16) for rung in _UNFUSED[:4]),
    *(Variant(rung, 128, 128) for rung in _UNFUSED[4:]),
    *(Variant(Rung.FUSED, *tile) for tile in ((16, 64), (64, 64), (128, 128))),
    Variant(Rung.BATCHED, 128, 128),
)
_SPLIT = tuple(Variant(Rung.TENSOR, *tile) for tile in ((16, 32), (16, 64), (32, 64)))
_TILED = tuple(Variant(Rung.TENSOR, *tile) for tile in ((64, 128), (128, 128)))
VARIANTS = {Precision.FP32: _SCALAR, Precision.FP16: _SPLIT + _TILED, Precision.INT8: _SPLIT + _TILED}


def check_rung(precision: Precision, rung: Rung) -> None:
    if rung != Rung.AUTO and all(variant.rung != rung for variant in VARIANTS[precision]):
        needed = "fp16 or int8" if rung == Rung.TENSOR else "fp32"
        raise InputError(f"the kernel {rung} needs the precision {needed}, not {precision}")


def candidates(precision: Precision, rung: Rung, rows: int) -> list[Variant]:
    """Return the variants to choose from. All give the same bits, so a choice changes nothing but speed."""
    if precision != Precision.FP32:
        return list(_SPLIT if rows <= _MAX_SPLIT_ROWS else _TILED)
    rungs = (Rung.DOUBLE_BUFFERED, Rung.FUSED) if rung == Rung.AUTO else (rung,)
    return [variant for variant in _SCALAR if variant.rung in rungs]


def _parts(layer: Linear) -> int:
    """Return how many blocks split a layer's inputs. It sets the order of the sums, so it depends only on the shape."""
    return max(1, min(_MAX_PARTS, _SPLIT_OUTPUTS // layer.outputs, layer.inputs // (8 * ALIGNMENT)))  # no idle warp


@dataclass(frozen=True, slots=True)
class Product:
    """``y = x @ weights + bias``, for ``count`` layers of one shape whose arrays are contiguous in memory."""

    layer: Linear
    x: int
    y: int
    rows: int
    has_relu: bool
    count: int = 1


class Ladder:
    """One precision's kernels, with ``gates`` or with none.

    Its launches share scratch memory, so they must not overlap.
    """

    def __init__(self, gpu: Gpu, pool: Pool, precision: Precision, gates: Gates | None = None) -> None:
        self.gpu, self.pool, self.precision = gpu, pool, precision
        self.gate = gates.kind if gates else None
        library = load(gpu, SOURCE, gates, **{precision.upper(): 1})
        self._kernels = {each: library.kernel(f"gemm_{precision}_{each}", _THREADS) for each in VARIANTS[precision]}
        self._randomise = library.kernel("randomise", _THREADS)
        self.value_bytes = np.dtype(VALUE_TYPES[precision]).itemsize
        self.weight_bytes = np.dtype(WEIGHT_TYPES[precision]).itemsize
        if precision == Precision.FP32:
            self._activate, self._scratch = library.kernel("activate", ALIGNMENT), (0, 0)
        else:
            sums = _MAX_SPLIT_ROWS * _SPLIT_OUTPUTS
            self._scratch = (pool.allocate(4 * sums), pool.allocate(4 * sums // (16 * 32)))

    def launch(self, stream: Stream, variant: Variant, product: Product) -> None:
        layer, rows, at_once = product.layer, product.rows, product.count if variant.rung == Rung.BATCHED else 1
        parts = _parts(layer) if variant in _SPLIT else 1
        num_blocks = at_once * math.ceil(rows / variant.rows) * (layer.outputs // variant.columns) * parts
        outputs, lowest = np.uint32(layer.outputs), np.float32(0 if product.has_relu else -np.inf)
        shape = (np.uint32(rows), np.uint32(layer.inputs), outputs, lowest, np.uint32(parts))
        for n in range(0, product.count, at_once):
            x = product.x + n * rows * layer.inputs * self.value_bytes
            y = product.y + n * rows * layer.outputs * self.value_bytes
            weights = layer.weights + n * layer.inputs * layer.outputs * self.weight_bytes
            scales, bias = (address + 4 * n * layer.outputs for address in (layer.scales, layer.bias))
            stream.launch(self._kernels[variant], num_blocks, x, weights, scales, bias, y, *shape, *self._scratch)
            if variant.rung in _UNFUSED:
                stream.launch(self._activate, rows * layer.outputs // ALIGNMENT, y, bias, outputs, lowest)

    def random(self, count: int, size_bytes: int, seed: int, limit: float) -> int:
        """Return the address of seeded values: floats within ``limit``, or INT8 weights if they have one byte."""
        address = self.pool.allocate(count * size_bytes)
        self.gpu.stream.fill(self._randomise, address, count, np.uint32(size_bytes), seed, np.float32(limit))
        self.gpu.stream.wait()
        return address

    def random_layer(self, inputs: int, outputs: int, seed: int, count: int = 1) -> Linear:
        limit = math.sqrt(6 / inputs)  # He's initialisation keeps the activations' scale
        weights = self.random(count * inputs * outputs, self.weight_bytes, 2 * seed + 1, limit)
        is_int8 = self.precision == Precision.INT8
        scales = self.pool.upload(np.full(count * outputs, limit / 127, np.float32)) if is_int8 else 0
        return Linear(inputs, outputs, weights, scales, self.random(count * outputs, 4, 2 * seed + 2, 0.1))
