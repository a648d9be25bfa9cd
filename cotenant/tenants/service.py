"""Answer the shims and adapters in a command's processes. `native/shim/link.h` gives the message format.

====  ============================================  ==========================================================
Kind  Request                                       Reply
====  ============================================  ==========================================================
M     a process makes its context                   the timetable's file in host memory
J     a process joins, before its first work        the timetable's files, and the marker's cubin
R     a joined process's tier and kernel times
F     to a joined process: drain, and wait for C    whether it has drained
S     to a drained one: this signal will kill it    as for F, once it has closed its channels
G     a module with PTX, and its callers            the gated kernels' traits and names, and the cubin; or none
L     a replacement's source and definitions        as for G
B     an array of counters, and their increases     nothing, once they are added
K     the target and number of an intended signal   whether it may be sent, once the target has drained
T     a server's token statistics, as JSON
====  ============================================  ==========================================================
"""

import base64
import json
import os
import queue
import socket
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

from cotenant.base.address import answer_in_threads, peer_of
from cotenant.base.child import Child
from cotenant.base.errors import CotenantError
from cotenant.base.processes import is_killed_by, pid_as_seen_by
from cotenant.hbm_guard.counting import SYMBOL, from_counters
from cotenant.hbm_guard.counts import Counts
from cotenant.tenants.coverage import Coverage
from cotenant.tenants.joining import JoinInfo
from cotenant.tenants.marker import compile_marker
from cotenant.tenants.tokens import Tokens

FREEZE_TIMEOUT_S = 30.0
_HEAD = struct.Struct("<cI")
_GATERS = 4
_MAX_BODY_BYTES = 1 << 30
_DYING_S = 0.2  # the time in which a process with no handler for a signal has ended


def _frame(kind: bytes, body: bytes = b"") -> bytes:
    return _HEAD.pack(kind, len(body)) + body


@dataclass(frozen=True, slots=True)
class CountFiles:
    """Files of byte counts (`hbm_guard/counts.py`): one to ``read``, which guides the gates, and one to ``write``."""

    read: Path | None = None
    write: Path | None = None


NO_COUNTS = CountFiles()


@dataclass(eq=False, slots=True)
class _Client:
    """A process on the GPU."""

    pid: int
    user: int
    connection: socket.socket
    tier_changes: int = 0
    is_detached: bool = False
    answers: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)

    def tell(self, kind: bytes, body: bytes = b"") -> None:
        with suppress(OSError):
            self.connection.sendall(_frame(kind, body))

    def has_drained(self) -> bool:
        try:
            return self.answers.get(timeout=FREEZE_TIMEOUT_S)
        except queue.Empty:
            return False


