"""The one emitter: translates the body of a scheduled kernel to LLVM IR, op by op, and decides nothing.

It writes what is the same on every machine: constants, arithmetic, bounds, checks and while loops. A target supplies
the rest as parts: its intrinsics, as a subclass of `Arithmetic`, and the four protocols below.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from xdsl.ir import Block, Operation, SSAValue

from kcompile.backends.llvm.arithmetic import Arithmetic
from kcompile.backends.llvm.function import TRUE, Value, constant
from kcompile.dialects import loops, procedures, races, scalars, schedule
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import dtype_of


@dataclass
class Step:
    """What a thread runs at once: one iteration, or one in each of several `lanes`. Targets add what they track."""

    values: dict[SSAValue, Value]
    lanes: int = 1
    live: Value = TRUE
    """False where there is no iteration, as past the end of a loop."""

    @property
    def tail(self) -> Value | None:
        return None if self.live is TRUE else self.live

    def mask(self, op: scalars.IndexedOp) -> Value:
        return TRUE if op.mask is None else self.values[op.mask]

    def diverged(self, values: dict[SSAValue, Value], live: Value) -> Self:
        """The step inside a loop that its neighbours may leave at other times."""
        return replace(self, values=self.values | values, live=live)


class Frame(Protocol):
    def locate(self, op: Operation) -> None:
        """Is told which op the next instructions come from."""

    def fail_if(self, op: Operation, bad: Value, first: Value, second: Value) -> None: ...

    def stop_if_asked(self) -> None:
        """Is called at each step of a loop that may never end."""


class Indices(Protocol):
    def value(self, op: scalars.IndexedOp, size: Size, step: Any) -> Value: ...

    def non_negative(self, op: scalars.NonNegativeOp, step: Any) -> Value: ...

    def bind(self, op: scalars.BoundOp, index: Value, held: Value, step: Any) -> None:
        """Makes `index` the op's result. `held` is false where its check failed."""


class Memory(Protocol):
    def access(self, op: Any, steps: Sequence[Any]) -> None:
        """A read, a procedure's load or store, or a kept row."""

    def update(self, ops: Sequence[loops.UpdateOp], steps: Sequence[Any]) -> None:
        """The updates of a block come together, after all that it reads, unless one is planned `at_once`."""


class Loops(Protocol):
    def run(self, emitter: Emitter, op: Any, steps: Sequence[Any]) -> None:
        """A loop, a scan, or a prefetch for a later iteration."""


@dataclass
class Emitter:
    code: Arithmetic
    frame: Frame
    indices: Indices
    memory: Memory
    control: Loops

    def block(self, block: Block, steps: Sequence[Step]) -> None:
        updates = []
        selects = (op for op in block.ops if isinstance(op, scalars.ApplyOp) and op.attributes)
        skipped = {inner for op in selects for inner in races.skipped_by(op)}
        for op in (op for op in block.ops if op not in skipped):
            self.frame.locate(op)
            if isinstance(op, loops.UpdateOp):
                self.memory.update([op], steps) if schedule.OpPlan.of(op).at_once else updates.append(op)
            elif op.prev_op in skipped:
                self.lazy_select(op, *steps)
            elif not isinstance(op, loops.YieldOp):
                self.op(op, steps)
        self.memory.update(updates, steps)

    def lazy_select(self, op: Operation, step: Step) -> None:
        code, (condition, then, otherwise), skipped = self.code, op.operands, races.skipped_by(op)
        is_then = then.owner in skipped
        wanted = code.any(step.values[condition] if is_then else code.apply("not", step.values[condition]))
        before = code.block
        with code.when(wanted):
            for inner in (*skipped, op):
                self.op(inner, [step])
            with code.at(before):
                result = code.variable(
                    code.splat(step.values[otherwise if is_then else then], step.values[op.results[0]].lanes)
                )
            code.set(result, step.values[op.results[0]])
        step.values[op.results[0]] = code.get(result)

    def op(self, op: Operation, steps: Sequence[Step]) -> None:
        if isinstance(op, _OF_MEMORY):
            self.memory.access(op, steps)
        elif isinstance(op, _OF_LOOPS):
            self.control.run(self, op, steps)
        else:
            for step in steps:
                self.scalar(op, step)

    def scalar(self, op: Operation, step: Step) -> None:
        code, values = self.code, step.values
        match op:
            case scalars.ApplyOp():
                operands = [values[operand] for operand in op.operands]
                values[op.result] = code.primitive(op.function.data, operands, dtype_of(op.result))
            case scalars.ConstantOp():
                values[op.result] = constant(op.value.data, dtype_of(op.result))
            case scalars.IndexOp():
                values[op.result] = self.indices.value(op, op.sizes[0], step)
            case scalars.NonNegativeOp():
                values[op.result] = self.indices.non_negative(op, step)
            case scalars.BoundOp():
                self.bound(op, step)
            case scalars.CheckOp():
                values[op.result], holds, first, second = (values[operand] for operand in op.operands)
                self.frame.fail_if(op, code.all_of(code.apply("not", holds), step.live), first, second)
            case _:
                assert isinstance(op, loops.WhileOp), f"{op.name} cannot stand in a kernel"
                self.while_loop(op, step)

    def bound(self, op: scalars.BoundOp, step: Step) -> None:
        code, given, size = self.code, step.values[op.operands[0]], self.indices.value(op, op.size, step)
        index, held = code.bounded(op.mode.data, given, size), TRUE
        if op.mode.data in scalars.RAISING_MODES:
            held = code.binary("icmp ult", index, size)
            self.frame.fail_if(op, code.all_of(step.live, step.mask(op), code.apply("not", held)), given, size)
        self.indices.bind(op, index, held, step)

    def while_loop(self, op: loops.WhileOp, step: Step) -> None:
        """A lane that has finished keeps its values until all have."""
        code, block = self.code, op.body.block
        assert block.last_op is not None
        carried = [code.variable(code.splat(step.values[start], step.lanes)) for start in op.operands]
        running = code.variable(code.splat(step.live, step.lanes)) if step.lanes > 1 else None
        with code.repeat() as again:
            if op.is_open:
                self.frame.stop_if_asked()
            present: dict[SSAValue, Value] = dict(zip(block.args, map(code.get, carried), strict=True))
            inner = step.diverged(present, code.get(running) if running else step.live)
            self.block(block, [inner])
            condition, *nexts = (inner.values[value] for value in block.last_op.operands)
            condition = code.all_of(condition, inner.live)
            for variable, old, new in zip(carried, present.values(), nexts, strict=True):
                code.set(variable, code.select(condition, new, old))
            if running:
                code.set(running, condition)
            again.append(code.any(condition))
        step.values.update(zip(op.results, map(code.get, carried), strict=True))


_OF_MEMORY = (scalars.ReadOp, procedures.LoadOp, procedures.StoreOp, schedule.KeepOp, schedule.RecallOp)
_OF_LOOPS = (loops.LoopOp, loops.ScanOp, schedule.PrefetchOp, schedule.PrefetchResultOp)
