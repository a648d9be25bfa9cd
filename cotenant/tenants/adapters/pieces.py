"""Cut a library's matrix product or attention, which has no gates, into pieces short enough to place between slots."""

import math
from functools import lru_cache
from typing import NamedTuple

# A low estimate of one Hopper SM's work in a nanosecond. The shim corrects it by timing the launches.
FLOPS_PER_NS = {"fp8": 9_000, "half": 4_800, "tf32": 2_200, "fp32": 350}
BYTES_PER_NS = 33
_TILE_ROWS, _TILE_COLUMNS = 128, 256
_ATTENTION_FLOPS_PER_NS = 2_000
_FULL_WAVE = 0.9  # of the SMs, so that 128 blocks count as a wave of 132


class Shape(NamedTuple):
    """``[m, k] @ [k, n]``, in one of the precisions of `FLOPS_PER_NS`."""

    m: int
    n: int
    k: int
    precision: str

    def duration_ns(self, num_sms: int) -> int:
        """Guess the time from the arithmetic or from the bytes, whichever takes longer."""
        m, n, k, precision = self
        size_bytes = {"fp8": 1, "half": 2}.get(precision, 4) * (m + n) * k + 2 * m * n
        return int(max(2 * m * n * k / FLOPS_PER_NS[precision], size_bytes / BYTES_PER_NS) / num_sms)


class Piece(NamedTuple):
    rows: slice
    columns: slice
    duration_ns: int


@lru_cache(1024)
def _piece_size(rows: int, columns: int, most: int, num_sms: int, keeps_rows_whole: bool) -> tuple[int, int]:
    """Return the best height and width for pieces of ``most`` tiles at most. All sizes are in tiles."""

    def parts(size: int, step: int) -> list[tuple[int, int]]:
        return [(step, size // step), (size % step, size % step > 0)]

    def waves(size: tuple[int, int]) -> float:  # a launch costs about a quarter of one, and reading its operands more
        return sum(
            down * across * (math.ceil(height * width / num_sms) + 0.25 + (height + 2 * width) / 250)
            for height, down in parts(rows, size[0])
            for width, across in parts(columns, size[1])
        )

    heights = range(1, min(rows, max(most // columns, 1) if keeps_rows_whole else most) + 1)
    return min(((each, columns if keeps_rows_whole else min(most // each, columns)) for each in heights), key=waves)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def cut(shape: Shape, num_sms: int, piece_ns: int) -> list[Piece]:
    """Return pieces that cover the output once. Each takes ``piece_ns`` at most, or else one wave; 0 cuts nothing."""
    m, n, whole_ns = shape.m, shape.n, shape.duration_ns(num_sms)
    if not piece_ns or whole_ns <= piece_ns:
        return [Piece(slice(0, m), slice(0, n), whole_ns)]
    row_tiles, column_tiles = math.ceil(m / _TILE_ROWS), math.ceil(n / _TILE_COLUMNS)
    # Less than one wave leaves SMs idle, and is no quicker.
    most = max(row_tiles * column_tiles * piece_ns // whole_ns // num_sms, 1) * num_sms
    # vLLM's FP8 kernel takes the output to be contiguous.
    height, width = _piece_size(row_tiles, column_tiles, most, num_sms, shape.precision == "fp8")
    return [
        Piece(r, c, shape._replace(m=r.stop - r.start, n=c.stop - c.start).duration_ns(num_sms))
        for c in _slices(n, width * _TILE_COLUMNS)
        for r in _slices(m, height * _TILE_ROWS)
    ]


def cut_heads(flops: int, heads: int, queries: int, num_sms: int, piece_ns: int) -> tuple[int, int]:
    """Return how many KV heads each piece of attention takes, and a piece's estimated time in ns.

    Each KV head has ``queries``. A piece takes ``piece_ns`` at most, or else about one wave; 0 cuts nothing.
    """
    head_ns = flops // (heads * num_sms * _ATTENTION_FLOPS_PER_NS) + 1
    steps = [step for step in range(1, heads + 1) if heads % step == 0]
    fitting = [step for step in steps if not piece_ns or step * head_ns <= piece_ns]
    filling = [step for step in steps if step * math.ceil(queries / _TILE_ROWS) >= _FULL_WAVE * num_sms]
    return (step := max([min(filling, default=heads), *fitting])), step * head_ns
