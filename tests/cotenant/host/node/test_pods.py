"""A pod's processes, in a PID namespace and with links for their mounts. The test stands in for the radio."""

import base64
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import pytest

from cotenant.gpu.memory import GIB
from cotenant.host.control import ask_offer
from cotenant.host.node import files
from cotenant.host.node.allocations import Allocations
from cotenant.tenants import gating
from tests.hosts import until

PROGRAM = Path(__file__).with_name("pod_program.py")
UNSHARE = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    if subprocess.run([*UNSHARE, "--mount", "true"], capture_output=True).returncode:
        pytest.skip("this user may not create namespaces")


class Pod:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def read(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()

    def tell(self):
        print(file=self.process.stdin, flush=True)

    @property
    def pid(self):
        """Our ID of its process 1."""
        return int(Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text())

    def signal(self, number=signal.SIGTERM):
        """Signal process 1, as the kubelet does."""
        os.kill(self.pid, number)

    @property
    def is_drained(self):
        return self._log.read_text().splitlines()[-1] == "partitions idle"

    def end(self):
        """Return the exit status, whether the last work had finished, and the messages."""
        self.process.wait(60)
        return self.process.returncode, self._log.exists() and self.is_drained, self.process.stderr.read()


class Node:
    def __init__(self, stack, fake_host):
        self._stack, self._fake_host, self.root, self._count = stack, fake_host, fake_host.folder / "node", 0
        files.install_libraries(self.root)
        self.pods = self.open()

    def open(self):
        pods = self._stack.enter_context(ExitStack())
        allocations = pods.enter_context(closing(Allocations(self.root, "GPU-0")))
        self.close = pods.close
        return allocations

    def allocate(self, first=0, gib=4):
        """Return a folder that has what the container's /cotenant would."""
        self.pods.follow(ask_offer("GPU-0").config)
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short enough for a socket
        for mount in self.pods.allocate(first, gib):
            if mount.container_path.startswith("/cotenant/"):
                (folder / Path(mount.container_path).name).symlink_to(mount.host_path)
        return folder

    def run(self, mounted, *command, **variables):
        self._count += 1
        log, preload = self.root / f"{self._count}.log", (self.root / "ld.so.preload").read_text()
        preload = ":".join(preload.replace("/cotenant", str(mounted)).split())
        environment = {**self._fake_host.environment, "FAKE_CUDA_LOG": str(log), "HOSTNAME": "a", **variables}
        words = [*UNSHARE, "env", f"LD_PRELOAD={preload}", *map(str, command)]
        process = self._stack.enter_context(subprocess.Popen(words, env=environment, **PIPES))
        self._stack.callback(process.kill)
        return Pod(process, log)

    def program(self, *how):
        return sys.executable, PROGRAM, self._fake_host.cubin, *how

    def start(self, mounted, *command, **variables):
        pod = self.run(mounted, *(command or self.program()), **variables)
        assert pod.read() == "working"
        return pod


@pytest.fixture
def card(control, tmp_path):
    return control(pipes=tmp_path / "node/GPU-0/mps")


@pytest.fixture
def node(card, fake_host):
    with ExitStack() as stack:
        yield Node(stack, fake_host)


def test_only_a_pod_that_is_killed_outright_leaves_work_in_flight(node, card):
    mounted = node.allocate()
    pod = node.start(mounted, COTENANT_WEIGHT="3")
    (entry,) = card.registry.describe()
    assert (entry["program"], entry["weight"], entry["limit_bytes"]) == ("pod a", 3, 4 * GIB)
    pod.signal(signal.SIGKILL)
    assert not pod.end()[1]
    pod = node.start(mounted)
    pod.signal()
    assert pod.end() == (143, True, "")
    until(lambda: not card.registry.describe())


def test_a_shell_that_is_process_1_ends_after_its_child_has_drained(node):
    pod = node.start(node.allocate(), "sh", "-c", '"$@" & wait', "sh", *node.program())
    pod.signal()
    assert pod.end() == (143, True, "")


def test_a_pod_is_admitted_with_its_context_and_closes_its_channels(node, card, kernel_module):
    log = node.root / "kernel.log"
    script = "import os, sys; os.environ['LD_PRELOAD'] += ':' + sys.argv[1]; os.execv(sys.argv[2], sys.argv[2:])"
    command = (sys.executable, "-c", script, kernel_module, *node.program("opens_channels"))
    pod = node.run(node.allocate(), *command, FAKE_KERNEL_LOG=str(log))
    assert (pod.read(), len(card.registry.describe())) == ("open", 1)
    pod.tell()
    assert pod.read() == "working"
    pod.signal()
    assert (pod.end(), log.read_text().splitlines()[-1]) == ((143, True, ""), "free 10 0")


def test_a_handler_may_use_the_gpu_to_save(node):
    pod = node.start(node.allocate(), *node.program("saves"))
    pod.signal()
    assert (pod.read(), pod.end()) == ("saved", (0, True, ""))


def test_a_pod_that_outlasts_its_grace_is_drained_before_the_kubelet_kills_it(node, card):
    mounted = node.allocate()
    assert "COTENANT_GRACE_S must be" in node.run(mounted, *node.program(), COTENANT_GRACE_S="30s").end()[2]
    pod = node.start(mounted, *node.program("lingers"), COTENANT_GRACE_S="0.2")
    pod.signal()
    assert pod.read() == "lingering"
    until(lambda: not card.registry.describe())
    pod.signal(signal.SIGKILL)
    assert pod.end()[1]


def test_a_pod_with_any_grace_period_is_drained_when_the_kubelet_may_kill_it(node, fake_host):
    pod = node.start(node.allocate(), *node.program("lingers"))
    signalled_ns = time.monotonic_ns()
    pod.signal()

    def has_paused():
        """Whether nothing ran for 0.2 s around a whole second after the signal, and something did later."""
        pairs = [(a.end_ns - signalled_ns, b.start_ns - signalled_ns) for a, b in pairwise(fake_host.kernel_runs())]
        return any(end < n * 10**9 < start - 2 * 10**8 for end, start in pairs for n in range(1, 25))

    until(has_paused)


def test_a_kill_within_a_pod_drains_its_target(node):
    pod = node.start(node.allocate(), *node.program("kills"))
    pod.tell()
    assert (pod.read(), pod.is_drained) == ("-9", True)


def test_process_1_exits_only_once_the_others_have_drained(node):
    pod = node.start(node.allocate(), *node.program("abandons"))
    pod.tell()
    assert pod.end() == (3, True, "")


def test_process_1_of_a_sandbox_within_the_pod_ends_no_other(node):
    script = '"$@" & read _; unshare --pid --fork true; echo ended; read _'
    pod = node.start(node.allocate(), "sh", "-c", script, "sh", *node.program())
    pod.tell()
    assert (pod.read(), len(node.pods._by_name["0-4"]._tenant.service.pids)) == ("ended", 1)


def test_a_pod_ends_with_its_host_and_follows_the_next_one(node, card, control):
    mounted = node.allocate()
    pod = node.start(mounted)
    card.close()
    assert pod.end() == (75, True, "cotenant: the host of this card has stopped, so this process ends\n")
    assert "this pod cannot use the GPU: no host is running" in node.run(mounted, *node.program()).end()[2]
    node.close()
    assert "the cotenant host of this node does not answer" in node.run(mounted, *node.program()).end()[2]
    control(pipes=node.pods.mps.pipes, sm_step=2)
    pods = node.open()
    assert "the host's settings have changed" in node.run(mounted, *node.program()).end()[2]
    pods.follow(ask_offer("GPU-0").config)
    node.start(mounted)
    node.close()


def test_a_fault_ends_a_pod_and_a_second_one_quarantines_it(node, card):
    mounted = node.allocate()
    for _ in range(2):
        pod = node.start(mounted)
        card.registry.evict()
        status, _, said = pod.end()
        assert (status, "a fault has ended the radio" in said) == (75, True)
        until(lambda: not card.registry.describe())
        card.registry.readmit()
    assert "was there at two faults" in node.run(mounted, *node.program()).end()[2]
    node.start(mounted, HOSTNAME="b")


def test_a_pod_is_refused_without_mps_and_joins_once_that_is_back(node):
    mounted = node.allocate()
    for socket, cause in (
        (node.root / "GPU-0/mps/control", "MPS daemon does not answer"),
        (mounted / "pod/control", "not under the host's MPS"),
    ):
        socket.rename(away := node.root / "away")
        status, _, said = node.run(mounted, *node.program()).end()
        assert (status, cause in said) == (1, True)
        node.pods.mps.revive()
    assert not (node.root.parent / "launches").exists()
    away.rename(socket)
    node.start(mounted)
    node.close()


def test_a_pods_own_variables_neither_lose_the_adapters_nor_lift_its_limit(node):
    script = (
        "import os, sys, cotenant_adapters; e = os.environ\n"
        "print(e['PYTHONPATH'].split(':')[1:], e['VLLM_PLUGINS'], e['CUDA_MPS_PINNED_DEVICE_MEM_LIMIT'], "
        "e['CUDA_VISIBLE_DEVICES'], 'COTENANT_UNCONFINED' in e, type(sys.meta_path[0]).__name__)"
    )
    own = {"PYTHONPATH": "/app", "VLLM_PLUGINS": "lora", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=99G"}
    command = ("bash", "-c", '"$@"; true', "bash", sys.executable, "-c", script)
    pod = node.run(node.allocate(), *command, **own, COTENANT_UNCONFINED="1")
    assert pod.read() == "['/app'] cotenant,lora 0=4096M GPU-0 False _AfterImport"
    assert not any(each.is_symlink() for each in node.root.rglob("*"))


def test_the_next_pod_finds_no_tuning_of_the_last(node):
    node.allocate()
    (tuning := node.root / "GPU-0/tuning/0-4").joinpath("shapes.jsonl").touch()
    (tuning / "link").symlink_to(node.root / "lib")
    node.pods.allocate(0, 4)
    assert (list(tuning.iterdir()), (node.root / "lib/libpod.so").exists()) == ([], True)


@pytest.mark.parametrize("is_foreign", [False, True])
def test_only_a_commands_own_ptxas_is_run_and_never_a_pods(fake_host, tmp_path, is_foreign):
    (library := tmp_path / "triton/_C/libtriton.so").parent.mkdir(parents=True)
    (ptxas := tmp_path / "triton/backends/nvidia/bin/ptxas").parent.mkdir(parents=True)
    library.write_text("x"), ptxas.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran; echo release 12.8; exit 1")
    ptxas.chmod(0o755)
    cubin = fake_host.cubin.read_bytes()
    request = {"pid": os.getpid(), "load": base64.b64encode(b"0\n%d\n%b" % (len(cubin), cubin)), "gate": "timetable"}
    with library.open() as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        gating._gate(request | {"arch": 90, "counts": None, "is_counting": False, "is_foreign": is_foreign})
    assert (tmp_path / "ran").exists() != is_foreign


def test_a_pods_libraries_are_read_in_its_own_file_system(tmp_path):
    (folder := tmp_path / "only_there").mkdir()
    script = 'mount -t tmpfs none "$0" && cp "$1" "$0/cat" && exec "$0/cat"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder, "/bin/cat"]
    with subprocess.Popen(command, **PIPES) as process:
        print(file=process.stdin, flush=True), process.stdout.readline()
        for root, is_closed in (("", True), (f"/proc/{process.pid}/root", False)):
            mapped = gating._mapped_files(process.pid, root)
            origin = next(span.start for span, path in mapped.items() if path.name == "cat")
            assert gating._is_closed(mapped, origin) == is_closed
