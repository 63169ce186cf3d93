"""Control flow without branches: every statement is interpreted under a condition, and variables meet in selects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kcompile.kernels import matrices, values
from kcompile.kernels.complexes import Complex
from kcompile.kernels.matrices import Matrix
from kcompile.kernels.values import Scalar
from kcompile.nests import build
from kcompile.nests.scalars import FALSE, Node

NOTHING = object()
"""What a variable holds before it is set. It gives way to whatever it meets."""


class Key:
    """Something that has a value on a path."""

    OUTLIVES_LOOPS = False
    """Whether it has a value after a loop that is the first to set it."""

    def initial(self) -> Any:
        """Its value on a path that has not set it."""
        return NOTHING


@dataclass(frozen=True)
class Local(Key):
    depth: int
    name: str


@dataclass(frozen=True)
class Unset(Key):
    """Whether a local that only some paths set is still without a value."""

    local: Local

    def initial(self) -> Any:
        return False


@dataclass(frozen=True)
class Conflict:
    """What a variable holds where paths give it values that no select can choose between. Reading it is an error."""

    reason: str


@dataclass
class Path:
    active: Node
    variables: dict[Key, Any]

    def __getitem__(self, key: Key) -> Any:
        if key in self.variables:
            return self.variables[key]
        return key.local not in self.variables if isinstance(key, Unset) else key.initial()

    def __setitem__(self, key: Key, value: Any) -> None:
        self.variables[key] = value
        if isinstance(key, Local):
            self.variables.pop(Unset(key), None)

    def has(self, key: Local) -> bool:
        """Whether every way here has set the variable."""
        return self[key] is not NOTHING and self[Unset(key)] is False

    def where(self, condition: Node) -> Path:
        return Path(self.active & condition, dict(self.variables))


def same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if type(first) is not type(second):
        return False
    if isinstance(first, Matrix):
        return (first.shape, first.origins) == (second.shape, second.origins) and same(first.parts, second.parts)
    # The spelling tells 0.0 from -0.0.
    return first is second or (repr(first) == repr(second) if isinstance(first, float) else first == second)


def either(condition: Node, first: Any, second: Any) -> Any:
    if second is NOTHING or same(first, second) or isinstance(first, Conflict):
        return first
    if first is NOTHING or isinstance(second, Conflict):
        return second
    if values.is_number(first) and values.is_number(second):
        return values.choose(condition, first, second)
    if all(isinstance(value, Complex) or values.is_number(value) for value in (first, second)):
        return Complex(*either(condition, Complex.of(first).parts, Complex.of(second).parts))
    arrays = [value for value in (first, second) if not values.is_number(value)]
    if all(isinstance(value, Matrix) and value.shape == arrays[0].shape for value in arrays):
        chosen = matrices.each(functools.partial(either, condition), first, second)
        return replace(chosen, origins=frozenset().union(*(value.origins for value in arrays)))
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        items = tuple(either(condition, *pair) for pair in zip(first, second, strict=True))
        return next((item for item in items if isinstance(item, Conflict)), items)
    mine, theirs = values.describe(first), values.describe(second)
    return Conflict(f"is {mine} on one path and {'another' if mine == theirs else theirs} on another")


def joined(first: Path, second: Path, condition: Node | None = None) -> Path:
    """Two paths that exclude each other, as one. `condition`, if given, tells the first from the second."""
    if first.active is FALSE or second.active is FALSE:
        return second if first.active is FALSE else first
    condition = condition or first.active
    keys = [*(first.variables | second.variables)]
    keys += [
        Unset(key) for key in keys if isinstance(key, Local) and (key in first.variables) != (key in second.variables)
    ]
    return Path(first.active | second.active, {key: either(condition, first[key], second[key]) for key in keys})


def all_joined(paths: Sequence[Path]) -> Path:
    return functools.reduce(lambda later, earlier: joined(earlier, later), reversed(paths))


def scalars_in(value: Any) -> Iterator[Scalar]:
    if isinstance(value, tuple):
        for item in value:
            yield from scalars_in(item)
    elif isinstance(value, Complex | Matrix):
        yield from scalars_in(value.parts)
    elif values.is_number(value):
        yield values.scalar(value)


def with_nodes(template: Any, node_for: Callable[[Node], Node]) -> Any:
    """`template`, with each of its numbers' nodes replaced."""
    if isinstance(template, tuple):
        return tuple(with_nodes(item, node_for) for item in template)
    if isinstance(template, Complex):
        return Complex(*with_nodes(template.parts, node_for))
    if isinstance(template, Matrix):
        return template.with_parts(with_nodes(template.parts, node_for))
    if values.is_number(template):
        number = values.scalar(template)
        return Scalar(node_for(number.node), number.weak)
    return template


def kinds(value: Any) -> list[object]:
    """The types of the numbers in a value."""
    return [(item.node.dtype, item.weak) for item in scalars_in(value)] if not isinstance(value, Conflict) else [None]


def nodes_like(value: Any, template: Any) -> list[Node]:
    """The numbers in `value`, in the types of those in `template`."""
    dtypes = [item.node.dtype for item in scalars_in(template)]
    if value is NOTHING:
        return [build.constant(0, dtype) for dtype in dtypes]
    if isinstance(template, tuple):
        return [node for pair in zip(value, template, strict=True) for node in nodes_like(*pair)]
    if isinstance(template, Matrix):
        value = tuple(matrices.spread(value, template.shape))
    numbers = scalars_in(Complex.of(value) if isinstance(template, Complex) else value)
    return [build.cast(item.node, dtype) for item, dtype in zip(numbers, dtypes, strict=False)]
