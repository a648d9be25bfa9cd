"""Fit Beaver's three terms, and a reserve, to the samples of one kind of work."""

from collections.abc import Mapping, Sequence

import numpy as np

from calibration.profile import KindFit, Terms
from calibration.samples import Sample

_TAIL = 0.999


def _fit(samples: Sequence[Sample], field: str, range_us: float, host_us: float) -> Terms:
    from sklearn.linear_model import LinearRegression  # slow to import, and most runs have a profile

    design = np.array([(1, each.counts[0] / each.tier, each.counts[0]) for each in samples])
    medians = np.array([np.median(each.records[field]) for each in samples], np.float64)
    # Between absolute errors, which the long slots rule, and relative ones, which the short ones rule.
    # Slots far past the deadline need only be predicted late, so they weigh little.
    weights = 1 / medians / np.maximum(1, medians / range_us) ** 2
    regression = LinearRegression(fit_intercept=False, positive=True).fit(design, medians, sample_weight=weights)
    predicted = regression.predict(design)
    # The reserve covers the point that the model underrates most, with that point's own spread.
    highs = np.minimum([np.quantile(each.records[field], 0.9) for each in samples], range_us)
    setup, parallel, serial = regression.coef_.tolist()
    error = float(np.median(np.abs(predicted / medians - 1)))
    return Terms(setup, parallel, serial, max(0.0, float((highs - predicted).max())) + host_us, error)


def fit_kind(max_count: int, range_us: float, samples: Mapping[str, Sequence[Sample]]) -> KindFit:
    """Fit every condition. The host's share of the latency is taken over all of them together."""
    # One stall of the host delays several slots in a row, so only the worst slot of each point counts.
    points = [each.records for own in samples.values() for each in own]
    stalls = [(records["latency_us"] - records["gpu_us"]).max() for records in points]
    host_us = float(np.quantile(stalls, _TAIL ** np.mean([len(records) for records in points]), method="lower"))
    curves = {condition: _fit(own, "gpu_us", range_us, host_us) for condition, own in samples.items()}
    return KindFit(max_count, range_us, curves | {"critical": _fit(samples["held"], "critical_us", range_us, 0)})
