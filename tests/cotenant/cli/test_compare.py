"""``compare``, on the fake card. That may skip slots, so a missed deadline fails nothing here."""

import csv
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from cotenant.base.modes import Mode
from tests.support import TINY

EITHER = (0, 1)
SERVER = Path(__file__).with_name("server.py")


def compare(cli, *arguments):
    done = cli("compare", "--json", "--out", "out", *arguments, status=EITHER)
    summary = json.loads(done.stdout)
    assert done.returncode == bool(summary["failures"])
    assert all(each.startswith("full: p99.9 is past") for each in summary["failures"]), summary["failures"]
    return summary["modes"], done.stderr


def logged(cli, script):
    """Return a command that notes what each start was given, and a reader of those notes."""
    note = 'echo "${COTENANT_PLAN:+shim} ${CUDA_DEVICE_MAX_CONNECTIONS:+mps}" >>starts'
    return ["sh", "-c", f"{note}; {script}"], lambda: (cli.folder / "starts").read_text().splitlines()


def test_every_mode_starts_the_command_once_and_so_does_the_baseline(fake_cli, tiny):
    command, starts = logged(fake_cli, 'echo "$(wc -l <starts) it/s"')
    options = (
        "--throughput-pattern",
        r"(\d+) it/s",
        "--modes",
        "guard,beaver,full",
        "--modes",
        "unprotected,partition",
    )
    modes, _ = compare(fake_cli, tiny, *options, "--", *command)
    assert list(modes) == list(Mode)[1:]
    assert starts() == ["shim mps", " ", "shim mps", " mps", "shim mps", "shim mps"]
    retained = {mode: each["cotenant"]["retained"] for mode, each in modes.items()}
    assert retained == {"full": 0.5, "partition": 1.5, "unprotected": 2, "beaver": 2.5, "guard": 3}
    for mode, summary in modes.items():
        recorded = json.loads((fake_cli.folder / summary["record"] / "run.json").read_text())["summary"]
        assert summary == recorded | {"part": 1, "miss_rate": summary["miss_rate"]}
        assert recorded["mode"] == mode
    with (fake_cli.folder / "out/compare.csv").open() as stream:
        rows = {row["mode"]: row["retained"] for row in csv.DictReader(stream)}
    assert rows == {mode: str(float(share)) for mode, share in retained.items()}
    assert "our build of the policy" in (fake_cli.folder / "out/report.html").read_text()


def test_a_comparison_is_resumed_by_mode_but_only_as_it_was_begun(fake_cli, tiny):
    command, starts = logged(fake_cli, 'test "$(wc -l <starts)" = 3 && echo waiting && exec sleep 99; echo "7 it/s"')
    options = (tiny, "--throughput-pattern", r"(\d+) it/s", "--modes", "unprotected,full")
    process = fake_cli.start("compare", "--out", "out", *options, "--", *command)
    while process.stdout.readline() != "waiting\n":
        assert process.poll() is None, process.communicate()
    assert "another comparison is running" in fake_cli("compare", "--out", "out", status=2).stderr
    os.killpg(process.pid, signal.SIGINT)
    assert "mode unprotected: interrupted; the same command goes on" in fake_cli.finish(process, 130).stderr
    stored = fake_cli.folder / "out/compare.json"
    first = json.loads(before := stored.read_text())
    assert list(first["modes"]) == ["full"]
    assert (fake_cli.folder / "out/report.html").exists()

    def refusal(*more):
        return fake_cli("compare", "--out", "out", *options, *more, "--", *command, status=2).stderr

    assert "the comparison here has seed 0, not 1" in refusal("--seed", 1)
    fake_cli.write(tiny, TINY + "hold: always\n")
    assert "files have changed" in refusal()
    fake_cli.write(tiny, TINY)
    for damage, message in (
        (("GPU-07", "GPU-08"), "begun with another card"),
        (('"version": 2', '"version": 3'), "it has version 3"),
        (('"timeline"', '"other"'), "'timeline' is missing"),
    ):
        stored.write_text(before.replace(*damage))
        assert message in refusal()
        assert stored.read_text() == before.replace(*damage)
    stored.write_text(before)

    modes, _ = compare(fake_cli, *options, "--", *command)
    assert modes["full"] == first["modes"]["full"]
    assert (modes["unprotected"]["part"], modes["unprotected"]["record"]) == (2, "out/unprotected-2")
    assert starts()[3:] == [" mps", " "]


