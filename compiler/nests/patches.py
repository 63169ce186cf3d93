"""A few elements written over a constant, as the map that gives the same tensor and that fuses with its readers."""

from __future__ import annotations

from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import Size
from kcompile.nests import build, transforms
from kcompile.nests.nest import Result, Update
from kcompile.nests.rewriting import Rewrite, first_variable
from kcompile.nests.scalars import TRUE, Node, Var, bounds_in


def as_map(result: Result) -> Result | None:
    """Where each loop has a dimension to itself, an element can work out the one iteration that reaches it.

    That covers the gradient of a slice, a one-hot tensor, and the gradient of a gather of one element from each row.
    """
    if not isinstance(result.init, int | float) or len(result.updates) != 1 or transforms.scanned(result.updates[0]):
        return None
    if result.combiner != "set" and result.type.dtype not in primitives.ORDERED:
        return None
    (update,) = result.updates
    loops: list[Var] = []
    at: list[Size] = []
    for size in result.type.shape:
        loops += [first_variable(size, loops)] * (size != 1)
        at.append(0 if size == 1 else loops[-1])
    iteration: dict[Var, Size] = {}
    fixed: list[tuple[Size, Size]] = []
    for coordinate, position, size in zip(update.coordinates, at, result.type.shape, strict=True):
        own = [] if bounds_in(coordinate) else list(sizes.free(coordinate))
        if len(own) == 1 and own[0] not in iteration and sizes.slope(coordinate, own[0]) == 1:
            iteration[own[0]] = position - (coordinate - own[0])
        elif own or not isinstance(size, int) or size == 0:
            return None
        else:
            fixed.append((coordinate, position))
    if set(iteration) != set(update.loops):
        return None
    reached: Node = TRUE
    for loop, step in iteration.items():
        reached &= build.in_range(step, loop.extent)
    rewrite = Rewrite(iteration, reached)
    for coordinate, position in fixed:
        reached &= build.in_range(position - rewrite.size(coordinate), 1)
    start, value = build.constant(result.init, result.type.dtype), rewrite(update.value)
    value = value if result.combiner == "set" else build.apply(result.combiner, start, value)
    mapped = Update(
        tuple(loops), tuple(at), build.select(reached & rewrite(update.mask), value, start), line=update.line
    )
    return (
        None
        if transforms.lost_checks(map(rewrite, transforms.effects(update)), mapped)
        else Result(result.type, [mapped])
    )
