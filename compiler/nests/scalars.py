"""What one iteration computes, as a graph of interned nodes: equal computations are the same object.

Build nodes through the functions of `build`, which simplify, or through the operators here. Nothing says where a node
is computed: the writer puts it in the outermost loop that binds all of its `free` variables.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from xdsl.ir import SSAValue

from kcompile.dialects import primitives, sizes
from kcompile.dialects.sizes import NO_VARIABLES, Atom, Size
from kcompile.dialects.syntax import Number
from kcompile.dialects.types import DType

Place: TypeAlias = "tuple[str, int] | None"
_NodeT = TypeVar("_NodeT", bound="Node")

_line: ContextVar[Place] = ContextVar("line", default=None)
_nodes: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_fresh_tags = itertools.count(1 << 20)

_FOLDABLE: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}
# Index arithmetic is reasoned about as exact, so it takes only coefficients that leave 64 bits far from overflow.
_LARGEST_COEFFICIENT = 1 << 24
HEAVIEST = 16
"""Of a coordinate's `sizes.weight`. One reshape comes to 2, and each further one multiplies that."""


class at_line:
    """Nodes that are first made inside belong to this (file, line number) of the user's source."""

    def __init__(self, line: Place) -> None:
        self._line = line

    def __enter__(self) -> None:
        self._token = _line.set(self._line)

    def __exit__(self, *_: object) -> None:
        _line.reset(self._token)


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


@sizes.memoised
def bounds_in(*expressions: Size) -> tuple[Bound, ...]:
    """The data that these size expressions depend on."""
    atoms = (atom for size in expressions for atom in sizes.atoms(size))
    return tuple(dict.fromkeys(atom.bound for atom in atoms if isinstance(atom, Coordinate)))


def is_heavy(expressions: Iterable[Size]) -> bool:
    """Whether one of them is too long to be put inside another."""
    return any(sizes.weight(size) > HEAVIEST for size in expressions)


def _operator(function: str, is_reflected: bool = False) -> Callable[[Node, Node | Number], Node]:
    return lambda node, other: apply(function, other, node) if is_reflected else apply(function, node, other)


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

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return apply("not", self)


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
    is_open: bool
    """Whether it may never end, as a `while` of the user's."""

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
    path: list[Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if node.operands:
                    path.append(node)
                    pending.append(iter(node.operands))
                    break
                order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def conjuncts(mask: Node) -> list[Node]:
    """The conditions that must all hold."""
    if isinstance(mask, Apply) and mask.function == "and":
        return list(dict.fromkeys(conjunct for operand in mask.operands for conjunct in conjuncts(operand)))
    return [] if mask is TRUE else [mask]


def raises(node: Node) -> bool:
    return isinstance(node, Check) or (isinstance(node, Bound) and node.mode in ("raise", "wrap"))


# ---- The constructors that the operators need. `build` offers them with the others. ----


def _round(value: float, dtype: DType) -> float:
    if dtype is DType.F64 or not math.isfinite(value):
        return value
    try:
        (value,) = struct.unpack("f", struct.pack("f", value))
        if dtype is DType.F16:
            (value,) = struct.unpack("e", struct.pack("e", value))
    except OverflowError:
        return math.copysign(math.inf, value)
    if dtype is DType.BF16:
        (bits,) = struct.unpack("I", struct.pack("f", value))
        (value,) = struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))
    return value


def constant(value: Number, dtype: DType) -> Constant:
    """`value` in `dtype`: floats round, integers wrap."""
    if dtype is DType.BOOL:
        value = bool(value)
    elif dtype.is_float:
        value = _round(float(value), dtype)
    else:
        low, high = dtype.limits
        value = int((int(value) - low) % (high - low + 1) + low)
    # The spelling tells -0.0 from 0.0, which compare equal.
    return Constant.interned(dtype, (), value=math.nan if value != value else value, spelling=repr(value))


def index(size: Size) -> Node:
    """A size expression as an i64."""
    if isinstance(size, int):
        return constant(size, DType.I64)
    return Index.interned(DType.I64, bounds_in(size), size=size)


def non_negative(size: Size) -> Node:
    """Whether `size >= 0`."""
    if sizes.non_negative(size):
        return TRUE
    if sizes.non_negative(-size - 1):
        return FALSE
    return NonNegative.interned(DType.BOOL, bounds_in(size), size=size)


