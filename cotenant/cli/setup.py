"""From a command's arguments to a workload, a GPU and a latency model."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from calibration.calibrate import calibrate
from calibration.profile import Profile
from cotenant.cli.options import Backend
from cotenant.controller.supervisor import Supervisor
from cotenant.errors import InputError, UnavailableError
from cotenant.gpu.driver import GpuInfo, find_gpu
from cotenant.scenarios import scenario as scenarios
from cotenant.synthetic import workload as synthetic
from cotenant.workload import WorkloadSpec
from inline import workload as radio
from inline.traffic.trace import read_trace


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def tell(text: str) -> None:
    """Say something on standard error, which ``--json`` leaves free."""
    console(stderr=True).print(text, soft_wrap=True)


def require_range(option: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{option} must be from {low:,} to {high:,}, got {value:,}")


@dataclass(frozen=True, slots=True)
class Job:
    """A scenario with the command line's changes, read and checked. No GPU has been touched."""

    scenario: scenarios.Scenario
    workload: WorkloadSpec
    slot_us: float
    num_cells: int
    notes: list[str]


def read_job(
    name: str,
    traffic: Sequence[Path] = (),
    cells: int | None = None,
    deadline_us: float | None = None,
    seed: int = 0,
) -> Job:
    require_range("--cells", cells, 1, scenarios.MAX_CELLS)
    require_range("--deadline-us", deadline_us, *scenarios.DEADLINE_RANGE_US)
    require_range("--seed", seed, 0, 2**63 - 1)
    scenario = scenarios.load(name)
    scenario = replace(scenario, deadline_us=deadline_us or scenario.deadline_us)
    if scenario.kind == "synthetic":
        if traffic:
            raise InputError(f"{name}: a synthetic load has no UEs for --traffic to drive")
        options = synthetic.read_options(scenario, cells)
        return Job(scenario, synthetic.spec(options, seed), synthetic.SLOT_US, options.cells, [])
    network = radio.read_network(scenario, cells)
    slot_us, num_cells = network.cells[0].slot_us, len(network.cells)
    traces = [read_trace(path, slot_us) for path in traffic]
    loads = [load for trace in traces for load in trace.loads]
    if len(loads) > num_cells:
        raise InputError(f"{name}: the traffic is for {len(loads)} cells, not {num_cells}; use --cells")
    notes = network.notes + [note for trace in traces for note in trace.notes]
    return Job(scenario, radio.spec(scenario, cells, loads, seed), slot_us, num_cells, notes)


def require_gpu(needed_by: str) -> GpuInfo:
    try:
        return find_gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{needed_by} needs a GPU, but {error}") from None


def choose_gpu(backend: Backend) -> GpuInfo | None:
    """Return the card, or None for the CPU."""
    if backend != Backend.AUTO:
        return require_gpu("--backend gpu") if backend == Backend.GPU else None
    try:
        return find_gpu()
    except UnavailableError as error:
        tell(f"Using the CPU, because {error}.")
        return None


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Turn Ctrl-C and its kin into an event, so that work on the GPU is always drained."""
    interrupt = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # From a thread, because the handler may have interrupted a wait that holds the event's lock.
    earlier = [signal.signal(number, lambda *_: threading.Thread(target=interrupt.set).start()) for number in numbers]
    try:
        yield interrupt
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


def calibrated_profile(supervisor: Supervisor, deadline_us: float, *, afresh: bool = False) -> Profile:
    """Return this card's profile, after calibrating what it lacks, with a progress bar."""
    profile = Profile.find(supervisor.gpu, supervisor.build)
    kinds = list(range(len(supervisor.kinds))) if afresh else profile.lacking(supervisor.kinds, deadline_us)
    if kinds:
        if not afresh:
            tell(f"{supervisor.gpu.name} has no profile for this work yet.")
        with Progress(console=console(stderr=True)) as bar:
            task = bar.add_task("Calibrating", total=None)
            calibrate(
                supervisor,
                profile,
                kinds,
                deadline_us,
                lambda done, total: bar.update(task, completed=done, total=total),
            )
    return profile
