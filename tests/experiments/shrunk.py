"""``shrunk.py EXPERIMENT ARGUMENT...``: the experiment, with ``tiny.yml`` for every scenario and a mock for vLLM.

A ``program.py`` stands in for the experiment's own, and the command in $STAND_IN for those of `unmodified`.
"""

import importlib
import os
import sys
from pathlib import Path

from calibration import forecast
from cotenant.app import job
from experiments import bench, llamas
from tests.shortened import shorten

SERVER = Path(__file__).parents[1] / "cotenant/cli/server.py"

if __name__ == "__main__":
    shorten(fork_children=True)
    read_job = job.read_job
    job.read_job = lambda _, traffic=(), **changes: read_job("tiny.yml", **changes)
    llamas.serve_command = lambda parent, name, port: [
        "sh",
        "-c",
        f'exec "$0" "$1" {port}',
        sys.executable,
        str(SERVER),
    ]
    bench.MEMORY_TIER = 8
    from experiments import llm  # these take the names above as they are imported
    from experiments.programs import joining

    llm.ALONE_S = 0.1
    module = importlib.import_module(f"experiments.{sys.argv.pop(1)}")
    module.LEARNING_SLOTS = 6
    if Path("program.py").exists():
        module.PROGRAM = Path("program.py")
        module.command_of = joining.command_of = lambda *_: [sys.executable, "program.py"]
        joining._ALONE_S = 0.3
        module.JOIN_EVERY_S = module.STAY_S = module.STARTS = 2
    if "most_cells" in module.__name__:  # a busy machine's misses would have it try every count
        module.ALLOWED_MISS_RATE, module.MAX_CELLS, forecast.MAX_CELLS = 1, 2, 1
    if "unmodified" in module.__name__:
        module.build = lambda name, arch: [*os.environ["STAND_IN"].split(), name]
        module._ALONE_S, sys.modules["experiments.unmodified.turns"].PATIENCE_S = 0, 600
    module.main()
