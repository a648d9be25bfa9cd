"""Launch cases once each, outside the slot loop, for a profiler: ``ncu python -m experiments.kernels.once CASE...``."""

import sys

from cotenant.gpu.device import Gpu
from experiments.kernels.__main__ import CASES
from inline.verify.suite import run_jobs

if __name__ == "__main__":
    with Gpu() as gpu:
        for name in sys.argv[1:]:
            case = CASES[name]()
            run_jobs(case.pool, case.jobs, gpu)
