"""PUSCH from `emulate --interface` through the slot loop of `run --interface`, on the fake card."""

import json
from types import SimpleNamespace

import pytest

from inline.fronthaul.connection import InterfaceOptions, connect
from inline.receiver import live
from tests.cotenant.cli.test_run_live import attempts, listening, veth  # noqa: F401
from tests.inline.pusch.test_packets import PLAIN
from tests.inline.pusch.test_workload import job_of, rows, write_profiles

RADIO = """deadline_us: 1000000
pusch_deadline_us: %d
radio:
  cells: 2
  bandwidth_mhz: 10
  num_rx: 2
  mtu: 256
  ta4_max_us: 1000000
  prach: {enabled: false}
  srs: {period_ms: 10}
  ues: {min: 1, max: 1}
  pusch:
    prbs: 6
    period_slots: 19
    channel: awgn
    ues: [{mcs: 1, snr_db: 20}, {mcs: 5, layers: 2, snr_db: 35}, {mcs: 10, snr_db: -5}]
"""


def pusch_lines(text):
    found = (each for each in map(json.loads, text.splitlines()) if each["type"] == "pusch")
    return {(each["frame"], each["slot"], each["cell"], each["rnti"]): each for each in found}


def exchange(cli, veth, monkeypatch, text, slots, *sending, lines="record/indications.jsonl"):  # noqa: F811
    """Return the summary, the live lines of PUSCH, and those of a replay of the same packets."""
    job = job_of(cli.folder, text)
    spec = live.spec(job.workload, connect(veth[1], InterfaceOptions(), job.network), 4, cli.folder)
    write_profiles(cli, SimpleNamespace(workload=spec), monkeypatch)
    for _ in attempts(cli):  # a sender that stalls makes packets late, or the clock start again
        (cli.folder / lines).unlink(missing_ok=True)
        options = () if lines.startswith("record") else ("--indications", lines)
        process = listening(cli, veth[1], "--slots", slots, "--cotenant", "none", *options, config="s.yml")
        cli("emulate", "s.yml", "--interface", veth[0], "--slots", slots, *sending)
        summary = json.loads(cli.finish(process, (0, 1)).stdout)
        if not (summary["fronthaul"]["dropped"]["late"] or summary["fronthaul"]["noted"]["resyncs"]):
            break
    else:
        pytest.fail(f"each run had late packets or lost its clock: {summary['fronthaul']}")
    cli("emulate", "s.yml", "-o", "air.pcap", "--slots", slots, *sending)
    replayed = cli("replay", "air.pcap", "--config", "s.yml", "--backend", "cpu").stdout
    return summary, pusch_lines((cli.folder / lines).read_text()), pusch_lines(replayed)


