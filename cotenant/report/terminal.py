"""The terminal views of a run: live, and its summary. Users' text is never read as markup."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cotenant.report.cotenants import cotenant_rows
from cotenant.report.events import plain
from cotenant.report.histogram import LABELS, Times, percentiles
from cotenant.report.statistics import Statistics
from cotenant.report.summary import Gap, RunSummary, SlotSummary
from cotenant.scheduler.slots import Length

Row = tuple[str, str]
"""A label and its value."""

OVERLOAD_CAUSES = {
    "load": "not even the whole card is sure of the deadline at this load, so the co-tenant waits for each such slot",
    "drift": "slots take so much longer than calibrated (clocks, heat, another GPU user) that not even the whole card "
    "is sure of the deadline, so the co-tenant waits for each such slot",
}

_NOTABLE_DRIFT = 0.05
_GAPS_SHOWN = 3
_MISS_CAUSES = {
    "host_jitter": "host jitter",
    "gpu_time": "GPU time",
    "late_input": "late input",
    "restart": "a restart of the radio",
}


def grid(rows: Iterable[Row]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(Text(plain(label)), Text(plain(value)))
    return table


def tail(times: Times) -> str:
    return "  ".join(
        f"{LABELS[name]} {'skipped' if value is None else f'{value:,.0f}'}" for name, value in times.items()
    )


def _by_cause(causes: Mapping[str, int]) -> str:
    found = ", ".join(f"{causes[cause]:,} from {words}" for cause, words in _MISS_CAUSES.items() if causes[cause])
    return found and f": {found}"


def miss_row(slots: SlotSummary, deadline_us: float) -> Row:
    skipped = f" ({slots.skipped:,} skipped)" if slots.skipped else ""
    missed = f"{slots.misses:,} past the deadline of {deadline_us:g} µs"
    return "Misses", missed + skipped + _by_cause(slots.miss_causes or {})


class LiveView:
    """Draws ``statistics`` whenever Rich asks, from Rich's own thread. Until the first slot, it shows ``stage``."""

    def __init__(self, statistics: Statistics, length: Length, *, is_received: bool) -> None:
        self._statistics, self._length, self._is_received = statistics, length, is_received
        self.stage = self._cotenant = ""

    def show_cotenant(self, line: str) -> None:
        self._cotenant = line

    def __rich__(self) -> RenderableType:
        totals, length = self._statistics, self._length
        if not totals.slots:
            return Text(self.stage)
        done, total = (totals.slots, length.slots) if length.slots else (totals.work_slots, length.work_slots)
        return Group(ProgressBar(total, done, width=60), Text(), grid(self._rows()))

    def _rows(self) -> Iterator[Row]:
        totals = self._statistics
        yield "Slots", f"{totals.slots:,}, of which {totals.work_slots:,} had work"
        if totals.deadline_us is not None and totals.work_slots:
            yield "Recent latency", f"{tail(percentiles(totals.recent_us))} µs"
            yield "Misses", f"{totals.misses:,} past {totals.deadline_us:g} µs{_by_cause(totals.causes)}"
            yield "Radio", f"{totals.tier} SMs; {totals.events['held']:,} slots held"
        if totals.counters["prach.occasions"]:
            sent = "" if self._is_received else f" of {totals.counters['prach.sent']:,}"
            yield "PRACH", f"{totals.counters['prach.detected']:,}{sent} preambles detected"
        if totals.counters["srs.estimated"]:
            yield "SRS", f"{totals.counters['srs.estimated']:,} channels estimated"
        if received := totals.counters["pusch.received"]:
            own = totals.second
            misses = f"; {own.misses:,} slots past {own.deadline_us:g} µs" if own and own.deadline_us else ""
            yield "PUSCH", f"{totals.counters['pusch.passed']:,} of {received:,} transport blocks passed{misses}"
        if self._cotenant:
            yield "Co-tenant", self._cotenant


def _gap_rows(gaps: Sequence[Gap]) -> Iterator[Row]:
    for gap in gaps[-_GAPS_SHOWN:]:
        yield "Gap", "{slots:,} slots ({seconds:,.1f} s) from slot {slot:,}: {cause}".format(**gap)
    if earlier := gaps[:-_GAPS_SHOWN]:
        yield "", f"and {len(earlier):,} earlier, of {sum(gap['slots'] for gap in earlier):,} slots in all"


def _loop(loop: Mapping[str, int | None]) -> str:
    core = "on no core of its own" if loop["core"] is None else f"on core {loop['core']}"
    priority = "real-time" if loop["real_time"] else "normal"
    advice = "" if loop["core"] is not None and loop["real_time"] and loop["locked"] else "; see `cotenant doctor`"
    return f"{core}, {priority} priority, memory {'locked' if loop['locked'] else 'not locked'}{advice}"


