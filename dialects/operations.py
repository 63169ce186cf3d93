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

    __instancecheck__ = type.__instancecheck__  # type: ignore[assignment]


class Op(IRDLOperation, metaclass=Concrete):
    """It has no successors, and no property with a default."""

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
        op.results = SSAValues([OpResult(type, op, position) for position, type in enumerate(result_types)])
        op.properties, op.attributes, op.location = {**properties}, {**attributes}, location or UNKNOWN_LOC
        if successors:
            op.successors = list(successors)
        for region in regions:
            op.add_region(region)
        return op
