"""A host and its L1s as real processes."""

import fcntl
import json
import os
import signal
import struct
import subprocess
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from cotenant.hbm_guard.holds import TABLE_DTYPE
from cotenant.scheduler.timetable import CLAIMS_OFFSET, TimetableFiles
from tests.hosts import until


class Served:
    """``cotenant serve``, once it has said ``ready``."""

    def __init__(self, stack, cli, *options, ready="Waiting for an L1"):
        self._stack, self.cli, self.said = stack, cli, ""
        self.process = cli.start("serve", "--json", *options)
        stack.callback(self._end, self.process)
        self.await_words(ready)

    @staticmethod
    def _end(process):
        if process.poll() is None:
            process.send_signal(signal.SIGCONT)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)

    def await_words(self, words):
        while words not in (line := self.process.stderr.readline()):
            assert line, self.said
            self.said += line
        return line

    def start(self, *command, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(list(map(str, command)), env=self.cli.environment | environment, text=True, **pipes)
        self._stack.callback(self._end, process)
        return process

    def finish(self, *, stop=True, status=(0, 1)):
        if stop:
            self.process.send_signal(signal.SIGINT)
        done = self.cli.finish(self.process, status)
        self.said += done.stderr
        return done.stdout and json.loads(done.stdout)

    def _open(self, name, mode):
        for file in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if name in os.readlink(file):  # noqa: PTH115
                    return file.open(mode)
        raise AssertionError(f"the host has no {name}")

    def _read(self, name, size):
        with self._open(name, "rb") as stream:
            return stream.read(size)

    @cached_property
    def _files(self):
        """It stays open, since closing any descriptor of the file would end the claim's lock."""
        return TimetableFiles(self._stack.enter_context(self._open("cotenant-timetable", "r+b")).fileno(), -1)

    def claim(self, tier, busy_until_ns=0):
        """As a co-tenant does."""
        fcntl.lockf(self._files.host, fcntl.LOCK_EX, 1, 0)
        os.pwrite(self._files.host, struct.pack("5q", tier, busy_until_ns, 0, 750, 1000), CLAIMS_OFFSET)

    def timetable(self):
        return self._files.read()[0]

    def limits(self):
        return self.timetable()[["reserved", "worst"]].item()

    def spans(self):
        table = self.timetable()
        return table["spans"][: table["num_spans"]]

    def holds(self):
        return np.frombuffer(self._read("fake-device", TABLE_DTYPE.itemsize), TABLE_DTYPE)[0]

    def status(self):
        return self.cli.json("status")

    def await_event(self, kind, count=1):
        until(lambda: self.status()["events"]["counts"].get(kind, 0) >= count)


class Puppet:
    """`puppet.c`. A call gives its number, or else its error."""

    def __init__(self, process):
        self.process = process

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        return int(answer) if answer.isdecimal() else answer

    def slot(self, *counts):
        """Run one at once, and return its tier."""
        number = self("announce", 0, *counts)
        tier = self("begin", number)
        assert (self("end_hold", number), self("end", number), self("done", number)) == (0, 0, 1)
        return tier
