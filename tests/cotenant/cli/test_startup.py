import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

HEAVY = {"cuda", "torch", "triton", "vllm", "pynvml", "numpy", "sklearn", "matplotlib", "prometheus_client"}


def loaded_by(*arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "cotenant" in names
    return {name for name in names if name.split(".")[0] in HEAVY or name.endswith("._native")}


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import cotenant"], ["-m", "cotenant", "--help"], ["-m", "cotenant", "run", "--help"]],
    ids=["import", "help", "run-help"],
)
def test_starting_loads_neither_cuda_nor_torch(arguments):
    assert loaded_by(*arguments) == set()


def test_a_module_that_needs_cuda_is_seen_to_load_it():
    assert "cuda.bindings" in loaded_by("-c", "import cotenant.gpu.driver")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "cotenant.service"
    unit.write_text((ROOT / "packaging" / unit.name).read_text().replace("/opt/cotenant/bin/cotenant", "/bin/true"))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stderr  # an unknown key is only a warning


def threads_after(statement):
    script = (
        "import atexit, os; from cotenant.cli import main\n"
        "atexit.register(lambda: print(len(os.listdir('/proc/self/task')), os.getenv('OPENBLAS_NUM_THREADS')))\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    done = subprocess.run(
        [sys.executable, "-c", script + statement], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    return done.stdout.split()


@pytest.mark.parametrize("command", [["status"], ["doctor"], ["exec", "true"]])
def test_a_command_beside_a_host_starts_no_thread_that_could_take_its_core(command):
    if threads_after("import numpy") == ["1", "None"]:
        pytest.skip("NumPy starts no threads here")
    assert threads_after(f"os.sys.argv[1:] = {[command[0], '--device', 'x', *command[1:]]}; main()") == ["1", "None"]
