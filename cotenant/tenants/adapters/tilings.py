"""The builds of our linear kernels that are worth trying for a shape."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .pieces import Shape

_SHARED_BYTES = 200 << 10


class Tiling(NamedTuple):
    """One build of a kernel of `kernels.py`. ``depth_bytes`` is a tile's extent along ``k``."""

    is_narrow: bool
    rows: int
    columns: int
    depth_bytes: int
    stages: int
    warps: int
    splits: int = 1

    def tiles(self, shape: Shape) -> int:
        return -(-shape.m // self.rows) * -(-shape.n // self.columns)


def tilings(shape: Shape, num_sms: int) -> Iterator[Tiling]:
    """On an H200, each of these is the best for some layer of Llama's."""
    if shape.m <= 256:
        rows = min(max(1 << (shape.m - 1).bit_length(), 16), 128)
        for columns, depth_bytes, stages in ((64, 256, 6), (64, 128, 6), (64, 128, 3), (128, 256, 4)):
            fitting = min(stages, _SHARED_BYTES // ((rows + columns) * depth_bytes))
            build = Tiling(True, rows, columns, depth_bytes, fitting, 4)
            most = min(4, shape.k // 1024, 4 * num_sms // build.tiles(shape))
            yield from (build._replace(splits=splits) for splits in range(1, max(most, 1) + 1))
    if shape.m > 128:
        yield Tiling(False, 128, 128, 128, 3, 4)
        yield Tiling(False, 128, 256, 128, 4, 8)
