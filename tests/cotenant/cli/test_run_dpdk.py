"""`run` and `emulate` through DPDK's virtual devices. As in test_run_live.py, packets are allowed a whole second."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from cotenant.app.job import read_cells, read_job
from inline._native import BUFFER_BYTES
from inline.fronthaul.capture import Capture, Frame, pcap_writer
from inline.fronthaul.connection import InterfaceOptions, connect
from inline.pusch.sender import SentPusch
from inline.receiver import live
from inline.receiver.intake import Intake
from inline.receiver.layout import DEFAULT_DEPTH
from inline.workload import as_configured
from tests.cache import build
from tests.cotenant.cli.test_run_live import attempts, indications, listening
from tests.inline.pusch.test_packets import CELLS as PUSCH_CELLS
from tests.inline.pusch.test_workload import write_profiles
from tests.inline.receiver.air import Air, changed, is_prach, with_sections
from tests.inline.receiver.both_backends import assert_agree
from tests.support import SPLIT_GNB

pytest.importorskip("inline._dpdk", reason="the package was built without DPDK")

TWO_WORKERS = f"--lcores (0-2)@({','.join(map(str, sorted(os.sched_getaffinity(0))[:4]))})"
CPU = ("--backend", "cpu")
# A file does not pause in the downlink slots, so the ring must span them. Its first 31 slots count too.
FROM_FILE = ("--ring-depth", 32, "--slots", 73)


@pytest.fixture(scope="session")
def fake_nic(tmp_path_factory):
    flags = subprocess.check_output(["pkg-config", "--cflags", "libdpdk"], text=True).split()
    source, output = Path(__file__).with_name("fake_nic.c"), tmp_path_factory.mktemp("fake_nic") / "fake_nic.so"
    build("cc", "-shared", "-fPIC", "-DALLOW_EXPERIMENTAL_API", *flags, source, "-lrte_net", "-ldl", output=output)
    return output


def preload(cli, library, words):
    preloaded = f"{cli.environment.get('LD_PRELOAD', '')} {library}"
    cli.environment.update(LD_PRELOAD=preloaded, FAKE_NIC=words, FAKE_NIC_LOG=str(cli.folder / "nic.log"))


def memif():
    """Return the sender's and the receiver's end of a new link."""
    common = f"net_memif0,socket=cotenant-test-{uuid.uuid4().hex}"
    return f"{common},bsize=9728,rsize=8", f"{common},role=server"


def write(path, frames):
    with path.open("wb") as stream:
        pcap_writer(stream)(frames)


def received(cli):
    return indications((cli.folder / "record/indications.jsonl").read_text())


def replayed(cli, *options):
    return indications(cli("replay", "air.pcap", "--config", "gnb.yml", *CPU, *options).stdout)


@pytest.mark.parametrize("options", [("--gps-time",), ("--eal-args", TWO_WORKERS)], ids=["gps", "two_queues"])
def test_memif_between_two_processes_gives_what_a_replay_does(cli, options):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    sending = ("--cells", 2, "--slots", 100, "--mtu", 256, "--loss", 0.02, "--duplicate", 0.1, "--reorder", 0.1)
    for _ in attempts(cli):  # if one sending thread stalls, the other's packets move the ring past its slot
        sender, receiver = memif()
        process = listening(cli, receiver, *CPU, "--cells", 2, "--slots", 100, *options)
        sent = cli.json("emulate", "gnb.yml", "--interface", sender, *sending, *options)
        counts = json.loads(cli.finish(process, (0, 1)).stdout)["fronthaul"]
        if not counts["dropped"]["late"] or sent["late_us"] < 500 * (DEFAULT_DEPTH - 1):
            break
    assert (counts["packets"], sent["late"], sent["unsent"]) == (sent["packets"], 0, 0)
    assert counts["dropped"]["duplicate"] == sent["impaired"]["duplicated"]
    assert counts["dpdk"] == [{"interface": "net_memif0", "queues": len(options), "steering": "software"}]
    if "--gps-time" in options:
        assert [(each["early"], each["late"]) for each in counts["timing"]] == [(0, 0)] * 2
        assert sum(each["on_time"] for each in counts["timing"]) == sent["packets"]
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    assert received(cli) == replayed(cli, "--cells", 2)


def test_a_run_counts_every_packet_of_a_burst_and_recovers(cli):
    """The first of the burst are late. The run has fewer buffers than packets, so any that it kept would be missed."""
    cli.write("gnb.yml", SPLIT_GNB.replace("1000000", "200000") % (True, True) + "  mtu: 256\n")
    sending = ("--cells", 4, "--slots", 1500, "--loss", 0.05, "--duplicate", 0.1, "--reorder", 0.2)
    both = ("--gps-time", "--eal-args", TWO_WORKERS)
    layout = Intake(read_cells([str(cli.folder / "gnb.yml")], 4), 4, has_gpu=False).layout
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    expected, caught_up_s = replayed(cli, "--cells", 4), 0.025 + 2 * 0.3
    after = [each for each in expected if each["time_s"] >= caught_up_s]
    for _ in attempts(cli):  # a busy machine may stall either end after the burst too, but the counts must add up
        sender, receiver = memif()
        process = listening(cli, receiver, *CPU, "--cells", 4, "--slots", 1500, *both)
        sent = cli.json("emulate", "gnb.yml", "--interface", sender, *sending, "--burst-us", 300_000, *both)
        counts, found = json.loads(cli.finish(process, 1).stdout)["fronthaul"], received(cli)
        dropped = {name: count for name, count in counts["dropped"].items() if name != "lost"}
        assert counts["packets"] == sum(counts["classified"].values()) + sum(dropped.values())
        assert counts["packets"] == sum(sum(each.values()) for each in counts["timing"])
        outcome = (counts["packets"], dropped["overflow"], found[-len(after) :])
        if outcome == (sent["packets"], 0, after):
            break
    assert outcome == (sent["packets"], 0, after)
    assert min(dropped["late"], counts["dropped"]["lost"]) > 0
    assert sent["packets"] > 2 * layout.memory_bytes // BUFFER_BYTES
    assert len(after) < len(found) < len(expected)


def test_a_zero_copy_peer_writes_into_the_buffers_that_the_card_reads(fake_cli, monkeypatch):
    """The run is memif's client. Its two lcores share a core, and so a thread."""
    cli, link = fake_cli, f"net_memif0,socket=cotenant-test-{uuid.uuid4().hex}"
    job = read_job(cli.folder / cli.write("gnb.yml", SPLIT_GNB % (False, True)), cells=2)
    spec = live.spec(as_configured(job.workload), connect("lo", InterfaceOptions(), job.network), 4, cli.folder)
    write_profiles(cli, SimpleNamespace(workload=spec), monkeypatch)
    sending = ("--cells", 2, "--slots", 60, "--mtu", 256, "--duplicate", 0.1)
    run = ("run", "gnb.yml", "--cells", 2, "--eal-args", f"--lcores (0-2)@{min(os.sched_getaffinity(0))}")
    for more, words in (("", "add `,rsize=8`"), (",rsize=8", "server must be started first. ")):
        said = cli(*run, *CPU, "--interface", f"{link},zero-copy=yes{more}", status=2).stderr
        assert words in said
        assert "Operation not" not in said
    server = ("--interface", f"{link},role=server", "--eal-args", TWO_WORKERS, "--json")
    sender = cli.start("emulate", "gnb.yml", *server, *sending)
    assert any("Waiting for the receiver" in line for line in sender.stderr)
    run += ("--mode", "radio-only", "--deadline-us", 10**6, "--slots", 60, "--out", "record")
    summary = cli.json(*run, "--interface", f"{link},zero-copy=yes,rsize=8", status=(0, 1))
    assert summary["fronthaul"]["packets"] == json.loads(cli.finish(sender).stdout)["packets"]
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    assert_agree(received(cli), replayed(cli, "--cells", 2))
    assert any(each["backend"] == "gpu" for each in received(cli))


