"""The constructors of scalar nodes. Each simplifies where the result is exactly the same, NaN and -0.0 included."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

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
    Node,
    Read,
    Scan,
    Var,
    While,
    apply,
    as_size,
    bounds_in,
    constant,
    index,
    non_negative,
)


def host_number(value: SSAValue) -> Node:
    return HostNumber.interned(dtype_of(value), (), value=value)


def in_range(at: Size, limit: Size) -> Node:
    """Whether `0 <= at < limit`: the mask that makes a read at `at` safe."""
    return non_negative(at) & non_negative(limit - 1 - at)


def open_claims(coordinates: Sequence[Size], shape: Sequence[Size], facts: Sequence[Size]) -> Iterator[list[Size]]:
    """What is left to prove for an access to be in range, given that the facts are at least 0.

    Each claim is a list of expressions, and holds if any one of them is at least 0.
    """
    for at, size in zip(coordinates, shape, strict=True):
        for claim in () if isinstance(at, Var) and at.extent == size else (at, size - 1 - at):
            if not any(map(sizes.non_negative, ways := [claim, *(claim - fact for fact in facts)])):
                yield ways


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


def repeat(
    carried: Sequence[Carried], starts: Sequence[Node], condition: Node, nexts: Sequence[Node], is_open: bool = False
) -> list[Node]:
    """The final values of a while loop. `nexts` are computed once more than they are taken: mask what they read."""
    fields = {"carried": tuple(carried), "starts": tuple(starts), "condition": condition, "nexts": tuple(nexts)}
    loop = While.interned(DType.BOOL, (*starts, condition, *nexts), **fields, is_open=is_open)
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
