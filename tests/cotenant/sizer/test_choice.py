from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cotenant.sizer.response import SMALLEST_SAFE, Response
from hypothesis import given, settings
from hypothesis import strategies as st

from cotenant.app.job import read_job
from cotenant.base.modes import Mode
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.model import Coefficients, Curve, LatencyModel
from cotenant.sizer.policy import Policy

TIERS = list(range(8, 121, 8))
COLUMNS = [*TIERS, 132]


def curve(*terms):
    return Curve([Coefficients.of_beaver(*each) for each in terms], [0] * len(terms), [1] * len(terms))


MODEL = LatencyModel(curve((10, 1200, 1, 50)), curve((10, 2400, 10, 80)), curve((15, 1250, 1, 60)), curve((5, 100, 3)))
TABLES = [each.table(COLUMNS) for each in (MODEL.contended, MODEL.held, MODEL.critical)]
SIZER = Sizer(*TABLES, TIERS, [False, True], 132, 500, 500)


def steady(cells, notice):
    return SimpleNamespace(
        slot_us=500, period_us=500, notice_slots=notice, worst_counts=(cells,), usual_counts=lambda: Counter([(cells,)])
    )


def test_only_the_largest_setup_of_a_stage_counts():
    one_stage = curve((10, 80, 1), (30, 160, 2), (99, 1, 1))
    work_us = (2 * 80 + 3 * 160) / 8 + (2 + 6)
    assert one_stage.table([8]).gpu_us((2, 3, 0)) == 30 + work_us
    assert replace(one_stage, stages=[0, 1, 1]).table([8]).gpu_us((2, 3, 0)) == 10 + 30 + work_us


@pytest.mark.parametrize(
    ("counts", "time_us"),
    [((0, 0), 5), ((8, 0), 45), ((9, 0), 55), ((1, 3), 45), ((1, 4), 47), ((17, 0), 75), ((8 * 40, 0), 55 + 38 * 20)],
)
def test_kinds_of_a_stage_share_its_turns(counts, time_us):
    heavy, light = (Coefficients([8], [5], [0], [0], 0, turns, turn) for turns, turn in (([40, 50], 20), ([7, 9], 1)))
    assert Curve([heavy, light], [0, 0], [1, 2]).table([8]).gpu_us(counts) == time_us


def test_margins_scale_and_allowances_add_up():
    terms = Coefficients([8, 24], [0, 0], [0, 0], [1600, 4800], margin=0.1, reserve_us=30, allowance_us=2)
    both = Curve([terms, terms], [0, 1], [1, 1])
    assert both.table([16]).gpu_us((1, 1)) == 400
    assert both.table([16], with_margins=True).gpu_us((1, 1)) == pytest.approx(444)


@pytest.mark.parametrize(
    ("cells", "choice"), [(0, (8, False)), (1, (8, False)), (2, (16, False)), (13, (40, True)), (60, (132, True))]
)
def test_it_holds_only_when_that_is_cheaper_than_more_sms(cells, choice):
    assert SIZER.choose([cells]) == choice


def test_the_choice_follows_the_response_and_the_drift():
    assert replace(SIZER, response=Response(0, 1)).choose([13]) == (112, False)
    assert replace(SIZER, response=SMALLEST_SAFE).choose([2]) == (8, True)
    assert replace(SIZER, drift=0.2).choose([13]) == (48, True)
    assert not replace(SIZER, drift=2).fits([13])


def test_a_floor_covers_the_worst_slot_and_suits_the_usual_ones():
    sizer = replace(SIZER, critical=SIZER.held)
    assert sizer.choose([6]) == (48, False)
    rare_peak = sizer.with_floor([6], {(0,): 6, (1,): 4})
    assert (rare_peak.choose([6]), rare_peak.choose([1]), rare_peak.choose([9])) == (
        (24, True),
        (24, False),
        (32, True),
    )
    assert sizer.with_floor([6], {(6,): 1}).floor == 48
    assert sizer.with_floor([600], {(6,): 1}).floor == 120


def times(count, most):
    return st.lists(st.integers(0, 8 * most).map(lambda each: each / 7), min_size=count, max_size=count)


terms = st.builds(
    Coefficients,
    st.just([8, 60, 120]),
    *(times(3, most) for most in (10, 30, 600)),
    st.sampled_from([0, 0.3]),
    times(5, 60).map(sorted),
    st.integers(0, 20),
    st.sampled_from([0, 0.02, 0.2]),
    st.integers(0, 100),
    st.integers(0, 5),
)


def brute_force(sizer, counts):
    """Return the choice, and the tail of each allowed one, worked out in NumPy from the tables."""
    no_hold_us, held_us, critical_us = (each.gpu_us(counts) for each in (sizer.no_hold, sizer.held, sizer.critical))
    no_hold_us = no_hold_us - sizer.contention_discount * np.maximum(0, no_hold_us - held_us)
    tails_us, kept = {}, {}
    for choice in (Choice(tier, hold) for tier in TIERS if tier >= sizer.floor for hold in sizer.holds):
        at = COLUMNS.index(choice.tier)
        gpu_us, table = (held_us[at], sizer.held) if choice.hold else (no_hold_us[at], sizer.no_hold)
        tails_us[choice] = gpu_us + sizer.drift * max(gpu_us, sizer.deadline_us / 2) + table.reserve_us
        if tails_us[choice] <= sizer.deadline_us:
            kept[choice] = sizer.response.kept(1 - choice.tier / 132, choice.hold * critical_us[at] / sizer.period_us)
    if not any(counts):
        return Choice(sizer.lowest, False), tails_us
    candidates = [each for each in kept if not sizer.floor or each.tier == min(kept).tier]
    return max(candidates, key=kept.get, default=Choice(132, sizer.holds[-1])), tails_us


