"""Launch the kernels of `replacements/attention.cu`: decode attention, and writes to the KV cache."""

import math
import struct
from typing import NamedTuple

import torch

from . import driver, linear
from .pieces import BYTES_PER_NS
from .tilings import streaming_sms

DECODING, STORING = struct.Struct("<3Q4I6Q6If4x"), struct.Struct("<3Q4I3Q3I4x")

_WARPS, _TILE_TOKENS, _MAX_GROUP, _MAX_BATCH, _WIDTHS = 8, 16, 8, 1024, (64, 128)
_MAX_STRIDE = 2**31
_USUAL_LENGTH = 1024  # only the GPU knows the true ones


def defines(dtype: str, width: int) -> str:
    return f"attention TYPE={dtype} WIDTH={width}"


def _launch(name: str, keys: torch.Tensor, shared_bytes: int, argument: bytes, units: int, tokens: int) -> None:
    """Launch a kernel that reads or writes the keys and values of about ``tokens`` tokens."""
    _, _, heads, width = keys.shape
    function = driver.load(defines(driver.type_name(keys), width), name, shared_bytes)
    guess_ns = driver.LAUNCH_NS + tokens * math.ceil(4 * heads * width / (BYTES_PER_NS * driver.card_sms()))
    driver.launch(function, 32 * _WARPS, shared_bytes, driver.stream(), argument, driver.Units(units, 1, guess_ns))


def _cache(keys: torch.Tensor, values: torch.Tensor) -> tuple[int, ...]:
    return keys.data_ptr(), values.data_ptr(), *(2 * each for each in keys.stride()[:3]), *keys.shape[1:3]


def is_cache(keys: torch.Tensor, values: torch.Tensor, *tokens: torch.Tensor) -> bool:
    """Return whether ``keys`` and ``values`` are a paged 16-bit KV cache that suits our kernels and ``tokens``."""
    width = keys.shape[-1]
    return (
        driver.is_hopper()
        and keys.dim() == 4
        and keys.dtype in (torch.bfloat16, torch.float16)
        and width in _WIDTHS
        and keys.shape[1] % _TILE_TOKENS == 0
        and keys.stride(3) == 1
        and all(each % 8 == 0 for each in keys.stride()[:3])
        and 2 * max(keys.shape[axis] * keys.stride(axis) for axis in (1, 2)) < _MAX_STRIDE
        and (keys.shape, keys.stride()) == (values.shape, values.stride())
        and all(each.dtype == keys.dtype and each.data_ptr() % 16 == 0 for each in (keys, values, *tokens))
        and all(each.shape[2:] == (width,) and each.stride()[1:] == (width, 1) for each in tokens)
        and all(each.stride(0) % 8 == 0 for each in tokens)
    )


class Decoding(NamedTuple):
    """The arguments of one decode step. Sequence ``i`` has the query at ``starts[i]``, unless its range is empty."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    out: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor
    table: torch.Tensor
    scale: float

    @property
    def suits_our_kernel(self) -> bool:
        return (
            is_cache(self.keys, self.values, self.queries, self.out)
            and self.queries.shape[1] <= _MAX_GROUP * self.keys.shape[2]
            and 1 < len(self.starts) <= _MAX_BATCH + 1
            and self.out.is_contiguous()
            and all(it.dtype == torch.int32 and it.stride(-1) == 1 for it in (self.starts, self.lengths, self.table))
        )

    def run(self) -> None:
        _, _, heads, width = self.keys.shape
        batch, units = len(self.starts) - 1, streaming_sms(driver.card_sms())
        partials = self.out.new_empty(2 * _WARPS * units, width + 16, 8, dtype=torch.float32)
        tensors = (self.queries, self.out, self.starts, self.lengths, self.table, partials)
        # vLLM writes lengths, pages and earlier tokens before a layer's first linear.
        is_settled = driver.stream() in linear.fenced
        linear.fenced.discard(driver.stream())
        argument = DECODING.pack(
            *_cache(self.keys, self.values),
            *(each.data_ptr() for each in tensors),
            *(units, batch, self.queries.shape[1] // heads, 2 * self.queries.stride(0), self.table.stride(0)),
            is_settled,
            self.scale * math.log2(math.e),
        )
        _launch("decode_attention", self.keys, shared_bytes(width), argument, units, batch * _USUAL_LENGTH)


def shared_bytes(width: int) -> int:
    """Return the size of the kernel's struct ``Shared``."""
    return _WARPS * 3 * _TILE_TOKENS * 4 * width + 12 * _MAX_BATCH + 4


def store(
    key: torch.Tensor, value: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    addresses = (each.data_ptr() for each in (key, value, slots))
    argument = STORING.pack(*_cache(keys, values), *addresses, len(slots), 2 * key.stride(0), 2 * value.stride(0))
    _launch("store_in_pages", keys, 0, argument, 1, 2 * len(slots))
