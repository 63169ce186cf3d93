"""The captured graph: functional ATen ops, branches and loops over tensor values and symbolic numbers.

Nodes point at what they read, so a graph is a slice: `Graph(inputs, outputs, effects)` finds the nodes between
its ends. A forward pass, its backward pass and a recomputation are different slices of the same nodes.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch

from kcompile.errors import Line
from kcompile.trace.private import guard_or_false, statically_known_true, without_torch_function
from kcompile.trace.symbols import SYMBOLIC, symbols_in
from kcompile.trees import leaves
from kcompile.trees import mapped as mapped

Extent = Any  # an int or a torch.SymInt


def contiguous_strides(shape: Sequence[Extent]) -> tuple[Extent, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * torch.sym_max(size, 1)
    return tuple(reversed(strides))


def same_extents(first: Sequence[Extent], second: Sequence[Extent]) -> bool:
    return len(first) == len(second) and all(guard_or_false(a == b) for a, b in zip(first, second, strict=True))


def _one_made_plain(size: Extent) -> Extent:
    """A size such as `n // 2` that is 1 in this call is guarded to stay so: only a plain 1 broadcasts in the IR."""
    return 1 if isinstance(size, torch.SymInt) and size.node.hint == 1 and guard_or_false(size == 1) else size


@dataclass(frozen=True, eq=False)
class Meta:
    """All that is known of a tensor while tracing."""

    dtype: torch.dtype
    shape: tuple[Extent, ...]
    strides: tuple[Extent, ...]
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Meta:
        with without_torch_function():
            return Meta(tensor.dtype, tuple(map(_one_made_plain, tensor.shape)), tuple(tensor.stride()), tensor.device)

    def reshaped(self, shape: Sequence[Extent]) -> Meta:
        return Meta(self.dtype, tuple(shape), contiguous_strides(shape), self.device)

    def memory_order(self) -> list[int] | None:
        """The dimensions from outermost to innermost, or None if the elements have gaps or overlap."""
        order = [dim for dim, size in enumerate(self.shape) if statically_known_true(size == 1)]
        left = [dim for dim in range(len(self.shape)) if dim not in order]
        step = 1
        while left:
            inner = next((dim for dim in reversed(left) if statically_known_true(self.strides[dim] == step)), None)
            if inner is None:
                return None
            left.remove(inner)
            order.append(inner)
            step = step * torch.sym_max(self.shape[inner], 1)
        return order[::-1]

    def dense(self) -> Meta:
        """This layout if a fresh buffer can have it, else the contiguous one."""
        return self if self.memory_order() is not None else self.reshaped(self.shape)


@dataclass(eq=False)
class Value:
    """A tensor's contents at one moment. Without a node it is an input."""

    meta: Meta
    node: Node | None = None
    name: str | None = None


