"""Works out the range of each index from the sizes of the tensors that it subscripts.

1. An index that stands alone takes the size of that dimension, and all such sizes must agree.
2. A shifted or scaled index is narrowed to what keeps it in range.
3. In a sum of indices, the one that is still open gets what the others leave room for.
4. An index that only `clamp`, `wrap` or `pad` takes gets the size of that dimension.

Sizes may be the trace's symbols. Comparing them here becomes a guard of the compiled function.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kcompile.kernels.formulas import Extent
from kcompile.kernels.notation import Notation
from kcompile.nests.scalars import Apply, Constant, Node


class Span(NamedTuple):
    start: Extent
    stop: Extent

    @property
    def length(self) -> Extent:
        return self.stop - self.start if self.stop > self.start else 0

    def within(self, other: Span) -> Span:
        return Span(max(self.start, other.start), min(self.stop, other.stop))


@dataclass
class Affine:
    """A sum of indices with constant slopes, plus an offset."""

    slopes: dict[str, int] = field(default_factory=dict)
    offset: Extent = 0

    def __add__(self, other: Affine) -> Affine:
        slopes = {name: self.slopes.get(name, 0) + other.slopes.get(name, 0) for name in self.slopes | other.slopes}
        return Affine({name: slope for name, slope in slopes.items() if slope}, self.offset + other.offset)

    def __mul__(self, factor: Extent) -> Affine:
        # A slope is made a constant, so that the coordinate stays affine.
        return Affine() + Affine(
            {name: slope * int(factor) for name, slope in self.slopes.items()}, self.offset * factor
        )

    @property
    def lone_index(self) -> str | None:
        is_lone = list(self.slopes.values()) == [1] and isinstance(self.offset, int) and not self.offset
        return next(iter(self.slopes)) if is_lone else None

    def extremes(self, spans: Mapping[str, Span], without: str | None = None) -> tuple[Extent, Extent]:
        least = greatest = self.offset
        for name, slope in self.slopes.items():
            if name != without:
                first, last = slope * spans[name].start, slope * (spans[name].stop - 1)
                least, greatest = (least + first, greatest + last) if slope > 0 else (least + last, greatest + first)
        return least, greatest


def affine(node: Node, indices: Mapping[Node, str], numbers: Mapping[Node, Any]) -> Affine | None:
    if node in indices:
        return Affine({indices[node]: 1})
    if node in numbers or isinstance(node, Constant):
        return Affine(offset=node.value if isinstance(node, Constant) else numbers[node])
    if not isinstance(node, Apply) or node.function not in ("add", "sub", "neg", "mul", "floordiv"):
        return None
    first, last = (affine(operand, indices, numbers) for operand in (node.operands[0], node.operands[-1]))
    if first is None or last is None:
        return None
    match node.function:
        case "add":
            return first + last
        case "sub":
            return first + last * -1
        case "neg":
            return first * -1
        case "mul" if not (first.slopes and last.slopes):
            return last * first.offset if last.slopes else first * last.offset
        case "floordiv" if not (first.slopes or last.slopes) and last.offset != 0:
            return Affine(offset=first.offset // last.offset)
    return None


@dataclass
class Use:
    """An affine subscript, which must stay within `allowed` unless it is `lenient`."""

    form: Affine
    allowed: Span
    where: ast.expr
    tensor: str
    position: int
    size: Extent
    lenient: bool = False

    @property
    def dimension(self) -> str:
        return f"dimension {self.position} of {self.tensor} has size {int(self.size)}"

    def room(self, name: str, spans: Mapping[str, Span]) -> Span:
        """The values of one index that keep the subscript in range for all values of the others."""
        least, greatest = self.form.extremes(spans, without=name)
        low, high, slope = self.allowed.start - least, self.allowed.stop - 1 - greatest, self.form.slopes[name]
        if slope < 0:
            low, high, slope = -high, -low, -slope
        return Span(-(-low // slope), high // slope + 1)


def infer(
    notation: Notation, indices: Mapping[str, ast.AST], uses: Sequence[Use], given: Mapping[str, Span]
) -> dict[str, Span]:
    """`indices` has the first place where each is written."""
    strict = [use for use in uses if not use.lenient]
    spans = _sizes_of_lone_indices(notation, [use for use in strict if use.form.lone_index not in given]) | dict(given)
    for use in strict:
        if len(use.form.slopes) == 1 and (name := next(iter(use.form.slopes))) not in given:
            room = use.room(name, spans)
            spans[name] = room.within(spans.get(name, room))
    while found := _solved(strict, spans) or _borrowed(uses, spans):
        spans |= found
    for name, where in indices.items():
        if name not in spans:
            raise notation.error(
                where,
                f"the range of {name} cannot be inferred",
                f"If it is an index, add `, {name} in range(...)`. If it is a number, pass it as an operand.",
            )
    if all(span.length > 0 for span in spans.values()):
        for use in strict:
            least, greatest = use.form.extremes(spans)
            if least < use.allowed.start or greatest >= use.allowed.stop:
                what = f"this subscript runs from {int(least)} to {int(greatest)}, but {use.dimension}"
                raise notation.error(use.where, what, "Narrow the ranges, or use clamp(), wrap() or pad().")
    return spans


def _sizes_of_lone_indices(notation: Notation, uses: Sequence[Use]) -> dict[str, Span]:
    first: dict[str, Use] = {}
    for use in uses:
        name = use.form.lone_index
        if name is not None and use.allowed.start == 0:
            other = first.setdefault(name, use)
            if other.allowed.stop != use.allowed.stop:
                raise notation.error(
                    use.where, f"the sizes for {name} disagree: {use.dimension}, but {other.dimension}"
                )
    return {name: use.allowed for name, use in first.items()}


def _solved(uses: Sequence[Use], spans: Mapping[str, Span]) -> dict[str, Span]:
    found: dict[str, Span] = {}
    for use in uses:
        match [name for name in use.form.slopes if name not in spans]:
            case [name]:
                room = use.room(name, spans)
                found[name] = room.within(found.get(name, room))
    return found


def _borrowed(uses: Sequence[Use], spans: Mapping[str, Span]) -> dict[str, Span]:
    for use in uses:
        match [name for name in use.form.slopes if name not in spans]:
            case [name] if use.lenient and use.form.slopes[name] > 0:
                return {name: Span(0, -(-use.allowed.stop // use.form.slopes[name]))}
    return {}
