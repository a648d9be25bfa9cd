"""Where a live run's indications go. A full disk, or a pipe that is not read, loses lines but stops no slot."""

import errno
import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

from cotenant.base.errors import InputError
from inline._native import Text

MAX_BYTES = 1 << 30
"""A record's file that passes this size is renamed to end in ``.1.jsonl``, replacing the previous one."""

PUSCH_BYTES_PER_S = 10_000_000
"""What a record takes of PUSCH's lines, of which a site has 490 MB a second."""

_BURST_S, _BLOCKED_S = 1.0, 2.0


def check_path(path: Path) -> None:
    """Raise an `InputError` unless ``path`` is a pipe or a device, or a file that can be made."""
    if path.is_file() or path.is_dir():
        raise InputError(f"--indications {path}: this exists already; name a new file, or a pipe")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--indications {path}: cannot write here")


def for_any_process(path: Path) -> Path:
    """Return a name of ``path`` that the radio's process can open too. A shell names a pipe by our descriptor."""
    path = Path("/dev/fd/1") if path == Path("/dev/stdout") else path.absolute()
    return Path(f"/proc/{os.getpid()}/fd/{path.name}") if path.parent == Path("/dev/fd") else path


def _open(path: str, flags: int) -> int:
    """Open a file so that nothing waits for a pipe's reader."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


class Journal:
    """Appends whole lines, so that a restarted radio continues the same file.

    Unless it ``has_all``, it is a record's, whose size and whose share of PUSCH are bounded.
    """

    def __init__(self, path: Path, *, has_all: bool = False) -> None:
        self._path, self._has_all, self._num_lost, self._cause = path, has_all, 0, ""
        self._file: FileIO | None = None
        self._is_blocked = False
        self._spent_s = 0.0  # the time up to which PUSCH has had its share

    def admit(self, size_bytes: int) -> bool:
        """Return whether so much of PUSCH is to be written now."""
        now_s = time.monotonic()
        if self._has_all or self._spent_s > now_s:
            return self._has_all
        self._spent_s = max(self._spent_s, now_s - _BURST_S) + size_bytes / PUSCH_BYTES_PER_S
        return True

    def _append(self, file: FileIO, text: Text) -> None:
        written, error = text.write_to(file.fileno(), round(1000 * _BLOCKED_S))
        if not error:
            return
        with suppress(OSError):  # a pipe cannot be cut
            file.truncate(os.fstat(file.fileno()).st_size - written)
        self._is_blocked = error == errno.ETIMEDOUT
        raise OSError(error, f"its reader took none for {_BLOCKED_S:g} s" if self._is_blocked else os.strerror(error))

    def write(self, text: Text) -> None:
        if self._is_blocked:  # that cut a line short, and the reader has been given the end of the file
            self._num_lost += text.count_lines()
            return
        try:
            file = self._file = self._file or FileIO(self._path, "a", opener=_open)
            self._append(file, text)
            if not self._has_all:  # a user may move a record's file away
                size = os.fstat(file.fileno()).st_size
                self.close()
                if size > MAX_BYTES:
                    self._path.replace(self._path.with_suffix(".1.jsonl"))
        except OSError as error:
            self._num_lost += text.count_lines()
            self._cause = "nothing reads it" if error.errno in (errno.ENXIO, errno.EPIPE) else str(error.strerror)
            self.close()

    def describe_loss(self, num_lines: int, cause: str) -> str:
        return f"{num_lines:,} indications are not in {self._path}: {cause}"

    def failures(self) -> list[str]:
        return [self.describe_loss(self._num_lost, self._cause)] if self._num_lost else []

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
