import re
from dataclasses import replace

import pytest

from calibration.data_sheet import shipped_sheets
from calibration.response import SHIPPED, Measurement, Range, ResponseCurve, Usage
from cotenant.app.curves import measured_usage
from cotenant.base.errors import InputError
from experiments.scorecard import STORED
from experiments.scorecard.curves import derive
from experiments.store import read_parts

H200 = "NVIDIA H200"


def curve_of(ceiling, exponent, *usages):
    runs = [
        Measurement("s", Usage([[share, time]]), ceiling * (1 - time + time * (1 - share) ** exponent), 1000)
        for share, time in usages
    ]
    return ResponseCurve("own", H200, "tokens/s", None, None, runs)


@pytest.mark.parametrize(("ceiling", "exponent"), [(1.02, 0.3), (0.9, 1.0)])
def test_a_curve_finds_the_law_that_made_its_runs(ceiling, exponent):
    curve = curve_of(ceiling, exponent, (0.06, 0.1), (0.3, 0.3), (0.5, 0.8), (0.75, 1))
    (unseen,) = curve_of(ceiling, exponent, (0.6, 0.5)).measurements
    predicted = curve.retained(unseen.usage)
    assert predicted.value == pytest.approx(unseen.retained, abs=0.01)
    assert predicted.low < unseen.retained < predicted.high


def test_a_light_run_says_little_of_a_heavy_load():
    heavy = Usage([[0.5, 0.8]])
    vague, sharp = (curve_of(1, 0.5, *usages).retained(heavy) for usages in ([(0.06, 0.1)], [(0.06, 0.1), (0.5, 0.7)]))
    assert vague.high - vague.low > 2 * (sharp.high - sharp.low)


def test_the_exponent_that_the_sizer_learnt_counts_where_the_runs_say_little():
    curve, (heavy,) = curve_of(1, 0.2, (0.06, 0.1)), curve_of(1, 0.2, (0.5, 0.8)).measurements
    learnt = replace(curve.measurements[0], response={"elasticity": 0.2, "hold_cost": 1, "relief": 0})
    assert curve.retained(heavy.usage).value < heavy.retained - 0.15
    assert replace(curve, measurements=[learnt]).retained(heavy.usage).value == pytest.approx(heavy.retained, abs=0.06)


def test_the_whole_card_and_a_hold_stop_the_co_tenant():
    assert Usage([[1, 0.25]]).kept() == pytest.approx(0.75)
    assert Usage([[0.5, 0.25]], held=0.25).kept() == pytest.approx(0.75)
    usage = measured_usage([({"33": 10, "132": 5}, 160)], 1000, 10_000, 132)
    assert usage == Usage([[0.25, 0.2], [1, 0.1]], 0.1, 1500)


def test_each_slot_costs_two_switches_unless_staying_on_the_partition_costs_less():
    linear = 50  # the place of the exponent 1
    assert Usage([[0.5, 0.2]], slots_per_s=1000).kept()[linear] == pytest.approx(0.9 - 0.035)
    assert Usage([[0.02, 0.2]], slots_per_s=1000).kept()[linear] == pytest.approx(0.98)
    assert Usage([[0.5, 1]], slots_per_s=1000).kept()[linear] == pytest.approx(0.5)


def test_curves_of_runs_that_switch_predict_static_splits():
    parts = read_parts(STORED)
    curves = {curve.name: curve for curve in derive(parts)}
    for model, part, row, tier in (
        ("fma", "stressors", "fma, massive-tdd, static", 40),
        ("llama-70b", "pusch", "site, madrid, static", 56),
    ):
        predicted = curves[model].retained(Usage([[tier / 132, 1]]))
        assert predicted.value == pytest.approx(parts[part]["runs"][row]["retained"], abs=0.05)


def test_on_another_card_decoding_follows_the_bandwidth_and_prefill_the_tensor_cores():
    run = Measurement("s", Usage(), 1, 1000, None, 100, 100, baseline_decode_per_s=2000)
    curve, own = replace(curve_of(1, 1), measurements=[run]), shipped_sheets()[H200]
    assert curve.alone(H200, own) == ((1000, 1000, 1000), (100, 100, 100))
    other = replace(own, name="other", bandwidth_gb_s=own.bandwidth_gb_s / 2, bf16_tflops=own.bf16_tflops / 4)
    speed, first_ms = curve.alone("other", other)
    assert (speed.value, first_ms.value, speed.low < speed.value) == (pytest.approx(1000 / (1 + 2)), 400, True)
    assert curve_of(1, 1, (0.1, 0.1)).alone("other", other) == (None, None)


def test_the_shipped_curves_are_the_scorecard_s():
    derived = {f"{curve.name}.json": curve.to_bytes() for curve in derive(read_parts(STORED))}
    assert {path.name: path.read_bytes() for path in SHIPPED.iterdir()} == derived, "run experiments.scorecard.curves"


@pytest.mark.parametrize(
    ("damage", "message"), [(('"retained": ', '"retained": -'), "at least 0"), (('"held"', '"x"'), "'held' is missing")]
)
def test_a_damaged_curve_is_named(tmp_path, damage, message):
    (path := tmp_path / "own.json").write_text((SHIPPED / "llama-8b.json").read_text().replace(*damage))
    with pytest.raises(InputError, match=f"own.json: not a usable curve file: .*{message}"):
        ResponseCurve.read(path)


def test_a_curve_that_has_no_rate_of_slots_opens_whole(tmp_path):
    shipped = SHIPPED / "llama-8b.json"
    (path := tmp_path / "own.json").write_text(re.sub(r', "slots_per_s": [\d.]+', "", shipped.read_text()))
    curve = ResponseCurve.read(shipped)
    runs = [replace(each, usage=replace(each.usage, slots_per_s=0)) for each in curve.measurements]
    assert ResponseCurve.read(path) == replace(curve, measurements=runs) != curve


def test_the_first_token_is_hardly_later_beside_a_radio_that_costs_nothing():
    runs = [Measurement("", Usage(), kept, 1, None, 100 / kept**1.5, 100, None) for kept in (0.9, 0.7, 0.5)]
    curve, alone = ResponseCurve("own", "card", "tokens/s", None, None, runs), Range(100, 100, 100)
    first_ms = [curve.first_token_ms(alone, Range(kept, kept, kept)).value for kept in (1, 0.8)]
    assert first_ms == pytest.approx([100, 100 / 0.8**1.5], rel=0.01)


def test_a_job_that_lost_nothing_beside_a_heavy_radio_does_not_gain_beside_a_light_one():
    curve = ResponseCurve("own", "card", "runs/s", None, None, [Measurement("", Usage([[0.4, 0.8]]), 0.997, 1)])
    assert curve.retained(Usage()).value == 1
