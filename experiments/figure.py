"""Draw the README's figure from the stored results: ``python -m experiments.figure``."""

import io
import json
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, PercentFormatter

from cotenant.scenarios.scenario import DEFAULT_DEADLINE_US
from cotenant.storage import write_whole
from experiments.parts import entry_point
from experiments.store import read_parts
from experiments.tables import DOCS, RESULTS

PICTURE = DOCS / "retained.png"

_FILE = "llm-70b.json"
# The part that has each scenario, by mode.
_PARTS = {
    "full": {"typical": "typical", "massive": "massive", "memory": "shared"},
    "beaver, our build of that policy": {each: f"beaver-{each}" for each in ("typical", "massive", "memory")},
}
_STYLES = (("o", "#0072b2", "bottom"), ("s", "#d55e00", "top"))  # marker, colour, and the label's edge at the marker
_CAVEAT = "Llama-70B's shapes with dummy weights; memory is a synthetic load"
_LEAST_US = 100
_PUBLISHED = 0.74  # by the Beaver paper


class Point(NamedTuple):
    scenario: str
    p999_us: float
    retained: float


def points() -> dict[str, list[Point]]:
    """Return them by their legend, which names the mode, the card and the commit."""
    parts = read_parts(RESULTS / _FILE)
    found = {}
    for mode, names in _PARTS.items():
        runs = {scenario: parts[name]["runs"][scenario] for scenario, name in names.items()}
        origins = sorted({"{gpu}, commit {commit}".format(**parts[name]["origin"]) for name in names.values()})
        found[f"{mode}: {'; '.join(origins)}"] = [
            Point(scenario, run["radio"]["latency_us"]["p999"], run["retained"]) for scenario, run in runs.items()
        ]
    return found


def draw(series: dict[str, list[Point]]) -> bytes:
    """Return a PNG that has ``series`` as its description, by which a stale one is noticed."""
    figure = Figure((9.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for (legend, own), (marker, colour, edge) in zip(series.items(), _STYLES, strict=True):
        _, tails_us, shares = zip(*own, strict=True)
        axes.plot(tails_us, shares, marker, color=colour, label=legend)
        for scenario, tail_us, share in own:
            axes.text(tail_us, share, f"{scenario}  ", color=colour, size=8, ha="right", va=edge)
    axes.axvline(DEFAULT_DEADLINE_US, color="#b91c1c")
    axes.text(DEFAULT_DEADLINE_US, 1.02, "deadline", color="#b91c1c", ha="center", transform=axes.get_xaxis_transform())
    axes.axhline(_PUBLISHED, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.text(
        _LEAST_US + 2,
        _PUBLISHED + 0.015,
        f"Beaver's published {_PUBLISHED:.0%}, for another radio load",
        color="dimgrey",
    )
    axes.set(xlabel="The radio's p99.9 latency, µs", ylabel="vLLM's tokens/s retained")
    axes.set(xscale="log", xlim=(_LEAST_US, 1.2 * axes.get_xlim()[1]), ylim=(0, 1.08))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,.0f}", minor_formatter="")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", title=_CAVEAT, alignment="left")
    figure.savefig(image := io.BytesIO(), format="png", dpi=110, metadata={"Description": json.dumps(series)})
    return image.getvalue()


@entry_point
def main() -> None:
    write_whole(PICTURE, draw(points()))


if __name__ == "__main__":
    main()