def test_a_server_starts_outside_the_timed_slots(fake_cli, tiny, port):
    # The radio runs for a second before it serves, and the record has only its header by then.
    start = f'sleep 1; wc -l <out/full/slots.csv >>rows; exec "{sys.executable}" "{SERVER}" {port}'
    options = ("--load", f"http://127.0.0.1:{port}", "--modes", "full,radio-only", "--slots", 1000)
    modes, said = compare(fake_cli, tiny, *options, "--", "sh", "-c", start)
    assert (fake_cli.folder / "rows").read_text().split()[0] == "1"
    assert len(fake_cli.slots("out/full")) == modes["full"]["slots"] >= 1000
    assert (modes["radio-only"]["slots"], modes["radio-only"]["cotenant"]) == (1000, None)
    cotenant = modes["full"]["cotenant"]
    assert cotenant["tokens"]["count"] % (64 * 256) == 0
    assert cotenant["retained"] == pytest.approx(cotenant["tokens"]["per_s"] / cotenant["baseline_tokens"]["per_s"])
    assert said.count("server stopped") == 2


def test_a_server_that_does_not_start_is_named_and_leaves_nothing(fake_cli, tiny, port):
    done = fake_cli("compare", tiny, "--out", "out", "--load", f"http://127.0.0.1:{port}", "--", "false", status=1)
    assert "was never measured: the command exited with status 1" in done.stderr
    assert not (fake_cli.folder / "out").exists()


def test_the_built_in_modes_share_a_baseline_and_only_full_must_meet_the_deadline(fake_cli, tiny):
    options = ("--modes", "partition,unprotected", "--work-slots", 3, "--tier", 16, "--deadline-us", 1)
    assert "Mode unprotected missed the deadline" in fake_cli("compare", tiny, *options, "--out", "out").stdout
    modes = json.loads((fake_cli.folder / "out/compare.json").read_text())["modes"]
    assert (list(modes["partition"]["tiers"]), list(modes["unprotected"]["tiers"])) == (["16"], ["24"])
    assert modes["partition"]["cotenant"]["baseline"] == modes["unprotected"]["cotenant"]["baseline"] > 0
    summary = fake_cli.json("compare", tiny, *options[2:], "--modes", "full", "--out", "out", status=1)
    assert summary["failures"] == ["full: p99.9 is past the deadline of 1 µs"]
    assert summary["modes"]["full"]["cotenant"]["baseline"] != modes["partition"]["cotenant"]["baseline"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "a comparison needs a GPU"),
        (["--out", "new"], "a comparison needs a GPU"),
        (["--modes", "full,fast"], "--modes must be of radio-only, "),
        (["--cotenant", "none"], "a comparison needs a co-tenant"),
        (["--out", "report.html"], "report.html: cannot keep a comparison here: Not a directory"),
        (["--out", "."], "there is a report.html here, of no comparison"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cli_without_gpu, arguments, message):
    cli_without_gpu.write("report.html", "mine")
    assert message in cli_without_gpu("compare", *arguments, status=2).stderr
    assert {path.name: path.read_text() for path in cli_without_gpu.folder.iterdir()} == {"report.html": "mine"}


@pytest.mark.gpu
def test_all_modes_run_on_a_card(cli):
    modes, _ = compare(cli, "--cells", 4, "--cotenant", "flooder", "--work-slots", 1000)
    assert list(modes) == list(Mode)
    for mode, summary in modes.items():
        assert (summary["work_slots"], summary["wrong"]) == (1000, 0)
        assert summary["miss_rate"]["low"] <= summary["misses"] / 1000 <= summary["miss_rate"]["high"]
        assert mode == "radio-only" or summary["cotenant"]["retained"] > 0
    assert (cli.folder / "out/report.html").read_text().count("<svg") == 9 + sum(
        bool(each["snapshot"]) for each in modes.values()
    )


def test_a_run_writes_the_same_page_for_its_one_mode(fake_cli, tiny):
    done = fake_cli("run", tiny, "--mode", "radio-only", "--work-slots", 3, "--out", "record", status=EITHER)
    assert "Report: record/report.html" in done.stdout
    page = (fake_cli.folder / "record/report.html").read_text()
    assert ("<h1>Mode radio-only" in page, "of 3 slots with work" in page, page.count("<svg")) == (True, True, 3)
