"""Emulated PUSCH: its scenarios, its schedule, its checks, and timed runs of it."""

import csv
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from calibration.cards import SHIPPED
from calibration.profile import Fit, KindFit, Profile
from cotenant.app.job import read_job
from cotenant.base.errors import InputError
from cotenant.gpu.compiler import build_id
from cotenant.sizer.model import CURVES, Coefficients
from inline.pusch.descriptor import JOB_DTYPE
from inline.pusch.workload import PuschWorkload
from tests.support import TINY

SMALL = "bandwidth_mhz: 10, num_rx: 2, pusch: {prbs: 8, load: full, channel: awgn, ues: %s}"
WEAK = "[{mcs: 4, snr_db: 10}, {mcs: 10, snr_db: 4.5}]"  # the second needs both its transmissions


def workload(radio, loads=()):
    return PuschWorkload(f"radio: {{{radio}}}", "test", None, [(each,) for each in loads], 0)


def worked(own, count):
    return islice((work for work in own.slots() if work.has_work()), count)


def computed(own, work):
    results = np.zeros(own.result_bytes, np.uint8)
    own.compute(work, results)
    return results


def jobs(work):
    return np.frombuffer(work.descriptor, JOB_DTYPE, work.descriptor[1], 32)


def job_of(tmp_path, text, **options):
    (tmp_path / "s.yml").write_text(text)
    return read_job(tmp_path / "s.yml", **options)


def test_the_shipped_scenarios_are_those_of_the_design():
    job = read_job("pusch-heavy")
    heavy = job.workload.build()
    assert (job.scenario.deadline_us, heavy.second) == (1500, None)
    assert [work.counts for work in islice(heavy.slots(), 4)] == [(13,), (0,), (0,), (13,)]
    assert jobs(next(heavy.slots()))[["num_prbs", "num_layers", "qm", "num_blocks"]][0].item() == (273, 4, 8, 152)

    job = read_job("site", cells=2)
    site = job.workload.build()
    assert (job.scenario.deadline_us, site.second.deadline_us) == (500, 1500)
    assert site.kinds == read_job("typical", cells=2).workload.build().kinds
    assert sum(site.second.workload.worst_counts) == 2 * 16
    assert site.second.workload.rooms_us[4] == 2000  # from the uplink slot to the next special one
    assert min(site.second.workload.rooms_us) == 2000  # a slot with no PUSCH bounds no claim's tier


@pytest.mark.parametrize("scenario", ["site", "pusch-heavy"])
def test_the_shipped_profile_is_of_this_build_and_covers_the_scenario(scenario):
    own, profile = read_job(scenario).workload.build().classes[-1], Profile.read(SHIPPED / "h200-pusch.json")
    assert (profile.build, profile.lacking(own.kinds, 1500)) == (build_id(own.sources), [])


@pytest.mark.parametrize(
    ("keys", "option", "expected"),
    [
        ("", None, (500, 1500)),
        ("deadline_us: 700", None, (700, 700)),
        ("deadline_us: 700", 600, (600, 600)),
        ("deadline_us: 400\npusch_deadline_us: 2000", None, (400, 2000)),
        ("", 300, (300, 1500)),
    ],
)
def test_one_deadline_is_that_of_all_the_work(tmp_path, keys, option, expected):
    job = job_of(tmp_path, f"{keys}\nradio: {{pusch: {{}}}}", deadline_us=option)
    assert (job.scenario.deadline_us, job.second_deadline_us) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("radio: {pusch: {transform_precoding: true}}", "transform precoding is not supported"),
        ("radio: {num_rx: 2, pusch: {ues: {layers: 3}}}", "layers: must be a whole number from 1 to 2"),
        ("radio: {pusch: {ues: {mcs: 28}}}", "mcs: must be a whole number from 0 to 27"),
        ("radio: {pusch: {prbs: 3, ues: {count: 4}}}", "may have 1 to 3 UEs"),
        ("radio: {num_rx: 16, pusch: {}}", "up to 8 antennas"),
        ("radio: {pusch: {period_slots: 5}}", "it has no slot"),
        ("radio: {prach: {enabled: false}}", "needs SRS or PUSCH"),
        ("lookahead_slots: 16\nradio: {pusch: {}}", "must be 12 at most"),
    ],
)
def test_an_impossible_scenario_is_refused_by_its_key(tmp_path, text, words):
    with pytest.raises(InputError, match=rf"s\.yml:1: .*{words}"):
        job_of(tmp_path, text)


