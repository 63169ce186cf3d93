"""What sparse tensors need beyond ordinary ops on their parts: the product, checked coordinates, a counting sort."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from kcompile.dialects import host, loops, scatter
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.nests import build
from kcompile.nests.runs import Run
from kcompile.ops.builder import Builder, Tensor
from kcompile.ops.selection import owners


def _assembled(b: Builder, layout: str, shape: Sequence[Size], parts: Sequence[Tensor]) -> SSAValue:
    """The sparse value with these values and indices."""
    type = TensorType.of(parts[0].dtype, shape, parts[0].type.device, layout=layout)
    return b.add(scatter.SparseOp.of([part.value for part in parts], type))[0]


def spmm(b: Builder, x: Tensor, combiner: str, layout: str, shape: Any, *parts: Tensor) -> Tensor:
    type = b.tensor_type(x.dtype, (shape[0], x.shape[1]))
    return Tensor(b.add(scatter.SpmmOp.of(combiner, _assembled(b, layout, shape, parts), x.value, type))[0])


def bounded(b: Builder, index: Tensor, size: Size) -> Tensor:
    return b.tabulate(DType.I64, index.shape, lambda at: build.index(build.bound(index.read(at), size)))


def expanded(b: Builder, pointers: Tensor, count: Size) -> Tensor:
    def start(at: Sequence[Size]) -> Any:
        run = Run.of_row(pointers.value, at[0], count)
        return build.apply("min", build.index(run.start), build.index(run.stop))

    return owners(b, b.tabulate(DType.I64, [pointers.shape[0] - 1], start), count)


def counting_order(b: Builder, index: Tensor, size: Size) -> Tensor:
    types = [b.tensor_type(DType.I64, [length]) for length in (size + 1, index.numel)]
    group = loops.GroupOp.create(operands=[index.value], result_types=types, properties={"mode": StringAttr("raise")})
    return Tensor(b.add(group)[1])


def whole(b: Builder, first: Tensor, name: str, *described: Any) -> Tensor:
    """A library call on operands that are tensors, or a layout, sizes and parts."""
    values = [x.value if isinstance(x, Tensor) else _assembled(b, x[0], x[1], x[2:]) for x in described]
    arguments = Arguments(tuple(map(Operand, range(len(values)))))
    return Tensor(b.add(host.CallOp(f"aten.{name.strip('_')}.default", arguments, values, [first.type], True))[0])
