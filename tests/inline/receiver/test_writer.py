"""The writer's quick way for occasions that repeat gives the lines and counts that their results would."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from inline._native import Text
from inline.receiver.backlog import NO_LIMIT
from inline.receiver.diagnosis import summarise
from inline.receiver.intake import Intake
from inline.receiver.journal import Journal
from inline.receiver.template import SKIP, VALUE
from inline.receiver.write_queue import Lines
from inline.receiver.writer import Writer
from tests.inline.receiver.air import SMALL, Air


def written(air, path, *, is_quick, failing=0):
    """Receive with a GPU that gives random floats, or fails in a share of the launches, and a CPU that has no time.

    Return the lines, the counters, and how many results were made.
    """
    intake = Intake(air.network, 4, has_gpu=True)
    intake.open(None, is_live=True)
    receiver, rng, num_results = intake.receiver, np.random.default_rng(0), 0
    for (cell, _), locator in intake.placement.locators.items():
        locator.is_settled, locator.finding = True, "misplaced" if cell == 2 else None
    writer = Writer(Journal(path), intake.memory, intake.counters)
    intake.writer = writer if is_quick else None
    intake.worker = SimpleNamespace(has_room=False, finished=lambda wait: ())
    descriptor = np.zeros(intake.layout.descriptor_words, np.uint32)
    for frame in air.frames:
        receiver.load([frame], 0)
        receiver.process(NO_LIMIT)
        while address := receiver.take(descriptor.ctypes.data):
            intake.memory[address - intake.memory.ctypes.data :][:2048].view(np.float32)[:] = rng.normal(size=512)
            receiver.finish(rng.random() >= failing)
        results = [each for _, found in intake.collect() for each in found]
        writer.write(results, wait=False)
        num_results += len(results)
    writer.write([], wait=True)
    writer.close()
    return sorted(path.read_text().splitlines()), intake.counters, num_results


def test_both_ways_agree(tmp_path):
    air = Air(f"{SMALL}, cells: 3, mtu: 256", slots=240, first_frame=253, loss=0.02)
    lines, counters, num_results = written(air, tmp_path / "slow", is_quick=False, failing=0.2)
    assert {json.loads(line)["status"] for line in lines} == {"complete", "partial", "lost", "skipped", "misplaced"}
    *found, num_made = written(air, tmp_path / "quick", is_quick=True, failing=0.2)
    assert found == [lines, counters]
    assert num_made < 0.7 * num_results


@pytest.mark.parametrize(("status", "loss", "failing"), [("skipped", 0, 1), ("lost", 0.4, 0)])
def test_occasions_with_no_measures_need_no_result_each(tmp_path, status, loss, failing):
    air = Air(f"{SMALL}, cells: 2, mtu: 256", slots=400, loss=loss)
    lines, counters, num_results = written(air, tmp_path / "slow", is_quick=False, failing=failing)
    assert Counter(json.loads(line)["status"] for line in lines)[status] > 0.8 * len(lines)
    *found, num_made = written(air, tmp_path / "quick", is_quick=True, failing=failing)
    assert found == [lines, counters]
    assert num_made < 0.2 * num_results


def test_pusch_that_the_record_does_not_take_is_counted(tmp_path):
    writer = Writer(Journal(tmp_path / "found"), np.zeros(0, np.uint8), counters := Counter())
    writer.add([Lines(lambda text: text.append("a\n"), 1, 10**12), Lines(lambda text: text.append("b\nc\n"), 2, 4)])
    writer.write([], wait=True)
    writer.close()
    assert (tmp_path / "found").read_text() == "a\n"
    assert summarise({"unwritten": counters["fronthaul.unwritten"]}, {})["noted"]["unwritten"] == 2


def test_numbers_are_written_as_python_would():
    values = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    values[:7] = 0, -0.0, 1e7, 1e-5, 9999999.5, np.inf, np.nan
    expected = [f"{each:.7g}" if np.isfinite(each) else "null" for each in values.tolist()]
    text = Text()
    text.fill(f"{VALUE} " * len(values), [], values.tobytes())
    text.render()
    assert str(text).split() == expected
    text.fill(SKIP + VALUE, [], bytes(4))
    with pytest.raises(IndexError):
        text.render()
