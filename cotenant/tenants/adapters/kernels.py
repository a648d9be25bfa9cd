"""``y = x @ w.T`` in Triton, with scales for FP8 and a bias. The shim gates these kernels as it does any of Triton's.

``x`` and ``w`` are tensor descriptors. No grid depends on the SMs, so each kernel suits any half.
"""

import triton
import triton.language as tl


@triton.jit
def _finish(
    total: tl.tensor, rows: tl.tensor, columns: tl.tensor, m: tl.tensor, n: tl.tensor, bias: tl.tensor, scales: tl.tuple
) -> tl.tensor:
    """``rows`` and ``columns`` broadcast against ``total``. A scale's step is 0 when one value serves all."""
    x_scale, x_step, w_scale, w_step = scales
    if x_scale is not None:
        total *= tl.load(w_scale + columns * w_step, columns < n)
        total *= tl.load(x_scale + rows * x_step, rows < m)
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["m", "x_step", "w_step", "splits"])
def narrow_linear(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    x_step: tl.tensor,
    w_step: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """For few rows, where reading ``w`` is all the work. It is the left operand, which needs 64 rows or more.

    ``splits`` blocks share a tile's ``k``. The last to arrive adds their parts, always in the same order.
    """
    row_tiles = tl.cdiv(m, BM)
    tile, part = tl.program_id(0) // splits, tl.program_id(0) % splits
    first_row, first_column = tile % row_tiles * BM, tile // row_tiles * BN
    rows, columns = first_row + tl.arange(0, BM), first_column + tl.arange(0, BN)
    begin, end = k // BK * part // splits * BK, k // BK * (part + 1) // splits * BK
    total = tl.zeros((BN, BM), tl.float32)
    for at in range(begin, end, BK):
        total = tl.dot(w.load([first_column, at]), x.load([first_row, at]).T, total)
    is_last = splits == 1
    if splits > 1:
        parts = partials + tile * splits * (BN * BM) + tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
        tl.store(parts + part * (BN * BM), total, cache_modifier=".cg")
        tl.debug_barrier()
        is_last = tl.atomic_add(counters + tile, 1, sem="acq_rel") == splits - 1
        if is_last:
            tl.store(counters + tile, 0)
            total = tl.zeros((BN, BM), tl.float32)
            for each in range(0, splits, 2):
                one = tl.load(parts + each * (BN * BM), cache_modifier=".cg")
                other = tl.load(parts + (each + 1) * (BN * BM), each + 1 < splits, 0.0, cache_modifier=".cg")
                total += one + other
    if is_last:
        total = _finish(total, rows[None, :], columns[:, None], m, n, bias, (x_scale, x_step, w_scale, w_step))
        inside = (rows[None, :] < m) & (columns[:, None] < n)
        tl.store(y + rows.to(tl.int64)[None, :] * n + columns[:, None], total, inside)


@triton.jit(do_not_specialize=["m", "x_step", "w_step"])
def wide_linear(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    x_scale: tl.tensor,
    w_scale: tl.tensor,
    x_step: tl.tensor,
    w_step: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """For many rows. ``y`` is a descriptor too. Tiles go in bands of rows, which L2 holds."""
    BAND: tl.constexpr = 16
    per_band = BAND * tl.cdiv(n, BN)
    band, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = min(tl.cdiv(m, BM) - band, BAND)
    first_row, first_column = (band + within % height) * BM, within // height * BN
    total = tl.zeros((BM, BN), tl.float32)
    # If the loop might not run at all, ptxas gives up the wgmma pipeline.
    for step in range(tl.maximum(tl.cdiv(k, BK), 1)):
        total = tl.dot(x.load([first_row, step * BK]), w.load([first_column, step * BK]).T, total)
    rows, columns = first_row + tl.arange(0, BM), first_column + tl.arange(0, BN)
    total = _finish(total, rows[:, None], columns[None, :], m, n, bias, (x_scale, x_step, w_scale, w_step))
    y.store([first_row, first_column], total.to(y.dtype))
