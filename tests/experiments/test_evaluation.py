"""The experiments' commands, on the fake card. Only what they run and keep is checked, and no speed."""

import threading
from collections import Counter
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from calibration.profile import Profile
from cotenant.app.job import read_job
from cotenant.base.errors import CotenantError
from cotenant.base.modes import Mode
from cotenant.report.summary import Outcome
from cotenant.sizer.choice import Choice
from cotenant.sizer.policy import Policy
from experiments import beside, endurance, llm, sizing
from experiments.most_cells import most_that_hold
from tests import support

KERNELS = """import os, time
for name in ("first", "second"):
    print("begin", name, flush=True)
    time.sleep(1)
    print("end", name, 4 if "COTENANT_PLAN" in os.environ else 8, 0, flush=True)
"""
# The real program, with a PyTorch that computes nothing.
WITH_NO_TORCH = """import runpy, sys
class Anything:
    __getattr__ = __getitem__ = __call__ = __enter__ = lambda s, *_, **options: s
    __sub__ = __mul__ = __matmul__ = __truediv__ = __call__
    __iter__, __format__, __exit__ = lambda s: iter([s, s]), lambda *_: "0", lambda *_: None
sys.modules["torch"] = Anything()
runpy.run_module("experiments.inference.program", run_name="__main__")
"""
ROUNDS = """import os, sys, time
for number in range(int(float(sys.argv[1]) * 10)):
    print(1 if number < 2 else 4 if "COTENANT_PLAN" in os.environ else 8, "steps/s", 7, flush=True)
    if not number and sys.argv[2:]:
        input()
    time.sleep(0.1)
"""


def test_the_stressors_run_beside_every_mode_and_baseline(experiment):
    runs = experiment("stressors", "flooder", "--work-slots", 5)["flooder"]
    assert set(runs) > {*Mode, "MPS share", "throttled to 16 blocks"}
    assert {(run["radio"]["work_slots"], run["radio"]["wrong"]) for run in runs.values()} == {(5, 0)}
    assert runs.pop("radio-only")["retained"] is None
    assert len({run["cotenant"]["baseline"] for run in runs.values()}) == 1
    assert (list(runs["MPS share"]["radio"]["tiers"]), list(runs["partition, static"]["radio"]["tiers"])) == (
        ["24"],
        ["8"],
    )


def test_a_replay_is_compared_with_a_static_split(experiment, fake_cli):
    runs = experiment("replays", "bursty", "--seconds", 0.1)["bursty"]
    assert {name: run["radio"]["slots"] for name, run in runs.items()} == {"full": 200, "static": 200}
    assert "needs --tractor FILE" in fake_cli("out.json", status=2, module="experiments.replays").stderr


def test_each_kernel_gets_the_slots_of_its_own_time(experiment, fake_cli):
    fake_cli.write("program.py", KERNELS)
    runs = experiment("inference.__main__", "full", "--work-slots", 3)["full"]
    assert {name: run["retained"] for name, run in runs.items()} == {"first": 0.5, "second": 0.5}
    assert all(run["radio"]["work_slots"] for run in runs.values())


def test_only_the_kernels_that_are_named_run_and_a_file_keeps_to_them(experiment, fake_cli):
    fake_cli.write("program.py", WITH_NO_TORCH)
    chosen = ("--kernel", "mixture_of_experts", "--kernel", "attention")
    runs = experiment("inference.__main__", *chosen, "full", "--work-slots", 3)["full"]
    assert list(runs) == ["attention", "mixture_of_experts"]
    assert all(run["retained"] == run["steps_per_s"] / run["baseline"] for run in runs.values())
    again = fake_cli("out.json", "full", "--work-slots", 3, status=2, module="experiments.inference")
    assert '"names": ["mixture_of_experts", "attention"]' in again.stderr


