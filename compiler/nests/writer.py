"""From a `Nest` to a `loops.nest` op: this is where each computation gets its place.

A node goes into the outermost loop that binds all its variables, before any inner loop that needs it. Folds over the
same range that do not need each other share one loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, IntAttr, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from kcompile.dialects import loops, scalars, schedule, sizes
from kcompile.dialects.sizes import Atom, Size, Slot
from kcompile.dialects.syntax import NumberAttr, SizesAttr, location
from kcompile.dialects.types import INDEX
from kcompile.nests import scalars as graph
from kcompile.nests.nest import Nest, Update
from kcompile.nests.scalars import TRUE, Coordinate, Fold, Node, Place, Read, Var, While

_text = functools.lru_cache(maxsize=1024)(StringAttr)


class Prefetch(NamedTuple):
    of: SSAValue | int
    """A tensor, or the number of a result."""
    coordinates: Sequence[Size]


@dataclass(frozen=True)
class Tuning:
    """What a schedule adds to the loops as they are written."""

    keeps: Callable[[Node, Var], bool] = lambda node, variable: False
    """Whether a later loop over the variable should recall the node from an earlier one, not compute it again."""
    prefetches: Callable[[Var, Sequence[Node]], Iterable[Prefetch]] = lambda variable, roots: ()
    """What to prefetch at the end of the loop over the variable that computes these roots."""
    written: Callable[[loops.LoopOp, Var], None] = lambda op, variable: None
    """Told of each loop and fold, with its variable."""


@dataclass(eq=False)
class _Scope:
    block: Block
    outer: _Scope | None = None
    binds: frozenset[Any] = frozenset()
    variable: Var | None = None
    is_whole: bool = True
    roots: Sequence[Node] = ()
    """What it is there to compute."""
    values: dict[Node, SSAValue] = field(default_factory=dict)
    finished: list[_Scope] = field(default_factory=list)
    rows: dict[Node, StringAttr] = field(default_factory=dict)

    def home(self, free: frozenset[Any]) -> _Scope:
        scope = self
        while scope.outer is not None and scope.binds.isdisjoint(free):
            scope = scope.outer
        assert scope.outer is not None or not free, f"no loop binds {set(free)}"
        return scope

    def loop(self, variable: Var, roots: Sequence[Node], is_whole: bool = True) -> _Scope:
        return _Scope(Block(arg_types=[INDEX]), self, variable.free, variable, is_whole, roots)

    def needs(self, free: frozenset[Any]) -> set[Node]:
        """The nodes in which these variables are this scope's. Two loops apart may have one variable."""
        found, pending = set(), list(self.roots)
        while pending:
            if (node := pending.pop()) not in found and not self.binds.isdisjoint(node.free):
                found.add(node)
                pending += node.operands[:-1] if isinstance(node, Fold) and node.variable in free else node.operands
        return found


def write_nest(nest: Nest, tuning: Tuning | None = None) -> loops.NestOp:
    top = _Scope(Block())
    targeted = [(target, update) for target, result in enumerate(nest.results) for update in result.updates]
    _Writer(nest, tuning or Tuning()).updates([*((None, check) for check in nest.checks), *targeted], top, 0)
    results = nest.results
    op = loops.NestOp.of([r.type for r in results], [r.combiner for r in results], [r.init for r in results], top.block)
    op.location = location(nest.line)
    return op


