"""The tables of the results page and the README, each between ``<!-- scorecard: PART -->`` and ``<!-- end -->``."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from experiments.scorecard import DOCS, WORK_SLOTS
from experiments.store import Figures, deadline_classes

PAGES: dict[Path, Sequence[str] | None] = {
    DOCS / "results.md": None,
    DOCS.parent / "README.md": ("Radio", "p99.9", "Misses", "Tokens/s", "Retained", "First token"),
}
"""The pages that have tables, and the columns that each shows. None means all of them."""

Rows = Iterator[dict[str, str]]

_BLOCK = re.compile(r"^(<!-- scorecard: (\S+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)
_SLOW_RATIO = 1.05


def _tiers(slots: Mapping[str, int]) -> str:
    """Return the range of the tiers that at least 1% of the slots had."""
    usual = [int(tier) for tier, count in slots.items() if count >= sum(slots.values()) / 100]
    return f"{min(usual)} to {max(usual)}" if len(usual) > 1 else "".join(map(str, usual))


def _slots(slots: Mapping[str, Any]) -> dict[str, str]:
    tail_us = slots["latency_us"]["p999"]  # None where it falls among the slots that were skipped
    tail = "skipped" if tail_us is None else f"{tail_us:,.0f} µs"
    return {
        "p99.9": tail if slots["work_slots"] >= WORK_SLOTS else "too few slots",
        "Misses": f"{slots['misses']:,} of {slots['work_slots']:,}",
        "Radio's SMs": _tiers(slots["tiers"]),
    }


def _radio(radio: Figures) -> dict[str, str]:
    cells = _slots(radio)
    if second := deadline_classes(radio).get("pusch"):
        cells |= {name: f"{cells[name]}; PUSCH {own}" for name, own in _slots(second).items() if own != cells[name]}
    return cells | {"Radio's share": f"{radio['share']:.1%}"}


def _vllm(runs: Figures) -> Rows:
    for name, run in runs.items():
        if tokens := run.get("tokens"):
            yield {
                "Radio": "none: the baseline" if name == "stock" else name,
                "Tokens/s": f"{tokens['per_s']:,.0f}",
                "Retained": f"{run['retained']:.1%}" if "retained" in run else "",
                "First token": f"{tokens['first_token_ms']['p50']:,.0f} ms",
                **(_radio(run["radio"]) if "radio" in run else {}),
            }


def _stressors(runs: Figures) -> Rows:
    for name, run in sorted(runs.items()):
        labels = zip(("Co-tenant", "Radio", "Mode"), name.split(", "), strict=True)
        yield {**dict(labels), "Retained": f"{run['retained']:.1%}", **_radio(run["radio"])}


def _programs(runs: Figures) -> Rows:
    for name, run in runs.items():
        output = "identical" if run["is_identical"] else "differs"
        yield {"Program": name, "Retained": f"{run['retained']:.1%}", "Output": output, **_radio(run["radio"])}


def _shim(runs: Figures) -> Rows:
    for name, run in runs.items():
        yield {
            "Program": name,
            "Stock step": f"{1e6 / run['alone']['steps_per_s']:,.1f} µs",
            "Retained": f"{run['retained']:.1%}",
            "Output": "identical" if run["is_identical"] else "differs",
            "Misses": _radio(run["radio"])["Misses"],
        }


def _sizer(runs: Figures) -> Rows:
    for name, run in runs.items():
        score = run["validation"]
        yield {
            "Model": "ours" if "calibration" in run else "Beaver's",
            "Radio": name.split(", ")[0],
            "Mixes": f"{score['mixes']:,}",
            "Median error": f"{score['median_error']:.1%}",
            "p95 error": f"{score['p95_error']:.1%}",
            "Slots missed": f"{score['miss_rate']:.2%}",
            "Tier too small": f"{score['short']:,}",
            "Calibration": f"{run['calibration']['seconds']:.0f} s" if "calibration" in run else "",
        }


def _gates(runs: Figures) -> Rows:
    for build, label in (("launched", "away from holds"), ("gated", "with gates")):
        for origin in (*dict.fromkeys(run["origin"] for run in runs.values()), "all"):
            chosen = {name: run for name, run in runs.items() if origin in (run["origin"], "all")}
            own = {name: run[f"{build}_us"] / run["plain_us"] for name, run in chosen.items()}
            worst = max(own, key=own.__getitem__)
            yield {
                "Launched": label,
                "Kernels of": origin,
                "Count": f"{len(own)}",
                "Mean cost": f"{geometric_mean(own.values()) - 1:+.1%}",
                "Over 5%": f"{sum(ratio > _SLOW_RATIO for ratio in own.values())}",
                "Worst": f"{own[worst] - 1:+.0%} (`{worst}`)",
            }


def _kernels(runs: Figures) -> Rows:
    for name, run in runs.items():
        for sms, ours in run.get("ours", {}).items():
            yield {
                "Slot": name,
                "SMs": sms,
                "GPU time": f"{ours['gpu_us']:,.1f} µs",
                "Latency": f"{ours['latency_us']:,.1f} µs",
                "With cuFFT": f"{run['baseline'][sms]['gpu_us']:,.1f} µs",
                "Roofline": f"{run['roofline_us'][sms]:,.2f} µs",
            }


_TABLES: dict[str, Callable[[Figures], Rows]] = {
    "llama-8b": _vllm,
    "llama-70b": _vllm,
    "pusch": _vllm,
    "stressors": _stressors,
    "programs": _programs,
    "shim": _shim,
    "sizer": _sizer,
    "gates": _gates,
    "kernels": _kernels,
}


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def table(name: str, part: Figures, columns: Sequence[str] | None = None) -> str:
    """Return a part's table in Markdown, with its card. Its commit stands only in the JSON."""
    rows = list(_TABLES[name](part["runs"]))
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    body = "".join(_line(row.get(column, "") for column in columns) for row in rows)
    card = "{gpu}, driver {driver}.".format(**part["origin"])
    card += "" if part["is_done"] else " The run was cut short, so its other rows are not measured."
    return f"{_line(columns)}{'|---' * len(columns)}|\n{body}\n{card}\n"


def filled(text: str, parts: Mapping[str, Figures], columns: Sequence[str] | None = None) -> str:
    """Return the page with the tables of ``parts`` in their places."""

    def fill(found: re.Match[str]) -> str:
        begin, name, end = found.groups()
        return begin + (table(name, parts[name], columns) if name in parts else "Not measured.\n") + end

    return _BLOCK.sub(fill, text)
