"""Choose, for each shape and half, between the library's kernel and the quickest of ours. Choices are cached."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch

from . import shim
from .linear import Product, bind, counters, num_sms
from .tilings import Tiling, tilings

GOOD_ENOUGH = 0.97
"""A gated kernel stands in if it has this share of the library kernel's speed."""

_REPEATS = 3
_ROTATED_BYTES = 160 << 20  # of weights, so that L2 never has them
_MAX_COPIES = 16
_TIMED_NS = 600_000  # at least, so that holds and the events' own cost even out
_MAX_ROWS = 4096  # more rows than this tune alike


def rotation(product: Product) -> list[Product]:
    """Return the product again and again, with copies of its weights."""
    copies = min(-(-_ROTATED_BYTES // product.w.nbytes), _MAX_COPIES)
    return [product, *(replace(product, w=product.w.clone()) for _ in range(copies - 1))]


def time_us(launches: Sequence[Callable[[], object]], guess_ns: int) -> float:
    """Return the mean time of a launch. They run as a graph, so the host's share does not count."""
    launches[0]()
    launches = list(launches) * -(-_TIMED_NS // (len(launches) * max(guess_ns, 10_000)))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for launch in launches:
            launch()
    finally:
        graph.capture_end()
    graph.replay(), graph.replay()  # the shim times these, step by step
    torch.cuda.current_stream().synchronize()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1000 * float(statistics.median(start.elapsed_time(end) for start, end in pairwise(events))) / len(launches)


def _key(product: Product) -> str:
    def coarse(value: int, bits: int) -> int:
        unit = 1 << max((value - 1).bit_length() - bits, 0)
        return -(-value // unit) * unit

    m, n, k, _ = product.shape
    kinds = [str(each.dtype)[6:] for each in (product.x, product.y, product.bias) if each is not None]
    return f"{coarse(min(max(m, 16), _MAX_ROWS), 0)}x{coarse(n, 4)}x{coarse(k, 4)} {' '.join(kinds)}"


@cache
def _warn(cause: str) -> None:
    print(f"cotenant: a linear stays with the library's kernel, as ours could not be tried: {cause}", file=sys.stderr)


class Tuner:
    """Keeps its choices in a file of JSON lines, to which several processes may add."""

    def __init__(self) -> None:
        sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
        versions = [torch.__version__, importlib.import_module("triton").__version__]
        # The window only matters roughly, and differs with every calibration.
        setting = [torch.cuda.get_device_name(0), num_sms(), round(shim.window_ns(), -5), *versions, *sources]
        digest = hashlib.sha256(json.dumps(setting).encode()).hexdigest()[:24]
        self._path = Path(os.environ["COTENANT_TUNING"]) / f"{digest}.jsonl"
        # A thread of its own, because torch.compile may have given the caller's a CUDA graph's private memory pool.
        self._thread, self._stream = ThreadPoolExecutor(1, "cotenant-tuner"), torch.cuda.Stream()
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
            torch.cuda.current_stream().synchronize()
            try:
                self._choices[key] = self._thread.submit(self._tune, key, product).result()
            except Exception as error:  # such as no room, or no C compiler: the program needs neither by itself
                self._choices[key] = None
                _warn(str(error).strip().partition("\n")[0][:200] or type(error).__name__)
        return self._choices[key]

    def _tune(self, key: str, product: Product) -> Tiling | None:
        with torch.inference_mode(), torch.cuda.stream(self._stream), shim.pinned():
            try:
                return self._compare(key, product)
            finally:
                self._stream.synchronize()

    def _compare(self, key: str, product: Product) -> Tiling | None:
        from triton.runtime.errors import OutOfResources

        counters()
        candidates = list(tilings(product.shape, num_sms()))
        builds = [bind(each, product, only_compile=True) for each in candidates if each.splits == 1]
        with ThreadPoolExecutor(len(builds)) as threads:
            list(threads.map(lambda build: build(), builds))
        products, guess_ns, times_us = rotation(product), product.shape.duration_ns(num_sms()), {}
        for tiling in candidates:
            with suppress(OutOfResources):  # a card with less shared memory
                times_us[tiling] = time_us([bind(tiling, each) for each in products], guess_ns)
        if not times_us:
            return None
        best = min(times_us, key=times_us.__getitem__)
        stock_us = time_us([each.run_stock for each in products], guess_ns) if product.stock_fits else None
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
        bind(tiling, product)()
    else:
        product.run_stock()