def test_the_frames_that_dpdk_sends_are_those_of_a_capture(cli):
    cli.write("gnb.yml", SPLIT_GNB % (True, True) + "  compr_bitwidth_ul: 8\n")
    sending = ("--slots", 60, "--mtu", 596, "--delay-us", 900)  # which leaves a short frame of one PRB
    cli("emulate", "gnb.yml", "--interface", "net_pcap0,tx_pcap=sent.pcap", *sending)
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    sent, expected = ([each.data for each in Capture(cli.folder / name)] for name in ("sent.pcap", "air.pcap"))
    assert sent == expected
    assert min(map(len, sent)) == 60


def test_a_config_s_two_ports_are_merged_in_order_of_slots(cli):
    """All of each port's frames are there at once, so one must not close the other's slots. Nor is any late."""
    devices = " ".join(f"--vdev net_pcap{n},rx_pcap={n}.pcap" for n in range(2))
    text = (SPLIT_GNB % (True, True)).partition("  ta4_max:")[0]
    text += "  cells: [{network_interface: net_pcap0}, {network_interface: net_pcap1}]\ncells: [{pci: 1}, {pci: 2}]\n"
    cli.write("gnb.yml", f"{text}hal: {{eal_args: '{devices} {TWO_WORKERS}'}}\n")
    cli("emulate", "gnb.yml", "-o", "air.pcap", "--slots", 200, "--mtu", 256)
    frames = list(Capture(cli.folder / "air.pcap"))
    others = [changed(frames[0], b"\1" * size) for size in (60, 20_000)]
    for cell in range(2):
        write(cli.folder / f"{cell}.pcap", [*others, *(each for each in frames if each.data[11] == cell)])
    summary = cli.json(
        "run", "gnb.yml", "--interface", "config", *CPU, "--ring-depth", 32, "--slots", 213, "--out", "record"
    )
    assert {name: count for name, count in summary["fronthaul"]["dropped"].items() if count} == {"foreign": 4}
    assert received(cli) == replayed(cli)


