"""The code of one core: its loads and stores, and what x86 lacks and LLVM would do slowly or through a library."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kcompile.backends.cpu import machine
from kcompile.backends.cpu.emit import halves
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Module, Value, constant, spell_type, stored
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

_BEATS = {"max": "gt", "min": "lt"}


class Core(Arithmetic):
    def __init__(self, module: Module, processor: machine.Processor) -> None:
        super().__init__(module)
        self.processor = processor
        self.is_x86 = "sse2" in processor.features
        self.tails: dict[Value, int] = {}
        """The masks that are known to hold for the first so many lanes."""
        self.nowhere = self.allocate("[64 x i64]")
        """What a masked access touches instead."""

    def element(self, pointer: str, dtype: DType, offset: Value) -> str:
        """The address of an element, or a vector of them."""
        return self.register(f"getelementptr {spell_type(stored(dtype))}, ptr {pointer}, {offset}")

    def load(self, address: str, dtype: DType, lanes: int = 1) -> Value:
        type = spell_type(stored(dtype), lanes)
        return self.cast(self.value(f"load {type}, ptr {address}, align {dtype.itemsize}", stored(dtype), lanes), dtype)

    def store(self, value: Value, address: str) -> None:
        self.do(f"store {self.cast(value, stored(value.dtype))}, ptr {address}, align {value.dtype.itemsize}")

    def both(self, left: Value | None, right: Value | None) -> Value | None:
        return right if left is None else left if right is None else self.apply("and", left, right)

    def primitive(self, function: str, operands: Sequence[Value], dtype: DType) -> Value:
        if function == "fma":  # Without the instruction, an exact one would be a call for each lane.
            lanes = max(operand.lanes for operand in operands)
            return self.intrinsic("fmuladd", *(self.splat(operand, lanes) for operand in operands))
        # LLVM fuses a product with a sum only if both allow it, and only accumulating sums do.
        may_fuse = function == "mul" and dtype.is_float
        return self.binary("fmul contract", *operands) if may_fuse else super().primitive(function, operands, dtype)

    def apply(self, function: str, *given: Value | Number) -> Value:
        if function in _BEATS and self.is_x86:
            left, right = given
            if isinstance(left, Value) and isinstance(right, Value) and left.dtype.is_float:
                if left.known is None and right.known is None:
                    return self._extreme(_BEATS[function], left, right)
        return super().apply(function, *given)

    def _extreme(self, beats: str, left: Value, right: Value) -> Value:
        """x86's own keeps a NaN on one side only."""
        return self._nan_where(self.apply("ne", right, right), self.select(self.apply(beats, right, left), right, left))

    def _nan_where(self, condition: Value, value: Value) -> Value:
        """Setting every bit makes a NaN; a choice would be a branch."""
        bits = DType.I32 if value.dtype is DType.F32 else DType.I64
        filled = self.apply("or", self.bitcast(value, bits), self.convert("sext", condition, bits))
        return self.bitcast(filled, value.dtype)

    def across_lanes(self, combiner: str, value: Value, left: int = 1) -> Value:
        """One test for NaN, beside the tree, takes half the wait of one at each level."""
        is_extreme = combiner in _BEATS and value.dtype in (DType.F32, DType.F64)
        if not (self.is_x86 and is_extreme and left == 1 < value.lanes):
            return super().across_lanes(combiner, value, left)
        has_nan = self.any(self.apply("ne", value, value))
        while (half := value.lanes // 2) > 0:
            low, high = (self.shuffle(value, None, range(start, start + half)) for start in (0, half))
            value = self.select(self.apply(_BEATS[combiner], high, low), high, low)
        return self._nan_where(has_nan, value)

    def cast(self, value: Value, dtype: DType) -> Value:
        """Before AVX-512, only 32-bit integers convert to and from floats in vectors. Most 64-bit ones fit."""
        plain = super().cast
        if self.is_x86 and not self.processor.has_masks and value.lanes > 2:
            if dtype is DType.I64 and value.dtype in (DType.F32, DType.F64):
                fits = self.apply("lt", self.apply("abs", value), 2.0**31 - 128)
                return self._through_i32(value, dtype, self.apply("not", fits), plain)
            if value.dtype is DType.I64 and dtype in (DType.F32, DType.F64):
                is_wide = self.apply("ne", self.binary("lshr", self.apply("add", value, 1 << 31), 32), 0)
                return self._through_i32(value, dtype, is_wide, plain)
        return plain(value, dtype)

    def _through_i32(self, value: Value, dtype: DType, is_wide: Value, cast: Callable[[Value, DType], Value]) -> Value:
        result = self.variable(constant(0, dtype, value.lanes))
        self.set(result, cast(cast(value, DType.I32), dtype))
        # A loop over the lanes, which LLVM can neither lengthen the kernel with nor run in advance.
        with self.when(self.any(is_wide), is_rare=True), self.loop(constant(0), constant(value.lanes)) as lane:
            converted = cast(self.lane(value, lane), dtype)
            self.set(result, self.value(f"insertelement {self.get(result)}, {converted}, {lane}", dtype, value.lanes))
        return self.get(result)

    def _widen_half(self, value: Value) -> Value:
        is_native = value.dtype is DType.BF16 or halves.are_native(self.processor.features)
        return super()._widen_half(value) if is_native else halves.widen(self, value)

    def _round_to_half(self, value: Value, dtype: DType) -> Value:
        is_native = dtype is DType.BF16 or halves.are_native(self.processor.features)
        return super()._round_to_half(value, dtype) if is_native else halves.narrow(self, value)
