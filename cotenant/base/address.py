"""Unix sockets: a host's control socket, answering connections, and the process at a socket's other end."""

import os
import pwd
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotenant.base.errors import InputError, UnavailableError

ANSWER_TIMEOUT_S = 10.0


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the process ID and user ID of the other end, as the kernel reports them."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def answer_in_threads(listener: socket.socket, answer: Callable[[socket.socket], None], name: str) -> None:
    """Listen on a bound socket, and ``answer`` each connection in a thread of its own, until it is shut down."""

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=[listener.accept()[0]], daemon=True).start()

    listener.listen(64)
    threading.Thread(target=accept, name=name, daemon=True).start()


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def runtime_dir() -> Path:
    if given := os.environ.get("COTENANT_RUNTIME_DIR"):
        return Path(given)
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return Path(runtime, "cotenant") if runtime and Path(runtime).is_dir() else Path(f"/tmp/cotenant-{os.getuid()}")


@contextmanager
def open_folder(path: Path) -> Iterator[Path]:
    """Yield a path to the folder through a descriptor. It cannot be swapped, and is short enough for a socket."""
    folder = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield Path(f"/proc/self/fd/{folder}")
    finally:
        os.close(folder)


@contextmanager
def listen(gpu_uuid: str, *, is_for_others: bool) -> Iterator[socket.socket]:
    """Listen on a GPU's control socket. The caller holds the GPU lock, so an existing socket is a dead host's."""
    path = runtime_dir()
    path.mkdir(mode=0o700, exist_ok=True)
    with open_folder(path) as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        status, name = folder.stat(), folder / f"{gpu_uuid}.sock"
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o022:
            raise UnavailableError(f"{path}: this folder must belong to you alone, with mode 700")
        folder.chmod(0o755 if is_for_others else 0o700)
        name.unlink(missing_ok=True)
        listener.bind(str(name))
        try:
            name.chmod(0o666 if is_for_others else 0o600)
            listener.listen()
            yield listener
        finally:
            name.unlink(missing_ok=True)


def is_listening(name: str) -> bool:
    """Return whether a process has the socket that `listen` would make for ``name``."""
    kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
    with suppress(OSError), open_folder(runtime_dir()) as folder, socket.socket(socket.AF_UNIX, kind) as probe:
        return not probe.connect_ex(f"{folder}/{name}.sock")
    return False


def _reach(name: Path, owners: set[int]) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(ANSWER_TIMEOUT_S)
    with suppress(OSError):
        connection.connect(str(name))
        if peer_of(connection)[1] in owners:
            return connection
    connection.close()
    return None


def connect_all(gpu_uuid: str | None) -> dict[str, socket.socket]:
    """Connect to the host of that GPU, or else to every host, and return the connections by UUID. There is one or more.

    Another user's host is trusted only in a folder that COTENANT_RUNTIME_DIR names.
    """
    path, found = runtime_dir(), {}
    try:
        with suppress(FileNotFoundError), open_folder(path) as folder:
            owners = {os.getuid(), *([folder.stat().st_uid] if os.environ.get("COTENANT_RUNTIME_DIR") else [])}
            names = (each for each in folder.iterdir() if each.suffix == ".sock" and each.stem.startswith("GPU-"))
            found = {each.stem: it for each in names if gpu_uuid in (None, each.stem) and (it := _reach(each, owners))}
    except PermissionError:
        raise UnavailableError(f"{path}: this is another user's; their host must name you in --allow-user") from None
    if not found:
        raise UnavailableError(
            f"no host is running slots yet ({path} has no socket that answers): start one with "
            "`cotenant run --cotenant none --forever`, or start both with `cotenant run -- COMMAND`"
        )
    return found


def connect(gpu_uuid: str | None) -> socket.socket:
    """Connect to the host of that GPU, or else to the only host."""
    found = connect_all(gpu_uuid)
    if len(found) > 1:
        for connection in found.values():
            connection.close()
        raise InputError(f"hosts are running on {', '.join(sorted(found))}; choose one with --device")
    return found.popitem()[1]
