"""Find a scenario and read its top level. Each workload reads its own block."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cotenant import document
from cotenant.controller.policy import DEFAULT_LOOKAHEAD_SLOTS, MAX_LOOKAHEAD_SLOTS
from cotenant.errors import InputError
from cotenant.modes import Program
from cotenant.scenarios.built_in import read_cotenant

VERSION = 1
MAX_CELLS = 256
DEFAULT_DEADLINE_US = 500.0
DEADLINE_RANGE_US = (1, 1_000_000)

_SHIPPED = Path(__file__).parent
_KEYS = ("version", "radio", "synthetic", "cotenant", "deadline_us", "lookahead_slots", "hold")
_GNB_KEYS = {"cell_cfg", "ru_ofh", "ru_sdr", "cu_cp", "amf", "gnb_id"}


@dataclass(frozen=True, slots=True)
class Scenario:
    """A scenario file, or a gNB config with the defaults of one."""

    name: str
    text: str
    root: document.Section
    kind: Literal["radio", "synthetic", "gnb"]
    cotenant: Program = Program.ENGINE
    cotenant_options: dict[str, Any] = field(default_factory=dict)
    deadline_us: float = DEFAULT_DEADLINE_US
    lookahead_slots: int = DEFAULT_LOOKAHEAD_SLOTS
    always_hold: bool = False


def shipped() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yml"))


def load(name: str) -> Scenario:
    """Read the shipped scenario ``name``, or else the file of that name."""
    path = _SHIPPED / f"{name}.yml" if name in shipped() else Path(name)
    if not path.exists():
        raise InputError(f"{name}: no such file, and not a shipped scenario ({', '.join(shipped())})")
    return parse(document.read_text(path), name)


def parse(text: str, source: str) -> Scenario:
    root = document.parse(text, source)
    if _GNB_KEYS.intersection(root.names()):
        return Scenario(source, text, root, "gnb")
    if root.integer("version", VERSION, range(1, 1000)) > VERSION:
        root.fail("version", f"this release reads scenarios up to version {VERSION}")
    root.allow_only(*_KEYS)
    if len({"radio", "synthetic"}.intersection(root.names())) != 1:
        raise InputError(
            f"{source}: a scenario has either a `radio` or a `synthetic` block, and a gNB config a `cell_cfg`"
        )
    return Scenario(
        source,
        text,
        root,
        "radio" if "radio" in root.names() else "synthetic",
        *read_cotenant(root),
        deadline_us=root.number("deadline_us", DEFAULT_DEADLINE_US, *DEADLINE_RANGE_US),
        lookahead_slots=root.integer("lookahead_slots", DEFAULT_LOOKAHEAD_SLOTS, range(1, MAX_LOOKAHEAD_SLOTS + 1)),
        always_hold=root.word("hold", "auto", ("auto", "always")) == "always",
    )
