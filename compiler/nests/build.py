"""The constructors of scalar nodes. Each simplifies where the result is exactly the same, NaN and -0.0 included."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType, dtype_of, type_of
from kcompile.nests.scalars import (
    FALSE,
    TRUE,
    Apply,
    Bound,
    Carried,
    Check,
    Constant,
    Coordinate,
    Final,
    Fold,
    HostNumber,
    Index,
    Node,
    NonNegative,
    Read,
    Scan,
    Var,
    While,
    bounds_in,
)

_FOLDABLE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}
# Index arithmetic is reasoned about as exact, so it takes only coefficients that leave 64 bits far from overflow.
_LARGEST_COEFFICIENT = 1 << 24


def _round(value: float, dtype: DType) -> float:
    if dtype is DType.F64 or not math.isfinite(value):
        return value
    try:
        (value,) = struct.unpack("f", struct.pack("f", value))
        if dtype is DType.F16:
            (value,) = struct.unpack("e", struct.pack("e", value))
    except OverflowError:
        return math.copysign(math.inf, value)
    if dtype is DType.BF16:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        (value,) = struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))
    return value


def constant(value: Number, dtype: DType) -> Constant:
    """`value` in `dtype`: floats round, integers wrap."""
    if dtype is DType.BOOL:
        value = bool(value)
    elif dtype.is_float:
        value = _round(float(value), dtype)
    else:
        low, high = dtype.limits
        value = int((int(value) - low) % (high - low + 1) + low)
    # The spelling tells -0.0 from 0.0, which compare equal.
    return Constant.interned(dtype, (), value=math.nan if value != value else value, spelling=repr(value))


def host_number(value: SSAValue) -> Node:
    return HostNumber.interned(dtype_of(value), (), value=value)


def index(size: Size) -> Node:
    """A size expression as an i64."""
    if isinstance(size, int):
        return constant(size, DType.I64)
    return Index.interned(DType.I64, bounds_in(size), size=size)


def non_negative(size: Size) -> Node:
    """Whether `size >= 0`."""
    if sizes.non_negative(size):
        return TRUE
    if sizes.non_negative(-size - 1):
        return FALSE
    return NonNegative.interned(DType.BOOL, bounds_in(size), size=size)


def in_range(at: Size, limit: Size) -> Node:
    """Whether `0 <= at < limit`: the mask that makes a read at `at` safe."""
    return non_negative(at) & non_negative(limit - 1 - at)


def as_size(node: Node) -> Size | None:
    """The size expression that `node` is the value of, if it is one."""
    if isinstance(node, Index):
        return node.size
    if isinstance(node, Constant) and node.dtype is DType.I64:
        return int(node.value)
    return None


def read(tensor: SSAValue, coordinates: Sequence[Size], mask: Node = TRUE) -> Node:
    """An element of `tensor`. Where `mask` is false the coordinates may be out of range, and the value is arbitrary."""
    type = type_of(tensor)
    if mask is FALSE:
        return constant(0, type.dtype)
    at = tuple(coordinates)
    if mask is not TRUE and all(map(sizes.within, at, type.shape)):
        mask = TRUE
    return Read.interned(type.dtype, (*bounds_in(*at), mask), tensor=tensor, coordinates=at, mask=mask)


def bound(value: Node, size: Size, mode: str = "raise", mask: Node = TRUE) -> Size:
    """An integer node as a coordinate below `size`; `loops.bound` lists the modes."""
    if mask is FALSE:
        return 0
    value = cast(value, DType.I64)
    known = as_size(value)
    if known is not None and sizes.within(known, size):
        return known
    if known is not None and mode == "wrap" and sizes.within(known + size, size):
        return known + size
    return Coordinate(Bound.interned(DType.I64, (value, mask), value=value, size=size, mode=mode, mask=mask))


def check(value: Node, holds: Node, error: str, message: str, first: Node | int = 0, second: Node | int = 0) -> Node:
    """`value`, after raising `error` unless `holds`. `{0}` and `{1}` in the message show two integers."""
    if holds is TRUE:
        return value
    shown = (cast(item, DType.I64) if isinstance(item, Node) else index(item) for item in (first, second))
    return Check.interned(value.dtype, (value, holds, *shown), error=error, message=message)


def fold(combiner: str, variable: Var, value: Node, start: Size = 0, stop: Size | None = None) -> Node:
    """Combines `value` over `variable`. Limits, if given, must lie between 0 and the variable's extent."""
    stop = variable.extent if stop is None else stop
    if stop - start == 0:
        return constant(primitives.identity(combiner, value.dtype), value.dtype)
    assert value.dtype in primitives.ORDERED, f"cannot accumulate in {value.dtype}"
    operands = (*bounds_in(start, stop), value)
    return Fold.interned(
        value.dtype, operands, combiner=combiner, variable=variable, value=value, start=start, stop=stop
    )


def scan(combiner: str, variable: Var, value: Node) -> Node:
    """Combines `value` over the values of `variable` up to the present one."""
    return Scan.interned(value.dtype, (value,), combiner=combiner, variable=variable, value=value)


