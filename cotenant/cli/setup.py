"""From a command's arguments to a workload, a GPU and a latency model."""

import math
import pwd
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from calibration.calibrate import calibrate
from calibration.options import SweepOptions
from calibration.profile import Profile
from cotenant.cli.options import Backend
from cotenant.controller.slots import Length
from cotenant.controller.supervisor import Supervisor
from cotenant.errors import InputError, Interrupted, UnavailableError
from cotenant.gc.pairs import STEPS
from cotenant.gpu.driver import GpuInfo, find_gpu
from cotenant.gpu.driver import select_device as select_device
from cotenant.modes import Gate, Mode
from cotenant.scenarios import scenario as scenarios
from cotenant.sizer.model import LatencyModel
from cotenant.synthetic import workload as synthetic
from cotenant.workload import WorkloadSpec
from inline import workload as radio
from inline.config.network import Network
from inline.config.reader import read_network
from inline.receiver.layout import MAX_DEPTH
from inline.traffic.trace import Load, read_trace

MAX_SLOTS = 100_000_000
MAX_SEED = 2**63 - 1


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def tell(text: str) -> None:
    """Say something on standard error, which ``--json`` leaves free."""
    console(stderr=True).print(text, soft_wrap=True)


def require_range(option: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{option} must be from {low:,} to {high:,}, got {value:,}")


def require_depth(ring_depth: int) -> None:
    require_range("--ring-depth", ring_depth, 1, MAX_DEPTH)


def require_step(sm_step: int) -> None:
    if sm_step not in STEPS:
        raise InputError(f"--sm-step must be {' or '.join(map(str, STEPS))}, got {sm_step}")


def read_users(names: Sequence[str] | None) -> list[int]:
    def number(name: str) -> int:
        try:
            return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
        except (KeyError, ValueError):
            raise InputError(f"--allow-user {name}: no such user") from None

    return [number(name) for name in names or ()]


@dataclass(frozen=True, slots=True)
class Span:
    """The options that give a length."""

    slots: int | None
    work_slots: int | None
    seconds: float | None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.slots, self.work_slots, self.seconds)) > 1:
            raise InputError("give only one of --slots, --work-slots and --seconds")
        require_range("--slots", self.slots, 1, MAX_SLOTS)
        require_range("--work-slots", self.work_slots, 1, MAX_SLOTS)
        require_range("--seconds", self.seconds, 0.0005, MAX_SLOTS // 2000)

    def length(self, slot_us: float, default_seconds: float | None) -> Length:
        """With no option and no default, it has no end."""
        if self.slots or self.work_slots:
            return Length(self.slots, self.work_slots)
        seconds = self.seconds or default_seconds
        return Length(math.ceil(round(seconds * 1e6 / slot_us, 6)) if seconds else None)


def read_cells(name: str, cells: int | None) -> Network:
    require_range("--cells", cells, 1, scenarios.MAX_CELLS)
    return read_network(scenarios.load(name), cells)


def read_loads(network: Network, traffic: Sequence[Path]) -> tuple[list[Load], list[str]]:
    """Return the traces' loads, and their notes."""
    traces = [read_trace(path, network.cells[0].slot_us) for path in traffic]
    loads = [load for trace in traces for load in trace.loads]
    if len(loads) > len(network.cells):
        raise InputError(
            f"{network.source}: the traffic is for {len(loads)} cells, not {len(network.cells)}; use --cells"
        )
    return loads, [note for trace in traces for note in trace.notes]


@dataclass(frozen=True, slots=True)
class Job:
    """A scenario with the command line's changes, read and checked. No GPU has been touched.

    A synthetic load has no ``network``. The ``workload`` has every channel on the GPU.
    """

    scenario: scenarios.Scenario
    workload: WorkloadSpec
    slot_us: float
    num_cells: int
    notes: list[str]
    network: Network | None = None


def read_job(
    name: str,
    traffic: Sequence[Path] = (),
    cells: int | None = None,
    deadline_us: float | None = None,
    seed: int = 0,
) -> Job:
    require_range("--cells", cells, 1, scenarios.MAX_CELLS)
    require_range("--deadline-us", deadline_us, *scenarios.DEADLINE_RANGE_US)
    require_range("--seed", seed, 0, MAX_SEED)
    scenario = scenarios.load(name)
    scenario = replace(scenario, deadline_us=deadline_us or scenario.deadline_us)
    if scenario.kind == "synthetic":
        if traffic:
            raise InputError(f"{name}: a synthetic load has no UEs for --traffic to drive")
        options = synthetic.read_options(scenario, cells)
        return Job(scenario, synthetic.spec(options, seed), synthetic.SLOT_US, options.cells, [])
    network = read_network(scenario, cells)
    loads, notes = read_loads(network, traffic)
    workload = radio.spec(scenario, cells, loads, seed)
    return Job(scenario, workload, network.cells[0].slot_us, len(network.cells), network.notes + notes, network)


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


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    with Progress(console=console(stderr=True)) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def calibrated_profile(supervisor: Supervisor, deadline_us: float, *, afresh: SweepOptions | None = None) -> Profile:
    """Return this card's profile, after calibrating what it lacks, or all kinds ``afresh``."""
    profile = Profile.find(supervisor.gpu, supervisor.build)
    kinds = list(range(len(supervisor.kinds))) if afresh else profile.lacking(supervisor.kinds, deadline_us)
    if not kinds:
        return profile
    if cause := not afresh and profile.stale_cause(supervisor.kinds):
        tell(f"The profile of {supervisor.gpu.name} is stale: it was measured with another {cause}.")
    elif not afresh:
        tell(f"{supervisor.gpu.name} has no profile for this work yet.")
    try:
        with progress_bar("Calibrating") as progress:
            calibrate(supervisor, profile, kinds, deadline_us, afresh or SweepOptions(), progress)
    except Interrupted:
        raise Interrupted("calibration was interrupted; the same command goes on from where it was") from None
    return profile


def prepare_for(supervisor: Supervisor, mode: Mode, deadline_us: float) -> LatencyModel:
    """Give the radio the kernels of ``mode``, and return the model that sizes it. Calibration never has flags."""
    if Profile.find(supervisor.gpu, supervisor.build).lacking(supervisor.kinds, deadline_us):
        supervisor.set_signals(False)
    profile = calibrated_profile(supervisor, deadline_us)
    supervisor.set_signals(mode.gate == Gate.FLAG)
    return profile.beaver(supervisor.kinds) if mode == Mode.BEAVER else profile.model(supervisor.kinds)
