"""Make the manual's tables from the stored results: ``python -m experiments.tables``.

A table stands between ``<!-- table: FILE PART... -->`` and ``<!-- end -->``. FILE is in `experiments/results`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from cotenant.errors import InputError
from cotenant.page.results import HEADLINE_SLOTS
from experiments.parts import entry_point
from experiments.store import Figures, read_parts

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
PAGES = sorted(DOCS.glob("*.md"))

_BLOCK = re.compile(r"^(<!-- table: (\S+) ([^\n]+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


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
    "Gated in the kernel; at launch": lambda run: "{in_kernel:.1%}; {at_launch:.1%}".format(**run["coverage"]),
    "Tokens/s": lambda run: f"{run['tokens']['per_s']:,.0f}",
    "Retained": lambda run: _share(run["retained"]),
    "Decoding alone": lambda run: _share(run["retained_decoding"]),
    "First token p50": lambda run: f"{run['tokens']['first_token_ms']['p50']:,.0f} ms",
    "Between tokens p99": lambda run: f"{run['tokens']['between_tokens_ms']['p99']:,.0f} ms",
    "Slots": lambda run: f"{run['slots']:,}",
    "Calibration": lambda run: f"{run['calibration']['seconds']:.0f} s",
    "Reserve; slots covered": lambda run: "{reserve_us:.0f} µs; {coverage:.2%}".format(**run["calibration"]),
    "Mixes": lambda run: f"{run['validation']['mixes']:,}",
    "Tiers needed": lambda run: f"{min(run['validation']['tiers'])} to {max(run['validation']['tiers'])}",
    "Error, median / p95": lambda run: "{median_error:.1%} / {p95_error:.1%}".format(**run["validation"]),
    "Slots missed": lambda run: f"{run['validation']['miss_rate']:.2%}",
    "Tier too small; two steps too large": lambda run: "{short}; {loose}".format(**run["validation"]),
    "Kinds": lambda run: f"{run['kinds']}",
    "A choice": lambda run: f"{run['ns'] / 1000:.2f} µs",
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


def _origins(parts: Mapping[str, Figures]) -> str:
    said = {name: "{gpu}, driver {driver}, commit {commit}.".format(**part["origin"]) for name, part in parts.items()}
    alike = set(said.values())
    return alike.pop() if len(alike) == 1 else " ".join(f"`{name}`: {origin}" for name, origin in said.items())


def table(parts: Mapping[str, Figures]) -> str:
    """It has the runs and the columns for which there are figures. A baseline that the parts share stands once."""
    every = [run for part in parts.values() for run in part["runs"].items()]
    runs = [run for index, run in enumerate(every) if run[0] != "stock" or run not in every[:index]]
    cells = [(name, {column: _cell(column, run) for column in _COLUMNS}) for name, run in runs]
    columns = [column for column in _COLUMNS if any(own[column] for _, own in cells)]
    rows = [_row([name, *(own[column] for column in columns)]) for name, own in cells if any(own.values())]
    return f"{_row(['Run', *columns])}{'|---' * (1 + len(columns))}|\n{''.join(rows)}\n{_origins(parts)}\n"


def filled(page: Path) -> str:
    def fill(found: re.Match[str]) -> str:
        begin, file, names, end = found.groups()
        parts = read_parts(RESULTS / file)
        if missing := set(names.split()) - parts.keys():
            raise InputError(f"{page}: {RESULTS / file} has no part {min(missing)}")
        return f"{begin}{table({name: parts[name] for name in names.split()})}{end}"

    return _BLOCK.sub(fill, page.read_text())


@entry_point
def main() -> None:
    for page in PAGES:
        page.write_text(filled(page))


if __name__ == "__main__":
    main()
