from collections import Counter

import numpy as np
import pytest

from cotenant import _native
from cotenant.controller.slots import DONE, IDLE, RECORD_DTYPE, SKIPPED
from cotenant.report.statistics import Statistics, percentiles


def test_the_record_has_the_native_layout():
    assert RECORD_DTYPE.itemsize == _native.RECORD_BYTES


def test_percentiles_are_values_that_occurred():
    assert percentiles(np.arange(50_000, 0, -1)) == {"p50": 25_000, "p99": 49_500, "p999": 49_950, "max": 50_000}
    assert set(percentiles([]).values()) == {None}


@pytest.mark.parametrize(("late", "skipped", "p999"), [(1, 1, 100), (2, 1, 900), (0, 3, None)])
def test_idle_slots_are_left_out_and_skipped_ones_are_misses(late, skipped, p999):
    records = np.zeros(5000, RECORD_DTYPE)
    records["status"] = [SKIPPED] * skipped + [DONE] * (2000 - skipped) + [IDLE] * 3000
    records["latency_us"][skipped:2000] = [900] * late + [100] * (2000 - skipped - late)
    records["tier"][:2000] = [8] * 1000 + [56] * 1000
    statistics = Statistics(500)
    for batch in np.split(records, 5):
        statistics.add(batch, Counter({"prach.sent": 1}))
    figures = statistics.figures()
    assert (figures["slots"], figures["work_slots"], figures["misses"]) == (5000, 2000, late + skipped)
    assert (figures["latency_us"]["p999"], figures["tier_changes"], figures["prach"]["sent"]) == (p999, 1, 5)
    assert statistics.holds_deadline == (p999 == 100)
