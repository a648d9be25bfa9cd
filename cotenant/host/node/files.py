"""The files that a node mounts into pods. Their folders are never made anew, so that mounts outlast a restart.

======================  ====================  ==========================================================
In the node's folder    In a pod              What
======================  ====================  ==========================================================
lib                     /cotenant/lib         the shim, ``libpod.so`` and the adapters
ld.so.preload           /etc/ld.so.preload    loads the two libraries into every process
UUID/pods/NAME          /cotenant/pod         one allocation's sockets and variables
UUID/tuning/NAME        /cotenant/tuning      its tuned kernels, which only that pod may see
======================  ====================  ==========================================================
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from cotenant.base.storage import write_whole
from cotenant.tenants import preload

_IN_POD = "/cotenant"
_LIBRARIES = ("libpod.so", preload.SHIM.name)  # in this order, since the first one's hooks call the second's


class Mount(NamedTuple):
    container_path: str
    host_path: str
    read_only: bool


def public_folder(path: Path, mode: int = 0o755) -> Path:
    """Make a folder that a pod of any user can read, whatever our umask is."""
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)
    return path


def empty_folder(folder: Path) -> None:
    """Delete what is in a folder, and follow no link. A mount of a folder that was made anew would stay empty."""
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)


def _publish(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a process that has it mapped keeps the old one."""
    write_whole(path, content)
    path.chmod(0o644)


def _copy(target: Path, source: Path) -> None:
    if source.is_dir():
        for file in source.glob("*.py"):
            _publish(public_folder(target) / file.name, file.read_bytes())
    else:
        _publish(target, source.read_bytes())


def install_libraries(root: Path) -> None:
    """Copy this release's libraries and adapters into the node's folder. A link would lead nowhere in a pod."""
    for name in _LIBRARIES:
        _copy(public_folder(root / "lib") / name, preload.SHIM.with_name(name))
    preload.add_adapters(python := root / "lib/python", _copy)
    for path in (python, *python.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    _publish(root / "ld.so.preload", "".join(f"{_IN_POD}/lib/{name}\n" for name in _LIBRARIES).encode())


def write_variables(folder: Path, variables: Mapping[str, str]) -> None:
    """Store what `native/pod/environment.cpp` sets in each of an allocation's processes."""
    _publish(folder / "environment", "".join(f"{name}={value}\n" for name, value in variables.items()).encode())


def mounts(root: Path, uuid: str, name: str) -> list[Mount]:
    return [
        Mount(f"{_IN_POD}/lib", str(root / "lib"), True),
        Mount(f"{_IN_POD}/pod", str(root / uuid / "pods" / name), True),
        Mount(f"{_IN_POD}/tuning", str(root / uuid / "tuning" / name), False),
        Mount("/etc/ld.so.preload", str(root / "ld.so.preload"), True),
    ]
