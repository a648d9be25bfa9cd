"""Launch a built-in co-tenant's step again and again: on the whole GPU, or wherever the timetable leaves room."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cotenant import _native
from cotenant.gpu.device import WAIT_TIMEOUT_S, Event, Gpu, Kernel, Stream, as_arrays
from cotenant.gpu.driver import CudaError
from cotenant.scheduler.timetable import Timetable
from cotenant.tenants.marker import compile_marker
from cotenant.tenants.program import BuiltIn

_STEPS_IN_FLIGHT = 2  # one runs while the host launches the next
_RUN_NS = 5_000_000  # between two looks at the host's requests
_TIMEOUT_NS = round(1e9 * WAIT_TIMEOUT_S)


class WholeCardStepper:
    """Replays the step as a graph. ``last_step_ns`` is when the last of its ``steps`` ended."""

    tier_word = tier_changes = 0

    def __init__(self, gpu: Gpu) -> None:
        self._stream, self.num_sms = gpu.stream, gpu.info.num_sms
        self._events = deque(gpu.stream.event() for _ in range(_STEPS_IN_FLIGHT))
        self._in_flight: deque[Event] = deque()
        self.steps, self.last_step_ns = 0, time.monotonic_ns()

    def load(self, program: BuiltIn) -> None:
        self._graph = self._stream.capture(program.enqueue)

    def run(self) -> None:
        """Launch one step, once the queue has room."""
        if len(self._in_flight) == _STEPS_IN_FLIGHT:
            self._finish_oldest()
        self._graph.launch()
        self._events.rotate()
        self._events[0].record()
        self._in_flight.append(self._events[0])

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._in_flight.popleft().wait()
        self.steps, self.last_step_ns = self.steps + 1, time.monotonic_ns()


@dataclass(frozen=True, slots=True)
class _Recorder(Stream):
    """A stream whose launches become the step of a `Repeater`."""

    repeater: _native.Repeater

    def launch(self, kernel: Kernel, num_blocks: int, *arguments: int | np.generic) -> None:
        shape = (num_blocks, kernel.num_threads, kernel.shared_bytes, kernel.blocks_per_sm)
        self.repeater.add(kernel.handle, kernel.ranged, *shape, [each.tobytes() for each in as_arrays(arguments)])


@contextmanager
def _as_cuda_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CudaError(f"work on the GPU failed: {error}") from None


class DispatchedStepper:
    """Gives the step's launches to the timeline that a command's go through too. A step counts once it is issued."""

    def __init__(self, gpu: Gpu, timetable: Timetable, sm_step: int, *, is_gated: bool) -> None:
        shared = (timetable.spans, timetable.claims, timetable.holds)
        with _as_cuda_error():
            self._repeater = _native.Repeater(*shared, compile_marker(gpu.info.arch), sm_step, is_gated)
        self._stream, self.tier_word = gpu.stream, self._repeater.tier_word
        self._note_progress()

    def load(self, program: BuiltIn) -> None:
        stream = self._stream
        program.enqueue(_Recorder(stream.gpu, stream.handle, stream.context, stream.num_sms, self._repeater))

    def run(self) -> None:
        """Keep the GPU busy for a few milliseconds."""
        with _as_cuda_error():
            self._repeater.run(_RUN_NS, False)
        self._note_progress()

    def drain(self) -> None:
        """Finish the step that has begun."""
        with _as_cuda_error():
            self._repeater.run(_TIMEOUT_NS, True)
            if not self._repeater.drain(_TIMEOUT_NS):
                raise CudaError(f"the GPU did not finish its work within {WAIT_TIMEOUT_S:g} s")

    def _note_progress(self) -> None:
        repeater = self._repeater
        self.steps, self.last_step_ns, self.tier_changes = repeater.steps, repeater.last_step_ns, repeater.tier_changes
        self.num_sms = self._stream.num_sms - repeater.tier
