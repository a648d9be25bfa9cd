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
    assert 1 - 0.4 * 8 / 132 < summary["ml_share"] < 1  # a slot takes its tier for less than its period
    assert plan("--slots", 100, "--tier", 8)["ml_share"] == pytest.approx(124 / 132)


def test_idle_slots_leave_the_whole_card(plan, cli_without_gpu):
    late = cli_without_gpu.write("late.yml", "radio: {cells: 1}")
    summary = plan(late, "--slots", 1)
    assert (summary["work_slots"], summary["timeline"], summary["ml_share"]) == (0, [], 1)
    assert "100% of the SM time" in cli_without_gpu("plan", late, "--slots", 1).stdout


def test_tiers_follow_the_load_over_time(plan, cli_without_gpu):
    summary = plan("bursty", "--gpu", "h100")
    starts, tiers = zip(*summary["timeline"], strict=True)
    lengths = [end - start for start, end in zip(starts, [*starts[1:], 20_000], strict=True)]
    assert starts[:6] == (0, 376, 445, 469, 491, 1337)
    assert tiers[0] > tiers[1] == 8
    assert summary["tiers"] == {
        str(tier): sum(length for length, each in zip(lengths, tiers, strict=True) if each == tier) for tier in tiers
    }
    assert (summary["held"], plan("bursty", "--gpu", "h100", "--tier", 64)["held"]) == (
        0,
        summary["tiers"][str(tiers[0])],
    )
    assert cli_without_gpu("plan", "bursty").stdout.startswith("Predicted for NVIDIA H200, not measured")


def test_the_most_cells_fit_and_one_more_does_not(plan):
    most = plan("memory", "--slots", 1)["max_cells"]
    fitting, over = (plan("memory", "--slots", 1, "--cells", most + more, status=more) for more in (0, 1))
    assert (fitting["tail_us"] <= 500, fitting["overloaded"], over["overloaded"]) == (True, 0, 1)
    assert (over["tiers"], over["held"]) == ({"132": 1}, 0)
    static = plan("memory", "--slots", 1, "--cells", most + 1, "--tier", 56, status=1)
    assert (static["predicted_late"], static["overloaded"]) == (1, 0)
    assert "goes past the count" in fitting["notes"][-1]


@pytest.mark.parametrize("gpu", ["h100", "h200"])
@pytest.mark.parametrize("scenario", ["typical", "massive", "memory"])
def test_the_shipped_profiles_are_of_this_build_and_cover_the_shipped_work(plan, gpu, scenario):
    summary = plan(scenario, "--gpu", gpu, "--slots", 1)
    assert (gpu.upper() in summary["gpu"], summary["notes"]) == (True, [])


def test_cells_that_were_never_swept_are_estimated_with_a_note(plan, cli_without_gpu):
    def tail(num_rx):
        text = f"radio: {{cells: 8, num_rx: {num_rx}, srs: {{period_ms: 5}}, ues: {{min: 16, max: 16}}}}"
        summary = plan(cli_without_gpu.write("cells.yml", text), "--slots", 10, "--tier", 8)
        return summary["tail_us"], ["never swept" in note for note in summary["notes"]]

    (few_us, _), (more_us, notes) = tail(4), tail(8)
    assert more_us > few_us
    assert any(notes)


def test_a_stale_profile_is_used_with_a_note(plan, cli_without_gpu):
    stored = json.loads((SHIPPED / "h200-synthetic.json").read_text()) | {"build": "old", "num_sms": 114}
    summary = plan("memory", "--slots", 1, "--gpu", cli_without_gpu.write("old.json", json.dumps(stored)))
    assert summary["num_sms"] == 114
    assert "stale" in summary["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "memory", "--gpu", "h2"], "there are those of NVIDIA H100 80GB HBM3, NVIDIA H200"),
        (["plan", "memory", "--tier", 12], "--tier must be one of 8, 16"),
        (["plan", "tiny.yml", "--gpu", SHIPPED / "h200-synthetic.json"], "no profile has the work `prach"),
        (["plan", "memory", "--gpu", "tiny.yml"], "tiny.yml:2: not valid JSON"),
        (["calibrate", "--refit", "absent.json"], "absent.json"),
        (["calibrate", "--refit", "tiny.yml", "--validate"], "--refit runs nothing"),
    ],
)
def test_bad_input_is_explained(cli_without_gpu, arguments, message):
    cli_without_gpu.write("tiny.yml", TINY)
    cli_without_gpu.environment["COTENANT_CACHE_DIR"] = "cache"  # with no profile of another test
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


def test_the_whole_card_is_no_overload_if_it_meets_the_deadline(plan):
    most = plan("massive", "--slots", 1)["max_cells"]
    summary = plan("massive", "--slots", 20, "--cells", most)
    assert (summary["tiers"]["132"] > 0, summary["overloaded"], summary["ml_share"] > 0) == (True, 0, True)


def test_a_slot_takes_its_tier_and_its_hold_only_for_its_own_time(plan, cli_without_gpu):
    steady, sparse = (
        plan(cli_without_gpu.write("load.yml", f"synthetic: {{period_slots: {period}}}"), "--slots", 30)
        for period in (1, 3)
    )
    [tier] = sparse["tiers"]
    assert sparse["timeline"] == steady["timeline"] == [[0, int(tier)]]
    assert sparse["held_share"] == pytest.approx(steady["held_share"] / 3)
    assert 1 - sparse["ml_share"] == pytest.approx((1 - steady["ml_share"]) / 3)
