"""What a nest's accesses say about its loops: which run along memory, and which can take 16 bytes at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kcompile.backends.cuda import alignment, tuning
from kcompile.backends.cuda.schedule.cursor import Cursor
from kcompile.dialects import sizes
from kcompile.dialects.sizes import Atom, Size, Symbol
from kcompile.dialects.types import type_of
from kcompile.nests.nest import Nest, Update
from kcompile.nests.scalars import Node, NonNegative, Read, Scan, Var, While, bounds_in, walk


class Transfer(NamedTuple):
    tensor: object
    itemsize: int
    offset: Size
    mask: Node
    is_store: bool
    numel: Size


def nodes_of(updates: Sequence[Update]) -> list[Node]:
    return walk(*(root for update in updates for root in update.roots))


def accesses(nest: Nest, updates: Sequence[Update]) -> list[Transfer]:
    reads = ((read, type_of(read.tensor)) for read in nodes_of(updates) if isinstance(read, Read))
    found = [
        Transfer(read.tensor, read.dtype.itemsize, type.offset(read.coordinates), read.mask, False, type.numel)
        for read, type in reads
    ]
    for result in nest.results:
        for update in result.updates:
            if update in updates:
                offset = result.type.offset(update.coordinates)
                found.append(Transfer(result, result.type.dtype.itemsize, offset, update.mask, True, result.type.numel))
    return found


def _put(size: Size, variable: Var, value: Size) -> Size:
    return sizes.substitute(size, lambda atom: value if atom is variable else atom)


def stride(cursor: Cursor, offset: Size, variable: Var) -> int:
    """How far an offset moves in the variable's first step, leaving aside what data does to it."""
    return abs(cursor.estimate(_put(offset, variable, 1)) - cursor.estimate(offset))


def votes(cursor: Cursor, found: Sequence[Transfer]) -> Counter[Var]:
    """For each loop, the bytes that are coalesced if neighbouring threads take neighbouring iterations of it."""
    tally: Counter[Var] = Counter()
    for access in found:
        variables = sorted((v for v in sizes.free(access.offset) if isinstance(v, Var)), key=lambda v: v.order)
        strides = {variable: step for variable in variables if (step := stride(cursor, access.offset, variable))}
        if strides:
            fastest = min(strides, key=strides.__getitem__)
            # Only a load has a cache to make up for it, so where the two disagree the store decides.
            weight = cursor.count(variables) * access.itemsize * (3 if access.is_store else 2)
            tally[fastest] += weight if strides[fastest] * access.itemsize <= 32 else 1
    return tally


class _Vector:
    """The iterations of a loop that one thread would take together."""

    def __init__(self, variable: Var, width: int, multiples: Mapping[str, int], row: Var | None) -> None:
        self.variable, self.width, self.multiples = variable, width, multiples
        self.extent = self.scaled(variable.extent)
        self.first = Var(self.extent // width) * width + alignment.skew((row or 0) * self.extent, width)

    def scaled(self, size: Size) -> Size:
        def scale(atom: Atom) -> Size:
            return atom * self.multiples.get(atom.name, 1) if isinstance(atom, Symbol) else atom

        return sizes.substitute(size, scale)

    def across(self, size: Size) -> list[Size]:
        size = self.scaled(size)
        return [_put(size, self.variable, self.first + k) for k in range(self.width)]

    def is_uniform(self, *roots: Node) -> bool:
        for node in walk(*roots):
            for size in node.expressions if self.variable in node.free else ():
                values = self.across(size)
                if len(set(map(alignment.reduced_margin, values) if isinstance(node, NonNegative) else values)) > 1:
                    return False
        return True

    def suits(self, cursor: Cursor, found: Sequence[Transfer], atomic: Collection[object]) -> bool:
        """Whether every access is to one element, or to places that data picks, or to whole aligned vectors.

        Tensors that are small beside the others, such as a bias, may be read singly, since the cache serves them.
        """
        groups: dict[tuple[Transfer, Size], set[int]] = {}
        for access in found:
            offsets = self.across(access.offset)
            if len(set(offsets)) == 1 or not self.is_uniform(*bounds_in(access.offset)):
                if access.tensor in atomic:
                    return False
                continue
            is_an_edge = not access.is_store and not any(isinstance(node, Read) for node in walk(access.mask))
            if not is_an_edge and not self.is_uniform(access.mask):
                return False
            for base, constant in map(alignment.split_constant, offsets):
                groups.setdefault((access._replace(offset=0), base), set()).add(constant)
        singly = {
            access
            for (access, base), constants in groups.items()
            if any(len(chunk) < self.width for chunk in alignment.chunks(base, constants, access.itemsize))
        }
        small, whole = (
            sum(cursor.estimate(access.numel) * access.itemsize for access in accesses)
            for accesses in (singly, {access for access, _ in groups} - singly)
        )
        return whole > 0 and small * tuning.SMALL_BESIDE <= whole and not any(access.is_store for access in singly)


def vector_width(
    cursor: Cursor,
    variable: Var,
    nodes: Sequence[Node],
    found: Sequence[Transfer],
    multiples: dict[str, int],
    tail: bool,
    atomic: Collection[object] = (),
    row: Var | None = None,
) -> int:
    """How many iterations a thread should take at a time. Adds to `multiples` what that assumes of size symbols.

    With `tail`, the extent need not be a multiple of the width. The results in `atomic` must be updated by vectors.
    With a `row`, the vectors are skewed as that row of a dense matrix is.
    """
    found = [access for access in found if variable in sizes.free(access.offset)]
    in_order = any(isinstance(node, While | Scan) and variable in node.free for node in nodes)
    if in_order or not found:
        return 1
    # The widest type fills 16 bytes. Any more, and a warp's requests would each use a part of their sectors.
    moving = [access.itemsize for access in found if stride(cursor, access.offset, variable)]
    width = alignment.VECTOR_BYTES // max(moving, default=alignment.VECTOR_BYTES)
    while width > 1 and width * sum(max(access.itemsize // 4, 1) for access in found) > tuning.MOVING_CELLS:
        width //= 2
    margins = [node.size for node in nodes if isinstance(node, NonNegative)]
    symbols = [] if row else sizes.symbols([variable.extent, *(access.offset for access in found), *margins])

    def works(assumed: Mapping[str, int]) -> bool:
        vector = _Vector(variable, width, multiples | dict(assumed), row)
        return (tail or alignment.common_factor(vector.extent) % width == 0) and vector.suits(cursor, found, atomic)

    while width > 1:
        likely = {
            s.name: width for s in symbols if cursor.estimate(s) % width == 0 and multiples.get(s.name, 1) < width
        }
        if cursor.estimate(variable.extent) >= width * (tuning.SKEWED_VECTORS if row else 1) and works(likely):
            for name in list(likely):
                if works({other: width for other in likely if other != name}):
                    del likely[name]
            multiples |= likely
            break
        width //= 2
    return width
