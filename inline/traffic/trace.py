"""Read a TRACTOR packet trace, a row at a time, into uplink bytes per window."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TextIO

from cotenant.errors import InputError
from cotenant.textfile import open_text

WINDOW_MS = 100
MAX_HOURS = 24
MAX_LINE_CHARACTERS = 65_536
PHONE = "172.30.1.1"
"""In TRACTOR's traces, a packet from this address is uplink."""

_COLUMNS = ("time", "source", "length")
_HEADER_WITHIN_LINES = 50
_SECONDS = re.compile(r"[+-]?(\d{1,12}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", re.ASCII)
# Three digits behind a separator are a group of thousands: a length is whole, and never so precise.
_BYTES = re.compile(r"([1-9]\d{0,2}(?:[.,' \xa0\u202f]\d{3}){1,2}|\d{1,9})(?:[.,]0+)?", re.ASCII)


def _lines(path: Path, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[int]]:
    """Return the header's line number, the delimiter, and the places of `_COLUMNS`."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
            if all(column in names for column in _COLUMNS):
                return number, delimiter, [names.index(column) for column in _COLUMNS]
    raise InputError(
        f"{path}: not a TRACTOR packet trace: no header with the columns Time, Source and Length "
        f"in its first {_HEADER_WITHIN_LINES} lines"
    )


def _packets(path: Path, lines: Iterator[str]) -> Iterator[tuple[int, Decimal, str, int]]:
    """Yield each row's line number, time in seconds, source and length."""
    header_line, delimiter, places = _find_header(path, lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            line = header_line + rows.line_num
            if not any(field.strip() for field in row) or row[0].startswith("#"):
                continue
            if len(row) <= max(places):
                raise InputError(f"{path}:{line}: expected {max(places) + 1} fields, found {len(row)}")
            time, source, length = (row[place].strip() for place in places)
            if (time.lower(), source.lower(), length.lower()) == _COLUMNS:  # files that were joined
                continue
            if not _SECONDS.fullmatch(time):
                raise InputError(f"{path}:{line}: Time must be a number of seconds, got {time[:40]!r}")
            if not (digits := _BYTES.fullmatch(length)):
                raise InputError(f"{path}:{line}: Length must be a whole number of bytes, got {length[:40]!r}")
            if not source:
                raise InputError(f"{path}:{line}: Source is empty, so the packet has no direction")
            yield line, Decimal(time.replace(",", ".")), source, int(re.sub(r"\D", "", digits[1]))
    except csv.Error as error:
        raise InputError(f"{path}:{header_line + rows.line_num}: {error}") from None


def read_trace(path: Path) -> list[int]:
    """Return the uplink bytes in each window of `WINDOW_MS`, from the earliest packet to the latest."""
    windows: Counter[int] = Counter()
    first = last = 0
    with open_text(path) as stream:
        for line, time_s, source, length in _packets(path, _lines(path, stream)):
            window = int((time_s * 1000 / WINDOW_MS).to_integral_value("ROUND_FLOOR"))
            first, last = (min(first, window), max(last, window)) if windows else (window, window)
            if (last - first) * WINDOW_MS > MAX_HOURS * 3_600_000:
                raise InputError(f"{path}:{line}: Time {time_s} makes the trace longer than {MAX_HOURS} hours")
            windows[window] += length if source == PHONE else 0
    if not windows:
        raise InputError(f"{path}: the trace has a header, but no packets")
    if not windows.total():
        raise InputError(f"{path}: the trace has no uplink: no packet's Source is the phone, {PHONE}")
    return [windows[window] for window in range(first, last + 1)]
