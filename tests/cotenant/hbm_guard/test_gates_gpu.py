from pathlib import Path

import numpy as np
import pytest

from cotenant.base.modes import Gate, Precision
from cotenant.engine.ladder import VARIANTS, Ladder, Product
from cotenant.engine.linear import VALUE_TYPES, from_tiles
from cotenant.engine.resources import Pool
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.gated import Gates, load
from cotenant.hbm_guard.holds import FLAGS_OFFSET, MAX_WAIT_NS, TABLE_DTYPE, TIER_SHIFT
from cotenant.tenants.engine import BATCH, WIDTH, Engine
from cotenant.tenants.flooder import Flooder
from cotenant.tenants.fma import Fma

pytestmark = pytest.mark.gpu

KERNELS = Path(__file__).with_name("kernels.cu")


class Holds:
    """A table that the test writes."""

    def __init__(self, gpu):
        self.gpu, self.address = gpu, gpu.upload(np.zeros(1, TABLE_DTYPE))
        self._clock, self._time = load(gpu, KERNELS, None).kernel("pass_gate", 1), gpu.allocate(8)

    def time_ns(self, kernel=None):
        self.gpu.stream.launch(kernel or self._clock, 1, self._time)
        self.gpu.stream.wait()
        return int(self.gpu.read(self._time, np.uint64, 1)[0])

    def publish(self, spans, released=0, expired=0):
        table = np.zeros(1, TABLE_DTYPE)
        table["published"], table["released"], table["trust_ns"] = len(spans), released, 200_000
        table["expired"] = expired
        for number, (start_ns, lease_ns, tier) in enumerate(spans, 1):
            table["holds"][0, number] = (start_ns, lease_ns, tier << TIER_SHIFT | min(lease_ns // 2, MAX_WAIT_NS))
        self.gpu.write(self.address, table)

    def flicker(self):
        now = self.time_ns()
        self.publish([(now + 300_000 * n, 150_000, 8) for n in range(1, 31)])


@pytest.fixture
def holds(gpu):
    return Holds(gpu)


@pytest.fixture
def half(gpu):
    return create_partitions(gpu, "cotenant")[8]


@pytest.mark.parametrize("ended", [{"released": 2, "expired": 1}, {"expired": 2}])
def test_a_loop_does_not_turn_during_unreleased_holds(gpu, holds, half, ended):
    kernel, count = load(gpu, KERNELS, Gates(holds.address)).kernel("log_turns", 1), 40_000
    times = gpu.allocate(8 * count)
    graph = half.capture(lambda stream: stream.launch(kernel, 1, times, np.uint32(count)))
    starts = holds.time_ns() + 20_000_000 + 2_000_000 * np.arange(5)
    holds.publish([(start, 1_000_000, 8) for start in starts], **ended)
    graph.launch()
    half.wait()
    seen = gpu.read(times, np.int64, count)

    def turns(begin_ns, end_ns):
        return [bool(((seen > start + begin_ns) & (seen < start + end_ns)).any()) for start in starts]

    assert turns(20_000, 1_000_000) == [True, True, False, False, False]
    assert turns(1_000_000, 2_000_000) == [True] * 5  # a lease runs out


def test_a_gate_gives_up_on_a_hold_that_never_ends(gpu, holds):
    kernel = load(gpu, KERNELS, Gates(holds.address)).kernel("pass_gate", 1)
    start = holds.time_ns()
    holds.publish([(start, 2_000_000_000, 8)])
    before = holds.time_ns()
    assert before + MAX_WAIT_NS <= holds.time_ns(kernel) < start + 2_000_000_000


@pytest.mark.parametrize("tiers", [[16], [8, 16], [16, 8]], ids=str)
def test_a_gate_does_not_wait_on_the_sms_of_any_open_hold(gpu, holds, tiers):
    word, times = gpu.allocate(4), gpu.allocate(16)
    plain, gated = (
        load(gpu, KERNELS, table and Gates(table, tier_word=word)).kernel("pass_gate", 1)
        for table in (None, holds.address)
    )

    def enqueue(stream):
        stream.launch(plain, 1, times)
        stream.launch(gated, 1, times + 8)

    graph = gpu.stream.capture(enqueue)
    holds.publish([(holds.time_ns(), 2_000_000_000, tier) for tier in tiers])
    waits = []
    for tier in (0, 16, 8, 24):  # a kernel that passed the holds leaves them in force for the next
        gpu.write(word, np.array([tier], np.uint32))
        graph.launch()
        gpu.stream.wait()
        before, after = gpu.read(times, np.int64, 2)
        waits.append(after - before >= MAX_WAIT_NS)
    assert waits == [False, True, False, True]


def test_divergent_code_is_bit_identical_when_gated(gpu, holds, half):
    count, threads = 1 << 22, 4096 * 256
    values = gpu.upload(np.random.default_rng(0).standard_normal(count, np.float32))
    outputs = []
    for table in (None, holds.address):
        kernel, output = (
            load(gpu, KERNELS, table and Gates(table)).kernel("ragged", 256),
            gpu.upload(np.zeros(threads, np.float32)),
        )
        holds.flicker()
        half.launch(kernel, threads // 256, values, np.uint32(count), output)
        half.wait()
        outputs.append(gpu.read(output, np.uint32, threads))
    assert np.count_nonzero(outputs[0]) > 0.79 * threads
    assert np.array_equal(*outputs)


@pytest.mark.parametrize("program", [Engine, Flooder, Fma])
def test_built_in_cotenants_are_bit_identical_when_gated(gpu, holds, half, program):
    plain, gated = program(gpu, None), program(gpu, Gates(holds.address))
    plain.enqueue(gpu.stream)
    gated.prepare(half)
    holds.flicker()
    gated.enqueue(half)
    half.wait(), gpu.stream.wait()
    assert np.isfinite(plain.output()).all()
    assert len(np.unique(plain.output())) > 1000
    assert plain.output().tobytes() == gated.output().tobytes()


def test_a_flag_gate_waits_only_while_its_flag_is_set(gpu, holds):
    flag, count = holds.address + FLAGS_OFFSET, 20
    kernel, times = load(gpu, KERNELS, Gates(holds.address, Gate.FLAG)).kernel("log_turns", 1), gpu.allocate(8 * count)
    waits = []
    for value in (0, 1):
        gpu.write(flag, np.array([value], np.uint32))
        gpu.stream.launch(kernel, 1, times, np.uint32(count))
        gpu.stream.wait()  # which a gate that never gave up would not allow
        waits.append(np.median(np.diff(gpu.read(times, np.int64, count))) >= MAX_WAIT_NS)
    assert waits == [False, True]


@pytest.mark.parametrize("precision", Precision)
def test_every_rung_is_bit_identical_with_either_gate(gpu, holds, half, precision):
    pool = Pool(gpu)
    flag, plain = holds.address + FLAGS_OFFSET, Ladder(gpu, pool, precision)
    gated = [Ladder(gpu, pool, precision, Gates(holds.address, gate)) for gate in Gate]
    layer, x = plain.random_layer(4224, 2176, 0), plain.random(333 * 4224, plain.value_bytes, 0, 1)
    for variant in VARIANTS[precision]:
        rows, outputs = 333 if variant.rows > 32 else 37, []
        for ladder in (plain, *gated):
            y = pool.allocate(rows * layer.outputs * plain.value_bytes)
            holds.flicker()
            ladder.launch(half, variant, Product(layer, x, y, rows, True))
            for value in (1, 0, 1, 0):
                gpu.write(flag, np.array([value], np.uint32))
            half.wait()
            outputs.append(gpu.read(y, VALUE_TYPES[precision], rows * layer.outputs))
        assert len(np.unique(outputs[0])) > 1000
        assert outputs[0].tobytes() == outputs[1].tobytes() == outputs[2].tobytes(), variant


@pytest.mark.concurrent
def test_the_default_engine_agrees_with_numpy(gpu):
    """In the last layer, of which the first outputs are enough: they take all the inputs."""
    engine = Engine(gpu, None)
    engine.enqueue(gpu.stream)
    gpu.stream.wait()
    last = engine.network.batches[0][-1]
    x = gpu.read(last.x, np.float16, BATCH * WIDTH).reshape(BATCH, WIDTH).astype(np.float64)
    weights = from_tiles(gpu.read(last.layer.weights, np.float16, 256 * WIDTH), WIDTH)
    expected = x @ weights + gpu.read(last.layer.bias, np.float32, 256)
    assert np.linalg.norm(engine.output()[:, :256] - expected) < 1e-3 * np.linalg.norm(expected)
