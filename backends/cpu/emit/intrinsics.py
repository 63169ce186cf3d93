"""Where an x86 processor lacks an instruction, and LLVM's way round it is slow or needs a library."""

from __future__ import annotations

from collections.abc import Callable

from kcompile.backends.cpu import machine
from kcompile.backends.cpu.emit import halves
from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Module, Value, constant
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType


class ProcessorArithmetic(Arithmetic):
    def __init__(self, module: Module, processor: machine.Processor) -> None:
        super().__init__(module)
        self.processor = processor
        self.is_x86 = "sse2" in processor.features

    def apply(self, function: str, *given: Value | Number) -> Value:
        if function in ("max", "min") and self.is_x86:
            left, right = given
            if isinstance(left, Value) and isinstance(right, Value) and left.dtype.is_float:
                if left.known is None and right.known is None:
                    return self._extreme("gt" if function == "max" else "lt", left, right)
        return super().apply(function, *given)

    def _extreme(self, beats: str, left: Value, right: Value) -> Value:
        """x86's own keeps a NaN on one side only. Setting every bit makes the other's; a choice would be a branch."""
        bits = DType.I32 if left.dtype is DType.F32 else DType.I64
        chosen = self.bitcast(self.select(self.apply(beats, right, left), right, left), bits)
        return self.bitcast(
            self.apply("or", chosen, self.convert("sext", self.apply("ne", right, right), bits)), left.dtype
        )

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
