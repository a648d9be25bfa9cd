"""``python -m tests.cotenant.scheduler.loop_program SLOTS TIERS CLAIM [SOURCE]``: runs slots on the fake card.

``SLOTS`` has a digit for each slot's cells, or with the library ``SOURCE`` the letters of `source.cpp`. A cell needs 8
SMs with a hold, and 12 with none. It prints the records, and the timetable as it was before the run ended.
"""

import ctypes
import json
import os
import struct
import sys
import time
from contextlib import closing
from itertools import chain, repeat

from cotenant import _native
from cotenant.gpu.device import Gpu
from cotenant.scenarios.synthetic.workload import SyntheticOptions, spec
from cotenant.scheduler.slot_runner import SlotRunner, Step
from cotenant.scheduler.timetable import CLAIMS_OFFSET, Timetable, TimetableFiles
from cotenant.sizer.choice import Sizer
from cotenant.sizer.model import Coefficients, Curve

SLOT_NS, LEASE_NS, COLUMNS, DEADLINE_US = 10_000_000, 1_000_000, [8, 16, 24], 1e9  # beside which a slot takes no time


def table(sms):
    return Curve([Coefficients.of_beaver(0, sms * DEADLINE_US, 0)], [0], [1]).table(COLUMNS)


def empty_workload():
    workload = spec(SyntheticOptions(9, 1, 0.001, 0, 2, 8, 1, 10, 10, 100), 0).build()
    workload.enqueue = lambda *_: None  # the fake card would take long over its kernels, and no result is looked at
    return workload


def as_dicts(array):
    return [dict(zip(array.dtype.names, each, strict=True)) for each in array.tolist()]


if __name__ == "__main__":
    slots, tiers, claim, *source = sys.argv[1:]
    sizer = Sizer(table(12), table(7.9), table(0.1), json.loads(tiers), [False, True], [1], DEADLINE_US)
    workload, pace, seen = empty_workload(), _native.Pace(SLOT_NS, 4, LEASE_NS, 0, 0), {"records": []}

    def keep(records, _):
        if len(seen["records"]) < len(slots):
            seen["records"] += as_dicts(records)[: len(slots) - len(seen["records"])]
            found = files.read()[0]
            seen.update({name: int(found[name]) for name in ("reserved", "worst", "announced_until_ns")})
            seen.update(spans=as_dicts(found["spans"][: found["num_spans"]]), now_ns=time.monotonic_ns())
        return len(seen["records"]) < len(slots)

    with Gpu() as gpu, closing(TimetableFiles.create()) as files:
        workload.load(gpu)
        runner = SlotRunner(gpu, Timetable(gpu, files, "radio"), workload)
        os.pwrite(files.host, struct.pack("q", int(claim)), CLAIMS_OFFSET)
        if source:
            make = ctypes.CDLL(source[0]).make_source
            make.restype = ctypes.c_void_p
            runner.follow(lambda: make(slots.encode(), ctypes.c_int64(SLOT_NS)), pace, sizer.native, None, keep)
        else:
            steps = (Step(next(workload.mixed([int(cells)]))) for cells in chain(slots, repeat(0)))
            runner.run(steps, pace, sizer.native, None, keep)
        seen["limits_at_end"] = files.read()[0][["reserved", "worst"]].item()
    print(json.dumps(seen))
