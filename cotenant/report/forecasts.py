"""The terminal view of ``cotenant plan``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from cotenant.report.events import plain
from cotenant.report.terminal import OVERLOAD_CAUSES, grid, tier_shares
from cotenant.scenarios.scenario import MAX_CELLS

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 50


def _over_time(summary: dict[str, Any]) -> str:
    """Return a sparkline of the tiers. Each bar is the largest tier in its stretch of time."""
    starts, tiers = np.array(summary["timeline"]).T
    edges = np.linspace(0, summary["slots"], min(_WIDTH, summary["slots"]) + 1).astype(int)
    starts[0] = 0  # the idle slots before the first are drawn like those between any two
    spans = zip(np.searchsorted(starts, edges[:-1], "right") - 1, np.searchsorted(starts, edges[1:]), strict=True)
    return "".join(_BARS[len(_BARS) * (tiers[first:end].max() - 1) // summary["num_sms"]] for first, end in spans)


def _rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Scenario", "{scenario}: {cells:,} cells; {work_slots:,} of {slots:,} slots have work".format(**summary)
    if summary["work_slots"]:
        shares = tier_shares(summary["tiers"], summary["work_slots"])
        yield "Tiers", f"{shares}; {len(summary['timeline']) - 1:,} changes; {summary['held']:,} slots held"
        yield "Over time", f"{_over_time(summary)}  {summary['slots'] * summary['slot_us'] / 1e6:g} s"
        late = f"; {summary['predicted_late']:,} slots risk it on any tier allowed" if summary["predicted_late"] else ""
        yield (
            "Tail",
            "{tail_us:,.0f} µs for the worst slot, against a deadline of {deadline_us:g}".format(**summary) + late,
        )
    if summary["overloaded"]:
        yield "Overload", f"in {summary['overloaded']:,} slots: {OVERLOAD_CAUSES['load']}"
    held = f", held for {summary['held_share']:.0%} of the time" if summary["held"] else ""
    yield "Left for ML", f"{summary['ml_share']:.0%} of the SM time{held}"
    most, calibrated = summary["max_cells"], summary["calibrated_cells"]
    beyond = (
        "" if most <= calibrated else f"; past {calibrated:,}, that is extrapolated" if calibrated else ", extrapolated"
    )
    yield "Most cells", f"{most:,}{' or more' if most == MAX_CELLS else ''}{beyond}"


def render_forecast(summary: dict[str, Any]) -> RenderableType:
    heading = Text(f"Predicted for {summary['gpu']}, not measured", "bold")
    return Group(heading, grid(_rows(summary)), *(Text(plain(note)) for note in summary["notes"]))
