"""Measure vLLM beside the radio: ``python -m experiments.llm OUT.json MODEL [PART...] [-- VLLM_OPTION...]``.

Each part starts ``vllm serve`` once. ``stock`` is the baseline, and comes first.
"""

import argparse
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cotenant.cli.setup import require_gpu
from cotenant.controller.door import Admission, Door
from cotenant.controller.policy import Policy
from cotenant.modes import Mode
from cotenant.report.statistics import Statistics
from cotenant.storage import cache_dir
from cotenant.tenants import preload
from cotenant.tenants.command import Command
from cotenant.tenants.load import Load
from cotenant.tenants.tokens import Tokens
from experiments import llamas
from experiments.beside import Figures, beside
from experiments.parts import parse
from experiments.sharing import Bench, open_bench, switch_to

ALONE_S = 8.0  # of rounds, where no slots are counted
# What vLLM's log says as each phase of its start begins.
_PHASES = {
    "start": "",
    "load weights": "Loading model from scratch",
    "compile and capture": "Model loading took",
    "first requests": "Application startup complete",
}


@dataclass(frozen=True, slots=True)
class Setting:
    model: str
    options: list[str]
    work_slots: int
    logs: Path


class Server:
    """``vllm serve``, and the load generator. Its output goes to a file."""

    def __init__(self, setting: Setting, name: str, interrupt: threading.Event) -> None:
        self._interrupt = interrupt
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._log = setting.logs / f"vllm-{setting.model}-{name}.log"
        self._log.write_text("")
        command = llamas.serve_command(cache_dir("models"), setting.model, port) + setting.options
        self._arguments = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(self._log), *command]
        self._ended = threading.Event()
        self._load = Load(f"http://127.0.0.1:{port}", self._ended)
        self._command: Command | None = None

    def start(self, admission: Admission | None, slice_us: float = preload.SLICE_US) -> None:
        def watch() -> None:
            while command.is_running and not self._interrupt.wait(0.1):
                pass
            self._ended.set()

        self._command = command = Command(self._arguments, admission, slice_us=slice_us)
        threading.Thread(target=watch, daemon=True).start()
        self._load.warm_up()
        if self._ended.is_set():
            raise RuntimeError(f"vLLM ended:\n{self._log.read_text(errors='replace')[-3000:]}")

    def phase(self) -> str:
        text = self._log.read_text(errors="replace")
        return [name for name, sign in _PHASES.items() if sign in text][-1]

    def measure(self, is_enough: Callable[[Tokens], bool]) -> Figures:
        tokens, service = Tokens(), self._command and self._command.service
        changes = service.tier_changes if service else 0
        if service:
            service.coverage.restart()
        self._load.measure(tokens, is_enough)
        shim = (
            {"coverage": service.coverage.figures(), "tier_changes": service.tier_changes - changes} if service else {}
        )
        return {"tokens": tokens.figures(), **shim}

    def close(self) -> None:
        with closing(self._load):
            if self._command:
                self._command.close()


def _policy(bench: Bench, **changes: Any) -> Policy:
    return Policy(Mode.FULL, bench.deadline_us, **changes)


@contextmanager
def _shared(setting: Setting, name: str, results: Figures, slice_us: float) -> Iterator[tuple[Bench, Server]]:
    """Start a server on `bursty`'s terms, which cover the other scenarios too. It starts beside `typical`."""
    with ExitStack() as stack:
        bench = stack.enter_context(open_bench("bursty", setting.work_slots))
        admission = bench.supervisor.admission(_policy(bench), bench.model)
        bench = switch_to("typical", bench)
        stack.enter_context(closing(Door(admission)))
        server = stack.enter_context(closing(Server(setting, name, bench.supervisor.interrupt)))
        results["terms"] = asdict(admission.terms)
        starting = beside(bench, _policy(bench), lambda _: server.start(admission, slice_us), server.phase)
        results["starting"] = starting["radio"]
        yield bench, server


def _measure(bench: Bench, server: Server, **changes: Any) -> Figures:
    def rounds(phases: dict[str, Statistics]) -> Figures:
        return server.measure(lambda _: phases["run"].work_slots >= bench.work_slots)

    run = beside(bench, _policy(bench, **changes), rounds, lambda: "run")
    return {**run.pop("result"), **run, "radio": run["radio"]["run"]}


def stock(setting: Setting, results: Figures) -> None:
    with closing(Server(setting, "stock", threading.Event())) as server:
        server.start(None)
        results["alone"] = server.measure(lambda tokens: tokens.seconds >= ALONE_S)


def shared(setting: Setting, results: Figures) -> None:
    with _shared(setting, "shared", results, preload.SLICE_US) as (bench, server):
        results["no radio work"] = server.measure(lambda tokens: tokens.seconds >= ALONE_S)
        results["typical"] = _measure(bench, server)
        bench = switch_to("memory", bench)
        results["memory"] = _measure(bench, server)
        bench = switch_to("bursty", bench)
        results["bursty"] = _measure(bench, server)
        results["bursty, static"] = _measure(bench, server, tier=results["terms"]["tiers"][-1])
        results["starting"] |= beside(bench, _policy(bench), lambda _: server.close(), lambda: "stop")["radio"]


def slices(setting: Setting, results: Figures) -> None:
    """``bursty``, with graphs cut into pieces of one slot."""
    with _shared(setting, "slices", results, 500) as (bench, server):
        results["bursty"] = _measure(switch_to("bursty", bench), server)


PARTS = {each.__name__: each for each in (stock, shared, slices)}


def _add_retained(runs: Figures, alone: Figures) -> None:
    for run in runs.values():
        if tokens := run.get("tokens"):
            run["retained"] = {key: tokens[key] and tokens[key] / alone[key] for key in ("per_s", "decode_per_s")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("model", choices=llamas.SHAPES)
    parser.add_argument("--work-slots", type=int, default=50_000)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parse(parser, PARTS, sys.argv[1:split])
    os.environ.update(llamas.ENVIRONMENT)
    setting = Setting(arguments.model, sys.argv[split + 1 :], arguments.work_slots, arguments.out.parent)
    gpu = require_gpu("this experiment")
    results: Figures = {"format": "cotenant-llm", "version": 1, "gpu": gpu.name, "model": setting.model}
    results["options"] = setting.options
    for name in [each for each in PARTS if each in arguments.parts]:
        try:
            PARTS[name](setting, results.setdefault(name, {}))
        finally:
            if alone := results.get("stock", {}).get("alone"):
                _add_retained(results[name], alone["tokens"])
            arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        for run, figures in results[name].items():
            print(
                name, run, json.dumps({key: value for key, value in figures.items() if key != "coverage"}), flush=True
            )


if __name__ == "__main__":
    main()
