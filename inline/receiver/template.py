"""Templates of indications: lines with marks, which `Text.fill` replaces."""

import json
from collections.abc import Iterable, Mapping, Sequence

from inline._native import Text

VALUE, SKIP = "\1", "\2"
"""Each takes the next float of the records. The second writes nothing."""

STAMPS = {"frame": "\3", "slot": "\4", "time_s": "\5"}
"""The fields that change from slot to slot, in the order of their words."""


def unquoted(line: str, marks: Mapping[str, str]) -> str:
    """Return a line of JSON whose values include ``marks`` as a template, in which those stand bare."""
    for mark in marks.values():
        line = line.replace(json.dumps(mark), mark)
    return line


def with_marks(line: str, marks: Mapping[str, str]) -> str:
    """Return a line of JSON as a template, with marks in place of those fields' values."""
    return unquoted(json.dumps({**json.loads(line), **marks}, separators=(",", ":")) + "\n", marks)


def fill(templates: Iterable[str], words: Sequence[str], records: bytes, text: Text) -> None:
    """Append the templates to ``text``, with their marks replaced."""
    text.fill("".join(templates), words, records)
