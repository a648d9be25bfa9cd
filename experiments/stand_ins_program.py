"""``stand_ins_program.py OUT SMS``: the co-tenant of `stand_ins.py`, on a partition of ``SMS``.

With gates it times our kernels, and without them the library's.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

driver, linear, shim, tuner = (
    importlib.import_module(f"cotenant_adapters.{name}") for name in ("driver", "linear", "shim", "tuner")
)

# The columns and the depth of each linear of Llama-8B and of Llama-70B.
LAYERS = {
    torch.bfloat16: [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    torch.float8_e4m3fn: [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
}
ROWS = (64, 8192)

_COOLING_S = 0.1  # or a long product would lower the clock of the next


def _product(dtype: Any, m: int, n: int, k: int) -> Any:
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda").to(dtype) for rows in (m, n))
    scales = [torch.rand(size, 1, device="cuda") if dtype.itemsize == 1 else None for size in (m, 1)]
    return linear.Product(x, w, torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), None, None, *scales, True)


def _cublas(product: Any, sms: int) -> None:
    torch._C._set_sm_carveout_experimental(driver.card_sms() - sms)
    if product.x_scale is None:
        torch.mm(product.x, product.w.t(), out=product.y)
        return
    scale = product.w_scale[0, 0]  # one for each operand, which is its quickest case
    torch._scaled_mm(
        product.x, product.w.t(), scale, scale, out_dtype=product.y.dtype, use_fast_accum=True, out=product.y
    )


def _cutlass(product: Any) -> None:
    torch.ops._C.cutlass_scaled_mm(product.y, product.x, product.w.t(), product.x_scale, product.w_scale, None)


def _times_us(product: Any, sms: int) -> dict[str, float]:
    products = tuner.rotation(product)

    def time_us(launch: Callable[[Any], None]) -> float:
        time.sleep(_COOLING_S if product.shape.m == ROWS[-1] else 0)
        launches = [partial(launch, each) for each in products]
        return round(float(tuner.time_us(launches, product.shape.duration_ns(sms))), 1)

    if shim.is_gated():
        ways = [partial(linear.launch, tiling=each) for each in tuner.tilings_to_time(product.shape)]
        return {"ours": time_us(min(ways, key=time_us) if len(ways) > 1 else ways[0])}
    times = {"cuBLAS, told the partition's SMs": time_us(partial(_cublas, sms=sms))}
    if product.x_scale is None:
        times["cuBLAS"] = time_us(partial(_cublas, sms=driver.card_sms()))
    elif hasattr(torch.ops._C, "cutlass_scaled_mm"):
        times["vLLM's CUTLASS"] = time_us(_cutlass)
    return times


def main() -> None:
    if not shim.is_gated():
        with suppress(ImportError):
            importlib.import_module("vllm._C_stable_libtorch")
    torch.cuda.set_stream(torch.cuda.Stream())
    results, sms = {}, int(sys.argv[2])
    for m in ROWS:
        for dtype, layers in LAYERS.items():
            for n, k in layers:
                product = _product(dtype, m, n, k)
                results[f"{driver.type_name(product.x)} {m}x{n}x{k} on {sms}"] = _times_us(product, sms)
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
