"""The engine as a co-tenant. Each step serves all its samples once."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.base.errors import InputError
from cotenant.base.modes import Precision, Rung
from cotenant.base.textfile import reading
from cotenant.engine.engine import check_samples
from cotenant.engine.ladder import Ladder
from cotenant.engine.layers import Entry
from cotenant.engine.linear import upload
from cotenant.engine.network import Network
from cotenant.engine.resources import Pool
from cotenant.engine.weights import read_head, scan
from cotenant.gpu.device import Gpu, Stream
from cotenant.gpu.gated import Gates
from cotenant.tenants.program import BuiltIn

BATCH = 16
WIDTH, NUM_LAYERS = 16_384, 8
MAX_PRODUCTS = 4096  # in a step, which is one graph on every tier


def read_files(
    weights: str | None = None, inputs: str | None = None, batch: int = BATCH, precision: str = Precision.FP16, **_: str
) -> tuple[list[Entry], NDArray[Any] | None]:
    """Check the weight and input files among `Engine`'s options, with no GPU. Return their layers and samples."""
    entries = scan(Path(weights)) if weights else []
    if not inputs:
        return entries, None
    if read_head(Path(inputs), 6) != np.lib.format.MAGIC_PREFIX:
        raise InputError(f"{inputs}: wrong magic: the inputs must be a .npy file, as numpy.save writes")
    with reading(Path(inputs)):
        try:
            values = np.load(inputs, mmap_mode="r")
        except Exception as error:  # its header goes through Python's tokeniser and parser
            raise InputError(f"{inputs}: wrong size or header for a .npy file of numbers: {error}") from None
    most = MAX_PRODUCTS // (len(entries) or NUM_LAYERS) * batch
    if values.ndim == 2 and len(values) > most:
        raise InputError(f"{inputs}: this model can take {most:,} samples at batch {batch}, not {len(values):,}")
    return entries, check_samples(inputs, values, entries[0].inputs if entries else WIDTH, Precision(precision))


class Engine(BuiltIn):
    """Runs a model. By default that has 8 seeded layers of 16,384 by 16,384 (4.3 GB in FP16), and a seeded batch."""

    unit = "samples/s"

    def __init__(
        self,
        gpu: Gpu,
        gates: Gates | None,
        weights: str | None = None,
        inputs: str | None = None,
        batch: int = BATCH,
        precision: str = Precision.FP16,
        kernel: str = Rung.AUTO,
    ) -> None:
        entries, samples = read_files(weights, inputs, batch, precision)
        ladder = Ladder(gpu, Pool(gpu), Precision(precision), gates)
        layers = [upload(ladder.pool, entry, ladder.precision) for entry in entries]
        layers = layers or [ladder.random_layer(WIDTH, WIDTH, seed) for seed in range(NUM_LAYERS)]
        num_inputs, num_outputs = (entries[0].inputs, entries[-1].outputs) if entries else (WIDTH, WIDTH)
        if samples is None:
            samples = 2 * np.random.default_rng(0).random((batch, num_inputs), np.float32) - 1
        self.network = Network(ladder, layers, num_outputs, Rung(kernel))
        self.network.feed(samples, min(batch, len(samples)))
        self.units_per_step = float(len(samples))

    def prepare(self, stream: Stream) -> None:
        self.network.prepare(stream)

    def enqueue(self, stream: Stream) -> None:
        self.network.enqueue(stream)

    def output(self) -> NDArray[np.float32]:
        return self.network.output()
