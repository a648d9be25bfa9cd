import json
from dataclasses import astuple

import numpy as np
import pytest

from calibration.fit import fit_kind
from calibration.profile import Profile
from calibration.samples import Sample
from cotenant.controller.slots import RECORD_DTYPE
from cotenant.errors import InputError
from cotenant.gpu.driver import GpuInfo
from cotenant.workload import Kind

GPU = GpuInfo("Some/GPU", "GPU-0", 90, 132, 1 << 25, "13.0")
STORED_V1 = """{"format": "cotenant-profile", "version": 1, "gpu": "NVIDIA H200", "num_sms": 132,
"cuda_version": "13.0", "build": "abc", "kinds": {"cell": {"max_count": 13, "range_us": 500.0, "curves": {
"alone": {"setup_us": 1, "parallel_sm_us": 80, "serial_us": 2, "reserve_us": 30, "median_error": 0.01},
"contended": {"setup_us": 2, "parallel_sm_us": 160, "serial_us": 4, "reserve_us": 60, "median_error": 0.1},
"held": {"setup_us": 3, "parallel_sm_us": 88, "serial_us": 2, "reserve_us": 40, "median_error": 0.01},
"critical": {"setup_us": 4, "parallel_sm_us": 8, "serial_us": 1, "reserve_us": 5, "median_error": 0.1}}}}}"""


def samples(time_us):
    found = []
    for tier in (8, 16, 32, 64, 120):
        for count in (1, 4, 8, 13):
            records = np.zeros(30, RECORD_DTYPE)
            records["gpu_us"] = time_us(count, tier)
            records["critical_us"] = records["gpu_us"] / 4
            records["latency_us"] = records["gpu_us"] + 12
            found.append(Sample((count,), tier, records))
    return found


def fit(contended=lambda count, tier: 20 + count * 300 / tier):
    exact = samples(lambda count, tier: 8 + count * (200 / tier + 3))
    return fit_kind(13, 500, {"alone": exact, "contended": samples(contended), "held": exact})


def test_it_recovers_the_terms():
    curves = fit().curves
    assert astuple(curves["alone"]) == pytest.approx((8, 200, 3, 12, 0), abs=0.01)
    assert astuple(curves["critical"])[:3] == pytest.approx((2, 50, 0.75), abs=0.01)


def test_the_reserve_covers_what_the_terms_cannot_follow():
    def waves(count, tier):
        return 10 + 150 * -(-count * 4 // tier)

    profile = Profile("card", 132, "13.0", "abc", {"cell": fit(waves)})
    curve = profile.model([Kind("cell", 13)]).contended
    assert curve.reserve_us < 150
    for each in samples(waves):
        count, tier = each.counts[0], each.tier
        assert curve.tail_us([count], tier) >= min(waves(count, tier), 500) + 11.99


def test_one_long_stall_of_the_host_does_not_become_the_reserve():
    stalled, calm = samples(lambda count, tier: 50), samples(lambda count, tier: 50)
    stalled[3].records["latency_us"][5:15] += 3000
    fitted = fit_kind(13, 500, {"alone": stalled, "contended": calm, "held": calm})
    assert fitted.curves["held"].reserve_us == pytest.approx(12, abs=0.01)


def test_a_profile_serves_only_its_own_build_and_range():
    profile = Profile.find(GPU, "build-1")
    profile.kinds["cell"] = fit()
    profile.save()
    assert Profile.find(GPU, "build-1") == profile
    assert Profile.find(GPU, "build-2").kinds == {}
    assert profile.lacking([Kind("cell", 13), Kind("cell", 14), Kind("other", 1)], 500) == [1, 2]
    assert profile.lacking([Kind("cell", 1)], 501) == [0]


def test_version_1_opens(tmp_path):
    (tmp_path / "profile.json").write_text(STORED_V1)
    assert Profile.read(tmp_path / "profile.json").model([Kind("cell", 13)]).held.tail_us([2], 8) == 3 + 22 + 4 + 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STORED_V1[:220], r"profile.json:3: not valid JSON"),
        (STORED_V1.replace('"version": 1', '"version": 2'), "has version 2"),
        (STORED_V1.replace('"held"', '"hold"'), "'held' is missing"),
        (STORED_V1.replace("160", "NaN"), "at least 0"),
        (STORED_V1.replace("500.0", "NaN"), "above 0"),
        (json.dumps([1]), "not a usable profile"),
    ],
    ids=range(6),
)
def test_a_damaged_profile_is_named(tmp_path, text, message):
    (tmp_path / "profile.json").write_text(text)
    with pytest.raises(InputError, match=message):
        Profile.read(tmp_path / "profile.json")
