"""A host on the fake card that runs until the test has done with it."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

from cotenant.scheduler.timetable import TimetableFiles
from tests.hosts import until
from tests.support import children

ALONE = ("--cotenant", "none")


class Host:
    def __init__(self, cli, process):
        self.cli, self.process, self.said, self.summary = cli, process, "", {}

    def events(self):
        return self.cli.json("status")["events"]["counts"]

    def await_event(self, kind, count=1):
        until(lambda: self.events().get(kind, 0) >= count)

    def run_on(self, slots=200):
        """Return the last slot that ran, after so many more."""
        self.cli.wait_for_slots(self.process, "record", len(self.cli.slots("record")) + slots)
        return [slot for slot in self.cli.slots("record") if slot["status"] == "done"][-1]

    def kill(self, module, number=signal.SIGKILL):
        os.kill(children(self.process)[module], number)

    def claims(self):
        files = Path(f"/proc/{self.process.pid}/fd").iterdir()
        with next(path for path in files if "cotenant-timetable" in str(path.resolve())).open("rb") as stream:
            return TimetableFiles(stream.fileno(), -1).read()[1]

    def lose_context(self):
        with (self.cli.folder / "fault").open("a") as faults:
            faults.write("x")

    def mps_pipes(self):
        (folder,) = self.cli.folder.glob("cotenant-mps-*")
        return folder

    @property
    def failures(self):
        return [each for each in self.summary["failures"] if "deadline" not in each]


@contextmanager
def hosting(cli, scenario, *options):
    host = Host(cli, cli.start("run", scenario, "--forever", "--out", "record", "--json", *options))
    try:
        cli.wait_for_slots(host.process, "record", 200)
        yield host
    finally:
        host.process.terminate()
        out, host.said = host.process.communicate(timeout=200)
    host.summary = json.loads(out)
