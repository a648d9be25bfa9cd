"""Recognise NVIDIA's closed libraries, whose licence forbids changes."""

import re
import struct
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

CLOSED = "it is in one of NVIDIA's closed libraries, which are never altered"

_NAMES = "cublas|cudnn|cudss|cufft|curand|cusolver|cusparse|cutensor|cufile|npp|nvjpeg|nvinfer|nvblas"
_LIBRARY = re.compile(rf"lib({_NAMES})", re.IGNORECASE)
# Such as cublasCreate_v2 and cufftExecC2C. A program that is linked with the static library defines some.
_ENTRY_POINT = re.compile(rf"(?:{_NAMES})(?:Lt|Dn|Sp)?(?:Create|Exec|GetLibVersion)\w*\0".encode())


def is_closed_library(name: str) -> bool:
    return bool(_LIBRARY.match(name))


def _defines_entry_point(symbols: Any) -> bool:
    starts = {found.start() for found in _ENTRY_POINT.finditer(symbols.stringtable.data())}
    entries = struct.iter_unpack("<I2xH16x", symbols.data()) if starts else ()
    return any(section and start in starts for start, section in entries)


def _shows_closed_code(section: Any) -> bool:
    if section["sh_type"] == "SHT_DYNAMIC":
        return any(is_closed_library(tag.soname) for tag in section.iter_tags("DT_SONAME"))
    return section["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM") and _defines_entry_point(section)


def holds_closed_code(path: Path) -> bool:
    """Return whether a file is a closed library under any name, or has one linked in and has kept its symbols.

    A file that cannot be read might, so it counts. A mapped file that was replaced is one: its path ends in (deleted).
    """
    if is_closed_library(path.name) or is_closed_library(path.resolve().name):
        return True
    damage = (ELFError, struct.error, ValueError, OverflowError, MemoryError, AssertionError)
    try:
        with path.open("rb") as file:
            return any(map(_shows_closed_code, ELFFile(file).iter_sections()))
    except OSError:
        return True
    except damage:
        return False
