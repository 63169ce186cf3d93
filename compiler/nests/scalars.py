"""What one iteration computes, as a graph of interned nodes: equal computations are the same object.

Build nodes through the functions of `build`, which simplify, or through the operators here. Nothing says where a node
is computed: the writer puts it in the outermost loop that binds all of its `free` variables.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from xdsl.ir import SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import NO_VARIABLES, Atom, Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

Place: TypeAlias = "tuple[str, int] | None"
_NodeT = TypeVar("_NodeT", bound="Node")

_line: ContextVar[Place] = ContextVar("line", default=None)
_nodes: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_fresh_tags = itertools.count(1 << 20)


@contextlib.contextmanager
def at_line(line: Place) -> Iterator[None]:
    """Nodes that are first made inside belong to this (file, line number) of the user's source."""
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)


def current_line() -> Place:
    return _line.get()


class Var(Atom):
    """A loop variable, from 0 up to `extent`. `Var(extent)` is a new one; a tag names one that nests can share."""

    extent: Size
    tag: int

    def __new__(cls, extent: Size, tag: int | None = None) -> Var:
        tag = next(_fresh_tags) if tag is None else tag
        variable = cls.interned((extent, tag), extent=extent, tag=tag)
        if not variable.free:
            variable.free = frozenset([variable])
            variable.order = (2, tag, repr(extent))
        return variable

    def limits(self) -> tuple[Size | None, Size | None]:
        return 0, self.extent - 1

    def __str__(self) -> str:
        return f"i{self.tag}<{self.extent}>"


class Coordinate(Atom):
    """A bounded index, as a part of a size expression."""

    bound: Bound

    def __new__(cls, bound: Bound) -> Coordinate:
        return cls.interned((bound,), bound=bound, free=bound.free)

    def limits(self) -> tuple[Size | None, Size | None]:
        # A masked bound gives 0 even where its size is 0.
        certain = self.bound.mask is TRUE or sizes.non_negative(self.bound.size - 1)
        return 0, self.bound.size - 1 if certain else self.bound.size

    def __str__(self) -> str:
        return f"bound{self.order[1]}<{self.bound.size}>"


def bounds_in(*expressions: Size) -> tuple[Bound, ...]:
    """The data that these size expressions depend on."""
    atoms = (atom for size in expressions if not isinstance(size, int | Var) for atom in sizes.atoms(size))
    return tuple(dict.fromkeys(atom.bound for atom in atoms if isinstance(atom, Coordinate)))


class Node:
    """A scalar. `operands` are the nodes that it needs, those inside its size expressions too.

    `==` is identity; the other comparisons, and arithmetic, build nodes. A Python number takes the node's dtype.
    """

    dtype: DType
    operands: tuple[Node, ...]
    free: frozenset[Any]
    line: Place

    @classmethod
    def interned(cls: type[_NodeT], dtype: DType, operands: tuple[Node, ...], **fields: Any) -> _NodeT:
        key = (cls, dtype, operands, *fields.values())
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = object.__new__(cls)
            node.__dict__ = fields
            node.dtype, node.operands, node.line = dtype, operands, _line.get()
            node.free = node.find_free()
        return node

    @property
    def expressions(self) -> tuple[Size, ...]:
        """The size expressions that the node holds."""
        return ()

    def find_free(self) -> frozenset[Any]:
        found = NO_VARIABLES
        for more in (*(operand.free for operand in self.operands), *map(sizes.free, self.expressions)):
            found = found if more <= found else more if found <= more else found | more
        return found

    def _apply(self, function: str, *operands: Node | Number) -> Node:
        from kcompile.nests.build import apply

        return apply(function, *operands)

    def __add__(self, other: Node | Number) -> Node:
        return self._apply("add", self, other)

    def __radd__(self, other: Number) -> Node:
        return self._apply("add", other, self)

    def __sub__(self, other: Node | Number) -> Node:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Number) -> Node:
        return self._apply("sub", other, self)

    def __mul__(self, other: Node | Number) -> Node:
        return self._apply("mul", self, other)

    def __rmul__(self, other: Number) -> Node:
        return self._apply("mul", other, self)

    def __truediv__(self, other: Node | Number) -> Node:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Node:
        return self._apply("div", other, self)

    def __neg__(self) -> Node:
        return self._apply("neg", self)

    def __invert__(self) -> Node:
        return self._apply("not", self)

    def __and__(self, other: Node | Number) -> Node:
        return self._apply("and", self, other)

    def __or__(self, other: Node | Number) -> Node:
        return self._apply("or", self, other)

    def __xor__(self, other: Node | Number) -> Node:
        return self._apply("xor", self, other)

    def __lt__(self, other: Node | Number) -> Node:
        return self._apply("lt", self, other)

    def __le__(self, other: Node | Number) -> Node:
        return self._apply("le", self, other)

    def __gt__(self, other: Node | Number) -> Node:
        return self._apply("gt", self, other)

    def __ge__(self, other: Node | Number) -> Node:
        return self._apply("ge", self, other)


