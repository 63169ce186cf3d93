"""What an ATen op's schema says: which arguments it writes, its functional twin, and whether it may be dropped."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch

from kcompile.ops import Operator
from kcompile.trace import private
from kcompile.trace.graph import Node, leaves, mapped
from kcompile.trace.private import OpOverload, is_composite
from kcompile.trace.symbols import is_unbacked
from kcompile.trace.views import is_view

aten = torch.ops.aten

_LIBRARY = torch.library.Library("kcompile_on_copies", "DEF")
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod, aten.pow}


@cache
def described(op: OpOverload) -> Operator:
    """For the table of lowerings."""
    parameters = [
        (item.name, item.default_value, any(kind in str(item.type) for kind in ("Tensor", "number", "float")))
        for item in op._schema.arguments
    ]
    return Operator(op.name().removeprefix("aten::"), parameters, torch.Tag.pointwise in op.tags, op, private.eagerly)


@cache
def written_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(item.name for item in op._schema.arguments if item.alias_info and item.alias_info.is_write)


@cache
def takes_size(op: OpOverload) -> dict[str, bool]:
    """For each of the op's parameters, in order, whether it is made of integers."""
    return {item.name: "int" in str(item.type).lower() for item in op._schema.arguments}


def named(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(takes_size(op), args, strict=False)) | kwargs


def positional(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All the arguments that may be given by position, with defaults filled in."""
    rest = [item for item in op._schema.arguments[len(args) :] if not item.kwarg_only]
    return (*args, *(kwargs.get(item.name, item.default_value) for item in rest))


@cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """The op that returns what `op` writes: `add` for `add_` and for `add.out`."""
    schema = op._schema
    namespace, name = schema.name.split("::")
    outs = [item for item in schema.arguments if item.is_out]
    is_view_in_place = torch.Tag.inplace_view in op.tags
    if namespace != "aten" or (is_random(op) and not outs):
        return None  # a random op in place draws in the order of its operand's strides
    if len(written_names(op)) != (len(outs) or 1):
        return None
    if name.startswith("__i"):
        name = "__" + name[3:]
    elif not outs:
        name = name.removesuffix("_")
    wanted = [str(item.type) for item in schema.arguments if not item.is_out]
    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if (
            [str(item.type) for item in twin._schema.arguments] == wanted
            and len(twin._schema.returns) == (len(outs) or 1)
            and not twin._schema.is_mutable
            and private.has_kernel(twin.name())
            and (is_view_in_place or not is_view(twin))
        ):
            return twin
    return None


@cache
def on_copies(op: OpOverload) -> OpOverload:
    """A new op that runs `op` on copies of what it writes. It returns the op's own tensors, then those copies."""
    name = re.sub(r"\W+", "_", op.name())
    parameters = re.sub(r"Tensor\(\$?\w+!.*?\)", "Tensor", str(op._schema).partition("(")[2].rpartition(") ->")[0])
    tags = [torch.Tag.nondeterministic_seeded] if is_random(op) else []

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        arguments = named(op, args, kwargs)
        copies = {key: mapped(_copy, arguments.get(key)) for key in written_names(op)}
        written = [tensor for tensor in leaves(copies) if tensor is not None]
        own = [item for item in leaves(op(**arguments | copies)) if isinstance(item, torch.Tensor)]
        return [tensor for tensor in own if all(tensor is not copy for copy in written)] + written

    _LIBRARY.define(f"{name}({parameters}) -> Tensor[]", tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    return getattr(torch.ops.kcompile_on_copies, name).default


def _copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.clone()


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def is_expanded(op: OpOverload) -> bool:
    """Whether autograd would have expanded the op before it got here. In inference mode it does not."""
    return op.namespace == "aten" and is_composite(op) and not private.has_cpu_kernel(op)


def has_effect(node: Node) -> bool:
    """Whether a node must run though nothing reads its results: it draws random numbers, or it may raise."""
    op = node.target
    if op.namespace != "aten" or node.is_random or not node.results or "linalg" in op.name():
        return True
    if is_view(op):
        return op is aten.select.int and is_unbacked(node.args[2])
    if torch.Tag.pointwise in op.tags or op.overloadpacket in _DIVISIONS:
        return op.overloadpacket in _DIVISIONS and not node.values[0].meta.dtype.is_floating_point
    return any(operand.meta.dtype in (torch.int32, torch.int64) for operand in node.operands[1:]) or (
        op.overloadpacket.__name__ in ("bincount", "repeat_interleave", "cholesky")
    )
