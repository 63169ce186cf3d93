"""A tangent or a cotangent of a scalar, with the conditions under which there is one.

Elsewhere its value is arbitrary. It is not zero there, because zero times the derivative of a branch that was not taken
may be NaN.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.scalars import FALSE, TRUE, Node, conjuncts


def _all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, conditions, TRUE)


class Slope(NamedTuple):
    value: Node
    conditions: tuple[Node, ...] = ()

    @staticmethod
    def absent(dtype: DType) -> Slope:
        return Slope(build.constant(0, dtype), (FALSE,))

    @staticmethod
    def read(tensor: SSAValue, coordinates: Sequence[Size], mask: Node) -> Slope:
        return Slope(build.read(tensor, coordinates, mask)).where(mask)

    @property
    def mask(self) -> Node:
        return _all_of(self.conditions)

    @property
    def or_zero(self) -> Node:
        return build.select(self.mask, self.value, 0)

    def where(self, condition: Node) -> Slope:
        return Slope(self.value, tuple(dict.fromkeys((*self.conditions, *conjuncts(condition)))))

    def split(self, is_taken: Callable[[Node], bool]) -> tuple[Slope, Node]:
        """Itself without some of its conditions, and those."""
        taken = list(filter(is_taken, self.conditions))
        return Slope(self.value, tuple(each for each in self.conditions if each not in taken)), _all_of(taken)


def total(terms: Sequence[Slope]) -> Slope:
    alike: dict[frozenset[Node], Slope] = {}
    for term in terms:
        earlier = alike.get(key := frozenset(term.conditions))
        alike[key] = earlier._replace(value=earlier.value + term.value) if earlier else term
    common = tuple(condition for condition in terms[0].conditions if all(condition in key for key in alike))
    rests = [Slope(value, tuple(each for each in own if each not in common)) for value, own in alike.values()]
    value = functools.reduce(operator.add, (rest.or_zero for rest in rests))
    return Slope(value, common).where(_any_of([rest.conditions for rest in rests]))


def _any_of(cases: list[tuple[Node, ...]]) -> Node:
    """The two arms of a branch make one case, and a case that implies another is left out."""
    for first, second in itertools.permutations(cases, 2):
        apart = [condition for condition in first if condition not in second]
        if not apart:
            return _any_of([case for case in cases if case is not second])
        if len(apart) == 1 and ~apart[0] in second:
            wider = tuple(condition for condition in second if condition is not ~apart[0])
            return _any_of(list(dict.fromkeys(wider if case is second else case for case in cases)))
    return functools.reduce(operator.or_, map(_all_of, cases))
