"""Make the manual's tables from the stored results: ``python -m experiments.tables``.

A table stands between ``<!-- table: FILE PART -->`` and ``<!-- end -->``, where FILE is in `experiments/results`.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from cotenant.errors import InputError
from cotenant.page.results import HEADLINE_SLOTS
from experiments.store import Figures, read_parts

RESULTS = Path(__file__).with_name("results")
PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))

_BLOCK = re.compile(r"^(<!-- table: (\S+) (\S+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def _us(value: float | None) -> str:
    """A percentile is None where it falls among the slots that were skipped."""
    return "skipped" if value is None else f"{value:,.0f} µs"


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def _tiers(slots: dict[str, int]) -> str:
    total = sum(slots.values())
    usual = {tier: count / total for tier, count in slots.items() if count >= total / 100}
    return ", ".join(tier if len(usual) == 1 else f"{tier} ({share:.0%})" for tier, share in usual.items())


def _p999(radio: Figures) -> str:
    return _us(radio["latency_us"]["p999"]) if radio["work_slots"] >= HEADLINE_SLOTS else ""


_COLUMNS: dict[str, Callable[[Figures], str]] = {
    "Planned SMs": lambda run: _tiers(run["predicted"]["tiers"]),
    "Predicted tail": lambda run: _us(run["predicted"]["tail_us"]),
    "The radio's SMs": lambda run: _tiers(run["radio"]["tiers"]),
    "Held": lambda run: f"{run['radio']['held'] / run['radio']['work_slots']:.0%}",
    "Latency p99": lambda run: "" if _p999(run["radio"]) else _us(run["radio"]["latency_us"]["p99"]),
    "Latency p99.9": lambda run: _p999(run["radio"]),
    "Misses": lambda run: f"{run['radio']['misses']:,} of {run['radio']['work_slots']:,}",
    "Tokens/s": lambda run: f"{run['tokens']['per_s']:,.0f}",
    "Retained": lambda run: _share(run["retained"]),
    "Decoding alone": lambda run: _share(run["retained_decoding"]),
    "First token p50": lambda run: f"{run['tokens']['first_token_ms']['p50']:,.0f} ms",
    "Between tokens p99": lambda run: f"{run['tokens']['between_tokens_ms']['p99']:,.0f} ms",
    "Slots": lambda run: f"{run['slots']:,}",
    "Launch p50": lambda run: f"{run['launch_us']['p50']:.2f} µs",
    "Launch p99": lambda run: f"{run['launch_us']['p99']:.1f} µs",
}


def _cell(column: str, run: Figures) -> str:
    try:
        return _COLUMNS[column](run)
    except KeyError:
        return ""


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def table(part: Figures) -> str:
    """It has the runs and the columns for which there are figures."""
    cells = {name: {column: _cell(column, run) for column in _COLUMNS} for name, run in part["runs"].items()}
    columns = [column for column in _COLUMNS if any(own[column] for own in cells.values())]
    rows = [_row([name, *(own[column] for column in columns)]) for name, own in cells.items() if any(own.values())]
    origin = "{gpu}, driver {driver}, commit {commit}.".format(**part["origin"])
    return f"{_row(['Run', *columns])}{'|---' * (1 + len(columns))}|\n{''.join(rows)}\n{origin}\n"


def filled(page: Path) -> str:
    def fill(found: re.Match[str]) -> str:
        begin, file, name, end = found.groups()
        if name not in (parts := read_parts(RESULTS / file)):
            raise InputError(f"{page}: {RESULTS / file} has no part {name}")
        return f"{begin}{table(parts[name])}{end}"

    return _BLOCK.sub(fill, page.read_text())


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(filled(each))
