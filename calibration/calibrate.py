"""Bring a profile up to date."""

from collections.abc import Callable, Sequence

from calibration.fit import fit_kind
from calibration.profile import Profile
from calibration.sweep import sweep
from cotenant.controller.supervisor import Supervisor

_MIN_RANGE_US = 500.0  # so that one sweep serves every tighter deadline


def calibrate(
    supervisor: Supervisor,
    profile: Profile,
    kinds: Sequence[int],
    deadline_us: float,
    progress: Callable[[int, int], None],
) -> None:
    """Sweep and fit the numbered ``kinds`` of the supervisor's workload, and save them in ``profile``."""
    range_us = max(deadline_us, _MIN_RANGE_US)
    for number, samples in sweep(supervisor, kinds, range_us, progress).items():
        kind = supervisor.kinds[number]
        profile.kinds[kind.key] = fit_kind(kind.max_count, range_us, samples)
    profile.save()