def as_size(node: Node) -> Size | None:
    """The size expression that `node` is the value of, if it is one."""
    if isinstance(node, Index):
        return node.size
    if isinstance(node, Constant) and node.dtype is DType.I64:
        return int(node.value)
    return None


@functools.cache
def _result_of(function: str, *dtypes: DType) -> DType:
    result = DType.BOOL if primitives.PRIMITIVES[function].compares else dtypes[-1]
    complaint = primitives.complaint(function, dtypes, result)
    assert complaint is None, complaint
    return result


def apply(function: str, *operands: Node | Number) -> Node:
    """One of `primitives.PRIMITIVES` other than the casts. Python numbers take the dtype of the nodes beside them."""
    dtype = [operand.dtype for operand in operands if isinstance(operand, Node)][-1]
    nodes = tuple([operand if isinstance(operand, Node) else constant(operand, dtype) for operand in operands])
    if dtype is DType.BOOL:
        function = _ON_BOOL.get(function, function)
    result = _result_of(function, *[node.dtype for node in nodes])
    if function in _FOLDABLE and isinstance(nodes[0], Constant) and all(isinstance(node, Constant) for node in nodes):
        return constant(_FOLDABLE[function](*(node.value for node in nodes if isinstance(node, Constant))), result)
    simpler = _simplify_select(*nodes) if function == "select" else _simplify(function, dtype, *nodes)
    return simpler or Apply.interned(result, nodes, function=function)


def _simplify_select(condition: Node, *choices: Node) -> Node | None:
    then, otherwise = choices
    if isinstance(condition, Constant):
        return then if condition.value else otherwise
    return then if then is otherwise else None


def _is(node: Node, value: Number) -> bool:
    return isinstance(node, Constant) and node.value == value


def _simplify(function: str, dtype: DType, left: Node, *others: Node) -> Node | None:
    if not others:
        return _negate(left) if function == "not" and dtype is DType.BOOL else None
    right = others[0]
    if dtype is DType.BOOL and function in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if function == "and" else (FALSE, TRUE)
        if absorbing in (left, right):
            return absorbing
        return right if left in (neutral, right) else left if right is neutral else None
    if dtype is DType.I64 and (on_sizes := _simplify_sizes(function, as_size(left), as_size(right))):
        return on_sizes
    if function in ("mul", "div", "floordiv", "truncdiv") and _is(right, 1):
        return left
    if function == "mul" and _is(left, 1):
        return right
    if not dtype.is_float:
        if function in ("add", "sub") and _is(right, 0):
            return left
        if function == "add" and _is(left, 0):
            return right
    elif function == "div" and isinstance(right, Constant):
        fraction, exponent = math.frexp(right.value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:
            return left * (1 / right.value)
    return None


def _negate(value: Node) -> Node | None:
    if isinstance(value, Constant):
        return FALSE if value.value else TRUE
    if isinstance(value, NonNegative):
        return non_negative(-value.size - 1)
    return value.operands[0] if isinstance(value, Apply) and value.function == "not" else None


def _simplify_sizes(function: str, left: Size | None, right: Size | None) -> Node | None:
    """Keeps arithmetic on loop variables symbolic, so that bounds can be proven and loops split."""
    if left is None or right is None:
        return None
    if any(abs(value) > _LARGEST_COEFFICIENT for size in (left, right) for value in sizes.terms(size).values()):
        return None
    margins = {"ge": left - right, "gt": left - right - 1, "le": right - left, "lt": right - left - 1}
    if function in margins:
        return non_negative(margins[function])
    if function in ("eq", "ne"):
        equal = non_negative(left - right) & non_negative(right - left)
        return equal if function == "eq" else ~equal
    if function in ("add", "sub"):
        return index(left + right if function == "add" else left - right)
    if function == "mul" and (isinstance(left, int) or isinstance(right, int)):
        product = left * right
        return index(product) if max(map(abs, sizes.terms(product).values())) <= _LARGEST_COEFFICIENT else None
    if function in ("floordiv", "mod") and isinstance(right, int) and right > 0:
        return index(left // right if function == "floordiv" else left % right)
    return None