def _timing_rows(summary: RunSummary) -> Iterator[Row]:
    yield "Latency", f"{tail(summary.latency_us)} µs"
    yield "GPU time", f"{tail(summary.gpu_time_us)} µs"
    yield miss_row(summary, summary.deadline_us)
    yield from _gap_rows(summary.gaps)
    shares = tier_shares(summary.tiers, summary.work_slots)
    yield "Tiers", f"{shares}; {summary.tier_changes:,} changes; {summary.held:,} slots held"
    if summary.loop:
        yield "Slot loop", _loop(summary.loop)
    if power := summary.power:
        clock = f"SM clock {power['min_sm_mhz']:,} to {power['max_sm_mhz']:,} MHz"
        idle = f"; the co-tenant was idled {power['rest']:.0%} of the time to cap power" if power["rest"] else ""
        yield "Power", f"{power['mean_w']:,.0f} of {power['limit_w']:,.0f} W; {clock}{idle}"
    if (response := summary.response) and response["comparisons"]:
        learnt = "throughput goes as SMs^{elasticity:g}, and a hold costs {hold_cost:.0%} of its length"
        yield "Response", (learnt + " ({comparisons:,} comparisons)").format(**response)
    if response and response.get("relief"):
        yield "Relief", f"the run ended allowing for {1 - response['relief']:.0%} of the worst co-tenant's slowdown"
    if summary.max_drift >= _NOTABLE_DRIFT:
        yield "Drift", f"the reserve grew by up to {summary.max_drift:.0%}, as slots took longer than predicted"
    for cause, count in summary.overload.items():
        if count:
            yield "Overload", f"in {count:,} slots: {OVERLOAD_CAUSES[cause]}"
    if summary.predicted_late:
        yield "At risk", f"{summary.predicted_late:,} slots were predicted past the deadline on the SMs that they got"
    if summary.squeezed:
        yield "Squeezed", f"{summary.squeezed:,} slots got fewer SMs than planned, as a co-tenant had claimed them"


def tier_shares(tiers: Mapping[str, int], work_slots: int) -> str:
    return ", ".join(f"{tier} SMs {count / work_slots:.0%}" for tier, count in tiers.items())


def counts(by_name: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in by_name.items() if count)


def pusch_rows(pusch: Mapping[str, Any]) -> Iterator[Row]:
    """Describe PUSCH's transport blocks, and its slots if it is a second deadline class."""
    blocks = (
        "{passed:,} of {received:,} transport blocks passed, with {bytes:,} bytes; {retransmitted:,} retransmissions"
    )
    iterations = pusch["iterations"] / max(pusch["code_blocks"], 1)
    yield "PUSCH", f"{blocks.format(**pusch)}; {iterations:.1f} iterations a code block"
    if not ((own := pusch.get("slots")) and own["deadline_us"] and own["work_slots"]):
        return
    yield "  Latency", f"{tail(own['latency_us'])} µs"
    yield "  GPU time", f"{tail(own['gpu_time_us'])} µs"
    skipped = f" ({own['skipped']:,} skipped)" if own["skipped"] else ""
    missed = "{misses:,} of {work_slots:,} slots past the deadline of {deadline_us:g} µs".format(**own)
    yield "  Misses", missed + skipped + _by_cause(own["miss_causes"])
    yield "  Tiers", f"{tier_shares(own['tiers'], own['work_slots'])}; {own['held']:,} slots held"
    yield from (
        ("  Overload", f"in {n:,} slots: {OVERLOAD_CAUSES[cause]}") for cause, n in own["overload"].items() if n
    )


def _received_rows(
    fronthaul: Mapping[str, Any], prach: Mapping[str, Any], srs: Mapping[str, Any], *, has_pusch: bool
) -> Iterator[Row]:
    shared = "SRS or PUSCH" if has_pusch else "SRS"
    kinds = "{prach:,} PRACH, {srs:,} {0}, {other:,} other".format(shared, **fronthaul["classified"])
    yield "Packets", f"{fronthaul['packets']:,}: {kinds}"
    yield "Dropped", counts(fronthaul["dropped"]) or "none"
    yield from ((key.title(), words) for key in ("noted", "incomplete") if (words := counts(fronthaul[key])))
    for port in fronthaul.get("dpdk", ()):
        yield "DPDK", "{interface}: queues {queues}, steering {steering}".format(**port).replace("flow_", "flow ")
    for number, cell in enumerate(fronthaul.get("timing", ())):
        yield f"Cell {number}", counts(cell) or "no packets"
    yield "PRACH", "{detected:,} preambles detected in {occasions:,} occasions".format(**prach)
    yield "SRS", f"{srs['estimated']:,} channels estimated"


