"""A graph's values in index notation: views, sums, products, gathers and scatters become terms over other values.

Most of the judgement is in `_operand`, which says when a product is written out in terms of its operand's own factors.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kcompile.dialects.sizes import Size
from kcompile.trace import schemas, views
from kcompile.trace.algebra import terms
from kcompile.trace.algebra.editing import GATHERS, SCATTERS, Editor
from kcompile.trace.algebra.planning import Planner
from kcompile.trace.algebra.terms import Inexpressible, Lookup, Term, need
from kcompile.trace.graph import Node, Value

aten = torch.ops.aten

# These bound the time to compile. The second derivative of a product of three has about twelve terms of six factors.
_MOST_FACTORS = 8
_MOST_MULTIPLIED = 48
_MOST_TERMS = 1024


class Sum(NamedTuple):
    terms: Sequence[Term]
    nodes: frozenset[Node] = frozenset()
    """Those that it stands for."""

    def each(self, change: Callable[[Term], Term]) -> Sum:
        return Sum(list(map(change, self.terms)), self.nodes)

    def scaled(self, by: Any) -> Sum:
        need(type(by) in (int, float) and 1e-15 < abs(by) < 1e15)
        return self if by == 1 else self.each(lambda term: replace(term, scale=term.scale * by))


def _total(parts: Sequence[Sum]) -> Sum:
    return Sum([term for part in parts for term in part.terms], frozenset().union(*(part.nodes for part in parts)))


class Notation:
    def __init__(self, editor: Editor, planner: Planner, stored: Collection[Value]) -> None:
        """What is computed from a `stored` value reads it."""
        self.editor, self.planner, self.stored, self.shape = editor, planner, stored, editor.shape
        self._sums: dict[Node, Sum | None] = {}
        self._views: dict[Value, Sum] = {}

    def of_node(self, node: Node) -> Sum | None:
        if node not in self._sums:
            self._sums[node] = None
            if node.target in RULES and self.editor.is_real(node):
                try:
                    found = self._applied(node, self._written_out)
                    need(len(found.terms) <= _MOST_TERMS)
                    self._sums[node] = found
                except Inexpressible:
                    pass
        return self._sums[node]

    def _applied(self, node: Node, read: Callable[[Value], Sum]) -> Sum:
        found = RULES[node.target](self, node, read, *schemas.positional(node.target, node.args, node.kwargs))
        return Sum(found.terms, found.nodes | {node})

    def _written_out(self, value: Value) -> Sum:
        if self.editor.is_zeros(value):
            return Sum([])
        node = self.editor.source(value)
        found = node and value not in self.stored and node.target not in SCATTERS and self.of_node(node)
        return found or self._view(value)

    def _view(self, value: Value) -> Sum:
        """One term of one factor, which looks through views and gathers only."""
        if value not in self._views:
            self._views[value] = self._itself(value)
            node = self.editor.source(value)
            if node and node.target in VIEWS and self.editor.is_real(node):
                try:
                    self._views[value] = self._applied(node, self._view)
                except Inexpressible:
                    pass
        return self._views[value]

    def _itself(self, value: Value) -> Sum:
        return Sum([Term.of(value, self.shape(value))])

    # ---- views

    def _same(self, node: Node, read: Any, x: Value, *_: Any) -> Sum:
        need(x.meta.dtype is node.values[0].meta.dtype)
        return read(x)

    def _reshape(self, node: Node, read: Any, x: Value, *_: Any) -> Sum:
        return self._reshaped(read(x), self.shape(x), self.shape(node.values[0]))

    def _reshaped(self, x: Sum, old: Sequence[Size], new: Sequence[Size]) -> Sum:
        return x.each(lambda term: terms.reshaped(term, old, new))

    def _permute(self, node: Node, read: Any, x: Value, *dims: Any) -> Sum:
        order = list(range(len(x.meta.shape)))
        if node.target is aten.permute.default:
            order = list(dims[0])
        elif order:
            first, second = dims or (0, -1)
            order[first], order[second] = order[second], order[first]
        return read(x).each(lambda term: terms.permuted(term, order))

    def _expand(self, node: Node, read: Any, x: Value, *_: Any) -> Sum:
        return self._expanded(read(x), self.shape(x), self.shape(node.values[0]))

    def _expanded(self, x: Sum, old: Sequence[Size], new: Sequence[Size]) -> Sum:
        return x.each(lambda term: terms.expanded(term, old, new))

    def _start(self, start: Any, size: Size) -> int:
        need(type(start) is int and (start == 0 or isinstance(size, int)))
        return start and max(start + size * (start < 0), 0)

    def _narrowed(self, x: Sum, dim: int, start: int, length: Size) -> Sum:
        if not isinstance(length, int):
            raise Inexpressible
        pairs = [(term, part) for term in x.terms for part in terms.narrowed(term, dim, start, start + length)]
        # A sparse product is computed whole, in one pass over its operands, and sliced afterwards.
        cut = (term for term, part in pairs if part.places[dim].labels != term.places[dim].labels)
        need(not any(self.planner.coefficient(term) for term in cut))
        return Sum([part for _, part in pairs], x.nodes)

    def _slice(self, node: Node, read: Any, x: Value, dim: int, start: Any, end: Any, step: Any) -> Sum:
        old, new = self.shape(x), self.shape(node.values[0])
        need(type(step) is int and step == 1)
        if old == new:
            return read(x)
        return self._narrowed(read(x), dim % len(old), self._start(0 if start is None else start, old[dim]), new[dim])

    def _select(self, node: Node, read: Any, x: Value, dim: int, index: Any) -> Sum:
        old = self.shape(x)
        row = self._narrowed(read(x), dim % len(old), self._start(index, old[dim]), 1)
        return row.each(lambda term: term.placed(dim % len(old)))

    def _gather(self, node: Node, read: Any, *_: Any) -> Sum:
        if (rows := self.editor.rows(node)) is None:
            raise Inexpressible
        lookup = Lookup(rows.dim, rows.indices, "wrap" if rows.wraps else "raise")

        def gathered(x: Sum) -> Sum:
            return x.each(lambda term: terms.gathered(term, lookup, self.shape(rows.indices)[0], self.shape))

        # The pieces of a concatenation are gathered apart, so that a slice of the rows reads its own piece.
        for base in (read(rows.base), self._view(rows.base)):
            if base.terms and all(term.is_view for term in base.terms):
                with contextlib.suppress(Inexpressible):
                    need(
                        all(
                            terms.volume(t.places[rows.dim].labels) == self.shape(rows.base)[rows.dim]
                            for t in base.terms
                        )
                    )
                    return gathered(base)
        return gathered(self._itself(rows.base))

    # ---- sums

    def _add(self, node: Node, read: Any, *operands: Any) -> Sum:
        meta, shape = node.values[0].meta, self.shape(node.values[0])
        need(all(isinstance(x, Value) and x.meta.dtype is meta.dtype for x in operands))
        first, second = (self._expanded(read(x), self.shape(x), shape) for x in operands)
        second = second.scaled(node.kwargs.get("alpha", 1))
        return _total([first, second.scaled(-1 if node.target is aten.sub.Tensor else 1)])

    def _neg(self, node: Node, read: Any, x: Value) -> Sum:
        return read(x).scaled(-1)

    def _cat(self, node: Node, read: Any, pieces: Sequence[Value], dim: int) -> Sum:
        meta, parts, start = node.values[0].meta, [], 0
        dim %= len(meta.shape)
        for piece in pieces:
            part, length = read(piece), 1
            if node.target is aten.stack.default:
                part = part.each(lambda term: replace(term, places=_inserted(term.places, dim, terms.Place(0, ()))))
            else:
                length = self.shape(piece)[dim]  # type: ignore[assignment]
            need(isinstance(length, int) and piece.meta.dtype is meta.dtype)
            parts.append(part.each(lambda term, start=start: terms.shifted(term, dim, start)))
            start += length
        return _total(parts)

    def _unslice(self, node: Node, read: Any, x: Value, _: Any, dim: int, start: Any, *rest: Any) -> Sum:
        """The gradient of a slice, or with no `rest`, of a select."""
        shape = self.shape(node.values[0])
        dim, start = dim % len(shape), self._start(start, shape[dim])
        if not rest:
            return read(x).each(lambda term: replace(term, places=_inserted(term.places, dim, terms.Place(start, ()))))
        need(type(rest[1]) is int and rest[1] == 1)
        need(self.shape(x) == shape or isinstance(self.shape(x)[dim], int))
        return read(x).each(lambda term: terms.shifted(term, dim, start))

    def _sum(self, node: Node, read: Any, x: Value, dims: Sequence[int] | None, keep: bool) -> Sum:
        old = self.shape(x)
        need(old and x.meta.dtype is node.values[0].meta.dtype)
        chosen = sorted({dim % len(old) for dim in dims or range(len(old))})
        kept = [1 if dim in chosen else size for dim, size in enumerate(old)]
        total = read(x).each(lambda term: terms.reduced(term, chosen))
        return self._reshaped(total, kept, self.shape(node.values[0]))

    def _scatter(self, node: Node, read: Any, *_: Any) -> Sum:
        if (rows := self.editor.rows(node)) is None or rows.source is None:
            raise Inexpressible
        lookup, source = Lookup(rows.dim, rows.indices, "wrap" if rows.wraps else "raise"), read(rows.source)
        base = Sum([]) if self.editor.is_zeros(rows.base) else self._view(rows.base)
        return _total([base, source.each(lambda term: replace(term, scatter=lookup))])

    # ---- products

    def _operand(self, value: Value, other: Value) -> Sum:
        """Written out if that spares a large tensor, or lets the zeros of a coefficient skip some of it."""
        found, view, planner = self._written_out(value), self._view(value), self.planner
        if not found.terms or not all(term.fills(self.shape(value)) for term in found.terms):
            return view
        if all(term.is_view for term in found.terms):
            return found if len(found.terms) == 1 else view
        is_sparse = any(map(planner.has_pattern, found.terms))
        if any(map(planner.sums_a_wide_label, found.terms)):
            meets = self._written_out(other).terms
            meets_zeros = len(meets) == 1 and meets[0].is_view and planner.has_pattern(meets[0])
            return found if meets_zeros and not is_sparse else view
        factors = [factor for term in found.terms for factor in term.factors]
        largest = max(planner.count(factor.labels) for factor in factors)
        is_gathered = any(factor.lookup for factor in factors)
        return found if is_sparse or is_gathered or self.editor.numel(value) > largest else view

    def _product(self, left: Value, right: Value, aligned: Callable[[Sum, Value, int], Sum]) -> Sum:
        values = left, right
        need(left.meta.dtype is right.meta.dtype)
        sides = [self._operand(left, right), self._operand(right, left)]

        def length(side: int) -> int:
            return max(len(term.factors) for term in sides[side].terms)

        for side in sorted((0, 1), key=length, reverse=True):
            is_long = length(0) + length(1) > _MOST_FACTORS or math.prod(len(s.terms) for s in sides) > _MOST_MULTIPLIED
            if is_long or all(any(map(self.planner.has_pattern, each.terms)) for each in sides):
                sides[side] = self._view(values[side])
        first, second = (aligned(sides[side], values[side], side) for side in (0, 1))
        pairs = itertools.product(first.terms, second.terms)
        return Sum(list(itertools.starmap(terms.multiplied, pairs)), first.nodes | second.nodes)

    def _mul(self, node: Node, read: Any, left: Any, right: Any) -> Sum:
        if not isinstance(left, Value) or not isinstance(right, Value):
            need(isinstance(left, Value))
            return self._same(node, read, left).scaled(right)
        shape = self.shape(node.values[0])
        return self._product(left, right, lambda side, value, _: self._expanded(side, self.shape(value), shape))

    def _div(self, node: Node, read: Any, left: Any, right: Any) -> Sum:
        need(isinstance(left, Value) and type(right) in (int, float) and right != 0)
        return self._same(node, read, left).scaled(1 / right)

    def _matmul(self, node: Node, read: Any, left: Value, right: Value) -> Sum:
        *batch, rows, columns = result = self.shape(node.values[0])
        whole = (*batch, rows, inner := self.shape(left)[-1], columns)

        def aligned(side: Sum, value: Value, is_right: int) -> Sum:
            shape, dim = self.shape(value), len(batch) + (0 if is_right else 2)
            side = side.each(lambda term: replace(term, places=_inserted(term.places, dim, terms.Place(0, ()))))
            return self._expanded(side, _inserted(shape, dim, 1), whole)

        product = self._product(left, right, aligned)
        need(inner == 1 or not any(self._is_for_the_library(term) for term in product.terms))
        total = product.each(lambda term: terms.reduced(term, [len(batch) + 1]))
        return self._reshaped(total, (*batch, rows, 1, columns), result)

    def _is_for_the_library(self, product: Term) -> bool:
        """A dense matrix product is; and so is a batch of them that mixes the channels of a finished sparse product."""
        *batch, rows, inner, columns = (place.labels for place in product.places)
        if not any(batch):
            return not self.planner.is_sparse_over(product, inner)
        if len(product.factors) < 4 or not self.planner.has_pattern(product):
            return False
        loops = set(self.planner.loops(product))
        owners = Counter(label for factor in product.factors for label in factor.labels)
        return not loops.isdisjoint(inner) and any(owners[label] == 1 for label in loops.intersection(rows + columns))


def _inserted(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at:])


VIEWS: dict[Any, Callable[..., Sum]] = {
    **dict.fromkeys([aten.clone.default, aten._to_copy.default], Notation._same),
    **dict.fromkeys(views.RESHAPES, Notation._reshape),
    **dict.fromkeys([aten.permute.default, aten.t.default, aten.transpose.int], Notation._permute),
    aten.expand.default: Notation._expand,
    aten.slice.Tensor: Notation._slice,
    aten.select.int: Notation._select,
    **dict.fromkeys(GATHERS, Notation._gather),
}
RULES: dict[Any, Callable[..., Sum]] = {
    **VIEWS,
    **dict.fromkeys([aten.add.Tensor, aten.sub.Tensor], Notation._add),
    aten.neg.default: Notation._neg,
    **dict.fromkeys([aten.cat.default, aten.stack.default], Notation._cat),
    **dict.fromkeys([aten.slice_backward.default, aten.select_backward.default], Notation._unslice),
    aten.sum.dim_IntList: Notation._sum,
    **dict.fromkeys(SCATTERS, Notation._scatter),
    **dict.fromkeys([aten.mul.Tensor, aten.mul.Scalar], Notation._mul),
    **dict.fromkeys([aten.div.Tensor, aten.div.Scalar], Notation._div),
    **dict.fromkeys([aten.mm.default, aten.bmm.default], Notation._matmul),
}