@pytest.mark.parametrize(("start", "most"), [(5, 9), (9, 9), (12, 9), (3, 0), (250, 256)])
def test_the_most_cells_are_found_from_either_side(start, most):
    assert most_that_hold(start, lambda cells: cells <= most) == most


def test_cells_are_added_from_the_planned_count_beside_the_flooder_and_alone(experiment, fake_cli):
    fake_cli("calibrate", fake_cli.write("tiny.yml", support.TINY), "--sweep", fake_cli.write("s.yml", "repeats: 4"))
    runs = experiment("most_cells", "massive", "--work-slots", 2, scenario=support.TINY)["massive"]
    for mode, program in (("full", "flooder"), ("radio-only", None)):
        tried = [(run["cells"], run["cotenant"] and run["cotenant"]["program"]) for run in runs[mode]["tried"]]
        assert (runs[mode]["predicted"], runs[mode]["measured"], tried) == (1, 2, [(1, program), (2, program)])


def test_a_run_of_no_slots_is_refused(cli):
    assert "above 0, got '0'" in cli("out.json", "--work-slots", 0, status=2, module="experiments.switch").stderr


def test_a_model_that_lacks_the_load_s_tokens_is_refused(cli):
    assert "invalid choice: 'tiny'" in cli("out.json", "tiny", status=2, module="experiments.llm").stderr


def test_a_server_s_parts_share_one_stock_baseline(experiment):
    parts = experiment("llm", "8b", "steps", "beaver", "--work-slots", 3)
    assert len({runs["stock"]["tokens"]["per_s"] for runs in parts.values()}) == 1
    assert parts["steps"]["start"]["sharing"]["sm_step"] == 2
    assert parts["beaver"]["start"]["sharing"]["gate"] == "flag"
    for runs in parts.values():
        assert runs["memory"]["retained"] == runs["memory"]["tokens"]["per_s"] / runs["stock"]["tokens"]["per_s"]
        assert runs["memory"]["radio"]["work_slots"] >= 3


def test_a_server_meets_the_same_bursts_with_a_cell_s_notice():
    shipped, used = (job.workload.build() for job in (read_job("bursty"), llm._job("bursty")))
    assert used.notice_slots == 4
    assert all(a.counts == b.counts for a, b in islice(zip(shipped.slots(), used.slots(), strict=True), 5000))


def test_work_that_waits_for_slots_is_cancelled_when_the_radio_fails(monkeypatch):
    def host_run(supervisor, policy, model, length, on_slots, *_):
        on_slots([0], Counter())
        return Outcome(["it crashed"])

    monkeypatch.setattr(beside, "host_run", host_run)
    monkeypatch.setattr(beside, "RadioTotals", Mock())
    cancelled = threading.Event()
    with pytest.raises(CotenantError, match="the radio ended early: it crashed"):
        beside.beside(Mock(), None, lambda _: cancelled.wait(30), str, cancelled.set)
    assert cancelled.is_set()


def test_programs_take_turns_and_their_first_rounds_are_not_counted(experiment, fake_cli):
    fake_cli.write("program.py", ROUNDS)
    runs = experiment("programs.__main__", "--work-slots", 3)["memory"]
    assert [(run["retained"], run["is_identical"]) for run in runs.values()] == [(0.5, True)] * 3
    assert all(run["more_us_per_step"] == pytest.approx(1e6 / run["alone"]["steps_per_s"]) for run in runs.values())
    assert all(run["radio"]["slots"] >= 3 for run in runs.values())


def test_every_second_short_program_is_stopped_alone_and_beside_another_job(experiment, fake_cli):
    fake_cli.write("program.py", f"import sys\nprint(sys.argv[1], file=open('stays', 'a'), flush=True)\n{ROUNDS}")
    runs = experiment("programs.starts", "4")["4"]
    assert list(runs) == ["site", "site, with another job"]
    assert all((run["starts"], run["failures"]) == (2, []) for run in runs.values())
    assert (fake_cli.folder / "stays").read_text().split() == ["0", "60", "3600", "0", "60"]


