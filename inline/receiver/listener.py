"""Receive on an interface, and write the indications as they come."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Self

import numpy as np
import numpy.fft
import numpy.ma  # the first check of a channel's place would stop to load these two, with packets coming

from cotenant.base.errors import InputError
from cotenant.scheduler.slots import RECORD_DTYPE, Countdown, Length, OnSlots, Records
from inline.channels import ANY_CHANNEL
from inline.config.network import Network
from inline.cpu_worker import CpuWorker
from inline.fronthaul.connection import Connection
from inline.fronthaul.gps import GpsClock
from inline.fronthaul.interface import failing
from inline.receiver.attendance import mark_missed
from inline.receiver.diagnosis import check_compression, explain_silence, timing_counts
from inline.receiver.intake import Intake
from inline.receiver.journal import Journal
from inline.receiver.ports import Ports
from inline.receiver.results import Result
from inline.receiver.writer import Writer

if TYPE_CHECKING:
    from inline._dpdk import GpuMemory

SILENCE_S = 30.0
"""A run ends when no occasion has come for this long."""

_POLL_S = 0.002
_LISTEN_NS = 20_000_000


class Listener:
    """Collects a live receiver's results. The receiver itself runs in the slot loop, or in a thread of `run_on_cpu`.

    If the connection is through DPDK, that must have been started.

    Attributes
    ----------
    port : int
        The address of the ``Port`` that the receiver reads.
    is_silent : bool
        Whether no occasion has come for `SILENCE_S`.
    """

    def __init__(
        self, intake: Intake, connection: Connection, journal: Journal, gpu_memory: "GpuMemory | None" = None
    ) -> None:
        self._intake, self._name = intake, connection.name
        self._gps = GpsClock(intake.network, intake.receiver) if connection.gps_time else None
        self._reported: Counter[str] = Counter()
        self._attendance = intake.take_attendance()
        self._skipped: set[int] | None = None  # with no slot loop: the slots in which the CPU skipped a job
        with ExitStack() as stack:
            intake.worker = stack.enter_context(closing(CpuWorker()))
            self._writer = intake.writer = Writer(journal, intake.memory, intake.counters)
            stack.callback(self._writer.close)
            self._ports = stack.enter_context(closing(Ports(connection, intake, gpu_memory)))
            self.port = self._ports.address
            self._owned = stack.pop_all()
        self._heard_s = time.monotonic()
        self.is_silent = False

    @classmethod
    def on_cpu(cls, network: Network, depth: int, connection: Connection, journal: Journal) -> Self:
        """Return a listener for `run_on_cpu`, with a receiver of its own."""
        if connection.gpu_buffers:
            raise InputError("--gpu-buffers needs a run on a GPU, and this one is on the CPU")
        intake = Intake(network, depth, has_gpu=False)
        intake.open(None, is_live=True, connection=connection)
        return cls(intake, connection, journal)

    def _collect(self, *, wait: bool) -> None:
        found: list[Result] = []
        for position, results in self._intake.collect(wait=wait):
            found += results
            if self._skipped is not None:
                self._skipped.update(result.position for result in results if result.status == "skipped")
            if position is not None:
                self._heard_s = time.monotonic()
        self._writer.write(found, wait=wait)

    def take(self, records: Records, countdown: Countdown, *, is_timed: bool = True) -> Records:
        """Return the next settled slots' records, up to the run's end. A slot that lacks a result is a miss."""
        self._collect(wait=False)
        return self._attendance.take(records, countdown, is_timed=is_timed)

    def drain(self, *, is_last: bool) -> Counter[str]:
        """Write what has been computed, and return the counts since the last call."""
        intake, name = self._intake, self._name
        self._collect(wait=is_last)
        check_compression(intake, name, is_final=is_last)
        self.is_silent = time.monotonic() - self._heard_s > SILENCE_S
        if self.is_silent and not intake.counters:
            raise InputError(f"{name}: no {ANY_CHANNEL} occasion came in {SILENCE_S:g} s: {self._explain_silence()}")
        counts = Counter(intake.receiver.counts()) + self._ports.counts(is_last=is_last)
        if self._gps:
            self._gps.update()
            counts.update(timing_counts(self._gps.counts()))
        total = intake.counters + Counter({f"fronthaul.{name}": count for name, count in counts.items()})
        new, self._reported = total - self._reported, total
        return new

    def _explain_silence(self) -> str:
        return explain_silence(self._intake) + (self._gps.explain() if self._gps else "")

    def failures(self) -> list[str]:
        intake, found = self._intake, self._writer.failures()
        if not intake.has_results:
            found.append(f"no {ANY_CHANNEL} occasion came: {self._explain_silence()}")
        else:
            found += self._attendance.failures()
        found += intake.placement.findings()
        if skipped := intake.counters["cpu.skipped"]:
            found.append(f"the CPU fell behind, and left {skipped:,} PRACH occasions or soundings with no result")
        if overflow := self._reported["fronthaul.overflow"]:
            found.append(f"the receiver fell behind, and dropped {overflow:,} packets")
        if self.is_silent:
            found.append(f"no occasion came for {SILENCE_S:g} s, which ended the run")
        return found

    def run_on_cpu(self, length: Length, on_slots: OnSlots, interrupt: threading.Event) -> None:
        """Receive with no slot loop. The slots that had an occasion are recorded as done or missed, with no times."""
        receiver, countdown, stop = self._intake.receiver, Countdown(length), threading.Event()
        skipped = self._skipped = set[int]()
        held, settled, done, reported = np.zeros(0, RECORD_DTYPE), 0, 0, 0

        def report(counters: Counter[str]) -> None:
            """Report the slots whose jobs the CPU has all computed or skipped, and keep the later ones."""
            nonlocal held, reported
            oldest = self._intake.worker and self._intake.worker.oldest
            ready, held = np.split(held, [max(oldest[0].position - reported, 0) if oldest else len(held)])
            for position in skipped.intersection(range(reported, reported + len(ready))):
                mark_missed(ready[position - reported])
                skipped.remove(position)
            reported += len(ready)
            on_slots(ready, counters)

        def receive() -> None:
            nonlocal settled
            while not stop.is_set():
                receiver.listen(self.port, _LISTEN_NS)
                settled = receiver.settled()

        with ThreadPoolExecutor(1, "receiver") as thread:
            receiving = thread.submit(receive)
            try:
                while not (interrupt.wait(_POLL_S) or receiving.done() or countdown.is_over or self.is_silent):
                    records = np.zeros(max(settled - done, 0), RECORD_DTYPE)
                    done += len(records)
                    held = np.concatenate([held, self.take(records, countdown, is_timed=False)])
                    report(self.drain(is_last=False))
            finally:
                stop.set()
        with failing(self._name):
            receiving.result()
        report(self.drain(is_last=True))

    def close(self) -> None:
        self._owned.close()
