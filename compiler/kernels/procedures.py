"""Loads and stores as nodes, and the `loops.procedure` that they become.

Nodes have no order but that of their operands. So each access takes the effects so far as an operand, a bool that
holds while no check has failed, and is followed by new effects that depend on it.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import IntAttr, StringAttr
from xdsl.ir import Block, Region, SSAValue

from kcompile.dialects import procedures
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType
from kcompile.nests import writer
from kcompile.nests.nest import Nest, Update
from kcompile.nests.scalars import Node, Var, bounds_in


class _Access(Node):
    target: int
    coordinates: tuple[Size, ...]
    mask: Node

    @property
    def expressions(self) -> tuple[Size, ...]:
        return self.coordinates


class _Load(_Access):
    pass


class _Store(_Access):
    combiner: str


class _After(Node):
    """Its first operand, once the second has been computed."""


def load(effects: Node, dtype: DType, target: int, coordinates: tuple[Size, ...], mask: Node) -> Node:
    operands = (effects, mask, *bounds_in(*coordinates))
    return _Load.interned(dtype, operands, target=target, coordinates=coordinates, mask=mask)


def store(effects: Node, value: Node, combiner: str, target: int, coordinates: tuple[Size, ...], mask: Node) -> Node:
    operands = (effects, value, mask, *bounds_in(*coordinates))
    return _Store.interned(DType.BOOL, operands, target=target, coordinates=coordinates, mask=mask, combiner=combiner)


def after(effects: Node, node: Node) -> Node:
    return _After.interned(DType.BOOL, (effects, node))


class _ProcedureWriter(writer._Writer):
    def compute(self, node: Node, scope: writer._Scope) -> SSAValue:
        if not isinstance(node, _Access | _After):
            return super().compute(node, scope)
        effects, second, *_ = (self.value(operand, scope) for operand in node.operands)
        if isinstance(node, _After):
            return effects
        at, indices = self.expressions(node.coordinates, scope)
        place, target = [*indices, *self.mask(node.mask, scope)], IntAttr(node.target)
        if isinstance(node, _Store):
            combiner = StringAttr(node.combiner)
            self.add(scope, procedures.StoreOp, node.line, [second, *place], at=at, target=target, combiner=combiner)
            return effects
        return self.add(scope, procedures.LoadOp, node.line, place, [node.dtype.scalar_type], at=at, target=target)[0]


def write(loop: Var, effects: Node, types: Sequence[TensorType], starts: Sequence[SSAValue]) -> procedures.ProcedureOp:
    """The procedure that has these effects for each value of `loop`."""
    everything, top = Update((loop,), (), effects), writer._Scope(Block())
    _ProcedureWriter(Nest([], [everything]), writer.Tuning()).updates([(None, everything)], top, 0)
    return procedures.ProcedureOp.create(operands=starts, result_types=types, regions=[Region(top.block)])
