"""Read a traffic trace, a row at a time, into loads per window. `docs/traffic.md` describes the formats."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cotenant.errors import InputError
from cotenant.scenarios.scenario import MAX_CELLS
from cotenant.sheet import Layout, Row, read_sheet
from cotenant.textfile import open_text

WINDOW_MS = 100
MAX_HOURS = 24
MAX_WINDOWS = 5_000_000  # of all the cells of one file
PHONE = "172.30.1.1"
"""In TRACTOR's traces, a packet from this address is uplink."""

_FULL_LOAD_PERCENTILE = 95
_KPI_RATE, _KPI_ROW_S = "rx_brate uplink [Mbps]", Decimal("0.25")
_FIRST_RETRANSMISSION_MCS = 29  # TS 36.213, tables 7.1.7.1-1 and 8.6.1-1
_DCI_COLUMNS = ("TTI", "RNTI", "cell PRBs", "PRBs", "MCS", "RV", "TBS", "MCS 2", "RV 2", "TBS 2", "HARQ", "time")


class Load(NamedTuple):
    """A cell's load from 0 to 1 in each window. One that is not aligned is looped from a random offset."""

    windows: list[float]
    is_aligned: bool = False


@dataclass(frozen=True, slots=True)
class Trace:
    """A file's totals, and a load for each cell that it has. A file of loads has no ``uplink_bytes``."""

    format: str
    rows: int
    duration_s: float
    uplink_bytes: int | None
    loads: list[Load]
    notes: list[str] = field(default_factory=list)


class _Transfer(NamedTuple):
    """Bytes that were sent evenly over ``span_s``, from ``time_s`` on."""

    time_s: Decimal
    size_bytes: Decimal | int
    span_s: Decimal = Decimal(0)


def to_loads(sizes: Sequence[float]) -> list[float]:
    """Scale a trace's windows to loads from 0 to 1."""
    array = np.array(sizes, np.float64)
    loads: list[float] = np.minimum(array / np.percentile(array[array > 0], _FULL_LOAD_PERCENTILE), 1).tolist()
    return loads


def _packet(row: Row) -> _Transfer:
    time_s, length = row.number("Time", "a number of seconds", is_signed=True), row.whole("Length", below=10**9)
    if not row.fields["Source"]:
        row.fail("Source is empty, so the packet has no direction")
    return _Transfer(time_s, length if row.fields["Source"] == PHONE else 0)


def _kpi(row: Row) -> _Transfer:
    size = row.number(_KPI_RATE, "a rate of 0 or more") * 125_000 * _KPI_ROW_S
    return _Transfer(Decimal(row.whole("Timestamp")) / 1000, size, _KPI_ROW_S)


def _second(row: Row) -> _Transfer:
    return _Transfer(row.number("timestamp", "a number of seconds"), Decimal(row.whole("tbs_sum")) / 8, Decimal(1))


def _grant(row: Row) -> _Transfer:
    """A retransmission's MCS gives no size, and the one that is logged for it can be absurd."""
    bits = sum(row.whole(f"TBS{n}") for n in ("", " 2") if row.whole(f"MCS{n}") < _FIRST_RETRANSMISSION_MCS)
    return _Transfer(Decimal(row.whole("time")) / 10**6, Decimal(bits) / 8)


def _is_dci(width: int, fields: list[str]) -> bool:
    """A row with a bad field counts too, or it would be passed over as a title."""
    while fields and not fields[-1]:
        fields = fields[:-1]
    return len(fields) == width and sum(each[:1].isdigit() for each in fields) >= width - 2


_TRANSFERS: dict[Layout, Callable[[Row], _Transfer]] = {
    Layout("tractor_packets", ("Time", "Source", "Length")): _packet,
    Layout("tractor_kpi", ("Timestamp", _KPI_RATE)): _kpi,
    Layout("madrid_per_second", ("timestamp", "tbs_sum")): _second,
    Layout("ngscope_uplink", _DCI_COLUMNS, is_row=partial(_is_dci, 12)): _grant,
    Layout("ngscope_downlink", _DCI_COLUMNS, is_row=partial(_is_dci, 14)): _grant,
}
_LOADS = Layout("loads", ("slot", "cell", "load"))


