"""Results as JSON. An experiment's file has parts, each of runs that were made side by side against one baseline."""

import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from calibration.stored import open_stored
from cotenant.cli.card import require_gpu
from cotenant.errors import InputError
from cotenant.gpu.driver import GpuInfo
from cotenant.page.machine import describe_machine
from cotenant.storage import write_whole

Figures = dict[str, Any]
Runs = Iterator[tuple[str, Figures]]

_KIND, _VERSION = "experiment", 1


def _commit() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None


def _origin(gpu: GpuInfo | None) -> Figures:
    card = describe_machine(gpu)["gpu"] or {}
    return {"gpu": card.get("name"), **{key: card.get(key) for key in ("driver", "cuda_version")}, "commit": _commit()}


def _write(out: Path, kind: str, figures: Figures) -> None:
    stored = {"format": f"cotenant-{kind}", "version": _VERSION, **figures}
    try:
        write_whole(out, json.dumps(stored, indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"{out}: cannot write here: {error.strerror}") from None


def write_figures(out: Path, kind: str, gpu: GpuInfo | None, figures: Figures) -> None:
    """Write a benchmark's own figures, with the card, the driver and the commit."""
    _write(out, kind, _origin(gpu) | figures)


def _read(path: Path) -> tuple[dict[str, Figures], dict[str, Figures]]:
    """Return all its parts, and those that are done."""
    if not path.exists():
        return {}, {}
    with open_stored(path, _KIND, _VERSION) as stored:
        return stored["parts"], {name: part for name, part in stored["parts"].items() if part["is_done"]}


def read_parts(path: Path) -> dict[str, Figures]:
    """Return those that are done, by name. Each has ``origin``, ``settings`` and ``runs``."""
    return _read(path)[1]


def measure_parts(out: Path, wanted: Mapping[str, Callable[[], Runs]], **settings: Any) -> None:
    """Measure the parts that ``out`` lacks. One that was cut short begins again."""
    parts, done = _read(out)
    save = partial(_write, out, _KIND, {"parts": parts})
    for name in wanted.keys() & done.keys():
        if (earlier := parts[name].get("settings")) != settings:
            raise InputError(f"{out}: part {name} was measured with {json.dumps(earlier)}; choose another file")
    for name in [each for each in wanted if each not in done]:
        origin = _origin(require_gpu("this experiment"))
        part = parts[name] = {"origin": origin, "settings": settings, "is_done": False, "runs": {}}
        save()
        for run, figures in wanted[name]():
            part["runs"][run] = figures
            save()
            print(name, run, json.dumps({key: figures[key] for key in figures if key != "coverage"}), flush=True)
        part["is_done"] = True
        save()
