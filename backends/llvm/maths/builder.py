"""A small language for numerical routines: Python expressions over `Value`s write LLVM IR.

A routine is written once, without knowing its number of lanes. No instruction carries a fast-math flag, so each
rounds exactly as written.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kcompile.backends.llvm.function import BasicBlock, Function, Module

Operand: TypeAlias = "Value | float"

_FLOAT_NAMES = {"f32": "float", "f64": "double"}
# Leaving the slow paths unoptimised saves about 6 of the 27 ms that LLVM spends on a kernel with a sine.
_COLD = "cold noinline optnone"


def type_text(dtype: str, lanes: int) -> str:
    element = _FLOAT_NAMES.get(dtype, dtype)
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"v{lanes}{dtype}"


def rounded(number: float, dtype: str) -> float:
    return struct.unpack("f", struct.pack("f", number))[0] if dtype == "f32" else float(number)


def define(
    module: Module, name: str, routine: Callable[..., Value], dtypes: Sequence[str], lanes: int, attributes: str
) -> str:
    """Adds the routine to the module, unless it is there. Returns its symbol."""
    symbol = f"kcompile_{name}_{mangled(dtypes[0], lanes)}"
    if symbol not in module.symbols:
        function = Routine(module)
        parameters = [Value(function, f"%x{position}", dtype, lanes) for position, dtype in enumerate(dtypes)]
        function.finish(f"ret {(result := routine(*parameters))}")
        signature = f"{result.type} @{symbol}({', '.join(map(str, parameters))})"
        function.define(symbol, f"internal {signature} {attributes} nounwind willreturn memory(none)")
    return symbol


class Routine(Function):
    """A function whose values have operators, and may be of any of LLVM's types."""

    def emit(self, instruction: str, dtype: str, lanes: int) -> Value:
        return Value(self, self.register(instruction), dtype, lanes)

    def leave(self, terminator: str, following: BasicBlock) -> None:
        self.finish(terminator)
        self.blocks.sort(key=lambda block: block is following)
        self.block = following

    def constant(self, number: float, dtype: str, lanes: int) -> Value:
        text = f"0x{struct.pack('>d', rounded(number, dtype)).hex()}" if dtype in _FLOAT_NAMES else f"{number:d}"
        return Value(self, text if lanes == 1 else f"splat ({type_text(dtype, 1)} {text})", dtype, lanes)

    def invoke(self, symbol: str, dtype: str, lanes: int, operands: Sequence[Value]) -> Value:
        return Value(self, self.call(symbol, type_text(dtype, lanes), operands), dtype, lanes)


