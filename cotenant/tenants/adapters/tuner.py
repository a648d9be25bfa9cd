"""Choose, for each shape and half, between the library's kernel and the quickest of ours. Choices are cached."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from . import shim
from .linear import Product, Tiling, counters, num_sms
from .pieces import Shape

GOOD_ENOUGH = 0.97
"""A gated kernel stands in if it has this share of the library kernel's speed."""

_REPEATS = 5
_FLUSH_BYTES = 256 << 20
_MAX_ROWS = 4096  # more rows than this tune alike


def tilings(shape: Shape, sms: int) -> Iterator[Tiling]:
    """Yield what is worth trying."""
    if shape.m <= 256:
        rows = min(max(1 << (shape.m - 1).bit_length(), 16), 128)
        builds = [Tiling("narrow", rows, 64, 256, 3 + (rows < 64), 4), Tiling("narrow-tma", rows, 128, 256, 3, 4)]
        for build in builds:
            most = min(8, shape.k // 1024, 6 * sms // build.tiles(shape))
            yield from (build._replace(splits=splits) for splits in range(1, max(most, 1) + 1))
    if shape.m > 128:
        yield Tiling("wide", 128, 128, 128, 3, 4)
        yield Tiling("wide", 128, 256, 128, 4, 8)
        yield Tiling("looped", 128, 256, 128, 3, 8)


def time_us(launch: Callable[[], object], flush: torch.Tensor) -> float:
    """Return the median time with a cold L2. Flushing also keeps the GPU busy while the host launches."""
    launch()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    for start, end in events:
        flush.amax(), flush.amax()
        start.record()
        launch()
        end.record()
    events[-1][1].synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in events))


def _key(product: Product) -> str:
    def coarse(value: int, bits: int) -> int:
        unit = 1 << max((value - 1).bit_length() - bits, 0)
        return -(-value // unit) * unit

    m, n, k, _ = product.shape
    kinds = [str(each.dtype)[6:] for each in (product.x, product.y, product.bias) if each is not None]
    return f"{coarse(min(max(m, 16), _MAX_ROWS), 0)}x{coarse(n, 4)}x{coarse(k, 4)} {' '.join(kinds)}"


class Tuner:
    """Keeps its choices in a file of JSON lines, to which several processes may add."""

    def __init__(self) -> None:
        sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
        versions = [torch.__version__, importlib.import_module("triton").__version__]
        # The window only matters roughly, and differs with every calibration.
        setting = [torch.cuda.get_device_name(0), num_sms(), round(shim.window_ns(), -5), *versions, *sources]
        digest = hashlib.sha256(json.dumps(setting).encode()).hexdigest()[:24]
        self._path = Path(os.environ["COTENANT_TUNING"]) / f"{digest}.jsonl"
        self._lock = threading.Lock()
        self._choices: dict[str, Tiling | None] = {}
        for line in self._path.read_text().splitlines() if self._path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._choices[entry["shape"]] = Tiling(*entry["tiling"]) if entry["is_used"] else None

    def choose(self, product: Product) -> Tiling | None:
        """Return the tiling, or None for the library's kernel."""
        key = _key(product)
        if key not in self._choices:
            if torch.cuda.is_current_stream_capturing():
                return None
            with self._lock:
                try:
                    self._choices[key] = self._tune(key, product)
                except torch.OutOfMemoryError:
                    self._choices[key] = None
        return self._choices[key]

    def _tune(self, key: str, product: Product) -> Tiling | None:
        from triton.runtime.errors import OutOfResources

        counters()
        candidates = list(tilings(product.shape, num_sms()))
        builds = [each.bind(product, only_compile=True) for each in candidates if each.splits == 1]
        with ThreadPoolExecutor(len(builds)) as threads:
            list(threads.map(lambda build: build(), builds))
        flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=product.y.device)
        times_us = {}
        for tiling in candidates:
            with suppress(OutOfResources):  # a card with less shared memory
                times_us[tiling] = time_us(tiling.bind(product), flush)
        if not times_us:
            return None
        best = min(times_us, key=times_us.__getitem__)
        stock_us = time_us(product.run_stock, flush) if product.stock_fits else None
        is_used = stock_us is None or stock_us / times_us[best] >= GOOD_ENOUGH
        entry = {"shape": key, "sms": num_sms(), "tiling": best, "is_used": is_used}
        with suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps(entry | {"gated_us": times_us[best], "stock_us": stock_us}) + "\n")
        return best if is_used else None


@cache
def _tuner() -> Tuner | None:
    return Tuner() if importlib.util.find_spec("triton") else None


def multiply(product: Product) -> None:
    tuner = _tuner() if product.suits_triton else None
    if tuner and (tiling := tuner.choose(product)):
        tiling.bind(product)()
    else:
        product.run_stock()