class Constant(Node):
    value: Number


class HostNumber(Node):
    """A Python number that the kernel is given."""

    value: SSAValue


class Index(Node):
    size: Size

    @property
    def expressions(self) -> tuple[Size, ...]:
        return (self.size,)


class NonNegative(Node):
    size: Size

    @property
    def expressions(self) -> tuple[Size, ...]:
        return (self.size,)


class Apply(Node):
    function: str


class Read(Node):
    tensor: SSAValue
    coordinates: tuple[Size, ...]
    mask: Node

    @property
    def expressions(self) -> tuple[Size, ...]:
        return self.coordinates


class Bound(Node):
    value: Node
    size: Size
    mode: str
    mask: Node

    @property
    def expressions(self) -> tuple[Size, ...]:
        return (self.size,)


class Check(Node):
    """The operands are those of `loops.check`."""

    error: str
    message: str


class Fold(Node):
    """Binds `variable`, which may shadow an outer one."""

    combiner: str
    variable: Var
    value: Node
    start: Size
    stop: Size

    @property
    def expressions(self) -> tuple[Size, ...]:
        return self.start, self.stop, self.variable.extent

    @property
    def is_ragged(self) -> bool:
        return (self.start, self.stop) != (0, self.variable.extent)

    def find_free(self) -> frozenset[Any]:
        return self.value.free - {self.variable} | sizes.free(self.start) | sizes.free(self.stop)


class Scan(Node):
    """Needs `variable` to be a loop of its update that runs in order, inside every other loop that it depends on."""

    combiner: str
    variable: Var
    value: Node

    def find_free(self) -> frozenset[Any]:
        return self.value.free | {self.variable}


class Carried(Node):
    """A variable of a `While`."""

    tag: int

    @classmethod
    def new(cls, dtype: DType) -> Carried:
        return cls.interned(dtype, (), tag=next(_fresh_tags))

    def find_free(self) -> frozenset[Any]:
        return frozenset([self])


class While(Node):
    """`carried` start as `starts`, and become `nexts` while `condition` holds. Its values are `Final` nodes."""

    carried: tuple[Carried, ...]
    starts: tuple[Node, ...]
    condition: Node
    nexts: tuple[Node, ...]

    def find_free(self) -> frozenset[Any]:
        return super().find_free().difference(self.carried)


class Final(Node):
    loop: While
    position: int


TRUE = Constant.interned(DType.BOOL, (), value=True, spelling="True")
FALSE = Constant.interned(DType.BOOL, (), value=False, spelling="False")


def walk(*roots: Node) -> list[Node]:
    """Every node that the roots need, once, operands first."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending: list[tuple[Node, bool]] = [(root, False) for root in reversed(roots)]
    while pending:
        node, finished = pending.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending.extend((operand, False) for operand in reversed(node.operands) if operand not in seen)
    return order


def conjuncts(mask: Node) -> list[Node]:
    """The conditions that must all hold."""
    if isinstance(mask, Apply) and mask.function == "and":
        return list(dict.fromkeys(conjunct for operand in mask.operands for conjunct in conjuncts(operand)))
    return [] if mask is TRUE else [mask]


def raises(node: Node) -> bool:
    return isinstance(node, Check) or (isinstance(node, Bound) and node.mode in ("raise", "wrap"))