def test_programs_come_and_go_while_the_host_stays(experiment, fake_cli):
    fake_cli.write("program.py", ROUNDS)
    expected = [("nvcc", False), ("cupy", True)]
    for slots in (20_000, 80_000):  # on a busy machine, the short run may end before both have joined
        (fake_cli.folder / "out.json").unlink(missing_ok=True)
        run = experiment("endurance", "--scenario", "tiny.yml", "--slots", slots)["endurance"]["tiny.yml"]
        assert run["radio"]["slots"] == slots
        assert run["miss_rate"] == {"first": run["radio"]["misses"] / run["radio"]["work_slots"]}
        assert len(run["missed"]["slots.csv"]) == min(run["radio"]["misses"], 1000)
        if (stays := [(stay["program"], stay["stopped"]) for stay in run["stays"][:2]]) == expected:
            break
    assert stays == expected


def test_only_the_first_missed_slots_are_kept(tmp_path):
    (tmp_path / "slots.csv").write_text("slot,cause\n" + "".join(f"{n},{'gpu_time' * (n % 2)}\n" for n in range(3000)))
    assert [int(row["slot"]) for row in endurance._missed(tmp_path / "slots.csv")] == list(range(1, 2000, 2))


def test_a_program_is_stopped_once_and_only_after_its_stay_on_the_host():
    process = Mock(pid=7)
    stay, signals = endurance._Stay("cupy", 0, process, 30), []
    for listed in ({}, {8: 99.0}, {7: 29.9}, {7: 30.0}, {7: 31.0}):
        stay.stop_if_due([{"pid": pid, "seconds": seconds} for pid, seconds in listed.items()])
        signals.append(process.terminate.call_count)
    assert signals == [0, 0, 0, 1, 1]


def test_both_models_are_scored_on_the_same_mixes(experiment, fake_cli):
    fake_cli.write("sweep.yml", "repeats: 4\nvalidate: {mixes: 1, repeats: 2}")
    runs = experiment("validation", "massive", "--sweep", "sweep.yml", scenario=support.TINY)["massive"]
    assert [run["validation"]["mixes"] for run in runs.values()] == [1, 1]
    assert (fake_cli.folder / "out-massive.png").read_bytes().startswith(b"\x89PNG")


def test_the_sizer_s_fixed_runs_take_the_tiers_of_this_card_s_profile(experiment, fake_cli):
    parts = experiment("sizing", "response", "online", "--work-slots", 3)
    runs = parts["response"] | parts["online"]
    (held,), (no_hold,), (fixed,) = (
        runs[name]["radio"]["tiers"] for name in ("fma, held", "fma, unheld", "drift, fixed tier")
    )
    # The fake card's timings are noise, so a hold may be predicted to help or to harm.
    workload = read_job(str(fake_cli.folder / "tiny.yml")).workload.build()
    (profile,) = map(Profile.read, (fake_cli.folder / "cache/profiles").glob("*.json"))
    sizer = Policy(Mode.FULL, 20_000).plan(profile.model(workload.kinds), workload, [8, 16], 24, True).sizer
    fits_8 = [sizer.tail_us(workload.worst_counts, Choice(8, hold)) <= 20_000 for hold in (True, True, False)]
    assert [fixed, held, no_hold] == ["8" if each else "16" for each in fits_8]


@pytest.mark.slow
def test_a_choice_is_measured_with_a_shipped_profile_where_the_card_has_none():
    card = SimpleNamespace(gpu=SimpleNamespace(name="NVIDIA H200"), radio=SimpleNamespace(tiers=[8, 56, 132]))
    runs = dict(sizing.choice(SimpleNamespace(supervisor=card, deadline_us=500)))
    assert len(runs.pop("left out")) == 21
    assert [run["kinds"] for run in runs.values()] == [2, 11, 21]
