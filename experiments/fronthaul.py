"""Measure the receive path: ``python -m experiments.fronthaul OUT.json [PART...]``.

``classify`` and ``streaming`` need no GPU. ``live`` needs one, and a veth pair; give its ends with ``--link``.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from cotenant.scenarios import scenario
from inline import _native
from inline.config.reader import read_network
from inline.receiver.backlog import NO_LIMIT
from inline.receiver.intake import Intake
from inline.receiver.layout import DEFAULT_DEPTH
from inline.transmitter import Impairments, Transmitter

Figures = dict[str, Any]

_COTENANT = [sys.executable, "-m", "cotenant"]
_CLASSIFY_SLOTS, _CLASSIFY_REPEATS = 200, 15
_TIMEOUT_S = 300


def _typical(**keys: object) -> str:
    return scenario.load("typical").text + "".join(f"  {key}: {value}\n" for key, value in keys.items())


def _packets_per_s(text: str) -> Figures:
    """Only classifying and aggregating are timed. Copying a frame into its buffer is the NIC's work."""
    network = read_network(scenario.parse(text, "typical"), None)
    transmitter = Transmitter(network, [], 0, Impairments())
    frames = [
        each for chunk in transmitter.in_time_order(islice(transmitter.slots(), _CLASSIFY_SLOTS)) for each in chunk
    ]
    intake, rates = Intake(network, DEFAULT_DEPTH, has_gpu=False), []
    intake.open(None, is_live=True)
    for _ in range(_CLASSIFY_REPEATS):
        receiver = _native.Receiver(intake.layout, intake.memory.ctypes.data, is_live=True)
        loaded = elapsed_ns = 0
        while loaded < len(frames):
            loaded = receiver.load(frames, loaded)
            start_ns = time.perf_counter_ns()
            receiver.process(NO_LIMIT)
            elapsed_ns += time.perf_counter_ns() - start_ns
            while receiver.has_result():
                receiver.pop()
        counts = receiver.counts()
        if counts["prach"] + counts["srs"] != len(frames):
            raise RuntimeError(f"not every packet was aggregated: {counts}")
        rates.append(round(1e9 * len(frames) / elapsed_ns))
    return {"packets": len(frames), "packets_per_s": median(rates), "slowest": min(rates), "fastest": max(rates)}


def classify() -> Figures:
    """``typical``'s packets through a live receiver, on one core."""
    return {"jumbo": _packets_per_s(_typical()), "mtu_1500": _packets_per_s(_typical(mtu=1500))}


def _peak_mib(*arguments: object) -> float:
    """The command reports its own, because a child's ``ru_maxrss`` starts at its parent's."""
    script = (
        "import atexit, sys; from cotenant.cli import main;"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    status = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True).stderr
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 1024, 1)


def streaming(folder: Path) -> Figures:
    """The peak memory of each command, for an input and for one ten times its size."""
    results = {}
    capture, trace = folder / "air.pcap", folder / "trace.csv"
    for scale in (1, 10):
        with trace.open("w") as stream:
            stream.write("Time,Source,Length\n")
            stream.writelines(f"{row / scale / 1000},172.30.1.1,1400\n" for row in range(200_000 * scale))
        peaks = {
            "emulate": _peak_mib("emulate", "--cells", 1, "--seconds", scale / 2, "-o", capture, "--json"),
            "inspect": _peak_mib("inspect", capture, "--json"),
            "replay": _peak_mib("replay", capture, "--config", "typical", "--cells", 1, "--backend", "cpu"),
            "inspect_trace": _peak_mib("inspect", trace, "--json"),
        }
        sizes = {
            f"{name}_mib": round(path.stat().st_size / 2**20, 1)
            for name, path in (("capture", capture), ("trace", trace))
        }
        results[f"x{scale}"] = sizes | {"peak_mib": peaks}
    return results


def _live_run(folder: Path, link: list[str], cells: int, work_slots: int) -> Figures:
    common = ["typical", "--cells", str(cells), "--json"]
    out = tempfile.mkdtemp(dir=folder)
    command = [*_COTENANT, "run", *common, "--interface", link[1], "--work-slots", str(work_slots), "--out", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr
        said = ""
        while "Listening on" not in said:
            if not (line := run.stderr.readline()):
                raise RuntimeError(said)
            said += line
        # A few slots more, for those of which no packet comes in time.
        sending = [*_COTENANT, "emulate", *common, "--interface", link[0], "--work-slots", str(work_slots * 21 // 20)]
        try:
            sent = json.loads(subprocess.check_output(sending, timeout=_TIMEOUT_S))
        finally:
            time.sleep(0.5)
            run.terminate()
        summary, errors = run.communicate(timeout=_TIMEOUT_S)
    if not summary:
        raise RuntimeError(errors)
    return {name: value for name, value in json.loads(summary).items() if name != "record"} | {"sender": sent}


def live(folder: Path, link: list[str], cells: list[int], work_slots: int) -> Figures:
    """``emulate`` into ``run``, beside the engine, with so many of ``typical``'s cells."""
    return {str(count): _live_run(folder, link, count, work_slots) for count in cells}


def _cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["classify", "streaming"])
    parser.add_argument("--link", nargs=2, metavar=("SEND", "RECEIVE"), default=["veth0", "veth1"])
    parser.add_argument("--cells", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--work-slots", type=int, default=5_000)
    arguments = parser.parse_args()
    results: Figures = {"format": "cotenant-fronthaul", "version": 1, "cpu": _cpu()}
    with tempfile.TemporaryDirectory() as name:
        parts: dict[str, Callable[[], Figures]] = {
            "classify": classify,
            "streaming": partial(streaming, Path(name)),
            "live": partial(live, Path(name), arguments.link, arguments.cells, arguments.work_slots),
        }
        if unknown := set(arguments.parts) - set(parts):
            parser.error(f"no such part: {', '.join(unknown)}")
        for part in arguments.parts:
            results[part] = parts[part]()
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
            print(part, json.dumps(results[part]), flush=True)


if __name__ == "__main__":
    main()
