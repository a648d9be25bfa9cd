from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from cotenant.scheduler.governor import MAX_FORCED_IDLE, Governor


def simulate(radio_w, cotenant_w, is_active=True):
    """A card whose sensor is refreshed every 100 ms, 50 ms late. Returns the governor and the true draw."""
    shown, recent, draws = [0.0], deque([0.0], maxlen=10), []
    governor = Governor(SimpleNamespace(limit_w=700, read=lambda: (shown[0], 1980)), is_active, 0)
    for tick in range(2000):
        draws.append(radio_w(tick * 0.005) + cotenant_w * (1 - governor.forced_idle))
        recent.append(draws[-1])
        if tick % 20 == 0:
            shown[0] = recent[0]
        governor.update(tick * 0.005)
    return governor, np.array(draws)


def test_it_keeps_every_second_near_the_limit_as_the_radio_swings():
    governor, draws = simulate(lambda time_s: 300 if time_s % 1.4 < 0.7 else 200, 520)
    assert np.convolve(draws[100:], np.ones(200) / 200, "valid").max() < 1.02 * 700
    assert governor.to_json()["rest"] == pytest.approx(0.17, abs=0.03)


def test_a_steady_load_is_run_close_to_the_limit():
    assert simulate(lambda _: 300, 520)[1][-200:] == pytest.approx(686, abs=1)


def test_it_costs_nothing_under_the_limit_or_when_inactive():
    assert simulate(lambda _: 200, 450)[0].to_json()["rest"] == 0
    assert simulate(lambda _: 300, 520, is_active=False)[0].to_json()["rest"] == 0


def test_it_never_stops_the_cotenant_altogether():
    assert simulate(lambda _: 750, 100)[0].forced_idle == MAX_FORCED_IDLE
