"""Leave a host running while co-tenants come and go: ``python -m experiments.endurance OUT.json [--vllm MODEL]``.

It uses the command line alone, and needs nvcc and CuPy. Of the programs, every second one is stopped by a signal.
The targets are a ``miss_rate`` under 0.01% in each deadline class, and no ``growth_mib``.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

from cotenant.app.card import require_gpu
from cotenant.base.cores import keep_to, split_cores
from cotenant.base.errors import CotenantError, UnavailableError
from cotenant.base.storage import cache_dir
from cotenant.host.control import ask_status
from cotenant.report.rows import FILES
from experiments import llamas
from experiments.parts import entry_point, parser_of
from experiments.programs.joining import NAMES
from experiments.programs.process import command_of
from experiments.store import Figures, Runs, deadline_classes, measure_parts

JOIN_EVERY_S, STAY_S = 20.0, 30.0  # so one or two are there at a time, besides vLLM
_LAST_LEAVES_BEFORE_S = 5.0
_VLLM_LOAD_S = 120
_MOST_MISSES_KEPT = 1000
# Left to size its cache, vLLM fails when another process frees memory meanwhile.
_VLLM_MEMORY = ["--gpu-memory-utilization", "0.5", "--kv-cache-memory-bytes", str(16 << 30)]
_COTENANT = [sys.executable, "-m", "cotenant"]


@dataclass(slots=True)
class _Stay:
    name: str
    joined_s: float
    process: subprocess.Popen[bytes]
    stop_after_s: float | None

    def stop_if_due(self, cotenants: list[Figures]) -> None:
        """Its time counts from when the host took it in, since a signal before that would stop no co-tenant."""
        stayed_s = {each["pid"]: each["seconds"] for each in cotenants}.get(self.process.pid, 0)
        if self.stop_after_s and stayed_s >= self.stop_after_s:
            self.process.terminate()
            self.stop_after_s = None

    def to_json(self) -> Figures:
        told = json.loads(self.process.communicate()[0] or "{}")
        own = {key: told.get("cotenant", {}).get(key) for key in ("seconds", "stopped", "exit_status", "tokens")}
        return {"program": self.name, "joined_s": round(self.joined_s), **own, "failures": told.get("failures")}


def _resident_mib(host: int) -> dict[str, float]:
    def of(pid: int | str) -> float:
        return round(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20, 1)

    children = Path(f"/proc/{host}/task/{host}/children").read_text().split()
    return {"supervisor": of(host), "radio": sum(map(of, children))}


def _growth_mib(samples: list[Figures]) -> dict[str, float]:
    """Return by how much each process grew after the first fifth of the run, in which its buffers fill."""
    first, last = (samples[place]["resident_mib"] for place in (len(samples) // 5, -1))
    return {name: round(last[name] - first[name], 1) for name in last}


def _missed(path: Path) -> list[dict[str, str]]:
    """Return the first rows of missed slots from a record's file. They show where in the TDD period the card stalls."""
    with path.open() as stream:
        return list(islice((row for row in csv.DictReader(stream) if row["cause"]), _MOST_MISSES_KEPT))


def _status() -> Figures | None:
    try:
        return ask_status(None)
    except UnavailableError:
        return None


