"""The prepared slots of one shape of cell, which a timed run replays."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np

from inline.fronthaul.pool import PacketPool
from inline.pusch.channel import Pusch
from inline.pusch.emulation import send_slot
from inline.pusch.harq import Codeword
from inline.pusch.job import CellSlot, PuschJob
from inline.pusch.reference import NumpyBackend
from inline.pusch.results import FAILED, Record
from inline.pusch.transmitter import Transmission
from inline.units import SYMBOLS_PER_SLOT

_TRANSMISSIONS, _FEWEST, _MOST = 256, 8, 20
_SAMPLED_CARRIERS = 4

_ITERATIONS: dict[Hashable, list[float]] = {}  # `plan` builds the same cells again for each count of them


def shape_of(channel: Pusch) -> Hashable:
    """Return what cells have in common if they can replay the same carriers."""
    return channel.plan, channel.grants, channel.cell.num_rx, channel.cell.num_prbs, channel.cell.link.compression


class Carriers:
    """Carriers on which all of a cell's UEs send. Their samples are made only when they are asked for.

    Carriers ``n`` and ``n ^ 1`` have the same transport blocks in other noise and fading. Each repeats the other.
    A cell replays a set of ``count``. If those are too few transmissions for the share that fails to be near its mean,
    there are ``num_sets`` sets, which have the same transport blocks too.
    """

    def __init__(self, channel: Pusch, seed: list[int]) -> None:
        self.channel, self._seed, cell = channel, seed, channel.cell
        self.count = 2 * math.ceil(np.clip(_TRANSMISSIONS / len(channel.grants), _FEWEST, _MOST) / 2)
        self.num_sets = math.ceil(_TRANSMISSIONS / (self.count * len(channel.grants)))
        self.blank, compression = PacketPool(), cell.link.compression  # every carrier's packets lie as these do
        wire = np.zeros((cell.num_rx, SYMBOLS_PER_SLOT, cell.num_prbs, compression.prb_bytes), np.uint8)
        self.slot = CellSlot(0, cell.numerology, 0, self.blank.receive_unlabelled(wire, compression), channel.grants)
        self.jobs = [
            PuschJob(self.slot, grant, Codeword(matching, tuple(range(matching.segmentation.num_blocks))))
            for grant, matching in ((grant, grant.rate_matching()) for grant in channel.grants)
        ]
        self.sent, self._kept, self.record = cache(self._sent), cache(self.packets), cache(self._record)

    def _sent(self, pair: int) -> list[Transmission]:
        rng, plan = np.random.default_rng([*self._seed, pair, 0]), self.channel.plan
        ues = zip(self.channel.grants, plan.ues, strict=True)
        return [Transmission.first(rng, grant, ue.snr_db, plan.fading) for grant, ue in ues]

    def packets(self, carrier: int) -> PacketPool:
        pool, rng, cell = PacketPool(), np.random.default_rng([*self._seed, carrier, 1]), self.channel.cell
        shape = (cell.num_rx, cell.num_prbs, cell.link.compression)
        send_slot(pool, rng, self.sent(carrier % self.count // 2), 0, cell.numerology, 0, *shape)
        return pool

    def mean_iterations(self) -> list[float]:
        """Return each UE's mean LDPC iterations, from a few carriers that are received with NumPy.

        The kernel decodes code blocks in pairs, so the slower of each pair counts.
        """

        def of(carrier: int, ue: int) -> float:
            blocks = self.record(carrier, ue, False)["blocks"] % FAILED
            return float(np.maximum.reduceat(blocks, np.arange(0, len(blocks), 2)).mean())

        if (key := (shape_of(self.channel), *self._seed)) not in _ITERATIONS:
            _ITERATIONS[key] = [
                fmean(of(carrier, ue) for carrier in range(_SAMPLED_CARRIERS)) for ue in range(len(self.jobs))
            ]
        return _ITERATIONS[key]

    def _record(self, carrier: int, ue: int, is_again: bool) -> Record:
        """Receive one UE with NumPy: by itself, or combined with the other carrier of its pair."""
        job = self.jobs[ue]
        backend = NumpyBackend(len(job.codeword.buffers))
        if is_again:
            backend.receive(self._kept(carrier ^ 1), [job])
            job = replace(job, codeword=replace(job.codeword, kept_columns=job.codeword.num_columns))
        return backend.receive(self._kept(carrier), [job])[0]
