"""A slow file loses lines, and says so. It holds up nothing, and takes a bounded amount of memory."""

import threading
from contextlib import closing

import pytest

from inline.receiver.journal import Journal
from inline.receiver.write_queue import MAX_BYTES, Lines, WriteQueue


def lines(characters, size_bytes=1, first=bool):
    return Lines(lambda text: (first(), text.append(characters)), characters.count("\n"), size_bytes)


def test_batches_keep_their_order_though_a_later_one_is_made_first(tmp_path):
    is_made = threading.Event()
    with closing(WriteQueue(Journal(tmp_path / "found"))) as queue:
        queue.put([lines("a\n", first=lambda: is_made.wait(60)), lines("b\n")])
        queue.put([lines("c\n", first=is_made.set)])
        queue.put(lines(f"{number}\n", 1 << 20) for number in range(99))
        queue.flush()
    assert (tmp_path / "found").read_text() == "a\nb\nc\n" + "".join(f"{number}\n" for number in range(99))
    assert not queue.failures()


def test_what_does_not_fit_is_dropped_and_later_lines_are_written(tmp_path):
    journal, may_write = Journal(path := tmp_path / "found"), threading.Event()
    write = journal.write
    journal.write = lambda text: may_write.wait(60) and write(text)
    with closing(WriteQueue(journal)) as queue:
        for _ in range(5000):
            queue.put([lines("a\nb\n", MAX_BYTES // 4)])
        may_write.set()
        queue.flush()
        queue.put([lines("c\n")])
        queue.flush()
    assert path.read_text() == "a\nb\n" * 4 + "c\n"
    assert queue.failures() == [f"9,992 indications are not in {path}: they came faster than it took them"]


def test_lines_that_come_while_all_threads_are_busy_take_one_turn(tmp_path):
    journal, may_write, sizes = Journal(tmp_path / "found"), threading.Event(), []
    journal.write = lambda text: may_write.wait(60) and sizes.append(text.count_lines())
    with closing(WriteQueue(journal)) as queue:
        for _ in range(1000):
            queue.put([lines("a\n")])
        may_write.set()
        queue.flush()
    assert sizes == [1, 1, 1, 1, 996]


def test_an_error_in_making_lines_reaches_the_caller(tmp_path):
    with closing(WriteQueue(Journal(tmp_path / "found"))) as queue:
        queue.put([lines("a\n", first=lambda: 1 // 0)])
        with pytest.raises(ZeroDivisionError):
            queue.flush()
