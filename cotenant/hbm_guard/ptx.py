"""Parse PTX into functions and statements.

Statements remember where they lie in the text. A rewrite edits at those places, and so leaves
every other byte as it was.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

from cotenant.base.errors import InputError

ENCODING = "latin-1"
"""The encoding of PTX text. It preserves any bytes."""

_TOKEN = re.compile(
    r"""(?P<skip>\s+|//[^\n]*|/\*.*?\*/|\#[^\n]*)
      | (?P<text>"(?:[^"\\\n]|\\.)*" | (?:[\w$%.]|::)+ | (?!/\*)[^"])
      | (?P<open>.)""",
    re.VERBOSE | re.DOTALL,
)
_ENDS_WITH_LINE = {".version", ".target", ".address_size", ".file", ".loc"}


class PtxError(InputError):
    """The text is not well-formed PTX."""


class Token(NamedTuple):
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Edit(NamedTuple):
    """Text to put at a position, in place of the ``length`` characters there."""

    position: int
    text: str
    length: int = 0


@dataclass(frozen=True, slots=True)
class Statement:
    """A label, a directive or an instruction, at ``text[start:end]``.

    Attributes
    ----------
    name : str
        The label, the directive with its dot, or the opcode with its modifiers.
    operands : tuple of str
        The tokens that follow the name, punctuation included.
    scope : tuple of int
        The enclosing ``{ }`` blocks inside the function, outermost first, each by its position.
    predicate : str or None
        The register that guards it.
    """

    kind: Literal["label", "directive", "instruction"]
    name: str
    start: int
    end: int
    scope: tuple[int, ...]
    operands: tuple[str, ...] = ()
    predicate: str | None = None


@dataclass(frozen=True, slots=True)
class Function:
    """A kernel or a device function, at ``text[start:end]``.

    ``head`` has the tokens from its name to its opening brace.
    """

    is_kernel: bool
    start: int
    head: list[Token]
    statements: list[Statement]
    end: int

    @property
    def name(self) -> str:
        return self.head[0].text

    @property
    def body_start(self) -> int:
        """The position just after its opening brace."""
        return self.head[-1].end

    @property
    def directives(self) -> set[str]:
        """The directives before its body, such as ``.maxntid``."""
        return {token.text for token in self.head if token.text[0] == "."}


@dataclass(slots=True)
class Module:
    """A PTX file. ``header_end`` is the position just after its version, target and address size."""

    text: str
    source: str
    header: dict[str, tuple[str, ...]] = field(default_factory=dict)
    header_end: int = 0
    functions: list[Function] = field(default_factory=list)

    def fail(self, position: int, cause: str) -> NoReturn:
        line = self.text.count("\n", 0, position) + 1
        raise PtxError(f"{self.source}:{line}: {cause}")

    def edited(self, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
        """Return ``text[start:end]`` with ``edits`` made. Those at one position keep their order."""
        pieces = []
        for position, text, length in sorted(edits, key=lambda each: each.position):
            pieces += [self.text[start:position], text]
            start = position + length
        return "".join([*pieces, self.text[start:end]])


class _Parser:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._tokens: list[Token] = []
        self._next = 0
        for match in _TOKEN.finditer(module.text):
            if match.lastgroup == "open":
                module.fail(match.start(), "a comment or a string is not closed")
            if match.lastgroup == "text":
                self._tokens.append(Token(match.group(), match.start()))

    def _peek(self) -> str:
        return self._tokens[self._next].text if self._next < len(self._tokens) else ""

    def _take(self, expected: str) -> Token:
        if self._next == len(self._tokens):
            self._module.fail(len(self._module.text.rstrip()), f"the file ends where {expected} should be")
        self._next += 1
        return self._tokens[self._next - 1]

    def _rest_of_line(self, first: Token) -> list[Token]:
        line_end = self._module.text.find("\n", first.end)
        tokens = [first]
        while self._peek() and (line_end < 0 or self._tokens[self._next].start < line_end):
            if self._peek().startswith(".") or self._peek() == "}":  # another statement shares the line
                break
            tokens.append(self._take("an operand"))
        return tokens

    def _through(self, closing: str) -> list[Token]:
        """Take tokens up to ``closing``, passing over vector operands and initialisers."""
        tokens, depth = [], 0
        while True:
            tokens.append(token := self._take(f"`{closing}`"))
            if token.text == closing and not depth:
                return tokens
            depth += (token.text == "{") - (token.text == "}")
            if depth < 0:
                self._module.fail(token.start, f"expected `{closing}` before `}}`")

    def parse(self) -> None:
        module = self._module
        if self._peek() != ".version":
            module.fail(0, "PTX starts with a .version directive")
        while self._peek():
            first = self._take("a directive")
            if first.text not in _ENDS_WITH_LINE:
                self._declaration(first)
            elif (line := self._rest_of_line(first))[0].text not in (".file", ".loc"):
                module.header[first.text] = tuple(token.text for token in line[1:])
                module.header_end = line[-1].end

    def _declaration(self, token: Token) -> None:
        """Read one top-level declaration: a variable, a prototype, a debug section or a function."""
        if not token.text.startswith("."):
            self._module.fail(token.start, f"expected a directive, got `{token.text[:40]}`")
        kind, name_index, parentheses, start = "", 0, 0, token.start
        while token.text != ";":
            if token.text == "=" or (token.text == ".pragma" and kind):
                self._through(";")
                if not kind:
                    return
            elif token.text == "{":
                if name_index:
                    head, body = self._tokens[name_index : self._next], self._body()
                    end = self._tokens[self._next - 1].end
                    self._module.functions.append(Function(kind == ".entry", start, head, body, end))
                else:
                    self._through("}")
                return
            elif token.text in (".entry", ".func"):
                kind = token.text
            elif token.text in "()":
                parentheses += 1 if token.text == "(" else -1
            elif kind and not name_index and not parentheses and not token.text.startswith("."):
                name_index = self._next - 1
            token = self._take("`;` or `{`")

    def _body(self) -> list[Statement]:
        statements: list[Statement] = []
        scope: tuple[int, ...] = ()
        while True:
            first = self._take("`}`")
            if first.text == "{":
                scope = (*scope, first.start)
            elif first.text == "}":
                if not scope:
                    return statements
                scope = scope[:-1]
            elif self._peek() == ":":
                statements.append(Statement("label", first.text, first.start, self._take("`:`").end, scope))
            elif first.text != ";":
                statements.append(self._statement(first, scope))

    def _statement(self, first: Token, scope: tuple[int, ...]) -> Statement:
        tokens = self._rest_of_line(first) if first.text in _ENDS_WITH_LINE else [first, *self._through(";")]
        words = [token.text for token in tokens if token.text != ";"]
        predicate = None
        if words[0] == "@":
            length = 3 if words[1:2] == ["!"] else 2
            predicate, words = words[:length][-1], words[length:]
        if not words or not (words[0][0].isalpha() or words[0][0] == "."):
            self._module.fail(first.start, "expected an instruction")
        kind: Literal["directive", "instruction"] = "directive" if words[0][0] == "." else "instruction"
        name, operands = words[0], words[1:]
        while kind == "instruction" and operands and operands[0].startswith("."):  # `ld .global .f32`
            name += operands.pop(0)
        return Statement(kind, name, first.start, tokens[-1].end, scope, tuple(operands), predicate)


def parse(text: str, source: str = "<ptx>") -> Module:
    """Parse ``text``; ``source`` names it in errors."""
    module = Module(text, source)
    _Parser(module).parse()
    return module
