"""From a captured graph to a `host.func`.

An ATen op becomes `tensor` and `scatter` ops if the table lowers it; or else its decomposition is traced and
imported; or else it is a library call.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, i1, i64
from xdsl.ir import Block as IRBlock
from xdsl.ir import Operation, SSAValue

from kcompile.dialects import host, syntax
from kcompile.dialects.literals import Arguments, Device, Operand, TorchName
from kcompile.dialects.sizes import Size, product
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.errors import CompileError, Error, Line, message
from kcompile.frontend import aten as table
from kcompile.frontend import blocks, private, schemas
from kcompile.frontend.devices import Placement
from kcompile.frontend.graph import (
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
from kcompile.frontend.intercept import tracing
from kcompile.frontend.recorder import Recorder
from kcompile.frontend.scalars import NUMBER_TYPES, Scalars, Undefined
from kcompile.frontend.symbols import SYMBOLIC, kind_of, settled, symbols_in

aten = torch.ops.aten

_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DType}
_TRANSFERS = {aten._to_copy.default, aten.copy.default}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten._index_put_impl, aten._unsafe_index, aten._unsafe_index_put}
_TAKE_CPU_SCALARS = {aten.index_put, aten.index_fill, aten.masked_fill, aten.fill, aten.floor_divide, aten.rsub}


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
        self.recorder, self.placement = recorder, placement
        self.constants: list[torch.Tensor] = []
        self.errors: dict[str, type[BaseException]] = {}  # the user's own exception types, by their message
        self.body, self.names = IRBlock(), []
        importer = _Importer(self, self.body)
        importer.parameters(graph.inputs, layouts)
        outputs = importer.run(graph)
        pairs = zip(outputs, results, strict=False)
        returned = [output if meta is None else importer.laid_out(output, meta) for output, meta in pairs]
        for value, final in zip(written, outputs[len(results) :], strict=True):
            importer.add(host.WriteOp(importer.values[value], final))
        importer.add(host.ReturnOp(returned))
        function = host.FuncOp(_identifier(name), self.body, self.names, importer.scalars.hints)
        self.module = ModuleOp([function])

    def argument(self, type: Any, name: str) -> SSAValue:
        self.names.append(name)
        argument = self.body.insert_arg(type, len(self.body.args))
        argument.name_hint = _identifier(name)
        return argument


def _identifier(name: str) -> str:
    cleaned = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return re.sub(r"_(\d+)$", r"\1", cleaned) if cleaned[:1].isalpha() else f"v{cleaned.replace('_', '')}"


class _Importer:
    """Appends to one block of the IR."""

    def __init__(self, function: Imported, block: IRBlock, outer: _Importer | None = None) -> None:
        self.function, self.block, self.placement = function, block, function.placement
        self.values: dict[Value, SSAValue] = {}
        self.scalars: Scalars = Scalars(function.recorder.symbols, self.add, outer and outer.scalars)
        self.line: Line | None = outer and outer.line
        self.decomposing: list[Any] = list(outer.decomposing) if outer else []

    def add(self, op: Operation) -> Operation:
        if self.line:
            op.location = syntax.location(self.line)
        self.block.add_op(op)
        return op

    def refusal(self, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line, details))

    def parameters(self, inputs: Sequence[Any], layouts: Mapping[Value, Meta]) -> None:
        metas = {item: layouts.get(item, item.meta) for item in inputs if isinstance(item, Value)}
        for extent in leaves([(meta.shape, meta.strides) for meta in metas.values()]):
            if (
                isinstance(extent, SYMBOLIC)
                and extent.node.expr.is_Symbol
                and not self.scalars.is_defined(extent.node.expr)
            ):
                self.scalars.declare(extent.node.expr)
        # A type may need a symbol that a later argument gives, so the types are filled in afterwards.
        for position, item in enumerate(inputs):
            if isinstance(item, Value):
                self.values[item] = self.function.argument(i1, item.name or f"saved{position}")
            else:
                self.scalars.define(item, self.function.argument(NUMBER_TYPES[kind_of(item)], f"number{position}"))
        for value, meta in metas.items():
            self.values[value]._type = self._type(meta, [self.scalars.size(stride) for stride in meta.strides])

    def run(self, graph: Graph) -> list[Any]:
        """Imports the nodes, and gives the outputs; None for those that are dead."""
        try:
            for node in graph.nodes:
                self.line = node.line or self.line
                results = _IMPORTERS.get(type(node.target), _Importer.op)(self, node)
                for result, imported in zip(node.results, results, strict=True):
                    if isinstance(result, Value):
                        self.values[result] = imported
                    elif isinstance(result, SYMBOLIC):
                        self.scalars.define(result, imported)
            return [output and self._output(output) for output in graph.outputs]
        except Undefined:
            raise self.refusal(
                "a number is used where it has no one value: outside its branch or loop, or across a vmap",
                "Keep it in a tensor.",
            ) from None

    def _output(self, output: Any) -> SSAValue:
        if isinstance(output, Value):
            return self.tensor(output)
        return self.scalars.value(output.number, kind_of(output.number))

    # ---- types and operands

    def _type(self, meta: Meta, strides: Sequence[Size] | None) -> TensorType:
        if meta.dtype not in _DTYPES:
            raise self.refusal(f"tensors of dtype {meta.dtype} cannot be compiled")
        shape = [self.scalars.size(size) for size in meta.shape]
        return TensorType.of(_DTYPES[meta.dtype], shape, self.placement.name(meta.device), strides)

    def type(self, meta: Meta) -> TensorType:
        """The type of a computed value: eager's strides if they are dense."""
        order, plain = meta.memory_order(), self._type(meta, None)
        if order is None:
            return plain
        inner = {dim: order[position + 1 :] for position, dim in enumerate(order)}
        strides = [product(plain.shape[other] for other in inner[dim]) for dim in range(len(order))]
        ordered = TensorType.of(plain.dtype, plain.shape, plain.device, strides)
        return plain if ordered.lies_like(plain) else ordered

    def tensor(self, value: Value) -> SSAValue:
        found = self.values[value]
        if self.function.recorder.symbols.in_use and type_of(found).shape != self._type(value.meta, None).shape:
            # A check has since shown its size to equal another, which the types use from there on.
            shape = list(value.meta.shape)
            found = self.apply(aten.view.default, (found, list(map(self.scalars.size, shape))), {}, [value.meta])[0]
        return found

    def laid_out(self, value: SSAValue, meta: Meta) -> SSAValue:
        type = self.type(meta)
        if type_of(value).lies_like(type):
            return value
        if not type.dtype.is_computable:
            return self._call(aten.clone.default, (value,), {}, [type])[0]
        return table.Builder(self.block, self.line, type.device).copy(table.Tensor(value), type).value

    def operand(self, item: Any, is_size: bool = False) -> Any:
        item = settled(item)
        if isinstance(item, Value):
            return self.tensor(item)
        if isinstance(item, torch.SymInt) and is_size:
            return self.scalars.size(item)
        return self.scalars.value(item, kind_of(item)) if isinstance(item, SYMBOLIC) else item

    def condition(self, item: Any) -> SSAValue:
        if isinstance(item, SSAValue):
            return self.scalars.converted(item, bool) if item.type in NUMBER_TYPES.values() else self._item(item, bool)
        return self._item(self.tensor(item), bool) if isinstance(item, Value) else self.scalars.value(item, bool)

    def _item(self, tensor: SSAValue, kind: type) -> SSAValue:
        return self.add(host.ItemOp(tensor, NUMBER_TYPES[kind])).results[0]

    # ---- ATen ops

    def op(self, node: Node) -> Sequence[Any]:
        op = node.target
        if op is aten._local_scalar_dense.default:
            return [self._item(self.tensor(node.args[0]), kind_of(node.results[0]))]
        takes_size = {item.name: "int" in str(item.type).lower() for item in op._schema.arguments}
        named = schemas.named(op, node.args, node.kwargs)
        named = {key: mapped(lambda x, key=key: self.operand(x, takes_size[key]), item) for key, item in named.items()}  # type: ignore[misc]
        named = self._on_one_device(op, named, node)
        args, kwargs = tuple(named.values())[: len(node.args)], {key: named[key] for key in node.kwargs}
        if any(isinstance(result, SYMBOLIC) for result in node.results):
            types = [
                NUMBER_TYPES[kind_of(r)] if isinstance(r, SYMBOLIC) else r and self.type(r.meta) for r in node.results
            ]
            return self._call(op, args, kwargs, types, node.is_random)
        fresh = [symbol for symbol in sorted(node.binds, key=str) if not self.scalars.is_defined(symbol)]
        binds = [self.scalars.declare(symbol) for symbol in fresh]
        metas = [result.meta if isinstance(result, Value) else None for result in node.results]
        return self.apply(op, args, kwargs, metas, binds, node)

    def apply(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        metas: Sequence[Meta | None],
        binds: Sequence[Any] = (),
        node: Node | None = None,
    ) -> Sequence[Any]:
        types = [meta and self.type(meta) for meta in metas]
        results = table.lower(self.block, self.line, op, args, kwargs, types, binds)
        is_uniform = len({type.device for type in types if type} | _devices((args, kwargs))) <= 1
        if results is None and node and is_uniform and not binds:
            results = self._decomposed(node, args, kwargs)
        if results is None and node:
            # Some library ops insist on the layout that eager would have given them.
            metas_in = iter(value.meta for value in node.operands)
            args, kwargs = mapped(lambda item: self._as_in_eager(item, metas_in), (args, kwargs))
        is_effect = (
            node is not None and schemas.has_effect(node) and (node.is_random or not is_uniform or _may_raise(op))
        )
        return self._call(op, args, kwargs, types, is_effect) if results is None else results

    def _as_in_eager(self, item: Any, metas: Iterator[Meta]) -> Any:
        if not isinstance(getattr(item, "type", None), TensorType):
            return item
        meta = next(metas)
        is_moved = item.type.device != self.placement.name(meta.device)
        return item if is_moved or meta.memory_order() is None else self.laid_out(item, meta)

    def _on_one_device(self, op: Any, named: dict[str, Any], node: Node) -> dict[str, Any]:
        """Moves the CPU operands that eager lets into an op on another device. The verifier refuses any others."""
        devices = _devices(named)
        if len(devices) != 2 or "cpu" not in devices or op in _TRANSFERS or not node.values:
            return named
        device, packet = node.values[0].meta.device, op.overloadpacket
        name = self.placement.name(device)

        def moved(item: Any, key: str) -> Any:
            if not isinstance(getattr(item, "type", None), TensorType) or item.type.device != "cpu":
                return item
            type = item.type
            is_scalar = not type.shape and (
                torch.Tag.pointwise in op.tags or (packet in _TAKE_CPU_SCALARS and key != "self")
            )
            if is_scalar and type.dtype.is_computable:
                kind = float if type.dtype.is_float else bool if type.dtype is DType.BOOL else int
                return table.Builder(self.block, self.line, name).full([], self._item(item, kind), type.dtype).value
            if is_scalar or (packet in _TAKE_CPU_INDICES and key == "indices"):
                return self._call(
                    aten._to_copy.default, (item,), {"device": device}, [TensorType.of(type.dtype, type.shape, name)]
                )[0]
            return item

        return {key: mapped(lambda x, key=key: moved(x, key), item) for key, item in named.items()}  # type: ignore[misc]

    def _decomposed(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        decomposition = table.decomposition(node.target)
        if decomposition is None or node.target in self.decomposing:
            return None
        if not all(_DTYPES[value.meta.dtype].is_computable for value in (*node.operands, *node.values)):
            return None
        block = _traced(decomposition, node, self.function.recorder)
        if block is None:
            return None
        imported = [item for item in leaves((args, kwargs)) if isinstance(getattr(item, "type", None), TensorType)]
        self.values.update(zip(block.graph.inputs, imported, strict=True))
        self.decomposing.append(node.target)
        found = iter(self.run(block.graph))
        self.decomposing.pop()
        return [next(found) if isinstance(result, Value) else None for result in node.results]

    def _call(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], types: Sequence[Any], is_effect: bool = False
    ) -> Sequence[Any]:
        operands: list[SSAValue] = []

        def literal(item: Any) -> Any:
            if isinstance(item, (list, tuple)):
                return tuple(map(literal, item))
            if isinstance(item, SSAValue):
                operands.append(item)
                return Operand(len(operands) - 1)
            if isinstance(item, (torch.dtype, torch.layout, torch.memory_format)):
                return TorchName(str(item).removeprefix("torch."))
            if isinstance(item, (torch.Generator, torch.ScriptObject)):
                raise self.refusal(f"{op.overloadpacket} is given a {type(item).__name__}, which cannot be compiled")
            return Device(self.placement.name(item)) if isinstance(item, torch.device) else item

        arguments = Arguments(literal(args), tuple((key, literal(item)) for key, item in kwargs.items()))
        call = self.add(host.CallOp(str(op), arguments, operands, [type for type in types if type], is_effect))
        return blocks.spread(call.results, [bool(type) for type in types])

    # ---- other nodes

    def constant(self, node: Node) -> Sequence[Any]:
        self.function.constants.append(node.target.tensor)
        meta = node.values[0].meta
        return [self.function.argument(self._type(meta, meta.strides), "a constant")]

    def generated(self, node: Node) -> Sequence[Any]:
        args = mapped(lambda item: self.operand(item, is_size=True), node.args)
        return node.target.lower(self.block, [self.type(value.meta) for value in node.values], *args)

    def bind(self, node: Node) -> Sequence[Any]:
        return [self.scalars.number(node.args[0])]

    def require(self, node: Node) -> Sequence[Any]:
        target = node.target
        text = target.text or "the assertion failed"
        if target.error not in (AssertionError, RuntimeError):
            self.function.errors[text] = target.error
        kind = "assertion" if target.error is AssertionError else "value"
        self.add(host.RequireOp(self.condition(node.args[0]), kind, text.replace("{", "{{").replace("}", "}}")))
        if target.is_assumption:
            self.scalars.equate(node.args[0])
        return []

    def _result_type(self, result: Any) -> Any:
        return self.type(result.meta) if isinstance(result, Value) else NUMBER_TYPES[kind_of(result)]

    def _inner(self, graph: Graph, block: IRBlock, inputs: Sequence[Any], operands: Sequence[Any]) -> _Importer:
        inner = _Importer(self.function, block, self)
        inner.values = dict(self.values)
        for parameter, operand in zip(inputs, operands, strict=True):
            if isinstance(parameter, Value):
                inner.values[parameter] = operand
            elif operand is not None:
                inner.scalars.define(parameter, operand)
        return inner

    def _like(self, output: SSAValue, result: Any) -> SSAValue:
        return output if isinstance(result, Value) else self.scalars.converted(output, kind_of(result))

    def branch(self, node: Node) -> Sequence[Any]:
        live = [result is not None for result in node.results]
        results = blocks.selected(node.results, live)
        for size in leaves([result.meta.shape for result in results if isinstance(result, Value)]):
            for symbol in symbols_in([size]) & node.binds:
                if not self.scalars.is_defined(symbol):
                    self.scalars.declare(symbol)
        types, condition = [self._result_type(result) for result in results], self.condition(node.args[0])
        operands, arms = [self.operand(item) for item in node.args[1:]], []
        for graph in node.target.graphs:
            inner = self._inner(graph, IRBlock(), graph.inputs, operands)
            outputs = blocks.selected(inner.run(graph), live)
            inner.add(host.YieldOp([inner._like(*pair) for pair in zip(outputs, results, strict=True)]))
            arms.append(inner.block)
        return blocks.spread(self.add(host.IfOp(condition, types, *arms)).results, live)

    def loop(self, node: Node) -> Sequence[Any]:
        (limit, condition, *args), body = node.args, node.target.body
        live = [result is not None for result in node.results[1:]]
        results = blocks.selected(node.results[1:], live)
        starts = [
            self.tensor(item) if isinstance(item, Value) else self.scalars.value(item, kind_of(result))
            for item, result in zip(blocks.selected(args[: len(live)], live), results, strict=True)
        ]
        invariant = [self.operand(item) for item in args[len(live) :]]
        limit = None if limit is None else self.scalars.number(limit)
        block = IRBlock(arg_types=[i64, *map(self._result_type, results)])
        inner = self._inner(body, block, body.inputs, [block.args[0], *blocks.spread(block.args[1:], live), *invariant])
        again, *outputs = inner.run(body)
        outputs = [inner._like(*pair) for pair in zip(blocks.selected(outputs, live), results, strict=True)]
        inner.line = self.line
        index = inner.scalars.call("operator.add", int, block.args[0], 1)
        inner.add(host.YieldOp([inner._goes_on(again, index, limit), index, *outputs]))
        first = self.scalars.value(0, int)
        steps, *finals = self.add(host.WhileOp(self._goes_on(condition, first, limit), [first, *starts], block)).results
        return [steps, *blocks.spread(finals, live)]

    def _goes_on(self, condition: Any, index: SSAValue, limit: Any) -> SSAValue:
        if limit is None:
            return self.condition(condition)
        return self.scalars.call(
            "operator.and_", bool, self.condition(condition), self.scalars.call("operator.lt", bool, index, limit)
        )


