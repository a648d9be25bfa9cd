"""Compare results with a case's expected values. Each function yields what is off."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from inline.prach.config import PrachConfig
from inline.prach.detector import BELOW_THRESHOLD, DETECTED
from inline.srs.config import SrsConfig
from inline.verify.vectors import Case

SEQUENCE_RELATIVE = 1e-5
METRIC_RELATIVE = 1e-3
POWER_DB = 1e-3
RSRP_DB = 1e-2
SRS_RELATIVE = 2e-3
TIME_S = 1e-11


def _number(name: str, found: float, expected: float | None, absolute: float, relative: float) -> Iterator[str]:
    expected = -math.inf if expected is None else expected
    if not math.isclose(found, expected, abs_tol=absolute, rel_tol=relative):
        yield f"{name} is {found:.9g}, expected {expected:.9g}"


def elements(name: str, found: ArrayLike, expected: NDArray[Any], relative: float = 0) -> Iterator[str]:
    """Compare arrays element by element, by default exactly."""
    found, expected = np.ravel(found), expected.ravel()
    if found.size != expected.size:
        yield f"{name} has {found.size} elements, expected {expected.size}"
    elif (off := np.flatnonzero(~np.isclose(found, expected, rtol=relative, atol=0))).size:
        yield f"{name} differs in {off.size} elements; [{off[0]}] is {found[off[0]]}, expected {expected[off[0]]}"


def _preambles(name: str, config: PrachConfig, windows: NDArray[Any], state: int, rows: Any) -> Iterator[str]:
    found = np.flatnonzero(windows["state"] >= state).tolist()
    if found != (expected := [int(row[0]) for row in rows]):
        yield f"{name} has preambles {found}, expected {expected}"
        return
    for index, (_, advance_tc, metric, power_db) in zip(found, rows, strict=True):
        window, label = windows[index], f"{name} preamble {index}:"
        yield from _number(f"{label} time_advance_tc", config.taps_to_tc(int(window["delay_taps"])), advance_tc, 0, 0)
        yield from _number(f"{label} metric", window["metric"], metric, 0, METRIC_RELATIVE)
        yield from _number(f"{label} power_db", window["power_db"], power_db, POWER_DB, 0)


def prach(case: Case, config: PrachConfig, record: NDArray[Any]) -> Iterator[str]:
    expected = case.fields["expected"]
    yield from _number("rssi_db", float(record["rssi_db"]), expected["rssi_db"], POWER_DB, 0)
    for name, taps in (("time_resolution_tc", 1), ("time_advance_max_tc", 0.8 * config.max_delay_taps)):
        yield from _number(name, config.taps_to_tc(taps), expected[name], 0, 0)
    columns = ("preamble_index", "time_advance_tc", "metric", "power_db")
    detections = [[preamble[column] for column in columns] for preamble in expected["preambles"]]
    yield from _preambles("the result", config, record["windows"], DETECTED, detections)
    yield from _preambles("the scan", config, record["windows"], BELOW_THRESHOLD, case.arrays["scan"])


def _norm(name: str, found: NDArray[Any], expected: NDArray[Any]) -> Iterator[str]:
    error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
    if not error <= SRS_RELATIVE * size:
        yield f"{name} is off by {error:.3g}, against a norm of {size:.3g}"


def srs(case: Case, config: SrsConfig, record: NDArray[Any]) -> Iterator[str]:
    expected = case.fields["expected"]
    for name, absolute, relative in (
        ("epre_db", POWER_DB, 0),
        ("rsrp_db", RSRP_DB, 0),
        ("noise_variance", 0, SRS_RELATIVE),
        ("time_alignment_s", TIME_S, 0),
    ):
        yield from _number(name, float(record[name]), expected[name], absolute, relative)
    yield from _number("ta_resolution_s", config.tap_s, expected["ta_resolution_s"], TIME_S, 0)
    yield from _number("ta_max_s", config.search_taps * config.tap_s, expected["ta_max_s"], TIME_S, 0)

    found = record["channel_matrix"]
    if expected["channel_matrix"] is None:
        if not np.isnan(found).all():
            yield "channel_matrix has numbers, expected none"
        return
    matrix = np.array(expected["channel_matrix"], np.float64).reshape(*found.shape, 2) @ np.array([1, 1j])
    norm = np.linalg.norm(matrix)
    # The vectors hold only the normalised matrix; the RSRP gives back its scale.
    rsrp = 0 if expected["rsrp_db"] is None else 10 ** (expected["rsrp_db"] / 10)
    channel = matrix * np.sqrt(rsrp * matrix.size) / norm if norm else matrix
    for name, reference in (("channel_matrix", matrix), ("channel", channel)):
        yield from _norm(name, record[name], reference)


def disagreements(found: NDArray[Any], expected: NDArray[Any]) -> Iterator[str]:
    """Compare two back ends' records of one job, at the same tolerances."""
    if "windows" in (expected.dtype.names or ()):
        yield from _number("rssi_db", float(found["rssi_db"]), float(expected["rssi_db"]), POWER_DB, 0)
        found, expected = found["windows"], expected["windows"]
        for name, relative in (("state", 0), ("delay_taps", 0), ("metric", METRIC_RELATIVE)):
            yield from elements(name, found[name], expected[name], relative)
        if not (error := np.abs(found["power_db"] - expected["power_db"]).max()) <= POWER_DB:
            yield f"power_db is off by {error:.3g}"
        return
    for name, absolute in (("epre_db", POWER_DB), ("rsrp_db", RSRP_DB), ("time_alignment_s", TIME_S)):
        yield from _number(name, float(found[name]), float(expected[name]), absolute, 0)
    for name in ("noise_variance", "channel", "channel_matrix"):
        yield from _norm(name, found[name], expected[name])
