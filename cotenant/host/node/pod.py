"""One container of a pod as a co-tenant. It joins the card's host when it first uses the GPU."""

import logging
import re
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from cotenant.base.address import answer_in_threads, open_folder, peer_of
from cotenant.base.errors import CotenantError, UnavailableError
from cotenant.base.processes import lineage, read_proc
from cotenant.gpu.mps import Mps
from cotenant.host.control import ControlClient
from cotenant.host.node import mps_proxy
from cotenant.report.events import plain
from cotenant.tenants import preload
from cotenant.tenants.command_tenant import make_report
from cotenant.tenants.joining import MAX_WEIGHT, TenantEvent, TenantReport, Wishes
from cotenant.tenants.pod_service import PodService, Process, answer_alone, follow_ending, read_grace
from cotenant.tenants.watchdog import OVER_LIMIT, watch

_USES_GPU = (b"M", b"J", b"G", b"L")
_POD_UID = re.compile(rb"pod([0-9a-f_-]{36})")
_CAUSES = {
    TenantEvent.FAULT: "a fault has ended the radio of this card, and every co-tenant with it",
    TenantEvent.OVER_LIMIT: f"this container is stopped, as {OVER_LIMIT}",
}
_HOST_STOPPED = "the host of this card has stopped, so this process ends"

_log = logging.getLogger("cotenant")


def _variable(pid: int, name: str) -> str:
    """Return a variable of a process's container. One that sets its title loses them, so its parents are asked too."""
    group, pattern = read_proc(pid, "cgroup"), re.compile(rf"(?:^|\0){name}=([^\0]*)".encode())
    own = (each for each in lineage(pid) if read_proc(each, "cgroup") == group)
    found = next(filter(None, (pattern.search(read_proc(each, "environ")) for each in own)), None)
    return plain(found[1].decode(errors="replace")) if found else ""


def _weight(pid: int) -> int:
    text = _variable(pid, "COTENANT_WEIGHT") or "1"
    if not (re.fullmatch("[0-9]{1,3}", text) and 1 <= int(text) <= MAX_WEIGHT):
        raise UnavailableError(f"COTENANT_WEIGHT must be from 1 to {MAX_WEIGHT}, got {text!r:.40}")
    return int(text)


class PodTenant:
    """A container's stay on the GPU, from its first request until every process that made one has ended.

    The kubelet restarts a container, so nothing here does. The host tells pods apart by their UIDs, for quarantine.
    """

    def __init__(self, pid: int, gpu_uuid: str, memory_bytes: int, mps: Mps) -> None:
        self._mps, self._lock, self._is_over = mps, threading.Lock(), False
        if not mps.is_alive():
            raise UnavailableError("this card's MPS daemon does not answer, so the pod would take turns with the radio")
        self._name, uid = f"pod {_variable(pid, 'HOSTNAME')}".strip(), _POD_UID.search(read_proc(pid, "cgroup"))
        identity, wishes = [self._name, uid[1].decode() if uid else ""], Wishes(_weight(pid), memory_bytes)
        read_grace(_variable(pid, "COTENANT_GRACE_S") or "0")  # a wrong one would show only when the pod is deleted
        with ExitStack() as stack:
            self._host = stack.enter_context(closing(ControlClient(identity, gpu_uuid, wishes=wishes)))
            if not self._host.join_info.config.is_confined:
                raise UnavailableError("this card's host is in a mode that does not confine co-tenants")
            if self._host.join_info.mps_pipes != mps.pipes:
                raise UnavailableError("this card's host has another MPS daemon than its pods; restart the host")
            self.service = stack.enter_context(closing(PodService(self._host.join_info, mps)))
            self._processes = {pid: Process(pid)}
            self._owned = stack.pop_all()
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._run, name="pod")
        self._thread.start()

    def admit(self, pid: int) -> bool:
        """Count a process as one on the GPU, unless the stay is over."""
        with self._lock:
            if not self._is_over and pid not in self._processes:
                self._processes[pid] = Process(pid)
            return not self._is_over

    def is_over(self) -> bool:
        with self._lock:
            for pid in [pid for pid, process in self._processes.items() if process.has_ended()]:
                self._processes.pop(pid).close()
            self._is_over |= not self._processes
            return self._is_over

    def report(self) -> TenantReport:
        tokens = self.service.tokens.to_json()
        return make_report(self.service, tokens["per_s"] if tokens else None, "tokens/s")

    def _run(self) -> None:
        with self._owned:
            event = watch(self, self._host, self._stop)
            cause, is_fault = _CAUSES.get(event or TenantEvent.END, _HOST_STOPPED), event == TenantEvent.FAULT
            with self._lock:
                self._is_over = True
            if event:
                _log.warning(f"The co-tenant `{self._name}` is ended: {cause}.")
            self.service.end_all(cause, is_fault=is_fault)
            for pid, process in self._processes.items():
                # A process that has launched nothing may still have a lost context, which keeps MPS from restarting.
                if is_fault and not process.has_ended() and self._mps.terminate_client(pid):
                    process.kill()
                process.close()

    def wait(self) -> None:
        self._thread.join()

    def close(self) -> None:
        self._stop.set()
        self.wait()


def _serve(path: Path, kind: socket.SocketKind, answer: Callable[[socket.socket], None]) -> socket.socket:
    """Answer any user's connections, each in a thread, until the returned socket is shut down."""
    listener = socket.socket(socket.AF_UNIX, kind)
    with open_folder(path.parent) as short:
        (short / path.name).unlink(missing_ok=True)
        listener.bind(str(short / path.name))
        (short / path.name).chmod(0o666)
    answer_in_threads(listener, answer, "allocation")
    return listener


class Allocation:
    """Listens in ``folder`` for whichever container has it mounted, until `close`. The mount is the permission."""

    def __init__(self, folder: Path, gpu_uuid: str, memory_bytes: int, mps: Mps) -> None:
        self.folder, self.memory_bytes, self._gpu_uuid, self._mps = folder, memory_bytes, gpu_uuid, mps
        self._tenant: PodTenant | None = None
        self._joining, self._is_closed = threading.Lock(), False
        self._listeners = (
            _serve(folder / preload.SOCKET, socket.SOCK_STREAM, self._answer),
            _serve(folder / mps_proxy.SOCKET, socket.SOCK_SEQPACKET, partial(mps_proxy.connect_client, mps.pipes)),
        )

    def _join(self, pid: int) -> PodTenant:
        with self._joining:
            if self._is_closed:
                raise UnavailableError(_HOST_STOPPED)
            if self._tenant and self._tenant.admit(pid):
                return self._tenant
            if self._tenant:
                self._tenant.wait()  # until the host has its memory back
            self._tenant = PodTenant(pid, self._gpu_uuid, self.memory_bytes, self._mps)
            return self._tenant

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                if (kind := connection.recv(1, socket.MSG_PEEK)) == b"E":
                    follow_ending(connection, lambda: self._tenant.service if self._tenant else None)
                elif tenant := self._join(peer_of(connection)[0]) if kind in _USES_GPU else self._tenant:
                    tenant.service.serve(connection)
                else:
                    answer_alone(connection, "")
            except CotenantError as error:
                answer_alone(connection, f"this pod cannot use the GPU: {error}")

    def close(self) -> None:
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        with self._joining:
            self._is_closed = True
        if self._tenant:
            self._tenant.close()
