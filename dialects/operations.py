"""The base of our ops. It does what xDSL's does, in half the time: a model makes some hundred thousand."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation


class Concrete(ABCMeta):
    """For classes that nothing is registered with. An abstract class answers `isinstance` in Python, and slowly."""

    __instancecheck__ = type.__instancecheck__


class _Result(OpResult):
    __hash__, __eq__ = object.__hash__, object.__eq__


class Op(IRDLOperation, metaclass=Concrete):
    """None of its properties has a default."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = cls.__new__(cls)
        op._operands = values = SSAValues(operands)
        op._operand_uses = uses = tuple([Use(op, position) for position in range(len(values))])
        for value, use in zip(values, uses, strict=True):
            value.add_use(use)
        op.results = SSAValues([_Result(type, op, position) for position, type in enumerate(result_types)])
        op.properties, op.attributes, op.location = {**properties}, {**attributes}, location or UNKNOWN_LOC
        if successors:
            op.successors = list(successors)
        for region in regions:
            op.add_region(region)
        return op

    def drop_all_references(self) -> None:
        """Also breaks the cycles among the ops inside it, so that their memory is reused before the next collection."""
        super().drop_all_references()
        for block in (block for region in self.regions for block in region.blocks):
            block._args, op = (), block.first_op
            while op is not None:
                op.results, op._prev_op, op = SSAValues(), None, op.next_op
