"""The steps of ``cotenant run``: prepare, calibrate if need be, run, record."""

import math
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.live import Live

from cotenant.cli import setup
from cotenant.cli.options import Backend
from cotenant.controller.offline import run_offline
from cotenant.controller.policy import Policy
from cotenant.controller.run import check_tier, measure_baseline, run_timed
from cotenant.controller.slots import Length, Records
from cotenant.controller.supervisor import Outcome, Supervisor
from cotenant.errors import InputError, Interrupted
from cotenant.gpu.driver import GpuInfo
from cotenant.modes import Mode, Program
from cotenant.report.record import RunRecord
from cotenant.report.statistics import Statistics
from cotenant.report.terminal import LiveView

MAX_SLOTS = 100_000_000
_GPU_SECONDS, _CPU_SECONDS = 10.0, 0.1


@dataclass(frozen=True, slots=True)
class Request:
    """The options that do not shape the workload."""

    mode: Mode
    backend: Backend
    cotenant: Program | None
    slots: int | None
    work_slots: int | None
    seconds: float | None
    tier: int | None
    out: Path | None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.slots, self.work_slots, self.seconds)) > 1:
            raise InputError("give only one of --slots, --work-slots and --seconds")
        setup.require_range("--slots", self.slots, 1, MAX_SLOTS)
        setup.require_range("--work-slots", self.work_slots, 1, MAX_SLOTS)
        setup.require_range("--seconds", self.seconds, 0.0005, MAX_SLOTS // 2000)
        setup.require_range("--tier", self.tier, 1, 1024)
        if self.tier and self.mode == Mode.UNPROTECTED:
            raise InputError("--tier cannot go with --mode unprotected, which has no partition")

    def length(self, slot_us: float, default_seconds: float) -> Length:
        if self.slots or self.work_slots:
            return Length(self.slots, self.work_slots)
        return Length(math.ceil(round((self.seconds or default_seconds) * 1e6 / slot_us, 6)))


class _Run:
    def __init__(self, job: setup.Job, length: Length, record: RunRecord, statistics: Statistics) -> None:
        self._job, self._length, self._record, self._statistics = job, length, record, statistics
        self._view = LiveView(statistics, length)

    def _on_slots(self, records: Records, tally: Counter[str]) -> None:
        self._record.add(records)
        self._statistics.add(records, tally)

    def _live(self, stage: str) -> Live:
        self._view.stage = stage
        return Live(self._view, console=setup.console(stderr=True), transient=True, redirect_stdout=False)

    def on_cpu(self, interrupt: threading.Event) -> Outcome:
        with self._live("Making the packets..."):
            return Outcome(run_offline(self._job.workload.build(), self._length, self._on_slots, interrupt))

    def on_gpu(self, gpu: GpuInfo, policy: Policy, program: Program, interrupt: threading.Event) -> Outcome:
        with self._live(f"Preparing the radio on {gpu.name}..."):
            supervisor = Supervisor(gpu, self._job.workload, interrupt)
        with supervisor:
            check_tier(supervisor, policy)
            model = setup.calibrated_profile(supervisor, policy.deadline_us).model(supervisor.kinds)
            with self._live(f"Measuring the {program} alone..."):
                baseline = None if policy.mode == Mode.RADIO_ONLY else measure_baseline(supervisor, program)
                self._view.stage = "Starting..."
                return run_timed(
                    supervisor,
                    policy,
                    model,
                    self._length,
                    baseline,
                    self._on_slots,
                    self._view.show_cotenant,
                )


def execute(job: setup.Job, request: Request, inputs: dict[str, Any]) -> dict[str, Any]:
    """Make the run and its record, and return its summary. ``inputs`` join the record's settings."""
    scenario = job.scenario
    is_synthetic = scenario.kind == "synthetic"
    if is_synthetic and request.backend == Backend.CPU:
        raise InputError(f"{scenario.name}: a synthetic load only stresses a GPU, so it cannot take --backend cpu")
    gpu = (
        setup.require_gpu(f"the synthetic load {scenario.name}") if is_synthetic else setup.choose_gpu(request.backend)
    )
    policy = Policy(request.mode, scenario.deadline_us, scenario.lookahead_slots, request.tier, scenario.always_hold)
    length = request.length(job.slot_us, _GPU_SECONDS if gpu else _CPU_SECONDS)
    settings = {
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "scenario": scenario.name,
        "cells": job.num_cells,
        "slot_us": job.slot_us,
        **inputs,
        **asdict(policy),
        **asdict(length),
        "gpu": gpu and {"name": gpu.name, "num_sms": gpu.num_sms, "cuda_version": gpu.cuda_version},
    }
    statistics = Statistics(policy.deadline_us if gpu else None)
    with (
        setup.interruptible() as interrupt,
        closing(RunRecord(request.out, settings, is_timed=bool(gpu))) as record,
    ):
        for note in job.notes:
            setup.tell(note)
        run = _Run(job, length, record, statistics)
        outcome = (
            run.on_gpu(gpu, policy, request.cotenant or scenario.cotenant, interrupt) if gpu else run.on_cpu(interrupt)
        )
        if not statistics.slots:
            raise Interrupted("interrupted before the first slot")
        late = [] if statistics.holds_deadline else [f"p99.9 is past the deadline of {policy.deadline_us:g} µs"]
        summary = {
            "scenario": scenario.name,
            "synthetic": is_synthetic,
            "backend": "gpu" if gpu else "cpu",
            "gpu": gpu.name if gpu else None,
            "mode": policy.mode if gpu else None,
            "deadline_us": policy.deadline_us,
            **statistics.figures(),
            "cotenant": outcome.cotenant,
            "power": outcome.power,
            "interrupted": interrupt.is_set(),
            "failures": outcome.failures + late,
            "notes": job.notes,
            "record": str(record.folder),
        }
        record.finish(summary)
    return summary
