"""Fixtures in which the test stands in for the radio, and runs a program under the shim."""

import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from cotenant import _native
from cotenant.base.modes import Gate
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.device import Gpu
from cotenant.gpu.driver import find_gpu
from cotenant.scheduler.timetable import (
    CLAIM_DTYPE,
    CLAIMS_OFFSET,
    FILE_BYTES,
    TIMETABLE_DTYPE,
    Timetable,
    TimetableFiles,
)
from cotenant.sizer.policy import SharingConfig
from cotenant.tenants import preload
from cotenant.tenants.joining import JoinInfo
from cotenant.tenants.service import NO_COUNTS, Service

HERE = Path(__file__).parent / "cotenant/native/shim"
NOTICE_NS = 20_000_000  # of the stand-in radio, whose thread is often late


def until(is_done):
    """Poll. One that is slow, such as one that starts a process, is followed by a longer pause."""
    deadline_s = time.monotonic() + 60
    while True:
        start_s = time.monotonic()
        if is_done():
            return
        assert start_s < deadline_s
        time.sleep(min(0.005 + 3 * (time.monotonic() - start_s), 0.3))


class KernelRun(NamedTuple):
    """A line of the fake card's FAKE_CUDA_LAUNCHES."""

    name: str
    num_sms: int
    blocks: int
    start_ns: int
    end_ns: int
    is_in_graph: int


def _end(process):
    """Let a program end as its input does, and kill one that a failed test has left running."""
    with suppress(OSError, subprocess.TimeoutExpired):
        process.stdin.close()
        process.wait(5)
    process.kill()


