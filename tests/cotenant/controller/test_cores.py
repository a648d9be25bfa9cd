import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cotenant.controller import cores


@pytest.mark.parametrize(("runtime_us", "is_asked"), [("950000\n", False), ("-1\n", True)])
def test_real_time_priority_is_taken_only_where_linux_does_not_throttle_it(tmp_path, monkeypatch, runtime_us, is_asked):
    asked, core = [], min(os.sched_getaffinity(0))
    (tmp_path / "runtime").write_text(runtime_us)
    monkeypatch.setattr(cores, "RT_RUNTIME", tmp_path / "runtime")
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, __: asked.append(policy))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(cores.take_core, core).result() == is_asked
        assert thread.submit(os.sched_getaffinity, 0).result() == {core}
    assert asked == [os.SCHED_FIFO] * is_asked
