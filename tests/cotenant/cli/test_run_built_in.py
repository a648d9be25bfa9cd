"""The built-in co-tenants' options, from a scenario to their process, on the fake card."""

import json

import numpy as np

from tests.support import ROOT, TINY


def test_the_example_serves_scikit_learns_predictions(fake_cli, tiny):
    options = ("digits", "--scenario", tiny, "--slots", "20")
    fake_cli.environment["PYTHONPATH"] += f":{ROOT / 'examples'}"
    done = fake_cli(*options, module="digits", status=(0, 1))  # the fake card may miss its deadline
    assert "450 of 450 predictions are scikit-learn's own" in done.stdout
    record = json.loads((fake_cli.folder / "digits/run/run.json").read_text())
    assert record["settings"]["cotenant_options"]["batch"] == 64
    assert all("deadline" in failure for failure in record["summary"]["failures"])
    assert np.load(fake_cli.folder / "digits/run/outputs.npy").shape == (450, 10)


def test_a_bad_weight_file_ends_a_run_before_it_starts(fake_cli):
    fake_cli.write("model.mini", "no weights")
    name = fake_cli.write("s.yml", TINY + "cotenant: {weights: model.mini}\n")
    assert "model.mini: wrong magic" in fake_cli("run", name, status=2).stderr
    assert not (fake_cli.folder / "driver.log").exists()
    assert fake_cli.json("run", name, "--cotenant", "flooder", "--backend", "cpu", "--slots", 1)["slots"] == 1
