"""The steps of ``cotenant guard``, and of ``cotenant inspect`` on a GPU binary."""

import json
import re
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from cotenant.base.errors import InputError, UnavailableError
from cotenant.base.modes import Gate
from cotenant.base.storage import FileType, check_output, open_output
from cotenant.gpu.driver import find_gpu
from cotenant.gpu.ptxas import ARCHS, Ptxas
from cotenant.hbm_guard.binary import map_binary
from cotenant.hbm_guard.counts import Counts, read_counts
from cotenant.hbm_guard.fatbin import Target, write_fatbin
from cotenant.hbm_guard.guard import gate_version
from cotenant.hbm_guard.ptx import ENCODING
from cotenant.hbm_guard.rewriter import Gating
from cotenant.hbm_guard.survey import Kernel, Module, survey
from cotenant.report.console import Terminal

FORMAT, VERSION = "cotenant-guard", 1

_DEFAULT_ARCH = 90
_REPORT = FileType("a report of `cotenant guard`", rb'\W*"format"\s*:\s*"cotenant-guard"')


@dataclass(slots=True)
class BinaryReport:
    """What can be gated in a file. ``images`` counts its images by kind and target; `write` sets ``files``."""

    arch: int
    gate: Gate
    images: dict[str, int]
    kernels: list[Kernel]
    modules: list[Module]
    files: list[str] | None = None

    @property
    def states(self) -> dict[str, int]:
        found = Counter(kernel.verdict.state for kernel in self.kernels)
        return {state: found[state] for state in ("gated", "opaque", "no_traffic")}

    def to_json(self) -> dict[str, object]:
        fields = {"arch": f"sm_{self.arch}", "images": self.images, "kernels": len(self.kernels), **self.states}
        fields["details"] = list(map(_describe, self.kernels))
        if self.files is None:
            return {"kind": "binary", **fields}
        head = {"format": FORMAT, "version": VERSION, "gate_version": gate_version(), "gate": self.gate}
        return {**head, "files": self.files, **fields}


def _arch(option: str | None, terminal: Terminal) -> int:
    if option is not None:
        target = Target.parse(option)
        if not target or target.arch not in ARCHS:
            raise InputError(f"--arch must be one of {', '.join(f'sm_{each}' for each in ARCHS)}, got {option[:40]!r}")
        return target.arch
    try:
        return find_gpu().arch
    except UnavailableError:
        terminal.tell(f"There is no GPU to ask, so this is for sm_{_DEFAULT_ARCH}; --arch names another.")
        return _DEFAULT_ARCH


def _describe(kernel: Kernel) -> dict[str, object]:
    fields = {"name": kernel.name, "module": kernel.module, **asdict(kernel.verdict)}
    if kernel.interface:
        fields |= {"arch": str(kernel.target), **asdict(kernel.interface), "max_threads": kernel.interface.max_threads}
    if kernel.gated:
        fields |= {"gated_registers": kernel.gated.registers, "gated_stack_bytes": kernel.gated.stack_bytes}
    return fields


def examine(
    path: Path, option: str | None, terminal: Terminal, gate: Gate = Gate.TIMETABLE, counts: Counts | None = None
) -> BinaryReport:
    """Gate a file's modules in memory, for the GPU that ``--arch`` names in ``option``."""
    with map_binary(path) as binary:
        arch = _arch(option, terminal)
        with terminal.bar("Assembling", is_transient=True) as update:
            found = survey(binary, arch, Ptxas(), update, Gating(gate, counts or {}))
        images = Counter(f"{each.kind} {each.target}" for images in binary.modules for each in images)
    return BinaryReport(arch, gate, dict(sorted(images.items())), found.kernels, found.modules)


def _files(module: Module, stem: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of a module's files. If it does not assemble, that is only its PTX, unchanged."""
    ptx, cubin = module.guarded.ptx.encode(ENCODING), module.guarded.cubin
    yield f"{stem}.gated.ptx", ptx
    if cubin:
        yield f"{stem}.gated.cubin", cubin
        yield f"{stem}.gated.fatbin", write_fatbin(ptx, module.ptx_target, cubin, module.target, "gated")


def _listed(report: Path, stem: str) -> set[str]:
    """Return the files that an earlier report lists."""
    pattern = re.compile(rf"{re.escape(stem)}(\.\d+)?\.gated\.(ptx|cubin|fatbin)")
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return set(filter(pattern.fullmatch, json.loads(report.read_bytes())["files"]))
    return set()


def _replace(folder: Path, stem: str, files: dict[str, bytes], report: dict[str, object], source: Path) -> None:
    """Replace all the files that the earlier report lists, or none. Any other file in ``folder`` is left alone."""
    report_path = folder / f"{stem}.gated.json"
    check_output(report_path, _REPORT, [source])
    earlier = _listed(report_path, stem)
    for name, content in files.items():
        if name not in earlier and (path := folder / name).is_file() and path.read_bytes() != content:
            raise InputError(f"{path}: no report here lists this file; delete it, or choose another folder")
    contents = {report_path.name: json.dumps(report, indent=1).encode() + b"\n", **files}
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a large library has thousands of files
    with ExitStack() as stack:
        for name, content in contents.items():
            stream = stack.enter_context(open_output(folder / name, inputs=[source]))
            stream.write(content)
            stream.flush()
        for name in earlier - set(files):
            (folder / name).unlink(missing_ok=True)


def write(
    path: Path, folder: Path, option: str | None, gate: Gate, counts: Path | None, terminal: Terminal
) -> BinaryReport:
    """Write the report, and the gated files of each module that has PTX for the GPU."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file; the output needs a folder")
    report = examine(path, option, terminal, gate, read_counts(counts) if counts else None)
    if counts and not any(module.is_counted for module in report.modules):
        terminal.tell(f"{counts} has no counts for the PTX of {path}, so its gates follow the loops.")
    stem, is_alone = path.stem, [module.number for module in report.modules] == [0]
    files = dict(each for it in report.modules for each in _files(it, stem if is_alone else f"{stem}.{it.number}"))
    report.files = list(files)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot write here: {error.strerror}") from None
    with terminal.interruptible():  # so that Ctrl-C cannot leave only some of the files replaced
        _replace(folder, stem, files, report.to_json(), path)
    return report
