import os
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

from cotenant import _native
from cotenant.app.doctor.card import Probes
from cotenant.app.doctor.prober import WHOLE_CARD
from cotenant.gc.pairs import create_partitions
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.driver import find_gpu
from cotenant.gpu.mps import Mps
from cotenant.scheduler.slot_runner import SlotRunner, Step
from cotenant.scheduler.timetable import Timetable, TimetableFiles
from cotenant.scheduler.workload import SLOT_DTYPE, SlotWork, Workload
from cotenant.sizer.demand import Kind
from tests.support import ROOT

pytestmark = pytest.mark.gpu

PROBES = Path(__file__).with_name("probes.cu")
BLOCKS = 1024  # more than any card holds at once


class MarkSms(Workload):
    slot_us, kinds, notice_slots = 5000, (Kind("mark", 1),), 4
    descriptor_words, result_bytes, sources = 1, 4 * BLOCKS, (PROBES,)

    def slots(self):
        return repeat(SlotWork((1,), np.ones(1, np.uint32)))

    def mixed(self, counts):
        return self.slots()

    def load(self, gpu):
        self.kernel, self.seen = gpu.load(compile_cubin(PROBES, gpu.info.arch)).kernel("mark_sms", 1024), []

    def enqueue(self, stream, slot):
        stream.launch(self.kernel, BLOCKS, slot)

    def compute(self, work, results):
        raise NotImplementedError

    def check(self, work, results):
        self.seen.append(set(results.view(np.uint32).tolist()))
        return Counter()


def test_every_graph_of_both_sides_runs_on_just_its_half(gpu):
    workload = MarkSms()
    workload.load(gpu)
    with closing(TimetableFiles.create()) as files:
        runner = SlotRunner(gpu, Timetable(gpu, files, "radio"), workload)
    tiers = [*runner.tiers, gpu.info.num_sms]
    order = np.random.default_rng(0).permutation(tiers * 3).tolist()
    pace = _native.Pace(20_000_000, 4, 0, 0, 0)
    runner.run((Step(next(workload.slots()), tier) for tier in order), pace, None, None, lambda *_: True)
    assert [len(sms) for sms in workload.seen] == order
    radio = dict(zip(order, workload.seen, strict=True))
    assert all(sms == radio[tier] for tier, sms in zip(order, workload.seen, strict=True))

    slot = np.zeros(1, SLOT_DTYPE)
    slot["results"] = marks = gpu.allocate(4 * BLOCKS)
    for tier, stream in create_partitions(gpu, "cotenant").items():
        stream.capture(partial(workload.enqueue, slot=gpu.upload(slot))).launch()
        stream.wait()
        sms = set(gpu.read(marks, np.uint32, BLOCKS).tolist())
        assert len(sms) == stream.num_sms == gpu.info.num_sms - tier
        assert not sms & radio[tier]


def test_a_cotenant_that_fills_its_half_does_not_delay_the_radio(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    with closing(Mps(find_gpu().uuid)) as mps, closing(Probes(mps, os.sched_getaffinity(0))) as probes:
        probes.split()
        probes.join()
        assert all(probes.gets_through(tier, tier) for tier in probes.tiers)
        assert not probes.gets_through(16, tenant_tier=WHOLE_CARD)  # there, it is in the way
        assert not probes.gets_through(16, tenant_tier=8)  # and on too large a half
