"""What the slot loop announces in the timetable, and how it follows a claim."""

import json
from pathlib import Path

import pytest

from cotenant import _native
from cotenant.scheduler.slots import DONE, IDLE, OVERLOADS
from cotenant.scheduler.timetable import CLAIM_DTYPE, TIMETABLE_DTYPE
from tests import cache
from tests.cotenant.scheduler.loop_program import LEASE_NS, SLOT_NS


@pytest.fixture
def run(fake_cli):
    def slots(script, *source, tiers=(8, 16, 24), claim=0):
        arguments = (script, list(tiers), claim, *source)
        return json.loads(fake_cli(*arguments, module="tests.cotenant.scheduler.loop_program").stdout)

    return slots


def choices(seen):
    return [(each["planned_tier"], each["hold"] > 0) for each in seen["records"] if each["status"] != IDLE]


def test_python_has_the_native_layouts():
    assert (TIMETABLE_DTYPE.itemsize, CLAIM_DTYPE.itemsize) == (_native.TIMETABLE_BYTES, _native.CLAIM_BYTES)


def test_each_slot_with_work_has_a_span_that_ends_when_it_does(run):
    seen = run("10200304")
    spans, worked = seen["spans"], [each for each in seen["records"] if each["status"] != IDLE]
    assert choices(seen) == [(each["tier"], each["hold"] > 0) for each in spans]
    assert choices(seen) == [(8, True), (16, True), (24, False), (24, False)]
    assert [OVERLOADS[each["overload"]] for each in worked] == ["", "", "", "load"]
    assert [(each["start_ns"] - spans[0]["start_ns"]) / SLOT_NS for each in spans] == [0, 2, 5, 7]
    for span, record in zip(spans, worked, strict=True):
        assert span["end_ns"] > span["start_ns"] + LEASE_NS  # a slot may take longer than a hold may
        assert span["lapse_ns"] < seen["now_ns"]
        if record["status"] == DONE:
            assert (span["lapse_ns"] - span["start_ns"]) / 1e3 == pytest.approx(record["latency_us"], rel=1e-4)
    assert (seen["reserved"], seen["worst"], seen["limits_at_end"]) == (0, 16, [0, 0])
    assert seen["announced_until_ns"] > spans[-1]["start_ns"] + 3 * SLOT_NS  # idle slots are announced too


def test_a_static_split_stays_reserved_whatever_is_claimed(run):
    seen = run("104", tiers=[16], claim=8)
    assert (seen["reserved"], seen["worst"], seen["limits_at_end"]) == (16, 16, [0, 0])
    assert [(each["tier"], each["overload"]) for each in seen["records"]] == [(16, 0), (0, 0), (16, 0)]


@pytest.mark.parametrize(("claim", "expected"), [(16, [(16, False), (16, True)]), (8, [(8, True), (8, True)])])
def test_the_sizer_follows_a_claim_and_holds_if_that_is_needed_there(run, claim, expected):
    seen = run("12", claim=claim)
    assert choices(seen) == expected
    assert [(each["tier"], each["claimed_tier"]) for each in seen["records"]] == [(claim, claim)] * 2


def test_a_source_has_spans_for_expected_work_and_for_work_that_comes_unexpected(run, tmp_path):
    flags = ("-std=c++17", "-shared", "-fPIC", f"-I{cache.ROOT}")
    cache.build("g++", *flags, Path(__file__).with_name("source.cpp"), output=tmp_path / "source.so")
    seen = run("e.a..u.e", tmp_path / "source.so")
    ran = {slot: each for slot, each in enumerate(seen["records"]) if each["status"] == DONE}
    assert {slot: (each["tier"], each["predicted_us"] > 0) for slot, each in ran.items()} == {
        0: (8, True),
        5: (16, False),
        7: (8, True),
    }
    expected = [each["start_ns"] for each in seen["spans"] if each["tier"] == 8]
    assert [(start_ns - expected[0]) / SLOT_NS for start_ns in expected] == [0, 2, 7]
    assert [(each["tier"], each["hold"]) for each in seen["spans"] if each["tier"] != 8] == [(16, 0)]
    assert max(each["lapse_ns"] for each in seen["spans"]) < seen["now_ns"]
