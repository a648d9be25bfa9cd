"""Time the command line's start: ``python -m experiments.startup OUT.json``."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time

from experiments.parts import entry_point, read_arguments
from experiments.store import write_figures

PARTS = {
    "python": ["-c", "pass"],
    "import": ["-c", "import cotenant"],
    "help": ["-m", "cotenant", "--help"],
    "run-help": ["-m", "cotenant", "run", "--help"],
}
REPEATS = 21


def median_s(arguments: list[str], environment: dict[str, str]) -> float:
    times_s = []
    for _ in range(1 + REPEATS):
        start_s = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, check=True)
        times_s.append(time.perf_counter() - start_s)
    return round(statistics.median(times_s[1:]), 3)


@entry_point
def main() -> None:
    out, parts = read_arguments(__doc__, PARTS)
    with tempfile.TemporaryDirectory() as bytecode:  # the first start leaves it, as pip does when it installs
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        times_s = {part: median_s(PARTS[part], environment) for part in parts}
    machine = {"python": platform.python_version(), "cores": os.cpu_count()}
    write_figures(out, "startup", None, {**machine, "median_s": times_s})
    print(json.dumps(times_s))


if __name__ == "__main__":
    main()
