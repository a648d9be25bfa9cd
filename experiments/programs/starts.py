"""Count the slots that a program's start and exit cost: ``python -m experiments.programs.starts OUT.json [PART...]``.

Each part starts a short program 20 times beside ``site``, with so many connections to the GPU. Every second one is
stopped by a signal. It does so again while another job keeps the card busy. It needs nvcc.
"""

import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import takewhile
from pathlib import Path

from cotenant.app.job import read_job
from cotenant.base.errors import CotenantError
from cotenant.base.modes import Mode
from cotenant.sizer.policy import Policy
from experiments.bench import Bench, open_bench
from experiments.beside import beside
from experiments.parts import entry_point, read_arguments
from experiments.programs.process import EXEC, Program, command_of
from experiments.store import Figures, Runs, measure_parts

STARTS = 20
_CONNECTIONS = {"4": (4, 2), "2": (2, 1), "1": (1, 1)}  # for kernels, and for copies
_SIGNALLED = [128 + signal.SIGINT, 128 + signal.SIGTERM]
_AFTER_S = 0.1  # the driver finishes an exit after the process has gone
_UNTIL_STOPPED_S = 3600


def _stay(command: list[str], is_stopped: bool) -> None:
    """Run a program for a round or two."""
    arguments = [*command, "60" if is_stopped else "0"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        # Under `exec --json`, the rounds come on standard error.
        output = "".join(takewhile(lambda line: "steps/s" not in line, process.stderr))
        if is_stopped:
            process.terminate()
        output += process.stderr.read()
    if process.returncode not in (_SIGNALLED if is_stopped else [0]):
        raise CotenantError(f"the program ended with status {process.returncode}:\n{output}")


def come_and_go(bench: Bench, command: list[str], other_job: Callable[[], Program] | None) -> Figures:
    """Return the radio's figures while ``command`` is run again and again, without the other job's start and exit."""
    phase = ["between"]

    def work(_: object) -> None:
        with ExitStack() as stack:
            if other_job:
                job = stack.enter_context(closing(other_job()))
                job.await_first_round()
                job.resume()
            phase[0] = "run"
            time.sleep(_AFTER_S)
            for number in range(STARTS):
                _stay(command, bool(number % 2))
                time.sleep(_AFTER_S)
            phase[0] = "between"
            time.sleep(_AFTER_S)
            if other_job and not job.is_running:
                raise CotenantError("the other job ended early")

    run = beside(bench, Policy(Mode.FULL, bench.deadline_us), work, lambda: phase[0])
    return {"starts": STARTS, "radio": run["radio"]["run"], "failures": run["failures"]}


def starts(part: str) -> Runs:
    connections, copy_connections = _CONNECTIONS[part]
    counts = [f"CUDA_DEVICE_MAX_CONNECTIONS={connections}", f"CUDA_DEVICE_MAX_COPY_CONNECTIONS={copy_connections}"]
    with open_bench(read_job("site"), 0) as bench, tempfile.TemporaryDirectory() as folder:
        short, long = (
            ["env", *counts, *EXEC, *command_of(name, Path(folder), bench.supervisor.gpu.arch)]
            for name in ("launches", "nvcc")
        )
        yield "site", come_and_go(bench, short, None)
        other_job = partial(Program, "nvcc", long, _UNTIL_STOPPED_S, Path(folder, "other.log"))
        yield "site, with another job", come_and_go(bench, short, other_job)


@entry_point
def main() -> None:
    out, parts = read_arguments(__doc__, _CONNECTIONS)
    measure_parts(out, {name: partial(starts, name) for name in parts})


if __name__ == "__main__":
    main()
