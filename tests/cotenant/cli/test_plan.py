import json
from pathlib import Path

import pytest

import experiments
from calibration.cards import SHIPPED
from tests.support import TINY

EVERY_SLOT = Path(experiments.__file__).parent / "paper/pusch-every-slot.yml"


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
    assert (fitting["tail_us"] <= 500, fitting["predicted_late"], over["predicted_late"]) == (True, 0, 1)
    assert (over["overloaded"], over["tiers"], over["held"]) == (1, {"132": 1}, 0)
    static = plan("memory", "--slots", 1, "--cells", most + 1, "--tier", 56, status=1)
    assert (static["predicted_late"], static["overloaded"]) == (1, 0)
    assert "goes past the count" in fitting["notes"][-1]


@pytest.mark.parametrize("scenario", ["typical", "massive", "memory"])
def test_the_shipped_profiles_are_of_this_build_and_cover_the_shipped_work(plan, scenario):
    h100, h200 = plan(scenario, "--gpu", "h100,h200", "--slots", 1)["plans"]
    assert ("H100" in h100["gpu"], "H200" in h200["gpu"], h100["estimated"], h200["notes"]) == (True, True, False, [])
    assert [note for note in h100["notes"] if "llama-8b" not in note] == []
    assert h200["max_cells"] - 2 <= h100["max_cells"] <= h200["max_cells"]  # they differ only in bandwidth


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
        (["plan", "memory", "--gpu", "h2"], "NVIDIA H100 80GB HBM3, NVIDIA H200, NVIDIA L40S"),
        (["plan", "memory", "--cells", "4,x"], "--cells must be whole numbers, got '4,x'"),
        (["plan", "memory", "--cells", "4,"], "--cells takes from 1 to 16 values"),
        (["plan", "memory", "--model", "gpt"], "there are those of flooder, fma, llama-70b, llama-8b"),
        (["plan", "memory", "--out", "tiny.yml"], "tiny.yml: this file is not a page of cotenant's"),
        (["plan", "memory", "--gpu", "tiny.yml"], "tiny.yml:2: deadline_us: unknown key"),
        (["run", "--curve", "own", "--", "true"], "--curve needs --baseline"),
        (["plan", "memory", "--tier", 12], "--tier must be one of 8, 16"),
        (["plan", "tiny.yml", "--gpu", SHIPPED / "h200-synthetic.json"], "no profile has the work `prach"),
        (["plan", "memory", "--model", "tiny.yml"], "tiny.yml:2: not valid JSON"),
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


def test_more_cells_first_use_up_the_sizers_margins_and_only_then_are_late(plan):
    plans = plan("massive", "--slots", 20, "--cells", "28,34,40", "--out", "plan.html", status=1)["plans"]
    assert [(each["overloaded"], each["predicted_late"]) for each in plans] == [(0, 0), (20, 0), (20, 20)]
    assert all(each["tiers"]["132"] > 0 for each in plans) and plans[1]["ml_share"] > 0
    assert plans[0]["cotenants"][0]["p999_us"] < plans[1]["cotenants"][0]["p999_us"] <= 500 < plans[2]["tail_us"]


def test_the_most_cells_are_within_a_tenth_of_those_that_an_h200_held(plan):
    summary = plan("memory", "--slots", 1)
    assert (summary["max_cells"], summary["dedicated_cells"]) == pytest.approx((31, 34), rel=0.1)


def test_a_slot_takes_its_tier_and_its_hold_only_for_its_own_time(plan, cli_without_gpu):
    steady, sparse = (
        plan(cli_without_gpu.write("load.yml", f"synthetic: {{period_slots: {period}}}"), "--slots", 30)
        for period in (1, 3)
    )
    [tier] = sparse["tiers"]
    assert sparse["timeline"] == steady["timeline"] == [[0, int(tier)]]
    assert sparse["held_share"] == pytest.approx(steady["held_share"] / 3)
    assert 1 - sparse["ml_share"] == pytest.approx((1 - steady["ml_share"]) / 3)