def test_workers_that_share_a_queue_keep_its_frames_in_order(cli):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    impaired = ("--mtu", 256, "--duplicate", 0.1, "--reorder", 0.2)
    cli("emulate", "gnb.yml", "-o", "air.pcap", "--cells", 4, "--slots", 200, *impaired)
    run = ("run", "gnb.yml", "--interface", "net_pcap0,rx_pcap=air.pcap", *CPU, "--cells", 4, "--ring-depth", 32)
    alone = cli.json(*run, "--slots", 213)["fronthaul"]
    assert cli.json(*run, "--slots", 213, "--eal-args", TWO_WORKERS, "--out", "record")["fronthaul"] == alone
    assert alone["noted"]["reordered"] > 0
    assert received(cli) == replayed(cli, "--cells", 4)


OPEN_PORT = """
import sys
from cotenant.scenarios import scenario
from inline.config.reader import read_network
from inline.fronthaul import connection, dpdk
from inline.receiver.intake import Intake

network = read_network(scenario.load("gnb.yml"), 2)
intake = Intake(network, 4, has_gpu=False)
intake.open(None, is_live=True)
dpdk.start(chosen := connection.connect(sys.argv[1], connection.InterfaceOptions(sys.argv[2]), network))
ports = dpdk.DpdkPorts(chosen, network, intake.receiver)
"""
DESCRIBE = """
print(ports.setups)
try:
    dpdk.gpu_memory(chosen, 1, 1)
except RuntimeError as error:
    print(error)
"""
UNTIL_ALL_HAVE_CLASSIFIED = """
while not all(counts := ports.native.counts().num_classified):
    intake.receiver.listen(ports.native.address, 1_000_000)
print(len(counts), ports.setups)
ports.close()
"""
DECODE = """
import sys
from inline import PuschIndication, Uplink

with Uplink("s.yml", backend="cpu") as uplink:
    uplink.subscribe(lambda each: isinstance(each, PuschIndication) and print(each.rx_data.pdu.hex()))
    uplink.listen(sys.argv[1], 0)
    print("listening", flush=True)
    input()
    uplink.listen(sys.argv[1], 0.3)
    uplink.flush()
"""
RULES = [
    f"{source} {tag} aefe priority {int(source == 'any')} queue {queue}"
    for source, queue in (("70:B3:D5:E1:5B:06", 0), ("02:00:00:01:00:01", 1), ("any", 0))
    for tag in ("tagged", "untagged")
]


def on_open_port(cli, program, interface):
    command = [sys.executable, "-c", OPEN_PORT + program, interface, TWO_WORKERS]
    return subprocess.check_output(command, cwd=cli.folder, env=cli.environment, text=True, timeout=240)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="lcores on one core share a thread")
def test_without_flow_rules_every_worker_classifies_frames_of_the_one_queue(cli):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    write(cli.folder / "one.pcap", [Frame(0, b"\1" * 60, 60)])
    printed = on_open_port(cli, UNTIL_ALL_HAVE_CLASSIFIED, "net_pcap0,rx_pcap=one.pcap,infinite_rx=1")
    assert printed == "2 [('net_pcap0', 1, 'software')]\n"


@pytest.mark.parametrize(
    ("words", "steering", "calls"),
    [
        ("no-gpu shared", "isolated", ["isolate 1", *RULES]),
        ("no-gpu shared untagged-refused", "software", ["isolate 1", RULES[0], "flush", "isolate 0"]),
    ],
)
def test_a_nic_gets_rules_for_each_radio_unit_or_none(cli, fake_nic, words, steering, calls):
    cli.write("gnb.yml", SPLIT_GNB % (True, "true, ru_mac_addr: '70:b3:d5:e1:5b:06'"))
    write(cli.folder / "none.pcap", [])
    preload(cli, fake_nic, words)
    printed = on_open_port(cli, DESCRIBE, "net_pcap0,rx_pcap=none.pcap,rx_pcap=none.pcap")
    assert printed.startswith(f"[('net_pcap0', 2, '{steering}')]\ngpudev does not have this GPU")
    assert (cli.folder / "nic.log").read_text().splitlines() == calls


