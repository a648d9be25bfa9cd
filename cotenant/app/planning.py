"""The steps of ``cotenant plan``."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from calibration.cards import Card, find_card
from calibration.forecast import Capacity, Planner, sample_slots
from calibration.planned_class import PlannedClass, Slot
from calibration.profile import BEYOND_MARGIN
from calibration.response import Range, ResponseCurve, find_curves
from cotenant.app.arguments import Span, require_step
from cotenant.app.job import Job
from cotenant.base.modes import TIER_STEP
from cotenant.base.storage import check_output, write_whole
from cotenant.gc.pairs import build_for_step
from cotenant.gpu.compiler import build_id
from cotenant.report.page.html import FILE_TYPE
from cotenant.scenarios.scenario import MAX_CELLS
from cotenant.scenarios.synthetic import workload as synthetic
from cotenant.scheduler.slots import Length
from cotenant.scheduler.workload import Workload
from inline.channel import PacketChannel, Request
from inline.config.network import Network
from inline.fronthaul.rates import site_limits
from inline.pusch.channel import Pusch
from inline.pusch.workload import PuschWorkload
from inline.traffic.trace import WINDOW_MS, Load
from inline.workload import RadioWorkload

RADIO_GIB = 2.0
"""The memory that is allowed for the radio's and the co-tenant's contexts and partitions."""

_SECONDS = 10
_HOUR_WINDOWS = 3_600_000 // WINDOW_MS
_SLOTS_AN_HOUR, _FEWEST_SAMPLE_SLOTS, _FEWEST_SAMPLES = 2560, 80, 4
_RING_SLOTS = 4  # of packets that wait in the card's memory
_OF_AN_HOUR = ("deadline_us", "tail_us", "predicted_late")

Json = dict[str, Any]


def _worst_bytes(job: Job, workload: Workload) -> float:
    """Return the bytes of input that the worst slot of one of the job's deadline classes reads."""
    if job.network is None:
        return 1e6 * synthetic.read_options(job.scenario, job.num_cells).read_mb * job.num_cells

    def size_bytes(channel: PacketChannel, num_symbols: int) -> int:
        form = channel.packets
        return num_symbols * len(form.eaxcs) * form.num_prbs * form.compression.prb_bytes

    def of_jobs(channel: PacketChannel, due: Sequence[Request]) -> int:
        return size_bytes(channel, len({it.first_symbol_id + n for it in due for n in range(it.config.num_symbols)}))

    if isinstance(workload, PuschWorkload):
        return sum(
            size_bytes(own, own.num_symbols) for own in (Pusch(cell) for cell in job.network.cells if cell.pusch)
        )
    return max(map(sum, job.network.by_slot(of_jobs)))


def _estimate_notes(cards: Sequence[Card]) -> Iterator[str]:
    if estimates := [card for card in cards if card.is_estimate]:
        card, sources = estimates[0], " and ".join(dict.fromkeys(each.profile.gpu for each in estimates))
        margin = f", with {card.margin:.0%} added for another architecture" if card.margin else ""
        work = "figures" if card is cards[0] else "PUSCH figures"
        yield (
            f"The {work} of {card.name} are an estimate from its data sheet and what was measured on "
            f"{sources}{margin}. Calibrate before you rely on them."
        )


def find_planner(
    job: Job, workload: Workload, gpu: str, tier: int | None = None, sm_step: int = TIER_STEP
) -> tuple[Planner, list[str]]:
    """Return the planner of a job on ``gpu``, and notes on how far it can be trusted."""
    classes, notes = list[PlannedClass](), []
    for own, deadline_us in zip(
        workload.classes, (job.scenario.deadline_us, job.second_deadline_us or 0), strict=False
    ):
        build = build_for_step(build_id(own.sources), sm_step)
        card = find_card(gpu, own.kinds, build, classes[0].card.name if classes else None)
        if card.profile.build != build:
            notes.append(
                "The profile is stale: it was measured with another build of the kernels, or another --sm-step."
            )
        if own.may_end_early:
            notes.append(
                "PUSCH's times are for the scenario's SNRs and fading, in which the decoder needs "
                f"{fmean(own.turn_shares()):.0%} of its iterations. A worse channel fits fewer cells."
            )
        if card.profile.lacking([kind for kind in own.kinds if kind.key in card.profile.kinds], deadline_us):
            notes.append(
                f"The work goes past the count or the deadline that was swept, so {BEYOND_MARGIN:.0%} is added."
            )
        doubts = card.profile.doubts([kind for kind in own.kinds if kind.key not in card.profile.kinds], deadline_us)
        notes += doubts if len(doubts) <= 3 else [*doubts[:2], f"{len(doubts) - 2} more kinds have such a margin."]
        policy = replace(job.policy(tier=tier), deadline_us=deadline_us)
        classes.append(PlannedClass(policy, card, own, _worst_bytes(job, own), sm_step))
    return Planner(classes, job.num_cells), [*_estimate_notes([own.card for own in classes]), *dict.fromkeys(notes)]


