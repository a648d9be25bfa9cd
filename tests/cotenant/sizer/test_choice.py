from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotenant.app.job import read_job
from cotenant.base.modes import Mode
from cotenant.sizer.choice import Choice, Response, Sizer
from cotenant.sizer.demand import Demand, Kind
from cotenant.sizer.model import Coefficients, Curve, LatencyModel
from cotenant.sizer.policy import GOVERNED_SLOWDOWN, Policy, plan_together

TIERS = list(range(8, 121, 8))
COLUMNS = [*TIERS, 132]


def curve(*terms):
    return Curve([Coefficients.of_beaver(*each) for each in terms], [0] * len(terms), [1] * len(terms))


MODEL = LatencyModel(curve((10, 1200, 1, 50)), curve((10, 2400, 10, 80)), curve((15, 1250, 1, 60)), curve((5, 100, 3)))
TABLES = [each.table(COLUMNS) for each in (MODEL.contended, MODEL.held, MODEL.critical)]
SIZER = Sizer(*TABLES, COLUMNS, [False, True], [13], 500)


def steady(cells):
    demand = Demand()
    demand.slot_us, demand.kinds = 500, (Kind("cell", cells),)
    return demand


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


@pytest.mark.parametrize(
    ("counts", "time_us"),
    [((8, 0), 40), ((9, 0), 80), ((0, 9), 16), ((9, 20), 80), ((1, 1), 40), ((9, 80), 45 + 80 + 4), ((1, 80), 89)],
)
def test_quick_pieces_of_a_queue_fill_the_sms_that_slow_ones_leave(counts, time_us):
    slow, quick = (Coefficients([8], [0], [0], [0], turn_us=each) for each in (40, 8))
    assert Curve([slow, quick], [0, 0], [1, 1], [0, 1]).table([8]).gpu_us(counts) == time_us


def test_margins_scale_and_allowances_add_up():
    terms = Coefficients([8, 24], [0, 0], [0, 0], [1600, 4800], margin=0.1, reserve_us=30, allowance_us=2)
    both = Curve([terms, terms], [0, 1], [1, 1])
    assert both.table([16]).gpu_us((1, 1)) == 400
    assert both.table([16], with_margins=True).gpu_us((1, 1)) == pytest.approx(444)


def test_a_large_tier_for_a_short_time_can_cost_less_than_a_small_one_for_long():
    parallel = curve((0, 2400, 0, 0)).table(COLUMNS)
    sizer = Sizer(parallel, parallel, parallel, TIERS, [False], [1], 500)
    assert sizer.tail_us([1], Choice(8, False)) <= 500
    assert replace(sizer, response=Response(1.3, 1)).choose([1]) == (120, False)
    assert replace(sizer, response=Response(1.3, 1), edge_us=500).choose([1]) == (8, False)
    assert replace(sizer, response=Response(1.3, 1), takes_fewest=True).choose([1]) == (8, False)


def test_it_holds_only_when_that_is_cheaper_than_more_sms():
    sizer = replace(SIZER, tiers=[40, 112])
    assert replace(sizer, response=Response(1, 0.1), edge_us=200).choose([13]) == (40, True)
    assert replace(sizer, response=Response(0, 1)).choose([13]) == (112, False)


def test_the_whole_card_is_a_choice_and_needs_no_hold():
    streaming = replace(SIZER, critical=SIZER.held, tiers=[8, 40, 132], holds=[True])
    assert (streaming.choose([13]), streaming.fits([13])) == ((132, False), True)
    assert streaming.tail_us([13], Choice(40, True)) <= 500  # which would meet the deadline too
    assert streaming.tail_us([13], Choice(132, False)) == pytest.approx(15 + 13 * (1250 / 132 + 1) + 60)
    assert streaming.loss_us([13], Choice(132, False)) == pytest.approx(15 + 13 * (1250 / 132 + 1))


def test_a_drift_takes_more_sms_until_no_choice_meets_the_deadline():
    assert [replace(SIZER, drift=drift, takes_fewest=True).choose([13]).tier for drift in (0, 0.2)] == [40, 48]
    assert (replace(SIZER, drift=2).choose([13]), replace(SIZER, drift=2).fits([13])) == ((132, False), False)


