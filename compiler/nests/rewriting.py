"""Substitution in scalar graphs: of loop variables, of reads, and of a guard that the whole computation falls under."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Atom, Size
from kcompile.nests import build
from kcompile.nests.nest import Update
from kcompile.nests.scalars import (
    TRUE,
    Apply,
    Bound,
    Check,
    Constant,
    Coordinate,
    Final,
    Fold,
    Index,
    Node,
    NonNegative,
    Read,
    Scan,
    Var,
    While,
    at_line,
)


def first_variable(extent: Size, taken: Container[Var]) -> Var:
    """The variable of this extent with the lowest tag that is not taken."""
    return next(variable for tag in itertools.count() if (variable := Var(extent, tag)) not in taken)


@sizes.memoised
def shared_variables(*extents: Size) -> tuple[Var, ...]:
    """The variables that reading gives to loops of these extents, one inside the other. One of extent 1 has none."""
    return tuple(Var(extent, extents[:depth].count(extent)) for depth, extent in enumerate(extents) if extent != 1)


class Rewrite:
    """Rebuilds nodes, simplifying them, and remembers what each became.

    `variables` says what loop variables become. Under `guard`, nothing is read or raised where it is false, though
    `variables` may then be out of range. `hook` may give a node's replacement, which is taken as it is, or None.
    """

    def __init__(
        self,
        variables: Mapping[Var, Size] | None = None,
        guard: Node = TRUE,
        hook: Callable[[Node], Node | None] | None = None,
    ) -> None:
        self.variables = {old: new for old, new in (variables or {}).items() if old is not new}
        self.guard = guard
        self.hook = hook
        self._done: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Node:
        if self.hook is None and self.guard is TRUE and node.free.isdisjoint(self.variables):
            return node
        new = self._done.get(node)
        if new is None:
            new = self.hook(node) if self.hook else None
            if new is None:
                with at_line(node.line):
                    new = self._rebuild(node)
            self._done[node] = new
        return new

    def size(self, size: Size) -> Size:
        return sizes.substitute(size, self._atom)

    def update(self, update: Update, loops: tuple[Var, ...] | None = None) -> Update:
        return replace(
            update,
            loops=update.loops if loops is None else loops,
            coordinates=tuple(map(self.size, update.coordinates)),
            value=self(update.value),
            mask=self(update.mask),
        )

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Var):
            return self.variables.get(atom, atom)
        if not isinstance(atom, Coordinate):
            return atom
        new = self(atom.bound)
        known = Coordinate(new) if isinstance(new, Bound) else build.as_size(new)
        assert known is not None
        return known

    def _rebuild(self, node: Node) -> Node:
        match node:
            case Apply(function="select") if isinstance(condition := self(node.operands[0]), Constant):
                return self(node.operands[1 if condition.value else 2])
            case Apply():
                operands = tuple(map(self, node.operands))
                if operands == node.operands:
                    return node
                if node.function in ("cast", "bitcast"):
                    return (build.cast if node.function == "cast" else build.bitcast)(operands[0], node.dtype)
                return build.apply(node.function, *operands)
            case Read():
                return build.read(node.tensor, [self.size(at) for at in node.coordinates], self.guard & self(node.mask))
            case Index():
                return build.index(self.size(node.size))
            case NonNegative():
                return build.non_negative(self.size(node.size))
            case Bound():
                at = build.bound(self(node.value), node.size, node.mode, self.guard & self(node.mask))
                return at.bound if isinstance(at, Coordinate) else build.index(at)
            case Check():
                value, holds, first, second = map(self, node.operands)
                return build.check(value, holds | ~self.guard, node.error, node.message, first, second)
            case Fold():
                return self._rebuild_fold(node)
            case Scan():
                variable = self.size(node.variable)
                if variable == 0:
                    return self(node.value)
                assert isinstance(variable, Var), "a scan needs a loop of its own"
                return build.scan(node.combiner, variable, self(node.value))
            case While():
                starts, nexts = [*map(self, node.starts)], [*map(self, node.nexts)]
                condition = self.guard & self(node.condition)
                return build.repeat(node.carried, starts, condition, nexts, node.is_open)[0].operands[0]
            case Final():
                loop = self(node.loop)
                assert isinstance(loop, While)
                return build.final(loop, node.position)
        return node

    def _rebuild_fold(self, fold: Fold) -> Node:
        variable, inner = fold.variable, self
        taken = self.guard.free.union(*(sizes.free(self.variables.get(old, old)) for old in fold.free))
        if self.hook is None:
            # Folds that compute the same thing become the same node, and share a variable with loops beside them.
            variable = first_variable(variable.extent, taken)
        elif variable in taken:
            variable = Var(variable.extent)
        if variable is not fold.variable or variable in self.variables:
            inner = Rewrite({**self.variables, fold.variable: variable}, self.guard, self.hook)
        start, stop = self.size(fold.start), self.size(fold.stop)
        value = inner(fold.value)
        if fold.is_ragged and self.guard is not TRUE:
            # Outside the guard the limits may be anything.
            start, stop = sizes.maximum(start, 0), sizes.minimum(stop, variable.extent)
        return build.fold(fold.combiner, variable, value, start, stop)


def substitute(node: Node, variables: Mapping[Var, Size]) -> Node:
    return Rewrite(variables)(node)


def at_element(update: Update, coordinates: Sequence[Size], guard: Node = TRUE) -> Rewrite:
    """What turns the update of a map into its element at `coordinates`."""
    pairs = zip(update.coordinates, coordinates, strict=True)
    return Rewrite({variable: at for variable, at in pairs if isinstance(variable, Var)}, guard)


def element_of(update: Update, coordinates: Sequence[Size], guard: Node = TRUE) -> Node:
    return at_element(update, coordinates, guard)(update.value)


def guarded(node: Node, guard: Node) -> Node:
    """`node`, reading and raising nothing where `guard` is false. Its value there is arbitrary."""
    return Rewrite(guard=guard)(node)
