"""Planning for less contention than the flooder's."""

import json
from collections import Counter, deque
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from cotenant import _native
from cotenant.base.modes import Mode
from cotenant.sizer.choice import Choice, Sizer
from cotenant.sizer.policy import Policy
from tests.cotenant.scheduler.discount_program import JOINS_AT
from tests.cotenant.sizer.test_choice import COLUMNS, MODEL, SIZER, TIERS, steady

BLOCK, BLOCKS = 2048, 32


def discount_after(*runs, saved_us=200):
    discount = _native.ContentionDiscount()
    for slots, needed_us in runs:
        for _ in range(slots):
            discount.add(500, saved_us, needed_us)
    return discount.share()


@pytest.mark.parametrize(
    ("runs", "share"),
    [
        ([(BLOCK - 1, 395)], 0),
        ([(BLOCK, 395)], 0.5),
        ([(BLOCK, 100)], 0.75),
        ([(BLOCK, 395), (1, 445)], 0.25),
        ([(BLOCK, 395), (1, 900)], 0),
        ([(1, 445), (BLOCKS * BLOCK, 395)], 0.25),
        ([(1, 445), ((BLOCKS + 1) * BLOCK, 395)], 0.5),
    ],
)
def test_it_follows_the_worst_slot_that_it_remembers(runs, share):
    assert discount_after(*runs) == share


def test_a_slot_that_a_hold_would_not_help_teaches_nothing():
    assert discount_after((BLOCK, 100), saved_us=0) == 0


def test_it_shortens_only_slots_with_no_hold_and_never_lengthens_one():
    discounted = replace(SIZER, contention_discount=0.5)
    no_hold_us, held_us = 10 + 6 * (2400 / 24 + 10), 15 + 6 * (1250 / 24 + 1)
    assert discounted.tail_us([6], Choice(24, False)) == (no_hold_us + held_us) / 2 + 80
    assert discounted.tail_us([6], Choice(24, True)) == held_us + 60
    swapped = replace(discounted, no_hold=SIZER.held, held=SIZER.no_hold)
    assert swapped.tail_us([6], Choice(24, False)) == held_us + 60


@pytest.mark.parametrize(
    ("mode", "can_govern", "margin"),
    [(Mode.FULL, True, 0.12), (Mode.FULL, False, 0), (Mode.PARTITION, True, 0), (Mode.BEAVER, True, 0)],
)
def test_only_a_governed_run_learns_it(mode, can_govern, margin):
    assert Policy(mode, 500).plan(MODEL, steady(25), TIERS, 132, can_govern).sizer.discount_margin == margin


@pytest.mark.parametrize(("contention", "is_discounted"), [([0.1], True), ([1], False), ([0.1] * 17 + [1], True)])
def test_a_simulated_cotenant_gets_more_sms_and_its_surprises_cost_few_slots(contention, is_discounted):
    """Each of its phases lasts two blocks. A choice is made a lookahead before its slot."""
    no_hold, held = (each.table(COLUMNS) for each in (MODEL.contended, MODEL.held))
    flooded_us, held_us = no_hold.gpu_us([8]), held.gpu_us([8])
    tables = [each.plus(MODEL.alone.table(COLUMNS), 0.12) for each in (no_hold, held)]
    sizer = Sizer(*tables, held, TIERS, [False], [8], 500, takes_fewest=True)
    predicted_us = [each.gpu_us([8]) for each in (sizer.no_hold, sizer.held)]
    choose = cache(lambda discount: replace(sizer, contention_discount=discount).choose([8]))
    discount, queue, tiers, misses = _native.ContentionDiscount(), deque(5 * [choose(0)]), Counter(), 0
    for share in np.repeat(np.resize(contention, 38), 2 * BLOCK).tolist():
        tier = queue.popleft().tier
        at = COLUMNS.index(tier)
        gpu_us = held_us[at] + share * (flooded_us[at] - held_us[at])
        discount.add(predicted_us[0][at], predicted_us[0][at] - predicted_us[1][at], 1.12 * gpu_us)
        queue.append(choose(discount.share()))
        tiers[tier] += 1
        misses += gpu_us + 80 > 500
    assert (tiers[choose(0).tier] < 0.6 * tiers.total()) == is_discounted
    assert misses == (10 if len(contention) > 1 else 0)


def test_the_slot_loop_learns_it_only_beside_a_cotenant_that_runs(fake_cli):
    ran = json.loads(fake_cli(module="tests.cotenant.scheduler.discount_program").stdout)
    assert ran[: JOINS_AT + BLOCK] == (JOINS_AT + BLOCK) * [[16, 0]]
    assert ran[-1] == [8, 0.75]
