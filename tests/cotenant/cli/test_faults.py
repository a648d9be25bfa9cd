"""What can go wrong around a host that is left running, on the fake card and with real processes."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from cotenant.hbm_guard.holds import MAX_WAIT_NS, TABLE_DTYPE
from tests.cotenant.cli.hosting import ALONE, hosting
from tests.hosts import until
from tests.support import BUILT_IN, RADIO, TINY, children


def test_a_radio_that_dies_is_restarted_before_its_cotenant_and_the_gap_is_reported(fake_cli, tiny):
    with hosting(fake_cli, tiny) as host:
        first = children(host.process)
        host.kill(RADIO)
        host.await_event("cotenant_restarted")
        until(lambda: any(each["throughput"] for each in fake_cli.json("status")["cotenants"]))
        second = children(host.process)
    assert second[RADIO] != first[RADIO]
    assert second[BUILT_IN] != first[BUILT_IN]
    (gap,) = host.summary["gaps"]
    lost = [int(slot["slot"]) for slot in fake_cli.slots("record") if slot["status"] == "lost"]
    assert lost == list(range(gap["slot"], gap["slot"] + gap["slots"]))
    assert (gap["cause"], gap["slots"]) == (
        "the radio was killed by signal 9",
        pytest.approx(gap["seconds"] * 2000, abs=2),
    )
    assert host.summary["misses"] >= len(lost) > 0
    assert (host.summary["cotenant"]["restarts"], host.summary["wrong"], host.failures) == (1, 0, [])
    assert host.said.index("The radio runs again") < host.said.index("is started again")


def test_a_restart_does_not_lengthen_a_run(fake_cli, tiny):
    process = fake_cli.start("run", tiny, *ALONE, "--slots", 16_000, "--out", "record", "--json")
    fake_cli.wait_for_slots(process, "record", 200)
    os.kill(children(process)[RADIO], signal.SIGKILL)
    summary = json.loads(fake_cli.finish(process, 1).stdout)
    assert (summary["slots"], len(summary["gaps"])) == (16_000, 1)


def test_a_command_that_is_there_at_two_lost_contexts_is_quarantined(fake_cli, tiny, program):
    command = ("exec", "--restart", "--", *program("busy", "never"))
    with hosting(fake_cli, tiny, *ALONE) as host:
        guest = fake_cli.start(*command)
        for _ in range(2):
            assert guest.stdout.readline() == '"launched"\n'
            host.lose_context()
        assert "ended by a fault, and is quarantined" in fake_cli.finish(guest, 1).stderr
        assert "was there at two faults, and is refused" in fake_cli(*command, status=2).stderr
        assert fake_cli("exec", "--", *program("updates")).stdout == "[1, 2, 3]\n"
    assert ["CUDA" in gap["cause"] for gap in host.summary["gaps"]] == [True, True]
    assert (fake_cli.folder / "driver.log").read_text().count("mps terminate_client") >= 2


def test_the_hosts_own_command_is_restarted_and_a_run_for_ever_outlasts_it(fake_cli, tiny):
    script = (
        "import os, time; print(file=open('starts', 'a'), flush=True); time.sleep(99 * (os.stat('starts').st_size < 2))"
    )
    with hosting(fake_cli, tiny, "--restart", "--", sys.executable, "-c", script) as host:
        until((fake_cli.folder / "starts").exists)
        host.lose_context()
        until(lambda: (fake_cli.folder / "starts").read_text() == "\n\n")
        host.run_on(3000)
    assert (host.summary["cotenant"]["restarts"], host.summary["cotenant"]["exit_status"], host.failures) == (1, 0, [])


def test_a_restart_waits_for_gpu_memory_and_revives_mps(fake_cli, tiny):
    with hosting(fake_cli, tiny, *ALONE) as host:
        (host.mps_pipes() / "control").unlink()
        assert "MPS daemon at" in fake_cli("exec", "--", "true", status=2).stderr
        (full := fake_cli.folder / "full").touch()
        host.kill(RADIO)
        until(lambda: (fake_cli.folder / "driver.log").read_text().count("context drained") >= 2)
        assert "being restarted" in fake_cli("exec", "--", "true", status=2).stderr
        full.unlink()
        host.await_event("gap")
        fake_cli("exec", "--", "true")
    assert (fake_cli.folder / "driver.log").read_text().count("mps start") == 2
    assert (len(host.summary["gaps"]), host.failures) == (1, [])


def test_a_radio_that_cannot_start_again_leaves_a_summary(fake_cli, tiny):
    with hosting(fake_cli, tiny, *ALONE) as host:
        (fake_cli.folder / "full").touch()
        host.kill(RADIO)
        until(lambda: (fake_cli.folder / "driver.log").read_text().count("context drained") >= 2)
    assert "killed by signal 9, and did not start again" in host.failures[0]
    assert host.summary["gaps"][0]["slots"] > 0


def test_the_holds_of_a_stalled_radio_run_out_and_it_is_replaced(fake_cli, optimistic):
    with hosting(fake_cli, fake_cli.write(optimistic, TINY + "hold: always\n"), *ALONE) as host:
        (page,) = (
            path for path in Path(f"/proc/{host.process.pid}/fd").iterdir() if "fake-device" in str(path.resolve())
        )
        host.kill(RADIO, signal.SIGSTOP)
        time.sleep(0.1)
        with page.open("rb") as stream:
            (table,) = np.frombuffer(stream.read(TABLE_DTYPE.itemsize), TABLE_DTYPE)
        assert 0 < table["holds"]["lease_ns"].max() <= MAX_WAIT_NS
        assert (table["holds"]["start_ns"] + table["holds"]["lease_ns"]).max() < time.time_ns()
        host.await_event("gap")
    assert host.summary["gaps"][0]["cause"] == "the radio finished no slot for 15 s"


def stop_when(host, is_wanted, command=None):
    """Stop the built-in co-tenant, or else the first command, at a time when its words in the claims are as wanted."""
    pid = command or children(host.process)[BUILT_IN]

    def is_caught():
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.01)
        os.kill(pid, signal.SIGSTOP)
        until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
        return is_wanted(host.claims()[1 if command else 0])

    until(is_caught)


def test_a_cotenant_that_stalls_with_no_claim_and_then_dies_costs_the_radio_nothing(fake_cli, held):
    with hosting(fake_cli, held, "--cotenant", "flooder") as host:
        stop_when(host, lambda claim: claim["busy_until_ns"] and not claim["tier"])
        host.await_event("stalled")
        first = len(fake_cli.slots("record"))
        host.run_on()
        host.kill(BUILT_IN)
        host.await_event("cotenant_failed")
        host.run_on()
    ran = [slot for slot in fake_cli.slots("record")[first:] if slot["status"] == "done"]
    assert {(slot["tier"], slot["claimed_tier"]) for slot in ran} == {("8", "0")}
    assert (host.failures, host.summary["gaps"]) == (["the co-tenant was killed by signal 9"], [])


def test_a_cotenant_claims_what_is_not_announced_and_its_claim_ends_when_it_is_killed(fake_cli, held):
    with hosting(fake_cli, held, "--cotenant", "flooder") as host:
        host.kill(RADIO, signal.SIGSTOP)
        stop_when(host, lambda claim: claim["tier"])
        host.kill(RADIO, signal.SIGCONT)
        until(lambda: host.run_on()["planned_tier"] == "16")
        assert [host.run_on()[key] for key in ("tier", "claimed_tier", "hold")] == ["16", "16", "0"]
        host.kill(BUILT_IN)
        until(lambda: host.run_on()["tier"] == "8")
        assert not host.claims()["tier"].any()


def test_a_command_that_stalls_or_stops_reporting_is_named(fake_cli, tiny, program):
    def states():
        return sorted(each["state"] for each in fake_cli.json("status")["cotenants"])

    with hosting(fake_cli, tiny, *ALONE) as host:
        guests = []
        for _ in range(2):
            guests.append(fake_cli.start("exec", "--", *program("busy", "never")))
            assert guests[-1].stdout.readline() == '"launched"\n'
        command = int(Path(f"/proc/{guests[0].pid}/task/{guests[0].pid}/children").read_text().split()[0])
        stop_when(host, lambda claim: claim["busy_until_ns"], command)
        for pid, state in ((command, "stalled"), (guests[1].pid, "silent")):
            os.kill(pid, signal.SIGSTOP)
            try:
                until(lambda state=state: states() == ["running", state])
                host.run_on()
            finally:
                os.kill(pid, signal.SIGCONT)
            until(lambda: states() == ["running"] * 2)
    assert all("the host ended first" in guest.communicate(timeout=120)[1] for guest in guests)


def test_a_suspended_supervisor_loses_no_slot(fake_cli, tiny):
    with hosting(fake_cli, tiny, *ALONE) as host:
        host.process.send_signal(signal.SIGSTOP)
        time.sleep(5)  # longer than the socket's buffer and the rings last
        host.process.send_signal(signal.SIGCONT)
        host.run_on(10_000)
    assert (host.summary["miss_causes"]["late_input"], host.summary["gaps"], host.failures) == (0, [], [])


def test_a_card_has_one_host_and_a_dead_ones_socket_is_no_obstacle(fake_cli, tiny):
    dead = fake_cli.start("run", tiny, *ALONE, "--forever", "--out", "dead")
    fake_cli.wait_for_slots(dead, "dead", 1)
    for command in ("run", "calibrate"):
        assert "another host is running on Fake GPU" in fake_cli(command, tiny, status=2).stderr
    dead.kill()
    fake_cli.finish(dead, -signal.SIGKILL)
    (stale,) = fake_cli.folder.glob("cotenant/*.sock")
    assert "no host is running" in fake_cli("exec", "--", "true", status=2).stderr
    stale.with_name("GPU-1.sock").hardlink_to(stale)
    with hosting(fake_cli, tiny, *ALONE):
        fake_cli("exec", "--device", 0, "--", "true")
        fake_cli("exec", "--", "true")


def test_the_loop_gets_the_core_that_is_named(fake_cli, tiny):
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    with hosting(fake_cli, tiny, *ALONE, "--cpu", min(cores)) as host:
        pids = (host.process.pid, children(host.process)[RADIO])
        threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
        on_it = [each for each in (os.sched_getaffinity(int(thread.name)) for thread in threads) if min(cores) in each]
    assert (on_it, host.summary["loop"]["core"]) == ([{min(cores)}], min(cores))
