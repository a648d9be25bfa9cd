"""Changes to an executable graph act under the shim as they do without it."""

import json
import subprocess
import sys
from functools import reduce

import pytest

from tests.hosts import HERE

pytestmark = pytest.mark.concurrent


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("children", [(1, 2), (1, 3), (1, 3), (4, 5), (6, 5)]),
        ("reordered", [(3, 2), (4, 2)]),
        ("disabled", [(1, 2, 3), (1, 3), (4, 6), (4, 5, 6), ()]),
    ],
)
def test_a_change_acts_on_later_launches_only(host, name, kernels):
    expected = [reduce(lambda cell, number: 31 * cell + number, each, 0) for each in kernels]
    command = [sys.executable, HERE / "graph_programs.py", name, host.cubin]
    assert json.loads(subprocess.check_output(command, env=host.environment, timeout=60)) == expected
    host.cycle((0, 8, 16))
    host.popen(command, {"FAKE_CUDA_DELAY_US": "20000"})
    assert host.finish() == [expected]
