"""The README's figure: the share of its throughput that vLLM keeps beside each radio load."""

import io
import json
from collections.abc import Mapping
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cotenant.scenarios.scenario import DEFAULT_DEADLINE_US
from experiments.scorecard import DOCS
from experiments.store import Figures, deadline_classes

PICTURE = DOCS / "retained.png"

# The part, and its legend, marker, colour and the edge of a label that lies at the marker.
_MODELS = {"llama-8b": ("Llama-8B", "o", "#0072b2", "left"), "llama-70b": ("Llama-70B", "s", "#d55e00", "right")}
_CAVEAT = "Dummy weights of these shapes; memory and bursty are synthetic loads"
_PUBLISHED = 0.74  # by the Beaver paper


class Point(NamedTuple):
    scenario: str
    p999_us: float
    retained: float


def points(parts: Mapping[str, Figures]) -> dict[str, list[Point]]:
    """Return each model's points, by its part. A run with two deadlines has none, nor one that skipped its p99.9."""
    return {
        name: [
            Point(scenario, tail_us, run["retained"])
            for scenario, run in parts[name]["runs"].items()
            if "radio" in run
            and len(deadline_classes(run["radio"])) == 1
            and (tail_us := run["radio"]["latency_us"]["p999"])
        ]
        for name in _MODELS
        if name in parts
    }


def draw(series: dict[str, list[Point]]) -> bytes:
    """Return a PNG that has ``series`` as its description, so that it can be compared with the stored figures."""
    figure = Figure((9.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, own in series.items():
        legend, marker, colour, edge = _MODELS[name]
        axes.plot([each.p999_us for each in own], [each.retained for each in own], marker, color=colour, label=legend)
        for scenario, tail_us, share in own:
            axes.text(tail_us, share, f"  {scenario}  ", color=colour, size=8, ha=edge, va="center")
    axes.axvline(DEFAULT_DEADLINE_US, color="#b91c1c")
    axes.text(DEFAULT_DEADLINE_US, 1.02, "deadline", color="#b91c1c", ha="center", transform=axes.get_xaxis_transform())
    axes.axhline(_PUBLISHED, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.text(5, _PUBLISHED + 0.015, f"Beaver's published {_PUBLISHED:.0%}, for another radio load", color="dimgrey")
    axes.set(xlabel="The radio's p99.9 latency, µs", ylabel="vLLM's tokens/s retained")
    axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.08))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    if series:
        figure.legend(loc="outside lower center", title=_CAVEAT, ncols=len(series))
    figure.savefig(image := io.BytesIO(), format="png", dpi=110, metadata={"Description": json.dumps(series)})
    return image.getvalue()
