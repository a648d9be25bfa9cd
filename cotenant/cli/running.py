"""The steps of ``cotenant run``: prepare, calibrate if need be, run, record."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from rich.live import Live

from cotenant.cli import setup
from cotenant.cli.options import Backend
from cotenant.cli.request import Request
from cotenant.controller.door import Door
from cotenant.controller.offline import run_offline
from cotenant.controller.policy import Policy
from cotenant.controller.run import add_baseline, measure_baseline, run_command, run_timed
from cotenant.controller.slots import Length, Records
from cotenant.controller.supervisor import Outcome, Supervisor
from cotenant.errors import InputError, Interrupted
from cotenant.gpu.driver import GpuInfo
from cotenant.modes import Mode, Program
from cotenant.report.monitor import Monitor
from cotenant.report.record import RunRecord
from cotenant.report.statistics import Statistics
from cotenant.report.terminal import OVERLOAD_CAUSES, LiveView
from cotenant.sizer.model import LatencyModel
from cotenant.tenants.engine import read_files
from inline.config.network import Network
from inline.fronthaul.interface import Interface
from inline.receiver import live
from inline.receiver.diagnosis import summarise
from inline.receiver.intake import Intake
from inline.receiver.listener import Listener
from inline.workload import as_configured

_GPU_SECONDS, _CPU_SECONDS = 10.0, 0.1


def _cotenant_options(job: setup.Job, request: Request) -> dict[str, Any]:
    """The scenario's options are for its own built-in co-tenant, and count only if that one is to run."""
    is_replaced = request.command or request.cotenant not in (None, job.scenario.cotenant)
    return {} if is_replaced or request.mode == Mode.RADIO_ONLY else job.scenario.cotenant_options


class _Run:
    def __init__(
        self,
        job: setup.Job,
        request: Request,
        length: Length,
        record: RunRecord,
        statistics: Statistics,
        monitor: Monitor,
    ) -> None:
        self._job, self._request, self._length, self._record, self._statistics = (
            job,
            request,
            length,
            record,
            statistics,
        )
        self._monitor = monitor
        self._view = LiveView(statistics, length, is_received=request.interface is not None)

    def _listening(self) -> None:
        self._view.stage = "Waiting for packets..."
        setup.tell(f"Listening on {self._request.interface}.")

    def _on_slots(self, records: Records, tally: Counter[str]) -> None:
        self._record.add(records)
        known = set(self._statistics.overloads)
        self._statistics.add(records, tally)
        for cause in sorted(set(self._statistics.overloads) - known):
            logging.getLogger("cotenant").warning(f"Overload: {OVERLOAD_CAUSES[cause]}.", extra={"event": "overload"})

    def _live(self, stage: str) -> Live:
        self._view.stage = stage
        return Live(self._view, console=setup.console(stderr=True), transient=True, redirect_stdout=False)

    def on_cpu(self, interrupt: threading.Event) -> Outcome:
        network, interface = self._job.network, self._request.interface
        if interface is None or network is None:
            with self._live("Making the packets..."):
                return Outcome(run_offline(self._job.workload.build(), self._length, self._on_slots, interrupt))
        intake = Intake(network, self._request.ring_depth, has_gpu=False)
        intake.open(None, is_live=True)
        with closing(Listener(intake, interface, self._record.indications)) as listener:
            self._listening()
            with self._live(self._view.stage):
                listener.run_on_cpu(self._length, self._on_slots, interrupt)
            return Outcome(listener.failures())

    def on_gpu(self, gpu: GpuInfo, policy: Policy, program: Program, interrupt: threading.Event) -> Outcome:
        request, workload = self._request, self._job.workload
        if self._job.network and request.backend == Backend.AUTO:
            workload = as_configured(workload)
        if request.interface is not None:
            workload = live.spec(workload, request.interface, request.ring_depth, self._record.indications)
        with self._live(f"Preparing the radio on {gpu.name}..."):
            supervisor = Supervisor(gpu, workload, interrupt, cpu=request.host.cpu, sm_step=request.host.sm_step)
        supervisor.on_listening = self._listening
        with supervisor:
            policy.check_tier(supervisor.tiers, gpu.name)
            model = setup.prepare_for(supervisor, policy.mode, policy.deadline_us)
            outcome = self._share(supervisor, policy, model, program)
        if request.command and request.wants_baseline and not interrupt.is_set():
            setup.tell("Running the command alone, for its baseline.")
            return add_baseline(outcome, request.command, interrupt)
        return outcome

    def _share(self, supervisor: Supervisor, policy: Policy, model: LatencyModel, program: Program) -> Outcome:
        command, length, is_alone = self._request.command, self._length, policy.mode == Mode.RADIO_ONLY
        baseline = None
        if not (command or is_alone or program == Program.NONE):
            options = _cotenant_options(self._job, self._request)
            outputs = {"outputs": str(self._record.outputs)} if "inputs" in options else {}
            with self._live(f"Measuring the {program} alone..."):
                baseline = measure_baseline(supervisor, program, options | outputs)
        admission, host = supervisor.admission(policy, model), self._request.host
        refusal = "its mode is radio-only" if is_alone else None
        self._monitor.follow(supervisor.roster.describe)
        with closing(Door(admission, refusal, status=self._monitor.status, users=host.users, roster=supervisor.roster)):
            if command:  # whose output has the terminal
                return run_command(
                    supervisor,
                    policy,
                    model,
                    length,
                    command,
                    admission,
                    self._on_slots,
                    ends_with_it=not host.is_forever,
                )
            with self._live("Starting..."):
                return run_timed(supervisor, policy, model, length, baseline, self._on_slots, self._view.show_cotenant)


