"""Stop a command's processes, without ever killing one that may have kernels in flight."""

import os
import signal
import time
from collections.abc import Iterable, Set
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from cotenant.base.errors import CotenantError
from cotenant.base.processes import has_in_mask, read_proc
from cotenant.gpu.mps import Mps
from cotenant.tenants import preload
from cotenant.tenants.joining import JoinInfo
from cotenant.tenants.service import NO_COUNTS, CountFiles, Service

SIGNALS = ((signal.SIGINT, 30.0), (signal.SIGTERM, 15.0), (signal.SIGKILL, 15.0))
"""How a command is stopped, and the seconds that it gets after each."""

_POLL_S = 0.02
_GRACE_S = 1.0  # for processes that may be ending by themselves
_DRIVER = b"/libcuda.so"


def _is_alive(pid: int) -> bool:
    """Return whether a process is running. A zombie is not, unless its other threads still run."""
    status = read_proc(pid, "status")
    return bool(status) and not (b"\nState:\tZ" in status and b"\nThreads:\t1\n" in status)


class Stopper:
    """Finds and stops a command's processes. Its ``service`` answers their shims at a socket in ``folder``.

    Set ``session`` to the command's process ID once it has started. A command with no ``join_info`` is no client of our
    MPS daemon, and is simply signalled. Without ``can_drain``, the shims do not report when their work has ended.
    """

    def __init__(
        self, folder: Path, join_info: JoinInfo | None, count_files: CountFiles = NO_COUNTS, *, can_drain: bool
    ) -> None:
        self.session, self.service = -1, None
        self._can_drain, self._is_stopping = can_drain, False
        self._environment_entry = os.fsencode(f"COTENANT_SOCKET={folder / preload.SOCKET}\0")
        self._mps = mps = join_info and Mps(join_info.gpu_uuid, join_info.mps_pipes)
        if join_info and mps:
            detach = partial(mps.terminate_client, is_client=True)
            self.service = Service(folder / preload.SOCKET, join_info, detach, count_files, self._allow_signal)

    @property
    def _clients(self) -> list[int]:
        return self.service.pids if self.service else []

    def pids(self) -> set[int]:
        """Return the live processes of its session, and those on the GPU that have left it, as torchrun's do."""
        found = set(self._clients)
        for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
            with suppress(OSError):
                if os.getsid(pid) == self.session:
                    found |= {pid} if _is_alive(pid) else set()
                elif self._mps and self._environment_entry in read_proc(pid, "environ"):
                    found |= {pid} if _DRIVER in read_proc(pid, "maps") else set()
        return found

    def _is_exposed(self, pid: int, number: int) -> bool:
        """Return whether the signal could kill a process whose work cannot be drained."""
        maps = read_proc(pid, "maps")
        if pid in self._clients or (_DRIVER not in maps and (maps or not _is_alive(pid))):
            return False
        if os.fsencode(preload.SHIM.name) not in maps:
            return True
        # With a handler it survives, and its shim asks before it kills itself or another.
        survives = any(has_in_mask(pid, mask, number) for mask in ("SigCgt", "SigIgn"))
        return not (self._can_drain or survives)  # one that could be drained has given the GPU no work yet

    def _cut_off(self, pids: Iterable[int], number: int) -> bool:
        """Detach from the GPU the processes that the signal could kill, and return whether it is then safe."""
        mps = self._mps
        return not mps or all(mps.terminate_client(pid) for pid in pids if self._is_exposed(pid, number))

    def _allow_signal(self, target: int, number: int) -> bool:
        """Make safe a signal from one of the processes to ``target``, a process or a group as ``kill`` names it."""
        if not self._is_stopping:
            return True
        meant = []
        for pid in self.pids():
            with suppress(ProcessLookupError):
                meant += [pid] if target in (pid, 0, -1, -os.getpgid(pid)) else []
        return self._cut_off(meant, number)

    def _signal(self, number: signal.Signals) -> None:
        with self.service.frozen(is_final=number == signal.SIGKILL) if self.service else nullcontext():
            if not self._cut_off(pids := self.pids(), number):
                raise CotenantError(f"MPS could not detach the command (process {self.session}), so it is left running")
            if self.service:
                self.service.announce_signal(number)
            self._kill(pids, number)

    def _kill(self, pids: Iterable[int], number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.session, number)
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) != self.session:
                    os.kill(pid, number)

    def abort(self) -> None:
        """Kill the command now. It is drained first only if MPS does not detach it."""
        mps, pids, clients = self._mps, self.pids(), self._clients
        detached = not mps or all(mps.terminate_client(pid, is_client=True) for pid in clients)
        if detached and self._cut_off(pids, signal.SIGKILL):
            self._kill(pids, signal.SIGKILL)
        else:
            self._signal(signal.SIGKILL)

    def _wait(self, pids: set[int], seconds: float, ignoring: Set[int] = frozenset()) -> set[int]:
        """Wait for processes to end, and return those left. If all are ``ignoring`` the signal, wait only briefly."""
        start_s = time.monotonic()
        while pids and time.monotonic() - start_s < (_GRACE_S if pids <= ignoring else seconds):
            time.sleep(_POLL_S)
            pids = set(filter(_is_alive, pids)) or self.pids()
        return pids and self.pids()

    def stop(self) -> None:
        """Drain and signal the command until all its processes have ended. Between signals it may use the GPU."""
        self._is_stopping = True
        pids = self._wait(self.pids(), 0 if _is_alive(self.session) else _GRACE_S)
        for number, seconds in SIGNALS:
            if not pids:
                return
            # A shell's background jobs ignore SIGINT.
            ignoring = {pid for pid in pids if number == signal.SIGINT and has_in_mask(pid, "SigIgn", number)}
            self._signal(number)
            pids = self._wait(pids, seconds, ignoring)

    def close(self) -> None:
        if self.service:
            self.service.close()
