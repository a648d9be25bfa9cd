import os
import signal
from contextlib import closing

import pytest

from cotenant.base import child
from cotenant.base.errors import CotenantError
from cotenant.gpu.mps import Mps


@pytest.fixture
def stuck(fake_cli, monkeypatch):
    """A child of the fake MPS that does not notice its channel closing."""
    fake_cli.write("stuck.py", "import time; time.sleep(60)")
    for name, value in {**fake_cli.environment, "PYTHONPATH": str(fake_cli.folder)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(child, "DRAIN_TIMEOUT_S", 2)
    with closing(Mps("GPU-0")) as mps:
        process = child.Child("the co-tenant", "stuck", mps, [], os.sched_getaffinity(0))
        mps.environment["FAKE_MPS_CLIENT"] = str(process.pid)
        yield process, mps


def test_a_stuck_client_is_detached_before_it_is_killed(fake_cli, stuck):
    process, _ = stuck
    process.close()
    assert (fake_cli.folder / "driver.log").read_text().splitlines()[-1] == "mps terminate_client"
    with pytest.raises(ProcessLookupError):
        os.kill(process.pid, 0)


@pytest.mark.parametrize("end", ["close", "abort"])
@pytest.mark.parametrize(
    "daemon", [{"FAKE_CUDA_REFUSE": "terminate_client"}, {"FAKE_MPS_CLIENT": "1"}], ids=["refuses", "has other numbers"]
)
def test_a_client_that_cannot_be_detached_is_not_killed(stuck, daemon, end):
    process, mps = stuck
    mps.environment |= daemon
    with pytest.raises(CotenantError, match="MPS could not detach it"):
        getattr(process, end)()
    os.kill(process.pid, signal.SIGKILL)  # raises if it has gone
    process.close()


@pytest.mark.parametrize(("listed", "is_safe"), [(os.getpid(), True), (1 << 23, False)], ids=["ours", "another's"])
def test_a_process_that_is_not_listed_is_safe_only_if_the_daemon_shares_our_process_ids(stuck, listed, is_safe):
    process, mps = stuck
    mps.environment["FAKE_MPS_CLIENT"] = str(listed)
    assert mps.terminate_client(process.pid) == is_safe
    os.kill(process.pid, signal.SIGKILL)
    process.close()


def test_a_stuck_child_is_killed_if_nothing_is_on_the_gpu(stuck):
    process, mps = stuck
    mps.environment["FAKE_MPS_CLIENT"] = " "
    process.abort()
    with pytest.raises(ProcessLookupError):
        os.kill(process.pid, 0)
