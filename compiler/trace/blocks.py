"""Blocks: closed pieces of a trace that can be run again, differentiated and batched.

A block keeps the autograd tape that was built while it was traced, so its derivative is whatever eager would
compute: `no_grad`, custom Functions and torch's formulas all hold. The derivative is again a block.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.runtime.autograd import all_batched, batch_first
from kcompile.runtime.program import Mask
from kcompile.trace import private, tape, views
from kcompile.trace.graph import Bind, Control, Generated, Graph, Meta, Node, Output, Require, Value, leaves, mapped
from kcompile.trace.recorder import active
from kcompile.trace.storages import Scope
from kcompile.trace.symbols import kind_of, symbols_in


class Block:
    """`parameters` and `results` are traced tensors and numbers. A parameter with a gradient is a port of the tape."""

    def __init__(self, scope: Scope, parameters: Sequence[Any], graph: Graph, results: Sequence[Any]) -> None:
        self.scope, self.parameters, self.graph, self.results = scope, list(parameters), graph, list(results)
        with private.without_torch_function():
            # A tensor that is no leaf any more began without a gradient, and has gained one in place.
            self.ports = [tape.port_of(item) if getattr(item, "is_leaf", True) else None for item in parameters]
            self.differentiable: Mask = tuple(port is not None for port in self.ports)
            self.on_tape: Mask = tuple(isinstance(item, Tensor) and item.requires_grad for item in results)
        self._derivatives: dict[tuple[Mask, Mask], Block] = {}

    @staticmethod
    def close(scope: Scope, parameters: Sequence[Any], results: Sequence[Any]) -> Block:
        """Ends the trace of `scope`. A parameter is one of its `Input`s, or a number."""
        recorder = active()
        with recorder.inside(scope):
            results = [recorder.adopt(item) if isinstance(item, Tensor) else item for item in results]
            outputs = [recorder.output(item) for item in results]
        scope.closed = True
        graph = Graph([getattr(item, "value", item) for item in parameters], outputs, scope.effects)
        return Block(scope, [getattr(item, "leaf", item) for item in parameters], graph, results)

    def vjp(self, wanted: Mask, given: Mask) -> Block:
        """From the parameters and a cotangent for each `given` result, to the gradient of each `wanted` parameter."""
        if (wanted, given) not in self._derivatives:
            self._derivatives[wanted, given] = self._differentiate(wanted, given)
        return self._derivatives[wanted, given]

    def _differentiate(self, wanted: Mask, given: Mask) -> Block:
        recorder = active()
        results, inputs = selected(self.results, given), selected(self.graph.inputs, wanted)
        with recorder.inside(self.scope), recorder.at(None):
            seeds = [recorder.add_input(Meta.of(result).dense(), True, writable=False) for result in results]
            roots, cotangents = list(map(tape.port_of, results)), [seed.leaf for seed in seeds]
            found: list[Any] = tape.gradients(roots, cotangents, selected(self.ports, wanted), self.ports, True)
            pairs = zip(inputs, found, strict=True)
            found = [torch.zeros_like(recorder.holding(item)) if g is None else g for item, g in pairs]
            outputs = [recorder.output(gradient) for gradient in found]
        graph = Graph([*self.graph.inputs, *(seed.value for seed in seeds)], outputs, assumptions(self.scope))
        check_repeatable(graph)
        return Block(self.scope, [*self.parameters, *(seed.leaf for seed in seeds)], graph, found)

    def reaches(self, given: Collection[int]) -> list[tape.Flag]:
        """For each parameter: whether a run's gradient gets there from the results at these positions."""
        with active().inside(self.scope):
            return tape.reached([tape.port_of(self.results[position]) for position in sorted(given)], self.ports)

    def unchecked(self) -> Block:
        """For a second run on the same operands, which then computes only what its caller reads."""
        twin = copy.copy(self)
        twin.graph = Graph(self.graph.inputs, self.graph.outputs, assumptions(self.scope))
        return twin

    def giving(self, results: Sequence[Any]) -> Block:
        """The same trace, with other results."""
        recorder = active()
        with recorder.inside(self.scope):
            graph = Graph(self.graph.inputs, list(map(recorder.output, results)), assumptions(self.scope))
        return Block(self.scope, self.parameters, graph, results)


