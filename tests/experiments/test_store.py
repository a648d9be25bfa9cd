import json

import pytest

from cotenant.base.errors import InputError, Interrupted
from experiments import store


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "require_gpu", lambda _: None)
    return tmp_path / "out.json"


def part(value, *, is_cut=False):
    def runs():
        yield "run", {"value": value}
        if is_cut:
            raise Interrupted("interrupted")

    return runs


def values(out):
    return {name: each["runs"]["run"]["value"] for name, each in store.read_parts(out).items() if each["is_done"]}


def test_the_same_command_keeps_whole_parts_and_begins_a_cut_one_again(out):
    with pytest.raises(Interrupted):
        store.measure_parts(out, {"a": part(1), "b": part(1, is_cut=True)}, slots=5)
    store.measure_parts(out, {"c": part(1)}, slots=5)
    assert values(out) == {"a": 1, "c": 1}
    assert json.loads(out.read_text())["parts"]["b"]["runs"] == {"run": {"value": 1}}
    store.measure_parts(out, {"a": part(2), "b": part(2)}, slots=5)
    assert values(out) == {"a": 1, "b": 2, "c": 1}


def test_other_settings_do_not_pass_for_done(out):
    store.measure_parts(out, {"a": part(1)}, slots=5)
    with pytest.raises(InputError, match=r'out\.json: part a was measured with \{"slots": 5\}'):
        store.measure_parts(out, {"a": part(2)}, slots=6)
    assert values(out) == {"a": 1}


def test_another_file_is_not_overwritten(out):
    out.write_text('{"format": "cotenant-profile"}')
    with pytest.raises(InputError, match=r"out\.json: not a usable experiment file"):
        store.measure_parts(out, {"a": part(1)})
    assert out.read_text() == '{"format": "cotenant-profile"}'
