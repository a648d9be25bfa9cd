"""The packet parser, the classifier, the aggregator and the taps. The headers in `native/` explain them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inline.fronthaul.capture import Frame

Framing: TypeAlias = tuple[int, int, bool]
"""The IQ width, the bytes of a PRB's exponent, and whether there is a ``udCompHdr``."""

TAP_ENTRIES: int
MAX_DEPTH: int
BUFFER_BYTES: int
QUEUED_FRAMES: int

def dissect(
    frame: bytes, width: int, is_bfp: bool, is_dynamic: bool, ignores_size: bool = False, carrier_prbs: int = 0
) -> dict[str, Any]: ...
def channel_errors(
    sent: NDArray[np.complex64], chosen: NDArray[np.intp], found: NDArray[np.complex64], errors: NDArray[np.float32], /
) -> None: ...
def lay_out_pusch(
    jobs: NDArray[np.uint32], extents: NDArray[np.uint32], buffers: NDArray[np.uint16], rows: NDArray[np.uint32], /
) -> tuple[bytearray, int, int, int, int, int]:
    """Return a slot's descriptor, and then the fields of its ``Needs``."""

def check_pusch(results: NDArray[np.uint8], sent: NDArray[np.uint32], pdus: NDArray[np.uint8], /) -> list[int]:
    """Return the fields of ``Verdicts``."""

def list_copies(rows: NDArray[np.uint32], num_prbs: Sequence[int], copies: NDArray[np.uint32], /) -> None:
    """Write the list of a ``Gather`` to ``copies``, and change ``rows`` to where they then lie."""

def gathered_bytes(num_rows: int, num_prbs: int, /) -> int: ...

class Text:
    """What is appended to it counts only after `render`."""

    def __init__(self, characters: str = "") -> None: ...
    def clear(self) -> None: ...
    def append(self, more: str, /) -> None: ...
    def fill(self, template: str, words: Sequence[str], values: bytes, /) -> None:
        """Append a template with its marks replaced."""
    def render(self) -> None: ...
    def count_lines(self) -> int: ...
    def write_to(self, file: int, timeout_ms: int, /) -> tuple[int, int]:
        """Return the bytes written, and an errno or 0."""

class SocketPort:
    def __init__(self, socket: int, /) -> None: ...
    @property
    def address(self) -> int:
        """The address of a ``Port``."""

class SocketOutlet:
    def __init__(self, socket: int, payloads: int, /) -> None: ...
    @property
    def address(self) -> int:
        """The address of an ``Outlet``."""

class Sender:
    def __init__(self, outlet: int, epoch_ns: int, /) -> None: ...
    def push(self, packets: bytes, /) -> None: ...
    def finish(self) -> tuple[int, int, int]:
        """Wait for the last packet. Return the longest delay in ns, and how many were late and unsent."""
    def close(self) -> None: ...

class GpsTime:
    epoch_ns: int
    def __init__(self, windows: Sequence[tuple[int, int]], num_cells: int, /) -> None: ...
    @property
    def last_delay_ns(self) -> int: ...
    def counts(self) -> list[tuple[int, int, int]]:
        """Return each cell's early, timely and late packets."""

class PuschPrinter:
    def __init__(self, heads: Sequence[str], forms: bytes, /) -> None: ...
    def count(self, jobs: Sequence[int], records: bytes, /) -> list[int]:
        """Return the transport blocks that passed, their bytes, the code blocks and their iterations."""
    def print(self, jobs: Sequence[int], records: bytes, words: Sequence[str], text: Text, /) -> None: ...

class Layout:
    num_results: int
    """The size of the result tap, a power of two."""
    def __init__(
        self,
        slots_per_subframe: int,
        depth: int,
        num_buffers: int,
        num_kernels: int,
        num_kinds: int,
        capacity: Sequence[int],
        channel_names: Sequence[str],
        rules: bytes,
        streams: bytes,
        periodic: Sequence[tuple[bytes, bytes]],
    ) -> None: ...
    @property
    def memory_bytes(self) -> int: ...
    @property
    def descriptor_words(self) -> int: ...

class Receiver:
    def __init__(self, layout: Layout, memory: int, is_live: bool) -> None: ...
    @property
    def address(self) -> int: ...

    # Called on the receiver's own thread.
    def follow(self, gps: GpsTime, /) -> None: ...
    def load(self, frames: list[Frame], first: int, /) -> int:
        """Copy frames from ``first`` on into buffers, as a NIC would; return the first that found no room."""
    def process(self, until: int, /) -> bool: ...
    def tick(self, time_ns: int, /) -> None: ...
    def flush(self) -> bool: ...
    def set_live(self, is_live: bool, /) -> None: ...
    def receive(self, port: int, /) -> None:
        """Like `load`, from the ``Port`` at this address, once `process` has emptied the queue. It may wait."""
    def listen(self, port: int, duration_ns: int, /) -> None:
        """Receive and process for so long, without the GIL."""
    def gather_at(self, word: int, /) -> None:
        """Have `take` list its rows for a ``Gather``, at this word of the descriptor."""
    def add_pusch(
        self,
        jobs: NDArray[np.uint32],
        extents: bytes,
        kinds: Sequence[int],
        num_kinds: int,
        descriptor_words: int,
        gathered: int,
        /,
    ) -> None:
        """Give the ``Source`` a second deadline class: the PUSCH plans, whose jobs are indices into these lists."""
    def source(self, port: int, /) -> int:
        """Return the address of a ``Source``, through which the slot loop runs the receiver."""
    def take(self, descriptor: int, /) -> int:
        """Write the descriptor of a launch, and return the address of its results; or 0 if none is ready."""
    def finish(self, succeeded: bool, /) -> None: ...
    def discard_schedule(self) -> int:
        """Empty the schedule tap, and return how many soundings it held."""
    def settled(self) -> int: ...

    # Called on that thread, or on one other.
    def slot(self) -> int: ...
    def schedule(self, slot: int, plans: bytes, jobs: bytes, /) -> bool:
        """Put a slot's plans in the schedule tap, unless it is full."""
    def has_result(self) -> bool: ...
    def front(self) -> tuple[int, int, bytes, bytes]:
        """Return the number, position, occasions and jobs of the oldest slot in the result tap."""
    def gather(self, occasion: int, num_prbs: int, /) -> list[tuple[int, int, bytes]]:
        """Copy out each row of an occasion of that slot, with the IQ width and the exponent's bytes."""
    def pop(self) -> None: ...
    def counts(self) -> dict[str, int]: ...
    def misfits(self) -> list[tuple[int, int, int, int, int, Framing | None, bool]]:
        """Return the cell, the channel, the good and bad packets, the first bad one, and what would fit it."""
    def first_unknown(self) -> int: ...
