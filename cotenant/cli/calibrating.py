"""The steps of ``cotenant calibrate``."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.table import Table
from rich.text import Text

from calibration.calibrate import refit
from calibration.options import SweepOptions, ValidationOptions
from calibration.profile import KindFit, Profile
from calibration.samples import Samples, Validation
from calibration.validate import Score, score, validate
from cotenant.cli import setup
from cotenant.controller.supervisor import Supervisor
from cotenant.errors import InputError, Interrupted
from cotenant.report.terminal import grid


@dataclass(frozen=True, slots=True)
class Result:
    """``seconds`` leave out the validation."""

    profile: Profile
    keys: list[str]
    samples: Path
    seconds: float
    validation: Validation | None


def on_gpu(job: setup.Job, swept: SweepOptions, validated: ValidationOptions | None, seed: int) -> Result:
    start_s, gpu, deadline_us = time.monotonic(), setup.require_gpu("calibration"), job.scenario.deadline_us
    with setup.interruptible() as interrupt, Supervisor(gpu, job.workload, interrupt) as supervisor:
        profile = setup.calibrated_profile(supervisor, deadline_us, afresh=swept)
        seconds, validation = time.monotonic() - start_s, None
        if validated:
            try:
                with setup.progress_bar("Validating") as progress:
                    validation = validate(supervisor, profile, deadline_us, validated, seed, progress)
            except Interrupted:
                raise Interrupted(f"the validation was interrupted; the profile is saved in {profile.path}") from None
    return Result(
        profile, [kind.key for kind in supervisor.kinds], Samples(*profile.identity).path, seconds, validation
    )


def from_samples(path: Path) -> Result:
    start_s, samples = time.monotonic(), Samples.read(path)
    keys = [key for key, swept in samples.kinds.items() if swept.is_complete]
    if not keys:
        raise InputError(f"{path}: no kind of work has been swept to the end")
    profile = Profile.of(samples.identity)
    refit(profile, samples, keys)
    validation = samples.validation if samples.validation and set(samples.validation.kinds) <= set(keys) else None
    return Result(profile, keys, path, time.monotonic() - start_s, validation)


def _terms(key: str, fit: KindFit) -> Table:
    columns = ("", "Set-up µs", "Parallel SM·µs", "Serial µs", "Reserve µs", "Fit error")
    table = Table(*columns, title=Text(key), title_justify="left", box=None)
    for name, terms in fit.curves.items():
        times = (terms.setup_us, terms.parallel_sm_us, terms.serial_us, terms.reserve_us)
        table.add_row(name, *(f"{value:.2f}" for value in times), f"{terms.median_error:.1%}")
    return table


def _score_rows(scored: Score, validation: Validation) -> Iterator[tuple[str, str]]:
    tiers = ", ".join(map(str, scored.tiers)) or "none"
    yield "Validated", f"{scored.mixes:,} mixes, {validation.condition}, which need these SMs: {tiers}"
    yield "Error", f"{scored.median_error:.1%} at the median and {scored.p95_error:.1%} at p95"
    yield "Misses", f"{scored.miss_rate:.3%} of slots were past {validation.deadline_us:g} µs"
    yield "Tiers", f"{scored.short:,} too small, and {scored.loose:,} two steps or more too large"
    if scored.unmeasured:
        yield "Left out", f"{scored.unmeasured:,} mixes did not run on the tier that this fit chooses"


def report(result: Result, *, as_json: bool) -> bool:
    """Show the result, and return whether its validation, if any, found the model safe."""
    profile, validation, seconds = result.profile, result.validation, round(result.seconds, 1)
    files, scored = {"profile": profile.path, "samples": result.samples}, None
    if validation:
        from calibration.plot import plot  # slow to import

        scored, files["plot"] = score(profile, validation), profile.path.with_suffix(".png")
        plot(profile, validation, files["plot"])
    if as_json:
        kinds = {key: asdict(profile.kinds[key]) for key in result.keys}
        summary = {"gpu": profile.gpu, "seconds": seconds, "kinds": kinds, "validation": scored and asdict(scored)}
        print(json.dumps(summary | {"plot": None} | {name: str(path) for name, path in files.items()}))
    else:
        console = setup.console()
        for key in result.keys:
            console.print(_terms(key, profile.kinds[key]), "")
        if scored and validation:
            console.print(grid(_score_rows(scored, validation)), "")
        console.print(f"Calibrated {profile.gpu} in {seconds:g} s.")
        for name, path in files.items():
            console.print(f"{name.title()}: {path}", soft_wrap=True)
    return not scored or scored.is_safe
