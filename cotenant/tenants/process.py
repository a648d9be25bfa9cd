"""The process of a built-in co-tenant. `built_in_process.py` is the other end of its channel."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np

from cotenant.base.channel import Channel, serve
from cotenant.base.modes import Gate
from cotenant.base.storage import open_output
from cotenant.gpu.device import Gpu
from cotenant.gpu.gated import Gates
from cotenant.scheduler.timetable import Timetable, TimetableFiles
from cotenant.tenants.built_in_process import Progress
from cotenant.tenants.engine import Engine
from cotenant.tenants.flooder import Flooder
from cotenant.tenants.fma import Fma
from cotenant.tenants.program import BuiltIn
from cotenant.tenants.stepper import DispatchedStepper, WholeCardStepper

PROGRAMS: dict[str, Callable[..., BuiltIn]] = {"engine": Engine, "flooder": Flooder, "fma": Fma}
_WARM_UP_STEPS, _MAX_WARM_UP_S = 50, 1.0


def _main(channel: Channel) -> None:
    start = channel.wait()
    with Gpu() as gpu:
        timetable = Timetable(gpu, TimetableFiles(**start["files"]), "cotenant") if start["files"] else None
        stepper = (
            DispatchedStepper(gpu, timetable, start["sm_step"], is_gated=bool(start["gate"]))
            if timetable and start["sm_step"]
            else WholeCardStepper(gpu)
        )
        gates = Gates(timetable.holds, Gate(start["gate"]), stepper.tier_word) if timetable and start["gate"] else None
        outputs = start["options"].pop("outputs", None)
        program = PROGRAMS[start["program"]](gpu, gates, **start["options"])
        program.prepare(gpu.stream)
        stepper.load(program)
        try:
            warm_s = time.monotonic() + _MAX_WARM_UP_S
            while stepper.steps < _WARM_UP_STEPS and not (stepper.steps and time.monotonic() > warm_s):
                stepper.run()
            channel.send("ready", unit=program.unit)
            while (request := channel.receive(0)) is None or request["type"] == "read":
                stepper.run()
                if request:
                    units, time_s = stepper.steps * program.units_per_step, stepper.last_step_ns / 1e9
                    progress = Progress(units, time_s, stepper.num_sms, stepper.tier_changes)
                    channel.send("read", progress=asdict(progress))
        finally:
            stepper.drain()
        if outputs and timetable:  # only the run beside the radio writes its outputs, not the baseline
            with open_output(Path(outputs)) as stream:
                np.save(stream, program.output())
        channel.send("finished", digest=hashlib.sha256(program.output().tobytes()).hexdigest())


if __name__ == "__main__":
    serve(_main)