class BatchedBlock(Block):
    """`inner` over a batch. Its results, and the parameters marked in `batched`, have the batch dimension first."""

    def __init__(self, inner: Block, batched: Mask, size: Any) -> None:
        self._inner, self._batched, self._size = inner, batched, size

        def example(item: Any, has_batch: bool) -> Any:
            if not isinstance(item, Value):
                return item
            return item.meta.reshaped((size, *item.meta.shape)) if has_batch else item.meta

        examples = [example(*pair) for pair in zip(inner.graph.inputs, batched, strict=True)]
        traced = trace(self._run, examples, inner.differentiable)
        super().__init__(traced.scope, traced.parameters, traced.graph, traced.results)
        self.on_tape = inner.on_tape

    def reaches(self, given: Collection[int]) -> list[tape.Flag]:
        return list(self.differentiable)

    def _run(self, *parameters: Any) -> list[Any]:
        results: list[Any] = []

        def one(_: Tensor, *operands: Any) -> list[Tensor]:
            results.extend(replay(self._inner, operands))
            return [item for item in results if isinstance(item, Tensor)]

        # vmap needs one batched argument, and one tensor among the results.
        dims = (0, *(0 if has_batch else None for has_batch in self._batched))
        with torch.no_grad():
            tensors = torch.vmap(lambda *args: [args[0], *one(*args)], dims)(torch.zeros(self._size), *parameters)
        remaining = iter(tensors[1:])
        return [next(remaining) if isinstance(item, Tensor) else item for item in results]

    def _differentiate(self, wanted: Mask, given: Mask) -> Block:
        each = BatchedBlock(self._inner.vjp(wanted, given), self._batched + (True,) * sum(given), self._size)

        def total(*operands: Any) -> list[Tensor]:
            pairs = zip(call(each, operands), selected(self._batched, wanted), strict=True)
            return [gradient if has_batch else gradient.sum(0) for gradient, has_batch in pairs]

        return trace(total, [getattr(item, "meta", item) for item in each.graph.inputs], each.differentiable)


def check_repeatable(graph: Graph) -> None:
    """A backward pass runs branches and loops again."""
    for node in graph.nodes:
        if node.is_random:
            what = "a gradient needs random numbers that were drawn inside a branch or loop on tensor values"
            raise CompileError(message(what, node.line, ["Draw them before it."]))


