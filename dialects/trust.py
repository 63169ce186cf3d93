"""The verifier of `given` indices, which nothing checks when the program runs.

Such an index must be the compiler's own work: a position from a sort or a mask, a step of a search, or arithmetic on
those. What a user or a library supplied may reach it only through a comparison or through another bound.
"""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.ir import Operation, OpResult, SSAValue

from kcompile.dialects import launches, loops, scalars, scatter, sizes, tensor
from kcompile.dialects.queries import captured
from kcompile.dialects.races import updates_in
from kcompile.dialects.tiles import TilesOp
from kcompile.dialects.types import INDEX, DType, dtype_of, type_of

_UNPROVED = "nothing proves that this index is in range: only one that the compiler made can be given"


def complaints(function: Operation) -> Iterable[tuple[Operation, object, str]]:
    writers: dict[SSAValue, SSAValue] = {}  # For each buffer, the result that the latest launch left in it.
    contents: dict[tuple[Operation, SSAValue], SSAValue] = {}  # What an op finds in a buffer.
    given: list[tuple[Operation, SSAValue, sizes.Size]] = []
    for op in function.walk(region_first=True):
        if isinstance(op, launches.LaunchOp):
            writers.update(zip(op.buffers, op.kernel.results, strict=True))
        elif isinstance(op, scalars.ReadOp | loops.KernelOp | launches.ViewOp):
            contents.update(((op, value), writers[value]) for value in op.operands if value in writers)
        elif isinstance(op, scalars.BoundOp) and op.mode.data == "given":
            given.append((op, op.operands[0], op.size))
        elif isinstance(op, scatter.IndexingOp):
            given += [(op, index.tensor, size) for index, size, mode in op.indexing.lookups if mode == "given"]
    for op, index, size in given:
        pending, seen = [index], {index}
        while pending:
            sources = _sources(value := pending.pop())
            yield op, sources is not None and _may_fit(value, size, value is index), _UNPROVED
            found = {contents.get((value.owner, source), source) for source in sources or ()}  # type: ignore[arg-type]
            pending += found - seen
            seen |= found


def _may_fit(value: SSAValue, size: sizes.Size, is_the_index: bool) -> bool:
    if isinstance(group := value.owner, loops.GroupOp):
        return sizes.non_negative(size - type_of(group.keys).numel - (value is group.offsets))
    # An expression that is provably in range needs no bound. The 0 stands in loops that do not run.
    is_nonzero = isinstance(value.owner, scalars.ConstantOp) and value.owner.value.data != 0
    return not (is_the_index and (is_nonzero or isinstance(value.owner, scalars.IndexOp)))


def _sources(value: SSAValue) -> list[SSAValue] | None:
    """The values whose magnitude can show in this one; None if it comes from outside."""
    op = value.owner if isinstance(value, OpResult) else value.owner.parent_op()
    if isinstance(op, loops.GroupOp) and value is op.order and op.carried is not None:
        return None
    if value.type == INDEX or dtype_of(value) is DType.BOOL or isinstance(op, loops.GroupOp):
        return []
    if isinstance(op, loops.NestOp) and isinstance(value, OpResult):
        init, updates = op.inits[value.index], updates_in(op).get(value.index, [])
        return [*[init] * isinstance(init, SSAValue), *(update.value for update in updates)]  # type: ignore[list-item]
    if isinstance(op, TilesOp) and isinstance(value, OpResult):
        return [*op.operands, op.yielded[value.index]]
    if isinstance(op, loops.FoldOp | loops.WhileOp):
        assert op.body.block.last_op is not None
        return [*op.operands, *op.body.block.last_op.operands]
    is_ours = isinstance(op, (*scalars.OPS, loops.ScanOp, launches.ViewOp, tensor.TensorOp))
    return captured(op) if op and is_ours else None
