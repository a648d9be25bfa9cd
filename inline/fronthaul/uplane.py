"""Uplink user-plane frames: Ethernet, VLAN, eCPRI and one section (O-RAN WG4 CUS)."""

import struct
from dataclasses import dataclass

from inline.fronthaul.bfp import Compression

_ECPRI = 0xAEFE
_VLAN = 0x8100
_DU_ADDRESS = bytes.fromhex("020000000001")  # locally administered
_RU_PREFIX = bytes.fromhex("02000001")


@dataclass(frozen=True, slots=True)
class Link:
    """How one radio unit frames its packets. ``dynamic_header`` adds the ``udCompHdr`` field."""

    vlan: int | None = 1
    dynamic_header: bool = False


@dataclass(frozen=True, slots=True)
class Message:
    """Where a symbol of one antenna belongs. ``filter_index`` is 0 except for PRACH."""

    eaxc: int
    sequence_id: int
    slot: int
    slots_per_subframe: int
    symbol: int
    filter_index: int = 0


def frame_header(link: Link, unit: int, message: Message, num_prbs: int, compression: Compression) -> bytes:
    """Return all that precedes the first PRB in a frame from the radio unit numbered ``unit``."""
    subframes, slot = divmod(message.slot, message.slots_per_subframe)
    frame, subframe = divmod(subframes, 10)
    timing = subframe << 12 | slot << 6 | message.symbol
    application = struct.pack(">BBH", 0x10 | message.filter_index, frame % 256, timing)
    application += struct.pack(">I", num_prbs if num_prbs < 256 else 0)  # 0 means the whole carrier
    if link.dynamic_header:
        application += bytes([compression.width % 16 << 4 | compression.exponent_bytes, 0])
    size = 4 + len(application) + num_prbs * compression.prb_bytes
    ecpri = struct.pack(">HBBHHBB", _ECPRI, 0x10, 0, size, message.eaxc, message.sequence_id % 256, 0x80)
    tag = b"" if link.vlan is None else struct.pack(">HH", _VLAN, link.vlan)
    return _DU_ADDRESS + _RU_PREFIX + unit.to_bytes(2) + tag + ecpri + application