def assert_alike(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if name != "backend":
            assert found[name] == (pytest.approx(value, abs=0.01) if isinstance(value, float) else value), name


def test_live_pusch_gives_what_a_replay_does(hosting_cli, veth, monkeypatch):  # noqa: F811
    """The last UE's blocks fail. Lost packets leave some occasions partial, and others with no result."""
    sending = ("--loss", 0.12, "--reorder", 0.1, "--first-frame", 254)
    summary, found, expected = exchange(hosting_cli, veth, monkeypatch, RADIO % 10**6, 200, *sending)
    assert found.keys() == expected.keys()
    for key, line in expected.items():
        assert_alike(found[key], line)
    decoded = [each for each in found.values() if each["status"] != "lost"]
    assert {(each["backend"], each["tb_crc_status"]) for each in decoded} == {("gpu", 0), ("gpu", 1)}
    pusch, lost = summary["pusch"], {key[:2] for key, each in found.items() if each["status"] == "lost"}
    assert (pusch["received"], pusch["bytes"]) == (len(decoded), sum(each["pdu_length"] for each in decoded))
    assert pusch["iterations"] == sum(sum(each["ldpc_iterations"]) for each in decoded)
    assert pusch["slots"]["miss_causes"]["late_input"] == len(lost) > 0
    assert pusch["slots"]["work_slots"] == len({key[:2] for key in found})
    assert summary["srs"]["estimated"] > 0


def test_pusch_is_sized_beside_prach_through_dpdk(hosting_cli, monkeypatch):
    """The first slot may be planned before any cell has been heard. The second UE sends three code blocks."""
    pytest.importorskip("inline._dpdk", reason="the package was built without DPDK")
    from tests.cotenant.cli.test_run_dpdk import memif

    ues = "[{mcs: 3, snr_db: 20}, {mcs: 21, layers: 2, snr_db: 35}]"
    radio = f"{PLAIN}, prach: {{zero_correlation_zone: 14}}, pusch: {{period_slots: 9, channel: awgn, ues: {ues}}}"
    text = f"deadline_us: 1000000\nhold: always\nradio: {{{radio}}}"
    _, found, expected = exchange(hosting_cli, memif(), monkeypatch, text, 80)
    assert found.keys() == expected.keys()
    for key, line in expected.items():
        assert_alike(found[key], line)
    assert {(each["num_cb"], each["tb_crc_status"]) for each in found.values()} == {(1, 0), (3, 0)}
    worked = [row for row in rows(hosting_cli, "pusch.csv") if row["status"] != "idle"]
    assert [row["status"] for row in worked] == ["done", "done"]
    assert float(worked[-1]["predicted_us"]) > 0


def test_pusch_that_waits_past_its_deadline_is_skipped(hosting_cli, veth, monkeypatch):  # noqa: F811
    """The fake card takes many slots for one of PUSCH."""
    text = (RADIO % 1500).replace("period_slots: 19", "period_slots: 1").replace("cells: 2", "cells: 1")
    summary, found, expected = exchange(hosting_cli, veth, monkeypatch, text, 60)
    assert found.keys() == expected.keys()
    skipped = {key[:2] for key, each in found.items() if each["status"] == "skipped"}
    statuses = [row["status"] for row in rows(hosting_cli, "pusch.csv")]
    assert statuses.count("skipped") == len(skipped) > 0
    assert all(each["pdu"] == (None if key[:2] in skipped else expected[key]["pdu"]) for key, each in found.items())
    assert (summary["pusch"]["slots"]["deadline_us"], summary["cpu"]["skipped"]) == (1500, 0)
    assert any("for PUSCH" in each for each in summary["failures"])


def test_calibration_decodes_packets_in_pinned_memory(emulated_cli):
    assert emulated_cli(RADIO % 1500, module="tests.inline.pusch.pinned_program").stdout.split() == ["4", "0"]


def test_pusch_with_neither_prach_nor_srs_is_the_only_class(hosting_cli, veth, monkeypatch):  # noqa: F811
    text = (RADIO % 10**6).replace("  srs: {period_ms: 10}\n", "").replace("cells: 2", "cells: 1")
    summary, found, expected = exchange(hosting_cli, veth, monkeypatch, text, 160, "--loss", 0.09, lines="all.jsonl")
    assert found.keys() == expected.keys()
    for key, line in expected.items():
        assert_alike(found[key], line)
    statuses = ["skipped" if each["status"] == "lost" else "done" for each in found.values()][::3]
    # The first slot began before the receiver had a clock, and so is no miss.
    assert [row["status"] for row in rows(hosting_cli, "slots.csv") if row["status"] != "idle"][-3:] == statuses[1:]
    assert set(statuses[1:]) == {"skipped", "done"}
    assert summary["pusch"]["passed"] > 0
    assert summary["pusch"]["slots"] is None


def test_a_run_that_cannot_decode_live_pusch_says_why(cli_without_gpu, veth):  # noqa: F811
    done = cli_without_gpu("run", cli_without_gpu.write("s.yml", RADIO % 1500), "--interface", veth[1], status=2)
    assert "decodes PUSCH only on a GPU" in done.stderr
