"""The memory that the radio and the co-tenant share: spans and claims on the host, holds on the GPU."""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cotenant import _native
from cotenant.gpu import shared_memory
from cotenant.gpu.device import Gpu
from cotenant.hbm_guard.holds import TABLE_DTYPE


def _words(*names: str) -> list[Any]:
    return [(name, "<i8") for name in names]


# The structures of `native/timetable.h`.
SPAN_DTYPE = np.dtype(
    _words("tier", "start_ns", "end_ns", "lapse_ns", "signal", "hold", "hold_start_ns", "hold_end_ns", "hold_lapse_ns")
)
TIMETABLE_DTYPE = np.dtype([*_words("reserved", "worst", "announced_until_ns", "num_spans"), ("spans", SPAN_DTYPE, 64)])
_CLAIM_WORDS = _words("tier", "busy_until_ns", "work_ns", "elasticity", "hold_cost", "comparisons")
_CLAIM_WORDS += _words("weight", "weighted_ns", "num_stays")
CLAIM_DTYPE = np.dtype([*_CLAIM_WORDS, ("stays", _words("tier", "start_ns", "end_ns"), 64)])

CLAIMS_OFFSET = -(-TIMETABLE_DTYPE.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
FILE_BYTES = CLAIMS_OFFSET + _native.TENANTS_BYTES

_LIMITS_BYTES = 16  # `reserved` and `worst`
_IDLE_TRUST_NS = 1_000_000  # until a run sets its own
_LOCK = struct.Struct("hhqqi4x")  # the kernel's flock


@dataclass(frozen=True, slots=True)
class TimetableFiles:
    """The file descriptors of the shared memory. The supervisor creates and closes them."""

    host: int
    device: int

    @classmethod
    def create(cls) -> TimetableFiles:
        device = shared_memory.create_page()
        host = os.memfd_create("cotenant-timetable", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(host, FILE_BYTES)
        # A co-tenant that shortened the file would crash the slot loop.
        fcntl.fcntl(host, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return cls(host, device)

    def read(self) -> tuple[np.void, NDArray[np.void]]:
        """Return copies of the timetable and the claims."""
        data = os.pread(self.host, FILE_BYTES, 0)
        claims = np.frombuffer(data, CLAIM_DTYPE, _native.MAX_CLAIMS, CLAIMS_OFFSET)
        return np.frombuffer(data, TIMETABLE_DTYPE, 1)[0], claims

    def live_claims(self) -> dict[int, int]:
        """Return ``work_ns`` for each process with work on the GPU, and clear the claims of processes that have ended.

        A process owns a claim index by locking that byte of the file.
        """
        found: dict[int, int] = {}
        for index, claim in enumerate(self.read()[1]):
            if not (claim["tier"] or claim["busy_until_ns"]):
                continue
            try:
                fcntl.lockf(self.host, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
            except (BlockingIOError, PermissionError):
                lock = fcntl.fcntl(self.host, fcntl.F_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, index, 1, 0))
                found[_LOCK.unpack(lock)[-1]] = int(claim["work_ns"])
            else:
                os.pwrite(self.host, bytes(claim.nbytes), CLAIMS_OFFSET + index * claim.nbytes)
                fcntl.lockf(self.host, fcntl.LOCK_UN, 1, index)
        return found

    def clear_limits(self) -> None:
        """Give back the SMs of a radio that has stalled or gone. Its spans and holds run out by themselves."""
        os.pwrite(self.host, bytes(_LIMITS_BYTES), 0)

    def close(self) -> None:
        os.close(self.host)
        os.close(self.device)


class Timetable:
    """One side's mapping of the shared memory, valid while ``gpu`` is open. Each side can write only its own part.

    Attributes
    ----------
    spans, claims : int
        Host addresses of ``Timetable`` and ``Tenants``, which starts with the claims, in `native/timetable.h`.
    holds : int
        The device address of the table in `hbm_guard/holds.py`.
    """

    def __init__(self, gpu: Gpu, files: TimetableFiles, side: Literal["radio", "cotenant"]) -> None:
        is_radio = side == "radio"
        self.spans = self._map(gpu, files.host, 0, CLAIMS_OFFSET, writable=is_radio)
        self.claims = self._map(gpu, files.host, CLAIMS_OFFSET, FILE_BYTES - CLAIMS_OFFSET, writable=not is_radio)
        self.holds = shared_memory.map_page(gpu, files.device, writable=is_radio)
        if is_radio:
            empty = np.zeros(1, TABLE_DTYPE)
            empty["trust_ns"] = _IDLE_TRUST_NS
            gpu.write(self.holds, empty)
            os.pwrite(files.host, bytes(CLAIMS_OFFSET), 0)  # a radio that failed may have left its own
        else:
            fcntl.lockf(files.host, fcntl.LOCK_EX, 1, 0)  # the first claim index

    @staticmethod
    def _map(gpu: Gpu, descriptor: int, offset: int, size_bytes: int, *, writable: bool) -> int:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        mapping = gpu.own(mmap.mmap(descriptor, size_bytes, access=access, offset=offset), mmap.mmap.close)
        return int(np.frombuffer(mapping, np.uint8).ctypes.data)
