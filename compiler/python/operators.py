"""Python's operators, conversions and `math`, for traced values. `calls` says what a rule is."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from collections.abc import Callable
from typing import Any, cast

import numpy
import torch
from torch import Tensor

from kcompile.python import protocols, sequences
from kcompile.python.collecting import Collected
from kcompile.python.frames import machine
from kcompile.python.objects import own_method, result_of, special, type_of
from kcompile.python.outside import ATOMS, concrete, frozen, is_lazy
from kcompile.python.paths import negated, truth
from kcompile.python.sequences import Steps
from kcompile.python.session import UNSEEN, Tail, call, session
from kcompile.python.stand_ins import STRINGS, Identity, Quote, Range, Text
from kcompile.python.state import base_of
from kcompile.trace.recorder import active
from kcompile.trace.symbols import NUMBERS, SYMBOLIC, is_unbacked, kind_of
from kcompile.trees import leaves

_SYMBOLS = dict(add="+", sub="-", mul="*", matmul="@", truediv="/", floordiv="//", mod="%", pow="**")
_SYMBOLS |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_MIRRORED = dict(lt=("gt", "<"), le=("ge", "<="), gt=("lt", ">"), ge=("le", ">="), eq=("eq", "=="), ne=("ne", "!="))
_ROUNDED_IN_ORDER = {"add", "sub", "mul", "pow", "floordiv", "mod"}  # sympy would regroup these on floats
_INTEGER_MATH = {"comb", "factorial", "gcd", "isqrt", "lcm", "perm"}
_BOOLEAN_MATH = {"isfinite", "isinf", "isnan"}
_OTHER_MATH = {"dist", "frexp", "fsum", "isclose", "modf", "prod", "sumprod", "ceil", "floor", "trunc"}
_SHARED_WITH_NUMPY = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "prod")


def _is_basic(value: Any) -> bool:
    return type(value) in (*ATOMS, *SYMBOLIC, *STRINGS, Range, Identity) or isinstance(value, (Tensor, numpy.generic))


def _may_fail(name: str, divisor: Any = None) -> None:
    """A handler has to see an error of arithmetic on symbols. Most divisors can be guarded not to be zero."""
    if machine().is_in_try(must_go_on=True) and (divisor is None or is_unbacked(divisor) or divisor == 0):  # type: ignore[attr-defined]
        session().eagerly(name, is_clean=False)


def _binary(name: str, symbol: str, reflected: str, in_place: bool = False) -> Callable[..., Any]:
    names = (f"__i{name}__" if in_place else "", f"__{name}__", f"__{reflected}__")

    def apply(left: Any, right: Any) -> Any:
        if (
            type_of(left) is str
            and (name == "mod" or name == "add" and type_of(right) is str)
            and is_lazy((left, right))
        ):
            return Text(getattr(operator, names[1]), frozen((left, right)), {})
        if name in ("truediv", "floordiv", "mod") and type(right) in SYMBOLIC and isinstance(left, NUMBERS):
            _may_fail(symbol, right)
        result = arithmetic(left, right)
        if (
            type(result) in SYMBOLIC
            and kind_of(result) is not bool
            and any(issubclass(type_of(x), numpy.generic) for x in (left, right))
        ):
            session().world.kinds[id(result)] = result, numpy.float64 if kind_of(result) is float else numpy.int64
        return result

    def arithmetic(left: Any, right: Any) -> Any:
        if torch.SymFloat in (type(left), type(right)) and isinstance(left, NUMBERS) and isinstance(right, NUMBERS):
            if name in _ROUNDED_IN_ORDER:
                return active().symbols.apply(getattr(operator, name), float, (_number(left), _number(right)))
        if isinstance(left, NUMBERS) and isinstance(right, NUMBERS) and symbol not in ("&", "|", "^"):
            left, right = _number(left), _number(right)
            if (
                name == "pow"
                and torch.SymInt in (type(left), type(right))
                and kind_of(right) is int
                and operator.lt(right, 0)
            ):
                return active().symbols.apply(operator.pow, float, (left, right))
            return getattr(operator, names[1])(left, right)
        if (_is_basic(left) or isinstance(left, numpy.ndarray)) and (
            _is_basic(right) or isinstance(right, numpy.ndarray)
        ):
            return UNSEEN
        return Tail(protocols.binary, (left, right, names, symbol))

    return apply


def _unary(name: str) -> Callable[..., Any]:
    def apply(value: Any, *rest: Any) -> Any:
        if name == "__round__" and type(value) in SYMBOLIC and rest and rest[0] is not None:
            return active().symbols.apply(round, kind_of(value), (value, *rest))
        if name == "__index__" and (isinstance(value, Tensor) or type(value) in SYMBOLIC):
            return _number(value) if not isinstance(value, Tensor) or not value.is_floating_point() else UNSEEN
        if type(value) in SYMBOLIC:
            return getattr(_number(value), name)()
        return Tail(method, rest) if (method := own_method(value, name)) else UNSEEN

    return apply


def _item(name: str) -> Callable[..., Any]:
    def apply(owner: Any, *args: Any) -> Any:
        if type(owner) is Range and name == "__getitem__" and isinstance(args[0], NUMBERS):
            count, index = sequences.length(owner), cast(int, args[0])
            if -count <= index < count:
                return Steps("items", (owner,)).item(index + count if index < 0 else index)
        if isinstance(owner, Tensor) and name == "__contains__":
            return (owner == args[0]).any().item()
        if (
            type_of(owner) in (Tensor, torch.nn.Parameter, str, range)
            or isinstance(owner, type)
            and type(owner) is type
        ):
            return UNSEEN
        if (method := result_of(special(owner, name))) is not None:
            return Tail(method, args)
        return Tail(protocols.contains, (owner, *args)) if name == "__contains__" else UNSEEN

    return apply


def _is(first: Any, second: Any) -> Any:
    tracing = session()
    if type_of(first) is not type_of(second):
        return False
    if type_of(first) is bool and (is_unbacked(first) or is_unbacked(second)):
        return (first & second) | (negated(first) & negated(second))
    if first is second or type(first) in (*SYMBOLIC, *STRINGS) or type(second) in (*SYMBOLIC, *STRINGS):
        return first is second or concrete(first) is concrete(second)
    if isinstance(first, Tensor):
        pairs = itertools.product(tracing.origins(first), tracing.origins(second))
        return functools.reduce(operator.or_, (a & b for (a, x), (b, y) in pairs if x is y), False)
    tracing.world.distinguish(first)
    return False


def _truth(value: Any) -> Any:
    """A bool, or a condition on data."""
    if type(value) in ATOMS or type(value) in SYMBOLIC or isinstance(value, Tensor):
        return truth(value)
    if type(value) is Quote:
        session().world.guards.expect_value("{}" if value.value else "not {}", value.place, value.value)
        return bool(value.value)
    if (method := own_method(value, "__bool__", "__len__")) is not None:
        return Tail(protocols.truth_of, (method,))
    if base_of(type_of(value)) or type(value) is types.MappingProxyType:
        shadow = session().world.shadows.get(id(value))
        return shadow.is_filled() if shadow is not None and not shadow.stores else truth(call(len, value) != 0)
    return UNSEEN if hasattr(type_of(value), "__bool__") or hasattr(type_of(value), "__len__") else True


def _bool(value: Any = False) -> Any:
    condition = _truth(value)
    return condition.item() if isinstance(condition, Tensor) else condition


def _not(value: Any) -> Any:
    return negated(call(bool, value))


def _length(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.size(0) if value.dim() else UNSEEN
    if type(value) in (Collected, Range):
        return value.size() if type(value) is Collected else sequences.length(value)
    return Tail(method) if (method := result_of(special(value, "__len__"))) else UNSEEN


# ---- numbers


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _converter(symbolic: Callable[[Any], Any], *names: str) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], (Tensor, *SYMBOLIC)):
            return symbolic(_number(args[0]))
        return Tail(method) if len(args) == 1 and (method := own_method(args[0], *names)) else UNSEEN

    return convert


def _mathematical(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    kind = int if name in _INTEGER_MATH else bool if name in _BOOLEAN_MATH else float

    def apply(*args: Any) -> Any:
        numbers = tuple(map(_number, args))
        if any(isinstance(number, SYMBOLIC) for number in numbers) and all(isinstance(n, NUMBERS) for n in numbers):
            _may_fail(name)
            return active().symbols.apply(function, kind, numbers)
        return UNSEEN

    return apply


def _like_math(scalar: Callable[..., Any], takes_sequence: bool = False) -> Callable[..., Any]:
    """One of NumPy's functions, which would force a symbolic number to a constant."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        numbers = list(leaves(args)) if not any(map(session().world.is_outer, args)) else []
        is_symbolic = any(isinstance(n, SYMBOLIC) for n in numbers) and all(isinstance(n, NUMBERS) for n in numbers)
        is_taken = is_symbolic and isinstance(args[0], NUMBERS) != takes_sequence and not kwargs
        return Tail(scalar, args) if is_taken else UNSEEN

    return apply


