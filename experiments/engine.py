"""Measure the engine beside cuBLAS, with each kind of gate: ``python -m experiments.engine OUT.json [PART...]``.

Gates are open throughout, so this is what they cost a kernel that they do not stop.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.base.errors import CotenantError
from cotenant.base.modes import Gate, Precision, Rung
from cotenant.engine.ladder import Ladder, Product, candidates
from cotenant.engine.linear import VALUE_TYPES, WEIGHT_TYPES, from_tiles
from cotenant.engine.network import Network
from cotenant.engine.resources import Pool, timer
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.gated import Gates
from cotenant.hbm_guard.holds import TABLE_DTYPE
from cotenant.tenants.engine import BATCH, NUM_LAYERS, WIDTH
from cotenant.tenants.flooder import Flooder
from cotenant.tenants.fma import Fma
from experiments.cublas import Cublas
from experiments.parts import entry_point, read_arguments
from experiments.store import Figures, write_figures

Enqueue = Callable[[Stream], None]

SHAPES = {"square": (1, 2048, 2048, 2048), "skinny": (1, 16, 8192, 16_384), "many": (64, 128, 512, 512)}
"""Products, rows, inputs and outputs. The skinny weights are larger than L2, even as INT8."""

_TRUST_NS = 1_000_000  # as at the default lookahead
_ROUNDS = 3
_TIERS = (8, 56, 96)


def _race(stream: Stream, entrants: dict[str, Enqueue], burst_us: float) -> dict[str, float]:
    """Return the median times in µs, of rounds in which each runs in turn for about twice ``burst_us``."""
    with stream.gpu.scope():
        timers = {}
        for name, enqueue in entrants.items():
            enqueue(stream)  # cuBLAS loads its kernel at the first call
            repeats = min(200, math.ceil(burst_us / timer(stream, enqueue)()))
            timers[name] = timer(stream, enqueue, repeats)
        rounds = [{name: measure() for name, measure in timers.items()} for _ in range(_ROUNDS)]
    return {name: round(median(each[name] for each in rounds), 2) for name in entrants}


def _require_close(name: str, found: NDArray[Any], expected: NDArray[Any]) -> None:
    if not np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected):
        raise CotenantError(f"{name} disagrees with NumPy")


class Bench:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.pool, self.cublas = gpu, Pool(gpu), Cublas(gpu)
        table = np.zeros(1, TABLE_DTYPE)
        table["trust_ns"] = _TRUST_NS
        builds = {"plain": None, "timetable": Gates(gpu.upload(table)), "flag": Gates(gpu.upload(table), Gate.FLAG)}
        self.ladders = {
            precision: {name: Ladder(gpu, self.pool, precision, gates) for name, gates in builds.items()}
            for precision in Precision
        }

    def _library(self, products: list[Product], size_bytes: int) -> dict[str, Enqueue]:
        def enqueue(is_transposed: bool, stream: Stream) -> None:
            for product in products:
                self.cublas.launch(stream, product, size_bytes, is_transposed)

        return {"cublas": partial(enqueue, False), "cublas_transposed": partial(enqueue, True)}

    def _rungs(self, precision: Precision, count: int, rows: int, inputs: int, outputs: int) -> Figures:
        gpu, ladders, values = self.gpu, self.ladders[precision], VALUE_TYPES[precision]
        plain, size = ladders["plain"], np.dtype(values).itemsize
        layer, x = plain.random_layer(inputs, outputs, 0, count), plain.random(count * rows * inputs, size, 0, 1)
        product = Product(layer, x, self.pool.allocate(count * rows * outputs * size), rows, True, count)

        poison = self.pool.upload(np.full(count * rows * outputs, np.nan, values))

        def result(enqueue: Enqueue) -> NDArray[Any]:
            gpu.copy(product.y, poison, count * rows * outputs * size)
            enqueue(gpu.stream)
            gpu.stream.wait()
            return gpu.read(product.y, values, count * rows * outputs).reshape(-1, outputs)

        # The first product's corner, 16 by 128, is checked against NumPy.
        sample = gpu.read(x, values, 16 * inputs).reshape(16, inputs).astype(np.float64)
        dtype, pitch = WEIGHT_TYPES[precision], outputs * plain.weight_bytes
        head = gpu.read(layer.weights, dtype, 128 * inputs)
        strips = (gpu.read(layer.weights + row * pitch, dtype, 64 * outputs) for row in range(0, inputs, 64))
        left = np.concatenate([strip.reshape(64, outputs)[:, :128].copy() for strip in strips])
        weights = left if precision == Precision.FP32 else from_tiles(head, inputs)
        if precision == Precision.INT8:
            weights = (weights - 128.0) * gpu.read(layer.scales, np.float32, 128)
        expected = np.maximum(sample @ weights + gpu.read(layer.bias, np.float32, 128), 0)
        figures: Figures = {}
        if precision != Precision.INT8:
            library = self._library([product], size)
            for name, matrix in zip(library, (left, head.reshape(128, inputs).T), strict=True):
                _require_close(name, result(library[name])[:16, :128], sample @ matrix)
            figures["cublas"] = _race(gpu.stream, library, 1000)
        rungs = [rung for rung in Rung if rung not in (Rung.AUTO, Rung.TENSOR)] if size == 4 else [Rung.TENSOR]
        for variant in (each for rung in rungs for each in candidates(precision, rung, rows)):
            builds: dict[str, Enqueue] = {
                name: partial(ladder.launch, variant=variant, product=product) for name, ladder in ladders.items()
            }
            first, *others = map(result, builds.values())
            _require_close(str(variant), first[:16, :128], expected)
            if not all(np.array_equal(first.view(np.uint32), other.view(np.uint32)) for other in others):
                raise CotenantError(f"gates change the result of {variant}")
            figures[str(variant)] = _race(gpu.stream, builds, 1000)
        return figures

    def ladder(self, shape: tuple[int, int, int, int]) -> Figures:
        """Every kernel's time in µs."""
        return {"shape": shape} | {precision: self._rungs(precision, *shape) for precision in Precision}

    def model(self) -> Figures:
        """A step of the default model in µs: on the whole GPU, in bursts of 0.2 s; and on some tiers' other halves."""
        figures: Figures = {}
        samples = 2 * np.random.default_rng(0).random((BATCH, WIDTH), np.float32) - 1
        halves = create_partitions(self.gpu, "cotenant")
        for precision in (Precision.FP16, Precision.INT8):
            ladders = self.ladders[precision]
            layers = [ladders["plain"].random_layer(WIDTH, WIDTH, seed) for seed in range(NUM_LAYERS)]
            networks = {name: Network(ladder, layers, WIDTH, Rung.AUTO) for name, ladder in ladders.items()}
            for network in networks.values():
                network.feed(samples, BATCH)
            streams = [self.gpu.stream, *(halves[tier] for tier in _TIERS if precision == Precision.FP16)]
            figures[precision] = {}
            for stream in streams:
                chosen = {name: str(network.prepare(stream)[0]) for name, network in networks.items()}
                if len({network.output().tobytes() for network in networks.values()}) != 1:
                    raise CotenantError("gates change the default model's output")
                entrants: dict[str, Enqueue] = {name: network.enqueue for name, network in networks.items()}
                is_headline = stream is self.gpu.stream and precision == Precision.FP16
                if is_headline:  # cuBLAS reads our activations, whose zeros save it as much power as us
                    y = self.pool.allocate(2 * BATCH * WIDTH)
                    entrants |= self._library([replace(each, y=y) for each in networks["plain"].batches[0]], 2)
                times_us = _race(stream, entrants, 100_000 if is_headline else 10_000)
                figures[precision][stream.num_sms] = {"kernels": chosen, "step_us": times_us}
        return figures

    def stressors(self) -> Figures:
        """Their throughput alone, by their number of blocks."""
        figures: Figures = {}
        for blocks in (16, 64, 8192):
            with self.gpu.scope():
                for program in (
                    Flooder(self.gpu, None, blocks=blocks, block_kib=(4 << 20) // blocks),
                    Fma(self.gpu, None, blocks=blocks),
                ):
                    time_us = _race(self.gpu.stream, {"": program.enqueue}, 2000)[""]
                    figures.setdefault(program.unit, {})[blocks] = round(program.units_per_step / time_us * 1e6)
        return figures


PARTS: dict[str, Callable[[Bench], Figures]] = {
    "model": Bench.model,
    **{name: partial(Bench.ladder, shape=shape) for name, shape in SHAPES.items()},
    "stressors": Bench.stressors,
}


@entry_point
def main() -> None:
    out, parts = read_arguments(__doc__, PARTS)
    with Gpu() as gpu:
        bench = Bench(gpu)
        results: Figures = {"cublas_version": bench.cublas.version}
        for name in parts:
            results[name] = PARTS[name](bench)
            write_figures(out, "engine", gpu.info, results)
            print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
