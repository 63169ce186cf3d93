"""How much work a term is, and which of its factors to multiply first. The unit is one point of its loops."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from kcompile.dialects import sizes
from kcompile.nests.scalars import Var
from kcompile.trace.algebra.editing import Editor
from kcompile.trace.algebra.terms import Factor, Labels, Place, Term, digits
from kcompile.trace.graph import Value
from kcompile.trace.patterns import Pattern, Patterns

_WIDE = 8  # a label this long is a loop. A shorter one, as over the components of a vector, is enumerated
_STORING = 4  # what writing an element of a partial product and reading it back costs
_WORTH_SPLITTING = 0.7  # of the work: a partial product is one more pass over the operands


class Split(NamedTuple):
    """`inner` is computed first, and is the last factor of `outer`."""

    inner: Term
    outer: Term


class Planner:
    def __init__(self, editor: Editor, patterns: Patterns) -> None:
        self.editor, self.patterns = editor, patterns
        self._plans: dict[Term, tuple[float, Split | None]] = {}
        self._patterns: dict[Value, Pattern | None] = {}

    def count(self, labels: Iterable[Var]) -> int:
        return math.prod(self.editor.estimate(label.extent) for label in labels)

    def pattern(self, value: Value) -> Pattern | None:
        """A zero stays one through a cast."""
        if value not in self._patterns:
            if value.node is not None and value.node.target is torch.ops.aten._to_copy.default:
                self._patterns[value] = self.pattern(value.node.args[0])
            else:
                is_fixed = all(isinstance(size, int) for size in self.editor.shape(value))
                self._patterns[value] = self.patterns.of(value) if is_fixed else None
        return self._patterns[value]

    def _sparse(self, term: Term) -> Iterator[Factor]:
        return (factor for factor in term.factors if factor.lookup is None and self.pattern(factor.value))

    def has_pattern(self, term: Term) -> bool:
        return any(self._sparse(term))

    def is_sparse_over(self, term: Term, labels: Labels) -> bool:
        return any(set(labels) <= set(factor.labels) for factor in self._sparse(term))

    def coefficient(self, term: Term) -> Factor | None:
        """The factor whose zeros are skipped. It is summed over: outside a contraction, 0 * NaN must stay NaN."""
        sparse = [*self._sparse(term)]
        looked_up = set(looked_up_labels(term) if sparse else ())
        found = (f for f in sparse if set(f.labels) & set(term.summed) and looked_up.isdisjoint(f.labels))
        return next(found, None)

    def non_zeros(self, factor: Factor) -> tuple[dict[Var, np.ndarray], np.ndarray]:
        """For each non-zero that the factor reaches: the values of its labels, and its row-major position."""
        pattern = self.pattern(factor.value)
        assert pattern is not None
        values, is_reached = {}, np.ones(pattern.places.shape[1], bool)
        for at, left in zip(factor.at, pattern.places, strict=True):
            left = left - sizes.terms(at).get((), 0)
            for label in digits(at):
                values[label], left = np.divmod(left, sizes.slope(at, label))  # type: ignore[arg-type]
                is_reached &= (values[label] >= 0) & (values[label] < label.extent)
            is_reached &= left == 0
        shape: Any = self.editor.shape(factor.value)
        positions = np.asarray(np.ravel_multi_index(tuple(pattern.places), shape))
        return {label: found[is_reached] for label, found in values.items()}, positions[is_reached]

    def loops(self, term: Term) -> Labels:
        """The labels that stay loops, outermost first: rows, those of the result, and those that are summed."""
        coefficient, rows = self.coefficient(term), looked_up_labels(term)
        dense = [label for label in term.labels if coefficient is None or label not in coefficient.labels]
        wide = [x for x in dense if x not in rows and (not isinstance(x.extent, int) or x.extent >= _WIDE)]
        first = list(rows) or [label for label in wide if not isinstance(label.extent, int)]
        first = first or sorted(wide, key=lambda label: -self.count([label]))[:1]
        return (*first, *(label for label in wide if label not in first))

    def points(self, term: Term) -> int:
        if (coefficient := self.coefficient(term)) is None:
            return self.count(term.labels)
        values, positions = self.non_zeros(coefficient)
        return len(positions) * self.count(label for label in term.labels if label not in values)

    def cost(self, term: Term) -> float:
        return self._plan(term)[0]

    def split(self, term: Term) -> Split | None:
        return self._plan(term)[1]

    def pieces(self, term: Term) -> list[Term]:
        """The products that are computed for it, the last one last."""
        split = self.split(term)
        return [*self.pieces(split.inner), *self.pieces(split.outer)] if split else [term]

    def sums_a_wide_label(self, term: Term) -> bool:
        """Other than its coefficient's, and than those that a partial product sums before the coefficient joins."""
        coefficient = self.coefficient(term)
        summed = set(term.summed) - set(coefficient.labels if coefficient else ())
        if summed.isdisjoint(self.loops(term)):
            return False
        pieces = self.pieces(term)
        main = next((at for at, piece in enumerate(pieces) if self.coefficient(piece)), len(pieces) - 1)
        return any(summed.intersection(self.loops(piece), piece.summed) for piece in pieces[main:])

    def _plan(self, term: Term) -> tuple[float, Split | None]:
        if term not in self._plans:
            best: tuple[float, Split | None] = self.points(term), None
            worthwhile = _WORTH_SPLITTING * best[0]
            for group in self._groups(term):
                split = self._taken_out(term, group)
                stored, limit = _STORING * self.count(split.inner.kept), min(best[0], worthwhile)
                if stored < limit and (cost := self.cost(split.inner) + stored + self.cost(split.outer)) < limit:
                    best = cost, split
            self._plans[term] = best
        return self._plans[term]

    def _groups(self, term: Term) -> Iterator[tuple[int, ...]]:
        """Those factors that have a summed label, or all but one that has a label of the result to itself."""
        everything, coefficient = range(len(term.factors)), self.coefficient(term)
        owned, groups = [factor.labels for factor in term.factors], []
        for label in term.labels:
            having = tuple(at for at in everything if label in owned[at])
            if not having or any(term.factors[at] is coefficient for at in having):
                continue
            if label in term.summed:
                groups.append(having)
            elif len(having) == 1 and len(everything) > 2:
                groups.append(tuple(at for at in everything if at not in having))
        return (group for group in dict.fromkeys(groups) if len(group) < len(everything))

    def _taken_out(self, term: Term, group: tuple[int, ...]) -> Split:
        inside = tuple(term.factors[at] for at in group)
        others = tuple(factor for at, factor in enumerate(term.factors) if at not in group)
        own = dict.fromkeys(label for factor in inside for label in factor.labels)
        outside = {*term.kept, *(label for factor in others for label in factor.labels)}
        # It lies as the loops that compute the larger product run: rows first and channels last.
        loops = self.loops(term)
        middle = [label for label in own if label not in loops]
        channel = max(loops[1:], key=lambda label: sum(label in factor.labels for factor in term.factors), default=None)
        order = [*loops[:1], *(label for label in loops[1:] if label is not channel), *middle, channel]
        kept = tuple(label for label in order if label in own and label in outside and label is not None)
        summed = tuple(label for label in own if label not in outside)
        inner = Term(term.scale, inside, tuple(Place(0, (label,)) for label in kept), summed)
        value = Value(inside[0].value.meta.reshaped([self.editor.extent(label.extent) for label in kept]))
        remaining = tuple(label for label in term.summed if label not in summed)
        return Split(inner, replace(term, scale=1.0, factors=(*others, Factor(value, kept)), summed=remaining))


def looked_up_labels(term: Term) -> Labels:
    found = [label for each in term.factors if each.lookup for label in digits(each.at[each.lookup.dim])]
    return tuple(dict.fromkeys([*(term.places[term.scatter.dim].labels if term.scatter else ()), *found]))
