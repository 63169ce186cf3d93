"""The numbers of scalar code, and Python's operators on them.

What is known while compiling stays a Python object. Anything else is a `Scalar`: a bool, an int64, a float32 or a
float64. A float that comes from no float tensor is weak, as a Python float is in torch: it is a float64 until it
meets a tensor's element, and then takes that one's precision.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.scalars import Carried, Node

# Whole powers up to this one are products, which are faster than `pow` and about as accurate.
_LARGEST_EXPANDED_POWER = 8


class Refusal(Exception):
    """Why a piece of scalar code cannot be compiled, then what to do. The interpreter adds the place."""


class Checker(Protocol):
    def require(self, holds: Node, error: str, message: str) -> None:
        """Raises unless `holds`, on the paths that get here."""

    def checked(self, value: Node, holds: Node, error: str, message: str) -> Node:
        """`value`, having raised unless `holds`, on the paths that get here."""

    def value_of(self, value: Any) -> Any:
        """The value, with the elements of any rows of tensors in it read."""


class Construct:
    """A value that is no number, and that exists only in scalar code."""

    DESCRIPTION: ClassVar[str]

    def operate(self, checker: Checker, kind: type[ast.AST], *operands: Any) -> Any:
        """An operator that has this value among its operands."""
        raise Refusal(f"expected a number, not {self.DESCRIPTION}")


@dataclass(frozen=True)
class Scalar:
    node: Node
    weak: bool = False

    @staticmethod
    def element(node: Node) -> Scalar:
        """A tensor's element, in the dtype that scalar code computes it in."""
        return Scalar(build.cast(node, computed_as(node.dtype)))


def computed_as(dtype: DType) -> DType:
    if not dtype.is_computable:
        raise Refusal(f"scalar code cannot compute on {dtype.torch_name} tensors")
    return DType.F32 if dtype.is_half else dtype if dtype.is_float or dtype is DType.BOOL else DType.I64


def is_number(value: Any) -> bool:
    return isinstance(value, Scalar | bool | int | float)


