"""Accesses of one iteration that lie side by side, such as a point's three coordinates, and so can be made together."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from kcompile.dialects import loops, scalars, sizes
from kcompile.dialects.sizes import Size, Slot

LONGEST_STRIDE = 8  # Up to here, loading everything and picking lanes beats a gather.
WIDEST_ROW = 16  # One vector of f32.
LARGEST_TABLE = 8  # Choosing among more elements costs more than loading each lane's.


def lane_step(
    op: scalars.IndexedOp, size: Size, lane: SSAValue | None, varies: Callable[[SSAValue], bool]
) -> int | None:
    """How much one of the op's expressions grows with the variable `lane`, if by a constant."""
    step: Size | None = 0
    for position in scalars.slots([size]) if lane else ():
        if op.indices[position] is lane:
            step = sizes.slope(size, Slot(position))
        elif varies(op.indices[position]):
            return None
    return step if isinstance(step, int) else None


def repeats(op: scalars.AccessOp, lane: SSAValue | None, varies: Callable[[SSAValue], bool]) -> tuple[int, int] | None:
    """If each so many lanes, a power of two, reach one element: that number, and the step to the next element."""
    for (atom, *others), step in ((monomial, step) for monomial, step in sizes.terms(op.offset).items() if monomial):
        if isinstance(atom, sizes.FloorDiv) and isinstance(slot := atom.operands[0], Slot) and not others:
            count = atom.operands[1]
            if op.indices[slot.position] is lane and isinstance(count, int) and count.bit_count() == 1:
                is_alone = op.mask is None and lane_step(op, op.offset - step * atom, lane, varies) == 0
                return (count, step) if is_alone else None
    return None


def distance(first: scalars.AccessOp, second: scalars.AccessOp) -> int | None:
    """How many elements after the first access the second one lies, if that is fixed and they share a mask."""
    if isinstance(first, loops.UpdateOp) and isinstance(second, loops.UpdateOp):
        same_tensor = first.target == second.target
    else:
        same_tensor = type(first) is type(second) and first.operands[0] is second.operands[0]
    if not same_tensor or first.mask is not second.mask or tuple(first.indices) != tuple(second.indices):
        return None
    apart = second.offset - first.offset
    return apart if isinstance(apart, int) else None


def row_of(read: scalars.ReadOp) -> dict[scalars.ReadOp, int]:
    """This read and the later ones within a short row, with their distances from it."""
    row = {read: 0}
    if read.mask is not None or not read.indices:
        return row
    operands, offset, low, high = (*read.operands,), read.offset, 0, 0
    for other in (use.operation for use in read.indices[0].uses):
        if other.parent is read.parent and type(other) is scalars.ReadOp and (*other.operands,) == operands:
            if isinstance(apart := other.offset - offset, int):
                row[other], low, high = apart, min(low, apart), max(high, apart)
                if high - low >= WIDEST_ROW:
                    return {read: 0}
    return row if high - low < 4 * len(row) else {read: 0}


def add_to_rows(rows: list[dict[loops.UpdateOp, int]], op: loops.UpdateOp) -> None:
    """Each row holds updates with their distances from its first. Only the last can grow, which keeps their order."""
    if rows and (apart := distance(next(iter(rows[-1])), op)) is not None and 0 <= apart < WIDEST_ROW:
        rows[-1][op] = apart
    else:
        rows.append({op: 0})


def interleaved(op: loops.UpdateOp, others: list[loops.UpdateOp], step: int | None) -> list[loops.UpdateOp]:
    """The updates, `op` among them, whose lanes together fill a range, in the order of memory; or none."""
    if step is None or step < 2 or op.mask is not None:
        return []
    kin = {distance(op, other): other for other in (*others, op)}
    for first in range(1 - step, 1):
        if all(apart in kin for apart in range(first, first + step)):
            return [kin[apart] for apart in range(first, first + step)]
    return []


def is_table(read: scalars.ReadOp) -> bool:
    count = read.accessed.numel
    return isinstance(count, int) and 0 < count <= LARGEST_TABLE and read.accessed.is_dense


def is_loaded(update: loops.UpdateOp) -> bool:
    """Whether the update goes where an index tensor says, rather than to a place that is computed."""
    for index in update.indices:
        source = index.owner.operands[0].owner if isinstance(index.owner, scalars.BoundOp) else None
        while isinstance(source, scalars.ApplyOp) and source.function.data == "cast":
            source = source.operands[0].owner
        if isinstance(source, scalars.ReadOp):
            return True
    return False
