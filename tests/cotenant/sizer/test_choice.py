from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant.controller.policy import Policy
from cotenant.modes import Mode
from cotenant.sizer.choice import Sizer
from cotenant.sizer.model import Curve, LatencyModel

TIERS = list(range(8, 121, 8))
MODEL = LatencyModel(
    alone=Curve([(10, 1200, 1)], 50),
    contended=Curve([(10, 2400, 10)], 80),
    held=Curve([(15, 1250, 1)], 60),
    critical=Curve([(5, 100, 3)]),
)
SIZER = Sizer(MODEL.contended, MODEL.held, MODEL.critical, TIERS, [False, True], 132, 500, 500)


def test_only_the_largest_setup_of_the_kinds_present_counts():
    curve = Curve([(10, 80, 1), (30, 160, 2), (99, 1, 1)], reserve_us=5)
    assert curve.tail_us((2, 3, 0), 8) == 30 + (2 * 80 + 3 * 160) / 8 + (2 + 6) + 5


@pytest.mark.parametrize(("cells", "choice"), [(1, (8, False)), (2, (16, False)), (13, (40, True)), (60, (120, True))])
def test_it_holds_only_when_that_is_cheaper_than_more_sms(cells, choice):
    assert SIZER.choose([cells]) == choice


def test_a_fixed_tier_covers_the_worst_slot_and_suits_the_usual_ones():
    sizer = replace(SIZER, critical=MODEL.held)
    assert sizer.choose([6]) == (48, False)
    rare_peak = sizer.fixed([6], {(0,): 6, (1,): 4})
    assert rare_peak.choose([6]) == (24, True)
    assert sizer.fixed([6], {(6,): 1}).tiers == [48]


def curves(kinds):
    terms = st.tuples(st.integers(0, 50), st.integers(0, 3000), st.integers(0, 10))
    return st.builds(Curve, st.lists(terms, min_size=kinds, max_size=kinds), st.integers(0, 200))


@given(
    st.tuples(curves(3), curves(3), curves(3)),
    st.tuples(*[st.integers(0, 12)] * 3).filter(any),
    st.sampled_from([[False], [True], [False, True]]),
    st.integers(50, 2000),
)
def test_the_native_sizer_agrees_and_meets_the_deadline_when_it_can(model, counts, holds, deadline_us):
    sizer = Sizer(*model, TIERS, holds, 132, 500, deadline_us)
    choice = sizer.choose(counts)
    assert sizer.to_native().choose(counts) == choice
    quickest = min((model[1] if hold else model[0]).tail_us(counts, 120) for hold in holds)
    assert sizer.tail_us(counts, choice) <= max(deadline_us, quickest)


@pytest.mark.parametrize(
    ("policy", "most", "notice", "choice", "floor", "is_governed"),
    [
        (Policy(Mode.FULL, 500), 13, 200, (48, True), 8, True),
        (Policy(Mode.FULL, 500), 13, None, (48, True), 48, True),
        (Policy(Mode.FULL, 500), 1, None, (16, False), 16, False),  # a larger tier costs less than rests
        (Policy(Mode.FULL, 500, tier=56, always_hold=True), 1, 200, (56, True), 56, False),
        (Policy(Mode.FULL, 500, tier=56), 13, 200, (56, True), 56, True),
        (Policy(Mode.PARTITION, 500, always_hold=True), 4, None, (48, False), 48, False),
        (Policy(Mode.RADIO_ONLY, 300), 13, None, (72, False), 72, False),
        (Policy(Mode.UNPROTECTED, 500), 13, 200, (132, False), 132, False),
    ],
)
def test_what_each_mode_gives_the_worst_slot(policy, most, notice, choice, floor, is_governed):
    plan = policy.plan(MODEL, steady(most, notice), TIERS, 132, can_govern=True)
    assert (plan.sizer.choose([most]), plan.sizer.tiers[0], plan.is_governed) == (choice, floor, is_governed)


def test_without_a_power_sensor_it_sizes_for_half_the_clock():
    plan = Policy(Mode.FULL, 500).plan(MODEL, steady(13, 200), TIERS, 132, can_govern=False)
    assert (plan.sizer.choose([13]), plan.is_governed) == ((88, True), False)


def steady(cells, notice):
    return SimpleNamespace(
        slot_us=500, notice_slots=notice, worst_counts=(cells,), usual_counts=lambda: Counter([(cells,)])
    )
