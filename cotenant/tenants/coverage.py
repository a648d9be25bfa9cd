"""Reports how a command's GPU time was gated, from the shim's timings."""

from collections import Counter
from typing import TypedDict, cast

COVERS = ("in_kernel", "at_launch", "ungated")
"""The kinds of gate, as ``Cover`` in `native/dispatch/launch.h`."""
TOTALS = (*COVERS, "gpu_time_s")
"""The numeric keys of `CoverageSummary`."""

_NAMED = 5


class KernelShare(TypedDict):
    name: str
    share: float


class CoverageSummary(TypedDict):
    in_kernel: float
    at_launch: float
    ungated: float
    gpu_time_s: float
    largest: dict[str, list[KernelShare]]
    refused: dict[str, str]


class Coverage:
    """Sums GPU time in ns, by kind of gate and by kernel. ``refused`` says why the rewriter left a kernel unchanged."""

    def __init__(self) -> None:
        self.times_ns: dict[str, Counter[str]] = {cover: Counter() for cover in COVERS}
        self.refused: dict[str, str] = {}

    def add(self, line: str) -> None:
        *times, name = line.split(" ", len(COVERS))
        for cover, time_ns in zip(COVERS, map(int, times), strict=True):
            if time_ns:
                self.times_ns[cover][name] += time_ns

    def restart(self) -> None:
        self.times_ns = {cover: Counter() for cover in COVERS}

    def to_json(self) -> CoverageSummary | None:
        """Return the summary's ``coverage``, or None if no kernel has been timed."""
        times_ns = {cover: Counter(dict(times)) for cover, times in self.times_ns.items()}
        total_ns = sum(times.total() for times in times_ns.values())
        if not total_ns:
            return None
        largest = {
            cover: [{"name": name, "share": time_ns / total_ns} for name, time_ns in times.most_common(_NAMED)]
            for cover, times in times_ns.items()
        }
        shares = {cover: times.total() / total_ns for cover, times in times_ns.items()}
        summary = {**shares, "gpu_time_s": total_ns / 1e9, "largest": largest, "refused": dict(self.refused)}
        return cast(CoverageSummary, summary)