@dataclass(eq=False)
class Node:
    """`results = target(*args, **kwargs)`, with values for tensors. The target is an ATen op or a class below."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: Line | None
    order: float
    results: list[Any] = field(default_factory=list)
    needs: dict[sympy.Symbol, Node | None] = field(default_factory=dict)  # None: from outside the graph
    binds: frozenset[sympy.Symbol] = frozenset()
    is_final: bool = False  # a program may hold it, so `algebra` no longer redefines it

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]

    @property
    def values(self) -> list[Value]:
        return [result for result in self.results if isinstance(result, Value)]

    @property
    def is_random(self) -> bool:
        if isinstance(self.target, Control):
            return any(node.is_random for graph in self.target.graphs for node in graph.nodes)
        return torch.Tag.nondeterministic_seeded in getattr(self.target, "tags", ()) and not _is_dropout_free(self)


def _is_dropout_free(node: Node) -> bool:
    """Attention ops are tagged as random, but draw nothing unless they drop out."""
    names = [argument.name for argument in node.target._schema.arguments]
    return "dropout_p" in names and not (dict(zip(names, node.args, strict=False)) | node.kwargs).get("dropout_p")


@dataclass(frozen=True)
class Output:
    """A number that leaves a graph, with the nodes that define its symbols."""

    number: Any
    needs: dict[sympy.Symbol, Node | None]


class Graph:
    """The nodes that compute `outputs` and `effects` from `inputs`, in order.

    An input is a value or a symbolic number; an output is a value, an `Output`, or None once it is known to be dead.
    """

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], effects: Sequence[Node] = ()) -> None:
        self.inputs, self.outputs, self.effects = list(inputs), list(outputs), list(effects)
        self.nodes: list[Node] = []
        self.live: set[Value | sympy.Symbol] = set()
        self.free_symbols: set[sympy.Symbol] = set()
        self._given = {item for item in inputs if isinstance(item, Value)}
        self._given |= symbols_in(item for item in inputs if isinstance(item, SYMBOLIC))
        self._pending: list[tuple[float, Node]] = []
        self._seen: set[Node] = set()
        self._narrower: dict[tuple[bool, ...], Graph] = {}
        self._slice()

    def uses(self, item: Any) -> bool:
        return item in self.live if isinstance(item, Value) else bool(symbols_in([item]) & self.live)

    def keeping(self, wanted: Iterable[bool]) -> Graph:
        """Each branch around this graph asks again, so the answers are kept."""
        if (kept := tuple(wanted)) not in self._narrower:
            self._narrower[kept] = Graph(self.inputs, _kept(self.outputs, kept), self.effects)
        return self._narrower[kept]

    @property
    def missing(self) -> list[Value]:
        """Values that the outputs need, but that neither an input nor a node provides."""
        return [item for item in self.live - self._given if isinstance(item, Value) and item.node is None]

    def _slice(self) -> None:
        for output in self.outputs:
            if isinstance(output, Value):
                self._want(output, output.node)
            elif output is not None:
                self._want_symbols(output.needs)
        for effect in self.effects:
            self._visit(effect)
        # Latest first, so that all of a branch's or loop's uses are known when it is narrowed.
        while self._pending:
            _, node = heapq.heappop(self._pending)
            if isinstance(node.target, Control):
                node = node.target.narrowed(node, [self._needs(result, node) for result in node.results])
            self.nodes.append(node)
            for operand in node.operands:
                self._want(operand, operand.node)
            self._want_symbols(node.needs)
        self.nodes.reverse()

    def _needs(self, result: Any, node: Node) -> bool:
        """A result is also needed for a size that only it tells."""
        sizes = result.meta.shape if isinstance(result, Value) else ()
        return self.uses(result) or bool(symbols_in(sizes) & node.binds & self.live - self._given)

    def _want_symbols(self, needs: dict[sympy.Symbol, Node | None]) -> None:
        for symbol, node in needs.items():
            self._want(symbol, node)
            if node is None and symbol not in self._given:
                self.free_symbols.add(symbol)

    def _want(self, item: Value | sympy.Symbol, node: Node | None) -> None:
        self.live.add(item)
        if node is not None and item not in self._given:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node not in self._seen:
            self._seen.add(node)
            heapq.heappush(self._pending, (-node.order, node))


class Control:
    """A target that holds graphs. They take their tensors as operands, and see the symbols around them."""

    origin: Any  # what `regions` needs to emit this again

    @property
    def graphs(self) -> tuple[Graph, ...]:
        raise NotImplementedError

    def narrowed(self, node: Node, wanted: list[bool]) -> Node:
        """`node` with None for the results that are not `wanted`, and for the operands that only they need."""
        raise NotImplementedError


def _kept(items: Iterable[Any], wanted: Iterable[bool]) -> list[Any]:
    return [item if keep else None for item, keep in zip(items, wanted, strict=True)]


@dataclass(eq=False)
class If(Control):
    """Operands: the condition, then the inputs of both graphs."""

    then: Graph
    otherwise: Graph
    origin: Any

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def narrowed(self, node: Node, wanted: list[bool]) -> Node:
        then, otherwise = (graph.keeping(wanted) for graph in self.graphs)
        used = [then.uses(a) or otherwise.uses(b) for a, b in zip(then.inputs, otherwise.inputs, strict=True)]
        args = (node.args[0], *_kept(node.args[1:], used))
        return replace(node, target=If(then, otherwise, self.origin), args=args, results=_kept(node.results, wanted))


@dataclass(eq=False)
class Loop(Control):
    """Runs `body` while a condition holds, and at most a number of times, if that is not None.

    Operands: the limit, the first condition, the carried values, the invariant ones.
    The body takes the step's index, the carried and the invariant values, and gives the condition and the carried.
    Results: the number of steps run, and the carried values.
    """

    body: Graph
    origin: Any

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    def narrowed(self, node: Node, wanted: list[bool]) -> Node:
        carried = wanted[1:]
        while True:
            body = self.body.keeping([True, *carried])
            used = [body.uses(item) for item in body.inputs[1:]]
            grown = [keep or use for keep, use in zip(carried, used, strict=False)]
            if grown == carried:
                break
            carried = grown
        args = (*node.args[:2], *_kept(node.args[2:], carried + used[len(carried) :]))
        return replace(node, target=Loop(body, self.origin), args=args, results=_kept(node.results, [True, *carried]))


@dataclass(frozen=True)
class Require:
    """Raises `error(text)` unless its operand, a number or a tensor of one element, is true."""

    error: type[BaseException]
    text: str
    is_assumption: bool = False  # torch's shape rules made it, and the types of later values rely on it

    @property
    def message(self) -> str:
        return self.text or "the assertion failed"

    @property
    def own_error(self) -> dict[str, type[BaseException]]:
        """Its type by its message, unless the program's own exception is one of that type."""
        return {} if self.error in (AssertionError, RuntimeError) else {self.message: self.error}


@dataclass(frozen=True)
class Bind:
    """Gives the symbol that is its result the value of the number that is its operand."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A real tensor that the program holds."""

    tensor: torch.Tensor
    is_literal: bool = False  # nothing outside the program can change it


@dataclass(frozen=True, eq=False)
class Generated:
    """An op that builds its own IR: `lower(block, result_types, *args)` gives its results."""

    name: str
    lower: Callable[..., Sequence[Any]]
    again: Callable[..., Sequence[Any]] | None = None  # runs it on traced tensors, which `vmap` may have batched
    key: str | None = None  # for the disk cache: all that `lower` depends on, beside its arguments
