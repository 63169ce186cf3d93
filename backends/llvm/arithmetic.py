"""The primitives, casts, combiners and size expressions of the IR as LLVM instructions, on scalars or vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from kcompile.backends.llvm import maths
from kcompile.backends.llvm.function import TRUE, Function, Value, constant, spell_type, vector
from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import Atom, Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

# (on floats, on signed integers, on unsigned integers and bool)
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
}
_INTRINSICS = {name: name for name in ("sqrt", "fma", "copysign", "floor", "ceil", "trunc")} | {"round": "roundeven"}
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Arithmetic(Function):
    """A function that can compute. Scalar operands are spread over the lanes of vector ones."""

    def apply(self, function: str, *given: Value | Number) -> Value:
        """One of `primitives.PRIMITIVES` other than the casts. A Python number takes the dtype of its neighbours."""
        values = [operand for operand in given if isinstance(operand, Value)]
        dtype, lanes = values[-1].dtype, max(value.lanes for value in values)
        if function == "select":
            assert isinstance(given[0], Value)
            return self.select(given[0], *(self._operand(choice, dtype, lanes) for choice in given[1:]))
        operands = [self._operand(operand, dtype, lanes) for operand in given]
        function = _ON_BOOL.get(function, function) if dtype is DType.BOOL else function
        if function in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[function][0 if dtype.is_float else 1 if dtype.is_signed else 2]
            return self.binary(instruction, *operands)
        if function in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[function], *operands)
        if function in primitives.MATHS:
            return self.maths(function, *operands)
        return _COMPOSITES[function](self, *operands)

    def _operand(self, operand: Value | Number, dtype: DType, lanes: int) -> Value:
        return self.splat(operand, lanes) if isinstance(operand, Value) else constant(operand, dtype, lanes)

    def binary(self, instruction: str, left: Value, right: Value | Number) -> Value:
        lanes = max(left.lanes, right.lanes if isinstance(right, Value) else 1)
        left, right = self.splat(left, lanes), self._operand(right, left.dtype, lanes)
        dtype = DType.BOOL if "cmp" in instruction else left.dtype
        return self.value(f"{instruction} {left}, {right.ref}", dtype, lanes)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        lanes = max(condition.lanes, then.lanes, otherwise.lanes)
        choices = f"{self.splat(then, lanes)}, {self.splat(otherwise, lanes)}"
        condition = condition if condition.lanes == 1 else self.splat(condition, lanes)
        return self.value(f"select {condition}, {choices}", then.dtype, lanes)

    def all_of(self, *conditions: Value) -> Value:
        result = TRUE
        for condition in dict.fromkeys(conditions):
            result = condition if result.known else result if condition.known else self.binary("and", result, condition)
        return result

    def primitive(self, function: str, operands: Sequence[Value], dtype: DType) -> Value:
        """What `loops.apply` does."""
        if function in ("cast", "bitcast"):
            return (self.cast if function == "cast" else self.bitcast)(operands[0], dtype)
        return self.apply(function, *operands)

    def bounded(self, mode: str, value: Value, size: Value) -> Value:
        """The index of `loops.bound`, before any check."""
        if mode == "clamp":
            return self.apply("max", self.apply("min", value, self.apply("sub", size, 1)), 0)
        return (
            self.apply("add", value, self.apply("and", self.binary("ashr", value, 63), size))
            if mode == "wrap"
            else value
        )

    def maths(self, function: str, *operands: Value) -> Value:
        first = operands[0]
        symbol, definitions = maths.define(function, first.dtype.value, first.lanes, self.module.features)
        self.module.symbols.update(definitions)
        return Value(self.call(symbol, first.type, operands), first.dtype, first.lanes)

    def convert(self, instruction: str, value: Value, dtype: DType) -> Value:
        return self.value(f"{instruction} {value} to {spell_type(dtype, value.lanes)}", dtype, value.lanes)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if spell_type(dtype) == spell_type(value.dtype):
            return Value(value.ref, dtype, value.lanes)
        return self.convert("bitcast", value, dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if source is dtype:
            return value
        if source.is_half:
            return self.cast(self._widen_half(value), dtype)
        if dtype.is_half:
            return self._round_to_half(self.cast(value, DType.F32), dtype)
        if dtype is DType.BOOL:
            return self.apply("ne", value, 0)
        if dtype.is_float and source.is_float:
            return self.convert("fpext" if dtype is DType.F64 else "fptrunc", value, dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", value, dtype)
        if source.is_float:
            # Out of range, this is whatever the hardware gives, as in eager. Unfrozen it would delete bounds checks.
            whole = self.convert("fptosi", value, DType.I64 if dtype is DType.I64 else DType.I32)
            return self.cast(self.value(f"freeze {whole}", whole.dtype, whole.lanes), dtype)
        if source is DType.BOOL or dtype.itemsize > source.itemsize:
            return self.convert("sext" if source.is_signed else "zext", value, dtype)
        return self.convert("trunc", value, dtype) if dtype.itemsize < source.itemsize else self.bitcast(value, dtype)

    def _widen_half(self, value: Value) -> Value:
        if value.dtype is DType.BF16:
            return self.bitcast(self.binary("shl", self.convert("zext", value, DType.I32), 16), DType.F32)
        half = vector("half", value.lanes)
        bits = self.register(f"bitcast {value} to {half}")
        return self.value(f"fpext {half} {bits} to {spell_type(DType.F32, value.lanes)}", DType.F32, value.lanes)

    def _round_to_half(self, value: Value, dtype: DType) -> Value:
        if dtype is DType.F16:
            half = vector("half", value.lanes)
            rounded = self.register(f"fptrunc {value} to {half}")
            return self.value(f"bitcast {half} {rounded} to {spell_type(dtype, value.lanes)}", dtype, value.lanes)
        bits = self.bitcast(value, DType.I32)
        to_even = self.apply("add", self.apply("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
        nearest = self.apply("select", self.apply("ne", value, value), 0x7FC00000, self.apply("add", bits, to_even))
        return self.convert("trunc", self.binary("lshr", nearest, 16), dtype)

    def combine(self, combiner: str, total: Value, value: Value) -> Value:
        """`total` after taking in `value`."""
        if combiner == "set":
            return value
        if total.dtype.is_half:
            wide = self.apply(combiner, self.cast(total, DType.F32), self.cast(value, DType.F32))
            return self.cast(wide, total.dtype)
        return self.apply(combiner, total, self.cast(value, total.dtype))

    def across_lanes(self, combiner: str, value: Value, left: int = 1) -> Value:
        """Combines a power of two of lanes, in a tree, until so many are left."""
        while value.lanes > left:
            half = value.lanes // 2
            low, high = (self.shuffle(value, None, range(start, start + half)) for start in (0, half))
            value = self.combine(combiner, low, high)
        return value

    def size(self, size: Size, leaf: Callable[[Atom], Value], dtype: DType = DType.I64) -> Value:
        """Evaluates `size`; `leaf` gives the value of each symbol and slot."""
        if isinstance(size, int):
            return constant(size, dtype)
        values = {atom: self._atom(atom, leaf, dtype) for atom in sizes.factors(size)}
        parts = []
        for monomial, coefficient in size.terms.items():
            factors = [values[atom] for atom in monomial]
            factors += [constant(coefficient, dtype)] if coefficient != 1 or not factors else []
            parts.append(functools.reduce(functools.partial(self.binary, "mul"), factors))
        return functools.reduce(functools.partial(self.binary, "add"), sorted(parts, key=lambda part: part.lanes))

    def _atom(self, atom: Atom, leaf: Callable[[Atom], Value], dtype: DType) -> Value:
        if not atom.operands:
            return leaf(atom)
        left, right = (self.size(operand, leaf, dtype) for operand in atom.operands)
        if isinstance(atom, sizes.Min | sizes.Max):
            return self.apply(atom.keyword, left, right)
        # A symbolic divisor is 0 only around an empty loop, but the division may have been hoisted out of it.
        divisor = right if right.known is not None else self.apply("max", right, 1)
        if sizes.non_negative(atom.operands[0]):
            return self.binary("udiv" if isinstance(atom, sizes.FloorDiv) else "urem", left, divisor)
        return self.apply("floordiv" if isinstance(atom, sizes.FloorDiv) else "mod", left, divisor)


def _negate(code: Arithmetic, value: Value) -> Value:
    if value.dtype.is_float:
        return code.value(f"fneg {value}", value.dtype, value.lanes)
    return code.apply("sub", 0, value)


def _absolute(code: Arithmetic, value: Value) -> Value:
    if value.dtype.is_float:
        return code.intrinsic("fabs", value)
    return code.apply("max", value, _negate(code, value)) if value.dtype.is_signed else value


def _invert(code: Arithmetic, value: Value) -> Value:
    return code.apply("xor", value, True if value.dtype is DType.BOOL else -1)


def _extreme(name: str, beats: str, code: Arithmetic, left: Value, right: Value) -> Value:
    if not left.dtype.is_float:
        return code.intrinsic(("s" if left.dtype.is_signed else "u") + name, left, right)
    if left.known is not None and left.known == left.known:
        left, right = right, left
    # A NaN on the left loses no comparison, so it stays.
    chosen = code.select(code.apply(beats, right, left), right, left)
    if right.known is not None and right.known == right.known:
        return chosen
    return code.select(code.apply("ne", right, right), right, chosen)


def _divide(name: str, code: Arithmetic, left: Value, right: Value) -> Value:
    wants_quotient, rounds_down = name.endswith("div"), name in ("floordiv", "mod")
    known = None if right.known is None else int(right.known)
    if not left.dtype.is_signed:
        return code.binary("udiv" if wants_quotient else "urem", left, right if known else code.apply("max", right, 1))
    if rounds_down and known is not None and known > 0 and known.bit_count() == 1:
        return (
            code.binary("ashr", left, known.bit_length() - 1) if wants_quotient else code.apply("and", left, known - 1)
        )
    divisor = right
    if known in (None, 0, -1):
        # The hardware traps on 0, and on -1 under the least integer.
        divisor = code.apply("select", code.binary("icmp ult", code.apply("add", right, 1), 2), 1, right)
    quotient = code.binary("sdiv", left, divisor)
    remainder = code.apply("sub", left, code.apply("mul", quotient, divisor))
    if rounds_down:
        signs_differ = code.apply("lt", code.apply("xor", remainder, divisor), 0)
        overshot = code.apply("and", signs_differ, code.apply("ne", remainder, 0))
        quotient = code.apply("sub", quotient, code.cast(overshot, left.dtype))
        remainder = code.select(overshot, code.apply("add", remainder, divisor), remainder)
    if wants_quotient and divisor is not right:
        return code.select(code.apply("eq", right, -1), _negate(code, left), quotient)
    return quotient if wants_quotient else remainder


def _shift(name: str, code: Arithmetic, value: Value, count: Value) -> Value:
    width = 8 * value.dtype.itemsize
    fits = code.binary("icmp ult", count, width)
    count = code.apply("select", fits, count, width - 1)
    if name == "shr" and value.dtype.is_signed:
        return code.binary("ashr", value, count)
    return code.apply("select", fits, code.binary("shl" if name == "shl" else "lshr", value, count), 0)


_COMPOSITES: dict[str, Callable[..., Value]] = {
    "neg": _negate,
    "abs": _absolute,
    "not": _invert,
    "max": functools.partial(_extreme, "max", "gt"),
    "min": functools.partial(_extreme, "min", "lt"),
    **{name: functools.partial(_divide, name) for name in ("floordiv", "mod", "truncdiv", "rem")},
    **{name: functools.partial(_shift, name) for name in ("shl", "shr")},
}
