"""Co-tenants' weights, on a model of the card and with the shim."""

import subprocess
import time
from pathlib import Path

import pytest

from tests import cache
from tests.hosts import until
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shares(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("share") / "share", Path(__file__).with_name("fair_share.cpp")
    cache.build("g++", "-std=c++17", "-O1", f"-I{ROOT}", source, output=program)
    return lambda text: [int(each) / 200_000 for each in subprocess.check_output([program, *text.split()]).split()]


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ("1:100:0:400 1:100:0:400", [0.5, 0.5]),
        ("3:100:0:400 1:100:0:400", [0.75, 0.25]),
        ("3:40:0:400 1:2000:0:400", [0.75, 0.25]),
        ("4:100:0:400 1:100:0:400 1:100:0:400", [4 / 6, 1 / 6, 1 / 6]),
        ("100:100:0:400 1:100:0:400", [0.99, 0.01]),
        ("3:100:0:150 1:100:0:400", [0, 1]),  # the heavy one has gone
        ("3:100:0:400 1:100:180:400", [0.75, 0.25]),  # a newcomer has no credit
    ],
)
def test_the_card_is_kept_busy_and_shared_by_weight(shares, processes, expected):
    assert shares(processes) == pytest.approx(expected, abs=0.03)


def test_the_dispatcher_waits_only_for_a_busy_process_that_is_behind(fake_host):
    other = fake_host.claims[9]
    other["weight"], other["busy_until_ns"] = 3, time.monotonic_ns() + 600 * 10**9
    fake_host.start("one_spin", 5000, is_gated=False)
    assert fake_host.answer() == "ready"
    for _ in range(20):
        print(file=fake_host.process.stdin, flush=True)
    until(lambda: fake_host.claim()["weighted_ns"] > 200_000)
    time.sleep(0.3)
    assert len([run for run in fake_host.kernel_runs() if run.name == "spin"]) < 4
    other["busy_until_ns"] = 0
    assert len(fake_host.finish()) == 20
