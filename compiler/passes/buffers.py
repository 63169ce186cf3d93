"""Gives every kernel's results their memory.

Expects a functional program. Leaves each kernel in a `host.launch` that writes into buffers, and no `host.write`.
A result takes over the memory of its start, of the argument that it ends up in, or of an operand, if nothing reads
that memory later and the kernel reads it only where the same iteration stores. Otherwise it is allocated, and a start
is copied. A block *owns* the buffers that it made or was lent; only those can be taken over, returned or yielded as
they are.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from kcompile.dialects import host, launches, loops, scalars, sizes
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.queries import Captures, captured
from kcompile.dialects.syntax import line_of
from kcompile.dialects.types import TensorType, type_of
from kcompile.nests import nest
from kcompile.nests.scalars import at_line
from kcompile.nests.writer import write_nest


@dataclass(frozen=True)
class AllocateBuffers(ModulePass):
    name = "allocate-buffers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                stem = re.sub(r"[^A-Za-z0-9]+", "_", function.sym_name.data).strip("_0123456789")[:40] or "kernel"
                _Planner(function.body.block, _Function(stem), owned=()).plan()


def _may_alias(callee: str) -> bool:
    """Whether a library call's result may share memory with an operand."""
    return any(result.alias_info is not None for result in operator.attrgetter(callee)(torch.ops)._schema.returns)


def _tensors(values: Sequence[SSAValue]) -> list[SSAValue]:
    return [value for value in values if isinstance(value.type, TensorType)]


def _kind(kernel: Operation) -> str:
    if not isinstance(kernel, loops.NestOp):
        return kernel.name.partition(".")[2]
    if not kernel.results:
        return "check"
    inside = list(kernel.walk())
    updates = [op for op in inside if isinstance(op, loops.UpdateOp)]
    if any(update.is_indirect for update in updates):
        return "scatter"
    reduces = any(isinstance(op, loops.FoldOp) for op in inside) or any(update.combiner != "set" for update in updates)
    return "reduce" if reduces else "map"


def _reads_only_where_it_stores(kernel: Operation, target: int, tensor: SSAValue) -> bool:
    inside = list(kernel.walk())[1:]
    reads = [op for op in inside if tensor in op.operands]
    updates = [op for op in inside if isinstance(op, loops.UpdateOp) and op.target.data == target]
    if not reads:
        return True
    if len(updates) != 1 or updates[0].is_indirect or not isinstance(kernel, loops.NestOp):
        return False
    (update,) = updates
    loop, depth = update.parent_op(), 0
    if isinstance(loop, loops.ForOp) and any(isinstance(op, loops.ForOp) for op in loop.body.block.ops):
        return False
    while isinstance(loop, loops.ForOp):
        depth += loop.extent != 1
        loop = loop.parent_op()

    def element(access: scalars.AccessOp) -> object:
        return access.sizes, tuple(access.indices)

    # With a loop that is not among the coordinates, an element would be read again after it was stored.
    return len(update.indices) >= depth and all(
        isinstance(read, scalars.ReadOp) and read.parent is update.parent and element(read) == element(update)
        for read in reads
    )


class _Function:
    """What the planners of all its blocks share."""

    def __init__(self, stem: str) -> None:
        self.stem, self.serials = stem, itertools.count()
        self.before, self.after = Captures(), Captures()
        self.buffers: dict[SSAValue, SSAValue] = {}
        """Of the results that have been given one."""

    def used_by(self, op: Operation) -> list[SSAValue]:
        """For an op that is yet to be planned."""
        return [self.buffers.get(value, value) for value in self.before[op]]


