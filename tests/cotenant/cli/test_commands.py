"""``run -- COMMAND`` and ``exec``, with the radio on one fake card and the command on the other."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cotenant.gpu.compiler import compile_ptx
from tests.hosts import HERE, until

EITHER = (0, 1)  # the fake card may skip slots
SERVER = Path(__file__).with_name("server.py")


def python(script):
    return [sys.executable, "-c", script]


def run(cli, *arguments):
    done = cli("run", "--json", *arguments, status=EITHER)
    summary = json.loads(done.stdout)
    assert done.returncode == bool(summary["failures"])
    return summary["cotenant"], [each for each in summary["failures"] if "deadline" not in each], done.stderr


def test_a_run_lasts_as_long_as_its_command(fake_cli, tiny, program):
    cotenant, failures, said = run(fake_cli, tiny, "--baseline", "--", *program("updates"))
    assert (failures, cotenant["exit_status"], cotenant["stopped"], cotenant["unit"]) == ([], 0, False, "runs/s")
    assert said.count("[1, ") == 2
    assert cotenant["retained"] == pytest.approx(cotenant["throughput"] / cotenant["baseline"])
    assert cotenant["coverage"]["at_launch"] > cotenant["coverage"]["in_kernel"] == 0


def test_the_summary_names_what_was_not_gated(fake_cli, tiny, program):
    out = fake_cli("run", tiny, "--mode", "partition", "--", *program("updates"), status=EITHER).stdout
    assert "0.0% gated in the kernel, 0.0% at launch, 100.0% not gated" in out
    assert "%  step" in out


def test_a_command_is_counted_and_then_gated_by_its_counts(fake_cli, tiny, program):
    (fake_cli.folder / "kernels.cubin").write_text(compile_ptx(HERE / "kernels.cu", 90))
    for options in (["--mode", "guard", "--write-counts"], ["--counts"]):
        cotenant, failures, _ = run(fake_cli, tiny, *options, "counts.json", "--", *program("updates"))
        assert (failures, cotenant["coverage"]["largest"]["in_kernel"][0]["name"]) == ([], "step")
    assert len(json.loads((fake_cli.folder / "counts.json").read_text())["modules"]) == 1


def test_an_interrupt_drains_the_command_before_it_is_signalled(fake_cli, tiny, program):
    (fake_cli.folder / "command.log").symlink_to("driver.log")
    process = fake_cli.start(
        "run", tiny, "--out", "record", "--", "sh", "-c", '"$@" || true', "sh", *program("busy", "never")
    )
    assert process.stdout.readline() == '"launched"\n'
    fake_cli.wait_for_slots(process, "record", len(fake_cli.slots("record")) + 400)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(120) in EITHER
    assert "Interrupted" in process.communicate()[0]
    log = (fake_cli.folder / "driver.log").read_text().splitlines()
    assert [line for line in log if line.startswith("partitions")][-2:] == ["partitions busy", "partitions idle"]
    assert "mps terminate_client" not in log


def test_a_pattern_finds_the_throughput_and_a_length_stops_the_command(fake_cli, tiny):
    script = (
        "import sys, time; print('1,200.5 it/s\\r9 s', flush=True);"
        "print('2,5 it/s\\n3e3 it/s', file=sys.stderr); time.sleep(99)"
    )
    options = ("--seconds", 3, "--throughput-pattern", r"(\S+) it/s", "--baseline")
    done = fake_cli.start("run", tiny, "--json", *options, "--", *python(script))
    cotenant = json.loads(done.communicate(timeout=120)[0])["cotenant"]
    assert (cotenant["throughput"], cotenant["retained"], cotenant["stopped"]) == (1200.5, 1, True)


def test_a_command_gets_few_connections_unless_the_user_has_chosen(fake_cli, tiny):
    fake_cli.environment["CUDA_DEVICE_MAX_COPY_CONNECTIONS"] = "7"
    said = run(fake_cli, tiny, "--", "printenv", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS")[2]
    assert "4\n7\n" in said


def test_a_command_that_fails_fails_the_run(fake_cli, tiny):
    cotenant, failures, _ = run(fake_cli, tiny, "--baseline", "--", *python("exit(7)"))
    assert failures == ["the command exited with status 7"]
    assert (cotenant["throughput"], cotenant["baseline"], cotenant["coverage"]) == (None, None, None)


def test_a_server_is_driven_measured_and_stopped(fake_cli, tiny, port):
    options = ("--load", f"http://127.0.0.1:{port}/v1", "--load-seconds", 0.001, "--baseline")
    cotenant, failures, said = run(fake_cli, tiny, *options, "--", sys.executable, SERVER, port)
    assert (failures, cotenant["unit"], said.count("server stopped")) == ([], "tokens/s", 2)
    for tokens in (cotenant["tokens"], cotenant["baseline_tokens"]):
        assert tokens["count"] == 64 * 256
        assert 0 < tokens["first_token_ms"]["p50"] <= tokens["first_token_ms"]["p99"]


def test_a_server_that_refuses_requests_fails_the_run(fake_cli, tiny, port):
    _, failures, _ = run(
        fake_cli, tiny, "--load", f"http://127.0.0.1:{port}", "--", sys.executable, SERVER, port, "bad"
    )
    assert "status 400: the prompt is too long" in failures[0]


@pytest.mark.parametrize(
    "event", ['{"error": {"message": "the engine died"}}', '{"usage": null}', '{"usage": {"completion_t']
)
def test_an_answer_that_fails_midway_is_quoted(fake_cli, tiny, port, event):
    url = f"http://127.0.0.1:{port}"
    fake_cli.environment["SERVER_EVENT"] = event
    _, failures, _ = run(fake_cli, tiny, "--load", url, "--", sys.executable, SERVER, port)
    assert failures[0].endswith(f"{url} sent this in place of a count of tokens: {event}")


def test_another_server_at_the_address_is_not_measured(fake_cli, tiny, port):
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as server, socket.socket() as probe:
        until(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
        try:
            done = fake_cli("run", tiny, "--load", f"http://127.0.0.1:{port}", "--", "true", status=2)
        finally:
            server.terminate()
    assert "a server answers at" in done.stderr


def test_commands_join_a_host_and_leave_with_it(fake_cli, tiny, program):
    host = fake_cli.start("run", tiny, "--cotenant", "none", "--seconds", 200, "--out", "record")
    fake_cli.wait_for_slots(host, "record", 1)
    staying = fake_cli.start("exec", "--", *program("busy", "never"))
    assert staying.stdout.readline() == '"launched"\n'
    done = fake_cli("exec", "--", *program("updates"))
    assert done.stdout == "[1, 2, 3]\n"
    assert ": 0.0% gated in the kernel" in done.stderr
    assert (
        fake_cli("exec", *python("import sys; print(sys.argv[1:]); exit(9)"), "$HOME; a", "--json", status=9).stdout
        == "['$HOME; a', '--json']\n"
    )
    os.killpg(host.pid, signal.SIGINT)
    fake_cli.finish(host, EITHER)
    assert "the host ended first" in staying.communicate(timeout=120)[1]
    assert staying.returncode == 1
    assert "no host is running" in fake_cli("exec", "--", "true", status=2).stderr


def test_a_radio_only_host_takes_no_command(fake_cli, tiny):
    host = fake_cli.start("run", tiny, "--mode", "radio-only", "--seconds", 200, "--out", "record")
    fake_cli.wait_for_slots(host, "record", 1)
    done = fake_cli("exec", "--", "true", status=2)
    os.killpg(host.pid, signal.SIGINT)
    fake_cli.finish(host, EITHER)
    assert "its mode is radio-only" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--"], "give the command after --"),
        (["run", "--", "no-such-program"], "no-such-program: no such program"),
        (["exec", "--", "python job.py"], "give its arguments as words of their own"),
        (["run", "--", "true"], "a command as the co-tenant needs a GPU"),
        (["run", "--mode", "radio-only", "--", "true"], "cannot go with --mode radio-only"),
        (["run", "--cotenant", "engine", "--", "true"], "--cotenant cannot go with a command"),
        (["run", "--backend", "cpu", "--", "true"], "cannot go with --backend cpu"),
        (["run", "--load", "http://127.0.0.1:1"], "--load needs a command"),
        (["run", "--load", "127.0.0.1:8000", "--", "true"], "--load must be a server's address"),
        (["run", "--load", "http://127.0.0.1:x", "--", "true"], "--load must be a server's address"),
        (["run", "--forever", "--seconds", "3"], "--forever cannot go with"),
        (["run", "--sm-step", "4"], "--sm-step must be 2 or 8"),
        (["run", "--cpu", "5000"], "--cpu 5000: this process may not run there"),
        (["run", "--cpu", "-1"], "--cpu -1: this process may not run there"),
        (["run", "--device", "first"], "--device must be a card's number or UUID"),
        (["run", "--device", "99"], "--device 99: "),
        (["run", "--allow-user", "no such user"], "no such user"),
        (["run", "--counts", "counts.json"], "--counts needs a command"),
        (["exec", "--counts", "counts.json", "--", "true"], "counts.json: No such file"),
        (["exec", "--write-counts", "no/counts.json", "--", "true"], "cannot write a file here"),
        (["run", "--mode", "partition", "--write-counts", "counts.json", "--", "true"], "which has no gates"),
        (["exec", "--load-seconds", "3", "--", "true"], "--load-seconds needs --load"),
        (["exec", "--throughput-pattern", "(", "--", "true"], "is no regular expression"),
        (["exec", "--throughput-pattern", r"\d+", "--", "true"], "needs one group"),
    ],
)
def test_bad_input_is_refused_at_once(cli_without_gpu, arguments, message):
    assert message in cli_without_gpu(*arguments, status=2).stderr
