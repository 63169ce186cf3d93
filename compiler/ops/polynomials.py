"""Nests for a sum of products that has been worked out entry by entry, as over the non-zeros of a coefficient tensor.

    for e in rows:
        for u in channels:
            out[dst[e], k, u] += value * x[src[e], i, u] * y[e, j] * w[e, u]        for each entry (k, i, j, value)

Rows and channels are loops. The other indices are *components*. A few entries are written out, with common factors
taken out; many are a table that a fold walks. Where the channels of a tensor are not next to each other and it is
read often, it is first *packed*: copied with the channels last. A result may be unpacked likewise.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kcompile.dialects import sizes
from kcompile.dialects.accesses import ravel, unravel
from kcompile.dialects.scalars import slots
from kcompile.dialects.sizes import Size, Slot, Symbol
from kcompile.dialects.types import TensorType
from kcompile.nests import build
from kcompile.nests.nest import Result, Update
from kcompile.nests.runs import Run
from kcompile.nests.scalars import Constant, Node, Var, at_line
from kcompile.ops.builder import At, Builder, Tensor, replaced

_MOST_TRANSPOSED = 16  # components that a backend can pick apart in registers


class Reach(NamedTuple):
    """Where a tensor is read or written. The slots in `at` are the loops, and then its own `components`."""

    operand: int | None  # None for the result
    at: tuple[Size, ...]
    components: tuple[int, ...]
    lookup: tuple[int, int, str, int] | None
    """A dimension that goes through indices, their operand, the bound's mode, and how many slices an index names."""


class Entry(NamedTuple):
    """Components are numbered in row-major order."""

    target: int
    components: tuple[int, ...]
    value: tuple[tuple[float, int | None, int], ...]  # a sum of: a number, times an operand's element if there is one


class Level(NamedTuple):
    """Rows of a table, in the order of the rows above them. Each has a component for each of `width` factors."""

    pointers: int  # where among the integers they start, as do the components
    components: int
    width: int
    length: int


class Table(NamedTuple):
    """A tree, with the targets at the top and an entry at each leaf. Entries that share factors share a branch."""

    levels: tuple[Level, ...]
    values: int


class Product(NamedTuple):
    factors: tuple[Reach, ...]
    entries: tuple[Entry, ...] | Table


class Segment(NamedTuple):
    """A block of the result. For each dimension, `places` has its start and the slots that count on from there."""

    reach: Reach
    places: tuple[tuple[int, tuple[int, ...]], ...]
    products: tuple[Product, ...]

    @property
    def is_tabled(self) -> bool:
        return isinstance(self.products[0].entries, Table)


class Family(NamedTuple):
    """Segments with the same loops. The last of several is over the channels."""

    extents: tuple[Size, ...]
    segments: tuple[Segment, ...]


class Merge(NamedTuple):
    """Adds scales, times the elements of an operand if there is one, to the tables' values.

    For each scale, the integers have the number of its value and the position of its element.
    """

    operand: int | None
    integers: int
    scales: int
    length: int


class Polynomial(NamedTuple):
    """The operands are tensors and sizes; the size at position 3 is the symbol n3. Tables bring two more tensors."""

    families: tuple[Family, ...]
    merges: tuple[Merge, ...]
    value_count: int

    def lower(self, b: Builder, type: TensorType, operands: Sequence[Any]) -> Tensor:
        with at_line(b.line):
            values = _table_values(b, self, type, operands) if self.merges else None
            parts = [part for each in self.families for part in _Nests(b, each, type, operands, values).parts()]
            parts = parts or [b.full(type.shape, 0.0, type.dtype)]
            if len(parts) > 1:
                parts = [b.map(lambda *elements: functools.reduce(operator.add, elements), *parts)]
            return parts[0] if parts[0].type == type else b.copy(parts[0], type)


def _table_values(b: Builder, polynomial: Polynomial, type: TensorType, operands: Sequence[Any]) -> Tensor:
    integers, scales = map(Tensor, operands[-2:])
    updates = []
    for merge in polynomial.merges:
        step = Var(merge.length)
        target, position = (integers.read([merge.integers + part * merge.length + step]) for part in range(2))
        value = scales.read([merge.scales + step])
        if merge.operand is not None:
            source = Tensor(operands[merge.operand])
            value *= source.read(unravel(build.bound(position, source.numel), source.shape))
        updates.append(Update((step,), (build.bound(target, polynomial.value_count),), value))
    return b.nest(Result(b.tensor_type(type.dtype, [polynomial.value_count]), updates, "add", 0.0))


