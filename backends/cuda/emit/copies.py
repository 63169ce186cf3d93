"""Indices on a GPU. A thread that takes several iterations at a time runs each op once for each `Copy`.

Indices stay symbolic, so the copies of an access are seen to be neighbours, and become one vector access. `Thread`
merges what is the same in all of them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from xdsl.ir import SSAValue

from kcompile.backends.cuda import alignment
from kcompile.backends.cuda.emit.entry import Entry, Warp
from kcompile.backends.cuda.emit.intrinsics import Team
from kcompile.backends.llvm.emitter import Step
from kcompile.backends.llvm.function import Value
from kcompile.dialects import scalars, sizes
from kcompile.dialects.sizes import Size, Slot


@dataclass(kw_only=True)
class Copy(Step):
    """One iteration, as one thread sees it."""

    team: Team
    is_shared: bool = True  # whether the whole team computes it, and not each member iterations of its own
    warp: Warp | None = None
    indices: dict[SSAValue, Size] = field(default_factory=dict)
    row: Size = 0  # the iteration of the loop over the grid
    outer: int = 0  # which copy of the enclosing block this one belongs to
    slot: Size = 0  # how many iterations of the enclosing loop this thread has had before

    def diverged(self, values: dict[SSAValue, Value], live: Value) -> Self:
        return replace(super().diverged(values, live), warp=None)


class SymbolicIndices:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.code = entry, entry.code
        self.in_range: dict[Size, tuple[Value, bool]] = {}  # for a bound: whether it held, and whether 0 is in range

    def at(self, op: scalars.IndexedOp, size: Size, copy: Copy) -> Size:
        """One of the op's size expressions in this copy."""
        indices = [copy.indices[index] for index in op.indices]
        scaled = self.entry.scaled(size)
        return sizes.substitute(scaled, lambda atom: indices[atom.position] if isinstance(atom, Slot) else atom)

    def value(self, op: scalars.IndexedOp, size: Size, copy: Copy) -> Value:
        return self.entry.size(self.at(op, size, copy))

    def non_negative(self, op: scalars.NonNegativeOp, copy: Copy) -> Value:
        return self.code.apply("ge", self.entry.size(alignment.reduced_margin(self.at(op, op.sizes[0], copy))), 0)

    def bind(self, op: scalars.BoundOp, index: Value, held: Value, copy: Copy) -> None:
        """A thread goes on after a failed check, so the index is 0 there, as it is where it is masked."""
        code, size, mask = self.code, self.entry.scaled(op.size), self.code.all_of(copy.live, copy.mask(op))
        has_first = sizes.non_negative(size - 1)
        if op.mode.data == "clamp" and not has_first:
            held = code.apply("gt", self.entry.size(size), 0)
        usable = code.all_of(mask, held)
        index = index if usable.known else code.apply("select", usable, index, 0)
        copy.indices[op.result] = atom = self.entry.index(index, size if has_first else size + 1)
        held = held if mask.known or held.known else code.apply("or", held, code.apply("not", mask))
        self.in_range[atom] = held, has_first

    def mask(self, op: scalars.IndexedOp, copy: Copy) -> Value:
        """A failed bound skips an access, but for a read of element 0 where that is known to exist."""
        bounds = (self.in_range.get(copy.indices[index]) for index in op.indices)
        held = [ok for ok, has_first in filter(None, bounds) if not (has_first and isinstance(op, scalars.ReadOp))]
        return self.code.all_of(copy.live, *held, copy.mask(op))
