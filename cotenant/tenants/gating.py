"""The process that gates a command's modules, and builds the stand-ins. So neither holds up the supervisor."""

import base64
import os
from collections.abc import Iterator
from contextlib import suppress
from enum import IntFlag
from functools import cache
from pathlib import Path

from cotenant.controller.channel import Channel, serve
from cotenant.errors import UnavailableError
from cotenant.gpu.ptxas import Ptxas
from cotenant.hbm_guard.twin import make_twin
from cotenant.tenants import stand_ins

# Where Triton and PyTorch keep their own, from the folder of a library of theirs that the program has loaded.
_BESIDE = {
    "libtriton.so": ("../backends/nvidia/bin/ptxas", "../backends/nvidia/bin/ptxas-blackwell"),
    "libtorch_python.so": ("../bin/ptxas",),
}

_ptxas = cache(Ptxas)


class Traits(IntFlag):
    """``Trait`` in `shim/sites.h`."""

    GATED = 1
    CHAINED = 2
    ELASTIC = 4


def _programs(pid: int) -> list[str]:
    found = [os.environ.get("TRITON_PTXAS_PATH", "")]
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines()
        libraries = {Path(line.split(maxsplit=5)[-1]) for line in lines if line.endswith(tuple(_BESIDE))}
        found += sorted(
            str((each.parent / path).resolve()) for each in libraries for path in _BESIDE.get(each.name, ())
        )
    return [each for each in found if os.access(each, os.X_OK)]


def _assemblers(pid: int, cubin: bytes) -> Iterator[Ptxas]:
    """Yield those that may have made ``cubin``, the likeliest first: from CUDA 13 on, a cubin names its own."""
    programs: list[str | None] = [*_programs(pid), None]
    for options in ((), ("--fmad=false",)):
        found = []
        for program in programs:
            with suppress(UnavailableError):
                found.append(_ptxas(program, *options))
        distinct = {each.version: each for each in reversed(found)}
        yield from sorted(distinct.values(), key=lambda each: (not _is_named(each, cubin), _is_recent(each)))


def _is_named(ptxas: Ptxas, cubin: bytes) -> bool:
    return ptxas.version.split()[-1].encode() in cubin


def _is_recent(ptxas: Ptxas) -> bool:
    return "release 12." not in ptxas.version


def _main(channel: Channel) -> None:
    while True:
        request = channel.wait()
        if request["type"] == "stand_in":
            twin = stand_ins.build(request["request"], gated=request["is_gated"])
            traits = Traits.ELASTIC | Traits.GATED * request["is_gated"]
        else:
            cubin = base64.b64decode(request["cubin"])
            twin, traits = make_twin(cubin, _assemblers(request["pid"], cubin)), Traits.GATED
        traits |= Traits.CHAINED * twin.is_chained
        encoded = base64.b64encode(twin.cubin).decode()
        channel.send("module", cubin=encoded, traits=int(traits), names=twin.gated, refused=twin.refused)


if __name__ == "__main__":
    serve(_main)
