"""Reads PTX text into functions of instructions, with every register resolved to its declaration."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from kcompile.backends.simulator.faults import InvalidPtx, SourceLine


class Register(NamedTuple):
    name: str
    bits: int  # 1 for a predicate


class Symbol(NamedTuple):
    """A variable, parameter, label, function or special register."""

    name: str


class Address(NamedTuple):
    base: Operand
    offset: int


class Group(NamedTuple):
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple[Operand, ...]


class Not(NamedTuple):
    predicate: Operand


# An int is a bit pattern, which is how floats are usually spelt too.
Operand: TypeAlias = Register | Symbol | Address | Group | Not | int | float


class Instruction(NamedTuple):
    opcode: str  # with its modifiers: "ld.global.f32"
    operands: tuple[Operand, ...]
    guard: Operand | None = None
    line: SourceLine | None = None
    text: str = ""


class Variable(NamedTuple):
    name: str
    space: str
    size: int | None  # in bytes; None for dynamic shared memory
    initial: bytes = b""


@dataclass
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    max_threads: int = 1024
    body: list[Instruction | Symbol] = field(default_factory=list)  # a Symbol is a label


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)


_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'^\s*\.file\s+(\d+)((?:\s+"(?:[^"\\\n]|\\.)*")+)[^\n]*', re.M)
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_IGNORED = re.compile(r"\s*(?:\.(?:version|target|address_size)\b[^\n]*|\.section\b[^{]*\{[^}]*\})")
_HEADER = re.compile(
    r"\s*(?:\.(?:visible|weak|extern)\s+)?\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])"
)
_DECLARATION = re.compile(r"\s*([^;]*);")
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)?\.(global|const|shared|local|param)\s+(?:\.align\s+\d+\s+)?\.[busf](\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=\s*\{?([^}]*)\}?)?$"
)
_STATEMENT = re.compile(
    r"\s*(?:(?:@(!?[%\w]+)\s+)?([a-z][\w.]*)(?:\s+([^;]*))?;|\.loc\s+(\d+)\s+(\d+)([^\n]*)|([{}])|([\w$]+):|(\.[^;]*);)"
)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")
_REGISTERS = re.compile(r"\.reg\s*\.(pred|(?:[busf]|bf)\d+(?:x2)?)\s*(.*)", re.S)
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]")


def parse(text: str) -> Module:
    text = _COMMENT.sub(lambda match: match[1] or "", text)
    files = {int(match[1]): _path(match[2]) for match in _FILE.finditer(text)}
    text = _FILE.sub("", text).rstrip()
    module, at = Module(), 0
    while at < len(text):
        if match := _IGNORED.match(text, at):
            at = match.end()
        elif match := _HEADER.match(text, at):
            at = match.end()
            if match[6] == "{":
                function = Function(match[3], match[1] == "entry", _variables(match[4]), _variables(match[2]))
                if limit := re.search(r"\.(?:maxntid|reqntid)\s+(\d+)", match[5]):
                    function.max_threads = int(limit[1])
                module.functions[function.name] = function
                at = _BodyParser(module, function, files).parse(text, at)
        elif match := _DECLARATION.match(text, at):
            variable = _variable(match[1])
            module.variables[variable.name] = variable
            at = match.end()
        else:
            raise InvalidPtx(f"cannot parse {text[at : at + 60].strip()!r}")
    return module


def _path(strings: str) -> str:
    """The path of a `.file`, given as a name or as a folder and a name, with C escapes."""
    parts = [codecs.decode(part, "unicode_escape").encode("latin-1") for part in _STRING.findall(strings)]
    return b"/".join(parts).decode(errors="replace")


def _variables(text: str | None) -> list[Variable]:
    return [_variable(item) for item in (text or "").split(",") if item.strip()]


def _variable(text: str) -> Variable:
    match = _VARIABLE.match(text.strip())
    if not match:
        raise InvalidPtx(f"cannot parse the declaration {text.strip()[:60]!r}")
    space, bits, name, count, initial = match.groups()
    width = int(bits) // 8
    values = [int(_number(item.strip())) % (1 << int(bits)) for item in initial.split(",")] if initial else []
    size = None if count == "" else width * int(count or 1)
    return Variable(name, space, size, b"".join(value.to_bytes(width, "little") for value in values))


def _number(text: str) -> int | float:
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            return int(text[2:], 16)
        return float(text) if "." in text else int(text.removesuffix("U"), 0)
    except ValueError:
        raise InvalidPtx(f"cannot parse the number {text!r}") from None


class _BodyParser:
    def __init__(self, module: Module, function: Function, files: dict[int, str]) -> None:
        self.module, self.function, self.files = module, function, files
        self.scopes: list[dict[str, int]] = [{}]  # register name, or prefix of a numbered family -> bits
        self.known: dict[str, Operand] = {}  # operands already parsed, which halves the time
        self.line: SourceLine | None = None

    def parse(self, text: str, at: int) -> int:
        """Reads up to the function's closing brace, and returns the position after it."""
        while self.scopes:
            match = _STATEMENT.match(text, at)
            if not match:
                raise InvalidPtx(f"cannot parse {text[at : at + 60].strip()!r} in {self.function.name}")
            at = match.end()
            guard, opcode, operands, file, number, inlining, brace, label, directive = match.groups()
            if opcode:
                parsed = tuple(map(self.operand, _OPERAND.findall(operands or "")))
                self.function.body.append(
                    Instruction(opcode, parsed, self.operand(guard) if guard else None, self.line, match[0])
                )
            elif file:
                if site := re.search(r"inlined_at\s+(\d+)\s+(\d+)", inlining):
                    file, number = site.groups()
                if int(number):  # line 0 marks code that an optimisation made from several lines
                    self.line = SourceLine(self.files.get(int(file), "<unknown>"), int(number))
            elif label:
                self.function.body.append(Symbol(label))
            elif brace == "{":
                self.scopes.append({})
            elif brace:
                self.scopes.pop()
            else:
                self.declare(directive)
        return at

    def declare(self, directive: str) -> None:
        if match := _REGISTERS.match(directive):
            bits = 1 if match[1] == "pred" else 32 if match[1].endswith("x2") else int(match[1].lstrip("busf"))
            self.scopes[-1].update((name.split("<")[0].strip(), bits) for name in match[2].split(","))
        elif not directive.startswith((".pragma", ".param")):
            variable = _variable(directive)
            self.module.variables[variable.name] = variable

    def operand(self, text: str) -> Operand:
        if len(self.scopes) > 1:  # an inner scope may give a name another meaning
            return self.parse_operand(text)
        if text not in self.known:
            self.known[text] = self.parse_operand(text)
        return self.known[text]

    def parse_operand(self, text: str) -> Operand:
        if match := _ADDRESS.match(text):
            return Address(self.operand(match[1]), int(_number(match[2] or "0")))
        if text[0] in "{(" or "|" in text:
            return Group(tuple(map(self.operand, re.findall(r"[^{}(),|\s]+", text))))
        if text[0] == "!":
            return Not(self.operand(text[1:]))
        if text[0] in "-0123456789":
            return _number(text)
        family = text.rstrip("0123456789")
        for depth in reversed(range(len(self.scopes))):
            if bits := self.scopes[depth].get(text) or self.scopes[depth].get(family):
                return Register(f"{text}:{depth}:{bits}" if depth else text, bits)
        return Symbol(text)
