"""The radio's process: it prepares a workload on every tier, then runs what the supervisor asks for."""

import base64
import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice, repeat

import numpy as np

from cotenant import _native
from cotenant.base.channel import Channel, Message, Outbox, serve
from cotenant.base.modes import Mode
from cotenant.gc.pairs import build_for_step
from cotenant.gpu.compiler import build_id
from cotenant.gpu.device import Gpu
from cotenant.gpu.power import PowerSensor
from cotenant.hbm_guard.holds import FLAGS_OFFSET, MAX_WAIT_NS
from cotenant.scheduler.governor import Governor
from cotenant.scheduler.slot_runner import START_IN_NS, Report, SlotRunner, Step
from cotenant.scheduler.slots import PAIRED_DTYPE, RECORD_DTYPE, Countdown, Length, Records, last_relief, response_json
from cotenant.scheduler.timetable import Timetable, TimetableFiles
from cotenant.scheduler.workload import PacketDrivenWorkload, SlotWork, Workload, WorkloadSpec, failures_of
from cotenant.sizer.model import LatencyModel
from cotenant.sizer.policy import DEFAULT_LOOKAHEAD_SLOTS, MAX_LOOKAHEAD_SLOTS, Plan, Policy, plan_together

# A slot's first load comes about 10 µs after its release, which is most of the time that traffic needs to drain.
DRAIN_NS = 2_000
# A hold that runs out while its slot waits behind others makes that slot slower, which can keep the queue full.
_LEASE_DEADLINES = _native.MAX_IN_FLIGHT + 1
_SWEEP_CHECK_EVERY = 8  # a sweep has no idle slots in which Python could catch up
_HEARTBEAT_S = 0.1  # while no packets come. Otherwise, the slots themselves show that the loop is alive.
_BACKLOG = 30_000  # messages; those of about two minutes


def lease_ns(deadline_us: float) -> int:
    return min(round(1000 * _LEASE_DEADLINES * deadline_us), MAX_WAIT_NS - DRAIN_NS)


def _pace(slot_us: float, deadline_us: float, lookahead: int, second_deadline_us: float = 0) -> _native.Pace:
    return _native.Pace(
        slot_ns=round(slot_us * 1000),
        lookahead=lookahead,
        lease_ns=lease_ns(deadline_us),
        drain_ns=DRAIN_NS,
        start_in_ns=START_IN_NS,
        second_lease_ns=lease_ns(second_deadline_us),
    )


def _describe(workload: Workload, sm_step: int) -> Message:
    build = build_for_step(build_id(workload.sources), sm_step)
    return {"kinds": [asdict(kind) for kind in workload.kinds], "build": build}


def _steps(workload: Workload, length: Length) -> Iterator[Step]:
    seconds = workload.second.workload.slots() if workload.second else repeat(None)
    for work, second in zip(length.limit(workload.slots(), SlotWork.has_work), seconds, strict=False):
        yield Step(work, second=second)


