"""Runs an entry of the table for one recorded call: its arguments going in, and its results coming out."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from kcompile.dialects import loops, tensor
from kcompile.dialects.accesses import may_equal, may_match
from kcompile.dialects.sizes import Expr, Size
from kcompile.dialects.types import DType, TensorType, dtype_of
from kcompile.nests.scalars import Place, at_line
from kcompile.ops.builder import Tensor
from kcompile.ops.table import TABLE, Call, Decline, Entry, decline_unless
from kcompile.trees import leaves, mapped

_accepted: set[object] = set()
"""The calls on stand-ins that eager has run without complaint."""
_MOST_ACCEPTED = 4096


class Operator(NamedTuple):
    """All that lowering needs to know of an ATen op."""

    name: str
    """As the table has it."""
    parameters: list[tuple[str, Any, bool]]
    """The name and default of each, and whether it can be a number that only the host knows."""
    is_pointwise: bool
    function: Callable[..., Any]
    eagerly: Callable[[], AbstractContextManager[Any]]
    """The context in which `function` computes on real tensors, even during a trace."""


def _in_order(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    ordered = []
    for position, (name, default, may_vary) in enumerate(op.parameters):
        argument = args[position] if position < len(args) else kwargs.get(name, default)
        for leaf in leaves(argument):
            decline_unless(not isinstance(leaf, complex) and (may_vary or not isinstance(leaf, SSAValue)))
        ordered.append(argument)
    return ordered


def _is_tensor(item: Any) -> bool:
    return isinstance(item, SSAValue) and isinstance(item.type, TensorType)


@dataclass
class _StandIn:
    shape: list[int]
    dtype: torch.dtype


def _probe(call: Call, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    extents = [size for item in leaves((args, kwargs)) if _is_tensor(item) for size in item.type.shape]
    if 0 in extents and not all(isinstance(size, int) for size in extents):
        return  # Whether an index into an empty tensor is refused depends on a size that is not known yet.
    # Zero is an index into anything, and one divides anything.
    fill = torch.ones if op.is_pointwise or "div" in call.name else torch.zeros

    def described(item: Any) -> Any:
        if _is_tensor(item):
            shape = [0 if size == 0 else 1 for size in item.type.shape]
            return _StandIn(shape, getattr(torch, item.type.dtype.torch_name))
        if isinstance(item, SSAValue):
            return {DType.BOOL: True, DType.I64: 1, DType.F64: 1.0}[dtype_of(item)]
        return 1 if isinstance(item, Expr) else torch.device("cpu") if isinstance(item, torch.device) else item

    def made(item: Any) -> Any:
        return fill(item.shape, dtype=item.dtype, device="cpu") if isinstance(item, _StandIn) else item

    arguments = mapped(described, (args, dict(kwargs)))
    key = op.name, repr(arguments), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    if key in _accepted:
        return
    try:
        with op.eagerly():
            op.function(*mapped(made, arguments[0]), **mapped(made, arguments[1]))
    except (RuntimeError, IndexError, ValueError, TypeError) as refusal:
        call.refuse(str(refusal).partition("\n")[0])
    else:
        if len(_accepted) >= _MOST_ACCEPTED:
            _accepted.clear()
        _accepted.add(key)


def _conformed(call: Call, result: Tensor, type: TensorType) -> Tensor:
    result = call.cast(result, type.dtype)
    if result.shape == type.shape:
        return result
    if may_match(result.shape, type.shape) and result.numel != 1:
        return call.copy(result, type)
    decline_unless(may_equal(result.numel, type.numel))
    return call.reshape(result, type.shape)


def _added(block: Block, last: Operation | None) -> list[Operation]:
    """The ops after `last`, latest first."""
    ops, op = [], block.last_op
    while op is not None and op is not last:
        ops.append(op)
        op = op.prev_op
    return ops


def _results(call: Call, given: Any, last: Operation | None) -> list[SSAValue | None]:
    listed = given if isinstance(given, list | tuple) else [given]
    pairs = list(zip(listed, call.types, strict=True))
    values = [None if type is None else _conformed(call, result, type).value for result, type in pairs]
    decline_unless(not call.unbound)
    ours = _added(call.block, last)
    for position, (value, type) in enumerate(zip(values, call.types, strict=True)):
        if value is None or type is None or value.type == type:
            continue
        if value.owner in ours and values.count(value) == 1 and isinstance(value.owner, tensor.TensorOp | loops.NestOp):
            values[position] = Rewriter.replace_value_with_new_type(value, type)
        else:
            values[position] = call.copy(Tensor(value), type).value
    return values


def lower(
    block: Block,
    line: Place,
    op: Operator,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    types: Sequence[Attribute | None],
    binds: Collection[Size] = (),
    table: Mapping[str, Entry] = TABLE,
) -> list[SSAValue | None] | None:
    """Appends ops that compute `op(*args, **kwargs)`, or appends nothing and gives None.

    Tensors and dynamic numbers are SSA values, and sizes are `Size`s. `types` has an item for each result, None where
    the op gives none; `binds` are the symbols in them that this call defines.
    """
    entry = table.get(op.name)
    results: list[Any] = [type for type in types if type is not None]
    if entry is None or not results or not all(isinstance(type, TensorType) for type in results):
        return None
    involved = [*results, *(item.type for item in leaves((args, kwargs)) if _is_tensor(item))]
    device = results[0].device
    if not all(type.dtype.is_computable and type.layout == "strided" and type.device == device for type in involved):
        return None

    expected = [type if isinstance(type, TensorType) else None for type in types]
    call, last = Call(block, line, op.name.partition(".")[0], expected, binds), block.last_op
    try:
        arguments = mapped(lambda item: Tensor(item) if _is_tensor(item) else item, _in_order(op, args, kwargs))
        if entry.probed:
            _probe(call, op, args, kwargs)
        with at_line(line):
            return _results(call, entry.function(call, *arguments), last)
    except Decline:
        for added in _added(block, last):
            block.erase_op(added)
        return None
