"""A block as one step of torch's autograd, compiled forward and backward.

The backward pass of a stage is a slice of the same trace, compiled when it is first needed. With `create_graph` that
slice is itself made a stage, which gives derivatives of any order; and under `vmap` so is the batched block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.trace import blocks, private
from kcompile.trace.blocks import BatchedBlock, Block, Mask, selected, spread
from kcompile.trace.devices import Placement
from kcompile.trace.executables import Executable
from kcompile.trace.graph import Graph, Meta, Output, Value, contiguous_strides
from kcompile.trace.intercept import tracing
from kcompile.trace.recorder import Recorder
from kcompile.trace.symbols import SYMBOLIC
from kcompile.trace.user_code import unobserved

Order = tuple[int, ...]  # dimensions from outermost to innermost; none for one number, as after `.sum().backward()`


@dataclass
class _Derivative:
    """The traced backward pass for some cotangents: `results` are the gradients of the parameters in `reached`."""

    seeds: list[Any]
    reached: Mask
    results: list[Tensor]
    outputs: list[Value]


class Stage:
    def __init__(
        self,
        name: str,
        recorder: Recorder,
        placement: Placement,
        block: Block,
        writes: Mapping[Value, Value] | None = None,
    ) -> None:
        self.name, self.recorder, self.placement, self.block = name, recorder, placement, block
        self.writes = dict(writes or {})
        self.differentiable, self.on_tape_mask = block.differentiable, block.on_tape
        self.metas = [Meta.of(item).dense() if isinstance(item, Tensor) else None for item in block.results]
        self.is_differentiable = any(self.differentiable) and any(self.on_tape_mask)
        self.saved: list[Value] = []
        self.numbers: list[Output] = []  # symbols from data, which the backward pass is told
        self.assumed: list[Any] = []  # the guards on symbols that the caller has checked
        self._boundary = recorder.next_order()
        self._derivatives: dict[tuple[Mask, bool], _Derivative] = {}
        self._programs: dict[Any, Any] = {}

    # ---- compiling

    def prepare_backward(self) -> Exception | None:
        """Decides what to save. A backward pass that cannot be traced raises when it is run; this gives its error."""
        if self.is_differentiable:
            try:
                derivative = self._derivative(self.on_tape_mask, create_graph=False)
            except Exception as error:
                return error
            with unobserved():
                self._partition(derivative)
        return None

    def _partition(self, derivative: _Derivative) -> None:
        from kcompile.trace.partition import saved_values  # it imports networkx, which inference can do without

        graph, symbols = self.block.graph, self.recorder.symbols
        joint = self._slice(graph.inputs, derivative)
        self.saved = saved_values(graph, joint, self._boundary, self.writes, symbols)
        needs = {symbol: definer for node in joint.nodes for symbol, definer in node.needs.items()}
        self.numbers = [
            Output(symbols.wrap(symbol), {symbol: definer})
            for symbol, definer in sorted(needs.items(), key=lambda need: need[0].name)
            if definer is not None and definer.order < self._boundary
        ]

    @cached_property
    def _extra(self) -> list[Value]:
        """The saved values that are neither an input that stays as it is nor a result."""
        at_hand = {item for item in self.block.graph.inputs if isinstance(item, Value)} - self.writes.keys()
        return [value for value in self.saved if value not in at_hand and self._result_position(value) is None]

    def _result_position(self, value: Value) -> int | None:
        return next((position for position, output in enumerate(self.block.graph.outputs) if output is value), None)

    @cached_property
    def forward(self) -> Executable:
        graph = self.block.graph
        outputs = [*graph.outputs, *self._extra, *self.numbers]
        metas = [*self.metas, *(value.meta.dense() for value in self._extra), *(None for _ in self.numbers)]
        return Executable(
            self,
            self.name,
            Graph(graph.inputs, [*outputs, *self.writes.values()], graph.effects),
            metas,
            list(self.writes),
        )

    @cached_property
    def _saved_from(self) -> list[tuple[int, Meta]]:
        """For each saved value: its position among the inputs followed by the outputs, and its layout there."""
        inputs, found = self.block.graph.inputs, []
        positions = {value: position for position, value in enumerate(inputs) if isinstance(value, Value)}
        for value in self.saved:
            if value in positions and value not in self.writes:
                found.append((positions[value], value.meta))
            elif (position := self._result_position(value)) is not None:
                found.append((len(inputs) + position, self.metas[position] or value.meta))
            else:
                found.append((len(inputs) + len(self.metas) + self._extra.index(value), value.meta.dense()))
        return found

    def _derivative(self, given: Mask, create_graph: bool) -> _Derivative:
        if (given, create_graph) not in self._derivatives:
            recorder, block = self.recorder, self.block
            with tracing(recorder), recorder.inside(block.scope):
                seeds = [recorder.add_input(meta, create_graph, writable=False) for meta in selected(self.metas, given)]
                results, parameters = selected(block.results, given), selected(block.parameters, self.differentiable)
                found = blocks.gradients(results, parameters, [seed.leaf for seed in seeds], create_graph)
                gradients = [gradient for gradient in found if gradient is not None]
                outputs = [recorder.read(recorder.adopt(gradient)) for gradient in gradients]
            for position, seed in enumerate(seeds):
                seed.value.name = f"gradient{position}"
            reached = tuple(item is not None for item in spread(found, self.differentiable))
            self._derivatives[given, create_graph] = _Derivative(seeds, reached, gradients, outputs)
        return self._derivatives[given, create_graph]

    def _slice(self, inputs: Sequence[Any], derivative: _Derivative) -> Graph:
        seeds = [seed.value for seed in derivative.seeds]
        return Graph([*inputs, *seeds], derivative.outputs, blocks.assumptions(self.block.scope))

    def _backward_graph(self, derivative: _Derivative) -> tuple[Graph, Mask]:
        """From saved values, inputs, numbers and cotangents to gradients. Also: which inputs it takes besides."""
        inputs, numbers = self.block.graph.inputs, [output.number for output in self.numbers]
        others = [not (isinstance(item, Value) and (item in self.saved or item in self.writes)) for item in inputs]
        graph = self._slice([*self.saved, *selected(inputs, others), *numbers], derivative)
        if graph.missing or any(node.is_random for node in graph.nodes):
            line = next((node.line for node in graph.nodes if node.is_random), None)
            what = "this gradient needs random numbers, or an input that was overwritten, and they were not saved"
            raise CompileError(message(what, line))
        taken = [
            other and (isinstance(item, SYMBOLIC) or graph.uses(item))
            for item, other in zip(inputs, others, strict=True)
        ]
        return self._slice([*self.saved, *selected(inputs, taken), *numbers], derivative), tuple(taken)

    def backward(self, given: Mask, orders: tuple[Order | None, ...]) -> tuple[Executable, Mask, Mask]:
        """The first-order backward program, the inputs that it takes, and those whose gradients it gives.

        `orders` says how each cotangent lies; None, as its result does.
        """
        if (given, orders) not in self._programs:
            derivative = self._derivative(given, create_graph=False)
            graph, taken = self._backward_graph(derivative)
            layouts = {value: meta for value, (_, meta) in zip(self.saved, self._saved_from, strict=True)}
            for seed, order in zip(derivative.seeds, orders, strict=True):
                layouts[seed.value] = seed.value.meta if order is None else _ordered(seed.value.meta, order)
            metas = [Meta.of(leaf).dense() for leaf in selected(self.block.parameters, derivative.reached)]
            program = Executable(self, f"{self.name}_backward", graph, metas, layouts=layouts)
            self._programs[given, orders] = program, taken, derivative.reached
        return self._programs[given, orders]

    def _differentiable_backward(self, given: Mask) -> tuple[Stage, Mask, Mask]:
        """The backward pass as a stage. Its tape ends at this stage's parameters, so it takes those as well."""
        if given not in self._programs:
            derivative = self._derivative(given, create_graph=True)
            graph, taken = self._backward_graph(derivative)
            block = self.block
            # Saved values have no history, and the parameters carry it. One that is both is passed twice.
            edges = [Value(value.meta) for value in selected(block.graph.inputs, self.differentiable)]
            seeds = len(derivative.seeds)
            parameters = [*[None] * (len(graph.inputs) - seeds), *(seed.leaf for seed in derivative.seeds)]
            parameters += selected(block.parameters, self.differentiable)
            whole = Block(
                block.scope,
                parameters,
                Graph([*graph.inputs, *edges], graph.outputs, graph.effects),
                derivative.results,
            )
            self._programs[given] = self._derived(f"{self.name}_backward", whole), taken, derivative.reached
        return self._programs[given]

    def batched(self, batched: Mask, size: int) -> Stage:
        """The stage over a batch. Its results are all the outputs of `forward`, for an outer `grad` to save."""
        key = ("batched", batched, size)
        if key not in self._programs:
            with tracing(self.recorder), self.recorder.inside(self.block.scope):
                extra = [*map(self.recorder.holding, self._extra), *(output.number for output in self.numbers)]
                whole = Block(
                    self.block.scope, self.block.parameters, self.forward.graph, [*self.block.results, *extra]
                )
                each = BatchedBlock(whole, batched, size)
                examples = [getattr(item, "meta", item) for item in each.graph.inputs]
                block = blocks.trace(lambda *operands: blocks.call(each, operands), examples, each.differentiable)
            self._programs[key] = self._derived(f"{self.name}_batched", block)
        return self._programs[key]

    def _derived(self, name: str, block: Block) -> Stage:
        with tracing(self.recorder):
            stage = Stage(name, self.recorder, self.placement, block)
            stage.prepare_backward()
        stage.assumed = self.assumed
        return stage

    # ---- running

    def on_tape(self, *inputs: Any) -> tuple[Any, ...]:
        return _apply_step(self, *inputs)

    def under_transforms(self, *inputs: Any) -> tuple[Any, ...]:
        return _TransformedStep.apply(self, *inputs)[: len(self.metas)]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        both = inputs + outputs
        ctx.save_for_backward(*[both[position] for position, _ in self._saved_from])
        ctx.set_materialize_grads(False)
        ctx.stage, ctx.inputs, ctx.numbers = self, inputs, outputs[len(outputs) - len(self.numbers) :]
        ctx.versions = _versions(inputs)

    def gradients(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        inputs = ctx.inputs
        if not private.backward_keeps_graph():
            ctx.inputs = None
        given = tuple(item is not None and mask for item, mask in zip(cotangents, self.on_tape_mask, strict=False))
        seeds = [
            item if item.layout is torch.strided else item.to_dense()
            for item in selected(cotangents[: len(given)], given)
        ]
        if not seeds:
            return [None] * len(self.differentiable)
        if any(map(private.is_legacy_batched, seeds)):
            raise CompileError(message("is_grads_batched is not supported", details=["Use torch.func.jacrev or vmap."]))
        is_transformed = private.transforms_active()
        if torch.is_grad_enabled() or is_transformed:
            stage, taken, reached = self._differentiable_backward(given)
            edges = _unchanged(ctx, inputs, self.differentiable)
            values = [
                item.detach() if isinstance(item, Tensor) else item
                for item in (*saved, *_unchanged(ctx, inputs, taken))
            ]
            with private.without_autocast():
                found = stage.under_transforms(*values, *ctx.numbers, *seeds, *edges)
        else:
            program, taken, reached = self.backward(given, tuple(map(_order, seeds)))
            with private.without_autocast():
                found = program.checked(*saved, *_unchanged(ctx, inputs, taken), *ctx.numbers, *seeds)
        return spread(found, reached)


def _versions(items: Sequence[Any]) -> list[int | None]:
    return [item._version if isinstance(item, Tensor) and not item.is_inference() else None for item in items]


def _unchanged(ctx: Any, inputs: tuple[Any, ...] | None, mask: Mask) -> list[Any]:
    if not any(mask):
        return []
    if inputs is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
    chosen = selected(inputs, mask)
    if _versions(chosen) != selected(ctx.versions, mask):
        raise RuntimeError("a variable needed for gradient computation has been modified by an inplace operation")
    return chosen


def _order(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    strides = tensor.stride()
    if 0 in strides:
        return tuple(range(tensor.dim())) if any(strides) else ()
    return tuple(sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True))


def _ordered(meta: Meta, order: Order) -> Meta:
    strides = dict(zip(order, contiguous_strides([meta.shape[dim] for dim in order]), strict=True))
    return replace(meta, strides=tuple(strides.get(dim, 0) for dim in range(len(meta.shape))))


def _mark_constant(ctx: Any, outputs: Sequence[Any], on_tape: Mask) -> None:
    flags = on_tape + (False,) * (len(outputs) - len(on_tape))
    constant = [item for item, flag in zip(outputs, flags, strict=True) if not flag and isinstance(item, Tensor)]
    if constant:
        ctx.mark_non_differentiable(*constant)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, *inputs: Any) -> tuple[Any, ...]:
        outputs = stage.forward.run(*inputs)
        stage.remember(ctx, inputs, outputs)
        results = outputs[: len(stage.metas)]
        if not all(stage.on_tape_mask):
            _mark_constant(ctx, results, stage.on_tape_mask)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.stage.gradients(ctx, cotangents)


_apply_step = private.direct_apply(_Step)


class _TransformedStep(torch.autograd.Function):
    """The form that `torch.func` needs. It costs tens of microseconds more, and checks its arguments' layouts."""

    @staticmethod
    def forward(stage: Stage, *inputs: Any) -> tuple[Any, ...]:
        return stage.forward.checked(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        inputs[0].remember(ctx, inputs[1:], output)
        _mark_constant(ctx, output, inputs[0].on_tape_mask)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.stage.gradients(ctx, cotangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], stage: Stage, *inputs: Any) -> tuple[Any, ...]:
        if info.randomness != "same" and any(node.is_random for node in stage.forward.graph.nodes):
            raise CompileError(message("a compiled function that draws random numbers cannot be under vmap"))
        moved, batched = blocks.batch_first(inputs, in_dims[1:])
        return blocks.all_batched(stage.batched(batched, info.batch_size).under_transforms(*moved))