def _factored(products: Sequence[tuple[tuple[Node, ...], Node]]) -> Node:
    """A sum of scalars times factors, by Horner's rule on whichever factor is in the most products."""
    plain = [scalar for factors, scalar in products if not factors]
    total = functools.reduce(operator.add, plain) if plain else None
    left = [product for product in products if product[0]]
    while left:
        ((common, _),) = Counter(factor for factors, _ in left for factor in dict.fromkeys(factors)).most_common(1)
        sharing = [(replaced(factors, factors.index(common)), scalar) for factors, scalar in left if common in factors]  # type: ignore[arg-type]
        left = [product for product in left if common not in product[0]]
        total = _added(total, common, _factored(sharing))  # type: ignore[arg-type]
    assert total is not None
    return total


def _added(total: Node | None, left: Node, right: Node) -> Node:
    if total is None:
        return left * right
    return total + left if isinstance(right, Constant) and right.value == 1 else build.apply("fma", left, right, total)


class _Nests:
    def __init__(
        self, b: Builder, family: Family, type: TensorType, operands: Sequence[Any], values: Tensor | None
    ) -> None:
        self.b, self.segments, self.type, self.operands, self.values = b, family.segments, type, operands, values
        self.loops = tuple(Var(self._evaluated(extent, ())) for extent in family.extents)
        self.channel = len(self.loops) - 1 if len(self.loops) > 1 else None
        self._packed: dict[Reach, Tensor] = {}
        self._split: dict[tuple[int, int, int], Tensor] = {}

    def _evaluated(self, size: Size, variables: At) -> Size:
        def value(atom: Slot | Symbol) -> Size:
            return variables[atom.position] if isinstance(atom, Slot) else self.operands[int(atom.name[1:])]

        return sizes.substitute(size, value)

    # ---- where elements are

    def _source(self, reach: Reach) -> Tensor:
        """Where an index names several slices, those get a dimension of their own."""
        assert reach.operand is not None
        source, (dim, _, _, parts) = Tensor(self.operands[reach.operand]), reach.lookup or (0, 0, "", 1)
        if parts > 1 and (key := (reach.operand, dim, parts)) not in self._split:
            self._split[key] = self.b.reshape(source, replaced(source.shape, dim, source.shape[dim] // parts, parts))
        return self._split.get((reach.operand, dim, parts), source)

    def _type(self, reach: Reach) -> TensorType:
        return self.type if reach.operand is None else self._source(reach).type

    def _plainly(self, reach: Reach, component: Size) -> tuple[Size, ...]:
        variables = (*self.loops, *unravel(component, reach.components))
        return tuple(self._evaluated(at, variables) for at in reach.at)

    def _coordinates(self, reach: Reach, component: Size) -> tuple[Size, ...]:
        at = self._plainly(reach, component)
        if reach.lookup is None:
            return at
        dim, indices, mode, _ = reach.lookup
        index = build.read(self.operands[indices], [at[dim]])
        return replaced(at, dim, build.bound(index, self._type(reach).shape[dim], mode))

    def _has_channels(self, reach: Reach) -> bool:
        return self.channel in slots(reach.at) - slots([reach.at[reach.lookup[0]]] if reach.lookup else [])

    def _is_strided(self, reach: Reach) -> bool:
        offset = self._type(reach).offset(self._plainly(reach, 0))
        return self._has_channels(reach) and sizes.slope(offset, self.loops[-1]) != 1

    def _rows(self, reach: Reach) -> tuple[Var, ...]:
        """The loops, but for the channels', that lead straight to an element."""
        used = slots([at for dim, at in enumerate(reach.at) if not reach.lookup or dim != reach.lookup[0]])
        return tuple(loop for slot, loop in enumerate(self.loops[:-1]) if slot in used)

    def _packed_shape(self, reach: Reach, components: int) -> tuple[Size, ...]:
        looked_up = [self._type(reach).shape[reach.lookup[0]]] if reach.lookup else []
        return (*looked_up, *(loop.extent for loop in self._rows(reach)), components, self.loops[-1].extent)

    def _in_packed(self, reach: Reach, component: Size) -> tuple[Size, ...]:
        looked_up = [self._coordinates(reach, 0)[reach.lookup[0]]] if reach.lookup else []
        return (*looked_up, *self._rows(reach), component, self.loops[-1])

    def _pack(self, reach: Reach) -> Tensor:
        """It takes several updates, so fusion cannot undo it."""
        count, source = math.prod(reach.components), self._source(reach)
        shape = self._packed_shape(reach, count)
        rows = (*([Var(shape[0])] if reach.lookup else []), *self._rows(reach))
        parts: list[tuple[tuple[Var, ...], Size]] = [((), component) for component in range(count)]
        if count > _MOST_TRANSPOSED:
            first, second = Var(count // 2), Var(count - count // 2)
            parts = [((first,), first), ((second,), second + count // 2)]
        updates = []
        for own, component in parts:
            at = self._plainly(reach, component)
            element = source.read(replaced(at, reach.lookup[0], rows[0]) if reach.lookup else at)
            updates.append(Update((*rows, *own, self.loops[-1]), (*rows, component, self.loops[-1]), element))
        return self.b.nest(Result(self.b.tensor_type(source.dtype, shape), updates))

    def _read(self, reach: Reach, component: Size, is_often: bool) -> Node:
        if not (is_often or reach.lookup) or not self._is_strided(reach):
            return self._source(reach).read(self._coordinates(reach, component))
        if reach not in self._packed:
            self._packed[reach] = self._pack(reach)
        return self._packed[reach].read(self._in_packed(reach, component))

    # ---- values

    def _constant(self, value: float) -> Node:
        return build.constant(value, self.type.dtype)

    def _value(self, entry: Entry) -> Node:
        def part(scale: float, operand: int | None, position: int) -> Node:
            if operand is None:
                return self._constant(scale)
            source = Tensor(self.operands[operand])
            return source.read(unravel(position, source.shape)) * self._constant(scale)

        return functools.reduce(operator.add, itertools.starmap(part, entry.value))

    def _written_out(self, segment: Segment) -> dict[int, Node]:
        """What does not vary along the channels is multiplied first, and so outside their loop."""
        read, sums = functools.cache(self._read), defaultdict(list)
        for factors, entries in segment.products:
            for entry in entries:
                assert isinstance(entry, Entry)
                elements = [read(*pair, False) for pair in zip(factors, entry.components, strict=True)]
                varying = tuple(x for x in elements if self.channel is None or self.loops[-1] in x.free)
                fixed = (x for x in elements if x not in varying)
                sums[entry.target].append((varying, functools.reduce(operator.mul, fixed, self._value(entry))))
        return {target: _factored(products) for target, products in sums.items()}

    def _walked(self, factors: Sequence[Reach], table: Table, above: Size) -> Node:
        integers, (level, *below) = Tensor(self.operands[-2]), table.levels

        def product(row: Size) -> Node:
            assert self.values is not None
            if below:
                value = self._walked(factors[level.width :], Table(tuple(below), table.values), row)
            else:
                value = self.values.read([table.values + row])
            for column, reach in enumerate(factors[: level.width]):
                index = integers.read([level.components + column * level.length + row])
                count = math.prod(reach.components)
                value *= self._read(reach, build.bound(index, count) if count > 1 else 0, True)
            return value

        start, stop = (integers.read([level.pointers + above + extra]) for extra in (0, 1))
        return Run.between(start, stop, level.length).fold("add", product)

    def _from_tables(self, segment: Segment, target: Var) -> Node:
        tables = ((factors, table) for factors, table in segment.products if isinstance(table, Table))
        return functools.reduce(operator.add, (self._walked(*pair, target) for pair in tables))

    def _updates(self, segment: Segment, place: Callable[[Size], At]) -> list[Update]:
        count, used = math.prod(segment.reach.components), slots(segment.reach.at)
        kept = tuple(loop for slot, loop in enumerate(self.loops) if slot == 0 or slot in used)
        found: list[tuple[tuple[Var, ...], Size, Node]]
        if segment.is_tabled:
            target, last = Var(count), len(kept) - (self.channel in used)
            found = [((*kept[:last], target, *kept[last:]), target, self._from_tables(segment, target))]
        else:
            values = self._written_out(segment)
            found = [(kept, target, values.get(target) or self._constant(0)) for target in range(count)]
        updates = []
        for loops, at, value in found:
            for loop in reversed(self.loops):
                value = value if loop in kept else build.fold("add", loop, value)
            updates.append(Update(loops, tuple(place(at)), value))
        return updates

    # ---- results

    def _accumulates(self, segment: Segment) -> bool:
        return segment.reach.lookup is not None or (bool(self.loops) and 0 not in slots(segment.reach.at))

    def _extents(self, segment: Segment) -> list[Size]:
        return [*(loop.extent for loop in self.loops), *segment.reach.components]

    def _block(self, segment: Segment) -> list[tuple[int, Size]]:
        """Its start and its length in each dimension."""
        extents, lookup = self._extents(segment), segment.reach.lookup
        block = [(start, sizes.product(extents[slot] for slot in used)) for start, used in segment.places]
        return [(0, self.type.shape[dim]) if lookup and dim == lookup[0] else pair for dim, pair in enumerate(block)]

    def parts(self) -> list[Tensor]:
        """Tensors of the result's shape, which add up to the family."""
        direct, packed = [], defaultdict(list)
        for segment in self.segments:
            is_scattered_apart = segment.reach.lookup and self._is_strided(segment.reach)
            if is_scattered_apart or (segment.is_tabled and self._has_channels(segment.reach)):
                packed[self._packed_shape(segment.reach, 1)].append(segment)
            else:
                direct.append(segment)
        found = [part for segments in packed.values() for part in self._through_a_packed_result(segments)]
        return [self._directly(direct), *found] if direct else found

    def _directly(self, segments: Sequence[Segment]) -> Tensor:
        updates = [u for s in segments for u in self._updates(s, functools.partial(self._coordinates, s.reach))]
        blocks = list(map(self._block, segments))
        if any(map(self._accumulates, segments)) or any(itertools.starmap(_meet, itertools.combinations(blocks, 2))):
            return self.b.nest(Result(self.type, updates, "add", 0.0))
        is_filled = sum(sizes.product(length for _, length in block) for block in blocks) == self.type.numel
        return self.b.nest(Result(self.type, updates, "set", None if is_filled else 0.0))

    def _through_a_packed_result(self, segments: Sequence[Segment]) -> list[Tensor]:
        *firsts, count = itertools.accumulate((math.prod(each.reach.components) for each in segments), initial=0)
        updates = []
        for segment, first in zip(segments, firsts, strict=True):
            updates += self._updates(segment, lambda at, s=segment, first=first: self._in_packed(s.reach, first + at))  # type: ignore[misc]
        adds, reach = any(map(self._accumulates, segments)), segments[0].reach
        if len(updates) == 1 and not adds:
            # With a spare component it is no map, which fusion would compute in the order of its reader's loops.
            updates.append(
                Update((*self._rows(reach), self.loops[-1]), self._in_packed(reach, count), self._constant(0))
            )
            count += 1
        type = self.b.tensor_type(self.type.dtype, self._packed_shape(reach, count))
        packed = self.b.nest(Result(type, updates, "add", 0.0) if adds else Result(type, updates))
        return [self._unpacked(packed, *pair) for pair in zip(segments, firsts, strict=True)]

    def _unpacked(self, packed: Tensor, segment: Segment, first: int) -> Tensor:
        extents, block, reach = self._extents(segment), self._block(segment), segment.reach

        def place(at: At) -> At:
            found: dict[int, Size] = {}
            for dim, (_, used) in enumerate(segment.places):
                if not reach.lookup or dim != reach.lookup[0]:
                    found.update(zip(used, unravel(at[dim], [extents[slot] for slot in used]), strict=True))
            rows = [found[self.loops.index(loop)] for loop in self._rows(reach)]
            component = ravel([found[slot] for slot in range(len(self.loops), len(extents))], reach.components)
            return (
                *([at[reach.lookup[0]]] if reach.lookup else []),
                *rows,
                first + component,
                found[len(self.loops) - 1],
            )

        piece = self.b.view(packed, [length for _, length in block], place)
        return self.b.view(piece, self.type.shape, lambda at: [x - s for x, (s, _) in zip(at, block, strict=True)], 0.0)


def _meet(first: Sequence[tuple[int, Size]], second: Sequence[tuple[int, Size]]) -> bool:
    pairs = zip(first, second, strict=True)
    return not any(sizes.non_negative(b - a - m) or sizes.non_negative(a - b - n) for (a, m), (b, n) in pairs)
