"""Insert timetable gates: at a kernel's entry, and at the head of each loop with global traffic."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from cotenant.hbm_guard import holds
from cotenant.hbm_guard.flow import Block, basic_blocks, loops
from cotenant.hbm_guard.ptx import Function, Statement, parse
from cotenant.hbm_guard.traffic import QUIET_CALLS, accesses_global, callee, reachable, split_waiting

_MIN_ARCH = 70  # for nanosleep and ordered loads
_MIN_VERSION = (6, 3)
_ANY = "*"  # what a call through a pointer may reach


@dataclass(frozen=True, slots=True)
class Rewrite:
    """Gated PTX, and the number of gates in each function that has any."""

    text: str
    gates: dict[str, int]


@dataclass(slots=True)
class _Analysis:
    """One function. ``places`` are where its gates go."""

    function: Function
    callees: set[str]
    accesses_global: bool
    places: list[int] = field(default_factory=list)
    has_spin_wait: bool = False


def _instructions(statements: Collection[Statement]) -> list[Statement]:
    return [each for each in statements if each.kind == "instruction"]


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


class Rewriter:
    """A parsed module, with the places of its gates. Nothing but gates and register limits is ever added.

    Attributes
    ----------
    module : Module
    kernels : dict
        Its entry points, by name.
    """

    def __init__(self, ptx: str, source: str = "<ptx>") -> None:
        self.module = parse(ptx, source)
        self.kernels = {each.name: each for each in self.module.functions if each.is_kernel}
        self._defined = {each.name for each in self.module.functions}
        self._functions: dict[str, _Analysis] = {}
        for function in self.module.functions:
            instructions = _instructions(function.statements)
            callees = {name for each in instructions if (name := self._callee(each))}
            is_direct = any(accesses_global(each.name) for each in instructions)
            self._functions[function.name] = _Analysis(function, callees, is_direct)
        self._moves_data = {name: any(map(self._is_traffic, self.reach(name))) for name in self._functions}
        for analysis in self._functions.values():
            self._place(analysis)

    def _callee(self, statement: Statement) -> str | None:
        """A call that ends with a prototype or a list of targets is through a pointer."""
        name = callee(statement)
        if name is None or name in QUIET_CALLS - self._defined:
            return None
        return _ANY if statement.operands[-1] not in (")", name) else name

    def _is_traffic(self, name: str) -> bool:
        return name not in self._functions or self._functions[name].accesses_global

    def _callees(self, name: str) -> Collection[str]:
        if name == _ANY:
            return self._defined - self.kernels.keys()
        return self._functions[name].callees if name in self._functions else ()

    def reach(self, name: str) -> set[str]:
        """Return a function with all that it may call."""
        return reachable([name], self._callees)

    def _place(self, analysis: _Analysis) -> None:
        function = analysis.function
        blocks = basic_blocks(self.module, function)
        if not self._moves_data[function.name]:
            return
        # Recursion is a loop with no branch.
        if function.is_kernel or function.name in reachable(analysis.callees, self._callees):
            analysis.places.append(function.body_start)
        every = loops(blocks)
        for loop in every:
            # A loop needs a gate for traffic that no loop inside it covers.
            covered = (inner.blocks for inner in every if inner.blocks < loop.blocks and not inner.has_side_entry)
            numbers = loop.blocks.difference(*covered)
            own, whole = (
                _instructions([s for n in sorted(each) for s in blocks[n].statements])
                for each in (numbers, loop.blocks)
            )
            traffic, waiting = split_waiting(own, whole)
            analysis.has_spin_wait |= bool(waiting)
            if traffic or any(self._moves_data.get(name, True) for each in own if (name := self._callee(each))):
                analysis.places.append(_head_position(blocks[loop.head]))

    def moves_data(self, kernel: str) -> bool:
        return self._moves_data[kernel]

    def waits_for_other_blocks(self, kernel: str) -> bool:
        """Whether it has a spin-wait, and so may count on how many of its blocks are resident."""
        return any(self._functions[name].has_spin_wait for name in self.reach(kernel) & self._defined)

    def undefined_callees(self, kernel: str) -> set[str]:
        return self.reach(kernel) - self._defined - {_ANY}

    def gated_functions(self, kernel: str) -> dict[str, int]:
        """Return the number of gates in a kernel, and in each function that it may call, if there are any."""
        counts = {name: len(self._functions[name].places) for name in self.reach(kernel) & self._defined}
        return {name: count for name, count in counts.items() if count}

    def obstacle(self) -> str | None:
        """Say why the module can take no gate at all."""
        header = self.module.header
        version = "".join(header[".version"]).split(".")
        arch = "".join(filter(str.isdigit, "".join(header.get(".target", ())[:1])))
        if not all(map(str.isdigit, version)) or tuple(map(int, version)) < _MIN_VERSION or int(arch or 0) < _MIN_ARCH:
            return f"gates need PTX {_MIN_VERSION[0]}.{_MIN_VERSION[1]} and sm_{_MIN_ARCH}, or later"
        if header.get(".address_size") != ("64",):
            return "gates need `.address_size 64`"
        return "this PTX is gated already" if holds.DECLARATION.strip() in self.module.text else None

    def render(
        self,
        functions: Collection[str],
        max_registers: Mapping[str, int] = MappingProxyType({}),
        *,
        chain: bool = False,
        gate: str | None = None,
    ) -> Rewrite:
        """Return the text with the gates of ``functions``, and with some kernels' registers limited.

        With ``chain``, those kernels may be started early, and wait for the one before them.
        A ``gate`` is another text, which takes the place of the timetable's gates and of their prologue.
        """
        module, gates = self.module, {}
        insertions = [(module.header_end, holds.DECLARATION)]
        for name, analysis in self._functions.items():
            if name in functions and analysis.places:
                start, gates[name] = analysis.function.body_start, len(analysis.places)
                if name in max_registers:
                    insertions.append((start - 1, f".maxnreg {max_registers[name]}\n"))
                early = holds.CHAIN if chain and analysis.function.is_kernel else ""
                insertions.append((start, "" if gate else holds.PROLOGUE + early))
                insertions += [(place, gate or holds.GATE) for place in analysis.places]
        if not gates:
            return Rewrite(module.text, {})
        if obstacle := self.obstacle():
            module.fail(0, obstacle)
        pieces, done = [], 0
        for position, text in sorted(insertions, key=lambda item: item[0]):
            pieces += [module.text[done:position], text]
            done = position
        return Rewrite("".join([*pieces, module.text[done:]]), gates)


def insert_gates(ptx: str, source: str = "<ptx>") -> Rewrite:
    """Gate every function of ``ptx``, unchecked. `guard.guard_ptx` proves that the launch interface is kept."""
    rewriter = Rewriter(ptx, source)
    return rewriter.render({each.name for each in rewriter.module.functions})
