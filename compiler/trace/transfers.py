"""CPU tensors that go into an op on a GPU: which of them eager lets in, and which need no copy on each call.

A list that is used as an index, a number that is assigned to an element, and a `torch.tensor([...])` all begin on the
CPU. They depend on no argument, so the graph can make them on the GPU instead.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kcompile.trace import private, schemas, views
from kcompile.trace.graph import Constant, Value, mapped
from kcompile.trace.recorder import Recorder

aten = torch.ops.aten

TRANSFERS = {aten._to_copy.default, aten.copy.default}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten._index_put_impl, aten._unsafe_index, aten._unsafe_index_put}
_TAKE_CPU_SCALARS = {aten.index_put, aten.index_fill, aten.masked_fill, aten.fill, aten.floor_divide, aten.rsub}
_FACTORIES = {aten.full, aten.zeros, aten.ones, aten.arange, aten.scalar_tensor, aten.eye}


def takes_cpu_scalar(op: Any, name: str) -> bool:
    return torch.Tag.pointwise in op.tags or (op.overloadpacket in _TAKE_CPU_SCALARS and name != "self")


def takes_cpu_indices(op: Any, name: str) -> bool:
    return op.overloadpacket in _TAKE_CPU_INDICES and name == "indices"


def with_literals_on(
    device: torch.device, recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of an op whose result is on the device, with the CPU values that can be made there."""

    def moved(name: str, item: Any) -> Any:
        if not isinstance(item, Value) or item.meta.device.type != "cpu" or not _is_literal(item):
            return item
        is_let_in = (
            op in TRANSFERS or takes_cpu_indices(op, name) or (takes_cpu_scalar(op, name) and not item.meta.shape)
        )
        return _made_on(device, recorder, item) if is_let_in else item

    named = {
        name: mapped(functools.partial(moved, name), item) for name, item in schemas.named(op, args, kwargs).items()
    }
    return tuple(named.values())[: len(args)], {name: named[name] for name in kwargs}


def _is_literal(value: Value) -> bool:
    if (node := value.node) is None or len(node.results) != 1 or node.binds or value.meta.device.type != "cpu":
        return False
    if isinstance(node.target, Constant):
        return node.target.is_literal
    if not isinstance(node.target, private.OpOverload):
        return False
    is_plain = (
        node.target.overloadpacket in _FACTORIES or node.target is aten._to_copy.default or views.is_view(node.target)
    )
    return is_plain and all(map(_is_literal, node.operands))


def _made_on(device: torch.device, recorder: Recorder, value: Value) -> Value:
    node, meta = value.node, replace(value.meta, device=device)
    assert node is not None
    if isinstance(node.target, Constant):
        tensor: Tensor = node.target.tensor
        with private.eagerly():
            # Without a GPU the code is only being inspected.
            held = tensor.to(device if torch.cuda.is_available() else "meta")
        (made,) = recorder.emit(Constant(held, is_literal=True), (), {}, [meta]).results
        recorder.patterns.offer(made, tensor)
        return made
    args = mapped(lambda item: _made_on(device, recorder, item) if isinstance(item, Value) else item, node.args)
    is_placed = node.target.overloadpacket in _FACTORIES or "device" in node.kwargs
    return recorder.emit(
        node.target, args, node.kwargs | {"device": device} if is_placed else node.kwargs, [meta]
    ).results[0]
