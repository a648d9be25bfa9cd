"""Compare a slot's results with what the emulator sent, fast enough to keep up with a timed run.

Noise makes even a right detector miss now and then. So a result that departs from what was sent
is counted as such, and is *wrong* only if NumPy, given the same bytes, does not give it too.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inline import _native
from inline.emulator import NOT_SENT, SentPrach, SentSrs
from inline.job import Job
from inline.prach.detector import DETECTED

Reference = Callable[[Job], NDArray[Any]]

_DELAY_TAPS = 2
_GAIN_ERROR = 0.25  # the estimator's own bias in delay costs up to a tenth
_AGREEMENT = 0.01


class PrachChecker:
    """Checks the records of one group of occasions."""

    def __init__(self, sent: Sequence[SentPrach], reference: Reference) -> None:
        self._sent, self._reference = sent, reference
        self._delay_taps = np.stack([each.delay_taps for each in sent])

    def check(self, chosen: NDArray[np.intp], records: NDArray[Any]) -> Counter[str]:
        windows, delay_taps = records["windows"], self._delay_taps[chosen]
        sent, reported = delay_taps != NOT_SENT, windows["state"] == DETECTED
        found = sent & reported & (np.abs(windows["delay_taps"] - delay_taps) <= _DELAY_TAPS)
        # An empty occasion's result must still show that it was searched.
        doubtful = ((sent | reported) & ~found).any(axis=1) | ~(windows["metric"] > 0).all(axis=1)
        wrong = sum(not self._agrees(chosen[n], windows[n]) for n in np.flatnonzero(doubtful))
        counts = {
            "sent": sent.sum(),
            "detected": found.sum(),
            "false": (reported & ~sent).sum(),
            "occasions": len(chosen),
        }
        return Counter({"wrong": wrong} | {f"prach.{name}": int(count) for name, count in counts.items()})

    def _agrees(self, index: int, windows: NDArray[Any]) -> bool:
        expected = self._reference(self._sent[index].job)["windows"]
        clear = np.abs(expected["metric"] - 1) > _AGREEMENT
        detected = clear & (expected["state"] == DETECTED)
        return bool(
            np.allclose(windows["metric"], expected["metric"], rtol=_AGREEMENT, atol=0)
            and np.array_equal(clear & (windows["state"] == DETECTED), detected)
            and np.array_equal(windows["delay_taps"][detected], expected["delay_taps"][detected])
        )


class SrsChecker:
    """Checks the records of one group of soundings."""

    def __init__(self, sent: Sequence[SentSrs], reference: Reference) -> None:
        self._sent, self._reference = sent, reference
        self._gains = np.stack([each.gains.ravel() for each in sent]).astype(np.complex64)
        self._energy = (np.abs(self._gains) ** 2).sum(axis=1)
        self._delay_s = np.array([each.delay_s for each in sent])
        configs = [each.job.config for each in sent]
        self._resolution_s = np.array([1 / (each.length * each.comb * each.scs_hz) for each in configs])

    def check(self, chosen: NDArray[np.intp], records: NDArray[Any]) -> Counter[str]:
        energy, error = self._energy[chosen], np.empty(len(chosen), np.float32)
        # An error in the delay turns the whole matrix, so its common phase is left out.
        _native.channel_errors(self._gains, chosen, records["channel"].reshape(len(chosen), -1), error)
        is_in_time = np.abs(records["time_alignment_s"] - self._delay_s[chosen]) <= self._resolution_s[chosen] / 2
        matched = is_in_time & (error <= _GAIN_ERROR**2 * energy)
        wrong = sum(not self._agrees(chosen[n], records[n]) for n in np.flatnonzero(~matched))
        return Counter({"wrong": wrong, "srs.estimated": len(chosen), "srs.matched": int(matched.sum())})

    def _agrees(self, index: int, record: NDArray[Any]) -> bool:
        expected = self._reference(self._sent[index].job)
        late_s = abs(record["time_alignment_s"] - expected["time_alignment_s"])
        error = np.linalg.norm(record["channel"] - expected["channel"])
        return bool(
            late_s <= _AGREEMENT * self._resolution_s[index] and error <= _AGREEMENT * np.sqrt(self._energy[index])
        )