def _read_transfers(path: Path, layout: Layout, rows: Iterator[Row]) -> Trace:
    windows: defaultdict[int, float] = defaultdict(float)
    first = last = total = Decimal(0)
    count, read = 0, _TRANSFERS[layout]
    for count, row in enumerate(rows, 1):
        time_s, size, span_s = read(row)
        first, last = (min(first, time_s), max(last, time_s)) if count > 1 else (time_s, time_s)
        if last - first > MAX_HOURS * 3600:
            row.fail(f"the time {time_s} s makes the trace longer than {MAX_HOURS} hours")
        total += size
        start, span = time_s * 1000 / WINDOW_MS, span_s * 1000 / WINDOW_MS
        for window in range(math.floor(start), max(math.ceil(start + span), math.floor(start) + 1)):
            share = (min(start + span, Decimal(window + 1)) - max(start, Decimal(window))) / span if span else 1
            windows[window] += float(size * share)
    if not count:
        raise InputError(f"{path}: the trace has a header, but no rows")
    if not total:
        why = f"no packet's Source is the phone, {PHONE}" if read is _packet else "every size is 0"
        raise InputError(f"{path}: the trace has no uplink: {why}")
    loads = [Load(to_loads([windows.get(window, 0) for window in range(min(windows), max(windows) + 1)]))]
    if layout.name == "ngscope_downlink":
        note = f"{path} has no uplink, so its {round(total):,} bytes of downlink grants stand for the load."
        return Trace(layout.name, count, float(last - first), 0, loads, [note])
    notes = [f"{path} has one row a second, so its load has no finer variation."] if read is _second else []
    return Trace(layout.name, count, float(last - first), round(total), loads, notes)


@dataclass(slots=True)
class _Window:
    """The rows of one cell in one window. ``latest`` is a slot and its load."""

    total: float = 0
    count: int = 0
    latest: tuple[int, float] = (0, 0)


def _fill(windows: dict[int, _Window], span: range) -> Load:
    loads, held = [], 0.0
    for own in map(windows.get, span):
        loads.append(own.total / own.count if own else held)
        held = own.latest[1] if own else held
    return Load(loads, is_aligned=True)


def _read_loads(path: Path, rows: Iterator[Row], slot_us: float) -> Trace:
    cells: defaultdict[int, defaultdict[int, _Window]] = defaultdict(lambda: defaultdict(_Window))
    per_window = round(1000 * WINDOW_MS / slot_us)
    count = first = last = 0
    for count, row in enumerate(rows, 1):
        slot, cell, load = row.whole("slot"), row.whole("cell"), float(row.number("load", "from 0 to 1"))
        if load > 1:
            row.fail(f"load must be from 0 to 1, or a percentage with its % sign, got {row.fields['load'][:40]!r}")
        window = cells[cell][slot // per_window]
        window.total += load
        window.count += 1
        window.latest = max(window.latest, (slot, load))
        first, last = (min(first, slot), max(last, slot)) if count > 1 else (slot, slot)
        if len(cells) > MAX_CELLS:
            row.fail(f"the file has more than {MAX_CELLS} cells")
        if (last - first) * slot_us > MAX_HOURS * 3600e6 or (last - first) // per_window * len(cells) > MAX_WINDOWS:
            hours = MAX_WINDOWS * WINDOW_MS // 3_600_000
            row.fail(f"slot {slot} makes the trace longer than {MAX_HOURS} hours, or {hours} over all its cells")
    if not count:
        raise InputError(f"{path}: the trace has a header, but no rows")
    span = range(first // per_window, last // per_window + 1)
    loads = [_fill(cells[cell], span) for cell in sorted(cells)]
    return Trace(_LOADS.name, count, (last - first + 1) * slot_us / 1e6, None, loads)


def read_trace(path: Path, slot_us: float = 500) -> Trace:
    """Read any of the formats, told apart by content. ``slot_us`` serves files that count in slots."""
    with open_text(path) as stream:
        layout, rows = read_sheet(path, stream, [*_TRANSFERS, _LOADS], "a traffic trace")
        return _read_loads(path, rows, slot_us) if layout is _LOADS else _read_transfers(path, layout, rows)
