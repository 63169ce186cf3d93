"""From terms to a `Polynomial`: each term's short labels and non-zeros are enumerated, and equal products merged.

Merging finds the symmetry of a product such as `U[i, j, k] * x[i] * x[j] * x[k]`, and of its derivatives.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size, Slot, Symbol
from kcompile.nests.scalars import Var
from kcompile.ops.polynomials import Entry, Family, Level, Merge, Polynomial, Product, Reach, Segment, Table
from kcompile.trace.algebra.planning import Planner
from kcompile.trace.algebra.terms import Labels, Lookup, Term, digits, position

# Written out, an entry is one or two instructions where a table takes four or more, but costs 1 ms or so to compile.
_MOST_WRITTEN_OUT_IN_A_SEGMENT = 256
_MOST_WRITTEN_OUT = 2048
_BRANCH = 5  # what starting a short loop over a table costs, counted in factors that are read


class _Points(NamedTuple):
    """Of one term. A row of `components` has the result's, and then each factor's."""

    components: np.ndarray
    scale: float
    coefficient: int | None
    positions: np.ndarray


class Enumeration:
    def __init__(self, planner: Planner, terms: Sequence[Term]) -> None:
        self.planner = planner
        self.operands: list[Any] = []
        """Values and sizes."""
        self._numbers: dict[Any, int] = {}
        self._integers: list[np.ndarray] = []
        self._merged: dict[int | None, list[tuple[np.ndarray, _Points]]] = defaultdict(list)
        self._value_count = self._written_out = 0
        self._found: dict[Any, dict[Any, dict[tuple[Reach, ...], list[_Points]]]] = {}
        for term in terms:
            self._add(term)
        families = tuple(
            Family(extents, tuple(self._segment(at, places, found) for (at, places), found in segments.items()))
            for (extents, _), segments in self._found.items()
        )
        scales: list[np.ndarray] = []
        merges = []
        for operand, parts in self._merged.items():
            targets = np.concatenate([targets for targets, _ in parts])
            start = self._append(targets, *(points.positions for _, points in parts))
            merges.append(Merge(operand, start, sum(map(len, scales)), len(targets)))
            scales += [np.full(len(points.positions), points.scale) for _, points in parts]
        self.polynomial = Polynomial(families, tuple(merges), self._value_count)
        self.tables = (np.concatenate(self._integers), np.concatenate(scales)) if merges else None

    def _operand(self, item: Any) -> int:
        if item not in self._numbers:
            self._numbers[item] = len(self.operands)
            self.operands.append(self.planner.editor.extent(item) if isinstance(item, Symbol) else item)
        return self._numbers[item]

    def _numbered(self, size: Size, variables: Labels = ()) -> Size:
        def number(atom: Var | Symbol) -> Size:
            return Slot(variables.index(atom)) if isinstance(atom, Var) else Symbol(f"n{self._operand(atom)}")

        return sizes.substitute(size, number)

    def _add(self, term: Term) -> None:
        loops, coefficient = self.planner.loops(term), self.planner.coefficient(term)
        values, positions = self.planner.non_zeros(coefficient) if coefficient else ({}, np.zeros(1, np.int64))
        if coefficient:
            self.planner.pattern(coefficient.value).is_relied_on = True  # type: ignore[union-attr]
        if not len(positions):
            return
        for label in term.labels:
            if label not in values and label not in loops:
                assert isinstance(label.extent, int)
                values = {other: np.repeat(found, label.extent) for other, found in values.items()}
                values[label] = np.tile(np.arange(label.extent), len(positions))
                positions = np.repeat(positions, label.extent)

        def reached(operand: int | None, at: Sequence[Size], lookup: Lookup | None) -> tuple[Reach, np.ndarray]:
            own = tuple(label for size in at for label in digits(size) if label not in loops)
            shape: Any = tuple(label.extent for label in own)
            through = lookup and (lookup.dim, self._operand(lookup.indices), lookup.mode, lookup.parts)
            reach = Reach(operand, tuple(self._numbered(size, (*loops, *own)) for size in at), shape, through)
            return reach, np.ravel_multi_index([values[label] for label in own], shape) if own else 0 * positions

        result, targets = reached(None, [place.start + position(place.labels) for place in term.places], term.scatter)
        factors = list(term.factors)
        if coefficient:
            factors.remove(coefficient)
        read = sorted((reached(self._operand(f.value), f.at, f.lookup) for f in factors), key=_fewest_first)
        reaches, columns = tuple(reach for reach, _ in read), np.stack([targets, *(found for _, found in read)], 1)
        for reach in set(reaches):
            alike = [column + 1 for column, other in enumerate(reaches) if other == reach]
            columns[:, alike] = np.sort(columns[:, alike], 1)
        variables = (*loops, *(label for label in term.kept if label not in loops))
        places = tuple((place.start, tuple(map(variables.index, place.labels))) for place in term.places)
        family = tuple(self._numbered(label.extent) for label in loops), result.lookup
        products = self._found.setdefault(family, {}).setdefault((result, places), {})
        points = _Points(columns, term.scale, coefficient and self._operand(coefficient.value), positions)
        products.setdefault(reaches, []).append(points)

    def _segment(self, result: Reach, places: Any, products: dict[tuple[Reach, ...], list[_Points]]) -> Segment:
        merged = []
        for factors, parts in products.items():
            rows, numbers = np.unique(np.concatenate([part.components for part in parts]), axis=0, return_inverse=True)
            ends = np.cumsum([len(part.positions) for part in parts])
            merged.append((factors, rows, list(zip(np.split(numbers.reshape(-1), ends[:-1]), parts, strict=True))))
        targets = math.prod(result.components)
        size = max(sum(len(rows) for _, rows, _ in merged), targets)
        if size > _MOST_WRITTEN_OUT_IN_A_SEGMENT or self._written_out + size > _MOST_WRITTEN_OUT:
            made = [Product(factors, self._table(rows, parts, targets)) for factors, rows, parts in merged]
        else:
            self._written_out += size
            made = [Product(factors, _entries(rows, parts)) for factors, rows, parts in merged]
        return Segment(result, places, tuple(made))

    def _append(self, *integers: np.ndarray) -> int:
        start = sum(map(len, self._integers))
        self._integers += integers
        return start

    def _table(self, rows: np.ndarray, parts: Sequence[tuple[np.ndarray, _Points]], targets: int) -> Table:
        first = self._value_count
        self._value_count += len(rows)
        for numbers, points in parts:
            self._merged[points.coefficient].append((numbers + first, points))
        factors = rows.shape[1] - 1

        def branches(width: int) -> np.ndarray:
            return np.flatnonzero(np.diff(rows[:, : width + 1], axis=0, prepend=-1).any(1))

        def loads(width: int) -> int:
            return len(rows) * (factors - width) + (width and len(branches(width)) * (width + _BRANCH))

        def level(pointers: np.ndarray, columns: np.ndarray) -> Level:
            return Level(self._append(pointers), self._append(*columns.T), *columns.shape[::-1])

        starts = np.searchsorted(rows[:, 0], np.arange(targets + 1))
        if not (width := min(range(max(factors, 1)), key=loads)):
            return Table((level(starts, rows[:, 1:]),), first)
        heads = branches(width)
        upper = level(np.searchsorted(heads, starts), rows[heads, 1 : width + 1])
        return Table((upper, level(np.append(heads, len(rows)), rows[:, width + 1 :])), first)


def _entries(rows: np.ndarray, parts: Sequence[tuple[np.ndarray, _Points]]) -> tuple[Entry, ...]:
    values: list[dict[tuple[int | None, int], float]] = [defaultdict(float) for _ in rows]
    for numbers, points in parts:
        for number, at in zip(numbers.tolist(), points.positions.tolist(), strict=True):
            values[number][points.coefficient, at] += points.scale
    return tuple(
        Entry(row[0], tuple(row[1:]), tuple((scale, *element) for element, scale in value.items()))
        for row, value in zip(rows.tolist(), values, strict=True)
    )


def _fewest_first(read: tuple[Reach, np.ndarray]) -> tuple[int, str]:
    """The factors with few components are those that many entries share."""
    return math.prod(read[0].components), repr(read[0])
