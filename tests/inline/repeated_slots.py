"""Runs small slots through the slot loop, on our kernels and on the baseline. It fails if one is wrong."""

import json

import numpy as np

from cotenant.gpu.device import Gpu
from experiments.kernels import cases
from experiments.kernels.baseline import Baseline
from experiments.kernels.bench import Bench
from inline.kernels import RadioKernels

if __name__ == "__main__":
    table, figures = cases.full_slot("typical", 1).table(), {}
    with Gpu() as gpu:
        ours = Bench(gpu, table, RadioKernels)
        occasions, soundings = table.select_all()
        for name, selection in (("both", [occasions, soundings]), ("srs", [np.zeros(0, np.intp), soundings[3:]])):
            ours.select(selection)
            figures[name] = ours.time(8, 2, held=True)
        figures["baseline"] = Bench(gpu, table, Baseline).time(8, 2)
    print(json.dumps(figures))