@pytest.mark.parametrize(("cells", "tier"), [(1, 8), (6, 48), (13, 112), (600, 120)])
def test_a_claim_leaves_the_worst_slot_enough_with_no_hold_and_the_cotenant_a_partition(cells, tier):
    assert replace(SIZER, worst_counts=[cells]).worst_tier == tier


def test_idle_slots_cost_nothing_and_an_overloaded_one_no_more_than_its_period():
    assert SIZER.kept({(0,): 1}, 500) == 1
    assert SIZER.kept({(0,): 3, (600,): 1}, 500) == 0.75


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
    """Return the tail of each allowed choice, and the loss of each that is safe, worked out in NumPy."""
    no_hold_us, held_us, critical_us = (each.gpu_us(counts) for each in (sizer.no_hold, sizer.held, sizer.critical))
    hoped_us = held_us + (no_hold_us - held_us) / 4  # until a choice has run, a quarter of the flooder's contention
    tails_us, losses_us = {}, {}
    for choice in [*(Choice(tier, hold) for tier in TIERS for hold in sizer.holds), Choice(132, False)]:
        at, is_quiet = COLUMNS.index(choice.tier), choice.hold or choice.tier == 132
        gpu_us, table = (held_us[at], sizer.held) if is_quiet else (no_hold_us[at], sizer.no_hold)
        base_us = max(gpu_us - held_us[at], 0) if sizer.drift < 0 else max(gpu_us, sizer.deadline_us / 2)
        tails_us[choice] = gpu_us + sizer.drift * base_us + table.reserve_us
        is_needless = choice.hold and Choice(choice.tier, False) in losses_us
        if tails_us[choice] <= sizer.deadline_us and not is_needless:
            speed = (1 - choice.tier / 132) ** sizer.response.elasticity if choice.tier < 132 else 0
            usual_us = gpu_us if is_quiet else hoped_us[at]
            held = choice.hold * sizer.response.hold_cost * min(critical_us[at], usual_us)
            losses_us[choice] = (usual_us + sizer.edge_us) * (1 - speed) + held * speed
    return tails_us, losses_us


@settings(max_examples=200)
@given(
    st.lists(st.lists(terms, min_size=4, max_size=4), min_size=3, max_size=3),
    st.sampled_from([[0, 0, 0, 0], [0, 0, 2, 2], [0, 1, 2, 3]]),
    st.lists(st.tuples(*[st.integers(0, 30)] * 4), min_size=5, max_size=5),
    st.sampled_from([[False], [True], [False, True]]),
    st.integers(100, 3000),
    st.builds(Response, st.sampled_from([0, 0.3, 1.2]), st.sampled_from([0, 0.7, 1.5])),
    st.sampled_from([0, 8, 40]),
    st.sampled_from([0, 0.13, -0.35, -1]),
    st.sampled_from([(), range(4)]),
)
def test_it_takes_the_cheapest_choice_that_meets_the_deadline(
    model, stages, slots, holds, deadline_us, response, edge_us, drift, queued
):
    tables = [Curve(own, stages, [1, 16, 1, 3], queued).table(COLUMNS, with_margins=True) for own in model]
    sizer = Sizer(*tables, COLUMNS, holds, [30] * 4, deadline_us, edge_us, response=response, drift=drift)
    choices = [sizer.choose(counts) for counts in slots]
    assert sizer.native.choose_each([count for counts in slots for count in counts])[0] == choices
    for counts, choice in zip(slots, choices, strict=True):
        tails_us, losses_us = brute_force(sizer, counts)
        assert {each: sizer.tail_us(counts, each) for each in tails_us} == pytest.approx(tails_us)
        is_quiet = choice.hold or choice.tier == 132
        assert sizer.reserve_us(choice) == (sizer.held if is_quiet else sizer.no_hold).reserve_us
        if any(counts) and losses_us:
            assert sizer.loss_us(counts, choice) == pytest.approx(losses_us[choice])
            assert losses_us[choice] == pytest.approx(min(losses_us.values()))
        elif any(counts):
            assert (choice, sizer.fits(counts)) == ((132, False), False)