_IMPORTERS: dict[type, Callable[[_Importer, Node], Sequence[Any]]] = {
    Constant: _Importer.constant,
    Generated: _Importer.generated,
    Bind: _Importer.bind,
    Require: _Importer.require,
    If: _Importer.branch,
    Loop: _Importer.loop,
}


def _devices(arguments: Any) -> set[str]:
    types = (getattr(item, "type", None) for item in leaves(arguments))
    return {type.device for type in types if isinstance(type, TensorType)}


def _may_raise(op: Any) -> bool:
    """Of the ops with an effect, those that the rest of the compiler may not drop even when they are calls."""
    return op.namespace != "aten" or not op._schema.returns or "linalg" in op.name()


def _traced(decomposition: Callable[..., Any], node: Node, recorder: Recorder) -> blocks.Block | None:
    """The block of a decomposition, from the node's operands to its values. None if it declines or cannot be traced."""

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        args, kwargs = mapped(lambda x: next(remaining) if isinstance(x, Value) else x, (node.args, node.kwargs))
        with torch.no_grad(), private.without_autocast():
            returned = decomposition(*args, **kwargs)
            if returned is NotImplemented:
                raise NotImplementedError
            pairs = [(t, r.meta) for t, r in zip(leaves(returned), node.results, strict=True) if isinstance(r, Value)]
            return [tensor.to(meta.dtype).reshape(meta.shape) for tensor, meta in pairs]

    device = node.values[0].meta.device if node.values else None
    examples = [replace(value.meta.dense(), device=device or value.meta.device) for value in node.operands]
    with tracing(recorder), recorder.at(node.line):
        try:
            return blocks.trace(run, examples, [False] * len(examples))
        except Error:
            raise
        except Exception:
            return None  # the library call is always right, and raises eager's error if there is one
