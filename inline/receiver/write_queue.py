"""The queue between a live run and its journal. The run never waits for it, however slowly the file takes lines."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from inline.receiver.journal import Journal

MAX_BYTES = 1 << 30
"""Of lines that wait, which is two seconds of a site's. Any more are dropped."""

_FORMATTING_THREADS = 3  # a site keeps nearly one busy


class Lines(NamedTuple):
    """Lines that `make` returns, on any thread. Their size is an estimate."""

    make: Callable[[], bytes]
    num_lines: int
    size_bytes: int


def _make(batch: Sequence[Lines]) -> list[bytes]:
    return [each.make() for each in batch]


class WriteQueue:
    """Makes batches of lines on several threads, and writes them in order on another."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._size_bytes, self._num_dropped = journal, 0, 0
        self._formatting = ThreadPoolExecutor(_FORMATTING_THREADS, "formatting")
        self._writing = ThreadPoolExecutor(1, "indications")
        self._writes: deque[tuple[Future[None], int]] = deque()

    def put(self, batch: Sequence[Lines]) -> None:
        while self._writes and self._writes[0][0].done():
            self._pop()
        if self._size_bytes >= MAX_BYTES:
            self._num_dropped += sum(each.num_lines for each in batch)
        elif batch:
            size_bytes = sum(each.size_bytes for each in batch)
            self._writes.append((self._writing.submit(self._write, self._formatting.submit(_make, batch)), size_bytes))
            self._size_bytes += size_bytes

    def _write(self, made: Future[list[bytes]]) -> None:
        for data in made.result():
            self._journal.write(data)

    def _pop(self) -> None:
        write, size_bytes = self._writes.popleft()
        self._size_bytes -= size_bytes
        write.result()

    def flush(self) -> None:
        while self._writes:
            self._pop()

    def failures(self) -> list[str]:
        slow = [self._journal.lacks(self._num_dropped, "they came faster than it took them")]
        return self._journal.failures() + slow * bool(self._num_dropped)

    def close(self) -> None:
        self._writing.shutdown()
        self._formatting.shutdown()
        self._journal.close()