def test_several_cells_cards_and_models_are_planned_at_once(plan, cli_without_gpu):
    sheet = "name: <b>$x$\narch: 100\nsms: 64\nfp32_tflops: 30\nbf16_tflops: 100\nbandwidth_gb_s: 300\nmemory_gib: 24"
    options = ("--cells", "64,2,8", "--gpu", f"h200,{cli_without_gpu.write('own.yml', sheet)}", "--out", "plan.html")
    plans = plan("memory", *options, "--model", "llama-8b,llama-70b", "--slots", 1, status=1)["plans"]
    assert [(each["cells"], each["estimated"]) for each in plans] == [
        (n, own) for own in (False, True) for n in (2, 8, 64)
    ]
    light, heavier, late = (each["cotenants"][1] for each in plans[:3])
    alone = light["dedicated"]["throughput"]["value"]
    assert 0.7 * alone < heavier["throughput"]["value"] < light["throughput"]["value"] < alone
    assert heavier["first_token_ms"]["value"] > light["first_token_ms"]["value"]
    assert (late["throughput"], late["limited_by"]) == (None, "sms")
    assert plans[2]["ungoverned_cells"] < late["most_cells"] < plans[2]["dedicated_cells"]
    assert "with 25% added for another architecture" in plans[3]["notes"][0]
    small, large = plans[3]["cotenants"]
    assert (small["limited_by"], large["limited_by"], large["most_cells"], large["retained"]) == (
        "hbm",
        "memory",
        0,
        None,
    )
    assert 0 < small["most_cells"] * 17.2e6 / 300e9 < 500e-6
    page = (cli_without_gpu.folder / "plan.html").read_text()
    assert ("<b>$x$" in page, "estimated from its data sheet" in page, page.count("<svg")) == (False, True, 6)


def test_pusch_s_tail_is_what_a_run_shows_and_not_what_it_is_sized_for(plan):
    """Beside ``fma`` on an H200, a run of ``site`` had a p99 of 305 µs."""
    h200, l40s = plan("site", "--gpu", "h200,l40s", "--model", "fma", "--slots", 1000)["plans"]
    assert 305 < h200["cotenants"][0]["pusch_p999_us"] < 600 < 1400 < h200["pusch"]["tail_us"]
    assert l40s["max_cells"] < h200["max_cells"]
    assert l40s["fronthaul"]["most_cells"]["pcie"] == h200["fronthaul"]["most_cells"]["pcie"] // 2


def test_the_most_cells_of_pusch_follow_the_channel(plan, cli_without_gpu):
    """With 26.46 dB an H200 held 32 cells alone. With 10 dB every block takes every iteration."""
    text = EVERY_SLOT.read_text()
    usual, worst = (
        plan(cli_without_gpu.write("s.yml", text.replace("26.46", snr_db)), "--gpu", "h200", "--slots", 4)
        for snr_db in ("26.46", "10")
    )
    assert (usual["dedicated_cells"], worst["dedicated_cells"]) == (pytest.approx(32, rel=0.1), 26)


def test_pusch_in_every_slot_fits_up_to_its_most_cells(plan):
    cells = plan(EVERY_SLOT, "--gpu", "h200", "--slots", 4)["max_cells"]
    plans = plan(EVERY_SLOT, "--gpu", "h200", "--slots", 4, "--cells", f"8,16,{cells},{cells + 1}", status=1)["plans"]
    assert [each["predicted_late"] for each in plans] == [0, 0, 0, 4]


def test_a_note_names_the_numbers_of_cells_that_it_is_for(cli_without_gpu):
    said = cli_without_gpu("plan", "memory", "--cells", "1,14,15", "--slots", 1).stdout
    assert ("With 14, 15 cells: The work goes past" in said, "1 cells" in said) == (True, False)


def test_a_long_trace_is_planned_hour_by_hour(plan, cli_without_gpu):
    cells = cli_without_gpu.write("cells.yml", "radio: {cells: 2, srs: {period_ms: 5}, ues: {min: 1, max: 16}}")
    hour = 7_200_000
    rows = "".join(f"{slot},0,{load}\n" for slot, load in ((0, 0), (hour, 1), (hour + 200_000, 1)))
    quiet, busy = plan(cells, "--traffic", cli_without_gpu.write("day.csv", f"slot,cell,load\n{rows}"))["hours"]
    assert quiet["tail_us"] < busy["tail_us"]
    assert quiet["cotenants"][0]["throughput"]["value"] > busy["cotenants"][0]["throughput"]["value"]


def test_a_run_with_a_baseline_adds_a_model(fake_cli, optimistic):
    script = 'test -n "$COTENANT_PLAN" && echo 90 it/s || echo 100 it/s'
    options = ("--baseline", "--curve", "own", "--throughput-pattern", r"(\d+) it/s", "--", "sh", "-c", script)
    assert "This is run 1 of the curve own" in fake_cli("run", optimistic, *options, status=(0, 1)).stderr
    (own,) = fake_cli.json("plan", optimistic, "--gpu", "fake", "--model", "own", "--slots", 1)["cotenants"]
    assert (own["runs"], own["dedicated"]["throughput"]["value"], own["first_token_ms"]) == (1, 100, None)
    assert own["throughput"]["value"] == pytest.approx(100 * own["retained"]["value"])
    (stored,) = json.loads(next(fake_cli.folder.glob("cache/curves/own+*")).read_text())["measurements"]
    assert (stored["retained"], stored["baseline"]) == (0.9, 100)
    loaded = ("--baseline", "--curve", "own", "--load", "http://127.0.0.1:1", "--", "true")
    assert "was measured with the load none" in fake_cli("run", optimistic, *loaded, status=2).stderr
