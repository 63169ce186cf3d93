"""New tensors, conversions and copies."""

from __future__ import annotations

import math
from typing import Any

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests.build import apply, bitcast, cast, select
from kcompile.nests.scalars import Node
from kcompile.ops.builder import At, Scalar, Tensor, scalar
from kcompile.ops.formulas import equal, floor
from kcompile.ops.table import Call, decline_unless, lowers

_LARGEST = {DType.F16: 65504.0, DType.BF16: 3.3895313892515355e38, DType.F32: 3.4028234663852886e38}


def _overflows(value: float, dtype: DType) -> bool:
    if dtype.is_float or dtype is DType.BOOL:
        return math.isfinite(value) and abs(value) > _LARGEST.get(dtype, math.inf)
    low, high = dtype.limits
    # Eager lets a negative integer wrap into an unsigned type.
    return not (-high if dtype is DType.U8 and isinstance(value, int) else low) <= value <= high


@lowers("full")
def _full(b: Call, shape: At, value: Scalar, *options: Any) -> Tensor:
    # A single f16 or bf16 element overflows to infinity in eager.
    if (
        isinstance(value, int | float)
        and _overflows(value, b.dtype)
        and not (b.dtype.is_half and math.prod(shape) == 1)
    ):
        b.refuse(f"{value} cannot be converted to {b.dtype.torch_name} without overflow")
    return b.full(b.shape, value, b.dtype)


@lowers("scalar_tensor")
def _scalar_tensor(b: Call, value: Scalar, *options: Any) -> Tensor:
    return _full(b, [], value)


@lowers("zeros ones empty.memory_format empty_strided empty_permuted")
def _constant(b: Call, *options: Any) -> Tensor:
    return b.full(b.shape, int(b.name == "ones"), b.dtype)


@lowers("_to_copy clone alias detach lift_fresh_copy alias_copy detach_copy prims::convert_element_type")
def _convert(b: Call, x: Tensor, *options: Any) -> Tensor:
    return x


@lowers("copy fill.Tensor")
def _copy(b: Call, destination: Tensor, source: Tensor | Scalar, *options: Any) -> Tensor:
    if not isinstance(source, Tensor):
        return b.full(b.shape, source, b.dtype)
    extra = max(source.rank - destination.rank, 0)
    return b.map(lambda x: cast(x, b.dtype), b.reshape(source, source.shape[extra:]), shape=b.shape)


@lowers("view.dtype")
def _reinterpret(b: Call, x: Tensor, dtype: Any) -> Tensor:
    decline_unless(x.dtype.itemsize == b.dtype.itemsize and DType.BOOL not in (x.dtype, b.dtype))
    return b.map(lambda x: bitcast(x, b.dtype), x)


@lowers("arange.start_step")
def _arange(b: Call, start: Scalar, end: Scalar, step: Scalar, *options: Any) -> Tensor:
    if b.dtype is DType.BOOL:
        b.refuse("it cannot count in bool")
    positions = b.iota(b.shape[0])
    if start == 0 and step == 1:
        return positions
    exact = DType.I64 if not b.dtype.is_float else DType.F32 if b.dtype.is_half else DType.F64
    return b.map(lambda at: cast(scalar(start, exact) + cast(at, exact) * scalar(step, exact), b.dtype), positions)


@lowers("arange.start")
def _arange_from(b: Call, start: Scalar, end: Scalar, *options: Any) -> Tensor:
    return _arange(b, start, end, 1)


@lowers("arange")
def _arange_to(b: Call, end: Scalar, *options: Any) -> Tensor:
    return _arange(b, 0, end, 1)


@lowers("prims::iota")
def _iota(b: Call, length: Size, start: Scalar, step: Scalar, *options: Any) -> Tensor:
    return _arange(b, start, 0, step)


def _spaced(b: Call, start: Tensor | Scalar, end: Tensor | Scalar, steps: Size) -> Tensor:
    """In f64. The first half counts up from the start and the second down from the end, so that both are exact."""
    decline_unless(b.dtype in (DType.F32, DType.F64))

    def element(at: Node, first: Node, last: Node, count: Node) -> Node:
        step = (last - first) / (count - 1)
        inner = select(at < floor(count / 2), first + step * at, last - step * (count - 1 - at))
        return select(equal(at, 0), first, inner)

    return b.compute(DType.F64, element, b.iota(b.shape[0]), start, end, steps)


_ENDS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")


@lowers(" ".join(f"linspace{overload}" for overload in _ENDS))
def _linspace(b: Call, start: Tensor | Scalar, end: Tensor | Scalar, steps: Size, *options: Any) -> Tensor:
    return _spaced(b, start, end, steps)


@lowers(" ".join(f"logspace{overload}" for overload in _ENDS))
def _logspace(
    b: Call, start: Tensor | Scalar, end: Tensor | Scalar, steps: Size, base: Scalar, *options: Any
) -> Tensor:
    return b.compute(
        DType.F64, lambda exponent, base: apply("pow", base, exponent), _spaced(b, start, end, steps), base
    )


@lowers("eye eye.m")
def _eye(b: Call, *options: Any) -> Tensor:
    return b.map(lambda row, column: cast(equal(row, column), b.dtype), b.iota(b.shape[0], 1), b.iota(b.shape[1]))


@lowers("tril triu")
def _triangle(b: Call, x: Tensor, diagonal: Size) -> Tensor:
    def element(x: Node, row: Node, column: Node) -> Node:
        return select(apply("le" if b.name == "tril" else "ge", column - row, scalar(diagonal, DType.I64)), x, 0)

    return b.map(element, x, b.iota(x.shape[-2], 1), b.iota(x.shape[-1]))
