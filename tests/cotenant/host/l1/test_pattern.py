"""An unmodified gNB: spans and holds on its TDD pattern."""

import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotenant import _native
from cotenant.host.l1.pattern import PERIOD_NS, Pattern
from tests.hosts import until

GNB = """cell_cfg:
  band: 78
  common_scs: 30
  channel_bandwidth_MHz: 20
  tdd_ul_dl_cfg: {dl_ul_tx_period: 10, nof_dl_slots: 7, nof_ul_slots: 2, nof_ul_symbols: 7}
ru_ofh: {ta4_max: 300}
"""
MS = 1_000_000


@given(st.lists(st.tuples(st.integers(-25, 45), st.integers(1, 9)), min_size=1, max_size=6))
def test_a_pattern_covers_its_spans_and_no_more(spans):
    pattern = Pattern.merged((MS * start, MS * (start + length)) for start, length in spans)
    wanted = {(start + n) % 20 for start, length in spans for n in range(length)}
    held = [(start // MS + n) % 20 for start, length in pattern.holds for n in range(length // MS)]
    assert sorted(held) == (sorted(wanted) if len(wanted) < 20 else [])
    assert len(list(pattern.between(7 * MS, 7 * MS + 3 * PERIOD_NS))) == 3 * len(pattern.holds)


def test_holds_follow_the_config_on_the_wall_clock(serve, linked_cli):
    options = ("--config", linked_cli.write("gnb.yml", GNB), "--reserve-sms", 16, "--phase-us", 100)
    host = serve(*options, "--cotenant", "flooder", ready="Start the gNB as this user, with CUDA_MPS_PIPE_DIRECTORY=")
    assert host.limits() == (0, 16)
    until(lambda: host.holds()["published"] > 2 * _native.HOLD_RING)
    until(lambda: any(each["throughput"] for each in host.status()["cotenants"]))
    table = host.holds()
    assert table["published"] - table["expired"] <= 6
    # From the middle of slot 7 to 800 µs after slot 9. The fake card's clock is the wall's. The fit errs either way.
    assert set(table["holds"]["lease_ns"]) == {2_050_000}
    assert all((start - 3_850_000 + MS // 2) % (5 * MS) < MS for start in table["holds"]["start_ns"].tolist())
    assert abs(int(table["holds"]["start_ns"].max()) - time.time_ns()) < 60e9
    spans = host.spans()
    assert set(spans["tier"]) == {16} and all(spans["hold"])
    assert np.median(spans["lapse_ns"] - spans["start_ns"]) == 2_050_000
    assert abs(np.median(spans["start_ns"]) - time.monotonic_ns()) < 60e9
    summary = host.finish(status=0)
    assert summary["gnb"]["held_share"] == 0.41 and summary["gnb"]["holds"] > 0
    assert summary["cotenant"]["retained"] > 0 and summary["record"] is None
    assert "context busy" not in (linked_cli.folder / "driver.log").read_text()


def test_holds_never_overrun_the_ring_and_start_again_when_the_clock_jumps(fake_cli):
    said = fake_cli(500, 100, 1000, 1004, 500, 2000, module="tests.cotenant.host.l1.pattern_program").stdout
    assert json.loads(said) == [
        [0, 0, 31, 1015.5, 1016, 16],
        [7, 7, 38, 1019, 1019.5, 16],
        [38, 38, 69, 515.5, 516, 16],
        [69, 69, 100, 2015.5, 2016, 16],
    ]


def test_the_time_up_to_a_rare_hold_is_announced_and_a_long_hold_keeps_its_tier(fake_cli):
    said = fake_cli(20_000, 6000, 1001, 1019, module="tests.cotenant.host.l1.pattern_program").stdout
    assert json.loads(said) == [[0, 0, 1, 1020, 1040, 16]] * 2


def test_a_partition_has_no_holds(linked_cli):
    options = ("--reserve-sms", 8, "--mode", "partition", "--seconds", 0.5)
    done = linked_cli("serve", "--config", linked_cli.write("gnb.yml", GNB), *options, "--", "echo", "hello")
    assert "hello" in done.stdout and "8 SMs at all times" in done.stdout


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("cell_cfg: {band: 3, common_scs: 15}", "8", "gnb.yml: its uplink, with ta4_max and a deadline of 500 µs"),
        (GNB, "8 --deadline-us 4000", "leaves no time between holds"),
        (GNB, "24", "--reserve-sms must be one of 8, 16 on Fake GPU, got 24"),
        (GNB.replace("period: 10", "period: 7"), "8", "gnb.yml:5"),
        ("radio: {}", "8", "takes a gNB config"),
    ],
)
def test_bad_configs(linked_cli, text, options, message):
    arguments = ("--config", linked_cli.write("gnb.yml", text), "--reserve-sms", *options.split())
    assert message in linked_cli("serve", *arguments, status=2).stderr
