import json

import pytest

from calibration.forecast import SHIPPED
from tests.support import TINY


@pytest.fixture
def plan(cli_without_gpu):
    return lambda *arguments, status=0: cli_without_gpu.json("plan", *arguments, status=status)


def test_typical_is_planned_from_the_shipped_profile(plan):
    summary = plan("--gpu", "H200", "--slots", 100)
    assert (summary["predicted"], summary["tiers"]) == (True, {"8": 40})
    assert summary["ml_share"] == pytest.approx(124 / 132)


def test_tiers_follow_the_load_over_time(plan, cli_without_gpu):
    summary = plan("bursty")
    starts, tiers = zip(*summary["timeline"], strict=True)
    lengths = [end - start for start, end in zip(starts, [*starts[1:], 20_000], strict=True)]
    assert tiers[:4] == (56, 8, 56, 8)
    assert summary["tiers"] == {"56": sum(lengths[::2]), "8": sum(lengths[1::2])}
    assert summary["held"] == summary["tiers"]["56"]
    assert cli_without_gpu("plan", "bursty").stdout.startswith("Predicted for NVIDIA H200, not measured")


def test_the_most_cells_fit_and_one_more_does_not(plan):
    most = plan("memory", "--slots", 1)["max_cells"]
    fitting, over = (plan("memory", "--slots", 1, "--cells", most + more, status=more) for more in (0, 1))
    assert fitting["tail_us"] <= 500 < over["tail_us"]
    assert "extrapolated" in fitting["notes"][-1]


def test_a_stale_profile_is_used_with_a_note(plan, cli_without_gpu):
    stored = json.loads((SHIPPED / "h200-synthetic.json").read_text()) | {"build": "old", "num_sms": 64}
    summary = plan("memory", "--slots", 1, "--gpu", cli_without_gpu.write("old.json", json.dumps(stored)))
    assert summary["num_sms"] == 64
    assert "stale" in summary["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "memory", "--gpu", "h2"], "there are those of NVIDIA H200"),
        (["plan", "memory", "--tier", 12], "--tier must be one of 8, 16"),
        (["plan", "tiny.yml"], "no profile has the work `prach"),
        (["plan", "memory", "--gpu", "tiny.yml"], "tiny.yml:2: not valid JSON"),
        (["calibrate", "--refit", "absent.json"], "absent.json"),
        (["calibrate", "--refit", "tiny.yml", "--validate"], "--refit runs nothing"),
    ],
)
def test_bad_input_is_explained(cli_without_gpu, arguments, message):
    cli_without_gpu.write("tiny.yml", TINY)
    assert message in cli_without_gpu(*arguments, status=2).stderr


def test_a_card_is_validated_and_then_planned_for(fake_cli):
    sweep = fake_cli.write("sweep.yml", "repeats: 4\nvalidate: {mixes: 1, repeats: 2}\n")
    summary = fake_cli.json(
        "calibrate", fake_cli.write("tiny.yml", TINY), "--sweep", sweep, "--validate", status=(0, 1)
    )
    (mix,) = json.loads((fake_cli.folder / summary["samples"]).read_text())["validation"]["mixes"]
    assert [(each["counts"], each["tier"]) for each in mix] == [([1, 1], 8), ([1, 1], 16)]
    assert summary["validation"]["mixes"] == 1
    assert fake_cli.json("plan", "tiny.yml", "--gpu", "fake", "--slots", 100)["gpu"] == "Fake GPU"
