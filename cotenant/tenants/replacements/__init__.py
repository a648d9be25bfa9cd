"""Kernels that replace a library's, which have no PTX to gate. The adapters launch them.

Each is for Hopper, and waits by itself for the previous kernel in its stream. Its last parameter is a range of units
of work (`Units` in `common.cuh`), and its results are the same for any grid and any division into ranges.
"""

from pathlib import Path

from cotenant.base.modes import Gate
from cotenant.gpu import gated
from cotenant.hbm_guard.cubin import read_cubin
from cotenant.hbm_guard.gated_module import GatedModule

SOURCES = {name: Path(__file__).with_name(f"{name}.cu") for name in ("linear", "attention")}


def build(request: str, gate: Gate | None) -> GatedModule:
    """Build a replacement. ``request`` is a name in `SOURCES`, followed by ``NAME=value`` definitions."""
    name, *words = request.split()
    cubin = gated.build(SOURCES[name], 90, gate, "a", **dict(word.split("=") for word in words))
    return GatedModule(cubin, list(read_cubin(cubin, name).kernels), {}, is_chained=True)
