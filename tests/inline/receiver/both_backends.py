"""Replays on a GPU, real or fake, and compares with NumPy."""

import json
import sys

import numpy as np

from inline import Sounding, SrsIndication, Uplink
from tests.inline.receiver.air import SMALL, Air, channel, with_sections

QUICK = "prach: {zero_correlation_zone: 14}"


def assert_agree(found, expected):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        for key in ("type", "cell", "frame", "slot", "symbol", "status", "rnti"):
            assert ours.get(key) == theirs.get(key), (ours, theirs)
        if ours["status"] == "lost":
            continue
        if ours["type"] == "prach":
            assert abs(ours["rssi_db"] - theirs["rssi_db"]) < 1e-3
            assert len(ours["preambles"]) == len(theirs["preambles"])
            for a, b in zip(ours["preambles"], theirs["preambles"], strict=True):
                assert np.allclose(list(a.values()), list(b.values()), rtol=1e-3, atol=0)
        else:
            assert abs(ours["epre_db"] - theirs["epre_db"]) < 1e-3
            assert np.linalg.norm(channel(ours) - channel(theirs)) < 2e-3 * np.linalg.norm(channel(theirs))


def compare(air, frames=None):
    found, summary = air.receive(frames, use_gpu=True)
    assert_agree(found, air.receive(frames)[0])
    assert summary["cpu"]["computed"] == 0
    assert {each["backend"] for each in found if each["status"] != "lost"} == {"gpu"}
    return len(found)


def compare_framings(slots):
    air = Air(f"{SMALL}, {QUICK}", slots)
    count = compare(air)
    count += compare(air, [with_sections(each, lambda n: [range(1, n, 2), range(0, n, 2)]) for each in air.frames])
    count += compare(Air(f"{SMALL}, {QUICK}, cells: 2, mtu: 256, compression: none", slots, loss=0.05, reorder=0.2))
    count += compare(
        Air(f"num_rx: 1, {QUICK}, srs: {{period_ms: 20, slots: U}}, ues: {{max: 2}}, mtu: 1500", slots, loss=0.1)
    )
    count += compare(
        Air("bandwidth_mhz: 20, tdd: U, num_rx: 1, mtu: 700, prach: {config_index: 7, zero_correlation_zone: 1}", slots)
    )
    air, other = (Air(f"{SMALL}, {QUICK}, dynamic_header: true, iq_width: {width}", slots) for width in (8, 15))
    return count + compare(air, [pair[n % 3 == 0] for n, pair in enumerate(zip(air.frames, other.frames, strict=True))])


def compare_published(config):
    """Each sounding is of a new shape or sequence, so the GPU's tables grow between launches."""
    air, channels = Air(f"{SMALL}, {QUICK}", 40), {}
    config.write_text(f"radio: {{{SMALL}, {QUICK}}}")
    for backend in ("gpu", "cpu"):
        found = []
        with Uplink(config, backend=backend, periodic_srs=False) as uplink:
            uplink.subscribe(found.append)
            for n, slot in enumerate([3, 4, 8, 9, 13, 14, 18, 19]):
                shape = {"c_srs": n % 6, "comb": 2 + 2 * (n % 2), "sequence_id": n}
                uplink.publish(Sounding(frame=n // 4, slot=slot, symbol=13, rnti=n + 1, **shape))
            uplink.feed(frame.data for frame in air.frames)
        assert {each.backend for each in found} == {backend}
        channels[backend] = np.array([each.channel for each in found if isinstance(each, SrsIndication)])
    assert len(channels["gpu"]) == 8
    assert np.allclose(channels["gpu"], channels["cpu"], rtol=0, atol=2e-3 * abs(channels["cpu"]).max())


if __name__ == "__main__":
    from pathlib import Path

    compare_published(Path("cells.yml"))
    print(json.dumps(compare_framings(int(sys.argv[1]))))
