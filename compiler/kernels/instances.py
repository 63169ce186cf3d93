"""From a formula to a nest, by way of one node in the traced graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.kernels import tracing
from kcompile.kernels.formulas import Formula, Subscript
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update
from kcompile.nests.rewriting import Rewrite
from kcompile.nests.scalars import Node, Var, at_line, raises, walk
from kcompile.nests.writer import write_nest


def record(formula: Formula, operands: Sequence[Tensor], evaluate: Callable[..., Tensor]) -> Tensor:
    """`evaluate` applies the formula to other operands, for when `vmap` replays a branch."""
    subscripts = [*formula.target, *(item for access in formula.accesses.values() for item in access.subscripts)]
    may_raise = any(not item.fits for item in subscripts) or any(map(raises, walk(formula.value)))
    [result] = tracing.generate(
        functools.partial(_lower, formula),
        (list(operands), list(formula.numbers.values()), [list(span) for span in formula.indices.values()]),
        [(getattr(torch, formula.value.dtype.torch_name), formula.shape)],
        formula.line,
        may_raise,
        again=lambda batched, *_: [evaluate(*batched)],
    )
    return result


def number_node(number: Size | SSAValue, dtype: DType) -> Node:
    """A number that the importer supplies."""
    if isinstance(number, SSAValue):
        return build.cast(build.host_number(number), dtype)
    return build.index(number) if dtype is DType.I64 else build.constant(number, dtype)  # type: ignore[arg-type]


def _lower(
    formula: Formula,
    block: Block,
    types: Sequence[TensorType],
    operands: list[SSAValue],
    numbers: list[Any],
    spans: list[list[Size]],
) -> Sequence[SSAValue]:
    loops = tuple(Var(count) for _, count in spans)
    known = {
        index: build.index(span[0] + loop) for index, span, loop in zip(formula.indices, spans, loops, strict=True)
    }
    known |= {node: number_node(number, node.dtype) for node, number in zip(formula.numbers, numbers, strict=True)}

    def coordinates(subscripts: Sequence[Subscript], shape: Sequence[Size], mask: Node) -> tuple[Size, ...]:
        found = []
        for subscript, size in zip(subscripts, shape, strict=True):
            node = instance(subscript.node)
            affine = build.as_size(node) if subscript.fits else None
            found.append(build.bound(node, size, "raise", mask) if affine is None else affine)
        return tuple(found)

    def meaning(node: Node) -> Node | None:
        if node not in formula.accesses:
            return known.get(node)
        access = formula.accesses[node]
        tensor, mask = operands[access.operand], instance(access.mask)
        element = build.read(tensor, coordinates(access.subscripts, type_of(tensor).shape, mask), mask)
        return build.cast(element, node.dtype)

    instance = Rewrite(hook=meaning)
    with at_line(formula.line):
        start = None if formula.start is None else operands[formula.start]
        if any(loop.extent == 0 for loop in loops):
            identity = primitives.identity(formula.combiner, types[0].dtype)
            result = Result(types[0], [], formula.combiner, start or identity)
        else:
            mask = instance(formula.mask)
            update = Update(loops, coordinates(formula.target, types[0].shape, mask), instance(formula.value), mask)
            result = _result(update, types[0], formula.combiner, start)
        nest = write_nest(Nest([result]))
    block.add_op(nest)
    return nest.results


def _result(update: Update, type: TensorType, combiner: str, start: SSAValue | None) -> Result:
    """A map of folds if each element can find its own terms, which needs no atomics; otherwise a scatter."""
    identity = primitives.identity(combiner, type.dtype)
    gathered = None if 0 in type.shape else _gathered(update, type.shape)
    if gathered is None:
        return Result(type, [update], combiner, start or identity)
    at = tuple(coordinate for coordinate in gathered.coordinates if isinstance(coordinate, Var))
    value = build.select(gathered.mask, gathered.value, identity)
    for loop in reversed(gathered.loops):
        if loop not in at:
            value = build.fold(combiner, loop, value)
    if start is not None:
        value = build.apply(combiner, build.read(start, at), value)
    return Result(type, [Update(at, at, value)])


def _gathered(update: Update, shape: Sequence[Size]) -> Update | None:
    """The same update with a loop of its own for each coordinate: p = 2i + a becomes i = (p - a)/2, where it can."""
    if update.is_scatter:
        return None
    solved: list[Size] = []
    for dimension, size in enumerate(shape):
        coordinate = update.coordinates[dimension]
        if isinstance(coordinate, Var) and coordinate.extent == size and coordinate not in solved:
            solved.append(coordinate)
            continue
        place = Var(size)
        unsolved = [loop for loop in update.loops if loop in sizes.free(coordinate) and loop not in solved]
        if unsolved:
            # Solving for the longest loop leaves the short ones, such as a filter's taps, to be folded.
            loop = max(unsolved, key=lambda loop: sizes.estimate(loop.extent, {}))
            slope, rest = sizes.split(coordinate, loop) or (None, 0)
            if not isinstance(slope, int) or not slope or loop in sizes.free(rest):
                return None
            distance = place - rest if slope > 0 else rest - place
            step = distance // abs(slope)
            reaches = build.in_range(step, loop.extent) & build.non_negative(-(distance % abs(slope)))
            update = Rewrite({loop: step}, reaches).update(update, tuple(v for v in update.loops if v is not loop))
        else:
            reaches = build.in_range(place - coordinate, 1)
            update = Rewrite(guard=reaches).update(update)
        solved.append(place)
        coordinates = (*solved, *update.coordinates[len(solved) :])
        update = Update((*update.loops, place), coordinates, update.value, reaches & update.mask)
    return update
