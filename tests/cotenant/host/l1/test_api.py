"""The public Python interface, from a user's own scripts."""

import json
import subprocess
import sys

import pytest

import cotenant
from tests.support import ROOT, TINY

EXAMPLE = ROOT / "examples/own_graph.py"
PRELUDE = f"""
import dataclasses, itertools, json, sys
sys.path.insert(0, {str(EXAMPLE.parent)!r})
import cotenant, own_graph, tests.shortened
tests.shortened.shorten()

class Small(own_graph.Cells):
    slot_us = 5000
    def __init__(self):
        super().__init__(1024)
        self.kinds = {{"cell": 2}}
    def schedule(self):
        return itertools.cycle([[0], [1], [2]])

def show(results):
    print(json.dumps(dataclasses.asdict(results)))
"""


def script(cli, text, *, status=0):
    path = cli.folder / cli.write("script.py", text)
    done = subprocess.run([sys.executable, path], env=cli.environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stderr
    return done


def test_the_import_is_light():
    code = "import sys, cotenant; cotenant.Workload, cotenant.Results; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "cotenant.scheduler.user_workload" in loaded
    assert not {"cuda", "torch", "numpy"} & set(loaded)


def test_the_public_names():
    assert [getattr(cotenant, name).__name__ for name in cotenant.__all__] == cotenant.__all__
    with pytest.raises(AttributeError):
        cotenant.Supervisor  # noqa: B018
    assert len(EXAMPLE.read_text().splitlines()) < 80


def test_a_script_s_own_graph_is_calibrated_once_and_shared(linked_cli):
    main = """
if __name__ == "__main__":
    with cotenant.Host(cotenant.Scenario(Small, deadline_us=1e6)) as host:
        show(host.run("flooder", slots=30))
        show(host.run(slots=7, mode="unprotected"))
        show(host.run(["sh", "-c", "$0 -m cotenant status >&2; exit 3", sys.executable]))
"""
    done = script(linked_cli, PRELUDE + main)
    shared, alone, command = map(json.loads, done.stdout.splitlines())
    assert (shared["slots"], shared["work_slots"], shared["wrong"]) == (30, 20, 0)
    # Which tier is the cheapest follows the fake card's noise.
    assert shared["tiers"] and set(shared["tiers"]) <= {"8", "16", "24"}
    assert shared["retained"] > 0 and shared["unit"] == "GB/s" and shared["latency_us"]["p50"] > 0
    assert (alone["slots"], list(alone["tiers"]), alone["throughput"]) == (7, ["24"], None)
    assert "the command exited with status 3" in command["failures"]
    assert "Calibrating" in done.stderr and "Small on Fake GPU" in done.stderr
    assert "Calibrating" not in script(linked_cli, PRELUDE + main).stderr
    assert (linked_cli.folder / "driver.log").read_text().splitlines()[-2:] == ["context drained", "mps quit"]


def test_a_run_ends_with_its_schedule_and_a_closed_host_says_so(linked_cli):
    main = """
Small.schedule = lambda _: [[1], [0], [2]]
if __name__ == "__main__":
    with cotenant.Host(cotenant.Scenario(Small, deadline_us=1e6)) as host:
        for wrong in ({"cotenant": "vllm serve"}, {"cotenant": []}, {"slots": 0}, {"mode": "beaver"}):
            try:
                host.run(**wrong)
            except ValueError as error:
                print(error, file=sys.stderr)
        show(host.run())
    host.run()
"""
    done = script(linked_cli, PRELUDE + main, status=1)
    assert json.loads(done.stdout)["slots"] == 3
    assert done.stderr.count(" must be ") == 4 and done.stderr.endswith("this host is closed\n")


def test_a_shipped_kind_of_scenario_runs_too(linked_cli):
    path = linked_cli.folder / linked_cli.write("tiny.yml", TINY)
    main = f"with cotenant.Host(cotenant.Scenario({str(path)!r})) as host: show(host.run(slots=40))"
    results = json.loads(script(linked_cli, PRELUDE + main).stdout)
    assert (results["slots"], results["wrong"]) == (40, 0) and results["work_slots"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("Small.slot_us = 1", "Small.slot_us must be a number from 100 to 100,000, got 1"),
        ("Small.check = lambda *_: False", "calibration failed its checks"),
        ("Small.schedule = lambda _: [[1], [3]]", "Small.schedule gave [3] for slot 1"),
        ("Small.sources = ['absent.cu']", "absent.cu: one of Small.sources: No such file"),
        ("cotenant.Host(cotenant.Scenario(Small)) if __name__ != '__main__' else 0", "starts a host when imported"),
    ],
)
def test_a_bad_workload_is_named(linked_cli, change, message):
    main = """
if __name__ == "__main__":
    try:
        with cotenant.Host(cotenant.Scenario(Small, deadline_us=1e6)) as host:
            host.run()
    except cotenant.CotenantError as error:
        sys.exit(str(error))
"""
    errors = script(linked_cli, PRELUDE + change + main, status=1).stderr
    assert message in errors and "Traceback" not in errors


def test_bad_scenarios_are_refused_before_the_gpu_is_touched():
    class Local(cotenant.Workload):
        def launch(self, slot):
            raise AssertionError

    for scenario, message in [
        (cotenant.Scenario(Local), "top level of a file"),
        (cotenant.Scenario(cotenant.Workload), "must define launch"),
        (cotenant.Scenario(dict), "subclass of Workload"),
        (cotenant.Scenario("typical", deadline_us=0), "deadline_us must be from"),
        (cotenant.Scenario("typical", arguments={"cells": 1}), "only a Workload"),
        (cotenant.Scenario("absent.yml"), "no such file"),
    ]:
        with pytest.raises(ValueError, match=message):
            cotenant.Host(scenario)


def test_the_example_says_that_it_needs_a_gpu(cli_without_gpu):
    errors = script(cli_without_gpu, EXAMPLE.read_text(), status=1).stderr
    assert "needs a GPU" in errors and "Traceback" not in errors


@pytest.mark.gpu
def test_the_example_runs(cli):
    done = subprocess.run([sys.executable, EXAMPLE], env=cli.environment, capture_output=True, text=True, timeout=240)
    assert "The flooder kept" in done.stdout, done.stderr
    assert "wrong" not in done.stderr
