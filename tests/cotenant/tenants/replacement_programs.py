"""``replacement_programs.py OUT``: our kernels on ragged shapes, eager and in graphs.

For each case it saves a digest of the result, its distance from the result in float64, and that of PyTorch's own
kernel. PyTorch has none to compare with for FP8, nor for any linear while its products are overridden.
"""

import hashlib
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from cotenant_adapters import attention, driver, linear, shim
from cotenant_adapters.tilings import tilings
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def random(*shape, dtype):
    return torch.randn(*shape, device="cuda").to(dtype)


def bits(tensor):
    return tensor.view(torch.int16)


def replayed(launch, out):
    """From its third launch on, a graph's kernels are chained. Every launch must give the bits of the eager one."""
    launch()
    eager = out.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    for _ in range(6):
        graph.replay()
        assert torch.equal(bits(out), bits(eager))
    return graph.replay


def linears(dtype, m, n, k):
    x, w, out = random(m, k, dtype=dtype), random(n, k, dtype=dtype), FP16 if dtype == FP16 or m == 50 else BF16
    bias = random(n, dtype=out) if m != 64 else None
    scales = [torch.rand(size, device="cuda") if dtype == FP8 else None for size in (m, n if m == 200 else 1)]
    exact = x.double() @ w.double().T * (scales[0][:, None] * scales[1] if dtype == FP8 else 1)
    product = linear.Product(x, w, x.new_empty(m, n, dtype=out), None, bias, *scales, is_constant=m < 60)
    other = replace(product, x=random(m, k, dtype=dtype))  # so that stale parts show
    stock = None if dtype == FP8 or shim.is_gated() else torch.nn.functional.linear(x, w, bias)
    for tiling in tilings(product.shape, driver.card_sms()):
        product.y.fill_(torch.nan)
        launches = [partial(linear.launch, each, tiling) for each in (other, product)]
        replayed(lambda launches=launches: [launch() for launch in launches], product.y)
        yield f"{m} {tiling}", product.y, stock, exact if bias is None else exact + bias


def decoding(dtype, heads, group, width, page, lengths):
    """A linear makes each sequence's query, key and value. The last sequence is padding."""
    batch, pages = len(lengths), -(-max(lengths) // page)
    keys, values = random(batch * pages, page, heads, 2 * width, dtype=dtype).split(width, -1)
    table = torch.randperm(batch * pages, device="cuda").int().view(batch, pages)
    sizes = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda").clamp(max=batch - 1)
    slots = table[range(batch), (sizes - 1) // page].long() * page + (sizes - 1) % page
    slots[-1] = -1
    x, w = random(batch, 512, dtype=dtype), random((group + 2) * heads * width, 512, dtype=dtype) / 22
    product = linear.Product(x, w, x.new_empty(batch, len(w)), None, is_constant=True)
    queries, key, value = product.y.view(batch, -1, width).split([group * heads, heads, heads], 1)
    step = attention.Decoding(queries, keys, values, x.new_zeros(queries.shape), starts, sizes, table, width**-0.5)
    assert step.suits_our_kernel
    step.out[:-1] = torch.nan
    for row, length in enumerate(lengths):  # what lies behind a sequence must not count
        values[table[row, (length - 1) // page], (length - 1) % page + 1 :] = torch.nan
    old = [each.clone() for each in (keys, values)]

    def layer():
        linear.launch(product, tilings(product.shape, driver.card_sms())[0])
        attention.store(key, value, keys, values, slots)
        step.run()

    replay = replayed(layer, step.out)
    x.copy_(random(batch, 512, dtype=dtype))
    replay()
    for cache, before, new in zip((keys, values), old, (key, value), strict=True):
        before[slots[:-1] // page, slots[:-1] % page] = new[:-1]
        assert torch.equal(bits(cache), bits(before))
    stock, exact = torch.zeros_like(step.out), torch.zeros_like(step.out, dtype=torch.float64)
    for row, length in enumerate(lengths[:-1]):
        q = queries[row].view(1, heads, group, width)
        k, v = (each[table[row]].flatten(0, 1)[None, :length].transpose(1, 2) for each in old)
        exact[row] = ((q.double() @ k.double().mT * step.scale).softmax(3) @ v.double()).flatten(0, 2)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            stock[row] = scaled_dot_product_attention(q, k, v).flatten(0, 2)
    yield f"attention {heads} {group} {batch}", step.out, stock, exact


def cases():
    for case in [(BF16, 3, 1040, 4360), (BF16, 64, 12288, 1024), (FP8, 50, 4096, 3072), (FP16, 100, 2056, 2048)]:
        yield from linears(*case)
    yield from linears(FP8, 200, 2064, 2304)
    yield from linears(BF16, 2100, 1296, 768)
    yield from linears(BF16, 4100, 2064, 16384)  # long enough for the shim to cut
    yield from decoding(BF16, 8, 4, 128, 16, [1, 16, 17, 640, 3000, *range(500, 530), 9])
    yield from decoding(BF16, 16, 8, 128, 32, [9000, 5])
    yield from decoding(FP16, 6, 3, 64, 16, [1 + 37 * row % 90 for row in range(300)])
    yield from decoding(FP16, 1, 1, 64, 16, [100, 2000, *range(40, 100), 1])


def figures(value, stock, exact):
    digest = hashlib.sha256(bits(value).cpu().numpy()).hexdigest()
    return digest, *(None if each is None else float((each - exact).norm() / exact.norm()) for each in (value, stock))


if __name__ == "__main__":
    torch.manual_seed(0)
    Path(sys.argv[1]).write_text(json.dumps({name: figures(*results) for name, *results in cases()}))
