"""SRS results as indications."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inline._native import Text
from inline.receiver.results import Indication, Result
from inline.receiver.template import SKIP, STAMPS, VALUE, unquoted

_SCALARS = ("epre_db", "rsrp_db", "noise_variance", "time_alignment_s")
_UNMEASURED = "".join(f'"{name}":null,' for name in _SCALARS) + '"channel":null}\n'


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class SrsIndication(Indication):
    """One UE's sounding, with ``channel[rx, tx]``. One that has no result has None for every measure."""

    rnti: int
    epre_db: float | None = None
    rsrp_db: float | None = None
    noise_variance: float | None = None
    time_alignment_s: float | None = None
    channel: NDArray[np.complex64] | None = None


@cache
def _measures(num_rx: int, num_tx: int, record_bytes: int) -> str:
    channel = ",".join(["[" + ",".join([f"[{VALUE},{VALUE}]"] * num_tx) + "]"] * num_rx)
    text = "".join(f'"{name}":{VALUE},' for name in _SCALARS) + f'"channel":[{channel}]}}\n'
    return text + SKIP * (record_bytes // 4 - text.count(VALUE))


class SrsResult(Result):
    counter_names = ("estimated",)

    def indications(self) -> Iterator[SrsIndication]:
        common, records = self._common(), self.records
        for number, rnti in enumerate(self.rntis):
            measures: dict[str, Any] = {}
            if records is not None:
                measures = {name: float(records[name][number]) for name in _SCALARS}
                measures["channel"] = records["channel"][number]
            yield SrsIndication(**common, rnti=rnti, **measures)

    def lines(self) -> str:
        """Return the indications as JSON Lines. Soundings are many, so a template replaces the encoder."""
        text = Text()
        text.fill(self.template(), self.stamps(), b"" if self.records is None else self.records.tobytes())
        text.render()
        return str(text)

    def template(self) -> str:
        start, records = unquoted(self._line(STAMPS), STAMPS)[:-2], self.records
        measures = _UNMEASURED if records is None else _measures(*records["channel"].shape[1:], records.itemsize)
        return "".join([f'{start},"rnti":{rnti},{measures}' for rnti in self.rntis])

    def _counts(self, records: NDArray[Any]) -> tuple[int]:
        return (len(records),)
