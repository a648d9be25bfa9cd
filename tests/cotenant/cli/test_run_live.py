"""`emulate --interface` into `run --interface`, over a veth pair.

A busy host stalls the sender, so the cells allow their packets a whole second.
"""

import json
import os
import shutil
import signal
from contextlib import ExitStack

import pytest

from inline import Sounding, Uplink
from tests.inline.receiver.both_backends import assert_agree
from tests.namespace import configure, veth_pair
from tests.support import SPLIT_GNB


def attempts(cli):
    """Yield for each try at a run that no stall disturbs, with no record. On a quiet machine, that is the first."""
    for _ in range(20):
        shutil.rmtree(cli.folder / "record", ignore_errors=True)
        yield


@pytest.fixture
def veth():
    with ExitStack() as stack:
        try:
            names = stack.enter_context(veth_pair())
        except OSError as error:
            pytest.skip(f"needs a network namespace with a veth pair: {error}")
        yield names


def listening(cli, interface, *options, config="gnb.yml"):
    process = cli.start("run", config, "--interface", interface, "--out", "record", "--json", *options)
    said = ""
    while "Listening on" not in said:
        said += (line := os.read(process.stderr.fileno(), 4096).decode())
        assert line, said
    return process


def indications(text):
    return sorted(
        map(json.loads, text.splitlines()), key=lambda each: (each["time_s"], each["cell"], each.get("rnti", 0))
    )


def exchange(cli, veth, slots, *run_options, sending=()):
    """Return the summary, the live indications, and those of a replay of the same packets."""
    sending = ("--slots", slots, "--first-frame", 254, *sending)
    for _ in attempts(cli):  # a sender that stalls makes a packet late, which none is in the capture
        process = listening(cli, veth[1], "--slots", slots, *run_options)
        sent = cli.json("emulate", "gnb.yml", "--interface", veth[0], *sending)
        summary = json.loads(cli.finish(process, (0, 1)).stdout)
        if not summary["fronthaul"]["dropped"]["late"]:
            break
    if summary["fronthaul"]["noted"]["resyncs"]:  # the sender stalled, so the run has outlasted it
        summary["failures"] = [each for each in summary["failures"] if "with no result" not in each]
    assert summary["fronthaul"]["packets"] - summary["fronthaul"]["dropped"]["foreign"] == sent["packets"]
    assert summary["slots"] == len(cli.slots("record")) == slots
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    replayed = cli("replay", "air.pcap", "--config", "gnb.yml", "--backend", "cpu").stdout
    return summary, indications((cli.folder / "record/indications.jsonl").read_text()), indications(replayed)


@pytest.mark.parametrize("sending", [(), ("--mtu", 256, "--loss", 0.03, "--reorder", 0.1, "--delay-us", 100)])
def test_live_on_the_cpu_gives_what_a_replay_does(cli, veth, sending):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    summary, found, expected = exchange(cli, veth, 100, "--backend", "cpu", sending=sending)
    assert found == expected
    assert (summary["fronthaul"]["dropped"]["lost"] > 0) == bool(sending)
    assert (summary["fronthaul"]["noted"]["frame_wraps"], summary["prach"]["sent"]) == (1, None)
    assert summary["failures"] == []
    assert summary["work_slots"] - (summary["misses"] or 0) == len({(each["frame"], each["slot"]) for each in found})


@pytest.mark.parametrize("backend", ["cpu", "auto"])
def test_lost_packets_and_a_silent_cell_are_misses(fake_cli, veth, backend):
    fake_cli.write("gnb.yml", SPLIT_GNB % (False, True))
    process = listening(fake_cli, veth[1], "--backend", backend, "--deadline-us", 10**6, "--cells", 2, "--slots", 100)
    fake_cli("emulate", "gnb.yml", "--interface", veth[0], "--slots", 160, "--mtu", 256, "--loss", 0.3)
    summary = json.loads(fake_cli.finish(process, 1).stdout)
    assert "cell 1 (PCI 2) is silent: none of its PRACH or SRS came" in summary["failures"]
    assert summary["misses"] >= summary["miss_causes"]["late_input"] > 5  # the silent cell's PRACH alone makes 5


