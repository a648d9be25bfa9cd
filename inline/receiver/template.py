"""The marks of a template of indications, which `Text.fill` replaces."""

import json
from collections.abc import Mapping

VALUE, SKIP = "\1", "\2"
"""Each takes the next float of the records. The second writes nothing."""

STAMPS = {"frame": "\3", "slot": "\4", "time_s": "\5"}
"""The fields that change from slot to slot, in the order of their words."""


def with_marks(lines: str, marks: Mapping[str, str]) -> str:
    """Return JSON Lines with marks in place of those fields' values."""
    text = "".join(
        json.dumps({**json.loads(line), **marks}, separators=(",", ":")) + "\n" for line in lines.splitlines()
    )
    for mark in marks.values():
        text = text.replace(json.dumps(mark), mark)
    return text
