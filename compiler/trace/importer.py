"""From a captured graph to a `host.func`: its arguments, control flow and results. `calls` does the ATen ops."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, i1, i64
from xdsl.ir import Block, SSAValue

from kcompile.dialects import host
from kcompile.dialects.types import TensorType, type_of
from kcompile.trace.blocks import selected, spread
from kcompile.trace.calls import CallImporter
from kcompile.trace.devices import Placement
from kcompile.trace.emitter import Emitter
from kcompile.trace.graph import (
    Bind,
    Constant,
    Generated,
    Graph,
    If,
    Loop,
    Meta,
    Node,
    Require,
    Value,
    leaves,
    mapped,
)
from kcompile.trace.recorder import Recorder
from kcompile.trace.scalars import Undefined
from kcompile.trace.symbols import SYMBOLIC, kind_of, symbols_in


class Imported:
    """The module of a graph. Its function takes the graph's inputs, and then `constants`."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        results: Sequence[Meta | None],
        written: Sequence[Value],
        layouts: Mapping[Value, Meta],
        recorder: Recorder,
        placement: Placement,
    ) -> None:
        """The graph's outputs are the `results`, then the final values of the `written` inputs."""
        self.constants: list[torch.Tensor] = []
        self.errors: dict[str, type[BaseException]] = {}  # the user's own exception types, by their message
        self._body = Block()
        self._names: list[str] = []
        emitter = Emitter(recorder, placement, self._body)
        self._parameters(emitter, graph.inputs, layouts)
        outputs = _Importer(self, emitter).run(graph)
        pairs = zip(outputs, results, strict=False)
        returned = [output if meta is None else emitter.laid_out(output, meta) for output, meta in pairs]
        for value, final in zip(written, outputs[len(results) :], strict=True):
            emitter.add(host.WriteOp(emitter.values[value], final))
        emitter.add(host.ReturnOp(returned))
        self.module = ModuleOp([host.FuncOp(_identifier(name), self._body, self._names, emitter.scalars.hints)])

    def argument(self, type: Any, name: str) -> SSAValue:
        self._names.append(name)
        argument = self._body.insert_arg(type, len(self._body.args))
        argument.name_hint = _identifier(name)
        return argument

    def _parameters(self, emitter: Emitter, inputs: Sequence[Any], layouts: Mapping[Value, Meta]) -> None:
        metas = {item: layouts.get(item, item.meta) for item in inputs if isinstance(item, Value)}
        for extent in leaves([(meta.shape, meta.strides) for meta in metas.values()]):
            if isinstance(extent, SYMBOLIC) and extent.node.expr.is_Symbol:
                emitter.declare([extent.node.expr])
        for position, item in enumerate(inputs):
            if isinstance(item, Value):
                emitter.values[item] = self.argument(i1, item.name or f"saved{position}")
            else:
                emitter.scalars.define(item, self.argument(emitter.result_type(item), f"number{position}"))
        # A type may need a symbol that a later argument gives, so the types are filled in last.
        for value, meta in metas.items():
            emitter.values[value]._type = emitter.argument_type(meta)


def _identifier(name: str) -> str:
    cleaned = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return re.sub(r"_(\d+)$", r"\1", cleaned) if cleaned[:1].isalpha() else f"v{cleaned.replace('_', '')}"


