"""Count the slots that a program's start and exit cost: ``python -m experiments.programs.starts OUT.json [PART...]``.

Each part starts a short program 20 times beside ``site``, with so many connections to the GPU. Every second one is
stopped by a signal. It needs nvcc.
"""

import signal
import subprocess
import tempfile
import time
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
from experiments.programs.process import EXEC, command_of
from experiments.store import Figures, Runs, measure_parts

STARTS = 20
_CONNECTIONS = {"4": (4, 2), "2": (2, 1), "1": (1, 1)}  # for kernels, and for copies
_SIGNALLED = [128 + signal.SIGINT, 128 + signal.SIGTERM]
_AFTER_S = 0.1  # the driver finishes an exit after the process has gone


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


def come_and_go(bench: Bench, command: list[str], connections: int, copy_connections: int) -> Figures:
    counts = [f"CUDA_DEVICE_MAX_CONNECTIONS={connections}", f"CUDA_DEVICE_MAX_COPY_CONNECTIONS={copy_connections}"]

    def work(_: object) -> None:
        for number in range(STARTS):
            _stay(["env", *counts, *EXEC, *command], bool(number % 2))
            time.sleep(_AFTER_S)

    run = beside(bench, Policy(Mode.FULL, bench.deadline_us), work, lambda: "run")
    return {"starts": STARTS, "radio": run["radio"]["run"], "failures": run["failures"]}


def starts(part: str) -> Runs:
    with open_bench(read_job("site"), 0) as bench, tempfile.TemporaryDirectory() as folder:
        command = command_of("launches", Path(folder), bench.supervisor.gpu.arch)
        yield "site", come_and_go(bench, command, *_CONNECTIONS[part])


@entry_point
def main() -> None:
    out, parts = read_arguments(__doc__, _CONNECTIONS)
    measure_parts(out, {name: partial(starts, name) for name in parts})


if __name__ == "__main__":
    main()
