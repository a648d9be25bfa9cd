"""Calibration from slots that nobody chose, of an L1 whose times are a formula."""

from contextlib import contextmanager

import numpy as np
import pytest

from calibration import recorded
from calibration.profile import Profile
from cotenant.base.errors import CotenantError
from cotenant.base.modes import Mode
from cotenant.host.l1.link import ENTRY_DTYPE, Declaration
from cotenant.scheduler.slots import DONE
from cotenant.sizer.demand import Kind
from cotenant.sizer.policy import Policy

TIERS = list(range(8, 121, 8))
KINDS = (Kind("pusch", 16, "pusch"), Kind("srs", 200, "srs"))
L1 = Declaration("formula", 500, 4, KINDS)


def time_us(counts, tier, *, is_contended):
    reading_us = counts[1] * (30 / tier + 0.1)
    return 12 + counts[0] * 400 / tier + reading_us * (3 if is_contended else 1), 5 + reading_us


def sweep(draw):
    rng, is_flooded = np.random.default_rng(0), []

    @contextmanager
    def flooded():
        is_flooded.append(True)
        yield

    def record(tier, hold):
        entries = np.zeros(300, ENTRY_DTYPE)
        entries["counts"][:120, :2] = counts = np.array([draw(rng) for _ in range(120)])
        gpu_us, critical_us = time_us(counts.T, tier, is_contended=is_flooded and not hold)
        ran = entries["record"][:120]
        ran["status"], ran["tier"], ran["critical_us"] = DONE, tier, critical_us
        ran["gpu_us"] = gpu_us * rng.normal(1, 0.01, 120)
        entries["own_us"][:120] = ran["gpu_us"] + rng.exponential(5, 120)
        return entries

    return recorded.sweep(record, flooded, TIERS, 500, 500)


def fitted(slots):
    profile = Profile("Formula", 132, "13.0", L1.build)
    recorded.fit(profile, KINDS, slots, 500)
    return Profile.read(profile.path)


def test_mixed_slots_give_each_kind_its_terms():
    slots = sweep(lambda rng: (rng.integers(1, 17), rng.integers(0, 2) * rng.integers(201)))
    lowest = {name: own["record"]["tier"].min() for name, own in slots.items()}
    assert 8 < lowest["held"] < lowest["contended"]
    model = recorded.model(fitted(slots), L1, 500)
    for counts in ((16, 200), (16, 0), (1, 200), (8, 50)):
        for curve in (model.held, model.contended):
            true_us = time_us(counts, np.array([40, 80]), is_contended=curve is model.contended)[0]
            assert curve.table([40, 80]).gpu_us(counts) == pytest.approx(true_us, rel=0.1, abs=20)
    assert model.held.table([lowest["held"] - 8]).gpu_us((1, 0)) > 1e6

    sizer = Policy(Mode.FULL, 500).plan(model, L1, TIERS, 132, can_govern=True).sizer
    tier, hold = sizer.choose((16, 200))
    assert sizer.fits((16, 200)) and tier < 132
    assert time_us((16, 200), tier, is_contended=not hold)[0] < 500


def test_a_load_below_the_declared_most_is_extrapolated_with_a_margin():
    profile = fitted(sweep(lambda rng: (rng.integers(1, 9), rng.integers(190, 201))))
    assert profile.kinds["pusch"].kind.max_count == 8
    assert ["pusch" in each for each in profile.doubts(KINDS, 500)] == [True]
    predicted_us = recorded.model(profile, L1, 500).held.table([40], with_margins=True).gpu_us((16, 200))
    assert predicted_us >= time_us((16, 200), 40, is_contended=False)[0]
    assert recorded.model(profile, Declaration("formula", 500, 4, KINDS[:1]), 500) is None


@pytest.mark.parametrize(("srs", "words"), [(0, "never any of `srs`"), (3, "always 3 of `srs`")])
def test_a_kind_that_never_varies_is_refused(srs, words):
    with pytest.raises(CotenantError, match=words):
        fitted(sweep(lambda rng: (rng.integers(1, 17), srs)))