class Host:
    """The timetable and the service, with the test in the radio's place."""

    def __init__(self, stack, folder, environment, is_real):
        self._stack, self.environment, self.folder, self.is_real = stack, environment, folder, is_real
        self.arch, self.num_sms = (find_gpu().arch, find_gpu().num_sms) if is_real else (90, 24)
        self.cubin = folder / "kernels.cubin"
        self.cubin.write_bytes(compile_cubin(HERE / "kernels.cu", self.arch))
        self.largest_tier = (self.num_sms - 8) // 8 * 8
        if is_real:
            self.files = TimetableFiles.create()
            self._clear_holds()
        else:
            self.files = TimetableFiles(os.memfd_create("host"), os.memfd_create("device"))
            os.ftruncate(self.files.host, FILE_BYTES), os.ftruncate(self.files.device, 1 << 16)
        stack.callback(self.files.close)
        memory = mmap.mmap(self.files.host, FILE_BYTES)
        self.table = np.frombuffer(memory, TIMETABLE_DTYPE, 1)[0]
        self.claims = np.frombuffer(memory, CLAIM_DTYPE, _native.MAX_CLAIMS, CLAIMS_OFFSET)
        self.idle_until_ns = np.frombuffer(memory, np.int64, 1, CLAIMS_OFFSET + self.claims.nbytes)

    def _clear_holds(self):
        self.gpu = self._stack.enter_context(Gpu())
        self.timetable = Timetable(self.gpu, self.files, "radio")

    def join_info(self, is_gated=True, gate=Gate.TIMETABLE):
        terms = SharingConfig(True, is_gated, gate)
        return JoinInfo(terms, "GPU-0", self.arch, str(self.folder), [0], self.files)

    def popen(self, command, environment=(), count_files=NO_COUNTS, **terms):
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        join_info = self.join_info(**terms)
        self.service = self._stack.enter_context(
            closing(Service(folder / preload.SOCKET, join_info, lambda pid: False, count_files))
        )
        errors = self._stack.enter_context((self.folder / "errors").open("w"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        whole = preload.prepare(folder, join_info.config, {**self.environment, **dict(environment)})
        self.process = self._stack.enter_context(
            subprocess.Popen(list(map(str, command)), env=whole, text=True, **pipes)
        )
        self._stack.callback(_end, self.process)
        return self.process

    @property
    def errors(self):
        return (self.folder / "errors").read_text()

    def program(self, name, *arguments):
        return [sys.executable, str(HERE / "programs.py"), name, str(self.cubin), *map(str, arguments)]

    def start(self, name, *arguments, **terms):
        return self.popen(self.program(name, *arguments), **terms)

    def answer(self, *, ask=False):
        if ask:
            print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.errors
        return json.loads(line)

    def finish(self, status=0):
        """Return the program's other lines."""
        self.process.stdin.close()
        out = self.process.stdout.read()
        assert self.process.wait(60) == status, self.errors
        until(lambda: not self.service.pids)
        return [json.loads(line) for line in out.splitlines() if line[:1] in tuple('[{"0123456789') or line == "true"]

    def reserve(self, tier):
        """Split the card statically."""
        self.table["reserved"] = self.table["worst"] = tier

    def announce(self, tier, start_ns, end_ns, hold_ns=0):
        """Announce a span that ends by the clock. Its hold is only in the timetable, where gates do not look."""
        number, hold = int(self.table["num_spans"]), (start_ns, start_ns + hold_ns, start_ns + hold_ns)
        span = (tier, start_ns, end_ns, end_ns, 0, *((number + 1, *hold) if hold_ns else (0, 0, 0, 0)))
        self.table["spans"][number % len(self.table["spans"])], self.table["num_spans"] = span, number + 1

    def cycle(self, tiers, slot_us=500, hold_us=0, worst=None):
        """Announce slots with these tiers in turn, until the test ends. A tier of 0 is an idle slot."""
        is_over, slot_ns = threading.Event(), 1000 * slot_us
        self.table["worst"] = worst or min(max(tiers), self.largest_tier)
        self.epoch_ns = time.monotonic_ns()

        def run():
            slot = 0
            while not is_over.wait(0.002):
                while (start_ns := self.epoch_ns + slot * slot_ns) < time.monotonic_ns() + NOTICE_NS:
                    if tier := tiers[slot % len(tiers)]:
                        self.announce(tier, start_ns, start_ns + slot_ns, 1000 * hold_us)
                    slot, self.table["announced_until_ns"] = slot + 1, start_ns + slot_ns

        (thread := threading.Thread(target=run)).start()
        self._stack.callback(thread.join), self._stack.callback(is_over.set)

    def block(self):
        """Give the radio the whole card."""
        self.announce(self.num_sms, time.monotonic_ns(), time.monotonic_ns() + 600 * 10**9)

    def unblock(self):
        self.table["spans"]["lapse_ns"] = 0

    def claim(self, index=1):
        """Return a process's words in the claims."""
        return self.files.read()[1][index]

    def last_tier(self, index=1):
        """Return the tier beside which a process's last finished work ran."""
        claim = self.claim(index)
        return int(claim["stays"]["tier"][(claim["num_stays"] - 1) % len(claim["stays"])])

    def kernel_runs(self):
        """Return the programs' kernels that the fake card has run."""
        lines = [line.split() for line in (self.folder / "launches").read_text().split("\n")[:-1]]
        return [KernelRun(name, *map(int, numbers)) for name, *numbers in lines if name != "mark"]


@pytest.fixture
def fake_host(tmp_path, lazy_driver):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(lazy_driver), "FAKE_CUDA_LOG": str(tmp_path / "driver.log")}
    environment["FAKE_CUDA_LAUNCHES"] = str(tmp_path / "launches")
    with ExitStack() as stack:
        yield Host(stack, tmp_path, environment, is_real=False)


@pytest.fixture
def real_host(tmp_path):
    with ExitStack() as stack:
        yield Host(stack, tmp_path, dict(os.environ), is_real=True)


@pytest.fixture(params=["fake_host", pytest.param("real_host", marks=pytest.mark.gpu)])
def host(request):
    return request.getfixturevalue(request.param)
