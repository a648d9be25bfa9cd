"""Run a whole site live through DPDK: ``python -m experiments.live_site OUT.json [-- RUN_OPTION...]``.

``emulate`` is the radio units, in a second process, and both keep GPS time. Without ``--link`` they meet over memif,
and ``emulate`` writes straight into the run's buffers, as a NIC would. The latencies are those of ``--seconds`` after
the start, or with ``--model``, under load. Packets are counted, and every indication is checked, over the whole run.
"""

import csv
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from cotenant.app.job import read_cells
from cotenant.base.errors import CotenantError, InputError
from cotenant.base.storage import cache_dir
from cotenant.cli.console import interruptible
from cotenant.gpu.driver import find_gpu
from cotenant.report.rows import FILES
from cotenant.tenants.load import Load
from cotenant.tenants.tokens import Tokens
from experiments import llamas
from experiments.indications import Judge, tallied
from experiments.parts import count, entry_point, parser_of
from experiments.store import Figures, deadline_classes, write_figures
from inline._native import BUFFER_BYTES
from inline.fronthaul import dpdk
from inline.receiver.intake import Intake
from inline.receiver.layout import DEFAULT_DEPTH

_COTENANT = [sys.executable, "-m", "cotenant"]
_POLL_S, _START_S, _DRAIN_S = 0.05, 1.0, 0.2
_SPARE_CORES = 4  # for the indications, their check and the making of packets
_LONGEST_S, _ENDING_S = 3600, 60
_QUANTILES = {"p50": 0.5, "p99": 0.99, "p999": 0.999, "max": 1}

Measure = Callable[[Callable[[], int], threading.Event], tuple[range, object]]
"""Takes what reads the slots so far, and an event that a process has ended. Returns the timed slots, and a speed."""


def _take_cores(num_queues: int, num_pollers: int) -> tuple[list[str], list[str]]:
    """Keep cores from all else: one that sends on each queue, some that poll them, and the slot loop's.

    Return the options that name them, of the sender and of the run.
    """
    cores, num_kept = sorted(os.sched_getaffinity(0)), num_queues + num_pollers + 1
    if not num_queues:
        return ["--eal-args", ""], ["--eal-args", ""]
    if len(cores) < num_kept + _SPARE_CORES:
        raise InputError(f"--queues {num_queues} needs {num_kept + _SPARE_CORES} cores; there are {len(cores)}")
    own = cores[-1 - num_kept : -1]  # the first and the last tend to take interrupts
    sending, polling = own[:num_queues], list(islice(cycle(own[num_queues:-1]), num_queues))
    os.sched_setaffinity(0, set(cores).difference(own))

    def lcores(workers: list[int]) -> list[str]:
        return ["--eal-args", "--lcores " + ",".join(f"{n}@{core}" for n, core in enumerate([cores[0], *workers]))]

    return lcores(sending), [*lcores(polling), "--cpu", str(own[-1])]


@contextmanager
def _running(arguments: Sequence[object], log: Path, has_ended: threading.Event) -> Iterator[None]:
    """Run a command, whose output goes to files named as ``log``. Leaving the block interrupts it."""
    with log.with_suffix(".json").open("w") as out, log.open("w") as errors:
        process = subprocess.Popen([*_COTENANT, *map(str, arguments)], stdout=out, stderr=errors)

    def watch() -> None:
        process.wait()
        has_ended.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(_ENDING_S)


def _output(log: Path) -> Figures:
    if not (text := log.with_suffix(".json").read_text()):
        raise CotenantError(f"{log.stem} gave no result:\n{log.read_text()[-2000:]}")
    return dict(json.loads(text))


def _num_slots(record: Path) -> int:
    if not (path := record / FILES[0][0]).exists():
        return 0
    with path.open("rb") as rows:
        rows.seek(max(rows.seek(0, os.SEEK_END) - 1024, 0))
        numbers = [line.partition(b",")[0] for line in rows.read().split(b"\n")[1:-1]]
    return int(numbers[-1]) + 1 if numbers else 0


