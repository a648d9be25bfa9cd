import json
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from cotenant.gpu.compiler import compile_cubin
from tests.hosts import HERE
from tests.support import TINY


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def program(tmp_path, lazy_driver):
    cubin = tmp_path / "kernels.cubin"
    cubin.write_bytes(compile_cubin(HERE / "kernels.cu", 90))
    driver = ["env", f"LD_LIBRARY_PATH={lazy_driver}", f"FAKE_CUDA_LOG={tmp_path / 'command.log'}"]
    return lambda name, *more: [*driver, sys.executable, HERE / "programs.py", name, cubin, *more]


@pytest.fixture(scope="session")
def profiles():
    """Lets the first calibration serve the other tests."""
    return {}


@pytest.fixture
def tiny(fake_cli, profiles):
    name, folder = fake_cli.write("tiny.yml", TINY), fake_cli.folder / "cache/profiles"
    if not profiles:
        path = Path(fake_cli.json("calibrate", name, "--sweep", fake_cli.write("brief.yml", "repeats: 4"))["profile"])
        profiles[path.name] = path.read_text()
        (fake_cli.folder / "driver.log").unlink()
    folder.mkdir(exist_ok=True)
    for file, text in profiles.items():
        (folder / file).write_text(text)
    return name


@pytest.fixture
def optimistic(fake_cli, tiny):
    """The scenario, with a profile by which slots take no time."""
    (path,) = (fake_cli.folder / "cache/profiles").glob("*.json")
    stored = json.loads(path.read_text())
    for terms in (curve["terms"] for kind in stored["kinds"].values() for curve in kind["curves"].values()):
        terms |= {name: np.zeros_like(value).tolist() for name, value in terms.items() if name != "knots"}
    for kind in stored["kinds"].values():
        kind["beaver"] = {curve: [0] * len(terms) for curve, terms in kind["beaver"].items()}
    path.write_text(json.dumps(stored))
    return tiny


@pytest.fixture
def held(fake_cli, optimistic):
    """The scenario, with a profile by which a slot takes 8 SMs and a hold, and would need 16 with none."""
    (path,) = (fake_cli.folder / "cache/profiles").glob("*.json")
    stored = json.loads(path.read_text())
    for kind in stored["kinds"].values():
        kind["curves"]["contended"]["terms"]["setup_us"] = [2e6, 0]  # on 8 SMs and on 16
    path.write_text(json.dumps(stored))
    return optimistic
