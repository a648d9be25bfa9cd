"""How a command ends. The test stands in for the radio."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from cotenant.gpu.driver import find_gpu
from cotenant.gpu.mps import Mps
from cotenant.tenants import stopping
from cotenant.tenants.command import Command
from tests.hosts import HERE, until
from tests.support import ROOT

# It launches until it is signalled, computes once more, and then ends as its second argument says.
TRAINER = """
import os, signal, sys, time
sys.path.insert(0, sys.argv[1])
from programs import Card, call, cu
card, ending = Card("kernels.cubin"), sys.argv[2]
def compute():
    cell = card.zeros(1)
    card.launch("step", 0, cell, 7)
    call(cu.cuMemcpyDtoH, value := bytearray(4), cell, 4)
    return value
def note(text):
    with open("driver.log", "a") as log:
        print(text, file=log)
expected, cell, stops = compute(), card.zeros(1), []
signal.signal(signal.SIGINT, signal.SIG_DFL if ending == "no handler" else lambda *_: stops.append(1))
note("ready")
while not stops:
    card.launch("step", 0, cell, 7)
    time.sleep(0.001)
note("saved" if any(expected) and compute() == expected else "wrong")
card.launch("step", 0, cell, 7)
if ending == "raise":
    signal.signal(signal.SIGINT, signal.SIG_DFL), signal.raise_signal(signal.SIGINT)
if ending == "_exit":
    os._exit(0)
if ending == "stay":
    signal.signal(signal.SIGTERM, signal.SIG_IGN), note("staying"), time.sleep(99)
"""
CUT_OFF = "mps terminate_client"


@pytest.fixture
def fake_mps(fake_host, monkeypatch):
    for name in ("LD_LIBRARY_PATH", "FAKE_CUDA_LOG"):
        monkeypatch.setenv(name, fake_host.environment[name])
    monkeypatch.setenv("PATH", f"{ROOT / 'tests/fake_driver'}:{os.environ['PATH']}")
    monkeypatch.chdir(fake_host.folder)
    Path("control").touch()
    return fake_host


def admit(host, is_confined):
    join_info = host.join_info()
    return join_info if is_confined else replace(join_info, config=replace(join_info.config, is_confined=False))


def logged(*kinds):
    path = Path("driver.log")
    return [line for line in path.read_text().splitlines() if line in kinds] if path.exists() else []


def start_trainer(join_info, ending):
    command = Command(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", TRAINER, str(HERE), ending], join_info)
    until(lambda: logged("ready") or not command.is_running)
    return command


def is_gone(pid):
    return not stopping._is_alive(pid)


@pytest.mark.parametrize(
    ("is_confined", "ending", "events"),
    [
        (True, "raise", ["saved"]),
        (False, "raise", ["saved", CUT_OFF]),
        (False, "_exit", ["saved", CUT_OFF]),
        (False, "no handler", [CUT_OFF]),
    ],
)
def test_a_job_saves_its_state_before_it_is_cut_off(fake_mps, is_confined, ending, events):
    start_trainer(admit(fake_mps, is_confined), ending).close()
    assert logged("saved", "wrong", CUT_OFF) == events
    if is_confined:
        assert logged("partitions busy", "partitions idle")[-1] == "partitions idle"


def test_a_job_that_its_stop_kills_first_closes_its_channels(fake_mps, kernel_module, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(kernel_module))
    monkeypatch.setenv("FAKE_KERNEL_LOG", "driver.log")
    code = f"import ctypes\nctypes.CDLL(None).fake_create_context()\n{TRAINER}"
    with closing(Command([sys.executable, "-c", code, str(HERE), "no handler"], admit(fake_mps, True))) as command:
        until(lambda: logged("ready"))
    assert command.exit_status == 128 + signal.SIGINT
    assert logged("partitions busy", "partitions idle", "free 10 0")[-2:] == ["partitions idle", "free 10 0"]


def test_a_job_that_outlasts_its_signals_is_cut_off_and_killed(fake_mps, monkeypatch):
    command = start_trainer(admit(fake_mps, True), "stay")
    (pid,) = command.service.pids
    os.kill(pid, signal.SIGINT)
    until(lambda: logged("staying"))
    monkeypatch.setattr(stopping, "SIGNALS", ((signal.SIGTERM, 0.05), (signal.SIGKILL, 30)))
    command.close()
    assert (logged("saved", CUT_OFF), is_gone(pid)) == (["saved", CUT_OFF], True)


def test_a_process_that_is_left_in_the_background_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_GRACE_S", 0.05)
    with closing(Command(["sh", "-c", 'sleep 99 & echo $! >"$0"; exit 3', str(tmp_path / "pid")], None)) as command:
        until(lambda: not command.is_running)
    assert (is_gone(int((tmp_path / "pid").read_text())), command.exit_status, command.was_stopped) == (True, 3, False)


@pytest.mark.parametrize("on_sigint", ["SIG_DFL", "SIG_IGN"])  # a script's background jobs start with the latter
def test_a_job_whose_parent_is_killed_is_stopped_and_can_still_print(tmp_path, on_sigint):
    job = "trap 'echo saving; echo >saved; exit' INT; echo $$; while :; do sleep 0.05; done"
    script = (
        "import re, signal, sys; from cotenant.tenants.command import Command\n"
        f"signal.signal(signal.SIGINT, signal.{on_sigint})\n"
        "command = Command(['sh', '-c', sys.argv[1]], None, re.compile('(x)'))\n"
        "print(command._stopper._environment_entry.decode(), file=sys.stderr, flush=True); input()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script, job], cwd=tmp_path, env=environment, **pipes) as watchdog:
        pid, folder = (
            int(watchdog.stdout.readline()),
            Path(watchdog.stderr.readline().decode().partition("=")[2]).parent,
        )
        assert folder.is_dir()
        watchdog.kill()
    until(lambda: not folder.exists())
    assert (is_gone(pid), (tmp_path / "saved").exists()) == (True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_confined", [True, False])
def test_a_job_saves_its_state_on_a_card_and_mps_goes_on(real_host, monkeypatch, is_confined):
    monkeypatch.chdir(real_host.folder)
    with closing(Mps(uuid := find_gpu().uuid)) as mps:
        join_info = replace(admit(real_host, is_confined), gpu_uuid=uuid, mps_pipes=mps.pipes)
        with closing(start_trainer(join_info, "exit")):  # it would fail if the other one's end broke MPS
            Path("driver.log").unlink()
            start_trainer(join_info, "raise").close()
            assert logged("saved", "wrong") == ["saved"]
    assert logged("saved", "wrong") == ["saved"] * 2
