"""One side of the isolation test, as a child of the supervisor's kind."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from cotenant.controller.channel import serve
from cotenant.gc.pairs import create_halves
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.device import Gpu
from cotenant.gpu.shared_memory import map_page

PROBES = Path(__file__).with_name("probes.cu")


def main(channel):
    start = channel.wait()
    with Gpu() as gpu:
        meeting = map_page(gpu, start["page"], writable=True)
        streams = {**create_halves(gpu, start["side"]), 0: gpu.stream}
        library = gpu.load(compile_cubin(PROBES, gpu.info.arch))
        kernel = library.kernel("meet" if start["side"] == "radio" else "occupy", 1024)
        channel.send("ready", tiers=list(streams)[:-1], blocks_per_sm=kernel.blocks_per_sm)

        def enqueue(arguments, stream):
            stream.fill(kernel, meeting, *map(np.uint32, arguments))

        while True:
            request = channel.wait()
            stream = streams[request["tier"]]
            blocks = stream.num_sms * kernel.blocks_per_sm
            if request["type"] == "occupy":
                graph = stream.capture(partial(enqueue, [request["radio_blocks"]]))
                gpu.write(meeting, np.zeros(4, np.uint32))
                graph.launch()
                deadline = time.monotonic() + 5
                while gpu.read(meeting, np.uint32, 1)[0] < blocks and time.monotonic() < deadline:
                    time.sleep(0.001)
            else:
                if request["type"] == "meet":
                    stream.capture(partial(enqueue, [])).launch()
                stream.wait()
            channel.send("done", blocks=blocks, counts=gpu.read(meeting, np.uint32, 4).tolist())


if __name__ == "__main__":
    serve(main)
