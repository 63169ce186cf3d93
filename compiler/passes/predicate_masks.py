"""Turns a selection by mask into a predicate, where it only feeds reductions and scatters.

    %at = scatter.nonzero %m : i64[U]                       %at = tensor.iota along 0 : i64[N]
    %v = scatter.gather (i < U) %x[k] with k = %at[i]   =>  %v = scatter.gather (i < N) %x[k] with k = %at[i] if %m[i]
    %s = tensor.reduce add %v over [0]                      %s = the sum of select(%m, %v, 0)

Each op between the `scatter.nonzero` and its consumer is *widened* from the selected rows to all rows. That is sound
where a row depends on no other row, and not on its own position. What then has no use is erased.
Where the rows must be packed anyway, reading those is less work than a pass over all, and nothing is widened.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from kcompile.dialects import loops, primitives, scalars, scatter, sizes, tensor
from kcompile.dialects.accesses import Access, unravel
from kcompile.dialects.sizes import Size, Slot, Symbol
from kcompile.dialects.syntax import NumberAttr
from kcompile.dialects.types import DType, TensorType, type_of


class _NeedsCopy(Exception):
    """The selected rows must really be packed together."""


class _Selection:
    """The rows that one mask selects. `counts` are the symbols for their number."""

    def __init__(self, mask: SSAValue, counts: set[Size]) -> None:
        self.mask, self.counts = mask, counts
        self.total = type_of(mask).numel
        self.wide: dict[SSAValue, SSAValue] = {}
        self.pending: list[Operation] = []

    def dimension(self, shape: Sequence[Size]) -> int | None:
        """The one dimension that runs over the selected rows, if any does."""
        found = [dimension for dimension, size in enumerate(shape) if self.counts.intersection(sizes.symbols([size]))]
        if len(found) > 1 or (found and shape[found[0]] not in self.counts):
            raise _NeedsCopy
        return found[0] if found else None

    def shape(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return tuple(self.total if size in self.counts else size for size in shape)

    def type(self, type: TensorType) -> TensorType:
        return TensorType.of(type.dtype, self.shape(type.shape), type.device)

    def add(self, op: Operation, original: Operation) -> SSAValue:
        op.location = original.location
        self.pending.append(op)
        return op.results[0]

    def mask_at(self, row: int) -> Access:
        return Access(self.mask, unravel(Slot(row), type_of(self.mask).shape))

    def access(self, access: Access, row: int) -> Access:
        """An access inside an op whose variable number `row` runs over the selected rows."""
        dimension = self.dimension(type_of(access.tensor).shape)
        for position, coordinate in enumerate(access.at):
            if coordinate is not Slot(row) if position == dimension else row in scalars.slots([coordinate]):
                raise _NeedsCopy
        return Access(self.value(access.tensor), access.at)

    def indexing(self, indexing: scatter.Indexing, row: int) -> scatter.Indexing:
        if indexing.mask:
            raise _NeedsCopy
        data = tuple(self.access(access, row) for access in indexing.data)
        lookups = tuple(lookup._replace(access=self.access(lookup.access, row)) for lookup in indexing.lookups)
        return scatter.Indexing(self.shape(indexing.domain), data, lookups, self.mask_at(row))

    def value(self, value: SSAValue) -> SSAValue:
        row = self.dimension(type_of(value).shape)
        if row is not None and value not in self.wide:
            op = value.owner
            if not isinstance(op, tensor.TensorOp):
                raise _NeedsCopy
            self.wide[value] = self.add(self.widened(op, row), op)
        return self.wide.get(value, value)

    def widened(self, op: tensor.TensorOp, row: int) -> Operation:
        type = self.type(op.type)
        match op:
            case scatter.NonzeroOp() if op.mask is self.mask:
                return tensor.IotaOp.of(0, type)
            case scatter.GatherOp():
                return scatter.GatherOp.of(self.indexing(op.indexing, row), type)
            case tensor.ViewOp():
                return tensor.ViewOp.of(self.access(op.access, row), op.fill.data if op.fill else None, type)
            case tensor.MapOp():
                return self.widened_map(op, row)
            case tensor.ReduceOp():
                return tensor.ReduceOp.of(op.combiner.data, self.value(op.source), op.dimensions, type)
            case tensor.ConcatOp() if op.dimension.data != row:
                return tensor.ConcatOp.of([*map(self.value, op.operands)], op.dimension.data, type)
        raise _NeedsCopy

    def row_mask(self, original: Operation, trailing: int) -> SSAValue:
        """The mask as one column, to broadcast over tensors with this many dimensions after their rows."""
        type = TensorType.of(DType.BOOL, (self.total, *[1] * trailing), type_of(self.mask).device)
        return self.add(tensor.ViewOp.of(self.mask_at(0), None, type), original)

    def widened_map(self, op: tensor.MapOp, row: int) -> Operation:
        inputs, body = [*map(self.value, op.operands)], op.body.clone().detach_block(0)
        checks = [inner for inner in body.ops if isinstance(inner, scalars.CheckOp)]
        if checks:
            inputs.append(self.row_mask(op, op.type.rank - row - 1))
            selected = body.insert_arg(DType.BOOL.scalar_type, len(body.args))
            for check in checks:
                excused = _apply("le", [selected, check.holds], DType.BOOL)
                body.insert_op_before(excused, check)
                check.operands[1] = excused.results[0]
        return tensor.MapOp.of(inputs, body, self.type(op.type))

    def predicated(self, op: Operation) -> Operation | None:
        """What takes the place of an op that consumes the selected rows."""
        if isinstance(op, scatter.UpdateOp):
            row = self.dimension(op.domain.data)
            if row is not None and self.dimension(op.type.shape) is None:
                return scatter.UpdateOp.of(self.indexing(op.indexing, row), op.type, combiner=op.combiner)
        if isinstance(op, tensor.ReduceOp):
            source = type_of(op.source)
            row = self.dimension(source.shape)
            if row is not None and row in op.dimensions:
                inputs = [self.row_mask(op, source.rank - row - 1), self.value(op.source)]
                body = _or_identity(op.combiner.data, source.dtype, op.type.dtype)
                type = TensorType.of(op.type.dtype, self.shape(source.shape), source.device)
                filled = self.add(tensor.MapOp.of(inputs, body, type), op)
                return tensor.ReduceOp.of(op.combiner.data, filled, op.dimensions, op.type)
        return None


def _apply(function: str, operands: Sequence[SSAValue], dtype: DType) -> Operation:
    properties = {"function": StringAttr(function)}
    return scalars.ApplyOp.create(operands=operands, result_types=[dtype.scalar_type], properties=properties)


def _or_identity(combiner: str, given: DType, dtype: DType) -> Block:
    """The body of a map from a mask and an element to what the element adds to a reduction."""
    body = Block(arg_types=[DType.BOOL.scalar_type, given.scalar_type])
    converted = _apply("cast", [body.args[1]], dtype)
    value = NumberAttr(primitives.identity(combiner, dtype))
    identity = scalars.ConstantOp.create(result_types=[dtype.scalar_type], properties={"value": value})
    chosen = _apply("select", [body.args[0], converted.results[0], identity.results[0]], dtype)
    body.add_ops([converted, identity, chosen, tensor.YieldOp.create(operands=chosen.results)])
    return body


def _leaves_packed(selection: _Selection, values: list[SSAValue]) -> bool:
    """Whether these selected rows, or others that come of them, reach a result or a library call."""
    seen = set(values)
    while values:
        for user in (use.operation for use in values.pop().uses):
            if not isinstance(user, tensor.TensorOp):
                return True
            if user.results[0] not in seen and selection.counts.intersection(sizes.symbols(user.type.shape)):
                seen.add(user.results[0])
                values.append(user.results[0])
    return False


def _predicate(block: Block, selection: _Selection) -> None:
    for op in block.ops:
        known = dict(selection.wide)
        try:
            replacement = selection.predicated(op)
        except _NeedsCopy:
            replacement, selection.wide = None, known
            for unused in reversed(selection.pending):
                unused.erase()
        if replacement is not None:
            selection.add(replacement, op)
            block.insert_ops_before(selection.pending, op)
            op.results[0].replace_all_uses_with(replacement.results[0])
            block.erase_op(op)
        selection.pending = []
    # What these ops would have refused, their widened twins refuse.
    for value in reversed(selection.wide):
        if not value.uses and isinstance(value.owner, Operation):
            value.owner.detach()
            value.owner.erase()


def _visit(block: Block) -> None:
    packed: dict[SSAValue, list[SSAValue]] = {}
    for op in block.ops:
        if isinstance(op, scatter.NonzeroOp):
            if isinstance(op.type.shape[0], Symbol) and type_of(op.mask).numel != 0:
                packed.setdefault(op.mask, []).append(op.result)
        elif not isinstance(op, tensor.TensorOp | loops.KernelOp):
            for region in op.regions:
                _visit(region.block)
    # The latest first: a mask may itself be computed from selected rows.
    for mask, positions in reversed(packed.items()):
        selection = _Selection(mask, {type_of(value).shape[0] for value in positions})
        if not _leaves_packed(selection, positions):
            _predicate(block, selection)


@dataclass(frozen=True)
class PredicateMasks(ModulePass):
    name = "predicate-masks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _visit(op.body.block)
