"""The queue between a live run and its journal. The run never waits for it, however slowly the file takes lines."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple

from inline._native import Text
from inline.receiver.journal import Journal

MAX_BYTES = 1 << 30
"""The most that may wait to be written, which is two seconds of a site's lines. Any more are dropped."""

_THREADS = 4  # a site keeps one or two busy
_BATCH_BYTES = 4 << 20


class Lines(NamedTuple):
    """Lines that any thread can append to a text. Their size is an estimate."""

    append_to: Callable[[Text], None]
    num_lines: int
    size_bytes: int


def _batches(all_lines: Iterable[Lines]) -> Iterator[tuple[list[Lines], int]]:
    """Yield runs of about `_BATCH_BYTES`, with their sizes."""
    batch, size_bytes = [], 0
    for lines in all_lines:
        batch.append(lines)
        if (size_bytes := size_bytes + lines.size_bytes) >= _BATCH_BYTES:
            yield batch, size_bytes
            batch, size_bytes = [], 0
    if batch:
        yield batch, size_bytes


class WriteQueue:
    """Threads take batches in turn. Each makes its batch's text, and writes that once the one before is written."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._size_bytes, self._num_dropped = journal, 0, 0
        self._threads = [ThreadPoolExecutor(1, "indications") for _ in range(_THREADS)]
        self._turns = cycle([(thread, Text()) for thread in self._threads])
        self._writes: deque[tuple[Future[None], int]] = deque()

    def put(self, all_lines: Iterable[Lines]) -> None:
        while self._writes and self._writes[0][0].done():
            self._pop()
        for batch, size_bytes in _batches(all_lines):
            if self._size_bytes >= MAX_BYTES:
                self._num_dropped += sum(each.num_lines for each in batch)
                continue
            (thread, text), before = next(self._turns), self._writes[-1][0] if self._writes else None
            self._writes.append((thread.submit(self._write, batch, text, before), size_bytes))
            self._size_bytes += size_bytes

    def _write(self, batch: Sequence[Lines], text: Text, before: Future[None] | None) -> None:
        text.clear()
        for lines in batch:
            lines.append_to(text)
        if before:
            before.result()
        self._journal.write(text)

    def _pop(self) -> None:
        write, size_bytes = self._writes.popleft()
        self._size_bytes -= size_bytes
        write.result()

    def flush(self) -> None:
        while self._writes:
            self._pop()

    def failures(self) -> list[str]:
        slow = [self._journal.describe_loss(self._num_dropped, "they came faster than it took them")]
        return self._journal.failures() + slow * bool(self._num_dropped)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        self._journal.close()