def _attend(
    host: subprocess.Popen[bytes],
    port: int,
    seconds: float,
    programs: dict[str, list[str]],
    extra: list[str],
    log: Path,
) -> Figures:
    """Once a second, scrape the metrics and read the status, as an operator's tools would."""
    stays: list[_Stay] = []
    samples: list[Figures] = []
    names, start_s, unsampled = cycle(programs), time.monotonic(), 0

    def join(name: str, arguments: list[str], stop_after_s: float | None) -> None:
        now_s = time.monotonic() - start_s
        with log.open("a") as output:
            process = subprocess.Popen(
                [*_COTENANT, "exec", "--json", *arguments], stdout=subprocess.PIPE, stderr=output
            )
        stays.append(_Stay(name, now_s, process, stop_after_s))

    if extra:
        join("vllm", extra, None)
    for second in count():
        time.sleep(max(0, start_s + second - time.monotonic()))
        if host.poll() is not None or second > seconds - 1:
            break
        if not (status := _status()):
            unsampled += 1
            continue
        figures = {"slots": status["slots"], "misses": sum(own["misses"] for own in deadline_classes(status).values())}
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=10) as answer:
                answer.read()
            figures |= {"cotenants": len(status["cotenants"]), "resident_mib": _resident_mib(host.pid)}
            samples.append({"second": second, **figures})
        except OSError:  # the radio is restarting, or the host is ending
            unsampled += 1
        if not second % JOIN_EVERY_S and second + STAY_S + _LAST_LEAVES_BEFORE_S < seconds:
            name, is_stopped = next(names), (len(stays) - bool(extra)) % 2
            join(name, ["--", *programs[name], str(seconds if is_stopped else STAY_S)], STAY_S if is_stopped else None)
        for stay in stays:
            stay.stop_if_due(status["cotenants"])
    return {
        "stays": [stay.to_json() for stay in stays],
        "most_at_once": max(each["cotenants"] for each in samples),
        "growth_mib": _growth_mib(samples),
        "unsampled_seconds": unsampled,
        "samples": samples[::20] + samples[-1:],
    }


def endure(log: Path, scenario: str, slots: int, vllm: str | None) -> Runs:
    arch, port, extra = require_gpu("this experiment").arch, llamas.free_port(), []
    if vllm:
        os.environ.update(llamas.ENVIRONMENT)
        served = llamas.free_port()
        extra = ["--load", f"http://127.0.0.1:{served}", "--load-seconds", str(_VLLM_LOAD_S), "--"]
        extra += [*llamas.serve_command(cache_dir("models"), vllm, served), *_VLLM_MEMORY]
    core, others = split_cores()
    with tempfile.TemporaryDirectory() as folder:
        programs, record = {name: command_of(name, Path(folder), arch) for name in NAMES}, Path(folder, "record")
        options = ["--cotenant", "none", "--slots", str(slots), "--metrics", str(port), "--out", str(record)]
        options += [] if core is None else ["--cpu", str(core)]
        with subprocess.Popen([*_COTENANT, "run", scenario, *options], stdout=sys.stderr) as host:
            try:
                keep_to(others)  # as on a machine whose loop has an isolated core
                while host.poll() is None and not (_status() or {}).get("slots"):
                    time.sleep(0.1)
                if host.returncode is not None:
                    raise CotenantError(f"the host ended with status {host.returncode}, before anything joined")
                seconds = slots * json.loads((record / "run.json").read_text())["settings"]["slot_us"] / 1e6
                results = _attend(host, port, seconds, programs, extra, log)
            except BaseException:
                host.terminate()
                raise
        summary = json.loads((record / "run.json").read_text())["summary"] | {"record": None}
        results["missed"] = {name: _missed(record / name) for name, _ in FILES if (record / name).exists()}
        size_mib = round(sum(path.stat().st_size for path in record.iterdir()) / 2**20, 1)
    rates = {name: own["misses"] / max(own["work_slots"], 1) for name, own in deadline_classes(summary).items()}
    yield scenario, {"miss_rate": rates, "radio": summary, "record_mib": size_mib, **results}


@entry_point
def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--scenario", default="typical")
    parser.add_argument("--slots", type=int, default=1_000_000)
    parser.add_argument("--vllm", choices=llamas.SHAPES, help="also serve this model, under load")
    arguments = parser.parse_args()
    settings = {key: getattr(arguments, key) for key in ("scenario", "slots", "vllm")}
    part = partial(endure, arguments.out.with_suffix(".log"), **settings)
    measure_parts(arguments.out, {"endurance": part}, **settings)


if __name__ == "__main__":
    main()
