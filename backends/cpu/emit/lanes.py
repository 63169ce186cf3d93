"""Indices in a loop with lanes. A value that differs between lanes is a vector, and any other a scalar."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from kcompile.backends.cpu.emit.frame import Frame
from kcompile.backends.cpu.emit.loads import Place
from kcompile.backends.cpu.neighbours import LONGEST_STRIDE, lane_step
from kcompile.backends.llvm.emitter import Step
from kcompile.backends.llvm.function import BasicBlock, Value, Variable, constants
from kcompile.dialects import loops, scalars
from kcompile.dialects.schedule import OpPlan
from kcompile.dialects.sizes import Atom, Size, Slot
from kcompile.dialects.types import DType


@dataclass
class Piece:
    """One emission of a loop, with the running totals that live across its iterations."""

    loop: loops.LoopOp
    before: BasicBlock
    totals: dict[tuple[object, int], Variable] = field(default_factory=dict)


@dataclass
class VectorStep(Step):
    variable: SSAValue | None = None
    """Of the loop that runs in lanes. Its value is that of the first lane."""
    pieces: tuple[Piece, ...] = ()
    """The loops around the step, the outermost first."""
    not_mine: BasicBlock | None = None
    """Where a thread goes to skip an iteration whose row another thread owns."""

    def growth(self, op: scalars.IndexedOp, size: Size) -> int | None:
        return lane_step(op, size, self.variable, lambda index: self.values[index].lanes > 1)


class LaneIndices:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code

    def value(self, op: scalars.IndexedOp, size: Size, step: VectorStep, first_lane: bool = False) -> Value:
        indices = op.indices

        def leaf(atom: Atom) -> Value:
            if not isinstance(atom, Slot):
                return self.frame.symbols[atom]
            index = indices[atom.position]
            if index is step.variable and not first_lane:
                return self.code.apply("add", step.values[index], constants(range(step.lanes), DType.I64))
            return step.values[index]

        return self.code.size(size, leaf)

    def place(self, op: scalars.AccessOp, memory: Place, step: VectorStep, apart: bool = False) -> Place:
        """Where the op's lanes are in the tensor that starts at `memory`."""
        offset = op.offset
        growth = None if apart and step.lanes > 1 else step.growth(op, offset)
        growth = None if growth is None or abs(growth) > LONGEST_STRIDE else growth
        at = self.value(op, offset, step, first_lane=growth is not None)
        return memory._replace(offset=at, step=growth, lanes=step.lanes, live=step.tail)

    def non_negative(self, op: scalars.NonNegativeOp, step: VectorStep) -> Value:
        code, growth = self.code, step.growth(op, op.sizes[0])
        if not growth or abs(growth) > 1 << 16:
            return code.apply("ge", self.value(op, op.sizes[0], step), 0)
        # Far from 0 all lanes agree, so 32 bits are enough.
        first = code.apply("max", code.apply("min", self.value(op, op.sizes[0], step, True), 1 << 30), -1 << 30)
        margins = constants([-lane * growth for lane in range(step.lanes)], DType.I32)
        return code.apply("ge", code.cast(first, DType.I32), margins)

    def bind(self, op: scalars.BoundOp, index: Value, held: Value, step: VectorStep) -> None:
        code, frame = self.code, self.frame
        step.values[op.result] = index if op.mask is None else code.apply("select", step.mask(op), index, 0)
        if step.not_mine is not None and OpPlan.of(op).owner:
            # Hashing blocks of 16 rows spreads hubs and sorted runs alike.
            hashed = code.binary("lshr", code.apply("mul", code.binary("lshr", index, 4), -0x61C8864680B583EB), 32)
            owner, mine = code.binary("lshr", code.apply("mul", hashed, frame.threads), 32), code.new_block("mine")
            code.branch(code.apply("eq", owner, frame.thread), mine, step.not_mine)
            code.block = mine
