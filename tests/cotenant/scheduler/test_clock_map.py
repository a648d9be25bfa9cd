import numpy as np
import pytest

from cotenant._native import ClockMap

EPOCH_NS = 1_790_000_000 * 10**9


def errors_us(true_gpu_ns, seconds, stalls=()):
    """Return the error 2 ms ahead of a timestamp every ms, 8 µs after its launch and seen 1 µs or more late."""
    rng, clock, errors = np.random.default_rng(0), ClockMap(), []
    for host_ns in range(10**12, 10**12 + seconds * 10**9, 10**6):
        delay_ns = 1000 + int(rng.exponential(2000)) + 800_000 * (len(errors) in stalls or rng.random() < 0.01)
        clock.add(host_ns - 8000, host_ns + delay_ns, true_gpu_ns(host_ns))
        errors.append((clock.to_gpu(host_ns + 2 * 10**6) - true_gpu_ns(host_ns + 2 * 10**6)) / 1000)
    return np.abs(errors)


@pytest.mark.parametrize("ppm", [-200, -15, 0, 50])
def test_it_follows_a_drifting_clock(ppm):
    assert errors_us(lambda host: EPOCH_NS + host + host * ppm // 10**6, 20)[2500:].max() < 2


def test_it_follows_a_rate_that_changes():
    assert errors_us(lambda host: EPOCH_NS + host + (host - 10**12) ** 2 // (2 * 10**15), 30)[2500:].max() < 3


@pytest.mark.parametrize("step_ns", [-5_000_000, -105_000, -70_000, 5_000_000])
def test_it_recovers_when_a_clock_is_set(step_ns):
    errors = errors_us(lambda host: EPOCH_NS + host + step_ns * (host > 10**12 + 3 * 10**9), 6)
    assert errors[3400:].max() < 2


@pytest.mark.parametrize("stalled_ms", [150, 1000])
def test_a_stalled_host_does_not_move_it(stalled_ms):
    assert errors_us(lambda host: EPOCH_NS + host, 6, stalls=range(3000, 3000 + stalled_ms))[2500:].max() < 2