def _wait(seconds: float, num_slots: Callable[[], int], has_ended: threading.Event) -> tuple[range, object]:
    has_ended.wait(_START_S)
    first = num_slots()
    has_ended.wait(seconds)
    return range(first, num_slots()), None


def _load(load: Load, seconds: float, num_slots: Callable[[], int], _: threading.Event) -> tuple[range, object]:
    load.warm_up()
    first, tokens = num_slots(), Tokens()
    load.measure(tokens, lambda tokens: tokens.seconds >= seconds)
    return range(first, num_slots()), tokens.to_json()


def _wait_until(is_so: Callable[[], object], has_ended: threading.Event) -> None:
    while not is_so() and not has_ended.wait(_POLL_S):
        pass


def _exchange(
    receiving: list[object], sending: list[object], folder: Path, measure: Measure, has_ended: threading.Event
) -> Figures:
    """Send and receive until ``measure`` has returned. Return what that did, and both summaries."""
    logs, record = [folder / "run.log", folder / "emulate.log"], folder / "record"
    with ExitStack() as run:
        start_run = partial(_running, ["run", "--out", record, *receiving], logs[0], has_ended)
        if not (is_served := "role=server" in str(sending)):  # a NIC would send whether or not the run listens
            run.enter_context(start_run())
            _wait_until(lambda: "Listening on" in logs[0].read_text(), has_ended)
        with _running(["emulate", "--seconds", _LONGEST_S, *sending], logs[1], has_ended):
            if is_served:
                _wait_until(lambda: "Waiting for" in logs[1].read_text(), has_ended)
                run.enter_context(start_run())
            _wait_until(partial(_num_slots, record), has_ended)
            timed, tokens = (range(0), None) if has_ended.is_set() else measure(partial(_num_slots, record), has_ended)
            is_whole = not has_ended.is_set()
        time.sleep(_DRAIN_S)
    if not is_whole:
        raise CotenantError(
            "\n".join(["the run ended early", *(log.read_text()[-2000:] for log in filter(Path.exists, logs))])
        )
    summary, sent = map(_output, logs)
    return {
        "timed_slots": [timed.start, timed.stop],
        "tokens": tokens,
        "sender": sent,
        "run": summary | {"record": None},
    }


def _quantiles(rows: Sequence[dict[str, str]]) -> Figures:
    """A slot that lacks a result is infinitely late, which is given as None."""
    times = [float(row["latency_us"] or math.inf) for row in rows]
    found = np.quantile(times or [math.inf], list(_QUANTILES.values()), method="higher").tolist()
    return {name: us if math.isfinite(us) else None for name, us in zip(_QUANTILES, found, strict=True)}


def _latencies(files: Sequence[Path], timed: range, deadline_us: float) -> Figures:
    """Return one deadline class's figures over the ``timed`` slots, and over those of them whose packets came."""
    rows = []
    for path in filter(Path.exists, files):
        with path.open() as stream:
            rows += [row for row in csv.DictReader(stream) if row["status"] != "idle" and int(row["slot"]) in timed]
    return {
        "deadline_us": deadline_us,
        "work_slots": len(rows),
        "misses": dict(Counter(row["cause"] for row in rows if row["cause"])),
        "latency_us": _quantiles(rows),
        "with_packets_us": _quantiles([row for row in rows if row["latency_us"] or row["cause"] != "late_input"]),
        "tiers": dict(Counter(row["tier"] for row in rows if row["tier"])),
    }


def _classes(record: Path, summary: Figures, timed: range) -> list[Figures]:
    deadlines_us = [own["deadline_us"] for own in deadline_classes(summary).values()]
    return [_latencies([record / it for it in own], timed, us) for own, us in zip(FILES, deadlines_us, strict=False)]


