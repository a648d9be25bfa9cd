"""Insert timetable gates: at a kernel's entry, and at the head of each loop with global traffic."""

from dataclasses import dataclass

from cotenant.hbm_guard import holds
from cotenant.hbm_guard.flow import Block, Loop, basic_blocks, loops
from cotenant.hbm_guard.ptx import Function, Module, Statement, parse

_OTHER_SPACES = {"shared", "local", "const", "param"}
_ORDERED = {"volatile", "relaxed", "acquire", "release", "mmio"}
_MIN_ARCH = 70  # for nanosleep and ordered loads
_MIN_VERSION = (6, 3)


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Gated PTX, and the number of gates in each function that has any."""

    text: str
    gates: dict[str, int]


def _parts(statement: Statement) -> tuple[str, set[str]]:
    opcode, *modifiers = statement.name.split(".")
    return opcode, {modifier.partition("::")[0] for modifier in modifiers}


def _moves_data(statement: Statement) -> bool:
    """Whether it carries data to or from global memory. A generic address or a call might."""
    if statement.kind != "instruction":
        return False
    opcode, modifiers = _parts(statement)
    if opcode in ("ld", "ldu", "st", "red") or (opcode == "wmma" and modifiers & {"load", "store"}):
        return not modifiers & (_OTHER_SPACES | _ORDERED)
    return "global" in modifiers if opcode == "cp" else opcode in ("call", "tex", "tld4", "suld", "sust")


def _is_gated(loop: Loop, every: list[Loop], blocks: list[Block]) -> bool:
    """A loop needs a gate for traffic that no loop inside it covers.

    A spin-wait has only atomic or ordered accesses, so it gets none.
    """
    own = loop.blocks.difference(*(inner.blocks for inner in every if inner.blocks < loop.blocks))
    return any(_moves_data(statement) for number in own for statement in blocks[number].statements)


def _head_position(block: Block) -> int:
    """Return the place behind the label and its pragmas, which must stay first in their block."""
    label = block.statements[0]
    position = label.end
    for statement in block.statements[1:]:
        if statement.kind == "instruction" or statement.scope != label.scope:
            break
        if statement.name == ".pragma":
            position = statement.end
    return position


def _insertions(module: Module, function: Function) -> list[tuple[int, str]]:
    blocks = basic_blocks(module, function)
    every = loops(blocks)
    places = [_head_position(blocks[loop.head]) for loop in every if _is_gated(loop, every, blocks)]
    if function.is_kernel and any(map(_moves_data, function.statements)):
        places.insert(0, function.body_start)
    return [(function.body_start, holds.PROLOGUE), *((place, holds.GATE) for place in places)] if places else []


def _require_gate_support(module: Module) -> None:
    version = "".join(module.header[".version"]).split(".")
    arch = "".join(filter(str.isdigit, "".join(module.header.get(".target", ())[:1])))
    if not all(map(str.isdigit, version)) or tuple(map(int, version)) < _MIN_VERSION or int(arch or 0) < _MIN_ARCH:
        module.fail(0, f"gates need PTX {_MIN_VERSION[0]}.{_MIN_VERSION[1]} and sm_{_MIN_ARCH}, or later")
    if module.header.get(".address_size") != ("64",):
        module.fail(0, "gates need `.address_size 64`")
    if holds.DECLARATION in module.text:
        module.fail(module.text.index(holds.DECLARATION), "this PTX is gated already")


def insert_gates(ptx: str, source: str = "<ptx>") -> Rewrite:
    """Gate every function of ``ptx``. Parameters, results and the launch interface stay the same."""
    module = parse(ptx, source)
    by_function = {function.name: _insertions(module, function) for function in module.functions}
    insertions = [insertion for each in by_function.values() for insertion in each]
    if not insertions:
        return Rewrite(ptx, {})
    _require_gate_support(module)
    pieces, done = [], 0
    for position, text in sorted([(module.header_end, holds.DECLARATION), *insertions], key=lambda item: item[0]):
        pieces += [ptx[done:position], text]
        done = position
    gates = {name: len(each) - 1 for name, each in by_function.items() if each}
    return Rewrite("".join([*pieces, ptx[done:]]), gates)
