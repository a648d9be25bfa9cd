import json
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    program = tmp_path_factory.mktemp("claims") / "model"
    source = Path(__file__).with_name("claims_model.cpp")
    subprocess.run(["g++", "-std=c++17", "-O1", f"-I{ROOT}", source, "-o", program], check=True)
    return lambda *arguments: json.loads(subprocess.check_output([program, *arguments], timeout=60))


def test_no_interleaving_lets_the_two_sides_overlap(model):
    counts = model("1500")
    assert counts["overlaps"] == 0
    assert counts["shared"] > 100_000
    assert min(counts["squeezed"], counts["raised"]) > 1000  # the radio followed claims both ways
    assert counts["postponed"] > 1000  # and slots that had begun were in a claim's way


@pytest.mark.parametrize("side", ["radio", "cotenant"])
def test_the_model_finds_an_overlap_without_either_fence(model, side):
    assert model("300", side)["overlaps"] > 0