def test_the_fake_card_reads_the_frames_in_gpu_memory_or_says_why_not(fake_cli, fake_nic):
    cli = fake_cli
    cli.write("gnb.yml", SPLIT_GNB % (False, True))
    cli("emulate", "gnb.yml", "-o", "air.pcap", "--slots", 60)
    frames = list(Capture(cli.folder / "air.pcap"))
    last = next(n for n, each in reversed(list(enumerate(frames))) if not is_prach(each))
    tagged = [changed(each, each.data[:12] + b"\x81\0\0\1" + each.data[12:]) for each in frames]
    tagged[last] = with_sections(tagged[last], lambda prbs: [range(9, prbs), range(9)])  # it takes a table
    write(cli.folder / "air.pcap", tagged)
    expected = replayed(cli)
    run = ("run", "gnb.yml", "--interface", "net_pcap0,rx_pcap=air.pcap", "--deadline-us", 10**6, *FROM_FILE)
    run += ("--mode", "radio-only", "--gpu-buffers")
    preload(cli, fake_nic, "")
    cli(*run, "--out", "record", status=(0, 1))
    assert_agree(received(cli), expected)
    assert any(each["backend"] == "gpu" for each in received(cli))
    assert "freed" in (cli.folder / "nic.log").read_text()

    preload(cli, fake_nic, "unwritten")
    assert "frames came, but the NIC wrote none to GPU memory" in cli(*run, status=(1, 2)).stderr


@pytest.mark.gpu
def test_a_gpu_reads_the_buffers_that_dpdk_fills(cli):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    sender, receiver = memif()
    sending = ("--slots", 2000, "--mtu", 256)
    process = listening(cli, receiver, "--slots", 2000, "--gps-time")
    cli("emulate", "gnb.yml", "--interface", sender, "--gps-time", *sending)
    cli.finish(process, (0, 1))
    cli("emulate", "gnb.yml", "-o", "air.pcap", *sending)
    found = received(cli)
    assert_agree(found, replayed(cli))
    assert sum(each["backend"] == "gpu" for each in found) > len(found) / 2


def test_pusch_goes_through_memif_to_its_transport_blocks(cli):
    cli.write("s.yml", f"radio: {{{PUSCH_CELLS}}}")
    sender, receiver = memif()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", DECODE, receiver], cwd=cli.folder, env=cli.environment, **pipes
    ) as own:
        assert own.stdout.readline() == "listening\n"
        cli("emulate", "s.yml", "--interface", sender, "--slots", 5)
        found = own.communicate("\n", timeout=60)[0].split()
    sent = [each.signal.pdu.hex() for each in Air(PUSCH_CELLS, slots=5).sent if isinstance(each.signal, SentPusch)]
    assert sorted(found) == sorted(sent) != []


def test_an_interrupted_sender_has_sent_all_that_it_counts(cli):
    cli.write("s.yml", "radio: {bandwidth_mhz: 10, num_rx: 1, tdd: U, pusch: {prbs: 1, channel: awgn}}")
    sending = cli.start("emulate", "s.yml", "--interface", "net_pcap0,tx_pcap=sent.pcap", "--seconds", 60, "--json")
    while not ((path := cli.folder / "sent.pcap").exists() and path.stat().st_size > 10_000):
        assert sending.poll() is None, sending.stderr.read()
        time.sleep(0.01)
    sending.send_signal(2)
    assert json.loads(cli.finish(sending).stdout)["packets"] == sum(1 for _ in Capture(path))


def test_a_device_that_would_drop_all_is_not_sent_to(cli):
    write(cli.folder / "air.pcap", [])
    assert "give it tx_pcap=FILE" in cli("emulate", "--interface", "net_pcap0,rx_pcap=air.pcap", status=2).stderr


def test_the_sender_outlives_the_receiver(cli):
    cli.write("gnb.yml", SPLIT_GNB % (True, True))
    sender, receiver = memif()
    process = listening(cli, receiver, *CPU, "--slots", 20)
    sending = cli.start("emulate", "gnb.yml", "--interface", sender, "--seconds", 60, "--json")
    cli.finish(process, (0, 1))
    sending.send_signal(2)
    assert json.loads(cli.finish(sending).stdout)["unsent"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("net_pcap0,rx_pcap=absent.pcap",), "absent.pcap: No such file"),
        (("net_null0", "--eal-args", "--no-such"), "unrecognized option '--no-such'"),
        (("net_null0", "--gpu-buffers"), "--gpu-buffers needs a run on a GPU"),
        (("ffff:ff:1f.7", "--eal-args", "--no-pci --no-huge --no-shconf"), "DPDK has no port ffff:ff:1f.7"),
    ],
)
def test_what_dpdk_refuses_is_explained_briefly(cli, options, message):
    done = cli("run", cli.write("gnb.yml", SPLIT_GNB % (True, True)), *CPU, "--interface", *options, status=2)
    assert message in done.stderr
    assert not done.stdout
    assert len(done.stderr.splitlines()) < 8
