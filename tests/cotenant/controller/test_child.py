import os
import signal
from contextlib import closing

import pytest

from cotenant.controller import child
from cotenant.controller.mps import Mps
from cotenant.errors import CotenantError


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


def test_a_client_that_cannot_be_detached_is_not_killed(stuck):
    process, mps = stuck
    mps.environment["FAKE_CUDA_REFUSE"] = "terminate_client"
    with pytest.raises(CotenantError, match="MPS could not detach it"):
        process.close()
    os.kill(process.pid, signal.SIGKILL)  # raises if it has gone
    process.close()
