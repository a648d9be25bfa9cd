import os
import resource
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from cotenant.base.errors import InputError
from inline._native import Text
from inline.receiver import journal
from inline.receiver.journal import Journal


def test_a_second_radio_goes_on_in_the_same_file_until_it_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BYTES", 3)
    for line in "abcde":
        Journal(tmp_path / "found.jsonl").write(Text(f"{line}\n"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "found.1.jsonl": "c\nd\n",
        "found.jsonl": "e\n",
    }


def test_a_full_disk_loses_lines_and_says_so():
    full = Journal(Path("/dev/full"))
    full.write(Text("a\nb\n"))
    assert full.failures() == ["2 indications are not in /dev/full: No space left on device"]


def test_a_file_that_fills_up_keeps_only_whole_lines(tmp_path):
    own, limits = Journal(path := tmp_path / "found.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    own.write(Text("a\nb\n"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (7, limits[1]))
    try:
        own.write(Text("c\ndd\n"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    own.write(Text("e\n"))
    assert path.read_text() == "a\nb\ne\n"
    assert own.failures() == [f"2 indications are not in {path}: File too large"]


def test_a_pipe_gets_lines_only_while_something_reads_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    journal.check_path(pipe)
    own = Journal(pipe, has_all=True)
    own.write(Text("a\n"))
    for line in (b"b\n", b"c\n"):  # a reader may come back
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        own.write(Text(line.decode()))
        assert os.read(reader, 9) == line
        with pytest.raises(BlockingIOError):  # and not the end of the file
            os.read(reader, 9)
        os.close(reader)
        own.write(Text("d\n"))
    assert own.failures() == [f"3 indications are not in {pipe}: nothing reads it"]


def test_a_reader_that_stops_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(journal, "_BLOCKED_S", 0.01)
    reader, writer = os.pipe()
    path = journal.for_any_process(Path(f"/dev/fd/{writer}"))
    subprocess.run(["sh", "-c", f"echo a > {path}"], check=True)
    own = Journal(path, has_all=True)
    own.write(Text("b" * (1 << 21) + "\n"))
    assert os.read(reader, 1 << 20).startswith(b"a\nb")
    own.write(Text("c\n"))
    assert own.failures() == [f"2 indications are not in {path}: its reader took none for 0.01 s"]
    os.close(writer)
    assert not os.read(reader, 1)
    os.close(reader)


@pytest.mark.parametrize("has_all", [False, True])
def test_a_record_takes_a_bounded_share_of_pusch(tmp_path, monkeypatch, has_all):
    """A site has a slot of 1 MB every 2.5 ms. Over ten seconds the record takes eleven seconds' share."""
    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=iter(100 + n / 400 for n in range(4000)).__next__))
    own = Journal(tmp_path / "found.jsonl", has_all=has_all)
    assert sum(own.admit(10**6) for _ in range(4000)) == pytest.approx(4000 if has_all else 110, abs=1)


@pytest.mark.parametrize(("name", "cause"), [("kept", "exists already"), (".", "exists"), ("no/new", "cannot write")])
def test_all_indications_go_only_to_a_new_file(tmp_path, name, cause):
    (tmp_path / "kept").touch()
    with pytest.raises(InputError, match=cause):
        journal.check_path(tmp_path / name)