@pytest.mark.parametrize(
    ("policy", "most", "choice", "worst_tier", "is_governed"),
    [
        (Policy(Mode.FULL, 500), 30, (120, True), 120, True),  # only a governed card is fast enough
        (Policy(Mode.FULL, 500), 1, (16, False), 16, False),  # more SMs cost less than forced idle time
        (Policy(Mode.FULL, 500, tier=56, always_hold=True), 1, (56, True), 56, False),
        (Policy(Mode.FULL, 500, tier=56), 13, (56, True), 56, True),
        (Policy(Mode.FULL, 500, tier=16), 13, (16, True), 16, True),  # a static split is never an overload
        (Policy(Mode.FULL, 100), 13, (132, False), 120, True),
        (Policy(Mode.PARTITION, 500, always_hold=True), 4, (48, False), 48, False),
        (Policy(Mode.RADIO_ONLY, 300), 13, (72, False), 72, False),
        (Policy(Mode.UNPROTECTED, 500), 13, (132, False), 0, False),
        (Policy(Mode.BEAVER, 500), 2, (8, False), 8, False),
        (Policy(Mode.BEAVER, 10), 13, (120, False), 120, False),  # Beaver never takes the whole card
    ],
)
def test_what_each_mode_gives_the_worst_slot(policy, most, choice, worst_tier, is_governed):
    plan = policy.plan(MODEL, steady(most), TIERS, 132, can_govern=True)
    assert (plan.sizer.choose([most]), plan.sizer.worst_tier, plan.is_governed) == (choice, worst_tier, is_governed)


def test_work_that_outlasts_its_slot_is_sized_over_its_period(tmp_path):
    (path := tmp_path / "long.yml").write_text("synthetic: {cells: 13, period_slots: 3}")
    workload = read_job(str(path)).workload.build()
    model = LatencyModel(*(curve((10, (total_us - 10) * 56 / 13, 0, 80)) for total_us in (1300, 2000, 1310, 200)))
    plan = Policy(Mode.FULL, 1500).plan(model, workload, TIERS, 132, can_govern=True)
    assert (plan.sizer.choose([13]), plan.is_governed) == ((88, False), True)
    assert 500 < plan.sizer.tail_us([13], Choice(88, False)) <= 1500
    assert plan.sizer.kept(workload.usual_counts(), workload.period_us) > 0.4


@pytest.mark.parametrize(
    ("arrival_us", "rooms_us", "is_governed"), [(0, (2500,), False), (500, (), False), (500, (2500,), True)]
)
def test_the_power_is_governed_for_work_that_fits_a_throttled_card_only_if_it_never_waits(
    arrival_us, rooms_us, is_governed
):
    """A site's live PUSCH waits for the rest of its slot, and would otherwise take the whole card."""
    demand = type("Live", (Demand,), {"arrival_us": arrival_us, "period_us": 25_000, "rooms_us": rooms_us})()
    demand.kinds = (Kind("cell", 13),)
    model = LatencyModel(*(curve((10, (total_us - 10) * 132 / 13, 0, 140)) for total_us in (450, 520, 460, 100)))
    plan = Policy(Mode.FULL, 1500).plan(model, demand, TIERS, 132, can_govern=True)
    assert plan.is_governed == is_governed
    tier, _, _, tail_us = plan.sizer.native.size([13], 500, 2500)
    assert (tier < 132 and 500 + tail_us <= 1500) == is_governed


@pytest.mark.parametrize(
    ("cells", "slowdown"), [((1, 1), 1), ((1, 30), GOVERNED_SLOWDOWN), ((30, 1), GOVERNED_SLOWDOWN)]
)
def test_all_deadline_classes_are_sized_for_one_clock(cells, slowdown):
    plans = plan_together(
        [partial(Policy(Mode.FULL, 500).plan, MODEL, steady(each), TIERS, 132, True) for each in cells]
    )
    assert [(each.is_governed, each.sizer.usual_share) for each in plans] == [(slowdown < 1, 1 / (1 + slowdown))] * 2


def test_without_a_power_sensor_it_sizes_for_half_the_clock():
    plan = Policy(Mode.FULL, 500, tier=56).plan(MODEL, steady(13), TIERS, 132, can_govern=False)
    alone_us, held_us = 10 + 13 * (1200 / 56 + 1), 15 + 13 * (1250 / 56 + 1)
    assert (plan.sizer.tail_us([13], Choice(56, True)), plan.is_governed) == (
        pytest.approx(held_us + alone_us + 60),
        False,
    )
