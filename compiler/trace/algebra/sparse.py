"""Computes a chain of products in one step, over the non-zeros of a coefficient tensor that is in it.

The graph is walked from its results. A value that is needed as a tensor is written in index notation, and if that
pays, becomes one node that reads the chain's operands. What lay between is then needed by nothing. Derivatives are
chains of the same kind, so they need no rules of their own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kcompile import ops
from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.nests.scalars import Var
from kcompile.ops.polynomials import Polynomial
from kcompile.trace import private
from kcompile.trace.algebra.editing import Editor
from kcompile.trace.algebra.entries import Enumeration
from kcompile.trace.algebra.notation import RULES, VIEWS, Notation, Sum
from kcompile.trace.algebra.planning import Planner
from kcompile.trace.algebra.terms import Factor, Labels, Lookup, Term, position
from kcompile.trace.devices import Placement
from kcompile.trace.graph import Constant, Generated, Meta, Node, Value
from kcompile.trace.patterns import Patterns

aten = torch.ops.aten

# In multiply-adds of a large matrix product, of which a core does about 32 in a cycle.
_MOVED = 16  # an element that a product writes, or reads, in memory
_WITHOUT_CHANNELS = 8  # how much slower a loop is that has no channels to run along
_FEWEST_CHANNELS = 16
_MOST_ENTRIES = 1 << 19


def rewrite(editor: Editor, patterns: Patterns, placement: Placement) -> bool:
    planner = Planner(editor, patterns)
    chosen = _chosen(editor, planner, ())
    if any(not found.nodes.isdisjoint(chosen.keys() - {node}) for node, found in chosen.items()):
        chosen = _chosen(editor, planner, {node.values[0] for node in chosen})
    writer = _Writer(planner, placement)
    for node, found in reversed(chosen.items()):
        editor.redefine(node, *writer.call(found.terms, node.values[0].meta, node))
    return bool(chosen)


def _chosen(editor: Editor, planner: Planner, stored: Collection[Value]) -> dict[Node, Sum]:
    """The nodes to redefine, last first."""
    notation, promising = Notation(editor, planner, stored), _promising(editor, planner)
    for node in promising:
        notation.of_node(node)  # in order, so that none recurses far
    needed, effects, chosen = set(editor.outputs), set(editor.graph.effects), {}
    for node in reversed(editor.graph.nodes):
        if node.target in RULES and not node.binds and node not in effects and needed.isdisjoint(node.values):
            continue
        found = notation.of_node(node) if node in promising and not node.is_final and node.target not in VIEWS else None
        if found and _pays(planner, found):
            chosen[node] = found
            needed.update(factor.value for term in found.terms for factor in term.factors)
            lookups = (x for term in found.terms for x in (term.scatter, *(factor.lookup for factor in term.factors)))
            needed.update(lookup.indices for lookup in lookups if lookup)
        else:
            needed.update(node.operands)
    return chosen


def _promising(editor: Editor, planner: Planner) -> dict[Node, None]:
    """The nodes that a sparse tensor, or gathered rows that are wide enough to hold channels, can reach."""
    found: dict[Node, None] = {}
    for node in editor.graph.nodes:
        if node.target not in RULES or not editor.is_real(node):
            continue
        rows = editor.rows(node)
        is_wide = rows and editor.numel(rows.base) > 2 * _FEWEST_CHANNELS * editor.estimate(
            editor.shape(rows.base)[rows.dim]
        )
        if is_wide or any(item.node in found or planner.pattern(item) for item in node.operands):
            found[node] = None
    return found


def _pays(planner: Planner, found: Sum) -> bool:
    # Planning is slow, and could not change the answer for these.
    if not any(planner.has_pattern(term) or _has_interleaved_rows(planner, term) for term in found.terms):
        return False
    pieces, editor = [piece for term in found.terms for piece in planner.pieces(term)], planner.editor
    if not any(map(planner.coefficient, pieces)):
        is_plain = len(pieces) == len(found.terms) and all(len(planner.loops(piece)) <= 2 for piece in pieces)
        if not is_plain or not any(_has_interleaved_rows(planner, piece) for piece in pieces):
            return False
    if sum(planner.points(piece) // max(planner.count(planner.loops(piece)), 1) for piece in pieces) > _MOST_ENTRIES:
        return False
    ours = theirs = 0
    for piece in pieces:
        slowdown = 1 if len(planner.loops(piece)) > 1 else _WITHOUT_CHANNELS
        ours += planner.points(piece) * max(len(piece.factors) - 1, 2) * slowdown
    for node in found.nodes:
        if node.target in (aten.mm.default, aten.bmm.default):
            theirs += editor.numel(node.values[0]) * editor.estimate(editor.shape(node.args[0])[-1])
            theirs += _MOVED * sum(map(editor.numel, (*node.operands, *node.values)))
        elif node.target is aten.mul.Tensor:
            theirs += _MOVED // 2 * editor.numel(node.values[0])
    return ours < theirs


def _has_interleaved_rows(planner: Planner, term: Term) -> bool:
    """Whether it gathers or scatters rows in which each channel has several components, and multiplies those."""
    if len(term.factors) < 2 or not (term.scatter or any(factor.lookup for factor in term.factors)):
        return False
    loops = planner.loops(term)
    if len(loops) != 2 or planner.count(loops[1:]) < _FEWEST_CHANNELS:
        return False
    if any(factor.lookup and factor.lookup.parts > 1 for factor in term.factors):
        return True
    rows = [factor.labels for factor in term.factors if factor.lookup] + [term.kept] * bool(term.scatter)
    return any(loops[1] in labels[:-1] and labels[-1] not in loops for labels in rows)


def _key(term: Term) -> Any:
    """Equal for terms that differ only in the names of their labels."""
    labels = dict.fromkeys((*term.kept, *(label for factor in term.factors for label in factor.labels), *term.summed))
    term = term.split({label: (Var(label.extent, tag),) for tag, label in enumerate(labels)})
    return term.scale, term.factors, term.places, frozenset(term.summed), term.scatter


class _Writer:
    def __init__(self, planner: Planner, placement: Placement) -> None:
        self.planner, self.editor, self.placement = planner, planner.editor, placement
        self._partial: dict[Any, Value] = {}

    def call(self, terms: Sequence[Term], meta: Meta, node: Node) -> tuple[Generated, list[Any]]:
        """A target and its arguments."""
        terms = self._without_splits(terms, node)
        found = Enumeration(self.planner, terms)
        tables = zip(found.tables or (), (torch.int32, meta.dtype), strict=False)
        operands = [*found.operands, *(self._constant(table, dtype, meta.device) for table, dtype in tables)]
        lower = functools.partial(_lower, found.polynomial, node.line)
        again = functools.partial(_by_einsum, terms, meta, found.operands, self.editor.extent)
        return Generated("a sum of products", lower, again, repr(found.polynomial)), operands

    def _constant(self, table: np.ndarray, dtype: torch.dtype, device: torch.device) -> Value:
        real = self.placement.real(device)
        is_absent = real.type == "cuda" and not torch.cuda.is_available()  # code for a GPU is being inspected
        with private.eagerly():
            tensor = torch.from_numpy(table).to("cpu" if is_absent else real, dtype)
        return self.editor.add(Constant(tensor), (), Meta(dtype, table.shape, (1,), device))

    def _without_splits(self, terms: Sequence[Term], node: Node) -> list[Term]:
        """Partial products that meet the same other factors are added up first."""
        whole, groups = [], defaultdict(list)
        for term in terms:
            if split := self.planner.split(term):
                groups[_key(_reading(split.outer, None))].append(split)
            else:
                whole.append(term)
        outers = []
        for splits in groups.values():
            inners, outer = [split.inner for split in splits], splits[0].outer
            if len(inners) == 1:
                inners, outer = [replace(inners[0], scale=1.0)], replace(outer, scale=inners[0].scale)
            key, meta = tuple(map(_key, inners)), outer.factors[-1].value.meta
            if key not in self._partial:
                self._partial[key] = self.editor.add(*self.call(inners, meta, node), meta)
            outers.append(_reading(outer, self._partial[key]))
        return whole + (self._without_splits(outers, node) if outers else [])


def _reading(outer: Term, partial: Any) -> Term:
    return replace(outer, factors=(*outer.factors[:-1], outer.factors[-1]._replace(value=partial)))


def _lower(polynomial: Polynomial, line: Any, block: Any, types: Sequence[Any], *operands: Any) -> list[Any]:
    return [polynomial.lower(ops.Builder(block, line, types[0].device), types[0], operands).value]


def _by_einsum(terms: Sequence[Term], meta: Meta, values: Sequence[Any], extent: Any, *operands: Any) -> list[Tensor]:
    """The same sum in torch's ops, for `vmap` to batch."""
    tensors = {value: tensor for value, tensor in zip(values, operands, strict=False) if isinstance(value, Value)}

    def indices(at: Sequence[Size], lookup: Lookup | None, labels: Labels) -> tuple[Tensor, ...]:
        found = [torch.full([1] * len(labels), sizes.terms(size).get((), 0), device=meta.device) for size in at]
        for axis, label in enumerate(labels):
            steps = torch.arange(extent(label.extent), device=meta.device).view(-1, *[1] * (len(labels) - axis - 1))
            for dim, size in enumerate(at):
                found[dim] = found[dim] + steps * extent(slope) if (slope := sizes.slope(size, label)) else found[dim]
        if lookup:
            found[lookup.dim] = tensors[lookup.indices][found[lookup.dim]].long()
        return tuple(found)

    def source(factor: Factor) -> Tensor:
        tensor, lookup = tensors[factor.value], factor.lookup
        return tensor.unflatten(lookup.dim, (-1, lookup.parts)) if lookup and lookup.parts > 1 else tensor

    total = torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
    for term in terms:
        parts = [(source(f)[indices(f.at, f.lookup, f.labels)], f.labels) for f in term.factors]
        unused = set(term.labels).difference(*(labels for _, labels in parts))
        parts += [(total.new_ones(extent(label.extent)), (label,)) for label in term.labels if label in unused]
        numbered = (item for tensor, labels in parts for item in (tensor, list(map(term.labels.index, labels))))
        value = torch.einsum(*numbered, list(range(len(term.kept)))) * term.scale
        at = indices([place.start + position(place.labels) for place in term.places], term.scatter, term.kept)
        total = total.index_put(at, value, accumulate=True) if at else total + value
    return [total]
