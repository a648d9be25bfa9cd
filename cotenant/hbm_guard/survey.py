"""Every kernel of a file: its interface, and whether it can be gated on a card."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from cotenant.hbm_guard.binary import Binary
from cotenant.hbm_guard.cubin import Interface, read_cubin
from cotenant.hbm_guard.fatbin import Image, Kind, Target
from cotenant.hbm_guard.guard import Assembler, Guarded, Verdict, guard_ptx
from cotenant.hbm_guard.ptx import ENCODING, PtxError, parse

_CLOSED = "it is in one of NVIDIA's closed libraries, which are never altered"


@dataclass(frozen=True, slots=True)
class Kernel:
    """``interface`` is from the cubin for ``target`` that came with it, or else from its PTX without gates."""

    name: str
    module: int
    verdict: Verdict
    target: Target | None
    interface: Interface | None
    gated: Interface | None = None


@dataclass(frozen=True, slots=True)
class Module:
    """One that has PTX for the card. Its cubin is for ``target``."""

    number: int
    ptx_target: Target
    target: Target
    guarded: Guarded


@dataclass(frozen=True, slots=True)
class Survey:
    kernels: list[Kernel]
    modules: list[Module]


def _best(images: Sequence[Image], kind: Kind, arch: int) -> Image | None:
    serving = (each for each in images if each.kind == kind and each.target.serves(arch, kind))
    return max(serving, key=lambda each: each.target, default=None)


def _no_ptx(images: Sequence[Image], arch: int) -> str:
    if others := sorted({each.target for each in images if each.kind == "ptx"}):
        return f"its PTX is for {', '.join(map(str, others))}, which cannot run on sm_{arch}"
    return "it has no PTX"


class _Surveyor:
    def __init__(self, binary: Binary, arch: int, assembler: Assembler) -> None:
        self._binary, self._arch, self._assembler = binary, arch, assembler
        self._shipped: dict[str, int] = {}
        self.listed = [self._list(number, images) for number, images in enumerate(binary.modules)]

    def _list(self, number: int, images: Sequence[Image]) -> dict[str, Kernel]:
        """Return a module's kernels as they are, all opaque."""
        verdict = Verdict("opaque", reason=_CLOSED if self._binary.is_closed else _no_ptx(images, self._arch))
        native = _best(images, "cubin", self._arch)
        nearest = sorted(images, key=lambda each: (each.kind != "cubin", abs(each.target.arch - self._arch)))
        image = native or next((each for each in nearest if each.kind != "other"), None)
        if image and image.kind == "cubin":
            kernels = read_cubin(image.read(), image.where).kernels
            for name, interface in kernels.items() if native else ():
                self._shipped.setdefault(name, interface.registers)
            return {name: Kernel(name, number, verdict, image.target, each) for name, each in kernels.items()}
        if not image or (_best(images, "ptx", self._arch) and not self._binary.is_closed):
            return {}
        functions = parse(image.read().decode(ENCODING), image.where).functions
        return {each.name: Kernel(each.name, number, verdict, None, None) for each in functions if each.is_kernel}

    def guard(self, number: int) -> Module | None:
        image = _best(self._binary.modules[number], "ptx", self._arch)
        if not image or self._binary.is_closed:
            return None
        target, listed = Target(self._arch, image.target.suffix), self.listed[number]
        shipped = {name: self._shipped[name] for name in listed if name in self._shipped}
        try:
            guarded = guard_ptx(image.read().decode(ENCODING), image.where, target, self._assembler, shipped)
        except PtxError as error:
            if not listed:
                raise
            verdict = Verdict("opaque", reason=f"its PTX cannot be read: {error}")
            self.listed[number] = {name: replace(kernel, verdict=verdict) for name, kernel in listed.items()}
            return None
        return Module(number, image.target, target, guarded)

    def kernels(self, modules: Sequence[Module]) -> Iterator[Kernel]:
        """With relocatable device code, a kernel's linked cubin is in one module and its PTX in another."""
        with_ptx = {module.number for module in modules}
        without = [each for n, listed in enumerate(self.listed) if n not in with_ptx for each in listed.values()]
        linked = {kernel.name: kernel for kernel in reversed(without)}
        for module in modules:
            cubins = module.guarded.plain_cubin, module.guarded.cubin
            plain, rebuilt = (read_cubin(each, "the assembled module").kernels if each else {} for each in cubins)
            for name, verdict in module.guarded.verdicts.items():
                fallback = Kernel(name, module.number, verdict, module.target, plain.get(name))
                own = linked.get(name) or self.listed[module.number].get(name, fallback)
                gated = rebuilt[name] if verdict.state == "gated" else None
                yield replace(own, module=module.number, verdict=verdict, gated=gated)
        names = {name for module in modules for name in module.guarded.verdicts}
        reasons = {kernel.name: kernel.verdict for kernel in without}  # the later module's knows of its PTX
        yield from (replace(linked[name], verdict=reason) for name, reason in reasons.items() if name not in names)


def survey(binary: Binary, arch: int, assembler: Assembler, progress: Callable[[], None] = lambda: None) -> Survey:
    """Guard what can be guarded for a card of ``arch``, on every core. ``progress`` is called for each module."""
    surveyor, modules = _Surveyor(binary, arch, assembler), []
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for module in threads.map(surveyor.guard, range(len(binary.modules))):
            modules += [module] if module and module.guarded.verdicts else []
            progress()
    finally:
        threads.shutdown(cancel_futures=True)
    return Survey(list(surveyor.kernels(modules)), modules)