def _arithmetic(on_floats: str, on_integers: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        opcode = on_floats if self.is_float else on_integers
        return self.function.emit(f"{opcode} {left}, {right.name}", self.dtype, self.lanes)

    return operator


def _comparison(on_floats: str, on_integers: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        opcode = f"fcmp {on_floats}" if self.is_float else f"icmp {on_integers}"
        return self.function.emit(f"{opcode} {self}, {self.like(other).name}", "i1", self.lanes)

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or vector of floats or signed integers. A comparison with NaN is false."""

    function: Routine
    name: str
    dtype: str
    lanes: int

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __rtruediv__ = _arithmetic("fdiv", "sdiv", reflected=True)
    __and__ = _arithmetic("and", "and")
    __or__ = _arithmetic("or", "or")
    __xor__ = _arithmetic("xor", "xor")
    __lshift__ = _arithmetic("shl", "shl")
    __rshift__ = _arithmetic("ashr", "ashr")
    __lt__ = _comparison("olt", "slt")
    __le__ = _comparison("ole", "sle")
    __gt__ = _comparison("ogt", "sgt")
    __ge__ = _comparison("oge", "sge")
    equals = _comparison("oeq", "eq")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> Value:
        return self.function.emit(f"fneg {self}", self.dtype, self.lanes)

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.apply("fabs")

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOAT_NAMES

    @property
    def width(self) -> int:
        return int(self.dtype[1:])

    def like(self, operand: Operand) -> Value:
        """The operand as a value; a number takes this value's type."""
        return operand if isinstance(operand, Value) else self.function.constant(operand, self.dtype, self.lanes)

    def apply(self, intrinsic: str, *others: Operand) -> Value:
        symbol = f"llvm.{intrinsic}.{mangled(self.dtype, self.lanes)}"
        return self.function.invoke(symbol, self.dtype, self.lanes, [self, *map(self.like, others)])

    def cast(self, opcode: str, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        return self.function.emit(f"{opcode} {self} to {type_text(dtype, self.lanes)}", dtype, self.lanes)

    def bits(self) -> Value:
        return self.cast("bitcast", f"i{self.width}")

    def as_float(self) -> Value:
        return self.cast("bitcast", f"f{self.width}")

    def lane(self, index: Value) -> Value:
        return self.function.emit(f"extractelement {self}, {index}", self.dtype, 1)

    def with_lane(self, index: Value, element: Value) -> Value:
        return self.function.emit(f"insertelement {self}, {element}, {index}", self.dtype, self.lanes)

    def shuffled(self, other: Value, picks: Sequence[int]) -> Value:
        mask = f"{type_text('i32', len(picks))} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.function.emit(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value), "one of the two must give the type"
    instruction = f"select {condition}, {model.like(if_true)}, {model.like(if_false)}"
    return model.function.emit(instruction, model.dtype, model.lanes)


def repeat(
    condition: Callable[..., Value], step: Callable[..., Sequence[Value]], initial: Sequence[Value]
) -> list[Value]:
    """`while condition(*state): state = step(*state)`, for a scalar condition."""
    function = initial[0].function
    before, (test, body, after) = function.block.label, map(function.new_block, ("test", "body", "after"))
    function.leave(f"br label %{test.label}", test)
    state = [function.emit(f"phi {v.type} [{v.name}, %{before}]", v.dtype, v.lanes) for v in initial]
    function.leave(f"br {condition(*state)}, label %{body.label}, label %{after.label}", body)
    for line, value in enumerate(step(*state)):
        test.lines[line] += f", [{value.name}, %{function.block.label}]"
    function.leave(f"br label %{test.label}", after)
    return state


def when_any(mask: Value, unusual: Callable[[], Sequence[Value]], usual: Sequence[Value]) -> list[Value]:
    """`unusual()` if any lane of the mask is set, and otherwise `usual`."""
    function, lanes = mask.function, mask.lanes
    needed = mask if lanes == 1 else function.invoke(f"llvm.vector.reduce.or.v{lanes}i1", "i1", 1, [mask])
    before, slow, after = function.block.label, function.new_block("slow"), function.new_block("after")
    weights = '!prof !{!"branch_weights", i32 1, i32 9999}'
    function.leave(f"br {needed}, label %{slow.label}, label %{after.label}, {weights}", slow)
    others, last = unusual(), function.block.label
    function.leave(f"br label %{after.label}", after)
    return [
        function.emit(f"phi {one.type} [{one.name}, %{before}], [{other.name}, %{last}]", one.dtype, one.lanes)
        for one, other in zip(usual, others, strict=True)
    ]


def rarely(mask: Value, routine: Callable[..., Value], operands: Sequence[Value], otherwise: Value) -> Value:
    """`select(mask, routine(*operands), otherwise)`, for a slow scalar routine that few calls need.

    The routine stays out of line, and is given zeros in place of the lanes that do not need it.
    """
    function, dtype, lanes = mask.function, otherwise.dtype, mask.lanes
    module, name, dtypes = function.module, routine.__name__.strip("_"), [operand.dtype for operand in operands]
    scalar = define(module, name, routine, dtypes, 1, _COLD)

    def on_each_lane(*vectors: Value) -> Value:
        inner = vectors[0].function

        def step(index: Value, result: Value) -> tuple[Value, Value]:
            element = inner.invoke(scalar, dtype, 1, [vector.lane(index) for vector in vectors])
            return index + 1, result.with_lane(index, element)

        return repeat(lambda index, _: index < lanes, step, [inner.constant(0, "i32", 1), vectors[0]])[1]

    def patched() -> list[Value]:
        symbol = define(module, name, on_each_lane, dtypes, lanes, _COLD)
        return [
            select(mask, function.invoke(symbol, dtype, lanes, [select(mask, x, 0.0) for x in operands]), otherwise)
        ]

    return when_any(mask, patched, [otherwise])[0]
