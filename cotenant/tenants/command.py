"""A user's command as a process: its output passes through, and it is never signalled with kernels in flight."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO

from cotenant.controller.door import Admission
from cotenant.controller.mps import Mps
from cotenant.errors import CotenantError, InputError, UnavailableError
from cotenant.tenants import preload
from cotenant.tenants.service import NO_COUNTS, CountFiles, Service

SIGNALS = ((signal.SIGINT, 30.0), (signal.SIGTERM, 15.0), (signal.SIGKILL, 15.0))
"""How a command is stopped, and the seconds that it gets after each."""

_MAX_LINE_BYTES = 1 << 16
_MAX_MATCHES = 100_000
# Each connection that a context opens or closes can stall the radio, and a command runs on one half at a time.
_CONNECTIONS = {"CUDA_DEVICE_MAX_CONNECTIONS": "4", "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "2"}


def check_program(arguments: Sequence[str]) -> None:
    if not arguments:
        raise InputError("give the command after --")
    if not shutil.which(arguments[0]):
        cause = "it cannot be run" if Path(arguments[0]).exists() else "no such program"
        hint = "; give its arguments as words of their own" if " " in arguments[0] else ""
        raise InputError(f"{arguments[0]}: {cause}{hint}")


def compile_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--throughput-pattern is no regular expression: {error}") from None
    if pattern.groups != 1:
        raise InputError(r"--throughput-pattern needs one group, around the number, as in '([\d.]+) samples/s'")
    return pattern


class Command:
    """Runs ``arguments`` as a co-tenant of ``admission``, or with none as it is. `close` stops it.

    With ``is_quiet``, its standard output goes to standard error.

    Attributes
    ----------
    service : Service or None
    """

    def __init__(
        self,
        arguments: Sequence[str],
        admission: Admission | None,
        pattern: re.Pattern[str] | None = None,
        *,
        is_quiet: bool = False,
        slice_us: float = preload.SLICE_US,
        count_files: CountFiles = NO_COUNTS,
    ) -> None:
        self.name, self._pattern = shlex.join(arguments), pattern
        self._matches: deque[float] = deque(maxlen=_MAX_MATCHES)
        self._mps = admission and Mps(admission.gpu_uuid, admission.mps_pipes)
        if self._mps and not self._mps.is_alive():
            raise UnavailableError(
                f"the host's MPS daemon at {self._mps.pipes} is dead, or is not for this user; without it, the "
                "command would take turns with the radio"
            )
        self.service: Service | None = None
        self._ended_s: float | None = None
        self.was_stopped = False
        connections = {name: os.environ.get(name, count) for name, count in _CONNECTIONS.items()}
        environment: Mapping[str, str] = self._mps.environment | connections if self._mps else os.environ
        with ExitStack() as stack:
            if admission and self._mps and admission.terms.tiers:
                # In /tmp, as the paths of a socket and of a preloaded library must be short and plain.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cotenant-", dir="/tmp")))
                detach = partial(self._mps.terminate_client, is_client=True)
                self.service = stack.enter_context(
                    closing(Service(folder / preload.SOCKET, admission, detach, count_files))
                )
                environment = preload.prepare(folder, admission.terms, environment, slice_us)
            self._started_s = time.monotonic()
            self._process = self._start(arguments, environment, is_quiet)
            self._owned = stack.pop_all()
        outputs = ((self._process.stdout, 2 if is_quiet else 1), (self._process.stderr, 2)) if pattern else ()
        self._threads = [threading.Thread(target=self._pass_on, args=each, daemon=True) for each in outputs]
        for thread in (*self._threads, threading.Thread(target=self._reap, daemon=True)):
            thread.start()

    def _start(
        self, arguments: Sequence[str], environment: Mapping[str, str], is_quiet: bool
    ) -> subprocess.Popen[bytes]:
        piped = subprocess.PIPE if self._pattern else None
        stdout = piped or (sys.stderr.fileno() if is_quiet else None)
        try:  # in a session of its own, so that Ctrl-C comes to us alone
            return subprocess.Popen(arguments, env=environment, stdout=stdout, stderr=piped, start_new_session=True)
        except OSError as error:
            raise InputError(f"{arguments[0]}: {error.strerror}") from None

    def _reap(self) -> None:
        self._process.wait()
        self._ended_s = time.monotonic()

    def _pass_on(self, source: IO[bytes], target: int) -> None:
        rest = b""
        with source:
            while data := os.read(source.fileno(), _MAX_LINE_BYTES):
                with suppress(OSError), open(target, "wb", closefd=False) as output:
                    output.write(data)
                *lines, rest = re.split(rb"[\r\n]", rest[-_MAX_LINE_BYTES:] + data)
                self._match(lines)
        self._match([rest])

    def _match(self, lines: list[bytes]) -> None:
        for line in lines:
            if self._pattern and (found := self._pattern.search(line.decode(errors="replace"))):
                with suppress(ValueError):
                    # A comma before exactly three digits separates thousands; any other is a decimal one.
                    value = float(re.sub(r",(?=\d{3}(?!\d))", "", found[1] or "").replace(",", "."))
                    self._matches += [value] if math.isfinite(value) else []

    @property
    def matched(self) -> float | None:
        """The median of the last numbers that the pattern has found."""
        return statistics.median(self._matches.copy()) if self._matches else None

    @property
    def is_running(self) -> bool:
        return self._ended_s is None or bool(self.service and self.service.pids)

    @property
    def seconds(self) -> float:
        return (self._ended_s or time.monotonic()) - self._started_s

    @property
    def exit_status(self) -> int | None:
        """As a shell gives it."""
        status = self._process.returncode
        return status if status is None or status >= 0 else 128 - status

    def _group(self) -> Iterator[int]:
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(ProcessLookupError):
                if os.getpgid(int(entry.name)) == self._process.pid:
                    yield int(entry.name)

    def _kill(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
        for pid in self.service.pids if self.service else ():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != self._process.pid:
                    os.kill(pid, number)

    def _detach(self) -> bool:
        """Return whether all its processes are now off the GPU."""
        mps, clients = self._mps, self.service.pids if self.service else []
        return not mps or all(mps.terminate_client(pid, is_client=pid in clients) for pid in {*self._group(), *clients})

    def _signal(self, number: signal.Signals) -> None:
        # With no shim, nothing says when it has drained.
        if not self.service and not self._detach():
            raise CotenantError(
                f"MPS could not detach the command (process {self._process.pid}), so it is left running"
            )
        with self.service.frozen(is_final=True) if self.service else nullcontext():
            self._kill(number)

    def abort(self) -> None:
        """End it now: the radio cannot start while it has a context that is lost."""
        self.was_stopped = True
        if self.is_running and self._detach():
            self._kill(signal.SIGKILL)
        elif self.is_running:
            self._signal(signal.SIGKILL)

    def stop(self) -> None:
        self.was_stopped |= self._ended_s is None
        for number, seconds in SIGNALS:
            if not self.is_running:
                break
            self._signal(number)
            deadline = time.monotonic() + seconds
            while self.is_running and time.monotonic() < deadline:
                time.sleep(0.02)
        for thread in self._threads:
            thread.join(1)  # a process that it left behind may keep the pipe open

    def close(self) -> None:
        with self._owned:
            self.stop()
