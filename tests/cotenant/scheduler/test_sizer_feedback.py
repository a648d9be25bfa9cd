"""The steering of a simulated run, on a simulated clock."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
from cotenant.scheduler.sizer_feedback import SizerFeedback
from cotenant.sizer.response import Response

from cotenant import _native
from cotenant.scheduler.slots import DONE, RECORD_DTYPE
from cotenant.sizer.policy import adapted
from tests.cotenant.sizer.test_choice import SIZER, steady


def simulate(truth, cells=6, notice=200, drift=0.0, seconds=20):
    """Return the steering, and the choice at every 10 ms. The co-tenant's own pace changes abruptly now and then."""
    workload, rng, work_ns, choices = steady(cells, notice), np.random.default_rng(0), 0, []
    sizer = adapted(SIZER, workload, workload.usual_counts())

    def steer(floor, response):
        nonlocal sizer
        sizer = replace(sizer, floor=floor, response=response)

    steering = SizerFeedback(sizer, workload, steer, lambda: work_ns, 0)
    for tick in range(1, 100 * seconds):
        choices.append(choice := sizer.choose([cells]))
        records, hold_us = np.zeros(20, RECORD_DTYPE), sizer.hold_us([cells], choice.tier)
        records["status"], records["claimed_tier"], records["hold"] = DONE, *choice
        records["critical_us"], records["drift"] = hold_us, drift
        pace = (1 + tick // 137 % 2) * rng.uniform(0.95, 1.05)
        work_ns += round(1e7 * pace * truth.kept(1 - choice.tier / 132, choice.hold * hold_us / 500)) if truth else 0
        steering.update(tick / 100, records, 0)
    return steering, choices


@pytest.mark.parametrize("notice", [200, None])
@pytest.mark.parametrize(("truth", "best"), [(Response(0, 1), (48, False)), (Response(1, 0.5), (24, True))])
def test_it_finds_the_choice_that_suits_the_cotenant(truth, best, notice):
    steering, choices = simulate(truth, notice=notice)
    assert choices[0] == (24, True)
    assert Counter(choices[1000:])[best] > 950
    assert steering.to_json()["comparisons"] > 0
    assert all(SIZER.tail_us([6], each) <= 500 for each in set(choices))


@pytest.mark.parametrize(("truth", "cells"), [(None, 6), (Response(0, 1), 1)])
def test_nothing_is_tried_with_no_cotenant_or_no_rival_choice(truth, cells):
    steering, choices = simulate(truth, cells, seconds=3)
    assert (len(set(choices)), steering.to_json()["comparisons"]) == (1, 0)


def test_a_cotenant_on_the_whole_card_teaches_nothing():
    steering = SizerFeedback(SIZER, steady(1, 200), lambda *_: None, partial(next, count(0, 10**6)), 0)
    records = np.zeros(20, RECORD_DTYPE)
    for tick in range(1, 60):
        records["status"], records["claimed_tier"] = DONE, 132 if tick % 20 < 10 else 8
        steering.update(tick * 0.021, records, 0)
    assert steering.to_json() == {"elasticity": 0.75, "hold_cost": 1, "comparisons": 0, "relief": 0}


@pytest.mark.parametrize(("other_tier", "comparisons"), [(8, 0), (56, 5)])
def test_a_lull_teaches_nothing_of_the_tiers_of_the_peak(other_tier, comparisons):
    steering = SizerFeedback(SIZER, steady(13, 200), lambda *_: None, partial(next, count(0, 10**6)), 0)
    records = np.zeros(20, RECORD_DTYPE)
    for tick in range(1, 60):
        records["status"], records["claimed_tier"] = DONE, 40 if tick % 20 < 10 else other_tier
        steering.update(tick * 0.021, records, 0)
    assert steering.to_json()["comparisons"] == comparisons


def test_the_floor_rises_with_the_drift():
    _, choices = simulate(None, 13, notice=None, drift=0.2, seconds=1)
    assert (choices[0].tier, choices[-1].tier) == (40, 48)


def drift_after(*runs):
    drift, now_ns = _native.Drift(), 0
    for slots, excess in runs:
        for _ in range(slots):
            drift.add(now_ns := now_ns + 500_000, excess)
    return drift.share()


def test_the_reserve_grows_at_once_and_shrinks_slowly():
    assert drift_after((1000, -0.1), (3, 0.3)) == 0.3
    assert drift_after((1024, 0.3), (10_000, -0.1)) == pytest.approx(0.15)


def test_a_stall_is_no_drift_and_a_burst_is_soon_forgotten():
    assert drift_after((1000, -0.1), (2, 9), (1000, -0.1)) == 0
    assert 0 < drift_after((60, 1), (2000, -0.1)) < 0.001
