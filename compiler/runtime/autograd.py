"""A program in torch's autograd. Its forward function runs once, and its results are then attached to their nodes.

Models have hundreds of parameters, so a call does nothing in Python for each: slots are picked and spread in C.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.runtime import private
from kcompile.runtime.arguments import Run, picker
from kcompile.runtime.program import Mask, Node, Order, Routing, Wiring

# The input of a node whose history ends inside the function. It never gets a gradient.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
_version = operator.attrgetter("_version")


class Functions(Protocol):
    """Where a step gets its functions from, each when it first needs it: a tracer, or a `Program` that was loaded."""

    def forward_function(self, checks_arguments: bool) -> Run: ...

    def backward_function(self, node: Node, given: Mask, orders: tuple[Order | None, ...]) -> tuple[Run, Routing]:
        """`orders` says how each cotangent lies; None, as its result does. The function checks its arguments."""

    def backward_step(self, node: Node, given: Mask, is_transformed: bool) -> tuple[Step, Routing]:
        """The backward pass as a step of its own, which gives derivatives of any order."""

    def batched_step(self, batched: Mask, size: int, randomness: str) -> Step:
        """The forward function over a batch, with all that it gives as results."""


class Step:
    def __init__(self, wiring: Wiring, functions: Functions, checks_arguments: bool) -> None:
        self.wiring, self.functions, self._checks_arguments = wiring, functions, checks_arguments
        self._nodes = [_Node(self, node) for node in wiring.nodes]
        self._results = slice(wiring.arguments, wiring.arguments + wiring.results)
        self._run: Run | None = None

    def on_tape(self, *inputs: Any) -> Sequence[Any]:
        run = self._run = self._run or self.functions.forward_function(self._checks_arguments)
        grad_mode = torch.is_grad_enabled()
        try:
            private.set_grad_enabled(False)
            slots = [*inputs, *run(*inputs)]
        finally:
            private.set_grad_enabled(grad_mode)
        self._complete(slots)
        for node in self._nodes:
            edges: Any = node.inputs(slots) or [_ANCHOR]
            if node.data.conditions:
                edges = [*edges, _ANCHOR]
                for position, slot in node.data.conditions:
                    edges[position] = edges[position] if slots[slot] else edges[position].detach()
            _attach((node, slots), *edges)
        return slots[self._results]

    def under_transforms(self, *inputs: Any) -> Sequence[Any]:
        """The form that `torch.func` needs. It costs tens of microseconds more, and checks its arguments' layouts."""
        with private.without_autocast():
            slots = [*inputs, *_TransformedRun.apply(self, *inputs)]
        self._complete(slots)
        for node in self._transformed_nodes:
            for slot, output in zip(node.data.outputs, _TransformedAttach.apply(node, *slots), strict=True):
                slots[slot] = output
        return slots[self._results]

    @functools.cached_property
    def _transformed_nodes(self) -> list[_Node]:
        saved = {slot: None for node in self.wiring.nodes for slot in node.saved}
        return [
            _Node(
                self,
                replace(
                    node, saved=tuple(saved), held=tuple(s for s in node.held if s not in saved), saves_for_all=True
                ),
            )
            for node in self.wiring.nodes
        ]

    def _complete(self, slots: list[Any]) -> None:
        for slot, is_parameter in self.wiring.leaves:
            slots[slot] = torch.nn.Parameter(slots[slot]) if is_parameter else slots[slot].requires_grad_()
        for item in self.wiring.hidden:
            shape, dtype = [slots[slot] for slot in item.shape], getattr(torch, item.dtype)
            slots.append(torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=item.device))