def test_too_many_soft_buffers_are_refused():
    with pytest.raises(InputError, match="soft buffers for 116,736 code blocks"):
        read_job("pusch-heavy", cells=256).workload.build()


def test_a_cells_prbs_follow_its_load():
    radio = "cells: 3, tdd: U, prach: {enabled: false}, pusch: {prbs: 160, ues: {count: 16}}"
    prbs = Counter()
    for work in worked(workload(radio, [[0.0], [0.3], [1.0]]), 200):
        for ue, num_prbs in zip(work.note[0].ues, jobs(work)["num_prbs"].tolist(), strict=True):
            prbs[ue // 16] += num_prbs / 200
    assert [prbs[cell] for cell in range(3)] == pytest.approx([0, 48, 160], abs=1.5)


def test_grants_leave_out_the_symbols_of_srs_and_the_prbs_of_prach():
    own = workload("srs: {symbols_per_slot: 2}, pusch: {load: full, ues: {count: 16}}")
    slots = [jobs(work) for work in worked(own, 4)]
    assert {int(mask) for each in slots for mask in each["symbol_mask"]} == {(1 << 12) - 1}
    assert [int(each["first_prb"].min()) for each in slots] == [0, 0, 0, 17]


def test_a_block_that_fails_is_combined_with_its_retransmission():
    own, counters, again = workload(SMALL % WEAK), Counter(), []
    for work in worked(own, 7):
        counters += own.check(work, computed(own, work))
        again.append(int(np.count_nonzero(jobs(work)["kept_columns"])))
    assert again[:3] == [0, 0, 1]
    assert counters["pusch.retransmitted"] == sum(again)
    assert counters["wrong"] == 0


def test_cells_with_one_ue_send_in_noise_of_their_own():
    own = workload("cells: 14, " + SMALL % "{mcs: 4, snr_db: 10}")
    sets = list(own._catalogue._sets())
    assert [len(starts) for _, starts in sets] == [2] + [1] * 12
    assert len({packets for packets, _ in sets}) == 13
    learnt = [own._catalogue._carrier(ues, turns) for ues, turns, _ in own._catalogue.every_transmission()]
    assert sorted(np.concatenate(learnt)) == list(range(260))
    work = next(worked(own, 1))
    assert own.check(work, computed(own, work))["pusch.passed"] == 14


def test_a_result_that_was_not_sent_or_not_written_is_wrong():
    own = workload(SMALL % "{count: 2, mcs: 4, snr_db: 10}")
    work = next(worked(own, 1))
    good = computed(own, work)
    assert own.check(work, good)["pusch.passed"] == 2
    for place in (16, 32):  # the first block's CRC status, and its first byte
        changed = good.copy()
        changed[place] ^= 1
        assert own.check(work, changed)["wrong"] == 1
    assert own.check(work, 0 * good)["wrong"] == 2
    assert own.failures({"pusch.received": 10, "pusch.passed": 4})


def test_large_results_cannot_pass_twice():
    own = read_job("pusch-heavy").workload.build()
    work, results, start = next(own.slots()), np.zeros(own.result_bytes, np.uint8), 0
    for size, _, pdu, length, _ in own._catalogue.sent(work.note[0], is_as_learnt=True).tolist():
        results[start + 176 :][:length], start = own._catalogue.pdus[pdu : pdu + length], start + size
    assert own.check(work, results)["pusch.passed"] == 13
    own.clear(work, results)
    assert own.check(work, results)["wrong"] == 13


def test_calibration_runs_every_iteration_and_retransmits():
    own = workload("cells: 4, " + SMALL % WEAK)
    found = jobs(next(own.mixed([3, 1])))
    assert set(found["first_iteration"]) == {10}
    assert np.count_nonzero(found["kept_columns"]) == 2


def test_a_kind_s_usual_turn_follows_its_channel():
    def shares(snr_db):
        return workload("cells: 2, " + SMALL % f"[{{mcs: 4, snr_db: 30}}, {{mcs: 10, snr_db: {snr_db}}}]").turn_shares()

    assert max(shares(30)) == pytest.approx(0.2) and sorted(shares(-5)) == pytest.approx([0.2, 1])


def test_a_run_on_the_cpu_records_both_classes(cli_without_gpu):
    cli = cli_without_gpu
    summary = cli.json("run", cli.write("s.yml", f"radio: {{{SMALL % WEAK}}}"), "--slots", 15, "--out", "record")
    assert (summary["pusch"]["received"], summary["pusch"]["slots"]["work_slots"]) == (6, 3)
    assert [row["slot"] for row in rows(cli, "pusch.csv") if row["status"] == "done"] == ["4", "9", "14"]


def rows(cli, name):
    with (cli.folder / "record" / name).open() as stream:
        return list(csv.DictReader(stream))


def write_profiles(cli, job, monkeypatch):
    """Give the fake card profiles by which slots take no time."""
    monkeypatch.setenv("COTENANT_CACHE_DIR", cli.environment["COTENANT_CACHE_DIR"])
    curves = dict.fromkeys(CURVES, Fit(Coefficients.of_beaver(0, 0, 0), 0, 1))
    for own in job.workload.build().classes:
        fits = {kind.key: KindFit(kind, 1, 1e6, curves, dict.fromkeys(CURVES, (0, 0, 0, 0))) for kind in own.kinds}
        Profile("Fake GPU", 24, "13.5", build_id(own.sources), fits).save()


def test_a_timed_run_checks_every_block_even_after_skipped_slots(hosting_cli, monkeypatch):
    """The fake card cannot keep up, so retransmissions come whose first transmission never ran."""
    cli = hosting_cli
    text = TINY + "  pusch: {load: full, prbs: 1, dmrs_symbols: 1, channel: awgn, ues: {mcs: 10, snr_db: 11}}\n"
    write_profiles(cli, job_of(cli.folder, text), monkeypatch)
    done = cli("run", "s.yml", "--slots", 400, "--cotenant", "none", "--out", "record", "--json", status=(0, 1))
    summary = json.loads(done.stdout)
    pusch, ran = summary["pusch"], [row for row in rows(cli, "pusch.csv") if row["status"] == "done"]
    assert (summary["wrong"], pusch["received"]) == (0, len(ran))
    assert pusch["passed"] > 0
    assert pusch["slots"]["misses"] == pusch["slots"]["work_slots"] - len(ran)
    assert any("for PUSCH" in each for each in summary["failures"]) == bool(pusch["slots"]["misses"])
    assert summary["srs"]["matched"] == summary["srs"]["estimated"] > 0


def test_the_kernels_combine_only_with_the_same_transport_block(emulated_cli):
    assert emulated_cli(SMALL % "{mcs: 10, snr_db: 4.5}", module="tests.inline.pusch.harq_program").stdout.split() == [
        *("failed", "passed"),
        *("failed", "failed"),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("scenario", ["site", "pusch-heavy"])
def test_about_a_tenth_of_first_transmissions_fail_on_a_gpu(cli, scenario):
    sweep = cli.write("brief.yml", "seconds: 5")
    cli("calibrate", scenario, "--sweep", sweep)
    summary = cli.json("run", scenario, "--seconds", 2, "--cotenant", "none", status=(0, 1))
    pusch = summary["pusch"]
    assert summary["wrong"] == 0
    assert 0.06 < pusch["retransmitted"] / (pusch["received"] - pusch["retransmitted"]) < 0.14
