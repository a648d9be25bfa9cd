"""Draw the README's figure from the stored results: ``python -m experiments.figure``."""

import io
import json
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cotenant.scenarios.scenario import DEFAULT_DEADLINE_US
from cotenant.storage import write_whole
from experiments.parts import entry_point
from experiments.store import read_parts
from experiments.tables import DOCS, RESULTS

PICTURE = DOCS / "retained.png"

_MODELS = {"Llama-8B, our attention": "llm-8b-own-attention.json", "Llama-8B, default attention": "llm-8b.json"}
_STYLES = (("o", "#0072b2", "left"), ("s", "#d55e00", "right"))  # marker, colour, and the label's end at the marker
_SCENARIOS = ("typical", "bursty", "memory")
_PUBLISHED = 0.74  # by the Beaver paper


class Point(NamedTuple):
    scenario: str
    p999_us: float
    retained: float


def points() -> dict[str, list[Point]]:
    """Return them by their legend, which names the model, the card and the commit."""
    found = {}
    for model, file in _MODELS.items():
        part = read_parts(RESULTS / file)["shared"]
        runs = {scenario: part["runs"][scenario] for scenario in _SCENARIOS}
        found["{}: {gpu}, commit {commit}".format(model, **part["origin"])] = [
            Point(scenario, run["radio"]["latency_us"]["p999"], run["retained"]) for scenario, run in runs.items()
        ]
    return found


def draw(series: dict[str, list[Point]]) -> bytes:
    """Return a PNG that has ``series`` as its description, by which a stale one is noticed."""
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for (legend, own), (marker, colour, end) in zip(series.items(), _STYLES, strict=True):
        _, tails_us, shares = zip(*own, strict=True)
        axes.plot(tails_us, shares, marker, color=colour, label=legend)
        for scenario, tail_us, share in own:
            axes.text(tail_us, share, f"  {scenario}  ", color=colour, size=9, ha=end, va="top")
    axes.axvline(DEFAULT_DEADLINE_US, color="#b91c1c")
    axes.text(DEFAULT_DEADLINE_US, 1.02, "deadline", color="#b91c1c", ha="center", transform=axes.get_xaxis_transform())
    axes.axhline(_PUBLISHED, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.text(8, _PUBLISHED + 0.015, f"Beaver's published {_PUBLISHED:.0%}, for another radio load", color="dimgrey")
    axes.set(xlabel="The radio's p99.9 latency, µs", ylabel="vLLM's tokens/s retained")
    axes.set(xlim=(0, max(1.12 * DEFAULT_DEADLINE_US, axes.get_xlim()[1])), ylim=(0, 1.08))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", title="Dummy weights; bursty and memory are synthetic loads", alignment="left")
    figure.savefig(image := io.BytesIO(), format="png", dpi=110, metadata={"Description": json.dumps(series)})
    return image.getvalue()


@entry_point
def main() -> None:
    write_whole(PICTURE, draw(points()))


if __name__ == "__main__":
    main()
