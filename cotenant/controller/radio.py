"""The radio's process: it prepares a workload on every tier, then runs what the supervisor asks for."""

import base64
import gc
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

from cotenant import _native
from cotenant.controller.channel import Channel, Message, serve
from cotenant.controller.governor import Governor
from cotenant.controller.lanes import MAX_NOTICE_SLOTS, Lanes, Step
from cotenant.controller.policy import DEFAULT_LOOKAHEAD_SLOTS, Policy
from cotenant.controller.slots import Length, Records
from cotenant.controller.timetable import Timetable, TimetableFiles
from cotenant.gpu.compiler import build_id
from cotenant.gpu.device import Gpu
from cotenant.gpu.power import PowerSensor
from cotenant.hbm_guard.holds import MAX_WAIT_NS
from cotenant.sizer.model import LatencyModel
from cotenant.workload import WorkloadSpec

# A slot's first load comes about 10 µs after its release, which is most of the time that traffic needs to drain.
DRAIN_NS = 2_000
START_IN_NS = 50_000_000


def _pace(slot_us: float, deadline_us: float, lookahead: int, notice: int | None, floor: int) -> _native.Pace:
    return _native.Pace(
        slot_ns=round(slot_us * 1000),
        lookahead=lookahead,
        notice=min(max(notice or 0, lookahead), MAX_NOTICE_SLOTS),
        floor=floor,
        lease_ns=min(round(2000 * deadline_us), MAX_WAIT_NS - DRAIN_NS),
        drain_ns=DRAIN_NS,
        start_in_ns=START_IN_NS,
    )


class _Radio:
    def __init__(self, channel: Channel, gpu: Gpu, start: Message) -> None:
        self._channel, self._gpu, self._core = channel, gpu, start["core"]
        self._workload = workload = WorkloadSpec(**start["workload"]).build()
        timetable = Timetable(gpu, TimetableFiles(**start["files"]), "radio")
        self._sensor = PowerSensor.open(gpu)
        workload.load(gpu)
        self._lanes = Lanes(gpu, timetable, workload)
        workload.tune(self._lanes.gpu_time_us)
        gc.freeze()  # a full collection over the prepared input would stall the feeding of the loop
        kinds = [asdict(kind) for kind in workload.kinds]
        channel.send("ready", tiers=self._lanes.tiers, kinds=kinds, build=build_id(workload.sources))

    def handle(self, request: Message) -> None:
        if request["type"] == "time":
            slots = self._workload.uniform(request["kind"], request["count"])
            self._channel.send("timed", gpu_us=self._lanes.gpu_time_us(slots, request["tier"], repeats=3))
        elif request["type"] == "sweep":
            period_us = request["period_us"]
            pace = _pace(period_us, period_us / 2, DEFAULT_LOOKAHEAD_SLOTS, MAX_NOTICE_SLOTS, 0)
            self._run(self._sweep(request["points"]), period_us, pace, None, is_governed=True)
        elif request["type"] == "run":
            workload, policy = self._workload, Policy.from_json(request["policy"])
            model, total_sms = LatencyModel.from_json(request["model"]), self._gpu.info.num_sms
            sizer, is_governed = policy.plan(model, workload, self._lanes.tiers, total_sms, self._sensor is not None)
            pace = _pace(
                workload.slot_us, policy.deadline_us, policy.lookahead_slots, workload.notice_slots, sizer.tiers[0]
            )
            steps = map(Step, Length(**request["length"]).limit(workload.slots()))
            self._run(steps, workload.slot_us, pace, sizer.to_native(), is_governed)

    def _sweep(self, points: list[Message]) -> Iterator[Step]:
        for point in points:
            for work in islice(self._workload.uniform(point["kind"], point["count"]), point["repeats"]):
                yield Step(work, point["tier"], point["hold"])

    def _run(
        self, steps: Iterator[Step], slot_us: float, pace: _native.Pace, sizer: _native.Sizer | None, is_governed: bool
    ) -> None:
        total: Counter[str] = Counter()
        governor = self._sensor and Governor(self._sensor, is_governed, time.monotonic())

        def report(records: Records, tally: Counter[str]) -> bool:
            total.update(tally)
            if governor:
                governor.update(time.monotonic())
                self._lanes.set_rest(governor.rest * slot_us)
            if len(records):
                self._channel.send("slots", records=base64.b64encode(records.tobytes()).decode(), tally=tally)
            return self._channel.receive(0) is None  # only "stop" comes during a run

        self._lanes.run(steps, pace, sizer, self._core, report)
        self._channel.send("finished", failures=self._workload.failures(total), power=governor and governor.figures())


def _main(channel: Channel) -> None:
    start = channel.wait()
    with Gpu() as gpu:
        radio = _Radio(channel, gpu, start)
        while True:
            radio.handle(channel.wait())


if __name__ == "__main__":
    serve(_main)
