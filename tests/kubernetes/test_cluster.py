"""The chart in a real cluster, with the fake driver. It is one story, as a cluster is slow to start."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from cotenant.gpu.compiler import compile_cubin
from tests import cache
from tests.cotenant.cli.conftest import profiles, tiny  # noqa: F401
from tests.hosts import HERE
from tests.kubernetes.lab import IMAGE, cluster, mounted, variables
from tests.support import ROOT

PROGRAM = ROOT / "tests/cotenant/host/node/pod_program.py"
RESOURCE = "cotenant/gpu-gib"
FETCH = """
import contextlib, http.client, sys
with contextlib.suppress(OSError):
    (link := http.client.HTTPConnection(sys.argv[1], 24400, timeout=10)).request("GET", sys.argv[2])
    print((answer := link.getresponse()).status, answer.read().decode(), end="")
"""


@pytest.fixture
def values(fake_cli, tiny, tmp_path):  # noqa: F811
    """The chart's values for a node whose card is the fake one, with a profile."""
    given, driver = fake_cli.environment, fake_cli.environment["LD_LIBRARY_PATH"]
    volumes, mounts = mounted(tmp_path, driver, cache.folder("kernels"), cache.folder("guarded"))
    kept = {name: given[name] for name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "FAKE_CUDA_UUID", "FAKE_CUDA_FAULT")}
    path = f"{ROOT / 'tests/fake_driver'}:/usr/bin:/bin"
    start = f'cp -r {given["COTENANT_CACHE_DIR"]}/* /var/cache/cotenant 2>/dev/null; exec "$@"'
    return {
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", start, "sh", sys.executable, "-m", "cotenant"],
        "host": {
            "args": ["run", "/etc/cotenant/card{card}.yml", "--backend", "gpu", "--forever", "--cotenant", "none"],
            "files": {"card0.yml": (tmp_path / tiny).read_text()},
            "runtimeClassName": "",
        },
        "plugin": {"cdiKind": ""},
        "env": variables(**kept, PATH=path, FAKE_CUDA_LOG=tmp_path / "host.log", FAKE_CUDA_WATTS=300),
        "volumes": volumes,
        "volumeMounts": mounts,
    }


@pytest.fixture
def shared(tmp_path, lazy_driver):
    """A folder with the pods' driver and kernels, in which any user may write."""
    (folder := tmp_path / "pods").mkdir()
    shutil.copy(lazy_driver / "libcuda.so.1", folder)
    (folder / "kernels.cubin").write_bytes(compile_cubin(HERE / "kernels.cu", 90))
    for path in (folder, *folder.iterdir()):
        path.chmod(0o777)
    return folder


def pod(name, gib, user, shared):
    """Return a pod that knows nothing of cotenant but the resource."""
    volumes, mounts = mounted(shared)
    container = {
        "name": "job",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": [sys.executable, str(PROGRAM), str(shared / "kernels.cubin")],
        "env": variables(LD_LIBRARY_PATH=shared, FAKE_CUDA_LOG=shared / f"{name}.log", PYTHONPATH="/app"),
        "resources": {"limits": {RESOURCE: gib}},
        "securityContext": {"runAsUser": user, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": mounts,
    }
    spec = {"containers": [container], "volumes": volumes}
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})


