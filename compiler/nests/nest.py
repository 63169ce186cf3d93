"""A nest: results, the updates that make them, and checks that run for their effect alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import TensorType
from kcompile.nests import build
from kcompile.nests.scalars import TRUE, Node, Place, Read, Scan, Var, bounds_in, current_line, walk


@dataclass(frozen=True, eq=False)
class Update:
    """For every value of `loops`, outermost first, where `mask` holds: combine `value` in at `coordinates`.

    Updates whose loops begin alike share those loops. The mask guards the store alone, not what `value` reads.
    """

    loops: tuple[Var, ...]
    coordinates: tuple[Size, ...]
    value: Node
    mask: Node = TRUE
    line: Place = field(default_factory=current_line)

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*bounds_in(*self.coordinates), self.mask, self.value)

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        """All that it computes, operands first."""
        return walk(*self.roots)

    @property
    def is_scatter(self) -> bool:
        return bool(bounds_in(*self.coordinates))


@dataclass(eq=False)
class Result:
    """Starts as `init`: a tensor, a number everywhere, or None if the updates `set` every element.

    Two updates that `set` must not reach the same element. One with no data in its coordinates reaches each once.
    """

    type: TensorType
    updates: list[Update]
    combiner: str = "set"
    init: SSAValue | Number | None = None

    @property
    def is_map(self) -> bool:
        """Whether each element is one expression of its coordinates, which a reader could compute itself."""
        if self.init is not None or len(self.updates) != 1 or self.updates[0].mask is not TRUE:
            return False
        (update,) = self.updates
        varying = [at for at, size in zip(update.coordinates, self.type.shape, strict=True) if (at, size) != (0, 1)]
        if len(varying) != len(update.loops) or set(varying) != set(update.loops):
            return False
        return not any(isinstance(node, Scan) for node in update.nodes)


@dataclass(eq=False)
class Nest:
    results: list[Result]
    checks: list[Update] = field(default_factory=list)
    """Each computes its value, for what that raises, and stores nothing."""
    line: Place = field(default_factory=current_line)

    @property
    def updates(self) -> Iterator[Update]:
        for result in self.results:
            yield from result.updates
        yield from self.checks

    def nodes(self) -> list[Node]:
        updates = list(self.updates)
        return list(updates[0].nodes) if len(updates) == 1 else walk(*(root for each in updates for root in each.roots))

    def tensors_read(self) -> list[SSAValue]:
        return list(dict.fromkeys(node.tensor for node in self.nodes() if isinstance(node, Read)))

    def transform(self, change: Callable[[Update], Sequence[Update]]) -> None:
        """Puts `change(update)` in the place of every update and check."""
        for result in self.results:
            result.updates = [new for update in result.updates for new in change(update)]
        self.checks = [new for update in self.checks for new in change(update)]


def variables(extents: Sequence[Size]) -> tuple[Var, ...]:
    """A new loop variable for each extent."""
    return tuple(Var(extent) for extent in extents)


def tabulate(type: TensorType, element: Callable[[tuple[Var, ...]], Node]) -> Result:
    """The map whose element at each coordinate is `element(coordinates)`."""
    loops = variables(type.shape)
    return Result(type, [Update(loops, loops, element(loops))])


def copy(tensor: SSAValue, type: TensorType) -> Result:
    """`tensor` with the strides of `type`."""
    return tabulate(type, lambda at: build.read(tensor, at))
