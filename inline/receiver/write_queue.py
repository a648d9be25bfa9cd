"""The queue between a live run and its journal. The run never waits for it, however slowly the file takes lines."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple

from inline._native import Text
from inline.receiver.journal import Journal

MAX_BYTES = 1 << 30
"""The most that may wait to be written, which is two seconds of a site's lines. Any more are dropped."""

_THREADS = 4  # a site keeps one or two busy
_BATCH_BYTES = 32 << 20


class Lines(NamedTuple):
    """Lines that any thread can append to a text. Their size is an estimate."""

    append_to: Callable[[Text], None]
    num_lines: int
    size_bytes: int


class WriteQueue:
    """Threads take batches in turn. Each makes its batch's text, and writes that once the one before is written.

    Each turn waits for the GIL several times. So lines gather while all threads are busy, and fewer turns carry them.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self._size_bytes, self._num_dropped = journal, 0, 0
        self._threads = [ThreadPoolExecutor(1, "indications") for _ in range(_THREADS)]
        self._turns = cycle([(thread, Text()) for thread in self._threads])
        self._waiting: deque[Lines] = deque()
        self._writes: deque[tuple[Future[None], int]] = deque()

    def put(self, all_lines: Iterable[Lines]) -> None:
        """Queue lines, and start the threads that are free. Only this does, so call it often, even with none."""
        while self._writes and self._writes[0][0].done():
            self._pop()
        for lines in all_lines:
            if self._size_bytes >= MAX_BYTES:
                self._num_dropped += lines.num_lines
            else:
                self._waiting.append(lines)
                self._size_bytes += lines.size_bytes
        while self._waiting and len(self._writes) < _THREADS:
            self._start_batch()

    def _start_batch(self) -> None:
        batch, size_bytes = [], 0
        while self._waiting and size_bytes < _BATCH_BYTES:
            batch.append(lines := self._waiting.popleft())
            size_bytes += lines.size_bytes
        (thread, text), before = next(self._turns), self._writes[-1][0] if self._writes else None
        self._writes.append((thread.submit(self._write, batch, text, before), size_bytes))

    def _write(self, batch: Sequence[Lines], text: Text, before: Future[None] | None) -> None:
        text.clear()
        for lines in batch:
            lines.append_to(text)
        text.render()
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
            self.put(())

    def failures(self) -> list[str]:
        slow = [self._journal.describe_loss(self._num_dropped, "they came faster than it took them")]
        return self._journal.failures() + slow * bool(self._num_dropped)

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()
        self._journal.close()