def selected(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return list(itertools.compress(items, mask))


def spread(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """The inverse of `selected`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if chosen else None for chosen in mask]


def is_inexact(item: Any) -> bool:
    return isinstance(item, (Tensor, Meta)) and (item.dtype.is_floating_point or item.dtype.is_complex)


def assumptions(scope: Scope) -> list[Node]:
    """The checks on symbols. A slice of the scope repeats them, because its types rely on them."""
    return [node for node in scope.effects if isinstance(node.target, Require) and node.target.is_assumption]


def trace(function: Callable[..., Sequence[Any]], examples: Sequence[Any], differentiable: Sequence[bool]) -> Block:
    """The block of a function of ours. An example is a `Meta`, or a symbol that stands for a number parameter."""
    recorder = active()
    with recorder.inside(Scope(recorder.scope)) as scope, torch.enable_grad():
        parameters = [
            recorder.add_input(example, needs and is_inexact(example), writable=False)
            if isinstance(example, Meta)
            else example
            for example, needs in zip(examples, differentiable, strict=True)
        ]
        results = function(*(getattr(item, "tensor", item) for item in parameters))
    return Block.close(scope, parameters, results)


def example_of(operand: Any) -> Any:
    """What `trace` needs to take a parameter like this operand."""
    return Meta.of(operand).dense() if isinstance(operand, Tensor) else active().symbols.unbacked(kind_of(operand))


# ---- running a block inside a trace


def replay(block: Block, operands: Sequence[Any]) -> list[Any]:
    """Adds a block's nodes to the current scope. Under `vmap`, those with batched operands are batched."""
    recorder, tensors = active(), {}
    for parameter, operand in zip(block.graph.inputs, operands, strict=True):
        if isinstance(parameter, Value):
            tensors[parameter] = operand
        elif operand is not parameter:
            recorder.emit(Bind(), (operand,), {}, [parameter], symbols_in([parameter]))
    effects = {effect.order for effect in block.graph.effects}
    for node in block.graph.nodes:
        args, kwargs = mapped(lambda item: tensors[item] if isinstance(item, Value) else item, (node.args, node.kwargs))
        with recorder.at(node.line):
            if any(isinstance(item, Tensor) and private.is_transformed(item) for item in leaves((args, kwargs))):
                results = _replay_batched(node, args, kwargs)
            else:
                metas = [getattr(result, "meta", result) for result in node.results]
                twin, results = recorder.emit_traced(node.target, args, kwargs, metas, node.binds)
                recorder.scope.effects += [twin] if node.order in effects else []
        tensors.update((old, new) for old, new in zip(node.results, results, strict=True) if isinstance(old, Value))
    outputs = block.graph.outputs
    return [output.number if isinstance(output, Output) else tensors[output].clone() for output in outputs]


def _replay_batched(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    recorder, target = active(), node.target
    if isinstance(target, Require):
        recorder.require(args[0], target.error, target.text)
        return []
    if isinstance(target, Control):
        results = target.origin.again(args)
        for old, new in zip(node.results, results, strict=True):
            pairs = zip(old.meta.shape, new.shape, strict=True) if isinstance(old, Value) else [(old, new)]
            for before, now in pairs:
                if symbols_in([before]) & node.binds and symbols_in([now]) <= recorder.scope.definitions.keys():
                    recorder.emit(Bind(), (now,), {}, [before], symbols_in([before]))
        return results
    if isinstance(target, Generated) and target.again:
        return list(target.again(*args))
    if node.binds or isinstance(target, Generated):
        raise recorder.refusal("under vmap, a number or a size would differ from one sample to the next")
    return list(leaves(views.BATCHED.get(target, target)(*args, **kwargs)))


class Operands:
    """Keeps a Function's operands for its backward pass. They are private copies, so nothing can overwrite them."""

    @staticmethod
    def private_copies(operands: Sequence[Any]) -> list[Any]:
        return [operand.clone() if isinstance(operand, Tensor) else operand for operand in operands]

    @staticmethod
    def keep(ctx: Any, operands: Sequence[Any], results: Sequence[Any], on_tape: Sequence[bool]) -> None:
        ctx.set_materialize_grads(False)
        ctx.operands, ctx.line = list(operands), active().line()
        # A block leads to tensors that come after it on the tape, and the collector cannot follow the tape back.
        weakref.finalize(active(), vars(ctx).clear).atexit = False
        off_tape = selected(results, [not flag for flag in on_tape])
        ctx.mark_non_differentiable(*(item for item in off_tape if isinstance(item, Tensor)))

    @staticmethod
    def by_edge(ctx: Any, flags: Sequence[tape.Flag]) -> list[tape.Flag]:
        """From a flag for each operand to one for each edge. Every tensor has an edge, a condition too."""
        found = selected(flags, [isinstance(operand, Tensor) for operand in ctx.operands])
        return [False] * (len(ctx.next_functions) - len(found)) + found


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(block: Block, *operands: Any) -> tuple[Any, ...]:
        return tuple(replay(block, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.block, ctx.reaches = inputs[0], _reached_through_call
        Operands.keep(ctx, inputs[1:], output, ctx.block.on_tape)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        wanted, given = ctx.needs_input_grad[1:], tuple(item is not None for item in cotangents)
        found = call(ctx.block.vjp(wanted, given), [*ctx.operands, *selected(cotangents, given)])
        return None, *spread(found, wanted)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], block: Block, *operands: Any) -> tuple[Any, ...]:
        moved, batched = batch_first(operands, in_dims[1:])
        return all_batched(call(BatchedBlock(block, batched, info.batch_size), moved))


def _reached_through_call(ctx: Any, given: Collection[int]) -> list[tape.Flag]:
    flags = ctx.block.reaches(given)
    varying = {id(flag): flag for flag in flags if not isinstance(flag, bool)}
    if varying:
        with active().at(ctx.line), torch.no_grad():
            varying = dict(zip(varying, call(ctx.block.giving(list(varying.values())), ctx.operands), strict=True))
    return Operands.by_edge(ctx, [varying.get(id(flag), flag) for flag in flags])


def call(block: Block, operands: Sequence[Any]) -> list[Any]:
    """Runs a block in the current scope, as one differentiable step."""
    return list(_Call.apply(block, *Operands.private_copies(operands)))


def result_like(*items: Any) -> Any:
    """The `Meta`, or a new symbol, for a result that is any of these traced tensors or numbers."""
    if not isinstance(items[0], Tensor):
        kinds = {kind_of(item) for item in items}
        return active().symbols.unbacked(next(kind for kind in (float, int, bool) if kind in kinds))
    first, last = Meta.of(items[0]).dense(), Meta.of(items[-1]).dense()
    agree = [private.guard_or_false(a == b) for a, b in zip(first.shape, last.shape, strict=True)]
    if all(agree) and first.memory_order() == last.memory_order():
        return first
    sizes = zip(first.shape, agree, strict=True)
    return first.reshaped([size if same else active().symbols.unbacked(int, least=0) for size, same in sizes])
