"""Answers the shims and adapters in a command's processes. `shim/link.h` gives the messages' form.

=====  ==========================================  ====================================================
J      a process is about to launch                the timetable's files, and the cubin of the marks
R      after J: its tier, and its kernels' times
F      to it after J: launch nothing until told    whether it has drained
G      a cubin with its PTX                        the gated kernels' names and the twin, or nothing
T      tokens that a server has made, as JSON
=====  ==========================================  ====================================================
"""

import base64
import json
import os
import queue
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

from cotenant._native import HOLD_HEADER_BYTES, HOLD_RING
from cotenant.controller.child import Child
from cotenant.controller.door import Admission, peer
from cotenant.errors import CotenantError
from cotenant.gpu.compiler import compile_cubin
from cotenant.hbm_guard.holds import MAX_WAIT_NS
from cotenant.tenants.coverage import Coverage
from cotenant.tenants.tokens import Tokens

MARK_SOURCE = Path(__file__).parents[1] / "shim/mark.cu"
FREEZE_TIMEOUT_S = 30.0
_HEAD = struct.Struct("<cI")
_GATERS = 4


def compile_mark(arch: int) -> bytes:
    return compile_cubin(
        MARK_SOURCE, arch, HOLD_RING=HOLD_RING, HOLD_HEADER_BYTES=HOLD_HEADER_BYTES, MAX_WAIT_NS=MAX_WAIT_NS
    )


def _frame(kind: bytes, body: bytes = b"") -> bytes:
    return _HEAD.pack(kind, len(body)) + body


@dataclass(eq=False, slots=True)
class _Client:
    """A process on the GPU."""

    pid: int
    connection: socket.socket
    tier: int = 0
    tier_changes: int = 0
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)


class Service:
    """Listens at ``path`` until `close`.

    Attributes
    ----------
    coverage : Coverage
    tokens : Tokens
    """

    def __init__(self, path: Path, admission: Admission) -> None:
        self._admission, self._mark = admission, compile_mark(admission.arch)
        self.coverage, self.tokens = Coverage(), Tokens()
        self._clients: list[_Client] = []
        self._past_changes = 0
        self._lock = threading.Lock()
        self._gaters: queue.LifoQueue[Child | None] = queue.LifoQueue()
        for _ in range(_GATERS):
            self._gaters.put(None)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen(64)
        threading.Thread(target=self._accept, name="shim-service", daemon=True).start()

    @property
    def pids(self) -> list[int]:
        """Of the processes that are on the GPU."""
        return [client.pid for client in list(self._clients)]

    @property
    def tier_changes(self) -> int:
        return self._past_changes + sum(client.tier_changes for client in list(self._clients))

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        client = _Client(peer(connection)[0], connection)
        with connection, connection.makefile("rb") as stream, suppress(OSError, ValueError, LookupError, TypeError):
            while len(head := stream.read(_HEAD.size)) == _HEAD.size:
                kind, size = _HEAD.unpack(head)
                self._handle(client, kind, stream.read(size))
        with self._lock:
            client.answers.put(True)
            if client in self._clients:
                self._past_changes += client.tier_changes
                self._clients.remove(client)

    def _handle(self, client: _Client, kind: bytes, body: bytes) -> None:
        if kind == b"G":
            client.connection.sendall(_frame(kind, self._gate(client.pid, body)))
        elif kind == b"F":
            client.answers.put(bool(body))
        with self._lock:
            if kind == b"J":
                self._clients.append(client)
                welcome = _frame(kind, self._mark)
                sent = socket.send_fds(client.connection, [welcome], astuple(self._admission.files))
                client.connection.sendall(welcome[sent:])
            elif kind == b"R":
                state, *lines = body.decode(errors="replace").splitlines()
                client.tier, client.tier_changes = map(int, state.split())
                for line in lines:
                    self.coverage.add(line)
            elif kind == b"T":
                self.tokens.add(json.loads(body))

    def _gate(self, pid: int, cubin: bytes) -> bytes:
        gater = self._gaters.get()
        try:
            gater = gater or Child("the rewriter", "cotenant.tenants.gating", None, (), os.sched_getaffinity(0))
            twin = gater.ask("gate", pid=pid, cubin=base64.b64encode(cubin).decode())
        except CotenantError as error:  # the module keeps its launch gates
            twin = {"gated": [], "refused": {"a module": str(error)}}
            gater = gater.close() if gater else None  # type: ignore[func-returns-value]
        finally:
            self._gaters.put(gater)
        self.coverage.refused |= twin["refused"]
        return " ".join(twin["gated"]).encode() + b"\n" + base64.b64decode(twin["cubin"]) if twin["gated"] else b""

    @contextmanager
    def frozen(self) -> Iterator[list[int]]:
        """Let no process launch, or join. Yields those that still have work in flight."""
        with self._lock:
            clients = list(self._clients)
        for client in clients:
            with suppress(OSError):
                client.connection.sendall(_frame(b"F"))
        busy = []
        for client in clients:
            try:
                is_drained = client.answers.get(timeout=FREEZE_TIMEOUT_S)
            except queue.Empty:
                is_drained = False
            busy += [] if is_drained else [client.pid]
        try:
            with self._lock:
                yield busy + [client.pid for client in self._clients if client not in clients]
        finally:
            for client in clients:
                with suppress(OSError):
                    client.connection.sendall(_frame(b"C"))

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for _ in range(_GATERS):
            if gater := self._gaters.get():
                gater.close()
