"""Turn a live run's results into its journal's lines, fast enough for a whole site."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inline._native import Text
from inline.receiver.journal import Journal
from inline.receiver.results import Result
from inline.receiver.template import fill
from inline.receiver.write_queue import Lines, WriteQueue

_MAX_FORMS = 1024  # each slot of the period has one, and lost packets make more
_LINE_BYTES, _BYTES_PER_RECORD_BYTE = 256, 3  # roughly; the first is without the measures


class _Known(NamedTuple):
    """What the results of one periodic occasion have in common, if they have one status."""

    example: Result
    template: str
    record_bytes: int
    counts: Counter[str]


class _Form(NamedTuple):
    """How to write some known occasions of one channel, which come together in a slot."""

    example: Result
    templates: list[str]
    num_lines: int
    records: list[slice]  # from the first occasion's place
    counts: Counter[str]


def _form(found: list[tuple[_Known, int]]) -> _Form:
    templates, counts = [known.template for known, _ in found], Counter[str]()
    for known, _ in found:
        counts.update(known.counts)
    records = [slice(place, place + known.record_bytes) for known, place in found]
    return _Form(found[0][0].example, templates, sum(len(known.example.rntis) for known, _ in found), records, counts)


def _append(results: list[Result], text: Text) -> None:
    for result in results:
        text.append(result.lines())


def _record_bytes(result: Result) -> int:
    return 0 if result.records is None else result.records.nbytes


def _size_bytes(num_lines: int, record_bytes: int) -> int:
    return _LINE_BYTES * num_lines + _BYTES_PER_RECORD_BYTE * record_bytes


class Writer:
    """Passes results' lines to a journal.

    Twenty cells have over 30,000 occasions a second, and Python cannot make a `Result` of each. So once an occasion
    that repeats has given one whose lines need only their numbers filled in, its later records go straight to them.
    That holds for those with no measures too, or a run that had fallen behind would fall further behind.
    """

    def __init__(self, journal: Journal, memory: NDArray[np.uint8], counters: Counter[str]) -> None:
        self._journal, self._memory, self._counters = journal, memory.data, counters
        self._known: dict[int, _Known | None] = {}
        self._forms = lru_cache(_MAX_FORMS)(self._make_forms)
        self._added: list[Lines] = []
        self._queue = WriteQueue(journal)

    def learn(self, key: int, result: Result) -> None:
        """Note a result whose channel lies where the config puts it. ``key`` stands for its occasion and its status."""
        if key in self._known:
            return
        self._known[key] = None
        if template := result.template():
            result.count(counts := Counter[str]())
            self._known[key] = _Known(result, template, _record_bytes(result), counts)
            self._forms.cache_clear()

    def _make_forms(self, packed: bytes) -> tuple[NDArray[np.bool_], list[_Form]]:
        keys, places = np.frombuffer(packed, np.uint32).reshape(2, -1).tolist()
        found, by_channel = list(map(self._known.get, keys)), dict[int, list[tuple[_Known, int]]]()
        for known, place in zip(found, places, strict=True):
            if known:
                by_channel.setdefault(known.example.channel.number, []).append((known, place))
        return np.array(list(map(bool, found))), list(map(_form, by_channel.values()))

    def take(self, slot: int, keys: NDArray[np.uint32], places: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """Take a slot's such results from ``places`` in the memory, and count them. Return which `learn` had seen."""
        is_taken, forms = self._forms(keys.tobytes() + (places - places[0]).tobytes())
        for form in forms:
            records = b"".join(map(self._memory[int(places[0]) :].__getitem__, form.records))
            append_to = partial(fill, form.templates, replace(form.example, slot=slot).stamps(), records)
            self._added.append(Lines(append_to, form.num_lines, _size_bytes(form.num_lines, len(records))))
            self._counters.update(form.counts)
        return is_taken

    def add(self, pusch: Iterable[Lines]) -> None:
        """Take the lines that the journal admits, and count the others."""
        for lines in pusch:
            if self._journal.admit(lines.size_bytes):
                self._added.append(lines)
            else:
                self._counters["fronthaul.unwritten"] += lines.num_lines

    def write(self, results: list[Result], *, wait: bool) -> None:
        """Start to write ``results``, and those that have been taken. With ``wait``, return when all is written."""
        all_lines, self._added = self._added, []
        if results:
            num_lines = sum(len(result.rntis) for result in results)
            size_bytes = _size_bytes(num_lines, sum(map(_record_bytes, results)))
            all_lines.insert(0, Lines(partial(_append, results), num_lines, size_bytes))
        self._queue.put(all_lines)
        if wait:
            self._queue.flush()

    def failures(self) -> list[str]:
        return self._queue.failures()

    def close(self) -> None:
        self._queue.close()
