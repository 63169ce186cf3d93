"""Reading a graph's indexing ops, and giving one of its nodes a new definition."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size, Symbol
from kcompile.trace import schemas, views
from kcompile.trace.graph import Graph, Meta, Node, Value, leaves
from kcompile.trace.symbols import Symbols, settled, symbols_in

aten = torch.ops.aten


class Rows(NamedTuple):
    """A gather from `base`, or a sum of `source` onto it, of whole slices along one dimension."""

    base: Value
    dim: int
    indices: Value
    wraps: bool  # a negative index counts from the end
    source: Value | None = None


class Editor:
    """Only a node that no program holds yet may be redefined. Its values stay the same objects, so readers follow."""

    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self.graph, self.symbols = graph, symbols
        self.given = {item for item in graph.inputs if isinstance(item, Value)}
        self.outputs = {item for item in graph.outputs if isinstance(item, Value)}
        self.users: dict[Value, list[Node]] = defaultdict(list)
        self._definitions: dict[sympy.Symbol, Node | None] = {}
        for node in graph.nodes:
            for symbol, definition in node.needs.items():
                self._definitions.setdefault(symbol, definition)
            for operand in dict.fromkeys(node.operands):
                self.users[operand].append(node)
        self._numbers: dict[Symbol, Any] = {}
        self._shapes: dict[Value, tuple[Size, ...]] = {}
        self._sizes: dict[sympy.Basic, Size] = {}
        self._estimates: dict[Size, int] = {}
        self._added: list[Node] = []

    # ---- sizes, as polynomials that can be compared and divided without making a guard

    def size(self, extent: Any) -> Size:
        if isinstance(extent := settled(extent), int):
            return extent
        if (expression := extent.node.expr) not in self._sizes:
            self._sizes[expression] = self._polynomial(extent)
        return self._sizes[expression]

    def _polynomial(self, extent: Any) -> Size:
        expression, total = extent.node.expr, 0
        for monomial, count in expression.as_coefficients_dict().items():
            powers = {} if monomial == 1 else monomial.as_powers_dict()
            if not count.is_Integer or not all(
                s.is_Symbol and sympy.S(n).is_Integer and n > 0 for s, n in powers.items()
            ):
                return self._symbol(str(expression), extent)
            named = (self._symbol(str(s), self.symbols.wrap(s)) for s, n in powers.items() for _ in range(n))
            total = total + int(count) * sizes.product(named)  # type: ignore[assignment]
        return total

    def _symbol(self, name: str, number: Any) -> Symbol:
        self._numbers.setdefault(symbol := Symbol(name), number)
        return symbol

    def extent(self, size: Size) -> Any:
        """The inverse of `size`."""
        parts: Any = sizes.terms(size).items()
        return sum(math.prod((self._numbers[atom] for atom in atoms), start=count) for atoms, count in parts)

    def estimate(self, size: Size) -> int:
        if size not in self._estimates:
            hints = {symbol.name: self.symbols.estimate(self._numbers[symbol]) for symbol in sizes.symbols([size])}
            self._estimates[size] = sizes.estimate(size, hints)
        return self._estimates[size]

    def shape(self, value: Value) -> tuple[Size, ...]:
        if value not in self._shapes:
            self._shapes[value] = tuple(map(self.size, value.meta.shape))
        return self._shapes[value]

    def numel(self, value: Value) -> int:
        return math.prod(map(self.estimate, self.shape(value)))

    # ---- reading

    def source(self, value: Value) -> Node | None:
        """The node that computes a value in this graph, if its operands tell all about it."""
        node = value.node
        return None if value in self.given or node is None or node.binds else node

    def is_real(self, node: Node) -> bool:
        """Whether it gives one tensor of f32 or f64, which is not empty, from tensors on the same device."""
        if len(node.results) != 1 or not node.values or node.binds:
            return False
        meta = node.values[0].meta
        return meta.dtype in (torch.float32, torch.float64) and all(
            item.meta.device == meta.device
            and item.meta.dtype in (meta.dtype, torch.int64, torch.int32)
            and 0 not in self.shape(item)
            for item in (*node.values, *node.operands)
        )

    def is_zeros(self, value: Value) -> bool:
        node = self.source(value)
        if node is None or node.target not in (aten.full.default, aten.zeros.default):
            return False
        return node.target is aten.zeros.default or (type(node.args[1]) in (int, float) and node.args[1] == 0)

    def rows(self, node: Node) -> Rows | None:
        op, source, wraps = node.target, None, False
        if op not in _INDEXING:
            return None
        named = schemas.named(op, node.args, node.kwargs)
        base = named["self"]
        if op in (aten.index.Tensor, aten.index_put.default):
            present = [(dim, item) for dim, item in enumerate(named["indices"]) if item is not None]
            if len(present) != 1 or (op is aten.index_put.default and not named.get("accumulate")):
                return None
            ((dim, indices),), source, wraps = present, named.get("values"), True
        elif base.meta.shape and named.get("alpha", 1) == 1:
            dim, indices = named["dim"] % len(base.meta.shape), named["index"]
            source = named.get("source", named.get("src"))
        else:
            return None
        shape = self.shape(source or node.values[0])
        if op in (aten.gather.default, aten.scatter_add.default):
            indices = self._broadcast_vector(indices, dim) if self.shape(indices) == shape else None
        if indices is None or len(indices.meta.shape) != 1 or indices.meta.dtype not in (torch.int64, torch.int32):
            return None
        wanted = (*self.shape(base)[:dim], *self.shape(indices), *self.shape(base)[dim + 1 :])
        is_same_type = source is None or source.meta.dtype is base.meta.dtype
        return Rows(base, dim, indices, wraps, source) if shape == wanted and is_same_type else None

    def _broadcast_vector(self, indices: Value, dim: int) -> Value | None:
        """The vector that an index repeats in all dimensions but `dim`."""
        while len(shape := self.shape(indices)) > 1:
            node = self.source(indices)
            if node is None or node.target not in (aten.expand.default, *views.RESHAPES):
                return None
            before = self.shape(node.args[0])
            if node.target is aten.expand.default:
                at = dim - len(shape) + len(before)
            elif shape[dim] == sizes.product(shape) and shape[dim] in before:
                at = before.index(shape[dim])
            else:
                return None
            if at < 0 or before[at] != shape[dim]:
                return None
            indices, dim = node.args[0], at
        return indices

    # ---- writing

    def add(self, target: Any, args: Sequence[Any], meta: Meta, **kwargs: Any) -> Value:
        """A value for the next `redefine` to read."""
        node = Node(target, tuple(args), kwargs, None, 0)
        node.results = [Value(meta, node)]
        self._added.append(node)
        return node.results[0]

    def redefine(self, node: Node, target: Any, args: Sequence[Any]) -> None:
        """The nodes that were added for it come right before it. Nodes must be redefined from the first to the last."""
        node.target, node.args, node.kwargs = target, tuple(args), {}
        for position, added in enumerate(self._added):
            added.line, added.order = node.line, node.order - 1 + (position + 1) / (len(self._added) + 1)
        for each in (*self._added, node):
            shapes = [value.meta.shape for value in (*each.values, *each.operands)]
            each.needs = {symbol: self._definitions.get(symbol) for symbol in symbols_in(leaves((each.args, shapes)))}
            each.is_final = True
        self._added = []


GATHERS = {aten.index.Tensor, aten.index_select.default, aten.gather.default}
SCATTERS = {aten.index_put.default, aten.index_add.default, aten.scatter_add.default}
_INDEXING = GATHERS | SCATTERS