def test_pods_share_a_card_through_upgrades_deletions_and_restarts(values, shared, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(values))
    chart = ("lab", ROOT / "packaging/chart", "-f", tmp_path / "values.json")
    with cluster() as lab:

        def fetch(path):
            """Return the status code and the text of a page of the host's, or nothing if it does not answer."""
            address = lab.pods("host")[0]["status"].get("podIP")
            return lab(sys.executable, "-S", "-c", FETCH, address, path) if address else ""

        def tenants():
            lines = [each for each in fetch("/metrics").splitlines() if each.startswith("cotenant_tenant_memory")]
            return {each.split('"pod ')[1].split('"')[0]: float(each.split()[-1]) / 2**30 for each in lines}

        def offered():
            return lab.get("node", "lab")["status"]["allocatable"].get(RESOURCE)

        def offers(old):
            """Return how often a plugin other than ``old`` has offered a kubelet the whole card."""
            logs = f"ls /var/log/pods/*plugin*/*/*.log | grep -v {old['metadata']['uid']} | xargs -r cat"
            return lab("sh", "-c", logs).count("is offered 20 GiB")

        def is_working(name):
            return "running" in lab.container(name).get("state", {}) and "working" in lab("kubectl", "logs", name)

        def is_drained(name):
            return (shared / f"{name}.log").read_text().splitlines()[-1] == "partitions idle"

        def events():
            lines = [each for each in fetch("/metrics").splitlines() if each.startswith("cotenant_events_total")]
            return {each.split('kind="')[1].split('"')[0]: float(each.split()[-1]) for each in lines}

        # The chart installs, and two pods join: one of root, and one of a user that the node does not know.
        lab("kubectl", "label", "node", "lab", "cotenant/enabled=true")
        assert "illegal address ends the radio" in lab("helm", "install", *chart)
        lab.until(lambda: offered() == "20")
        assert fetch("/healthz").startswith("200 card 0: ")
        assert fetch("/readyz") in ("200 card 0: running\n", "503 card 0: late\n")  # the fake card needs a free core
        for name, gib, user in (("first", 12, 0), ("second", 8, 12345), ("third", 13, 0)):
            lab("kubectl", "apply", "-f", "-", text=pod(name, gib, user, shared))
        lab.until(lambda: is_working("first") and is_working("second"))
        assert tenants() == {"first": 12, "second": 8}
        assert f"Insufficient {RESOURCE}" in lab.get("pod", "third")["status"]["conditions"][0]["message"]
        lab("kubectl", "delete", "pod", "third")
        assert lab("kubectl", "exec", "second", "--", "ls", "/cotenant/pod") == "control\nenvironment\nshim.sock\n"
        lab("kubectl", "exec", "first", "--", "touch", "/dev/shm/first")
        assert not lab("kubectl", "exec", "second", "--", "ls", "/dev/shm")

        # One is deleted with kernels in flight.
        lab("kubectl", "delete", "pod", "first", "--timeout", "20s")
        assert is_drained("first")
        lab.until(lambda: tenants() == {"second": 8})

        # An upgrade replaces the plugin, and the kubelet restarts. The radio and the other pod go on.
        (host,), (plugin,) = lab.pods("host"), lab.pods("plugin")
        lab("helm", "upgrade", *chart, "--set", "host.resources.requests.cpu=1m,plugin.resources.requests.cpu=1m")
        lab.until(lambda: offers(plugin) == 1)
        lab("sh", "-c", f"kill $(cat {lab.folder}/kubelet.pid)")
        lab.until(lambda: offers(plugin) == 2)
        # Until a new kubelet has read its pods, it counts the deleted one's memory as taken, and would refuse another.
        lab.until(lambda: lab("sh", "-c", "kubectl exec second -- ls /cotenant/pod 2>/dev/null || true"))
        lab.until(lambda: offered() == "20")
        lab("kubectl", "apply", "-f", "-", text=pod("third", 12, 0, shared))
        lab.until(lambda: is_working("third"))
        assert (lab.pods("host")[0]["metadata"]["uid"], lab.container("second")["restartCount"]) == (
            host["metadata"]["uid"],
            0,
        )
        assert events() == {"started": 1, "joined": 3, "left": 1}
        lab("kubectl", "delete", "pod", "third", "--wait=false")

        # The host is restarted. The pod drains, says why it has ended, and joins the new host.
        lab("kubectl", "delete", "pod", host["metadata"]["name"], "--wait=false")

        def ended():
            status = lab.container("second")
            return status["state"].get("terminated") or status["lastState"].get("terminated")

        end = lab.until(ended)
        assert (end["exitCode"], end["message"]) == (
            75,
            "cotenant: the host of this card has stopped, so this process ends\n",
        )
        assert is_drained("second")
        lab.until(lambda: [each["metadata"]["uid"] != host["metadata"]["uid"] for each in lab.pods("host")] == [True])
        lab.until(lambda: tenants() == {"second": 8} and is_working("second"))
    assert "context busy" not in Path(tmp_path, "host.log").read_text()
