"""The scalar functions that kernels are made of, and the combiners that accumulate.

Operands share one dtype, but for the condition of `select`. f16 and bf16 are storage types: compute in f32 and `cast`
back, which is what rounds after each op. Every function is total: an integer divided by zero gives some value (a
`loops.check` raises the error), integers wrap, and a float cast to an integer type never gives poison.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

FLOATS = frozenset({DType.F32, DType.F64})
INTEGERS = frozenset({DType.U8, DType.I8, DType.I16, DType.I32, DType.I64})
BITS = INTEGERS | {DType.BOOL}
NUMBERS = FLOATS | INTEGERS
ORDERED = NUMBERS | {DType.BOOL}
STORABLE = ORDERED | {DType.F16, DType.BF16}


class Primitive(NamedTuple):
    arity: int
    dtypes: frozenset[DType]
    cost: int = 1
    """About how many simple instructions it takes."""
    compares: bool = False


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


MATHS = {
    **_each("exp exp2", Primitive(1, FLOATS, 12)),
    **_each("expm1 log log2 log10 log1p sin cos tanh erf", Primitive(1, FLOATS, 20)),
    **_each("tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma", Primitive(1, FLOATS, 40)),
    **_each("atan2 pow fmod hypot", Primitive(2, FLOATS, 50)),
}
"""The functions that come from a maths library."""

PRIMITIVES = {
    # On bool, add and max are `or`; mul and min are `and`. max and min propagate NaN.
    **_each("add mul max min", Primitive(2, ORDERED)),
    "sub": Primitive(2, NUMBERS),
    **_each("neg abs", Primitive(1, NUMBERS)),
    "div": Primitive(2, FLOATS, 5),
    "sqrt": Primitive(1, FLOATS, 6),
    "fma": Primitive(3, FLOATS),
    "copysign": Primitive(2, FLOATS),
    # round goes to the even neighbour on a tie.
    **_each("floor ceil trunc round", Primitive(1, FLOATS)),
    # floordiv and mod round down, as Python does; truncdiv and rem round towards zero, as C does.
    **_each("floordiv mod truncdiv rem", Primitive(2, INTEGERS, 6)),
    **_each("and or xor", Primitive(2, BITS)),
    "not": Primitive(1, BITS),
    # A count outside the width gives 0, or the sign for shr, as in torch.
    **_each("shl shr", Primitive(2, INTEGERS)),
    # Only ne holds for a NaN.
    **_each("eq ne lt le gt ge", Primitive(2, ORDERED, compares=True)),
    "select": Primitive(3, STORABLE),
    **_each("cast bitcast", Primitive(1, STORABLE)),
    **MATHS,
}

COMBINERS = ("add", "mul", "max", "min")
"""What folds, scans and results accumulate with. A result may also `set`: overwrite."""


def identity(combiner: str, dtype: DType) -> Number:
    """The value that `combiner` leaves any other unchanged with."""
    low, high = dtype.limits
    value = {"add": 0, "mul": 1, "max": low, "min": high}[combiner]
    return float(value) if dtype.is_float else bool(value) if dtype is DType.BOOL else value


def complaint(function: str, operands: Sequence[DType], result: DType) -> str | None:
    """Why `function` cannot take these operands and give this result, or None."""
    if function not in PRIMITIVES:
        return f"unknown function '{function}'"
    primitive = PRIMITIVES[function]
    if len(operands) != primitive.arity:
        return f"{function} takes {primitive.arity} operands, not {len(operands)}"
    if function == "select":
        if operands[0] is not DType.BOOL:
            return "the condition of select must be a bool"
        operands = operands[1:]
    if len(set(operands)) > 1:
        return f"the operands of {function} must share one dtype, not {', '.join(operands)}"
    if operands[0] not in primitive.dtypes:
        return f"{function} is not defined on {operands[0]}"
    if function == "cast":
        fits = result in STORABLE
    elif function == "bitcast":
        fits = result in STORABLE and result.itemsize == operands[0].itemsize and DType.BOOL not in (result, *operands)
    else:
        fits = result is (DType.BOOL if primitive.compares else operands[0])
    return None if fits else f"{function} of {operands[0]} cannot give {result}"
