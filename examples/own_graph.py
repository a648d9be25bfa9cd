"""Protect your own CUDA graph beside a co-tenant that floods HBM. It needs a GPU.

python examples/own_graph.py
"""

import itertools
import sys

import numpy as np
from cuda.core import Device, LaunchConfig, Program, ProgramOptions, Stream, launch

import cotenant

KERNELS = """
extern "C" __global__ void add_cells(const uint4* input, unsigned cell_vectors, const unsigned* cells,
                                     const unsigned* number, unsigned* total) {
    input += *number % 2 * 16 * cell_vectors;  // the input is a ring, larger than L2
    unsigned sum = 0;
    #pragma unroll 4
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < *cells * cell_vectors; i += gridDim.x * blockDim.x)
        sum += (input[i].x & 1) + (input[i].y & 1) + (input[i].z & 1) + (input[i].w & 1);
    sum = __reduce_add_sync(~0u, sum);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
extern "C" __global__ void hand_over(unsigned* total, unsigned** results) { **results = atomicExch(total, 0); }
"""


class Cells(cotenant.Workload):
    """In each uplink slot, every active cell's samples are read once."""

    result_bytes = 4

    def __init__(self, cell_bytes: int) -> None:
        device = Device()
        device.set_current()
        module = Program(KERNELS, "c++", ProgramOptions(arch=f"sm_{device.arch}")).compile("cubin")
        self.add_cells, self.hand_over = module.get_kernel("add_cells"), module.get_kernel("hand_over")
        self.kinds, self.cell_bytes = {"cell": 16}, cell_bytes
        stream = device.create_stream()
        self.input = device.allocate(32 * cell_bytes, stream=stream)
        self.totals = [device.allocate(4, stream=stream) for _ in range(3)]  # one for each lane
        self.input.fill(1, stream=stream)
        for total in self.totals:
            total.fill(0, stream=stream)
        stream.sync()

    def launch(self, slot: cotenant.Slot) -> None:
        stream, vectors = Stream.from_handle(slot.stream), np.uint32(self.cell_bytes // 16)
        grid, total = LaunchConfig(grid=2 * slot.num_sms, block=1024), self.totals[slot.lane]
        launch(stream, grid, self.add_cells, self.input, vectors, slot.counts, slot.number, total)
        slot.end_hold()
        launch(stream, LaunchConfig(grid=1, block=1), self.hand_over, total, slot.results)

    def schedule(self):
        return itertools.cycle([[0], [0], [0], [8], [16]])  # DDDSU

    def check(self, number, counts, results) -> bool:
        return results.cast("I")[0] == counts[0] * self.cell_bytes // 4


if __name__ == "__main__":
    scenario = cotenant.Scenario(Cells, arguments={"cell_bytes": 8 << 20}, deadline_us=500)
    try:
        with cotenant.Host(scenario) as host:
            results = host.run("flooder", slots=10_000)
    except cotenant.CotenantError as error:
        sys.exit(str(error))
    print(f"p99.9 was {results.latency_us.p999} µs, with {results.misses} misses; slots by SMs: {results.tiers}")
    print(f"The flooder kept {results.retained:.0%} of its speed.")
    sys.exit("; ".join(results.failures) or None)
