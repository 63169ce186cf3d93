"""Importing one ATen op: through the table if that lowers it, else its decomposition, else as a library call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kcompile import ops as table
from kcompile.dialects.types import DType, TensorType
from kcompile.errors import Error
from kcompile.ops.standalone import WITHOUT_LIBRARY
from kcompile.trace import blocks, decompositions, private, schemas, transfers
from kcompile.trace.emitter import DTYPES, Emitter, is_tensor
from kcompile.trace.graph import Graph, Node, Value, leaves, mapped
from kcompile.trace.intercept import tracing
from kcompile.trace.symbols import SYMBOLIC, kind_of

aten = torch.ops.aten


class CallImporter:
    """`run` imports a graph into the emitter's block."""

    def __init__(self, emitter: Emitter, run: Callable[[Graph], Sequence[Any]]) -> None:
        self.emitter, self.run = emitter, run
        self._decomposing: list[Any] = []

    def __call__(self, node: Node) -> Sequence[Any]:
        emitter, op = self.emitter, node.target
        if op is aten._local_scalar_dense.default:
            return [emitter.item(emitter.tensor(node.args[0]), kind_of(node.results[0]))]
        args, kwargs = self._arguments(node)
        gives_numbers = any(isinstance(result, SYMBOLIC) for result in node.results)
        binds = [] if gives_numbers else emitter.declare(node.binds)
        types = [emitter.result_type(result) for result in node.results]
        is_uniform = len(_devices((args, kwargs)) | {item.device for item in types if isinstance(item, TensorType)}) < 2
        results: Sequence[Any] | None = None
        if not gives_numbers:
            results = table.lower(emitter.block, emitter.line, schemas.described(op), args, kwargs, types, binds)
        if results is None and not gives_numbers and not emitter.placement.has_library:
            described = schemas.described(op)
            results = table.lower(emitter.block, emitter.line, described, args, kwargs, types, binds, WITHOUT_LIBRARY)
        if results is None and is_uniform and not node.binds:
            results = self._decomposed(node, [item for item in leaves((args, kwargs)) if is_tensor(item)])
        if results is None:
            args, kwargs = self._as_in_eager(node, (args, kwargs))
            results = emitter.call(op, args, kwargs, types, schemas.has_effect(node) or not is_uniform)
        return results

    def _arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        op = node.target
        takes_size = schemas.takes_size(op)
        named = {
            name: mapped(partial(self.emitter.operand, is_size=takes_size[name]), item)
            for name, item in schemas.named(op, node.args, node.kwargs).items()
        }
        if len(devices := _devices(named)) == 2 and "cpu" in devices and op not in transfers.TRANSFERS and node.values:
            named = {name: mapped(partial(self._off_the_cpu, node, name), item) for name, item in named.items()}
        return tuple(named.values())[: len(node.args)], {name: named[name] for name in node.kwargs}

    def _off_the_cpu(self, node: Node, name: str, item: Any) -> Any:
        """Moves a CPU operand that eager lets into an op on another device. The verifier refuses any other."""
        if not is_tensor(item) or item.type.device != "cpu":
            return item
        emitter, op, dtype = self.emitter, node.target, item.type.dtype
        device = node.values[0].meta.device
        is_scalar = transfers.takes_cpu_scalar(op, name) and not item.type.shape
        if is_scalar and dtype.is_computable:
            number = emitter.item(item, float if dtype.is_float else bool if dtype is DType.BOOL else int)
            return emitter.builder(emitter.placement.name(device)).full([], number, dtype).value
        if is_scalar or transfers.takes_cpu_indices(op, name):
            moved = TensorType.of(dtype, item.type.shape, emitter.placement.name(device))
            return emitter.call(aten._to_copy.default, (item,), {"device": device}, [moved])[0]
        return item

    def _as_in_eager(self, node: Node, arguments: Any) -> Any:
        """Some library ops insist on the layout that eager would have given their operands."""
        metas = (value.meta for value in node.operands)

        def laid_out(item: Any) -> Any:
            if not is_tensor(item):
                return item
            meta = next(metas)
            is_moved = item.type.device != self.emitter.placement.name(meta.device)
            return item if is_moved or self.emitter.memory_order(meta) is None else self.emitter.laid_out(item, meta)

        return mapped(laid_out, arguments)

    def _decomposed(self, node: Node, operands: Sequence[Any]) -> Sequence[Any] | None:
        decomposition = decompositions.decomposition(node.target, self.emitter.placement.has_library)
        is_computable = all(DTYPES[value.meta.dtype].is_computable for value in (*node.operands, *node.values))
        if decomposition is None or node.target in self._decomposing or not is_computable:
            return None
        block = self._traced(decomposition, node)
        if block is None:
            return None
        self.emitter.values.update(zip(block.graph.inputs, operands, strict=True))
        self._decomposing.append(node.target)
        found = self.run(block.graph)
        self._decomposing.pop()
        return blocks.spread(found, [isinstance(result, Value) for result in node.results])

    def _traced(self, decomposition: Callable[..., Any], node: Node) -> blocks.Block | None:
        """The block from the node's operands to its values. None if the decomposition declines or cannot be traced."""

        def decompose(*tensors: torch.Tensor) -> list[torch.Tensor]:
            remaining = iter(tensors)
            args, kwargs = mapped(lambda x: next(remaining) if isinstance(x, Value) else x, (node.args, node.kwargs))
            with torch.no_grad(), private.without_autocast():
                returned = decomposition(*args, **kwargs)
                if returned is NotImplemented:
                    raise NotImplementedError
                pairs = zip(leaves(returned), node.results, strict=True)
                return [new.to(old.meta.dtype).reshape(old.meta.shape) for new, old in pairs if isinstance(old, Value)]

        recorder, device = self.emitter.recorder, node.values[0].meta.device if node.values else None
        examples = [replace(value.meta.dense(), device=device or value.meta.device) for value in node.operands]
        with tracing(recorder), recorder.at(node.line):
            try:
                return blocks.trace(decompose, examples, [False] * len(examples))
            except Error:
                raise
            except Exception:
                return None  # the library call is always right, and raises eager's error if there is one


def _devices(arguments: Any) -> set[str]:
    return {item.type.device for item in leaves(arguments) if is_tensor(item)}