def repeat(carried: Sequence[Carried], starts: Sequence[Node], condition: Node, nexts: Sequence[Node]) -> list[Node]:
    """The final values of a while loop. `nexts` are computed once more than they are taken: mask what they read."""
    fields = {"carried": tuple(carried), "starts": tuple(starts), "condition": condition, "nexts": tuple(nexts)}
    loop = While.interned(DType.BOOL, (*starts, condition, *nexts), **fields)
    return [final(loop, position) for position in range(len(carried))]


def final(loop: While, position: int) -> Node:
    return Final.interned(loop.carried[position].dtype, (loop,), loop=loop, position=position)


def select(condition: Node, then: Node | Number, otherwise: Node | Number) -> Node:
    return apply("select", condition, then, otherwise)


def _holds_exactly(wide: DType, narrow: DType) -> bool:
    if narrow is DType.BOOL or wide is narrow:
        return True
    if wide.is_float or narrow.is_float:
        return wide.is_float and wide.itemsize > narrow.itemsize
    return wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1]


def cast(value: Node, dtype: DType) -> Node:
    """`value` converted as `Tensor.to` does."""
    if value.dtype is dtype:
        return value
    if isinstance(value, Constant) and (dtype.is_float or not value.dtype.is_float):
        return constant(value.value, dtype)
    if isinstance(value, Apply) and value.function == "cast":
        (source,) = value.operands
        same_kind = source.dtype.is_float == value.dtype.is_float or dtype.is_float
        if _holds_exactly(value.dtype, source.dtype) and (same_kind or dtype is source.dtype):
            return cast(source, dtype)
    return Apply.interned(dtype, (value,), function="cast")


def bitcast(value: Node, dtype: DType) -> Node:
    return value if value.dtype is dtype else Apply.interned(dtype, (value,), function="bitcast")


def apply(function: str, *operands: Node | Number) -> Node:
    """One of `primitives.PRIMITIVES` other than the casts. Python numbers take the dtype of the nodes beside them."""
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Node))
    nodes = tuple(operand if isinstance(operand, Node) else constant(operand, dtype) for operand in operands)
    if dtype is DType.BOOL:
        function = _ON_BOOL.get(function, function)
    result = DType.BOOL if primitives.PRIMITIVES[function].compares else dtype
    complaint = primitives.complaint(function, [node.dtype for node in nodes], result)
    assert complaint is None, complaint
    if function in _FOLDABLE and all(isinstance(node, Constant) for node in nodes):
        return constant(_FOLDABLE[function](*(node.value for node in nodes if isinstance(node, Constant))), result)
    simpler = _simplify_select(*nodes) if function == "select" else _simplify(function, dtype, *nodes)
    return simpler or Apply.interned(result, nodes, function=function)


def _simplify_select(condition: Node, *choices: Node) -> Node | None:
    then, otherwise = choices
    if isinstance(condition, Constant):
        return then if condition.value else otherwise
    return then if then is otherwise else None


def _is(node: Node, value: Number) -> bool:
    return isinstance(node, Constant) and node.value == value


def _simplify(function: str, dtype: DType, left: Node, *others: Node) -> Node | None:
    if not others:
        return _negate(left) if function == "not" and dtype is DType.BOOL else None
    right = others[0]
    if dtype is DType.BOOL and function in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if function == "and" else (FALSE, TRUE)
        if absorbing in (left, right):
            return absorbing
        return right if left in (neutral, right) else left if right is neutral else None
    if dtype is DType.I64 and (on_sizes := _simplify_sizes(function, as_size(left), as_size(right))):
        return on_sizes
    if function in ("mul", "div", "floordiv", "truncdiv") and _is(right, 1):
        return left
    if function == "mul" and _is(left, 1):
        return right
    if not dtype.is_float:
        if function in ("add", "sub") and _is(right, 0):
            return left
        if function == "add" and _is(left, 0):
            return right
    elif function == "div" and isinstance(right, Constant):
        fraction, exponent = math.frexp(right.value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:
            return left * (1 / right.value)
    return None


def _negate(value: Node) -> Node | None:
    if isinstance(value, Constant):
        return FALSE if value.value else TRUE
    if isinstance(value, NonNegative):
        return non_negative(-value.size - 1)
    return value.operands[0] if isinstance(value, Apply) and value.function == "not" else None


def _simplify_sizes(function: str, left: Size | None, right: Size | None) -> Node | None:
    """Keeps arithmetic on loop variables symbolic, so that bounds can be proven and loops split."""
    if left is None or right is None:
        return None
    if any(abs(value) > _LARGEST_COEFFICIENT for size in (left, right) for value in sizes.terms(size).values()):
        return None
    margins = {"ge": left - right, "gt": left - right - 1, "le": right - left, "lt": right - left - 1}
    if function in margins:
        return non_negative(margins[function])
    if function in ("eq", "ne"):
        equal = non_negative(left - right) & non_negative(right - left)
        return equal if function == "eq" else ~equal
    if function in ("add", "sub"):
        return index(left + right if function == "add" else left - right)
    if function == "mul" and (isinstance(left, int) or isinstance(right, int)):
        product = left * right
        return index(product) if max(map(abs, sizes.terms(product).values())) <= _LARGEST_COEFFICIENT else None
    if function in ("floordiv", "mod") and isinstance(right, int) and right > 0:
        return index(left // right if function == "floordiv" else left % right)
    return None
