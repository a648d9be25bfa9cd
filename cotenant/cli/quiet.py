"""For commands that start beside a running host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_THREADS = "OPENBLAS_NUM_THREADS"


@contextmanager
def quiet_imports() -> Iterator[None]:
    """Import NumPy and SciPy in this block, and they start no threads. Children keep the environment as it was.

    OpenBLAS otherwise starts a thread for every core, and each spins for a tenth of a second. The one on the
    slot loop's core costs it dozens of slots, unless the loop has real-time priority.
    """
    earlier = os.environ.get(_THREADS)
    os.environ[_THREADS] = "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[_THREADS]
        else:
            os.environ[_THREADS] = earlier
