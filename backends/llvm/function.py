"""Writes LLVM functions as text. Variables live in allocas, which LLVM promotes to registers."""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kcompile.dialects import primitives
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

# f16 and bf16 travel as their bits.
_ELEMENTS = {DType.BOOL: "i1", DType.F32: "float", DType.F64: "double"}


@functools.cache
def spell_type(dtype: DType, lanes: int = 1) -> str:
    return vector(_ELEMENTS.get(dtype) or f"i{8 * dtype.itemsize}", lanes)


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def stored(dtype: DType) -> DType:
    """The type that an element has in memory."""
    return DType.U8 if dtype is DType.BOOL else dtype


def suffix(dtype: DType, lanes: int = 1) -> str:
    """How an overloaded intrinsic names this type."""
    element = dtype.value if dtype in (DType.F32, DType.F64) else spell_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


class Value(NamedTuple):
    """A register or a literal. It prints with its type, as an operand does. `known` is a constant's value."""

    ref: str
    dtype: DType
    lanes: int = 1
    known: Number | None = None

    @property
    def type(self) -> str:
        return spell_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


def _literal(value: Number, dtype: DType) -> str:
    if dtype.is_signed:
        return str(int(value))
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype is DType.F16:
        return str(struct.unpack("h", struct.pack("e", value))[0])
    if dtype is DType.BF16:
        return str(struct.unpack("i", struct.pack("f", value))[0] >> 16)
    if dtype is DType.F32:
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex() if dtype.is_float else str(int(value))


def constant(value: Number, dtype: DType = DType.I64, lanes: int = 1) -> Value:
    literal = _literal(value, dtype)
    return Value(literal if lanes == 1 else f"splat ({spell_type(dtype)} {literal})", dtype, lanes, value)


def constants(values: Sequence[Number], dtype: DType) -> Value:
    """A vector with one value for each lane."""
    elements = ", ".join(f"{spell_type(dtype)} {_literal(value, dtype)}" for value in values)
    return Value(f"<{elements}>", dtype, len(values))


@functools.lru_cache(maxsize=1024)
def _positions(*order: int) -> str:
    return str(constants(order, DType.I32))


TRUE = constant(True, DType.BOOL)
BITS = {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}
"""The integer of each size."""


def neutral(combiner: str, dtype: DType) -> Value:
    """What combines with anything to give that. Unlike 0.0, -0.0 leaves the sign of a zero alone."""
    return constant(-0.0 if combiner == "add" and dtype.is_float else primitives.identity(combiner, dtype), dtype)


class Module:
    """Definitions and declarations by symbol. `features` are the target's, as `maths.define` takes them."""

    def __init__(self, features: frozenset[str] = frozenset()) -> None:
        self.features = features
        self.symbols: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.symbols.values()) + "\n"


@dataclass
class BasicBlock:
    label: str
    lines: list[str] = field(default_factory=list)
    terminator: str = "unreachable"


class Variable(NamedTuple):
    address: str
    dtype: DType
    lanes: int