class _Node:
    def __init__(self, step: Step, data: Node) -> None:
        self.functions, self.data = step.functions, data
        self.inputs, self.outputs = picker(data.inputs), picker(data.outputs)
        self._saved, self._held, self._numbers = picker(data.saved), picker(data.held), picker(data.numbers)
        own = {*data.inputs, *data.outputs}
        others = {slot for node in step.wiring.nodes for slot in node.outputs} - own
        # Another node's output may lead back to this node, and neither would ever be freed.
        self._foreign = [position for position, slot in enumerate(data.saved) if slot in others]
        self._routes: dict[Any, tuple[Run, _Route]] = {}

    def remember(self, ctx: Any, slots: Sequence[Any]) -> None:
        saved = self._saved(slots)
        if self._foreign:
            saved = list(saved)
            for position in self._foreign:
                saved[position] = saved[position].detach()
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.node, ctx.held, ctx.numbers = self, self._held(slots), self._numbers(slots)
        ctx.versions = _versions(ctx.held)

    def gradients(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        given = tuple([item is not None for item in cotangents])
        seeds = [item if item.layout is torch.strided else item.to_dense() for item in cotangents if item is not None]
        held = ctx.held
        if not private.backward_keeps_graph():
            ctx.held = None
        if not (seeds and self.data.inputs):
            return [None] * len(self.data.inputs)
        if any(map(private.is_legacy_batched, seeds)):
            raise CompileError(message("is_grads_batched is not supported", details=["Use torch.func.jacrev or vmap."]))
        saved = ctx.saved_tensors if self.data.saved else ()
        is_transformed = private.transforms_active()
        run, route = self._route(given, is_transformed if is_transformed or torch.is_grad_enabled() else _orders(seeds))
        if route.reads_held and held is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if route.reads_held and _versions(route.held(held)) != route.held(ctx.versions):
            raise RuntimeError("a variable needed for gradient computation has been modified by an inplace operation")
        context = (*saved, *(self.data.held if held is None else held), *ctx.numbers)
        arguments = [*route.arguments(context), *seeds]
        if self.data.saves_for_all:  # the function that `torch.func.vjp` returns outlives its level
            arguments = [private.unwrap_if_dead(item) if isinstance(item, Tensor) else item for item in arguments]
        found = run(*arguments)
        gradients = route.gradients((None, *found))
        return _completed(list(gradients), route.unusual, found, seeds) if route.unusual else gradients

    def _route(self, given: Mask, how: bool | tuple[Order, ...]) -> tuple[Run, _Route]:
        """`how` is the cotangents' orders, or, if the gradients need a history, whether transforms are active."""
        if (given, how) not in self._routes:
            if isinstance(how, bool):
                step, routing = self.functions.backward_step(self.data, given, how)
                run: Any = step.under_transforms if how else step.on_tape
            else:
                run, routing = self.functions.backward_function(self.data, given, how)
            self._routes[given, how] = run, _Route(self.data, routing)
        return self._routes[given, how]


class _Route:
    def __init__(self, node: Node, routing: Routing) -> None:
        held = [at - len(node.saved) for at in routing.arguments if 0 <= at - len(node.saved) < len(node.held)]
        pick = picker(held)
        self.reads_held, self.held = bool(held), lambda items: list(pick(items))
        self.arguments = picker(routing.arguments)
        self.unusual = routing if routing.flags or routing.sparse or routing.expanded or routing.passed else None
        self.gradients = picker([0 if result is None else 1 + result for result in routing.gradients])


def _completed(gradients: list[Any], routing: Routing, found: Sequence[Any], seeds: Sequence[Tensor]) -> list[Any]:
    """Makes the gradients that are not simply a result of the backward function."""
    for position, sizes in routing.expanded:
        gradients[position] = gradients[position].expand([found[size] for size in sizes])
    for position, parts in routing.sparse:
        indices, *shape = (found[part] for part in parts)
        gradients[position] = torch.sparse_coo_tensor(indices, gradients[position], shape, check_invariants=False)
    for position, seed in routing.passed:
        gradients[position] = seeds[seed]
    for position, flag in routing.flags:
        gradients[position] = gradients[position] if found[flag] else None
    return gradients


def _versions(tensors: Sequence[Tensor]) -> list[int | None]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [None if tensor.is_inference() else _version(tensor) for tensor in tensors]


def _orders(tensors: Sequence[Tensor]) -> tuple[Order, ...]:
    found = []
    for tensor in tensors:
        strides = tensor.stride()
        order = range(len(strides))
        if tensor.is_contiguous():
            found.append(tuple(order))
        elif 0 in strides:
            found.append(tuple(order) if any(strides) else ())
        else:
            found.append(tuple(sorted(order, key=strides.__getitem__, reverse=True)))
    return tuple(found)


class _Attach(torch.autograd.Function):
    """Autograd gives its history to the very tensors that `forward` returns, since they are none of its inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Node, list[Any]], *inputs: Tensor) -> tuple[Tensor, ...]:
        node, slots = call
        node.remember(ctx, slots)
        return tuple(node.outputs(slots))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.node.gradients(ctx, cotangents), None  # the last is the anchor's, if there is one


_attach = private.direct_apply(_Attach)


class _TransformedRun(torch.autograd.Function):
    """Gives no history at the levels of `grad`. Below a `vmap`, the batched step gives its own."""

    @staticmethod
    def forward(step: Step, *inputs: Any) -> tuple[Any, ...]:
        return step.functions.forward_function(True)(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.mark_non_differentiable(*(item for item in output if isinstance(item, Tensor)))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], step: Step, *inputs: Any) -> tuple[Any, ...]:
        moved, batched = batch_first(inputs, in_dims[1:])
        whole = step.functions.batched_step(batched, info.batch_size, info.randomness)
        return all_batched(whole.under_transforms(*moved))


class _TransformedAttach(torch.autograd.Function):
    """`torch.func` must see every tensor that a Function keeps, so this one takes all the slots."""

    @staticmethod
    def forward(node: _Node, *slots: Any) -> tuple[Tensor, ...]:
        return tuple(item.detach() for item in node.outputs(slots))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        node, *slots = inputs
        for slot, item in zip(node.data.outputs, output, strict=True):
            slots[slot] = item
        node.remember(ctx, slots)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        found = dict(zip(ctx.node.data.inputs, ctx.node.gradients(ctx, cotangents), strict=True))
        return None, *map(found.get, range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], node: _Node, *slots: Any) -> tuple[Any, ...]:
        return tuple(item.view_as(item) for item in node.outputs(slots)), tuple(node.outputs(in_dims[1:]))


def batch_first(operands: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], Mask]:
    moved = [item if dim is None else item.movedim(dim, 0) for item, dim in zip(operands, dims, strict=True)]
    return moved, tuple(dim is not None for dim in dims)


def all_batched(results: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[int | None, ...]]:
    """What a Function's vmap rule returns."""
    return tuple(results), tuple(0 if isinstance(item, Tensor) else None for item in results)