class _Importer:
    """Imports graphs into one block. Each method for a kind of node gives the node's results."""

    def __init__(self, function: Imported, emitter: Emitter) -> None:
        self.function, self.emitter, self.scalars = function, emitter, emitter.scalars
        self._call = CallImporter(emitter, self.run)
        self._by_target: dict[type, Callable[[Node], Sequence[Any]]] = {
            Constant: self._constant,
            Generated: self._generated,
            Bind: lambda node: [self.scalars.number(node.args[0])],
            Require: self._require,
            If: self._branch,
            Loop: self._loop,
        }

    def run(self, graph: Graph) -> list[Any]:
        """Imports the nodes, and gives the outputs; None for those that are dead."""
        emitter = self.emitter
        try:
            for node in graph.nodes:
                emitter.line = node.line or emitter.line
                self._define(node.results, self._by_target.get(type(node.target), self._call)(node))
            return [output and self._output(output) for output in graph.outputs]
        except Undefined:
            raise emitter.refusal(
                "a number is used where it has no one value: outside its branch or loop, or across a vmap",
                "Keep it in a tensor.",
            ) from None

    def _define(self, traced: Sequence[Any], imported: Sequence[Any]) -> None:
        for item, value in zip(traced, imported, strict=True):
            if isinstance(item, Value):
                self.emitter.values[item] = value
            elif isinstance(item, SYMBOLIC) and value is not None:
                self.scalars.define(item, value)

    def _output(self, output: Any) -> SSAValue:
        if isinstance(output, Value):
            return self.emitter.tensor(output)
        return self.scalars.value(output.number, kind_of(output.number))

    def _constant(self, node: Node) -> Sequence[Any]:
        self.function.constants.append(node.target.tensor)
        return [self.function.argument(self.emitter.argument_type(node.values[0].meta), host.CONSTANT)]

    def _generated(self, node: Node) -> Sequence[Any]:
        args = mapped(lambda item: self.emitter.operand(item, is_size=True), node.args)
        return node.target.lower(self.emitter.block, list(map(self.emitter.result_type, node.values)), *args)

    def _require(self, node: Node) -> Sequence[Any]:
        target = node.target
        self.function.errors |= target.own_error
        kind = "assertion" if target.error is AssertionError else "value"
        escaped = target.message.replace("{", "{{").replace("}", "}}")
        self.emitter.add(host.RequireOp(self.emitter.condition(node.args[0]), kind, escaped))
        if target.is_assumption:
            self.scalars.equate(node.args[0])
        return []

    # ---- regions. A result that nothing uses is None, and is left out of the IR.

    def _inner(self, graph: Graph, block: Block, operands: Sequence[Any]) -> _Importer:
        outer = self.emitter
        inner = _Importer(self.function, Emitter(outer.recorder, outer.placement, block, outer))
        inner._define(graph.inputs, operands)
        return inner

    def _yielded(self, outputs: Sequence[Any], results: Sequence[Any]) -> list[SSAValue]:
        """The live outputs, with numbers converted to their results' types."""
        return [
            output if isinstance(result, Value) else self.scalars.value(output, kind_of(result))
            for output, result in zip(outputs, results, strict=True)
            if result is not None
        ]

    def _branch(self, node: Node) -> Sequence[Any]:
        emitter, live = self.emitter, [result is not None for result in node.results]
        condition, operands = emitter.condition(node.args[0]), list(map(emitter.operand, node.args[1:]))
        arms = [Block(), Block()]
        for graph, block in zip(node.target.graphs, arms, strict=True):
            inner = self._inner(graph, block, operands)
            inner.emitter.add(host.YieldOp(inner._yielded(inner.run(graph), node.results)))
        emitter.declare(symbols_in(leaves([value.meta.shape for value in node.values])) & node.binds)
        types = list(map(emitter.result_type, selected(node.results, live)))
        return spread(emitter.add(host.IfOp(condition, types, *arms)).results, live)

    def _loop(self, node: Node) -> Sequence[Any]:
        emitter, body, results = self.emitter, node.target.body, node.results[1:]
        limit, condition, *operands = map(emitter.operand, node.args)
        live = [result is not None for result in results]
        starts, invariant = self._yielded(operands[: len(live)], results), operands[len(live) :]
        block = Block(arg_types=[i64, *map(emitter.result_type, selected(results, live))])
        inner = self._inner(body, block, [block.args[0], *spread(block.args[1:], live), *invariant])
        again, *outputs = inner.run(body)
        carried = inner._yielded(outputs, results)
        inner.emitter.line = emitter.line
        for position, kind in enumerate(block.arg_types[1:]):
            # A check in the body may have shown a size to equal another, which the next trip does not know yet.
            if isinstance(kind, TensorType) and type_of(carried[position]).shape != kind.shape:
                carried[position] = inner.emitter.reshaped(carried[position], kind)
        index = inner.scalars.call("operator.add", int, block.args[0], 1)
        inner.emitter.add(host.YieldOp([inner._goes_on(again, index, limit), index, *carried]))
        first = self.scalars.value(0, int)
        loop = emitter.add(host.WhileOp(self._goes_on(condition, first, limit), [first, *starts], block))
        return [loop.results[0], *spread(loop.results[1:], live)]

    def _goes_on(self, condition: Any, index: SSAValue, limit: Any) -> SSAValue:
        holds = self.emitter.condition(condition)
        if limit is None:
            return holds
        return self.scalars.call("operator.and_", bool, holds, self.scalars.call("operator.lt", bool, index, limit))
