"""Whole runs on a real card. Speed is the experiments' matter, so a missed deadline fails nothing here."""

import json
import os
import signal

import pytest

pytestmark = pytest.mark.gpu


def test_ctrl_c_keeps_a_checked_record_of_typical(cli):
    process = cli.start("run", "--cells", 4, "--seconds", 120, "--out", "record", "--json")
    cli.wait_for_slots(process, "record", 3000)
    os.killpg(process.pid, signal.SIGINT)
    summary = json.loads(cli.finish(process, (0, 1)).stdout)
    assert summary["interrupted"]
    assert all("deadline" in failure for failure in summary["failures"])
    assert summary["prach"]["sent"] > 0
    assert summary["srs"]["matched"] == summary["srs"]["estimated"] > 0
    assert summary["cotenant"]["retained"] > 0
    assert len(cli.slots("record")) == summary["slots"]


def test_both_sides_follow_the_tiers_of_bursty(cli):
    summary = cli.json("run", "bursty", "--seconds", 3, status=(0, 1))
    assert all("deadline" in failure for failure in summary["failures"])
    assert summary["tier_changes"] > 2
    assert summary["cotenant"]["tier_changes"] > 2
    ran = [slot for slot in cli.slots(summary["record"]) if slot["status"] == "done"]
    assert all(int(slot["tier"]) <= int(slot["claimed_tier"]) for slot in ran if slot["claimed_tier"] != "0")
