"""`cotenant node` on a real card. Each pod has its own user, process IDs, IPC and /dev/shm, and the node's mounts."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from cotenant.base.errors import UnavailableError
from cotenant.gpu.compiler import compile_cubin
from cotenant.gpu.driver import find_gpu
from cotenant.host.node import link
from tests.cotenant.host.node.test_pods import PIPES, PROGRAM, Pod
from tests.hosts import HERE, until

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(os.geteuid(), reason="only root can start a pod as another user")]

MAY_READ_PYTHON = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]  # it may be in root's home


@pytest.fixture
def image():
    """The pods' working folder, whose name is short enough for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "kernels.cubin").write_bytes(compile_cubin(HERE / "kernels.cu", find_gpu().arch))
        yield folder


def start_pod(image, first_gib, user, *arguments):
    given = link.ask("allocate", uuid=find_gpu().uuid, first=first_gib, gib=4)
    script = [["mount", "-t", "tmpfs", "none", "/dev/shm"]]
    for inside, outside, is_read_only in given["mounts"]:
        if inside == "/etc/ld.so.preload":
            preload = ":".join(Path(outside).read_text().replace("/cotenant/", f"{image}/cotenant/").split())
        else:
            (target := image / inside[1:]).mkdir(parents=True, exist_ok=True)
            script.append(["mount", "-o", "bind,ro" if is_read_only else "bind", outside, str(target)])
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *MAY_READ_PYTHON]
    script.append(["exec", *as_user, "env", f"LD_PRELOAD={preload}", *map(str, arguments)])
    command = ["unshare", "--mount-proc", "--pid", "--ipc", "--fork", "sh", "-ec", "\n".join(map(shlex.join, script))]
    environment = {**os.environ, **given["environment"], "HOSTNAME": f"of-{user}"}
    return Pod(subprocess.Popen(command, cwd=image, env=environment, **PIPES), None)


def takes_pods(node):
    assert node.poll() is None, node.communicate()
    with suppress(UnavailableError):
        return link.ask("cards")["cards"][0]["takes_pods"]


def test_pods_of_three_users_share_the_card_and_cannot_list_each_other(cli, image, monkeypatch):
    cli.environment["XDG_RUNTIME_DIR"] = str(cli.folder)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(cli.folder))
    with ExitStack() as stack:
        node = cli.start("node", "--pods", image / "node", "run", "--cells", 1, "--forever", "--cotenant", "none")
        stack.callback(cli.finish, node)
        stack.callback(node.terminate)  # which drains and ends any pod that is left
        until(lambda: takes_pods(node))
        deleted = start_pod(image, 0, 0, sys.executable, PROGRAM, "kernels.cubin")
        evicted = start_pod(image, 4, 12345, sys.executable, PROGRAM, "kernels.cubin")
        assert (deleted.read(), evicted.read()) == ("working", "working")
        assert {each["program"] for each in cli.json("status")["cotenants"]} == {"pod of-0", "pod of-12345"}
        asking = "echo ps | nvidia-cuda-mps-control"
        own = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(image / "node" / find_gpu().uuid / "mps")}
        assert f"{evicted.pid} " in subprocess.check_output(asking, shell=True, env=own, text=True)
        assert "PID" not in start_pod(image, 8, 0, "sh", "-c", asking).process.communicate(timeout=60)[0]
        deleted.signal()
        assert deleted.process.wait(60) == 128 + signal.SIGTERM
        finished = start_pod(image, 8, 23456, sys.executable, HERE / "programs.py", "updates", "kernels.cubin")
        out, err = finished.process.communicate(timeout=60)
        assert (out[:9], finished.process.returncode) == ("[1, 2, 3]", 0), err
    assert evicted.process.wait(60) == 75
    summary = json.loads(next(cli.folder.glob("runs/*/run.json")).read_text())["summary"]
    assert all("deadline" in failure for failure in summary["failures"])
    assert summary["srs"]["matched"] == summary["srs"]["estimated"] > 0
