"""A graph's runs of tiny kernels are launched as graphs of their own."""

import pytest

from cotenant.base.modes import Gate
from cotenant.gpu.compiler import compile_ptx
from tests.hosts import HERE, until

AT_ONCE = {"FAKE_CUDA_DELAY_US": "0"}  # so that the fake card's kernels are tiny
NAME = "runs of tiny kernels"


def in_graphs(host):
    return [each for each in host.kernel_runs() if each.is_in_graph]


@pytest.mark.parametrize("has_gates", [False, True])
def test_a_run_keeps_its_answers_and_follows_the_timetable(host, has_gates):
    def launch(tier):
        answer = host.answer(ask=True)
        assert answer["is_right"]
        assert answer["used"] <= host.num_sms - tier

    if has_gates:
        host.cubin.write_text(compile_ptx(HERE / "kernels.cu", host.arch))
    host.popen(host.program("tiny_kernels"), AT_ONCE)
    until(lambda: launch(0) or any(NAME in each for each in host.service.coverage.times_ns.values()))
    for tier in (16, 8, 16, 0):
        host.reserve(tier)
        before = 0 if host.is_real else len(in_graphs(host))
        launch(tier)
        if not host.is_real:
            assert {each.num_sms for each in in_graphs(host)[before:]} == {host.num_sms - tier}
    host.finish()
    assert has_gates or not host.service.coverage.times_ns["in_kernel"]
    assert host.is_real or "spin" not in {each.name for each in in_graphs(host)}


def test_our_linears_fill_the_partition_and_start_early_within_a_run(fake_host):
    fake_host.popen(fake_host.program("linears", 12), AT_ONCE)
    until(lambda: fake_host.answer(ask=True) and in_graphs(fake_host))
    fake_host.reserve(8)
    blocks, are_early = fake_host.answer(ask=True)
    assert blocks == [16] * 14
    runs = fake_host.kernel_runs()[-14:]
    first, *others = (are_early[number] for number in range(13) if runs[number].is_in_graph)
    assert (first, set(others)) == (0, {1})
    assert not (runs[-1].is_in_graph and are_early[-1])  # it follows a memset


@pytest.mark.parametrize(
    ("program", "gate"), [(["linears", 5], Gate.TIMETABLE), (["tiny_kernels"], Gate.FLAG)], ids=["few", "flags"]
)
def test_a_few_kernels_and_those_that_must_look_at_flags_go_one_by_one(fake_host, program, gate):
    fake_host.popen(fake_host.program(*program), AT_ONCE, gate=gate)
    for _ in range(20):
        fake_host.answer(ask=True)
    assert not in_graphs(fake_host)
