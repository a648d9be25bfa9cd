"""The reserve that follows slots which take longer than predicted."""

import pytest

from cotenant import _native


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
