"""A slow file loses lines, and says so. It holds up nothing, and takes a bounded amount of memory."""

import threading
from contextlib import closing

import pytest

from inline.receiver.journal import Journal
from inline.receiver.write_queue import MAX_BYTES, Lines, WriteQueue


def test_batches_keep_their_order_though_a_later_one_is_made_first(tmp_path):
    is_made = threading.Event()
    with closing(WriteQueue(Journal(tmp_path / "found"))) as queue:
        queue.put([Lines(lambda: is_made.wait(60) and b"a\n", 1, 2), Lines(lambda: b"b\n", 1, 2)])
        queue.put([Lines(lambda: is_made.set() or b"c\n", 1, 2)])
        queue.flush()
    assert (tmp_path / "found").read_text() == "a\nb\nc\n"
    assert not queue.failures()


def test_what_does_not_fit_is_dropped_and_later_lines_are_written(tmp_path):
    journal, may_write = Journal(path := tmp_path / "found"), threading.Event()
    write = journal.write
    journal.write = lambda data: may_write.wait(60) and write(data)
    with closing(WriteQueue(journal)) as queue:
        for _ in range(5000):
            queue.put([Lines(lambda: b"a\nb\n", 2, MAX_BYTES // 4)])
        may_write.set()
        queue.flush()
        queue.put([Lines(lambda: b"c\n", 1, 2)])
        queue.flush()
    assert path.read_text() == "a\nb\n" * 4 + "c\n"
    assert queue.failures() == [f"9,992 indications are not in {path}: they came faster than it took them"]


def test_an_error_in_making_lines_reaches_the_caller(tmp_path):
    with closing(WriteQueue(Journal(tmp_path / "found"))) as queue:
        queue.put([Lines(lambda: 1 // 0, 1, 2)])
        with pytest.raises(ZeroDivisionError):
            queue.flush()
