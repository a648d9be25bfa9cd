import pytest

from tests.inline.random_jobs import compare_with_numpy


def test_kernel_source_agrees_with_numpy_when_emulated(fake_cli):
    assert fake_cli(1, 4, module="tests.inline.random_jobs").stdout.strip() == "64"


@pytest.mark.gpu
def test_kernels_agree_with_numpy_on_random_mixed_slots(gpu):
    assert compare_with_numpy(gpu, seed=2, repeats=12) == 192