def scalar(value: Any) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if not is_number(value):
        raise Refusal(f"expected a number, not {describe(value)}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise Refusal(f"{value} does not fit in 64 bits")
    dtype = DType.BOOL if isinstance(value, bool) else DType.I64 if isinstance(value, int) else DType.F64
    return Scalar(build.constant(value, dtype), weak=dtype.is_float)


def of_size(size: Size) -> Any:
    return size if isinstance(size, int) else Scalar(build.index(size))


def describe(value: Any) -> str:
    if isinstance(value, Scalar):
        return "a float" if value.node.dtype.is_float else "a number"
    if isinstance(value, Construct):
        return value.DESCRIPTION
    return "None" if value is None else f"a {type(value).__name__}"


def promoted(*values: Any, at_least: DType = DType.BOOL) -> tuple[list[Node], bool]:
    """The numbers in their common dtype, and whether that is a weak float."""
    if at_least.is_float or is_float(*(value for value in values if not isinstance(value, int))):
        # An integer that meets a float, such as a factorial, need not fit in 64 bits.
        values = tuple(float(x) if isinstance(x, int) and 63 < x.bit_length() < 1024 else x for x in values)
    scalars = [scalar(value) for value in values]
    strong = [item.node.dtype for item in scalars if item.node.dtype.is_float and not item.weak]
    ranked = (DType.BOOL, DType.I64, DType.F32, DType.F64)
    dtype = max(strong or [at_least, *(item.node.dtype for item in scalars)], key=ranked.index)
    return [build.cast(item.node, dtype) for item in scalars], dtype.is_float and not strong


def computed(function: Callable[..., Node] | str, *values: Any, at_least: DType = DType.I64) -> Scalar:
    """A primitive, or a function of nodes, applied to numbers in their common dtype."""
    nodes, weak = promoted(*values, at_least=at_least)
    result = build.apply(function, *nodes) if isinstance(function, str) else function(*nodes)
    return Scalar(result, weak and result.dtype.is_float)


def on_floats(function: Callable[..., Node] | str, *values: Any) -> Scalar:
    return computed(function, *values, at_least=DType.F64)


def as_float(value: Any) -> Scalar:
    return on_floats(lambda x: x, value)


def is_float(*values: Any) -> bool:
    return any(scalar(value).node.dtype.is_float for value in values)


def truth(value: Any) -> Node:
    if not isinstance(value, Scalar):
        if isinstance(value, Construct):
            raise Refusal(f"{describe(value)} is neither true nor false", "Compare it, or one of its elements.")
        return build.constant(bool(value), DType.BOOL)
    return value.node if value.node.dtype is DType.BOOL else build.apply("ne", value.node, 0)


def integer(value: Any, role: str) -> Node:
    if is_float(value):
        raise Refusal(f"{role} must be an integer, not a float", "Convert it with int().")
    return build.cast(scalar(value).node, DType.I64)


def choose(condition: Node, first: Any, second: Any) -> Scalar:
    return computed(lambda a, b: build.select(condition, a, b), first, second, at_least=DType.BOOL)


def _float_mod(a: Node, b: Node) -> Node:
    rest = build.apply("fmod", a, b)
    opposed = build.apply("ne", rest, 0) & ((rest < 0) ^ (b < 0))
    return build.select(opposed, rest + b, rest)


def _float_floordiv(a: Node, b: Node) -> Node:
    return build.apply("round", (a - _float_mod(a, b)) / b)


def _dividing(primitive: str, of_floats: Callable[[Node, Node], Node]) -> Callable[[Checker, Any, Any], Scalar]:
    def divide(checker: Checker, left: Any, right: Any) -> Scalar:
        if is_float(left, right):
            return computed(of_floats, left, right)
        result = computed(primitive, left, right).node
        return Scalar(checker.checked(result, truth(right), "value", "integer division or modulo by zero"))

    return divide


def _product(base: Node, count: int) -> Node:
    if count < 2:
        return base if count else build.constant(1, base.dtype)
    half = _product(base, count // 2)
    return half * half * base if count % 2 else half * half


def _integer_power(base: Node, exponent: Node) -> Node:
    result, square, rest = carried = [Carried.new(DType.I64) for _ in range(3)]
    nexts = [
        build.select(truth(Scalar(rest & 1)), result * square, result),
        square * square,
        build.apply("shr", rest, 1),
    ]
    return build.repeat(carried, [build.constant(1, DType.I64), base, exponent], rest > 0, nexts)[0]


def power(checker: Checker, base: Any, exponent: Any) -> Scalar:
    if not isinstance(exponent, Scalar) and is_number(exponent):
        if exponent == 0.5:
            return on_floats("sqrt", base)
        if abs(exponent) <= _LARGEST_EXPANDED_POWER and exponent == int(exponent):
            count = int(exponent)
            if count < 0:
                return on_floats(lambda x: _product(1 / x, -count), base)
            return computed(lambda x, _: _product(x, count), base, exponent)
    if is_float(base, exponent):
        return computed("pow", base, exponent)
    result = computed(_integer_power, base, exponent).node
    complaint = "an integer is raised to a negative power; make one of them a float"
    return Scalar(checker.checked(result, integer(exponent, "the power") >= 0, "value", complaint))


def _plain(primitive: str, at_least: DType = DType.I64) -> Callable[..., Scalar]:
    return lambda checker, *values: computed(primitive, *values, at_least=at_least)


def _bitwise(primitive: str, at_least: DType) -> Callable[..., Scalar]:
    def apply(checker: Checker, *values: Any) -> Scalar:
        if is_float(*values):
            hint = ["A power is written with **."] if primitive == "xor" else []
            raise Refusal("bitwise operators take integers and bools, not floats", *hint)
        return computed(primitive, *values, at_least=at_least)

    return apply


# For each operator, Python's own for what is known while compiling, and ours for the rest.
OPERATORS: dict[type[ast.AST], tuple[Callable[..., Any], Callable[..., Scalar]]] = {
    ast.Add: (operator.add, _plain("add")),
    ast.Sub: (operator.sub, _plain("sub")),
    ast.Mult: (operator.mul, _plain("mul")),
    ast.Div: (operator.truediv, _plain("div", DType.F64)),
    ast.FloorDiv: (operator.floordiv, _dividing("floordiv", _float_floordiv)),
    ast.Mod: (operator.mod, _dividing("mod", _float_mod)),
    ast.Pow: (operator.pow, power),
    ast.BitAnd: (operator.and_, _bitwise("and", DType.BOOL)),
    ast.BitOr: (operator.or_, _bitwise("or", DType.BOOL)),
    ast.BitXor: (operator.xor, _bitwise("xor", DType.BOOL)),
    ast.LShift: (operator.lshift, _bitwise("shl", DType.I64)),
    ast.RShift: (operator.rshift, _bitwise("shr", DType.I64)),
    ast.Invert: (operator.invert, _bitwise("not", DType.BOOL)),
    ast.USub: (operator.neg, _plain("neg")),
    ast.UAdd: (operator.pos, lambda checker, value: computed(lambda x: x, value)),
    ast.Not: (operator.not_, lambda checker, value: Scalar(~truth(value))),
    ast.Eq: (operator.eq, _plain("eq")),
    ast.NotEq: (operator.ne, _plain("ne")),
    ast.Lt: (operator.lt, _plain("lt")),
    ast.LtE: (operator.le, _plain("le")),
    ast.Gt: (operator.gt, _plain("gt")),
    ast.GtE: (operator.ge, _plain("ge")),
}


def is_known(value: Any) -> bool:
    """Whether Python can compute on the value while compiling."""
    if isinstance(value, tuple | list):
        return all(map(is_known, value))
    return not isinstance(value, Scalar | Construct)


def operate(checker: Checker, kind: type[ast.AST], *operands: Any) -> Any:
    if any(isinstance(operand, Construct) for operand in operands):
        operands = checker.value_of(operands)
    for operand in operands:
        if isinstance(operand, Construct):
            return operand.operate(checker, kind, *operands)
    if kind not in OPERATORS:
        raise Refusal("this operator is not available in scalar code")
    python, ours = OPERATORS[kind]
    # Joining and repeating tuples does not look at their items.
    is_rearranged = kind in (ast.Add, ast.Mult) and all(isinstance(item, tuple | int) for item in operands)
    # Python would take forever over 9**9**9.
    is_vast = kind in (ast.Pow, ast.LShift) and all(isinstance(item, int) and abs(item) > 1 for item in operands)
    if not (is_rearranged or is_known(operands)) or (is_vast and operands[0].bit_length() * operands[1] > 1 << 16):
        return ours(checker, *operands)
    try:
        return python(*operands)
    except ArithmeticError:
        # It raises, or gives infinity, only on the paths that get here.
        return ours(checker, *operands)
    except (TypeError, ValueError) as error:
        raise Refusal(str(error)) from None
