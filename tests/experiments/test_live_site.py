import json
from collections import Counter

import pytest

from experiments import live_site
from experiments.indications import Judge, tallied
from inline._native import Text
from inline.receiver.journal import Journal
from tests.inline.receiver.air import SMALL, Air


def test_a_wrong_indication_is_found():
    air = Air(f"{SMALL}, pusch: {{prbs: 4, period_slots: 9, channel: awgn, ues: [{{snr_db: 30}}, {{snr_db: -9}}]}}", 20)
    found, judge = air.receive()[0], Judge(air.network)
    prach, srs, pusch = ([each for each in found if each["type"] == name] for name in ("prach", "srs", "pusch"))

    def judged():
        return judge.verdicts(Counter(json.dumps(each).encode() for each in found))

    assert [each["tb_crc_status"] for each in pusch] == [0, 1]
    assert judged() == {own[0]["type"]: {"right": len(own), "wrong": 0} for own in (prach, srs, pusch)}
    prach[0]["preambles"].append({"index": 63})
    srs[0]["channel"], srs[1]["status"] = srs[1]["channel"], "partial"
    pusch[1] |= {"tb_crc_status": 0, "pdu": pusch[0]["pdu"]}
    pusch[0] |= {"tb_crc_status": 1, "pdu": ""}
    assert judged() == {
        "prach": {"right": len(prach) - 1, "wrong": 1},
        "srs": {"right": len(srs) - 2, "wrong": 1, "partial": 1},
        "pusch": {"right": 0, "wrong": 2},
    }


@pytest.mark.slow
def test_lines_through_a_pipe_are_counted_but_for_their_times(tmp_path):
    line = '{"cell":%d,"frame":%d,"slot":4,"time_s":0.%d,"pdu":"' + "ab" * 5000 + '"}\n'
    with tallied(tmp_path / "pipe") as lines:
        journal = Journal(tmp_path / "pipe", has_all=True)
        journal.write(Text("".join(line % (n % 3 > 0, n, n) for n in range(300))))
        journal.close()
    counts = {json.loads(each)["cell"]: (list(json.loads(each)), count) for each, count in lines.items()}
    assert counts == {0: (["cell", "slot", "pdu"], 100), 1: (["cell", "slot", "pdu"], 200)}


def test_nothing_else_runs_on_the_cores_that_spin(monkeypatch):
    kept = []
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(10)))
    monkeypatch.setattr("os.sched_setaffinity", lambda _, cores: kept.append(cores))
    sending, receiving = live_site._take_cores(3, 2)
    assert sending == ["--eal-args", "--lcores 0@0,1@3,2@4,3@5"]
    assert receiving == ["--eal-args", "--lcores 0@0,1@6,2@7,3@6", "--cpu", "8"]
    assert kept == [{0, 1, 2, 9}]


def test_only_the_timed_slots_count_and_one_with_no_result_is_late(tmp_path):
    rows = [
        "0,done,8,900,gpu_time",
        "1,idle,,,",
        "2,skipped,,,late_input",
        *(f"{n},done,8,{n}," for n in range(3, 302)),
    ]
    (path := tmp_path / "slots.csv").write_text("slot,status,tier,latency_us,cause\n" + "\n".join(rows) + "\n")
    figures = live_site._latencies([path], range(1, 301), 500)
    assert (figures["work_slots"], figures["misses"]) == (299, {"late_input": 1})
    assert figures["latency_us"] == {"p50": 152, "p99": 299, "p999": None, "max": None}
    assert figures["with_packets_us"]["max"] == 300
    assert live_site._num_slots(tmp_path) == 302
