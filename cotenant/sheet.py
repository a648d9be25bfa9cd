"""Stream a CSV file as people save it: any delimiter and letter case, decimal commas, a title, empty rows."""

import csv
import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import NoReturn, TextIO

from cotenant.errors import InputError

MAX_LINE_CHARACTERS = 65_536
HEADER_WITHIN_LINES = 50

_NUMBER = re.compile(r"[+-]?(\d{1,18}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,' \xa0\u202f])\d{3})(?:\1\d{3}){0,4}(?:(?!\1)[.,](\d+))?", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|#+)\s*")
_WHOLE = re.compile(r"(\d{1,18})(?:[.,]0+)?|(0[xX][0-9a-fA-F]{1,15})", re.ASCII)


class NoHeaderError(InputError):
    """The file is of none of the kinds that were looked for."""


@dataclass(frozen=True, slots=True)
class Layout:
    """A kind of file, known by its header. A kind with no header has ``is_row``, and all its columns in order."""

    name: str
    columns: Sequence[str]
    optional: Sequence[str] = ()
    is_row: Callable[[list[str]], bool] | None = None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.strip(" \t\r\n\xa0\ufeff\"'#")).lower()


@dataclass(frozen=True, slots=True)
class Row:
    """One row's fields, by column. Its errors name the file, the line and the column."""

    path: Path
    line: int
    fields: dict[str, str]

    def fail(self, cause: str) -> NoReturn:
        raise InputError(f"{self.path}:{self.line}: {cause}")

    def number(self, column: str, meaning: str, *, is_signed: bool = False) -> Decimal:
        text = self.fields[column]
        digits = text.removesuffix("%").rstrip()
        if not _NUMBER.fullmatch(digits) and (grouped := _GROUPED.fullmatch(digits)):
            digits = digits.replace(grouped[1], "")
        if not _NUMBER.fullmatch(digits) or (digits.startswith("-") and not is_signed):
            self.fail(f"{column} must be {meaning}, got {text[:40]!r}")
        return Decimal(digits.replace(",", ".")) / (100 if text.endswith("%") else 1)

    def whole(self, column: str, below: int = 10**18) -> int:
        text = self.fields[column]
        # Three digits behind a separator are a group of thousands: a whole number is never so precise.
        if (grouped := _GROUPED.fullmatch(text)) and not (grouped[2] or "").strip("0"):
            text = text.replace(grouped[1], "")
        if "e" in text.lower() and _NUMBER.fullmatch(text):
            number = Decimal(text.replace(",", "."))  # a spreadsheet's 1.68953E+12 has lost its last digits
            text = format(number, "f") if int(number.as_tuple().exponent) <= 0 else ""
        digits = _WHOLE.fullmatch(text)
        value = -1 if digits is None else int(digits[1]) if digits[1] else int(digits[2], 16)
        if not 0 <= value < below:
            self.fail(f"{column} must be a whole number, got {self.fields[column][:40]!r}")
        return value


def _lines(path: Path, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{path}:{number}: the line is longer than {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _rows(
    path: Path, lines: Iterator[str], before: int, delimiter: str, places: dict[str, int], most: int
) -> Iterator[Row]:
    rows, width = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), max(places.values()) + 1
    first = next(iter(places))
    try:
        for row in rows:
            line = before + rows.line_num
            is_comment = row and row[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(row[0])
            if is_comment or not any(field.strip() for field in row):
                continue
            if len(row) < width:
                raise InputError(f"{path}:{line}: expected {width} fields, found {len(row)}")
            if any(field.strip() for field in row[most:]):
                hint = "; is there a decimal comma?" if delimiter == "," else ""
                raise InputError(f"{path}:{line}: expected {most} fields at most, found {len(row)}{hint}")
            fields = {column: row[place].strip() for column, place in places.items()}
            if fields[first][:1].isdigit() or _plain(fields[first]) != _plain(first):  # joined files repeat the header
                yield Row(path, line, fields)
    except csv.Error as error:
        raise InputError(f"{path}:{before + rows.line_num}: {error}") from None


def _places(where: str, layout: Layout, names: list[str]) -> dict[str, int]:
    known = {_plain(column): column for column in (*layout.columns, *layout.optional)}
    for name in names:
        if name in known and names.count(name) > 1:
            raise InputError(f"{where}: the header has {known[name]} twice")
        # An optional column that is misspelt would silently take its default.
        if name not in known and (near := difflib.get_close_matches(name, map(_plain, layout.optional), 1, 0.8)):
            raise InputError(f"{where}: unknown column {name[:40]!r}; did you mean {known[near[0]]}?")
    return {column: names.index(name) for name, column in known.items() if name in names}


def read_sheet(path: Path, stream: TextIO, layouts: Sequence[Layout], what: str) -> tuple[Layout, Iterator[Row]]:
    """Return which of ``layouts`` the file has, and its rows. ``what`` names them in an error."""
    lines = _lines(path, stream)
    for number, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line.split(delimiter)]
            for layout in layouts:
                if layout.is_row and layout.is_row(names):
                    places = {column: place for place, column in enumerate(layout.columns)}
                    return layout, _rows(path, chain([line], lines), number - 1, delimiter, places, len(names))
                if not layout.is_row and all(_plain(column) in names for column in layout.columns):
                    places = _places(f"{path}:{number}", layout, names)
                    return layout, _rows(path, lines, number, delimiter, places, len(names))
    headers = " or ".join(f"({', '.join(layout.columns)})" for layout in layouts if not layout.is_row)
    raise NoHeaderError(f"{path}: not {what}: its first {HEADER_WITHIN_LINES} lines have no header with {headers}")
