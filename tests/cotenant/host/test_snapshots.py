import mmap
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

from cotenant import _native
from cotenant.host import snapshots
from cotenant.host.snapshots import Snapshots, take_snapshot
from cotenant.scheduler.timetable import CLAIM_DTYPE, CLAIMS_OFFSET, FILE_BYTES, TIMETABLE_DTYPE, TimetableFiles


class Card:
    """A timetable that the test writes. Times are in µs from a second ago."""

    def __init__(self, files):
        self.files, memory, self._start_ns = files, mmap.mmap(files.host, FILE_BYTES), time.monotonic_ns() - 10**9
        self.table = np.frombuffer(memory, TIMETABLE_DTYPE, 1)[0]
        self.claims = np.frombuffer(memory, CLAIM_DTYPE, _native.MAX_CLAIMS, CLAIMS_OFFSET)

    def span(self, tier, start_us, end_us, hold_us=0):
        start, end, hold_end = (self._start_ns + 1000 * each for each in (start_us, end_us, start_us + hold_us))
        span = (tier, start, start, end, 0, hold_us, start, hold_end, hold_end)
        self.table["spans"][self.table["num_spans"] % 64] = span
        self.table["num_spans"] += 1

    def stay(self, tier, start_us, end_us, process=0):
        claim = self.claims[process]
        claim["stays"][claim["num_stays"] % 64] = (tier, *(self._start_ns + 1000 * each for each in (start_us, end_us)))
        claim["num_stays"] += 1


@pytest.fixture
def card():
    with os.fdopen(os.memfd_create("timetable"), "r+b") as stream:
        stream.truncate(FILE_BYTES)
        yield Card(TimetableFiles(stream.fileno(), -1))


def test_it_has_the_ten_milliseconds_up_to_the_last_stay(card):
    for span in ((8, 0, 400), (48, 1900, 2200, 400), (0, 5000, 5100, 100), (132, 11_900, 10**7), (8, 12_500, 10**7)):
        card.span(*span)
    assert take_snapshot(card.files, 132) is None
    card.stay(48, 1000, 2300), card.stay(0, 2300, 11_800), card.stay(8, 11_000, 12_000, process=3)
    assert take_snapshot(card.files, 132) == {
        "length_us": 10_000,
        "reserved_sms": 0,
        "radio": [[0, 200, 48], [9900, 10_000, 132]],
        "holds": [[0, 200], [3000, 3100]],
        "cotenant": [[0, 300, 84], [300, 9800, 132], [9000, 10_000, 124]],
    }


def test_it_leaves_out_what_was_overwritten_while_it_was_read(card):
    card.span(8, 0, 10_000)
    for start_us in range(0, 10_000, 100):
        card.stay(8, start_us, start_us + 100)
    assert take_snapshot(card.files, 132)["length_us"] == 6300
    before = card.files.read()
    card.stay(8, 10_000, 10_100)
    files = SimpleNamespace(read=iter([before, card.files.read()]).__next__)
    assert take_snapshot(files, 132)["length_us"] == 6200


@pytest.mark.parametrize("word", [-(2**63), -1, 7, 2**63 - 1])
def test_nonsense_in_a_claim_changes_nothing(card, word):
    card.span(8, 0, 400), card.stay(8, 0, 500)
    expected = take_snapshot(card.files, 132)
    card.claims[1:].view(np.int64)[:] = word
    card.stay(132, 0, 600), card.stay(-8, 0, 600), card.stay(8, 700, 600), card.stay(8, 0, 10**9)
    assert take_snapshot(card.files, 132) == expected


def test_the_snapshot_that_is_kept_is_from_the_middle_of_the_time_with_a_cotenant(monkeypatch):
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(snapshots, "time", clock)
    monkeypatch.setattr(snapshots, "take_snapshot", lambda *_: clock.now_s if clock.now_s > 100 else None)
    kept = Snapshots(None, 132)
    assert kept.middle() is None
    for clock.now_s in np.arange(0, 300, 0.01):
        kept.poll()
    assert kept.middle() == pytest.approx(200, abs=20)
