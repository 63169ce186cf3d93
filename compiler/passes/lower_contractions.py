"""Turns each `tensor.contract` into a nest, if it is too small or too thin to repay a library call, or else into one.

A nest fuses with what is around it. A library call needs its operands in memory, but runs near the machine's peak.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern, op_type_rewrite_pattern

from kcompile.dialects import host, sizes, tensor
from kcompile.dialects.accesses import Access, broadcast
from kcompile.dialects.contraction import ContractOp
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size, Slot
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import build
from kcompile.nests.nest import Nest, tabulate
from kcompile.nests.scalars import Node, Var, at_line
from kcompile.nests.writer import write_nest

_SMALL_MATRIX = 32  # elements of the operand that a whole row is multiplied by, as in points @ rotation
_SMALL_BATCHED = 16 * 16 * 16  # multiplications for one matrix of a batch, at which a nest and the library are even
SHORT_ROW = 64


def at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def is_thin(shape: Sequence[Size], inner: Size) -> bool:
    """Whether a product with a result of this shape runs better as a nest."""
    *batch, rows, columns = shape
    if inner == 1 or at_most(inner * columns, _SMALL_MATRIX) or at_most(rows * inner, _SMALL_MATRIX):
        return True
    if batch:
        return 1 in (rows, columns) or at_most(rows * inner * columns, _SMALL_BATCHED)
    return at_most(rows * columns, _SMALL_MATRIX // 2) and not at_most(inner, SHORT_ROW)


def placed(access: Access, values: Sequence[Size]) -> tuple[Size, ...]:
    """The access's coordinates where its variables have these values."""
    return tuple(
        sizes.substitute(size, lambda atom: values[atom.position] if isinstance(atom, Slot) else atom)
        for size in access.at
    )


def _as_nest(op: ContractOp) -> list[Operation]:
    def element(at: Sequence[Size]) -> Node:
        inner = Var(op.inner)
        left, right = (build.read(access.tensor, placed(access, (*at, inner))) for access in op.factors)
        total = build.fold("add", inner, left * right)
        return total if op.addend is None else build.read(op.addend, broadcast(at, type_of(op.addend).shape)) + total

    with at_line(line_of(op)):
        return [write_nest(Nest([tabulate(op.type, element)]))]


def _as_call(op: ContractOp) -> list[Operation]:
    *batch, row, column, inner = range(op.type.rank + 1)
    extents = (*op.type.shape, op.inner)
    added: list[Operation] = []

    def matrix(access: Access, variables: Sequence[int]) -> SSAValue:
        shape, source = tuple(extents[variable] for variable in variables), type_of(access.tensor)
        own = [Slot(variables.index(v)) if v in variables else 0 for v in range(len(extents))]
        at = placed(access, own)
        if shape == source.shape and at == tuple(map(Slot, range(len(shape)))):
            return access.tensor
        # Should the view need a copy, the copy lies as its source does.
        is_transposed = sizes.slope(source.offset(at), Slot(len(batch))) == 1
        strides = (*[shape[-2] * shape[-1]] * len(batch), 1, shape[-2]) if is_transposed else None
        type = TensorType.of(source.dtype, shape, source.device, strides)
        added.append(tensor.ViewOp.of(Access(access.tensor, at), None, type))
        return added[-1].results[0]

    left, right = op.factors
    operands = [matrix(left, [*batch, row, inner]), matrix(right, [*batch, inner, column])]
    operands = operands if op.addend is None else [op.addend, *operands]
    name = [["mm", "addmm"], ["bmm", "baddbmm"]][len(batch)][op.addend is not None]
    arguments = Arguments(tuple(map(Operand, range(len(operands)))))
    return [*added, host.CallOp(f"aten.{name}.default", arguments, operands, [op.type])]


class _Lower(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ContractOp, rewriter: PatternRewriter) -> None:
        added = _as_nest(op) if is_thin(op.type.shape, op.inner) else _as_call(op)
        for each in added:
            each.location = op.location
        rewriter.replace(op, added)


@dataclass(frozen=True)
class LowerContractions(ModulePass):
    name = "lower-contractions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(_Lower(), apply_recursively=False).rewrite_module(op)
