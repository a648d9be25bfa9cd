"""What a host has of the machine, whatever its radio is: the card, MPS, the timetable's memory and the cores."""

import fcntl
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from cotenant.controller.cores import keep_to, split_cores
from cotenant.controller.door import Admission
from cotenant.controller.mps import Mps
from cotenant.controller.policy import Terms
from cotenant.controller.roster import Roster
from cotenant.controller.timetable import TimetableFiles
from cotenant.errors import UnavailableError
from cotenant.gpu.driver import GpuInfo


class CardTaken(UnavailableError):
    """Another host runs on this card."""


def _lock_card(gpu: GpuInfo) -> int:
    """The file is for all users, so it is only ever read. Its lock ends with the process."""
    path, flags = Path(tempfile.gettempdir(), f"cotenant-{gpu.uuid}.lock"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        os.fchmod(file := os.open(path, flags | os.O_CREAT | os.O_EXCL), 0o644)
    except FileExistsError:
        file = os.open(path, flags)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        raise CardTaken(
            f"another host is running on {gpu.name} ({gpu.uuid}), and holds {path}: "
            "join it with `cotenant exec`, stop it, or choose another card with --device"
        ) from None
    return file


class Station:
    """Until `close`, no other host gets the card, and this process keeps off the slot loop's core.

    Attributes
    ----------
    core : int or None
        The slot loop's: ``cpu``, or else one that can be spared.
    cores : set of int
        Those for all else.
    """

    def __init__(self, gpu: GpuInfo, cpu: int | None = None) -> None:
        self.gpu, self.roster = gpu, Roster()
        self.core, self.cores = split_cores(cpu)
        with ExitStack() as stack:
            stack.callback(os.close, _lock_card(gpu))
            stack.callback(keep_to, os.sched_getaffinity(0))
            keep_to(self.cores)
            self.mps = stack.enter_context(closing(Mps(gpu.uuid)))
            self.files = stack.enter_context(closing(TimetableFiles.create()))
            self._owned = stack.pop_all()

    def admission(self, terms: Terms) -> Admission:
        return Admission(terms, self.gpu.uuid, self.gpu.arch, self.mps.pipes, sorted(self.cores), self.files)

    def close(self) -> None:
        self._owned.close()