def _cpu_rows(cpu: Mapping[str, int], gpu: str | None) -> Iterator[Row]:
    if cpu.get("skipped") or (gpu and cpu["computed"]):
        fallback = f" ({cpu['fallback']:,} that the GPU could not give)" if cpu["fallback"] else ""
        skipped = f"; {cpu['skipped']:,} skipped, as it could not keep up" if cpu.get("skipped") else ""
        yield "On the CPU", f"{cpu['computed']:,} results{fallback}{skipped}"


def render_replay(summary: Mapping[str, Any]) -> RenderableType:
    received = _received_rows(summary, summary["prach"], summary["srs"], has_pusch="pusch" in summary)
    rows = [("Back end", summary["gpu"] or "CPU (NumPy)"), *received]
    rows += pusch_rows(summary["pusch"]) if "pusch" in summary else ()
    rows += _cpu_rows(summary["cpu"], summary["gpu"])
    return grid(rows + ([("Interrupted", "before the capture's end")] if summary["interrupted"] else []))


def _last_rows(summary: RunSummary) -> Iterator[Row]:
    if summary.cotenant:
        yield from cotenant_rows(summary.cotenant)
    yield from (("Note", note) for note in summary.notes)
    if summary.record:
        lost = f" ({summary.unrecorded:,} slots could not be written)" if summary.unrecorded else ""
        yield "Record", summary.record + lost


def summary_rows(summary: RunSummary) -> Iterator[Row]:
    origin = "received packets" if summary.fronthaul else "emulated radio units"
    yield "Scenario", f"{summary.scenario} ({'a synthetic load' if summary.synthetic else origin})"
    yield "Back end", f"{summary.gpu}, mode {summary.mode}" if summary.gpu else "CPU (NumPy)"
    share = summary.work_slots / max(summary.slots, 1)
    yield "Slots", f"{summary.slots:,}, of which {summary.work_slots:,} ({share:.0%}) had work"
    if summary.gpu and summary.work_slots:
        yield from _timing_rows(summary)
    prach, srs = summary.prach, summary.srs
    if summary.fronthaul:
        yield from _received_rows(summary.fronthaul, prach, srs, has_pusch=bool(summary.pusch))
    elif not summary.synthetic and not (summary.pusch and not summary.pusch["slots"]):
        found = f"{prach['detected']:,} of {prach['sent']:,} preambles detected"
        yield "PRACH", f"{found}, and {prach['false']:,} false, in {prach['occasions']:,} occasions"
        yield "SRS", f"{srs['estimated']:,} channels estimated; {srs['matched']:,} match what was sent"
    if summary.pusch:
        yield from pusch_rows(summary.pusch)
    yield from _cpu_rows(summary.cpu, summary.gpu)
    yield from _last_rows(summary)


def _served_rows(summary: RunSummary) -> Iterator[Row]:
    yield "Card", f"{summary.gpu}, mode {summary.mode}"
    if gnb := summary.gnb:
        yield "gNB", summary.scenario + ("" if summary.l1 else "; its slots were not seen")
        when = "during {holds:,} holds, for {held_share:.0%} of the time" if gnb["held_share"] else "at all times"
        if summary.l1 and gnb["held_share"]:
            when = "while it works, with holds for {held_share:.0%} of the time"
        yield "Kept free", ("{reserved_sms} SMs " + when).format(**gnb)
    if l1 := summary.l1:
        yield "L1", l1["name"] + (f", which connected {l1['connections']:,} times" if l1["connections"] > 1 else "")
        yield "Slots", f"{summary.slots:,}, of which {summary.work_slots:,} had work"
        if summary.work_slots:
            yield from _timing_rows(summary)
        if l1["short_notice"]:
            yield "Short notice", f"{l1['short_notice']:,} holds were announced less than half a lookahead ahead"
        if l1["unread"]:
            yield "Left out", f"{l1['unread']:,} slots passed while the host was held up"
    yield from _last_rows(summary)


def render_summary(summary: RunSummary) -> RenderableType:
    lines = [Text(f"Failed: {plain(failure)}.", "bold red") for failure in summary.failures]
    if summary.is_served:
        return Group(grid(_served_rows(summary)), *lines)
    if summary.interrupted:
        lines.append(Text("Interrupted: the figures cover the slots that ran.", "yellow"))
    if not summary.gpu:
        clock = "with no deadline" if summary.fronthaul else "off the real-time clock"
        lines.append(Text(f"No GPU was shared: the radio ran on the CPU, {clock}, with no co-tenant.", "yellow"))
    elif not summary.failures and summary.work_slots:
        checked = "" if summary.fronthaul else ", and every result passed its check"
        lines.append(Text(f"p99.9 is within the deadline{checked}.", "green"))
    return Group(grid(summary_rows(summary)), Text(), *lines)
