"""All the cells of a run, with the UEs that they serve."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from cotenant.document import Section
from inline.config.cell import Cell, CellError
from inline.fronthaul.bfp import Compression

NUM_PCIS = 1008
DEFAULT_MIN_UES, DEFAULT_MAX_UES = 16, 64
DEFAULT_INACTIVITY_MS = 1000.0


@dataclass(frozen=True, slots=True)
class UeRange:
    """A cell has between ``fewest`` and ``most`` connected UEs, following its traffic."""

    fewest: int
    most: int
    inactivity_ms: float = DEFAULT_INACTIVITY_MS

    @classmethod
    def default(cls, cell: Cell) -> "UeRange":
        most = min(DEFAULT_MAX_UES, len(cell.srs_resources) or DEFAULT_MAX_UES)
        return cls(min(DEFAULT_MIN_UES, most), most)


@dataclass(frozen=True, slots=True)
class Network:
    """Cells of one subcarrier spacing. ``notes`` tell the user what the file left out or limits."""

    cells: list[Cell]
    ues: list[UeRange]
    notes: list[str] = field(default_factory=list)


@contextmanager
def located(places: Mapping[str, tuple[Section, str]]) -> Iterator[None]:
    """Report a `CellError` at the key that ``places`` gives for its part."""
    try:
        yield
    except CellError as error:
        section, key = places[error.part]
        section.fail(key, str(error))


def read_compression(section: Section, method_key: str, width_key: str) -> Compression:
    method = section.word(method_key, "bfp", ("bfp", "none"))
    width = section.integer(width_key, 9, range(8, 17)) if method == "bfp" else section.integer(width_key, 16, (16,))
    return Compression(method, width)


def prach_notes(cells: list[Cell]) -> list[str]:
    shaky = {cell.prach_config for cell in cells if not cell.prach_config.is_reliable}
    return sorted(
        {
            f"PRACH format {config.format} with zone {config.zero_correlation_zone} on {config.num_ports} ports "
            "is known to detect poorly."
            for config in shaky
        }
    )
