import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.concurrent]
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

PROGRAMS = Path(__file__).with_name("torch_programs.py")
BF16_ROUNDING = 2**-8
AS_ACCURATE = 1.1  # our distance from an exact result, over the stock kernel's
TIERS = (0, 0, 8, 56, 0, 88)


def error(value, reference):
    return float((value.double() - reference.double()).norm() / reference.double().norm())


def run_both(host, name, is_gated=True):
    """Return a program's results under the shim, and as it is."""
    paths = [host.folder / each / "results.pt" for each in ("shared", "stock")]
    for path in paths:
        path.parent.mkdir()
    environment = {"PYTHONPATH": f"{ROOT}:{host.environment.get('PYTHONPATH', '')}"}
    host.popen([sys.executable, PROGRAMS, name, paths[0]], environment, is_gated=is_gated)
    with subprocess.Popen([sys.executable, PROGRAMS, name, paths[1]], env=host.environment | environment) as stock:
        host.finish()
    assert stock.returncode == 0
    return [torch.load(path) for path in paths]


def test_pytorch_gives_the_same_answers_eager_compiled_captured_and_training(real_host):
    real_host.cycle(TIERS)
    shared, stock = run_both(real_host, "pytorch")
    exact = {name.removeprefix("exact "): stock.pop(name) for name in list(stock) if name.startswith("exact ")}
    errors = {name: error(shared[name], stock[name]) for name in stock}
    assert (len(errors), len(exact)) == (7, 6)
    assert all(each < 2 * BF16_ROUNDING for each in errors.values()), errors
    ratios = {name: error(shared[name], each) / error(stock[name], each) for name, each in exact.items()}
    assert all(each < AS_ACCURATE for each in ratios.values()), ratios
    coverage = real_host.service.coverage.to_json()
    print(errors, coverage)
    assert not coverage["refused"]
    assert any(name.startswith("triton_") for name in real_host.service.coverage.times_ns["in_kernel"])


def test_a_partition_changes_no_bit_of_cublas_or_of_random_numbers(real_host):
    real_host.reserve(56)
    shared, stock = run_both(real_host, "library", is_gated=False)
    assert len(stock) == 10
    assert [name for name in stock if not torch.equal(shared[name], stock[name])] == []


def test_replacements_are_as_accurate_as_stock_and_no_gate_partition_or_cut_changes_a_bit(real_host):
    def run(is_gated):
        path = real_host.folder / "results.json"
        real_host.popen([sys.executable, PROGRAMS.with_name("replacement_programs.py"), path], is_gated=is_gated)
        real_host.finish()
        gated = set(real_host.service.coverage.times_ns["in_kernel"])
        assert (len(gated), real_host.service.coverage.refused) == (5 * is_gated, {})
        return json.loads(path.read_text())

    real_host.reserve(0)
    plain = run(is_gated=False)
    assert len(plain) > 30
    assert {name: ours for name, (_, ours, _) in plain.items() if not ours < BF16_ROUNDING} == {}
    ratios = {name: ours / stock for name, (_, ours, stock) in plain.items() if stock is not None}
    assert len(ratios) > 20
    assert {name: each for name, each in ratios.items() if not each < AS_ACCURATE} == {}
    real_host.reserve(88)
    confined = run(is_gated=True)
    real_host.reserve(0)
    real_host.cycle(TIERS)
    for results in (confined, run(is_gated=True)):
        assert [name for name, (digest, _, _) in plain.items() if results[name][0] != digest] == []


@needs_vllm
def test_a_long_prefill_is_cut_beside_a_heavy_radio(real_host):
    real_host.cycle(TIERS)
    shared, stock = run_both(real_host, "prefill")
    assert shared["calls"] > stock["calls"]
    assert error(shared["out"], stock["out"]) < BF16_ROUNDING
    assert any("FlashAttn" in name for name in real_host.service.coverage.times_ns["at_launch"])


@needs_vllm
@pytest.mark.parametrize(("name", "rounding"), [("vllm_bf16", 2 * BF16_ROUNDING), ("vllm_fp8", 2**-4)])
def test_logits_are_as_accurate_as_stock_vllms(real_host, name, rounding):
    real_host.cycle(TIERS)
    shared, stock = run_both(real_host, name)
    coverage = real_host.service.coverage
    ours, theirs = (error(each["logits"], stock["exact"]) for each in (shared, stock))
    print(f"from stock {error(shared['logits'], stock['logits']):.4f}; from float32 {ours:.4f}, stock {theirs:.4f}")
    assert len(stock["logits"]) == 60
    assert not coverage.refused
    assert {"narrow_linear", "store_in_pages", "decode_attention"} <= set(coverage.times_ns["in_kernel"])
    assert theirs < 4 * rounding
    assert ours < AS_ACCURATE * theirs