class _Planner:
    def __init__(
        self, block: Block, function: _Function, owned: Sequence[SSAValue], lent: Sequence[SSAValue] = ()
    ) -> None:
        self.block = block
        self.function = function
        self.owned, self.lent = {*_tensors(owned), *lent}, set(lent)
        self.ops = list(block.ops)
        self.position = 0
        self.bases: dict[SSAValue, list[SSAValue]] = {}
        """For a view, the buffers that it may share memory with."""
        self.views: dict[SSAValue, list[SSAValue]] = {}
        """The other way round, as it is before any result has a buffer."""
        self.last_use: dict[SSAValue, int] = {}
        self.last_view: dict[SSAValue, int] = {}
        self.declared = {
            position: _dense(value.type)
            for position, value in enumerate(self.ops[-1].operands)
            if isinstance(value.type, TensorType)
        }
        """How the values that the block returns are to lie, whatever buffers they pass through."""
        self.destinations: dict[SSAValue, SSAValue] = {}
        """The results that would best be computed right in a mutated argument."""

    def plan(self) -> None:
        self.find_lifetimes()
        writes = [op for op in self.ops if isinstance(op, host.WriteOp)]
        for write in writes:
            self.find_destination(write)
        for position, op in enumerate(self.ops):
            self.position = position
            if isinstance(op, loops.KernelOp):
                self.place(op)
            elif isinstance(op, host.CallOp) and not _may_alias(op.callee.data):
                self.owned.update(_tensors(op.results))
            elif isinstance(op, host.IfOp | host.WhileOp):
                self.plan_regions(op)
        self.hand_over(self.ops[-1], writes[0] if writes else self.ops[-1])
        self.write_back(writes)
        self.free()

    def find_lifetimes(self) -> None:
        for position, op in enumerate(self.ops):
            used = _tensors([op.value] if isinstance(op, host.WriteOp) else self.function.used_by(op))
            for tensor in used:
                self.last_use[tensor] = position
                for base in self.bases.get(tensor, ()):
                    self.last_use[base] = self.last_view[base] = position
            if isinstance(op, launches.ViewOp) or (isinstance(op, host.CallOp) and _may_alias(op.callee.data)):
                for result in op.results:
                    self.bases[result] = [base for tensor in used for base in (tensor, *self.bases.get(tensor, ()))]
                    for base in self.bases[result]:
                        self.views.setdefault(base, []).append(result)

    def find_destination(self, write: host.WriteOp) -> None:
        """Follows the written value back through the results that it started from."""
        value, argument = write.value, type_of(write.argument)
        while isinstance(value, OpResult) and isinstance(kernel := value.op, loops.KernelOp):
            init = kernel.inits[value.index]
            if not argument.lies_like(type_of(value)):
                overwrites = isinstance(kernel, loops.NestOp) and kernel.combiners.data[value.index].data == "set"
                read_elsewhere = any(isinstance(use.operation, host.CallOp | launches.ViewOp) for use in value.uses)
                if read_elsewhere or not overwrites or isinstance(init, int | float):
                    return
            self.destinations.setdefault(value, write.argument)
            if not isinstance(init, SSAValue):
                return
            value = init

    def is_dead(self, tensor: SSAValue) -> bool:
        """Whether the present op is the last to use the tensor's memory, and not through a view."""
        return self.last_use.get(tensor, 0) <= self.position and self.last_view.get(tensor, -1) < self.position

    def place(self, kernel: loops.KernelOp) -> None:
        buffers: list[SSAValue] = []
        for result, init in zip(kernel.results, kernel.inits, strict=True):
            buffer = next((tensor for tensor in self.reusable(kernel, result) if tensor not in buffers), None)
            if buffer is None and isinstance(init, SSAValue):
                buffer = self.copy(init, type_of(result), kernel)
            buffers.append(buffer or self.allocate(type_of(result), kernel))
        starts = [target for target, init in enumerate(kernel.inits) if isinstance(init, SSAValue)]
        for position, target in enumerate(starts):
            kernel.operands[position] = buffers[target]
        for result, buffer in zip(list(kernel.results), buffers, strict=True):
            self.last_use[buffer] = self.last_use.get(result, self.position)
            self.last_view[buffer] = self.last_view.get(result, -1)
            for bases in map(self.bases.__getitem__, self.views.get(result, ())):
                bases[:] = [buffer if base is result else base for base in bases]
            self.function.buffers[result] = buffer
            result.replace_all_uses_with(buffer)
            if result.type != buffer.type:
                Rewriter.replace_value_with_new_type(result, buffer.type)
        self.launch(kernel, buffers, kernel)

    def reusable(self, kernel: loops.KernelOp, result: OpResult) -> Iterator[SSAValue]:
        """The memory that `result` could take over, best first."""
        init, destination = kernel.inits[result.index], self.destinations.get(result)
        if isinstance(init, SSAValue):
            candidates = [init]
        elif init is None and isinstance(kernel, loops.NestOp):
            candidates = _tensors([*filter(None, [destination]), *captured(kernel)])
            candidates = [tensor for tensor in candidates if tensor not in kernel.operands]
        else:
            candidates = [destination] if destination and destination not in captured(kernel) else []
        for tensor in candidates:
            usable = tensor is destination or (tensor in self.owned and type_of(tensor).lies_like(type_of(result)))
            if usable and self.is_dead(tensor) and _reads_only_where_it_stores(kernel, result.index, tensor):
                yield tensor

    def allocate(self, type: TensorType, before: Operation) -> SSAValue:
        allocation = launches.AllocOp(type)
        allocation.location = before.location
        self.block.insert_op_before(allocation, before)
        self.owned.add(allocation.result)
        return allocation.result

    def launch(self, kernel: loops.KernelOp, buffers: Sequence[SSAValue], before: Operation) -> None:
        following = kernel.next_op if kernel is before else before
        assert following is not None
        if kernel.parent is not None:
            kernel.detach()
        name = f"{self.function.stem}_{_kind(kernel)}_{next(self.function.serials)}"
        launch = launches.LaunchOp(name, buffers, kernel)
        launch.location = kernel.location
        if reason := kernel.attributes.pop("reason", None):
            launch.attributes["reason"] = reason
        self.block.insert_op_before(launch, following)

    def copy(self, tensor: SSAValue, type: TensorType, before: Operation, into: SSAValue | None = None) -> SSAValue:
        if not type.dtype.is_computable or type.layout != "strided":
            return self.copy_by_library(tensor, type, before, into)
        buffer = into or self.allocate(type, before)
        with at_line(line_of(before)):
            self.launch(write_nest(nest.Nest([nest.copy(tensor, type)])), [buffer], before)
        return buffer

    def copy_by_library(self, tensor: SSAValue, type: TensorType, before: Operation, into: SSAValue | None) -> SSAValue:
        operands = [tensor] if into is None else [into, tensor]
        arguments = Arguments(tuple(map(Operand, range(len(operands)))))
        call = host.CallOp("aten.clone.default" if into is None else "aten.copy_.default", arguments, operands, [type])
        call.location = before.location
        self.block.insert_op_before(call, before)
        return call.results[0]

    def plan_regions(self, op: host.IfOp | host.WhileOp) -> None:
        if isinstance(op, host.WhileOp):
            inside = {value for inner in op.body.block.ops for value in captured(inner)}
            for position, (start, result) in enumerate(zip(op.starts, op.results, strict=True), start=1):
                if isinstance(type := result.type, TensorType):
                    free = start in self.owned and self.is_dead(start) and start not in inside
                    if not free or start in op.operands[:position] or not type_of(start).lies_like(type):
                        op.operands[position] = self.copy(start, type, op)
        # Only one arm of a branch runs, and only once, so it can take over what nothing needs afterwards.
        dying = [tensor for tensor in self.function.used_by(op) if tensor in self.owned and self.is_dead(tensor)]
        for region in op.regions:
            _Planner(region.block, self.function, region.block.args, dying * isinstance(op, host.IfOp)).plan()
        self.owned.update(_tensors(op.results))

    def hand_over(self, terminator: Operation, before: Operation) -> None:
        """Makes each tensor that leaves the block a buffer of its own, lying as its receiver expects."""
        parent = self.block.parent_op()
        receivers = parent.results if isinstance(parent, host.IfOp | host.WhileOp) else terminator.operands
        first = len(terminator.operands) - len(receivers)
        given: set[SSAValue] = set()
        for position, receiver in enumerate(list(receivers), start=first):
            value = terminator.operands[position]
            if not isinstance(value.type, TensorType):
                continue
            type = self.declared.get(position, value.type) if receiver is value else _laid_like(value.type, receiver)
            buffer = value.owner.base if isinstance(value.owner, launches.ViewOp) and _is_whole(value.owner) else value
            if buffer in self.owned and buffer not in given and value.type.lies_like(type):
                given.add(buffer)
            else:
                terminator.operands[position] = self.copy(value, type, before)

    def write_back(self, writes: Sequence[host.WriteOp]) -> None:
        pending = [write for write in writes if write.value is not write.argument]
        written = {write.argument for write in pending}
        # A value may be the old contents of another argument, as in a swap.
        values = [
            self.copy(write.value, _dense(type_of(write.value)), writes[0])
            if written.intersection([write.value, *self.bases.get(write.value, ())])
            else write.value
            for write in pending
        ]
        for write, value in zip(pending, values, strict=True):
            self.copy(value, type_of(write.argument), write, into=write.argument)
        for write in writes:
            self.block.erase_op(write)

    def free(self) -> None:
        last: dict[SSAValue, Operation] = {}
        for op in self.block.ops:
            for tensor in _tensors([*op.results, *self.function.after[op]]):
                if (tensor in last or tensor.owner is op or tensor in self.owned) and tensor not in self.lent:
                    last[tensor] = op
        dead: dict[Operation, list[SSAValue]] = {}
        for tensor, op in last.items():
            dead.setdefault(op, []).append(tensor)
        ends_the_program = isinstance(self.block.last_op, host.ReturnOp)
        for op, tensors in dead.items():
            if op.next_op is not None and not (ends_the_program and op.next_op is self.block.last_op):
                self.block.insert_op_after(launches.FreeOp(tensors), op)


def _dense(type: TensorType) -> TensorType:
    return type if type.is_dense else TensorType.of(type.dtype, type.shape, type.device)


def _laid_like(type: TensorType, receiver: SSAValue) -> TensorType:
    """The receiver's type, in the sizes of `type`, which a branch's result may know only as new symbols."""
    wanted = type_of(receiver)
    known = {old: new for old, new in zip(wanted.shape, type.shape, strict=True) if isinstance(old, sizes.Symbol)}
    strides = [sizes.substitute(stride, lambda symbol: known.get(symbol, symbol)) for stride in wanted.strides]
    return TensorType.of(type.dtype, type.shape, type.device, strides, type.layout)


def _is_whole(view: launches.ViewOp) -> bool:
    type = type_of(view.result)
    return view.offset == 0 and type.is_dense and type.numel == type_of(view.base).numel
