import os
from contextlib import closing

import pytest

from cotenant.base.errors import UnavailableError
from cotenant.gpu import mps
from tests.support import ROOT

# The fake daemon, which turns away all callers but every one in so many.
BUSY = """#!/bin/sh
echo >>{folder}/calls
[ "$1" = -d ] || [ $(($(wc -l <{folder}/calls) % {every})) = 0 ] || exit 1
exec {root}/tests/fake_driver/nvidia-cuda-mps-control "$@"
"""


@pytest.fixture
def busy(tmp_path, monkeypatch):
    monkeypatch.setattr(mps, "_PAUSES_S", [0] * len(mps._PAUSES_S))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "none"))
    monkeypatch.setenv("FAKE_CUDA_LOG", str(tmp_path / "log"))

    def start(every):
        (program := tmp_path / mps.CONTROL).write_text(BUSY.format(folder=tmp_path, every=every, root=ROOT))
        program.chmod(0o755)
        return closing(mps.Mps("GPU-0"))

    return start


def test_a_busy_daemon_is_not_taken_for_dead(busy, tmp_path):
    with busy(every=4) as daemon:
        daemon.revive()
        assert daemon.is_alive() and daemon.terminate_client(os.getpid(), is_client=True)
    said = (tmp_path / "log").read_text()
    assert [said.count(f"mps {each}") for each in ("start", "terminate_client", "quit")] == [1, 1, 1]


def test_a_daemon_that_fails_in_silence_is_explained_by_its_long_folder(tmp_path, monkeypatch):
    (tmp_path / mps.CONTROL).symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match="xxx is over 88 bytes long"):
        mps.Mps.for_pods("GPU-0", tmp_path / ("x" * 88))


def test_a_daemon_that_has_left_only_its_socket_is_dead(busy):
    with busy(every=1000) as daemon:
        assert not daemon.is_alive() and not daemon.terminate_client(os.getpid())
