"""Build and load our own kernels, with or without gates."""

from pathlib import Path
from typing import NamedTuple

from cotenant.base.errors import CompileError
from cotenant.base.modes import Gate
from cotenant.gpu.compiler import compile_ptx
from cotenant.gpu.device import Gpu, Library
from cotenant.gpu.ptxas import Ptxas
from cotenant.hbm_guard.fatbin import Target
from cotenant.hbm_guard.guard import guard_ptx
from cotenant.hbm_guard.holds import TABLE_SYMBOL, TIER_SYMBOL
from cotenant.hbm_guard.rewriter import Gating


class Gates(NamedTuple):
    """A kind of gate, and the device addresses that it reads: the hold table's, and that for `TIER_SYMBOL` or 0."""

    holds: int
    kind: Gate = Gate.TIMETABLE
    tier_word: int = 0


def build(
    source: Path, arch: int, gate: Gate | None, suffix: str = "", with_ranges: bool = False, /, **defines: int | str
) -> bytes:
    """Return the cubin of ``source`` for ``arch`` and its ``suffix``, as in sm_90a, with gates unless ``gate`` is None.

    Both builds come from the same PTX through the same assembler, so only the gates differ. ``with_ranges`` adds a
    copy of each kernel that can be cut (`hbm_guard/ranges.py`).
    """
    ptx = compile_ptx(source, f"{arch}{suffix}", **defines)
    guarded = guard_ptx(ptx, str(source), Target(arch, suffix), Ptxas(), {}, Gating(gate, with_ranges=with_ranges))
    for kernel, verdict in guarded.verdicts.items():
        if verdict.reason:
            raise CompileError(f"{kernel} could not be gated: {verdict.reason}")
    if not guarded.cubin:  # and no kernel needed a gate
        raise CompileError(f"{source} does not assemble for sm_{arch}{suffix}")
    return guarded.cubin


def load(gpu: Gpu, source: Path, gates: Gates | None, /, **defines: int) -> Library:
    """Load ``source``, with ``gates`` or with none. Each kernel that can be cut has a copy."""
    library = gpu.load(build(source, gpu.info.arch, gates.kind if gates else None, "", True, **defines))
    if gates:
        library.set_pointer(TABLE_SYMBOL, gates.holds)
        library.set_pointer(TIER_SYMBOL, gates.tier_word)
    return library
