"""The cotangents of scalars, and of tensors.

A scalar's cotangent holds only where its conditions do, and is arbitrary elsewhere. It is not zero there, because zero
times the derivative of a branch that was not taken may be NaN.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import TensorType, type_of
from kcompile.kernels.adjoints.activity import Activity
from kcompile.kernels.derivatives import SHARES
from kcompile.kernels.programs.steps import Steps
from kcompile.kernels.values import computed_as
from kcompile.nests import build
from kcompile.nests.nest import Result, Update, variables
from kcompile.nests.scalars import FALSE, TRUE, Apply, Node, at_line, conjuncts


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, conditions, TRUE)


class Cotangent(NamedTuple):
    value: Node
    conditions: tuple[Node, ...] = ()

    @staticmethod
    def read(tensor: SSAValue, coordinates: Sequence[Size], mask: Node) -> Cotangent:
        return Cotangent(build.read(tensor, coordinates, mask)).where(mask)

    @property
    def mask(self) -> Node:
        return all_of(self.conditions)

    @property
    def or_zero(self) -> Node:
        return build.select(self.mask, self.value, 0)

    def where(self, condition: Node) -> Cotangent:
        return Cotangent(self.value, tuple(dict.fromkeys((*self.conditions, *conjuncts(condition)))))

    def split(self, is_taken: Callable[[Node], bool]) -> tuple[Cotangent, Node]:
        """Itself without some of its conditions, and those."""
        taken = list(filter(is_taken, self.conditions))
        return Cotangent(self.value, tuple(each for each in self.conditions if each not in taken)), all_of(taken)


def total(terms: Sequence[Cotangent]) -> Cotangent:
    alike: dict[frozenset[Node], Cotangent] = {}
    for term in terms:
        earlier = alike.get(key := frozenset(term.conditions))
        alike[key] = earlier._replace(value=earlier.value + term.value) if earlier else term
    common = tuple(condition for condition in terms[0].conditions if all(condition in key for key in alike))
    rests = [Cotangent(value, tuple(each for each in own if each not in common)) for value, own in alike.values()]
    value = functools.reduce(operator.add, (rest.or_zero for rest in rests))
    return Cotangent(value, common).where(_any_of([rest.conditions for rest in rests]))


def _any_of(cases: list[tuple[Node, ...]]) -> Node:
    """The two arms of a branch make one case, and a case that implies another is left out."""
    for first, second in itertools.permutations(cases, 2):
        apart = [condition for condition in first if condition not in second]
        if not apart:
            return _any_of([case for case in cases if case is not second])
        if len(apart) == 1 and ~apart[0] in second:
            wider = tuple(condition for condition in second if condition is not ~apart[0])
            return _any_of(list(dict.fromkeys(wider if case is second else case for case in cases)))
    return functools.reduce(operator.or_, map(all_of, cases))


class Cotangents:
    """The terms that active nodes have received so far."""

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self.terms: dict[Node, list[Cotangent]] = {}

    def add(self, node: Node, term: Cotangent) -> None:
        if node in self.activity and FALSE not in term.conditions:
            self.terms.setdefault(node, []).append(term._replace(value=build.cast(term.value, computed_as(node.dtype))))

    def pop(self, node: Node) -> Cotangent | None:
        return total(self.terms.pop(node)) if node in self.terms else None

    def pass_on(self, node: Apply, term: Cotangent) -> None:
        """The chain rule. A tie of `max` or `min` goes to the first operand, as in Python."""
        with at_line(node.line):
            if node.function == "cast":
                self.add(node.operands[0], term)
            elif node.function in ("select", "max", "min"):
                *_, first, second = node.operands
                choices = {"max": lambda: ~(first < second), "min": lambda: ~(first > second)}
                is_first = choices[node.function]() if node.function in choices else node.operands[0]
                self.add(first, term.where(is_first))
                self.add(second, term.where(~is_first))
            else:
                for operand, share in zip(node.operands, SHARES[node.function], strict=True):
                    if share and operand in self.activity:
                        self.add(operand, term._replace(value=share(term.value, node, *node.operands)))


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
