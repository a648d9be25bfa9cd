"""The workload behind ``memory`` and ``bursty``."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotenant.base.errors import UnavailableError
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.device import Gpu, Stream
from cotenant.scenarios.scenario import MAX_CELLS, Scenario
from cotenant.scheduler.workload import FLAGS_SYMBOL, SlotWork, Workload, WorkloadSpec
from cotenant.sizer.demand import Kind

SOURCE = Path(__file__).with_name("load.cu")
SLOT_US = 500.0

_THREADS = 512
_MULTIPLIER = 2654435761  # word i of the input is i times this
_MAX_BLOCKS = 2047  # four on each SM of any card
_L2_MULTIPLE = 8
_TUNING_PASSES = 4


@dataclass(frozen=True, slots=True)
class SyntheticOptions:
    """The keys of a scenario's ``synthetic`` block; `docs/inputs.md` explains them."""

    cells: int
    period_slots: int
    read_mb: float
    median_us: float
    median_cells: int
    median_sms: int
    min_cells: int
    min_dwell_ms: float
    max_dwell_ms: float
    notice_ms: float


def read_options(scenario: Scenario, cells: int | None) -> SyntheticOptions:
    section = scenario.root.section("synthetic")
    section.allow_only("cells", "period_slots", "read_mb", "median_us", "median_sms", "swing")
    swing = section.section("swing")
    swing.allow_only("min_cells", "min_dwell_ms", "max_dwell_ms", "notice_ms")
    written = section.integer("cells", 13, range(1, MAX_CELLS + 1))
    cells = cells or written
    fewest = swing.integer("min_cells", 1, range(1, written + 1)) if "swing" in section else cells
    min_dwell_ms = swing.number("min_dwell_ms", 10, 0.5, 60_000)
    return SyntheticOptions(
        cells=cells,
        period_slots=section.integer("period_slots", 1, range(1, 21)),
        read_mb=section.number("read_mb", 17.2, 0.001, 100),
        median_us=section.number("median_us", 350, 0, 100_000),
        median_cells=written,
        median_sms=section.integer("median_sms", 56, range(8, 1025)),
        min_cells=min(fewest, cells),
        min_dwell_ms=min_dwell_ms,
        max_dwell_ms=swing.number("max_dwell_ms", max(1000, min_dwell_ms), min_dwell_ms, 60_000),
        notice_ms=swing.number("notice_ms", 100, 2, 125),
    )


def spec(options: SyntheticOptions, seed: int) -> WorkloadSpec:
    return WorkloadSpec(f"{__name__}:SyntheticWorkload", {"options": asdict(options), "seed": seed})


class SyntheticWorkload(Workload):
    """In every slot with work, each cell reads its bytes from HBM and then does its share of arithmetic."""

    slot_us = SLOT_US
    descriptor_words = 5
    result_bytes = 4 * (1 + _MAX_BLOCKS)
    sources = (SOURCE,)

    def __init__(self, options: dict[str, Any], seed: int) -> None:
        self._options = chosen = SyntheticOptions(**options)
        self._seed = seed
        self._cell_vectors = math.ceil(chosen.read_mb * 1e6 / 16)
        self._ring_cells = 2 * max(chosen.cells, chosen.median_cells)
        self._rounds_per_cell = 0.0
        self.notice_slots = round(chosen.notice_ms * 1000 / SLOT_US)
        shape = f"{chosen.read_mb:g}MB, {chosen.median_cells} take {chosen.median_us:g}us on {chosen.median_sms}"
        self.kinds = (Kind(f"synthetic cell {shape}", chosen.cells),)

    @property
    def period_us(self) -> float:
        return self._options.period_slots * SLOT_US

    def _cell_counts(self) -> Iterator[int]:
        """Swing between the extremes, starting high, with log-uniform dwells."""
        options, rng = self._options, np.random.default_rng(self._seed)
        while True:
            for cells in (options.cells, options.min_cells):
                dwell_ms = math.exp(rng.uniform(math.log(options.min_dwell_ms), math.log(options.max_dwell_ms)))
                yield from repeat(cells, max(1, round(dwell_ms * 1000 / SLOT_US)))

    def _describe(self, cell_counts: Iterator[int]) -> Iterator[SlotWork]:
        first = 0
        for cells in cell_counts:
            if first + cells > self._ring_cells:
                first = 0
            words = (first * self._cell_vectors, cells * self._cell_vectors, round(cells * self._rounds_per_cell))
            yield SlotWork((cells,), np.array(words, np.uint32))
            first += cells

    def slots(self) -> Iterator[SlotWork]:
        period = self._options.period_slots
        return self._describe(0 if slot % period else cells for slot, cells in enumerate(self._cell_counts()))

    def mixed(self, counts: Sequence[int]) -> Iterator[SlotWork]:
        return self._describe(repeat(counts[0]))

    def load(self, gpu: Gpu) -> None:
        cell_bytes = 16 * self._cell_vectors
        self._ring_cells = max(self._ring_cells, math.ceil(_L2_MULTIPLE * gpu.info.l2_bytes / cell_bytes))
        library = gpu.load(compile_cubin(SOURCE, gpu.info.arch, SIGNALS=int(bool(self.flags))))
        if self.flags:
            library.set_pointer(FLAGS_SYMBOL, self.flags)
        self._read, self._arithmetic = (library.kernel(name, _THREADS) for name in ("read_input", "do_arithmetic"))
        self._input = gpu.allocate(self._ring_cells * cell_bytes)
        gpu.stream.fill(library.kernel("make_input", _THREADS), self._input, self._ring_cells * cell_bytes // 4)
        gpu.stream.wait()

    def enqueue(self, stream: Stream, slot: int) -> None:
        stream.fill(self._read, slot, self._input)
        # A grid that does not fill its SMs is spread unevenly over them now and then, and takes twice as long.
        stream.fill(self._arithmetic, slot, np.float32(1))

    def tune(self, gpu_time_us: Callable[[Iterator[SlotWork], int], float]) -> None:
        """Find the amount of arithmetic that brings the median slot time to its target on this GPU."""
        options = self._options

        def median_us(rounds_per_cell: float) -> float:
            self._rounds_per_cell = rounds_per_cell
            return gpu_time_us(self.uniform(0, options.median_cells), options.median_sms)

        if not options.median_us or (reading_us := median_us(0)) >= options.median_us:
            return
        rounds = 100.0
        for _ in range(_TUNING_PASSES):
            rounds *= (options.median_us - reading_us) / max(median_us(rounds) - reading_us, 1.0)
        self._rounds_per_cell = rounds

    def compute(self, work: SlotWork, results: NDArray[np.uint8]) -> None:
        raise UnavailableError("a synthetic load only stresses a GPU, and has no CPU back end")

    def check(self, work: SlotWork, results: NDArray[np.uint8]) -> Counter[str]:
        first, count, rounds = work.descriptor.tolist()
        checksum = _MULTIPLIER * (2 * count * (8 * first + 4 * count - 1)) % 2**32  # of 4 words a vector
        words = results[: self.result_bytes].view(np.uint32)
        is_right = int(words[0]) == checksum and int(words[1:].sum()) == rounds
        return Counter({"synthetic.checked": 1, "wrong": int(not is_right)})