def test_the_slot_loop_follows_the_packets_on_the_fake_card(fake_cli, veth):
    fake_cli.write("gnb.yml", SPLIT_GNB % (False, True))
    summary, found, expected = exchange(fake_cli, veth, 100, "--deadline-us", 10**6, sending=("--mtu", 256))
    assert_agree(found, expected)
    assert all("deadline" in failure for failure in summary["failures"])
    srs = [each for each in found if each["type"] == "srs"]
    assert {(each["backend"], each["fallback"]) for each in found if each not in srs} == {("cpu", False)}
    # The fake card is slow, and what waits for it too long goes to the CPU.
    assert all((each["backend"] == "cpu") == each["fallback"] for each in srs)
    assert summary["cpu"]["fallback"] == sum(each["fallback"] for each in srs) < len(srs)
    unsent = summary["miss_causes"]["late_input"]
    assert summary["skipped"] - unsent == len({each["time_s"] for each in srs if each["fallback"]})
    assert summary["work_slots"] - unsent == len({each["time_s"] for each in srs})


@pytest.mark.gpu
def test_live_on_a_gpu_gives_what_a_replay_does(cli, veth):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    summary, found, expected = exchange(cli, veth, 2000, sending=("--mtu", 256, "--loss", 0.01))
    assert_agree(found, expected)
    assert all("deadline" in failure or "no result" in failure for failure in summary["failures"])
    assert sum(each["backend"] == "gpu" for each in found) > len(found) / 2
    assert summary["cotenant"]["retained"] > 0


def test_python_users_can_listen(cli, veth):
    found = []
    with Uplink(cli.folder / cli.write("gnb.yml", SPLIT_GNB % (False, False)), periodic_srs=False) as uplink:
        uplink.subscribe(found.append)
        uplink.publish(*(Sounding(frame=frame, slot=18, symbol=13, rnti=frame) for frame in (4, 2)))
        uplink.listen(veth[1], 0)
        cli("emulate", "gnb.yml", "--interface", veth[0], "--slots", 100)
        for _ in range(1000):
            uplink.listen(veth[1], 0.01 * (len(found) < 7))
    assert [(each.frame, getattr(each, "rnti", None)) for each in found if each.status == "complete"] == [
        (0, None), (1, None), (2, 2), (2, None), (3, None), (4, 4), (4, None),
    ]  # fmt: skip


def test_a_wrong_compression_ends_the_run(cli, veth):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    cli.write("other.yml", (SPLIT_GNB % (True, True)).replace("ru_ofh:", "ru_ofh:\n  compr_bitwidth_prach: 12"))
    process = listening(cli, veth[1], "--backend", "cpu")
    cli("emulate", "other.yml", "--interface", veth[0], "--slots", 200)
    assert "it fits `compr_method_prach: bfp, compr_bitwidth_prach: 12" in cli.finish(process, 2).stderr


@pytest.mark.parametrize("backend", ["cpu", "auto"])
def test_ctrl_c_while_waiting_says_what_came(fake_cli, veth, backend):
    fake_cli.write("gnb.yml", SPLIT_GNB % (False, True))
    process = listening(fake_cli, veth[1], "--backend", backend, "--deadline-us", 10**6)
    os.killpg(process.pid, signal.SIGINT)
    assert "before the first slot; no PRACH or SRS occasion came: " in fake_cli.finish(process, 130).stderr
    assert not (fake_cli.folder / "record").exists()


@pytest.mark.parametrize("command", ["run", "emulate"])
def test_a_bad_interface_is_named(cli, veth, command):
    assert "eth9: no such network interface; there are lo, " in cli(command, "--interface", "eth9", status=2).stderr
    assert "`cotenant replay` reads" in cli(command, "--interface", cli.write("air.pcap", ""), status=2).stderr
    configure(veth[0], is_up=False)
    assert "veth0: the interface is down" in cli(command, "--interface", veth[0], status=2).stderr