@settings(max_examples=200)
@given(
    st.lists(st.lists(terms, min_size=4, max_size=4), min_size=3, max_size=3),
    st.sampled_from([[0, 0, 0, 0], [0, 0, 2, 2], [0, 1, 2, 3]]),
    st.lists(st.tuples(*[st.integers(0, 30)] * 4), min_size=5, max_size=5),
    st.sampled_from([[False], [True], [False, True]]),
    st.integers(100, 3000),
    st.builds(Response, st.sampled_from([0, 0.3, 1.2]), st.sampled_from([0, 0.7, 1.5])),
    st.sampled_from([0, 8, 40]),
    st.sampled_from([0, 0.13]),
    st.sampled_from([0, 0.35, 1]),
)
def test_it_agrees_with_brute_force_and_meets_the_deadline_when_it_can(
    model, stages, slots, holds, deadline_us, response, floor, drift, discount
):
    tables = [Curve(own, stages, [1, 16, 1, 3]).table(COLUMNS, with_margins=True) for own in model]
    sizer = Sizer(*tables, TIERS, holds, 132, 500, deadline_us, response, floor, drift, contention_discount=discount)
    choices = [sizer.choose(counts) for counts in slots]
    assert sizer.native.choose_each([count for counts in slots for count in counts])[0] == choices
    for counts, choice in zip(slots, choices, strict=True):
        expected, tails_us = brute_force(sizer, counts)
        assert choice == expected
        assert {each: sizer.tail_us(counts, each) for each in tails_us} == pytest.approx(tails_us)
        safe = [each for each, tail_us in tails_us.items() if tail_us <= deadline_us]
        assert not any(counts) or (choice in safe if safe else choice.tier == 132)


@pytest.mark.parametrize(
    ("policy", "most", "notice", "choice", "floor", "is_governed"),
    [
        (Policy(Mode.FULL, 500), 13, 200, (48, True), 8, True),
        (Policy(Mode.FULL, 500), 13, None, (48, True), 48, True),
        (Policy(Mode.FULL, 500), 1, None, (8, True), 8, False),  # a hold costs less than forced idle time
        (Policy(Mode.FULL, 500, tier=56, always_hold=True), 1, 200, (56, True), 56, False),
        (Policy(Mode.FULL, 500, tier=56), 13, 200, (56, True), 56, True),
        (Policy(Mode.FULL, 500, tier=16), 13, 200, (16, True), 16, True),  # a static split is never an overload
        (Policy(Mode.FULL, 100), 13, None, (132, True), 120, True),
        (Policy(Mode.PARTITION, 500, always_hold=True), 4, None, (48, False), 48, False),
        (Policy(Mode.RADIO_ONLY, 300), 13, None, (72, False), 72, False),
        (Policy(Mode.UNPROTECTED, 500), 13, 200, (132, False), 132, False),
        (Policy(Mode.BEAVER, 500), 2, 200, (8, False), 8, False),
        (Policy(Mode.BEAVER, 10), 13, 200, (120, False), 8, False),  # Beaver has no overload
    ],
)
def test_what_each_mode_gives_the_worst_slot(policy, most, notice, choice, floor, is_governed):
    plan = policy.plan(MODEL, steady(most, notice), TIERS, 132, can_govern=True)
    assert (plan.sizer.choose([most]), plan.sizer.lowest, plan.is_governed) == (choice, floor, is_governed)


def test_work_that_outlasts_its_slot_is_sized_over_its_period(tmp_path):
    (path := tmp_path / "long.yml").write_text("synthetic: {cells: 13, period_slots: 3}")
    workload = read_job(str(path)).workload.build()
    model = LatencyModel(*(curve((10, (total_us - 10) * 56 / 13, 0, 80)) for total_us in (1300, 2000, 1310, 200)))
    plan = Policy(Mode.FULL, 1500).plan(model, workload, TIERS, 132, can_govern=True)
    assert (plan.sizer.choose([13]), plan.is_governed) == ((64, True), True)
    assert plan.sizer.native.choose_each([13])[0] == [(64, True)]


def test_without_a_power_sensor_it_sizes_for_half_the_clock():
    plan = Policy(Mode.FULL, 500).plan(MODEL, steady(13, 200), TIERS, 132, can_govern=False)
    assert (plan.sizer.choose([13]), plan.is_governed) == ((88, True), False)


@pytest.mark.parametrize(("deadline_us", "tiers", "no_hold_tier"), [(500, [8, 48], 120), (100, [8, 120], 120)])
def test_a_command_is_told_only_of_tiers_that_leave_it_a_partition(deadline_us, tiers, no_hold_tier):
    policy, workload = Policy(Mode.FULL, deadline_us), steady(13, 200)
    terms = policy.sharing_config(policy.plan(MODEL, workload, TIERS, 132, can_govern=True).sizer, workload)
    assert (terms.tiers, terms.no_hold_tier) == (tiers, no_hold_tier)