class _Writer:
    def __init__(self, nest: Nest, tuning: Tuning) -> None:
        self.line = nest.line
        self.tuning = tuning
        self.finals: dict[tuple[Node, _Scope], Sequence[SSAValue]] = {}
        self.row_count = 0
        self.siblings: dict[tuple[Any, ...], list[Fold]] = {}
        # Two folds at the same height cannot need each other.
        self.heights: dict[Node, int] = {}
        for node in nest.nodes():
            below = max((self.heights[operand] for operand in node.operands), default=0)
            self.heights[node] = below + isinstance(node, Fold)
            if isinstance(node, Fold):
                self.siblings.setdefault(self.kinship(node), []).append(node)

    def kinship(self, fold: Fold) -> tuple[Any, ...]:
        return fold.variable, fold.start, fold.stop, fold.free, self.heights.get(fold)

    def add(
        self,
        scope: _Scope,
        kind: type[Operation],
        line: Place,
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        body: _Scope | None = None,
        **properties: Attribute,
    ) -> Sequence[SSAValue]:
        op = kind.create(
            operands=operands,
            result_types=types,
            properties=properties,
            location=location(line or self.line),
            regions=[Region(body.block)] if body else (),
        )
        scope.block.add_op(op)
        if body:
            scope.finished.append(body)
            if isinstance(op, loops.LoopOp) and body.variable is not None:
                self.tuning.written(op, body.variable)
        return op.results

    def updates(self, updates: list[tuple[int | None, Update]], scope: _Scope, depth: int) -> None:
        """Stores come last, after all that the iteration reads, so that a result can take the place of an operand."""
        inner: dict[Var, list[tuple[int | None, Update]]] = {}
        here = []
        for target, update in updates:
            if len(update.loops) > depth:
                inner.setdefault(update.loops[depth], []).append((target, update))
            else:
                here.append((target, update))
        for _, update in here:
            for root in update.roots:
                if root is not TRUE:
                    self.value(root, scope)
        for variable, group in inner.items():
            roots = [root for _, update in group for root in update.roots]
            body = scope.loop(variable, roots)
            self.hoist_folds(body)
            self.updates(group, body, depth + 1)
            self.prefetch(body)
            self.add(scope, loops.ForOp, group[0][1].line, body=body, at=SizesAttr((variable.extent,)))
        for target, update in here:
            if target is not None:
                at, indices = self.expressions(update.coordinates, scope)
                operands = [self.value(update.value, scope), *indices, *self.mask(update.mask, scope)]
                self.add(scope, loops.UpdateOp, update.line, operands, at=at, target=IntAttr(target))

    def hoist_folds(self, body: _Scope) -> None:
        """Writes the folds that go before this loop first, so that the loop can recall what they computed."""
        assert body.outer is not None
        bound_outside: set[Any] = set()
        scope: _Scope | None = body.outer
        while scope is not None:
            bound_outside |= scope.binds
            scope = scope.outer
        pending = [root for root in body.roots if self.heights.get(root)]
        seen = set(pending)
        while pending:
            node = pending.pop()
            if node.free <= bound_outside - body.binds and not isinstance(node, While | graph.Scan):
                self.value(node, body.outer)
            elif not isinstance(node, Fold) or node.variable not in bound_outside:
                below = [operand for operand in node.operands if self.heights[operand] and operand not in seen]
                seen.update(below)
                pending += below

    def prefetch(self, body: _Scope) -> None:
        assert body.variable is not None
        for source, coordinates in self.tuning.prefetches(body.variable, body.roots):
            at, indices = self.expressions(coordinates, body)
            if isinstance(source, int):
                self.add(body, schedule.PrefetchResultOp, None, indices, at=at, target=IntAttr(source))
            else:
                self.add(body, schedule.PrefetchOp, None, [source, *indices], at=at)

    def expressions(self, expressions: Sequence[Size], scope: _Scope) -> tuple[SizesAttr, list[SSAValue]]:
        indices: list[SSAValue] = []

        def slot(atom: Atom) -> Size:
            if isinstance(atom, Var):
                value: SSAValue = scope.home(atom.free).block.args[0]
            elif isinstance(atom, Coordinate):
                value = self.value(atom.bound, scope)
            else:
                return atom
            if value not in indices:
                indices.append(value)
            return Slot(indices.index(value))

        return SizesAttr(tuple(sizes.substitute(size, slot) for size in expressions)), indices

    def mask(self, mask: Node, scope: _Scope) -> list[SSAValue]:
        return [] if mask is TRUE else [self.value(mask, scope)]

    def value(self, node: Node, scope: _Scope) -> SSAValue:
        if isinstance(node, graph.HostNumber):
            return node.value
        scope = scope.home(node.free)
        value = scope.values.get(node)
        if value is None:
            value = scope.values[node] = self.recall(node, scope) or self.compute(node, scope)
        return value

    def recall(self, node: Node, scope: _Scope) -> SSAValue | None:
        if scope.outer is None or scope.variable is None or not scope.is_whole or isinstance(node, graph.Bound):
            return None
        for earlier in scope.outer.finished:
            if earlier.variable is not scope.variable or not earlier.is_whole or node not in earlier.values:
                continue
            if node not in earlier.rows:
                if not self.tuning.keeps(node, scope.variable):
                    return None
                earlier.rows[node] = _text(f"row{self.row_count}")
                self.row_count += 1
                kept = earlier.values[node]
                assert isinstance(kept.owner, Operation)
                keep = schedule.KeepOp.create(
                    operands=[kept], properties={"row": earlier.rows[node]}, location=kept.owner.location
                )
                earlier.block.insert_op_after(keep, kept.owner)
            return self.add(scope, schedule.RecallOp, node.line, (), [node.dtype.scalar_type], row=earlier.rows[node])[
                0
            ]
        return None

    def compute(self, node: Node, scope: _Scope) -> SSAValue:
        types = [node.dtype.scalar_type]
        add = functools.partial(self.add, scope)
        match node:
            case graph.Apply():
                operands = [self.value(operand, scope) for operand in node.operands]
                return add(scalars.ApplyOp, node.line, operands, types, function=_text(node.function))[0]
            case graph.Constant():
                return add(scalars.ConstantOp, None, (), types, value=NumberAttr(node.value))[0]
            case Read():
                at, indices = self.expressions(node.coordinates, scope)
                return add(
                    scalars.ReadOp, node.line, [node.tensor, *indices, *self.mask(node.mask, scope)], types, at=at
                )[0]
            case graph.Index() | graph.NonNegative():
                at, indices = self.expressions([node.size], scope)
                kind = scalars.IndexOp if isinstance(node, graph.Index) else scalars.NonNegativeOp
                return add(kind, None, indices, types, at=at)[0]
            case graph.Bound():
                operands = [self.value(node.value, scope), *self.mask(node.mask, scope)]
                size = SizesAttr((node.size,))
                return add(scalars.BoundOp, node.line, operands, [INDEX], at=size, mode=_text(node.mode))[0]
            case graph.Check():
                operands = [self.value(operand, scope) for operand in node.operands]
                error, message = _text(node.error), _text(node.message)
                return add(scalars.CheckOp, node.line, operands, types, error=error, message=message)[0]
            case graph.Scan():
                assert scope.variable is node.variable, "a scan's loop must be the innermost that it depends on"
                return add(
                    loops.ScanOp, node.line, [self.value(node.value, scope)], types, combiner=_text(node.combiner)
                )[0]
            case graph.Final():
                return self.repeat(node.loop, scope)[node.position]
        assert isinstance(node, Fold)
        return self.fold(node, scope)

    def fold(self, fold: Fold, scope: _Scope) -> SSAValue:
        folds = [other for other in self.siblings.get(self.kinship(fold), [fold]) if other not in scope.values]
        if len(folds) > 1 and scope.outer is not None:
            needed = scope.needs(fold.free)
            folds = [other for other in folds if other is fold or other in needed]
        limits = (fold.start, fold.stop) if fold.is_ragged else ()
        at, indices = self.expressions((fold.variable.extent, *limits), scope)
        body = scope.loop(fold.variable, [other.value for other in folds], not fold.is_ragged)
        self.hoist_folds(body)
        terms = [self.value(root, body) for root in body.roots]
        self.prefetch(body)
        self.add(body, loops.YieldOp, fold.line, terms)
        types = [other.dtype.scalar_type for other in folds]
        combiners = ArrayAttr([_text(other.combiner) for other in folds])
        totals = self.add(scope, loops.FoldOp, fold.line, indices, types, body, at=at, combiners=combiners)
        scope.values.update(zip(folds, totals, strict=True))
        return scope.values[fold]

    def repeat(self, loop: While, scope: _Scope) -> Sequence[SSAValue]:
        if (loop, scope) not in self.finals:
            starts = [self.value(start, scope) for start in loop.starts]
            types = [start.type for start in starts]
            body = _Scope(Block(arg_types=types), scope, frozenset(loop.carried), roots=(loop.condition, *loop.nexts))
            body.values.update(zip(loop.carried, body.block.args, strict=True))
            self.add(body, loops.YieldOp, loop.line, [self.value(root, body) for root in body.roots])
            marks = {"open": UnitAttr()} if loop.is_open else {}
            self.finals[loop, scope] = self.add(scope, loops.WhileOp, loop.line, starts, types, body, **marks)
        return self.finals[loop, scope]


def replace_nest(old: loops.NestOp, nest: Nest, tuning: Tuning | None = None) -> loops.NestOp:
    """Puts `nest` in the place of an op with the same results."""
    new = write_nest(nest, tuning)
    new.attributes.update(old.attributes)
    Rewriter.replace_op(old, new)
    return new
