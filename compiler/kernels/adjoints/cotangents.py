"""The cotangents that a reverse pass has gathered so far: of scalars, and of tensors."""

from __future__ import annotations

from xdsl.ir import SSAValue

from kcompile.dialects.types import TensorType, type_of
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.derivatives import chained
from kcompile.kernels.programs.steps import Steps
from kcompile.kernels.slopes import Slope, total
from kcompile.kernels.values import computed_as
from kcompile.nests import build
from kcompile.nests.nest import Result, Update, variables
from kcompile.nests.scalars import FALSE, Apply, Node


class Cotangents:
    """The terms that active nodes have received so far."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.terms: dict[Node, list[Slope]] = {}

    def add(self, node: Node, term: Slope) -> None:
        if node in self.activity and FALSE not in term.conditions:
            self.terms.setdefault(node, []).append(term._replace(value=build.cast(term.value, computed_as(node.dtype))))

    def pop(self, node: Node) -> Slope | None:
        return total(self.terms.pop(node)) if node in self.terms else None

    def pass_on(self, node: Apply, term: Slope) -> None:
        for position, operand in enumerate(node.operands):
            if operand in self.activity and (share := chained(node, position, term)):
                self.add(operand, share)


def cotangent_type(tensor: SSAValue) -> TensorType:
    """Half precision is summed in single."""
    type = type_of(tensor)
    return TensorType.of(computed_as(type.dtype), type.shape, type.device, type.strides)


class Backward(Steps):
    """The steps of a reverse pass, and the cotangent that each tensor has so far."""

    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity
        self.cotangents: dict[SSAValue, SSAValue] = {}

    def take(self, tensor: SSAValue) -> SSAValue:
        return self.cotangents.pop(tensor, None) or self.filled(cotangent_type(tensor))

    def give(self, tensor: object, term: SSAValue) -> None:
        """Adds to the cotangent of what may be an active tensor."""
        if isinstance(tensor, SSAValue) and tensor in self.activity:
            if tensor in self.cotangents:
                type, at = cotangent_type(tensor), variables(type_of(tensor).shape)
                term = self.compute(Result(type, [Update(at, at, build.read(term, at))], "add", self.take(tensor)))
            self.cotangents[tensor] = term