class _Radio:
    def __init__(self, channel: Channel, gpu: Gpu, workload: Workload, start: Message) -> None:
        self._channel, self._gpu, self._core = channel, gpu, start["core"]
        self._workload = workload
        self._timetable = timetable = Timetable(gpu, TimetableFiles(**start["files"]), "radio")
        self._sensor = PowerSensor.open(gpu)
        for each in workload.classes:
            each.flags = timetable.holds + FLAGS_OFFSET if start["signals"] else None
            each.load(gpu)
        self._runner = SlotRunner(gpu, timetable, workload, start["sm_step"])
        workload.tune(self._runner.gpu_time_us)
        gc.freeze()  # a full collection over the prepared input would stall the feeding of the loop
        ready = _describe(workload, start["sm_step"]) | {"second": None}
        if second := workload.second:
            own = {"workload": asdict(second.spec), "deadline_us": second.deadline_us}
            ready["second"] = _describe(second.workload, start["sm_step"]) | own
        channel.send("ready", tiers=self._runner.tiers, slot_us=workload.slot_us, **ready)

    def handle(self, request: Message) -> None:
        if request["type"] == "time":
            slots = self._workload.uniform(request["kind"], request["count"])
            self._channel.send("timed", gpu_us=self._runner.gpu_time_us(slots, request["tier"], repeats=3))
        elif request["type"] == "sweep":
            period_us = request["period_us"]
            pace = _pace(period_us, period_us / 2, DEFAULT_LOOKAHEAD_SLOTS)
            steps = self._sweep(request["points"])
            run = partial(self._runner.run, steps, pace, None, self._core, check_every=_SWEEP_CHECK_EVERY)
            self._run(run, period_us, True, False, Counter())
        elif request["type"] == "run":
            workload, policy = self._workload, Policy.from_json(request["policy"])
            plans = self._plans(policy, LatencyModel.from_json(request["model"]))
            sizer, is_governed = plans[0]
            second_sizer = plans[1].sizer.native if workload.second else None
            second_us = workload.second.deadline_us if workload.second else 0.0
            lookahead = max(policy.lookahead_slots, min(workload.notice_slots or 0, MAX_LOOKAHEAD_SLOTS))
            pace = _pace(workload.slot_us, policy.deadline_us, lookahead, second_us)
            length = Length(**request["length"])
            if isinstance(workload, PacketDrivenWorkload):
                run = partial(self._follow, workload, length, pace, sizer.native, second_sizer)
            else:
                steps = _steps(workload, length)
                run = partial(self._runner.run, steps, pace, sizer.native, self._core, second_sizer=second_sizer)
            self._run(run, workload.slot_us, is_governed, policy.mode != Mode.BEAVER, Counter(request["counters"]))

    def _plans(self, policy: Policy, model: LatencyModel) -> list[Plan]:
        classes = [partial(self._plan, policy, model, self._workload)]
        if second := self._workload.second:
            assert model.second
            own = replace(policy, deadline_us=second.deadline_us)
            classes.append(partial(self._plan, own, model.second, second.workload))
        return plan_together(classes)

    def _plan(self, policy: Policy, model: LatencyModel, workload: Workload, is_governed: bool) -> Plan:
        tiers, num_sms = self._runner.tiers, self._gpu.info.num_sms
        plan = policy.plan(model, workload, tiers, num_sms, self._sensor is not None, is_governed)
        return plan._replace(sizer=replace(plan.sizer, least_drift=0)) if workload.may_end_early else plan

    def _follow(
        self,
        workload: PacketDrivenWorkload,
        length: Length,
        pace: _native.Pace,
        sizer: _native.Sizer,
        second_sizer: _native.Sizer | None,
        report: Report,
    ) -> None:
        countdown = Countdown(length)

        def listen() -> int:
            source = workload.listen()
            self._channel.send("listening")
            return source

        def limited(records: Records, counters: Counter[str]) -> bool:
            records = workload.take(records, countdown)
            return report(records, counters) and not countdown.is_over and not workload.is_silent

        self._runner.follow(listen, pace, sizer, self._core, limited, second_sizer)

    def _sweep(self, points: list[Message]) -> Iterator[Step]:
        for point in points:
            for work in islice(self._workload.mixed(point["counts"]), point["repeats"]):
                yield Step(work, point["tier"], point["hold"])

    def _run(
        self, run: Callable[[Report], None], slot_us: float, is_governed: bool, has_response: bool, total: Counter[str]
    ) -> None:
        sent_s, unrecorded, is_packet_driven = time.monotonic(), 0, isinstance(self._workload, PacketDrivenWorkload)
        governor, relief = self._sensor and Governor(self._sensor, is_governed, time.monotonic()), 0.0

        def report(records: Records, counters: Counter[str], *, is_last: bool = False) -> bool:
            nonlocal sent_s, unrecorded, relief
            counters.update(self._workload.drain(is_last=is_last))
            total.update(counters)
            relief = last_relief(records, relief)
            if governor:
                governor.update(time.monotonic())
                self._runner.set_forced_idle(governor.forced_idle * slot_us)
            if len(records) or counters or (is_packet_driven and time.monotonic() - sent_s > _HEARTBEAT_S):
                sent_s = time.monotonic()
                encoded, is_paired = base64.b64encode(records.tobytes()).decode(), records.dtype == PAIRED_DTYPE
                is_posted = outbox.post("slots", records=encoded, is_paired=is_paired, counters=counters)
                unrecorded += 0 if is_posted else len(records)
            return self._channel.receive(0) is None  # only "stop" comes during a run

        with closing(Outbox(self._channel, _BACKLOG)) as outbox:
            run(report)
            outbox.post("draining")
            report(np.zeros(0, RECORD_DTYPE), Counter(), is_last=True)
        failures = failures_of(self._workload, total)
        if unrecorded:
            failures.append(f"{unrecorded:,} slots are not in the figures, as the supervisor was suspended")
        response = response_json(*self._runner.response(), relief) if has_response else None
        figures = {"loop": self._runner.realtime_status, "power": governor and governor.to_json(), "response": response}
        self._channel.send("finished", failures=failures, **figures)


def _main(channel: Channel) -> None:
    start = channel.wait()
    with Gpu() as gpu, closing(WorkloadSpec(**start["workload"]).build()) as workload:
        radio = _Radio(channel, gpu, workload, start)
        while True:
            radio.handle(channel.wait())


if __name__ == "__main__":
    serve(_main)