def _choose_gpu(job: setup.Job, request: Request) -> GpuInfo | None:
    name = job.scenario.name
    if job.network is None:
        if request.backend == Backend.CPU:
            raise InputError(f"{name}: a synthetic load only stresses a GPU, so it cannot take --backend cpu")
        if request.interface is not None:
            raise InputError(f"{name}: a synthetic load has no cells, so it cannot take --interface")
        return setup.require_gpu(f"the synthetic load {name}")
    if request.interface is not None:  # what is wrong with either is told before the long preparation
        Interface(request.interface).close()
        Intake(job.network, request.ring_depth, has_gpu=False)
    if request.command:
        return setup.require_gpu("a command as the co-tenant")
    if request.backend == Backend.AUTO and not job.network.uses_gpu:
        setup.tell(f"Using the CPU, because prach_rx_to_gpu and srs_rx_to_gpu leave no channel of {name} on the GPU.")
        return None
    return setup.choose_gpu(request.backend)


def _backend_notes(network: Network) -> Iterator[str]:
    for channel, on_cpu in (
        ("PRACH", [not cell.prach_on_gpu for cell in network.cells]),
        ("SRS", [bool(cell.srs) and not cell.srs_on_gpu for cell in network.cells]),
    ):
        if any(on_cpu):
            where = "" if all(on_cpu) else f" in {sum(on_cpu)} of {len(on_cpu)} cells"
            key = f"{channel.lower()}_rx_to_gpu"
            yield f"{channel} runs on the CPU{where}, outside the deadline figures ({key} is false; see --backend)."


def _received(statistics: Statistics) -> dict[str, Any]:
    """The summary's keys for received packets, of which nothing says what was sent."""
    figures, tally = statistics.figures(), statistics.tally
    counts = {name.removeprefix("fronthaul."): count for name, count in tally.items() if name.startswith("fronthaul.")}
    return {
        "prach": figures["prach"] | {"sent": None, "false": None},
        "srs": figures["srs"] | {"matched": None},
        "wrong": None,
        "fronthaul": summarise(counts, tally),
    }


def execute(job: setup.Job, request: Request, inputs: dict[str, Any]) -> dict[str, Any]:
    """Make the run and its record, and return its summary. ``inputs`` join the record's settings."""
    options = _cotenant_options(job, request)
    if options and job.scenario.cotenant == Program.ENGINE:
        read_files(**options)
    scenario, gpu, is_live = job.scenario, _choose_gpu(job, request), request.interface is not None
    notes = job.notes + list(
        _backend_notes(job.network) if gpu and job.network and request.backend == Backend.AUTO else []
    )
    policy = Policy(request.mode, scenario.deadline_us, scenario.lookahead_slots, request.tier, scenario.always_hold)
    is_endless = is_live or request.command is not None or request.host.is_forever
    length = request.span.length(job.slot_us, None if is_endless else _GPU_SECONDS if gpu else _CPU_SECONDS)
    settings = {
        "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "scenario": scenario.name,
        "cells": job.num_cells,
        "slot_us": job.slot_us,
        "interface": request.interface,
        "sm_step": request.host.sm_step,
        "command": request.command and list(request.command.arguments),
        "cotenant_options": options,
        **inputs,
        **asdict(policy),
        **asdict(length),
        "gpu": gpu and {"name": gpu.name, "num_sms": gpu.num_sms, "cuda_version": gpu.cuda_version},
    }
    statistics = Statistics(policy.deadline_us if gpu else None)
    with (
        setup.interruptible() as interrupt,
        closing(RunRecord(request.out, settings, is_timed=bool(gpu))) as record,
        closing(Monitor(gpu, settings, statistics, record.folder, request.host.metrics)) as monitor,
    ):

        def summarise_run(outcome: Outcome) -> dict[str, Any]:
            late = [] if statistics.holds_deadline else [f"p99.9 is past the deadline of {policy.deadline_us:g} µs"]
            return {
                "scenario": scenario.name,
                "synthetic": job.network is None,
                "backend": "gpu" if gpu else "cpu",
                "gpu": gpu.name if gpu else None,
                "mode": policy.mode if gpu else None,
                "deadline_us": policy.deadline_us,
                **statistics.figures(),
                **(_received(statistics) if is_live else {"fronthaul": None}),
                "cotenant": outcome.cotenant,
                "power": outcome.power,
                "response": outcome.response,
                "loop": outcome.loop,
                "gaps": outcome.gaps,
                "interrupted": interrupt.is_set(),
                "failures": outcome.failures + late,
                "notes": notes,
                "record": str(record.folder),
            }

        record.checkpoint(lambda: summarise_run(Outcome([])))
        for note in notes:
            setup.tell(note)
        run = _Run(job, request, length, record, statistics, monitor)
        outcome = (
            run.on_gpu(gpu, policy, request.cotenant or scenario.cotenant, interrupt) if gpu else run.on_cpu(interrupt)
        )
        if not statistics.slots:
            raise Interrupted("; ".join(["interrupted before the first slot", *outcome.failures]))
        summary = summarise_run(outcome)
        record.finish(summary)
    return summary
