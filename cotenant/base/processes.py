"""Read other processes' facts from /proc."""

import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read_proc(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # it has ended, or is another user's
        return b""


def _numbers(pid: int, field: str) -> list[int]:
    found = re.search(rf"^{field}:(.*)".encode(), read_proc(pid, "status"), re.MULTILINE)
    return [int(each) for each in found[1].split()] if found else []


def has_in_mask(pid: int, mask: str, number: int) -> bool:
    """Return whether a signal is in one of a process's masks, such as ``SigIgn``."""
    found = re.search(rf"^{mask}:\s*(\w+)".encode(), read_proc(pid, "status"), re.MULTILINE)
    return bool(found and int(found[1], 16) >> (number - 1) & 1)


def is_killed_by(pid: int, number: int) -> bool:
    """Return whether a process is sure to die of SIGKILL, or of a signal whose default action is to end it."""
    if inner_pids(pid)[-1] == 1:  # Linux shields it
        return False
    is_taken = any(has_in_mask(pid, mask, number) for mask in ("SigCgt", "SigIgn", "SigBlk"))
    return number == signal.SIGKILL or (not is_taken and _numbers(pid, "TracerPid") == [0])


def inner_pids(pid: int) -> list[int]:
    """Return a process's IDs, from that in our PID namespace to that in its own."""
    return _numbers(pid, "NSpid") or [pid]


def pid_as_seen_by(viewer: int, pid: int) -> int | None:
    """Return the ID by which ``viewer`` knows a process of its own container, or None if it cannot see that."""
    depth, ids = len(inner_pids(viewer)), inner_pids(pid)
    return ids[depth - 1] if depth <= len(ids) else None


def lineage(pid: int) -> Iterator[int]:
    """Yield a process, its parent, and so on."""
    while pid:
        yield pid
        (pid,) = _numbers(pid, "PPid") or [0]


def dies_with(pid: int, first: int) -> bool:
    """Return whether a process is in the PID namespace of which ``first`` is process 1, or in one below it."""
    with suppress(OSError):
        return any(Path(f"/proc/{each}/ns/pid").samefile(f"/proc/{first}/ns/pid") for each in lineage(pid))
    return False
