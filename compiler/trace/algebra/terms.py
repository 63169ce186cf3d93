"""A tensor as a sum of products in index notation, and what each view and product does to that.

    out[e, 64 + 3 * u + k] = 0.5 * C[i, j, k] * x[src[e], 3 * u + i] * y[e, j]      summed over i and j

is one `Term`. Its variables are *labels*. Each dimension of the result has a `Place`: a start, and the labels that
count on from there. The term is zero elsewhere, so a concatenation is a sum. A reshape splits labels and never merges
them, which is how an einsum's indices survive the views that torch turns it into.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kcompile.dialects import sizes
from kcompile.dialects.accesses import ravel
from kcompile.dialects.sizes import Size
from kcompile.nests.scalars import Var
from kcompile.trace.graph import Value

Labels = tuple[Var, ...]
Shape = Sequence[Size]


class Inexpressible(Exception):
    """No term says what this op gives."""


def need(condition: object) -> None:
    if not condition:
        raise Inexpressible


def volume(labels: Iterable[Var]) -> Size:
    return sizes.product(label.extent for label in labels)


def position(labels: Labels) -> Size:
    return ravel(labels, [label.extent for label in labels])


def quotient(size: Size, divisor: Size) -> Size:
    found = sizes.exact_quotient(size, divisor)
    if found is None:
        raise Inexpressible
    return found


def fresh(extent: Size) -> Labels:
    return () if extent == 1 else (Var(extent),)


class Lookup(NamedTuple):
    """One dimension goes through a vector of indices, bounded as `loops.bound` does in this mode."""

    dim: int
    indices: Value
    mode: str
    parts: int = 1
    """If more, an index names a run of so many slices. The dimension then counts as two: the run, and the slice."""


class Factor(NamedTuple):
    value: Value
    at: tuple[Size, ...]
    lookup: Lookup | None = None

    @property
    def labels(self) -> Labels:
        return _labels(self.at)


@sizes.memoised
def digits(at: Size) -> Labels:
    """The labels of a coordinate, the one with the longest step first."""
    return tuple(
        sorted(sizes.free(at), key=lambda label: (-sizes.estimate(sizes.slope(at, label) or 0, {}), label.tag))
    )


@sizes.memoised
def _labels(coordinates: tuple[Size, ...]) -> Labels:
    return tuple(label for at in coordinates for label in digits(at))


class Place(NamedTuple):
    start: int
    labels: Labels


@dataclass(frozen=True, eq=False)
class Term:
    scale: float
    factors: tuple[Factor, ...]
    places: tuple[Place, ...]
    summed: Labels = ()
    scatter: Lookup | None = None

    @staticmethod
    def of(value: Value, shape: Shape) -> Term:
        places = tuple(Place(0, fresh(size)) for size in shape)
        return Term(1.0, (Factor(value, tuple(position(place.labels) for place in places)),), places)

    @functools.cached_property
    def kept(self) -> Labels:
        return tuple(label for place in self.places for label in place.labels)

    @property
    def labels(self) -> Labels:
        return (*self.kept, *self.summed)

    @property
    def is_view(self) -> bool:
        return len(self.factors) == 1 and not self.summed

    def fills(self, shape: Shape) -> bool:
        return all(volume(place.labels) == size for place, size in zip(self.places, shape, strict=True))

    def placed(self, dim: int, *places: Place) -> Term:
        return replace(self, places=(*self.places[:dim], *places, *self.places[dim + 1 :]))

    def substituted(self, values: Mapping[Var, Size]) -> Term:
        """With other values for labels in its factors."""

        def at(size: Size) -> Size:
            return size if values.keys().isdisjoint(sizes.free(size)) else sizes.substitute(size, lookup)

        def lookup(atom: Var) -> Size:
            return values.get(atom, atom)

        return replace(self, factors=tuple(each._replace(at=tuple(map(at, each.at))) for each in self.factors))

    def split(self, parts: Mapping[Var, Labels]) -> Term:
        places = tuple(Place(place.start, _opened(place.labels, parts)) for place in self.places)
        term = replace(self, places=places, summed=_opened(self.summed, parts))
        return term.substituted({label: position(new) for label, new in parts.items()})


def _opened(labels: Labels, parts: Mapping[Var, Labels]) -> Labels:
    return tuple(new for label in labels for new in parts.get(label, (label,)))


def _common_parts(first: Labels, second: Labels) -> dict[Var, Labels]:
    """How to split two runs of labels that count to the same number, so that they become the same run."""
    parts: dict[Var, Labels] = dict.fromkeys((*first, *second), ())
    stacks = [[(label, label.extent) for label in run] for run in (first, second)]
    while all(stacks):
        tops = [stack.pop() for stack in stacks]
        (_, one), (_, other) = tops
        shared = Var(other if sizes.exact_quotient(one, other) is not None else one)
        for stack, (label, left) in zip(stacks, tops, strict=True):
            parts[label] = (shared, *parts[label])
            if left != shared.extent:
                stack.append((label, quotient(left, shared.extent)))
    need(not any(stacks))
    return parts


def permuted(term: Term, order: Sequence[int]) -> Term:
    return replace(term, places=tuple(term.places[dim] for dim in order))


def expanded(term: Term, old: Shape, new: Shape) -> Term:
    added = len(new) - len(old)
    places = [Place(0, fresh(size)) for size in new[:added]]
    for place, before, after in zip(term.places, old, new[added:], strict=True):
        need(before in (1, after))
        places.append(place if before == after else Place(0, fresh(after)))
    return replace(term, places=tuple(places))


def reshaped(term: Term, old: Shape, new: Shape) -> Term:
    """Dimensions at either end that stay as they are may hold pieces, and so may the first of the others."""
    before = [(place, size) for place, size in zip(term.places, old, strict=True) if size != 1]
    after = [size for size in new if size != 1]
    ends: tuple[list[Place], list[Place]] = [], []
    for kept, end in zip(ends, (0, -1), strict=True):
        while before and after and before[end][1] == after[end]:
            kept.append(before.pop(end)[0])
            after.pop(end)
    middle: list[Place] = []
    need(bool(before) == bool(after))
    if before:
        need(all(volume(place.labels) == size for place, size in before[1:]))
        labels, inner = tuple(label for place, _ in before for label in place.labels), sizes.product(after[1:])
        start = quotient(before[0][0].start * sizes.product(size for _, size in before[1:]), inner)
        if not isinstance(start, int):
            raise Inexpressible
        wanted = [fresh(size) for size in (quotient(volume(labels), inner), *after[1:])]
        parts = _common_parts(labels, sum(wanted, ()))
        middle = [Place(0 if dim else start, _opened(run, parts)) for dim, run in enumerate(wanted)]
        term = term.substituted({label: position(parts[label]) for label in labels})
    places = iter((*ends[0], *middle, *reversed(ends[1])))
    return replace(term, places=tuple(Place(0, ()) if size == 1 else next(places) for size in new))


def narrowed(term: Term, dim: int, start: int, stop: int) -> list[Term]:
    """What is left of the term, if anything, in a slice."""
    offset, labels = term.places[dim]
    length = volume(labels)
    if not isinstance(length, int):
        raise Inexpressible
    low, high = max(start - offset, 0), min(stop - offset, length)
    if low >= high:
        return []
    values: dict[Var, Size] = {}
    while labels and high - low != length:
        step = length // labels[0].extent
        assert isinstance(step, int)
        if low // step == (high - 1) // step:
            values[labels[0]] = low // step
            low, high, length, labels = low % step, (high - 1) % step + 1, step, labels[1:]
        else:
            need(low % step == high % step == 0)
            values[labels[0]] = (part := Var((high - low) // step)) + low // step
            labels, length = (part, *labels[1:]), high - low
    return [term.placed(dim, Place(max(offset - start, 0), labels)).substituted(values)]


def shifted(term: Term, dim: int, by: int) -> Term:
    return term.placed(dim, term.places[dim]._replace(start=term.places[dim].start + by))


def reduced(term: Term, dims: Iterable[int]) -> Term:
    """Summed over these dimensions, which stay with size 1."""
    for dim in dims:
        term = replace(term, summed=(*term.summed, *term.places[dim].labels)).placed(dim, Place(0, ()))
    return term


def multiplied(left: Term, right: Term) -> Term:
    """Element by element. Both fill the same shape."""
    right = right.split({label: fresh(label.extent) for label in right.labels})
    parts: dict[Var, Labels] = {}
    for mine, theirs in zip(left.places, right.places, strict=True):
        parts |= _common_parts(mine.labels, theirs.labels)
    left, right = left.split(parts), right.split(parts)
    return Term(left.scale * right.scale, left.factors + right.factors, left.places, left.summed + right.summed)


def gathered(term: Term, lookup: Lookup, count: Size, shape_of: Callable[[Value], Shape]) -> Term:
    """The rows of a view that the indices name, if they run over a whole dimension of the tensor behind the view."""
    (factor,), (start, labels) = term.factors, term.places[lookup.dim]
    need(len(labels) == 1 and labels[0] in factor.labels and factor.lookup is None and start == 0)
    (row,), rows = labels, fresh(count)
    dim = next(dim for dim, at in enumerate(factor.at) if row in digits(at))
    parts = sizes.slope(factor.at[dim], row)
    if not isinstance(parts, int) or shape_of(factor.value)[dim] != parts * row.extent:
        raise Inexpressible
    within = factor.at[dim] - parts * row
    need(sizes.within(within, parts))
    at = (*factor.at[:dim], position(rows), *[within] * (parts > 1), *factor.at[dim + 1 :])
    factor = Factor(factor.value, at, lookup._replace(dim=dim, parts=parts))
    return replace(term, factors=(factor,)).placed(lookup.dim, Place(0, rows))
