"""Finds the sizes that come from data and are known all the same, so that kernels on both sides of them can fuse.

A size that is bound twice to the same number becomes one symbol. A size that the program goes on to require to be a
constant is that constant from the start, and the host makes sure at the end of the block:

    host.bind u0 = %count                           ... f32[361] ...
    ... f32[u0] ...                        becomes  host.bind u0 = %count
    host.require u0 == 361                          host.require u0 == 361

The second is safe because bounds are proven for every value of a symbol. It is not done where an index is taken on
trust, or where anything but a nest depends on the size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from kcompile.dialects import host, launches, loops, scalars, sizes
from kcompile.dialects.literals import Arguments, ArgumentsAttr
from kcompile.dialects.queries import sizes_in
from kcompile.dialects.sizes import Expr, Size, Symbol
from kcompile.dialects.syntax import SizesAttr
from kcompile.dialects.types import TensorType
from kcompile.nests import drafts


@dataclass(frozen=True)
class UnifySizes(ModulePass):
    name = "unify-sizes"
    takes_drafts = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                _merge_repeats(function.body.block)
                ops = list(function.body.block.ops)
                compared = {side for inner in ops if _is_equation(inner) for side in sizes_in(inner)}
                for bind in [inner for inner in ops if isinstance(inner, host.BindOp) and inner.symbol in compared]:
                    _assume_constant(bind)


def _is_equation(op: object) -> TypeGuard[host.NumberOp]:
    return isinstance(op, host.NumberOp) and op.callee.data == "operator.eq"


def _after(op: Operation) -> list[Operation]:
    following = []
    while (next_op := op.next_op) is not None:
        following.append(op := next_op)
    return following


def _merge_repeats(block: Block) -> None:
    first: dict[object, Operation] = {}
    merged: dict[Any, Size] = {}
    for op in list(block.ops):
        replace_symbols([op], merged)
        if isinstance(op, host.ItemOp | host.NumberOp):
            key: object = op.name, tuple(op.operands), repr(op.properties), op.result_types
            if (twin := first.setdefault(key, op)) is not op:
                Rewriter.replace_op(op, [], twin.results)
        elif isinstance(op, host.BindOp) and (twin := first.setdefault(op.value, op)) is not op:
            assert isinstance(twin, host.BindOp)
            merged[op.symbol] = twin.symbol
            Rewriter.erase_op(op)


def _assume_constant(bind: host.BindOp) -> None:
    between: list[Operation] = []
    for op in _after(bind):
        condition = op.condition.owner if isinstance(op, host.RequireOp) else None
        if _is_equation(condition):
            symbol, value = sorted(condition.arguments.data.positional, key=lambda side: isinstance(side, int))
            if symbol is bind.symbol and isinstance(value, int) and value >= 0 and len(op.operands) == 1:
                break
        between.append(op)
    else:
        return
    if not condition.results[0].has_one_use() or not all(_may_assume(other, symbol) for other in between):
        return
    late = [bind, condition, op]
    replace_symbols([other for other in _after(bind) if other not in late], {symbol: value})
    if isinstance(item := bind.value.owner, host.ItemOp) and bind.value.has_one_use():
        late.insert(0, item)
        # Arithmetic on the one element goes along, and leaves the reduction behind it free to join a later kernel.
        source = item.tensor.owner
        if isinstance(source, loops.NestOp) and len(source.results) == 1 and item.tensor.has_one_use():
            drafts.write_out(source)
            if not any(isinstance(inner, loops.LoopOp) for inner in source.walk()):
                late.insert(0, source)
    end = next(other for other in _after(op) if isinstance(other, host.WriteOp | host.ReturnOp))
    for moved in late:
        moved.detach()
    Rewriter.insert_op(late, InsertPoint.before(end))


def _may_assume(op: Operation, symbol: Symbol) -> bool:
    if isinstance(op, host.NumberOp | launches.ViewOp) or symbol not in sizes.symbols(sizes_in(op)):
        return True
    drafts.write_out(op)
    trusts = any(isinstance(inner, scalars.BoundOp) and inner.mode.data == "given" for inner in op.walk())
    return isinstance(op, loops.NestOp) and not trusts and all(init is not None or _is_plain(op) for init in op.inits)


def _is_plain(nest: loops.NestOp) -> bool:
    """Whether the nest sets every element whatever the data, so that none is left unwritten under a wrong guess."""
    updates = [op for op in nest.walk() if isinstance(op, loops.UpdateOp)]
    return not any(update.is_indirect for update in updates)


def replace_symbols(ops: Iterable[Operation], values: Mapping[Any, Size]) -> None:
    def size(old: Size) -> Size:
        return sizes.substitute(old, lambda atom: values.get(atom, atom))

    def literal(old: Any) -> Any:
        return tuple(map(literal, old)) if isinstance(old, tuple) else size(old) if isinstance(old, Expr) else old

    def attribute(old: Attribute) -> Attribute:
        if isinstance(old, TensorType):
            return TensorType.of(old.dtype, [*map(size, old.shape)], old.device, [*map(size, old.strides)], old.layout)
        if isinstance(old, ArgumentsAttr):
            return ArgumentsAttr(Arguments(*literal(tuple(old.data))))
        return SizesAttr(tuple(map(size, old.data))) if isinstance(old, SizesAttr) else old

    ops = [op for op in ops if values and not values.keys().isdisjoint(sizes.symbols(sizes_in(op)))]
    for op in ops:
        drafts.write_out(op)
    for op in (inner for outer in ops for inner in outer.walk()):
        op.properties = {name: attribute(old) for name, old in op.properties.items()}
        for defined in (*op.results, *(argument for region in op.regions for argument in region.block.args)):
            if (type := attribute(defined.type)) != defined.type:
                Rewriter.replace_value_with_new_type(defined, type)
