"""The slot loop and the claim protocol. The headers in `native/` explain each field."""

from collections.abc import Sequence

NUM_LANES: int
HOLD_RING: int
HOLD_HEADER_BYTES: int
TIMETABLE_SLOTS: int
TIMETABLE_BYTES: int
SEATS: int
CLAIM_BYTES: int
RECORD_BYTES: int

def needed(table: int, until_ns: int, /) -> int: ...
def claim_half(table: int, claim: int, smallest_tier: int, until_ns: int, /) -> int: ...
def end_claim(claim: int, /) -> None: ...

class ClockMap:
    def add(self, host_ns: int, gpu_ns: int, /) -> None: ...
    def to_gpu(self, host_ns: int, /) -> int: ...

class Curve:
    def __init__(self, terms: Sequence[Sequence[float]], reserve_us: float, /) -> None: ...

class Sizer:
    def __init__(
        self,
        unheld: Curve,
        held: Curve,
        critical: Curve,
        tiers: Sequence[int],
        holds: Sequence[bool],
        total_sms: float,
        slot_us: float,
        deadline_us: float,
    ) -> None: ...
    def choose(self, counts: Sequence[int], /) -> tuple[int, bool]: ...

class Tier:
    def __init__(self, sms: int, stream: int, graphs: Sequence[int], /) -> None: ...

class Resources:
    def __init__(
        self,
        context: int,
        hold_stream: int,
        holds: int,
        timetable: int,
        claim: int,
        tiers: Sequence[Tier],
        mailboxes: Sequence[int],
        stamps: Sequence[int],
        records: int,
        counts: int,
        descriptors: int,
        results: int,
        depth: int,
        num_kinds: int,
        descriptor_words: int,
        result_bytes: int,
    ) -> None: ...

class Pace:
    def __init__(
        self,
        slot_ns: int,
        lookahead: int,
        notice: int,
        floor: int,
        lease_ns: int,
        drain_ns: int,
        start_in_ns: int,
    ) -> None: ...

class SlotLoop:
    def __init__(self, resources: Resources, /) -> None: ...
    def measure_us(self, tier: int, /) -> float: ...
    def reset(self) -> None: ...
    def run(self, pace: Pace, sizer: Sizer | None) -> None: ...
    def begin(self, pace: Pace, /) -> None: ...
    def follow(self, pace: Pace, sizer: Sizer, source: int, /) -> None: ...
    def feed(self, end: int, /) -> None: ...
    def stop_at(self, end: int, /) -> None: ...
    def set_rest(self, ns: int, /) -> None: ...
    def done(self) -> int: ...