class Function:
    """One function under construction. `annotation` follows each instruction, as `, !dbg !7` would."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.annotation = ""
        self.blocks = [BasicBlock("entry")]
        self.block = self.blocks[0]
        self._count = 0

    def define(self, symbol: str, header: str) -> None:
        """Adds the function to its module; `header` is what stands between `define` and the body."""
        lines = [f"define {header} {{"]
        for block in self.blocks:
            lines += [f"{block.label}:", *(f"  {line}" for line in (*block.lines, block.terminator))]
        self.module.symbols[symbol] = "\n".join([*lines, "}"])

    def do(self, instruction: str) -> None:
        self.block.lines.append(instruction + self.annotation)

    def register(self, instruction: str) -> str:
        self._count += 1
        self.do(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self.register(instruction), dtype, lanes)

    def call(self, symbol: str, returns: str, arguments: Sequence[object], flags: str = "") -> str:
        """Calls `symbol`, declaring it if need be. Each argument prints as a type and a value."""
        if symbol not in self.module.symbols:
            types = [getattr(item, "type", None) or str(item).rpartition(" ")[0] for item in arguments]
            self.module.symbols[symbol] = f"declare {returns} @{symbol}({', '.join(types)})"
        instruction = f"call {flags}{returns} @{symbol}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.register(instruction)
        self.do(instruction)
        return ""

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """An intrinsic that gives the type of its first operand."""
        first = operands[0]
        symbol = f"llvm.{name}.{suffix(first.dtype, first.lanes)}"
        return Value(self.call(symbol, first.type, operands), first.dtype, first.lanes)

    # ---- Lanes ----

    def splat(self, value: Value, lanes: int) -> Value:
        """With each element repeated, to fill so many lanes."""
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return constant(value.known, value.dtype, lanes)
        if value.lanes > 1:
            return self.shuffle(value, None, [lane * value.lanes // lanes for lane in range(lanes)])
        one = self.register(f"insertelement <1 x {value.type}> poison, {value}, i64 0")
        instruction = (
            f"shufflevector <1 x {value.type}> {one}, <1 x {value.type}> poison, <{lanes} x i32> zeroinitializer"
        )
        return self.value(instruction, value.dtype, lanes)

    def lane(self, value: Value, position: int | Value) -> Value:
        if value.lanes == 1:
            return value
        at = constant(position) if isinstance(position, int) else position
        return self.value(f"extractelement {value}, {at}", value.dtype)

    def shuffle(self, first: Value, second: Value | None, order: Sequence[int]) -> Value:
        if len(order) == 1:
            return self.lane(first, order[0])
        other = second or f"{first.type} poison"
        return self.value(f"shufflevector {first}, {other}, {_positions(*order)}", first.dtype, len(order))

    def any(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        bits = self.register(f"bitcast {mask} to i{mask.lanes}")
        return self.value(f"icmp ne i{mask.lanes} {bits}, 0", DType.BOOL)

    # ---- Memory ----

    def allocate(self, type: str, alignment: int = 64) -> str:
        """Stack memory that lasts for the whole call."""
        self._count += 1
        self.blocks[0].lines.insert(0, f"%s{self._count} = alloca {type}, align {alignment}")
        return f"%s{self._count}"

    def variable(self, start: Value) -> Variable:
        variable = Variable(self.allocate(start.type), start.dtype, start.lanes)
        self.set(variable, start)
        return variable

    def get(self, variable: Variable) -> Value:
        type = spell_type(variable.dtype, variable.lanes)
        return self.value(f"load {type}, ptr {variable.address}, align 64", variable.dtype, variable.lanes)

    def set(self, variable: Variable, value: Value) -> None:
        self.do(f"store {self.splat(value, variable.lanes)}, ptr {variable.address}, align 64")

    # ---- Control flow ----

    def new_block(self, name: str) -> BasicBlock:
        self.blocks.append(BasicBlock(f"{name}{len(self.blocks)}"))
        return self.blocks[-1]

    def finish(self, terminator: str) -> None:
        self.block.terminator = terminator + self.annotation

    def jump(self, target: BasicBlock) -> None:
        self.finish(f"br label %{target.label}")

    def branch(self, condition: Value, then: BasicBlock, otherwise: BasicBlock, is_rare: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000000}' if is_rare else ""
        self.finish(f"br {condition}, label %{then.label}, label %{otherwise.label}{weights}")

    @contextlib.contextmanager
    def at(self, block: BasicBlock) -> Iterator[None]:
        """Adds instructions at the end of another block."""
        present, self.block = self.block, block
        yield
        self.block = present

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        then, after = self.new_block("then"), self.new_block("after")
        self.branch(condition, then, after, is_rare)
        self.block = then
        yield
        self.jump(after)
        self.block = after

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int | Value = 1) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, for a positive step."""
        step = constant(step, start.dtype) if isinstance(step, int) else step
        if start.known is not None and stop.known is not None and 0 < stop.known - start.known <= (step.known or 0):
            # The body still gets a block of its own, so that instructions can be added before it.
            once = self.new_block("once")
            self.jump(once)
            self.block = once
            yield start
            return
        counter = self.variable(start)
        body, after = self.new_block("loop"), self.new_block("after")
        self.branch(self.value(f"icmp slt {start}, {stop.ref}", DType.BOOL), body, after)
        self.block = body
        position = self.get(counter)
        yield position
        following = self.value(f"add nsw {position}, {step.ref}", start.dtype)
        self.set(counter, following)
        self.branch(self.value(f"icmp slt {following}, {stop.ref}", DType.BOOL), body, after)
        self.block = after

    @contextlib.contextmanager
    def repeat(self) -> Iterator[list[Value]]:
        """A loop that runs at least once. The body puts in the list whether to go round again."""
        body, after, again = self.new_block("repeat"), self.new_block("after"), list[Value]()
        self.jump(body)
        self.block = body
        yield again
        self.branch(again[0], body, after)
        self.block = after
