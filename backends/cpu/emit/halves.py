"""f16 conversions in integer arithmetic, for x86 without F16C, where LLVM would call a library that torch lacks."""

from __future__ import annotations

from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import Value
from kcompile.dialects.types import DType

# f32 has 13 more bits of fraction, and its exponent's bias is 112 more.
_EXTRA_BITS, _EXTRA_BIAS = 13, 112
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
# The bits of 65536.0, of 2 ** -14 and of 0.5.
_TOO_LARGE, _LEAST_NORMAL, _ONE_HALF = 0x47800000, 0x38800000, 0x3F000000


def are_native(features: frozenset[str]) -> bool:
    return "f16c" in features or "sse2" not in features


def widen(code: Arithmetic, value: Value) -> Value:
    bits = code.convert("zext", value, DType.I32)
    magnitude = code.apply("and", bits, 0x7FFF)
    shifted = code.bitcast(code.binary("shl", magnitude, _EXTRA_BITS), DType.F32)
    finite = code.bitcast(code.apply("mul", shifted, 2.0**_EXTRA_BIAS), DType.I32)
    special = code.apply("ge", magnitude, _HALF_INFINITY)
    unsigned = code.select(special, code.apply("or", finite, _INFINITY), finite)
    return code.bitcast(
        code.apply("or", unsigned, code.binary("shl", code.apply("xor", bits, magnitude), 16)), DType.F32
    )


def narrow(code: Arithmetic, value: Value) -> Value:
    magnitude = code.apply("abs", value)
    bits = code.bitcast(magnitude, DType.I32)
    # The last place of 0.5 is that of a subnormal f16, so this addition does the rounding.
    subnormal = code.apply("sub", code.bitcast(code.apply("add", magnitude, 0.5), DType.I32), _ONE_HALF)
    is_odd = code.apply("and", code.binary("lshr", bits, _EXTRA_BITS), 1)
    rebased = code.apply("add", bits, (1 << _EXTRA_BITS - 1) - 1 - (_EXTRA_BIAS << 23))
    rounded = code.binary("lshr", code.apply("add", rebased, is_odd), _EXTRA_BITS)
    rounded = code.select(code.apply("lt", bits, _LEAST_NORMAL), subnormal, rounded)
    rounded = code.apply("select", code.apply("ge", bits, _TOO_LARGE), _HALF_INFINITY, rounded)
    rounded = code.apply("select", code.apply("gt", bits, _INFINITY), _HALF_NAN, rounded)
    sign = code.apply("and", code.binary("lshr", code.bitcast(value, DType.I32), 16), 0x8000)
    return code.convert("trunc", code.apply("or", rounded, sign), DType.F16)