def _hours(job: Job, workload: Workload) -> Iterator[list[Slot]]:
    """Yield a sample of slots from each hour of traffic that lasts longer than one. A shorter trace repeats."""
    loads = [Load(*each).windows for each in job.workload.arguments.get("loads", ())]
    if (longest := max(map(len, loads), default=0)) <= _HOUR_WINDOWS:
        return
    classes = [own for own in workload.classes if isinstance(own, RadioWorkload | PuschWorkload)]
    period = math.lcm(*(own.usual_counts().total() for own in classes))
    length = Length(period * math.ceil(_FEWEST_SAMPLE_SLOTS / period))
    seeds = range(job.seed, job.seed + max(_SLOTS_AN_HOUR // (length.slots or 1), _FEWEST_SAMPLES))
    for start in range(0, longest, _HOUR_WINDOWS):
        span = range(start, min(start + _HOUR_WINDOWS, longest))
        hour = [Load([windows[place % len(windows)] for place in span]) for windows in loads]
        # Each seed starts each cell elsewhere in the hour.
        yield [slot for seed in seeds for slot in sample_slots([it.with_traffic(hour, seed) for it in classes], length)]


def _range(figure: Range | None) -> dict[str, float] | None:
    return figure._asdict() if figure else None


@dataclass(frozen=True, slots=True)
class _Cotenant:
    """A model on a card. ``spare_gib`` is the memory that it leaves for the radio's cells, if that is known."""

    curve: ResponseCurve
    card: Card

    @property
    def spare_gib(self) -> float | None:
        sheet, needed_gib = self.card.sheet, self.curve.memory_gib
        return sheet.memory_gib - RADIO_GIB - needed_gib if sheet and needed_gib else None

    def beside(self, planner: Planner, slots: Mapping[Slot, int], *, is_late: bool) -> Json:
        """Return the radio's tails beside it, and its own figures. It has none unless both it and the radio fit."""
        tails_us = [] if is_late else planner.p999_us(slots, self.curve)
        tails: Json = dict(zip_longest(("p999_us", "pusch_p999_us"), tails_us))
        if is_late or (self.spare_gib or 0) < 0:
            return tails | dict.fromkeys(("retained", "throughput", "first_token_ms"))
        retained = self.curve.retained(planner.usage(slots, self.curve))
        alone, first_ms = self.curve.alone(self.card.name, self.card.sheet)
        return tails | {
            "retained": _range(retained),
            "throughput": _range(alone and Range(*(one * other for one, other in zip(alone, retained, strict=True)))),
            "first_token_ms": _range(first_ms and self.curve.first_token_ms(first_ms, retained)),
        }

    def describe(self, capacity: Capacity, cell_bytes: float) -> Json:
        """Return what does not depend on the traffic: the most cells beside it, and what a card of its own gives."""
        curve, sheet, spare_gib = self.curve, self.card.sheet, self.spare_gib
        limits = {"hbm" if (capacity.reading_share or 0) > 0.5 else "sms": capacity.max_cells}
        if spare_gib is not None:
            limits["memory"] = min(max(int(spare_gib * 2**30 / (_RING_SLOTS * max(cell_bytes, 1))), 0), MAX_CELLS)
        fits_alone = not (sheet and curve.memory_gib and curve.memory_gib > sheet.memory_gib)
        throughput, first_ms = curve.alone(self.card.name, sheet) if fits_alone else (None, None)
        return {
            "model": curve.name,
            "unit": curve.unit,
            "load": curve.load,
            "memory_gib": curve.memory_gib,
            "measured_on": curve.gpu,
            "runs": len(curve.measurements),
            "most_cells": min(limits.values()),
            "limited_by": min(limits, key=limits.__getitem__),
            "limits": limits,
            "dedicated": {"throughput": _range(throughput), "first_token_ms": _range(first_ms)},
        }


def _curve_notes(curve: ResponseCurve, card: Card) -> Iterator[str]:
    if curve.gpu != card.name:
        yield f"{curve.name} was measured on {curve.gpu}. On another card, its speed is an estimate from data sheets."
    if len(curve.measurements) < 3:
        yield f"The curve of {curve.name} rests on few runs. Add some beside heavier and lighter radios."


def _fronthaul(network: Network, card: Card) -> Json:
    """Return the packets' rates and limits. Those are for PCIe 5.0, and each generation doubles the bandwidth."""
    limits = site_limits(network)
    if card.sheet and "pcie" in (most := limits["most_cells"]):
        most["pcie"] = int(most["pcie"] * 2.0 ** (card.sheet.pcie_generation - 5))
    return limits


def _plan(job: Job, planner: Planner, slots: list[Slot], hours: list[list[Slot]], tenants: list[_Cotenant]) -> Json:
    def figures(sample: list[Slot]) -> Json:
        forecast, sizes = planner.forecast(sample), Counter(sample)
        is_late, radio = any(own.predicted_late for own in forecast.classes), asdict(forecast)
        first, *others = radio.pop("classes")
        speeds = [each.beside(planner, sizes, is_late=is_late) for each in tenants]
        return {**first, **radio, "pusch": others[0] if others else None, "cotenants": speeds}

    def of_hour(hour: int, own: Json) -> Json:
        pusch = own["pusch"] and {key: own["pusch"][key] for key in _OF_AN_HOUR}
        return {"hour": hour, **{key: own[key] for key in (*_OF_AN_HOUR, "ml_share", "cotenants")}, "pusch": pusch}

    card, capacity, whole = planner.classes[0].card, planner.capacity(), figures(slots)
    cell_bytes = sum(own.worst_bytes for own in planner.classes) / job.num_cells
    return {
        "predicted": True,
        "scenario": job.scenario.name,
        "gpu": card.name,
        "num_sms": card.num_sms,
        "estimated": any(own.card.is_estimate for own in planner.classes),
        "memory_gib": card.sheet and card.sheet.memory_gib,
        "cells": job.num_cells,
        "slot_us": job.slot_us,
        **whole,
        **asdict(capacity),
        "fronthaul": job.network and _fronthaul(job.network, card),
        "cotenants": [
            it.describe(capacity, cell_bytes) | own for it, own in zip(tenants, whole["cotenants"], strict=True)
        ],
        "hours": [of_hour(*each) for each in enumerate(map(figures, hours))],
    }


def plan(
    jobs: Sequence[Job],
    gpus: Sequence[str],
    models: Sequence[str],
    span: Span,
    tier: int | None,
    sm_step: int,
    on_progress: Callable[[int, int], object],
) -> list[Json]:
    """Predict each job on each card, beside each model in turn. The plans are in the order of the cards."""
    require_step(sm_step)
    curves, plans = list(map(find_curves, models)), list[list[Json]]()
    for job in jobs:
        on_progress(len(plans), len(jobs))
        workload = job.workload.build()
        found = [find_planner(job, workload, gpu, tier, sm_step) for gpu in gpus]
        hours = list(_hours(job, workload))
        if hours and span == Span(None, None, None):
            slots = [slot for hour in hours for slot in hour]
        else:
            slots = sample_slots(workload.classes, span.length(job.slot_us, _SECONDS))
        plans.append([])
        for planner, notes in found:
            card = planner.classes[0].card
            tenants = [_Cotenant(min(own, key=lambda curve: curve.gpu != card.name), card) for own in curves]
            notes = [*job.notes, *notes, *(note for each in tenants for note in _curve_notes(each.curve, card))]
            plans[-1].append(_plan(job, planner, slots, hours, tenants) | {"notes": notes})
    return [each for of_card in zip(*plans, strict=True) for each in of_card]


def check_page(path: Path | None) -> None:
    if path:
        check_output(path, FILE_TYPE)


def write_page(plans: Sequence[Json], path: Path | None) -> Path:
    from cotenant.report.page.plan import render_page  # slow to import

    if path is None:
        path = Path("runs", time.strftime("plan-%Y%m%d-%H%M%S.html"))
        path.parent.mkdir(exist_ok=True)
    write_whole(path, render_page(plans), FILE_TYPE)
    return path
