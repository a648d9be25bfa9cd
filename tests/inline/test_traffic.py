import gzip
import json
import re

import numpy as np
import pytest

from cotenant.errors import InputError
from inline.config.network import UeRange
from inline.traffic.population import MAX_ATTACHES, Population, to_loads
from inline.traffic.trace import read_trace

TRACE = """App name,No.,Time,Source,Destination,Protocol,Length
Maps,1,28.05,172.30.1.1,172.30.1.250,DNS,100
Maps,2,28.099999,172.30.1.1,172.30.1.250,TCP,1400
Maps,3,28.15,172.30.1.250,172.30.1.1,TCP,9000
Maps,5,28.3,172.30.1.1,172.30.1.250,TCP,50
"""


def read(tmp_path, content):
    (tmp_path / "trace.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(tmp_path / "trace.csv")


def test_real_traces_have_their_published_totals(data):
    expected = json.loads((data / "traces/expected.json").read_text())
    packet_traces = {name: facts for name, facts in expected.items() if facts["format"] == "tractor_packets"}
    assert len(packet_traces) == 7
    for name, facts in packet_traces.items():
        windows = read_trace(data / "traces" / name)
        assert sum(windows) == facts["uplink_bytes"]
        assert 0 <= len(windows) / 10 - facts["duration_s"] <= 0.2


@pytest.mark.parametrize(
    "content",
    [
        TRACE,
        TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
        TRACE.replace("\n", "\r"),
        TRACE.replace(",", "\t").encode("utf-16"),
        gzip.compress(TRACE.encode()),
        TRACE.replace(",", ";").replace("28.", "28,").replace("1400", "1.400"),
        "Export of 1 May\n\n" + TRACE.upper() + ",,,,,,\n\n",
        re.sub(r"[^,\n]+", r'"\g<0>"', TRACE).replace("1400", "1,400"),
        TRACE.replace(",", ", ").replace("Maps", "Café").replace("1400", "1400.0").encode("cp1252"),
        "\n".join([TRACE.splitlines()[0], *TRACE.splitlines()[:0:-1]]),
    ],
    ids=range(10),
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == [1500, 0, 0, 50]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with the columns Time, Source and Length"),
        (TRACE.splitlines()[0], "no packets"),
        (TRACE.replace("28.15", "soon"), ":4: Time must be a number of seconds, got 'soon'"),
        (TRACE.replace("28.15", "NaN"), ":4: Time must be"),
        (TRACE.replace("28.15", "1e9"), ":4: Time 1E+9 makes the trace longer than 24 hours"),
        (TRACE.replace("9000", "-1"), ":4: Length must be a whole number of bytes"),
        (TRACE[:-12], ":5: expected 7 fields, found 5"),
        (TRACE.replace("172.30.1.1,172", "10.0.0.1,172"), "no uplink"),
        (gzip.compress(TRACE.encode())[:-20], "gzip data is damaged"),
        (b"PK\3\4\0\0", "binary file"),
        ("x" * 70_000, ":1: the line is longer"),
    ],
    ids=range(11),
)
def test_bad_traces_name_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"trace.csv.*{re.escape(message)}"):
        read(tmp_path, content)


def test_one_huge_window_does_not_flatten_the_rest():
    assert to_loads([0, 50, *[100] * 60, 10**9]) == [0, 0.5, *[1] * 61]


def test_ues_attach_by_prach_and_leave_after_the_inactivity_time():
    loads = [1.0] * 5 + [0.0] * 45
    population = Population(UeRange(16, 64, inactivity_ms=1000), loads, np.random.default_rng(0))
    connected, preambles = [], []
    for time_ms in range(0, 15_000, 10):
        population.advance(time_ms)
        connected.append(population.connected)
        preambles.append(population.attach(time_ms))
    assert preambles[0] > 0
    assert (min(connected), max(connected), max(preambles)) == (16, 64, MAX_ATTACHES)
    assert (np.diff(connected) <= preambles[:-1]).all()
    # Of each 5 s: the burst's 500 ms and the timer's 1000, less the 160 ms that 48 UEs take to attach.
    assert connected[500:1000].count(64) == 134
