"""Serves the shims of one container of a Kubernetes pod, and ends its processes when they must leave the GPU.

Besides the messages of `service.py`, there are these. `native/pod/ending.cpp` sends the first two.

====  ==========================================================================================================
E     the sender got SIGTERM: end it after so many seconds, with its descendants; with 0, at once and alone
Q     process 1 is about to exit: end all the others, and then answer
X     to a joined process: drain, give this cause, and exit with this status
N     in place of an answer: why the pod is refused
====  ==========================================================================================================
"""

import logging
import math
import os
import re
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from cotenant.base.address import peer_of
from cotenant.base.errors import CotenantError, UnavailableError
from cotenant.base.modes import Gate
from cotenant.base.processes import dies_with, inner_pids, lineage
from cotenant.gpu.mps import Mps
from cotenant.tenants.joining import JoinInfo
from cotenant.tenants.service import _HEAD, Service, _Client, _frame

HOST_GONE = 75
"""The exit status of a process that its host ends: a temporary failure, as in sysexits.h."""

_TERMINATED = 128 + signal.SIGTERM
_EXIT_S = 2.0  # for a process that has been told to exit
_BEFORE_KILL_S = 0.35  # for a drain
_PART_BYTES = 1 << 16

_log = logging.getLogger("cotenant")


def _read_request(connection: socket.socket) -> tuple[bytes, bytes]:
    """Read one whole request, and return its kind and the start of its body. Both are empty if there is none."""
    with connection.makefile("rb") as stream:
        if len(head := stream.read(_HEAD.size)) < _HEAD.size:
            return b"", b""
        kind, size = _HEAD.unpack(head)
        size -= len(start := stream.read(min(size, _PART_BYTES)))
        while size and (part := stream.read(min(size, _PART_BYTES))):
            size -= len(part)
    return kind, start


def answer_alone(connection: socket.socket, refusal: str) -> None:
    """Answer one request of a pod that has no service. Nothing of it is on the GPU, so it may signal and exit."""
    kind, _ = _read_request(connection)
    connection.sendall(_frame(kind, b"yes") if kind in (b"K", b"Q") else _frame(b"N", refusal.encode()))


def read_grace(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]{1,3})?", text):
        raise UnavailableError(f"COTENANT_GRACE_S must be a number of seconds below 100,000, got {text!r:.40}")
    return float(text)


def follow_ending(connection: socket.socket, service: Callable[[], "PodService | None"]) -> None:
    """Do as a request E says, unless its sender ends first. The container may get its ``service`` meanwhile.

    The kubelet kills a container a whole number of seconds after it has signalled process 1. That may be a single one,
    as in an eviction, and nothing here can know. So the container is drained for a moment around each of those times.
    """
    start_s, sender = time.monotonic(), peer_of(connection)[0]
    grace_s = read_grace(_read_request(connection)[1].decode(errors="replace"))
    is_first = inner_pids(sender)[-1] == 1

    def is_meant(pid: int) -> bool:
        return dies_with(pid, sender) if is_first else sender in lineage(pid) if grace_s else pid == sender

    with closing(Process(sender)) as process:
        for second in range(1, math.ceil(grace_s + _BEFORE_KILL_S) if is_first else 0):
            if process.has_ended(start_s + second - _BEFORE_KILL_S - time.monotonic()):
                return
            if (own := service()) and time.monotonic() < start_s + second:
                with suppress(CotenantError), own.frozen(is_meant):  # which lasts for a moment after its block
                    process.has_ended(start_s + second - time.monotonic())
        if process.has_ended(start_s + grace_s - time.monotonic()):
            return
    if own := service():
        own.end(is_meant)


class Process:
    """A handle on another's process, which cannot come to mean a later one with the same ID."""

    def __init__(self, pid: int) -> None:
        self._file = os.pidfd_open(pid)

    def has_ended(self, timeout_s: float = 0) -> bool:
        waiting = select.poll()
        waiting.register(self._file, select.POLLIN)
        return bool(waiting.poll(1000 * max(0, timeout_s)))

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._file, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._file)


class PodService(Service):
    """A `Service` for connections that the caller accepts. Whoever can reach the socket is served, as any user."""

    def __init__(self, join_info: JoinInfo, mps: Mps) -> None:
        super().__init__(None, join_info, partial(mps.terminate_client, is_client=True))
        self._gating["is_foreign"] = True
        config = join_info.config
        self._config = f"{config.is_gated:d} {config.gate == Gate.FLAG:d} {config.sm_step}".encode()
        self._refusal: str | None = None

    def serve(self, connection: socket.socket) -> None:
        """Answer a connection until it ends."""
        self._serve(connection)

    def _handle(self, client: _Client, kind: bytes, body: bytes) -> None:
        if kind == b"Q":
            self.end(lambda pid: pid != client.pid and dies_with(pid, client.pid))
            client.tell(kind)
        elif kind == b"J" and body != self._config:
            client.connection.sendall(_frame(b"N", b"the host's settings have changed since this process started"))
        else:
            super()._handle(client, kind, body)

    def _welcome(self, client: _Client) -> None:
        if self._refusal:
            client.connection.sendall(_frame(b"N", self._refusal.encode()))
        else:
            super()._welcome(client)

    def end(self, is_meant: Callable[[int], bool], status: int = _TERMINATED, cause: str = "") -> None:
        """Drain the processes that are meant, and make them exit. One that cannot leave the GPU safely is left."""
        try:
            with self.frozen(is_meant):
                self._dismiss([each for each in list(self._clients) if is_meant(each.pid)], status, cause)
        except CotenantError as error:
            _log.warning(f"A pod is left running: {error}.", extra={"event": "cotenant_failed"})

    def end_all(self, cause: str, *, is_fault: bool = False) -> None:
        """End every process, and let no other join. After a fault they are drained only if MPS does not detach them."""
        self._refusal = cause
        with self._freezing:
            clients = list(self._clients)
            if is_fault and all(self._detach(each.pid) for each in clients):
                return self._dismiss(clients, HOST_GONE, cause)
        self.end(bool, HOST_GONE, cause)

    def _dismiss(self, clients: list[_Client], status: int, cause: str) -> None:
        """Tell processes that have no work on the GPU to exit, and kill any that does not."""
        deadline_s, told = time.monotonic() + _EXIT_S, []
        with ExitStack() as stack:
            for client in clients:
                with suppress(OSError):
                    told.append(stack.enter_context(closing(Process(client.pid))))
                    client.tell(b"X", f"{status} {cause}".encode())
            for process in told:
                if not process.has_ended(deadline_s - time.monotonic()):
                    process.kill()