def _divmod(first: Any, second: Any) -> Any:
    return Tail(protocols.quotient_and_remainder, (first, second)) if is_lazy((first, second)) else UNSEEN


_MATH = [item for name, item in vars(math).items() if callable(item) and name[0] != "_" and name not in _OTHER_MATH]

RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, f"__{name}__"): _binary(name, sign, f"r{name}") for name, sign in _SYMBOLS.items()},
    **{getattr(operator, f"__i{name}__"): _binary(name, sign, f"r{name}", True) for name, sign in _SYMBOLS.items()},
    **{getattr(operator, name): _binary(name, sign, other) for name, (other, sign) in _MIRRORED.items()},
    **{getattr(operator, name): _unary(f"__{name}__") for name in ("neg", "pos", "invert", "index", "abs")},
    **{getattr(operator, name): _item(f"__{name}__") for name in ("getitem", "setitem", "delitem", "contains")},
    **{function: _mathematical(function) for function in _MATH},
    **{function: _converter(function, f"__{function.__name__}__") for function in (math.floor, math.ceil, math.trunc)},
    **{getattr(numpy, name): _like_math(getattr(math, name), name == "prod") for name in _SHARED_WITH_NUMPY},
    numpy.floor: _like_math(protocols.floor),
    numpy.ceil: _like_math(protocols.ceil),
    abs: _unary("__abs__"),
    round: _unary("__round__"),
    int: _converter(torch.sym_int, "__int__", "__index__"),
    float: _converter(torch.sym_float, "__float__"),
    bool: _bool,
    len: _length,
    divmod: _divmod,
    pow: lambda *args: Tail(operator.pow, args) if len(args) == 2 else UNSEEN,
    operator.truth: _truth,
    operator.not_: _not,
    operator.is_: _is,
    operator.is_not: lambda first, second: negated(_is(first, second)),
    object.__eq__: lambda first, second: _is(first, second) or NotImplemented,
    object.__ne__: lambda *args: Tail(protocols.not_equal, args),
    torch.Size.numel: math.prod,
}