class Service:
    """Serves a command's shims at the socket ``path``, and collects their ``coverage`` and ``tokens``.

    ``detach(pid)`` takes a process that will not drain off the GPU. ``allow_signal(target, number)`` makes a signal
    between processes safe for those that have not joined, and returns whether it could.
    """

    def __init__(
        self,
        path: Path | None,
        join_info: JoinInfo,
        detach: Callable[[int], bool],
        count_files: CountFiles = NO_COUNTS,
        allow_signal: Callable[[int, int], bool] = lambda *_: True,
    ) -> None:
        self._gating = {
            "arch": join_info.arch,
            "gate": join_info.config.gate if join_info.config.is_gated else None,
            "counts": count_files.read and str(count_files.read.absolute()),
            "is_counting": count_files.write is not None,
            "is_foreign": False,
        }
        self._counters: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._detach, self._allow_signal, self._freezing = detach, allow_signal, threading.Lock()
        self._join_info, self._marker = join_info, compile_marker(join_info.arch)
        self.coverage, self.tokens = Coverage(), Tokens()
        self._clients: list[_Client] = []
        self._past_changes = 0
        self._lock = threading.Lock()
        self._gaters: queue.LifoQueue[Child | None] = queue.LifoQueue()
        for _ in range(_GATERS):
            self._gaters.put(None)
        self._listener = socket.socket(socket.AF_UNIX)
        if path:  # its folder is private, and so the permission to connect
            self._listener.bind(str(path))
            answer_in_threads(self._listener, self._serve, "shim-service")

    @property
    def pids(self) -> list[int]:
        """The IDs of the processes that have joined, and so use the GPU."""
        return [client.pid for client in list(self._clients)]

    @property
    def tier_changes(self) -> int:
        return self._past_changes + sum(client.tier_changes for client in list(self._clients))

    @property
    def counts(self) -> Counts:
        """The bytes that the gated kernels have counted, in a counting build."""
        with self._lock:
            return {key: from_counters(counters) for key, counters in self._counters.items()}

    def _serve(self, connection: socket.socket) -> None:
        client = _Client(*peer_of(connection), connection)
        with connection, connection.makefile("rb") as stream, suppress(OSError):
            while len(head := stream.read(_HEAD.size)) == _HEAD.size:
                kind, size = _HEAD.unpack(head)
                if size > _MAX_BODY_BYTES:
                    break
                try:
                    self._handle(client, kind, stream.read(size))
                except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
                    if client not in self._clients:  # one that is on the GPU must still be drained
                        break
        with self._lock:
            client.answers.put(True)
            if client in self._clients:
                self._past_changes += client.tier_changes
                self._clients.remove(client)

    def _handle(self, client: _Client, kind: bytes, body: bytes) -> None:
        if kind == b"G":
            module = self._build("gate", pid=client.pid, load=base64.b64encode(body).decode())
            client.connection.sendall(_frame(kind, module))
        elif kind == b"L":
            module = self._build("replacement", request=body.decode())
            client.connection.sendall(_frame(kind, module))
        elif kind == b"B":
            name, *words = body.decode().split()
            increases = dict(zip(map(int, words[::2]), map(int, words[1::2]), strict=True))
            with self._lock:
                self._counters[name.removeprefix(SYMBOL)].update(increases)
            client.tell(kind)
        elif kind == b"M":
            socket.send_fds(client.connection, [_frame(kind)], [self._join_info.files.host])
        elif kind == b"J":
            with self._freezing:  # none joins while a signal is on its way
                self._welcome(client)
        elif kind == b"K":
            self._let_signal(client, *map(int, body.split()))
        elif kind == b"F":
            client.answers.put(bool(body))
        with self._lock:
            if kind == b"R":
                state, *lines = body.decode(errors="replace").splitlines()
                _, client.tier_changes = map(int, state.split())
                for line in lines:
                    self.coverage.add(line)
            elif kind == b"T":
                self.tokens.add(json.loads(body))

    def _welcome(self, client: _Client) -> None:
        self._clients.append(client)  # first, since it may use the GPU as soon as it has the answer
        welcome = _frame(b"J", self._marker)
        sent = socket.send_fds(client.connection, [welcome], astuple(self._join_info.files))
        client.connection.sendall(welcome[sent:])

    def _build(self, kind: str, /, **fields: object) -> bytes:
        gater = self._gaters.get()
        try:
            gater = gater or Child("the rewriter", "cotenant.tenants.gating", None, (), os.sched_getaffinity(0))
            module = gater.ask(kind, **self._gating, **fields)
        except CotenantError as error:  # the module is loaded as it is
            module = {"answer": "", "refused": {"a module": str(error)}}
            if gater:
                gater.close()
            gater = None
        finally:
            self._gaters.put(gater)
        self.coverage.refused |= module["refused"]
        return base64.b64decode(module["answer"])

    def _let_signal(self, sender: _Client, target: int, number: int) -> None:
        """Drain ``target``, a process or a group as ``kill`` names it, and tell the sender if it may signal."""

        def is_target(pid: int) -> bool:
            return pid_as_seen_by(sender.pid, pid) == target

        def is_reached(client: _Client) -> bool:
            return is_target(client.pid) and client.user == sender.user  # another user's signal may be refused

        try:
            with self.frozen(lambda pid: target <= 0 or is_target(pid)):
                is_allowed = self._allow_signal(target, number)
                if is_allowed and sender.pid in self.announce_signal(number, is_reached):
                    return  # the thread that asked has been stopped, and the shim's own sends the signal
                sender.connection.sendall(_frame(b"K", b"yes" * is_allowed))
                sender.connection.recv(1)
        except CotenantError:
            sender.connection.sendall(_frame(b"K"))

    def announce_signal(self, number: int, is_meant: Callable[[_Client], bool] = bool) -> list[int]:
        """Let the `frozen` processes that a signal will kill close their channels, and return their IDs."""
        attached = (client for client in list(self._clients) if not client.is_detached)
        ending = [client for client in attached if is_meant(client) and is_killed_by(client.pid, number)]
        for client in ending:
            client.tell(b"S", b"%d" % number)
        for client in ending:
            client.has_drained()
        return [client.pid for client in ending]

    @contextmanager
    def frozen(self, is_meant: Callable[[int], bool] = bool, *, is_final: bool = False) -> Iterator[None]:
        """Make it safe to signal processes: they have drained, and launch nothing until a moment after the block.

        One that does not drain is cut off from the GPU. With ``is_final``, so are the others.
        """
        with self._freezing:
            clients = [client for client in list(self._clients) if is_meant(client.pid) and not client.is_detached]
            for client in clients:
                client.tell(b"F")
            try:
                for client in clients:
                    has_drained = client.has_drained()
                    client.is_detached = (is_final or not has_drained) and self._detach(client.pid)
                    if not (has_drained or client.is_detached):
                        raise CotenantError(f"process {client.pid} does not drain, and MPS could not detach it")
                yield
                time.sleep(_DYING_S if clients else 0)
            finally:
                for client in clients:
                    client.tell(b"C")

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for _ in range(_GATERS):
            if gater := self._gaters.get():
                gater.close()
