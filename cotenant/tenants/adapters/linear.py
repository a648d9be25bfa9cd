"""A matrix product, and the ways to compute it: on our Triton kernels, or on the library's, in pieces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from . import pieces, shim
from .tilings import Tiling

K_MULTIPLE = 256
_MAX_TILES, _MAX_STREAMS = 1024, 256

_cut = lru_cache(4096)(pieces.cut)


@cache
def num_sms() -> int:
    """Return those of the smallest half that the radio plans to leave."""
    return int(torch.cuda.get_device_properties(0).multi_processor_count) - shim.peak_tier()


@dataclass(frozen=True)
class Product:
    """``y = (x @ w.T) * x_scale * w_scale + bias``. ``stock`` computes one with the library's kernel."""

    x: torch.Tensor
    w: torch.Tensor
    y: torch.Tensor
    stock: Callable[[Product], object]
    bias: torch.Tensor | None = None
    x_scale: torch.Tensor | None = None
    w_scale: torch.Tensor | None = None

    @property
    def shape(self) -> pieces.Shape:
        return shape_of(self.x, self.w.shape[0])

    @property
    def suits_triton(self) -> bool:
        tensors = [each for each in (self.x, self.w, self.y, self.bias) if each is not None]
        return (
            self.x.element_size() <= 2
            and self.x.shape[1] % K_MULTIPLE == 0
            and self.w.shape[0] % 16 == 0
            and all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
        )

    @property
    def stock_fits(self) -> bool:
        """Whether each of the library's pieces should fit between two holds."""
        window_ns = shim.window_ns()
        return not window_ns or all(each.duration_ns < window_ns for each in _cut(self.shape, num_sms(), window_ns))

    def run_stock(self) -> None:
        def part(values: torch.Tensor | None, which: slice) -> torch.Tensor | None:
            return values if values is None or values.numel() == 1 else values.view(-1)[which]

        cuts = _cut(self.shape, num_sms(), shim.window_ns())
        try:
            for rows, columns, duration_ns in cuts:
                shim.expect(duration_ns)
                if len(cuts) == 1:
                    self.stock(self)
                    continue
                operands = self.x[rows], self.w[columns], self.y[rows, columns]
                extras = part(self.bias, columns), part(self.x_scale, rows), part(self.w_scale, columns)
                self.stock(Product(*operands, self.stock, *extras))
        finally:
            shim.expect(0)


def shape_of(x: torch.Tensor, n: int) -> pieces.Shape:
    size = x.element_size()
    is_tf32 = size == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return pieces.Shape(x.shape[0], n, x.shape[1], "tf32" if is_tf32 else {1: "fp8", 2: "half", 4: "fp32"}[size])


@cache
def counters() -> torch.Tensor:
    """Return the zeros with which split tiles find their last block: a row for each stream."""
    return torch.zeros(_MAX_STREAMS, _MAX_TILES, dtype=torch.int32, device="cuda")


_stream_rows: dict[int, torch.Tensor] = {}


def _stream_counters() -> torch.Tensor | None:
    stream = torch.cuda.current_stream().cuda_stream
    if stream not in _stream_rows and len(_stream_rows) < _MAX_STREAMS:
        _stream_rows[stream] = counters()[len(_stream_rows)]
    return _stream_rows.get(stream)


def bind(tiling: Tiling, product: Product, *, only_compile: bool = False) -> Callable[[], object]:
    """Return the launch of one of our kernels."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    from . import kernels

    shape, y = product.shape, product.y
    rows, columns, depth = tiling.rows, tiling.columns, tiling.depth_bytes // product.x.element_size()
    operands = (
        TensorDescriptor.from_tensor(product.x, [rows, depth]),
        TensorDescriptor.from_tensor(product.w, [columns, depth]),
    )
    steps = [int(each is not None and each.numel() > 1) for each in (product.x_scale, product.w_scale)]
    common = (product.bias, product.x_scale, product.w_scale, *steps, shape.m, shape.n, shape.k)
    kernel: Any = kernels.narrow_linear if tiling.is_narrow else kernels.wide_linear
    blocks = tiling.tiles(shape)
    if tiling.is_narrow:
        row = _stream_counters()
        splits = tiling.splits if row is not None and blocks <= _MAX_TILES else 1
        blocks *= splits
        partials = torch.empty(blocks * rows * columns if splits > 1 else 4, dtype=torch.float32, device=y.device)
        arguments = [*operands, y, *common, partials, counters() if row is None else row, splits]
    else:
        arguments = [*operands, TensorDescriptor.from_tensor(y, [rows, columns]), *common]
    options = {"grid": (blocks,), "warmup": only_compile, "num_stages": tiling.stages, "num_warps": tiling.warps}
    return lambda: kernel.run(*arguments, rows, columns, depth, **options)