def _met(figures: Figures) -> dict[str, bool]:
    def is_in_time(name: str) -> bool:
        return all((each[name]["p999"] or math.inf) <= each["deadline_us"] for each in figures["classes"])

    sent, run, verdicts = figures["sender"], figures["run"], figures["indications"].values()
    counts = run["fronthaul"]
    num_results = run["prach"]["occasions"] + run["srs"]["estimated"] + (run["pusch"] or {}).get("received", 0)
    num_checked = sum(each["right"] + each["wrong"] + each.get("partial", 0) for each in verdicts)
    return {
        "every_packet_counted": counts["packets"] == sent["packets"],
        "only_late_packets_lost": counts["dropped"]["lost"] <= sent["late"] and not counts["dropped"]["overflow"],
        "every_result_checked": num_checked == num_results,
        "every_result_right": bool(verdicts) and all(each["right"] and not each["wrong"] for each in verdicts),
        "p999_in_deadline": is_in_time("latency_us"),
        "p999_in_deadline_with_packets": is_in_time("with_packets_us"),
    }


@entry_point
def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--scenario", default="site")
    parser.add_argument("--cells", type=count)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--model", choices=llamas.OPTIONS, help="vLLM with this model as the co-tenant")
    parser.add_argument("--queues", type=int, default=5, help="cores that send; with 0, no core is kept")
    parser.add_argument("--pollers", type=count, default=1, help="cores that poll and classify")
    parser.add_argument("--link", nargs=2, metavar=("SEND", "RECEIVE"), help="two PCI addresses")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the record and the logs")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    arguments, options = parser.parse_args(words[:end]), words[end + 1 :]
    dpdk.require("this experiment")
    network = read_cells([arguments.scenario], arguments.cells)
    memif = f"net_memif0,socket=cotenant-{uuid.uuid4().hex}"
    num_buffers = Intake(network, DEFAULT_DEPTH, has_gpu=False).layout.memory_bytes // BUFFER_BYTES
    held = num_buffers / 8 / max(arguments.queues, 1)  # by a queue's ring
    link = arguments.link or [f"{memif},role=server", f"{memif},zero-copy=yes,rsize={min(int(math.log2(held)), 10)}"]
    common = [arguments.scenario, "--cells", len(network.cells), "--gps-time", "--json"]
    cores = _take_cores(arguments.queues, arguments.pollers)
    sending, receiving = ([*common, "--interface", name, *own] for name, own in zip(link, cores, strict=True))
    with ExitStack() as stack:
        has_ended = stack.enter_context(interruptible())  # so that the run is always waited for, and ends its daemon
        measure: Measure = partial(_wait, arguments.seconds)
        if model := arguments.model:
            os.environ.update(llamas.ENVIRONMENT)
            port = llamas.free_port()
            server = [*llamas.serve_command(cache_dir("models"), model, port), *llamas.OPTIONS[model].split()]
            left = sorted(os.sched_getaffinity(0))  # vLLM gets half, so that the emulator and the checks keep up
            options += ["--", "nice", "taskset", "--cpu-list", ",".join(map(str, left[len(left) // 2 :])), *server]
            load = stack.enter_context(closing(Load(f"http://127.0.0.1:{port}", has_ended)))
            measure = partial(_load, load, arguments.seconds)
        judge = stack.enter_context(ThreadPoolExecutor(1)).submit(Judge, network)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.keep:
            arguments.keep.mkdir()
        folder = arguments.keep or scratch
        with tallied(pipe := scratch / "indications") as lines:
            figures = _exchange([*receiving, "--indications", pipe, *options], sending, folder, measure, has_ended)
        figures["classes"] = _classes(folder / "record", figures["run"], range(*figures["timed_slots"]))
        figures["indications"] = judge.result().verdicts(lines)
    figures = {"met": _met(figures), **figures}
    write_figures(arguments.out, "live_site", find_gpu() if figures["run"]["gpu"] else None, figures)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
