"""The functions that scalar code can call without their source: Python's built-ins and `math`."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch

from kcompile.dialects.primitives import MATHS, PRIMITIVES
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.scalars import Node
from kcompile.scalar import values
from kcompile.scalar.values import Checker, Refusal, Scalar, computed, on_floats, truth


def _sigmoid(x: Node) -> Node:
    """The exponential never overflows, so the derivative is never inf/inf."""
    small = build.apply("exp", build.select(x < 0, x, -x))
    return build.select(x < 0, small, 1) / (1 + small)


def _cbrt(x: Node) -> Node:
    return build.apply("copysign", build.apply("pow", build.apply("abs", x), 1 / 3), x)


_OF_FLOATS: dict[str, Callable[..., Node] | str] = {
    **{name: name for name in (*MATHS, "sqrt", "copysign", "fma")},
    "fabs": "abs",
    "cbrt": _cbrt,
    "rsqrt": lambda x: 1 / build.apply("sqrt", x),
    "sigmoid": _sigmoid,
    "relu": lambda x: build.select(x <= 0, 0, x),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "isnan": lambda x: build.apply("ne", x, x),
    "isinf": lambda x: build.apply("eq", build.apply("abs", x), math.inf),
    "isfinite": lambda x: build.apply("abs", x) < math.inf,
}


def _of_floats(name: str) -> Callable[..., Scalar]:
    function = _OF_FLOATS[name]
    arity = function.__code__.co_argcount if callable(function) else PRIMITIVES[function].arity

    def call(checker: Checker, *operands: Any) -> Scalar:
        if len(operands) != arity:
            raise Refusal(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(operands)}")
        return on_floats(function, *operands)

    return call


def _whole(rounding: str) -> Callable[[Checker, Any], Scalar]:
    def convert(checker: Checker, value: Any) -> Scalar:
        if not values.is_float(value):
            return Scalar(values.integer(value, "the argument"))
        number = values.scalar(value).node
        whole = build.cast(number if rounding == "trunc" else build.apply(rounding, number), DType.I64)
        fits = build.apply("abs", number) < 2.0**63
        return Scalar(checker.checked(whole, fits, "value", "NaN, infinity or a huge float is converted to an integer"))

    return convert


def _extreme(primitive: str) -> Callable[..., Scalar]:
    def reduce(checker: Checker, *operands: Any) -> Scalar:
        items = operands[0] if len(operands) == 1 and isinstance(operands[0], tuple) else operands
        return functools.reduce(lambda a, b: computed(primitive, a, b, at_least=DType.BOOL), items)

    return reduce


def _total(kind: type[ast.AST], first: int) -> Callable[..., Any]:
    def reduce(checker: Checker, items: tuple[Any, ...], start: Any = first) -> Any:
        return functools.reduce(lambda a, b: values.operate(checker, kind, a, b), items, start)

    return reduce


def _quantified(primitive: str, start: bool) -> Callable[..., Scalar]:
    def reduce(checker: Checker, items: tuple[Any, ...]) -> Scalar:
        return Scalar(functools.reduce(functools.partial(build.apply, primitive), map(truth, items), truth(start)))

    return reduce


def _log(checker: Checker, value: Any, base: Any = None) -> Scalar:
    if base is None:
        return on_floats("log", value)
    return on_floats(lambda x, b: build.apply("log", x) / build.apply("log", b), value, base)


def _hypot(checker: Checker, *sides: Any) -> Scalar:
    return functools.reduce(lambda a, b: on_floats("hypot", a, b), sides[1:], on_floats("abs", sides[0]))


def _divmod(checker: Checker, a: Any, b: Any) -> tuple[Any, ...]:
    return tuple(values.operate(checker, kind, a, b) for kind in (ast.FloorDiv, ast.Mod))


# Each takes the checker, then the arguments.
BY_NAME: dict[str, Callable[..., Any]] = {
    **{name: _of_floats(name) for name in _OF_FLOATS},
    **{name: _whole(name) for name in ("floor", "ceil", "trunc", "round")},
    "int": _whole("trunc"),
    "float": lambda checker, value: on_floats(lambda x: x, value),
    "bool": lambda checker, value: Scalar(truth(value)),
    "abs": lambda checker, value: computed("abs", value),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "sum": _total(ast.Add, 0),
    "prod": _total(ast.Mult, 1),
    "any": _quantified("or", False),
    "all": _quantified("and", True),
    "pow": values.power,
    "divmod": _divmod,
    "log": _log,
    "hypot": _hypot,
}

_BUILTINS = (int, float, bool, abs, min, max, sum, any, all, pow, round, divmod)

BY_FUNCTION: dict[Any, Callable[..., Any]] = {
    # People reach for torch.exp and numpy.exp too. Only the functions that mean the same there are taken.
    **{
        getattr(module, name): _of_floats(name)
        for module in (torch, numpy)
        for name in _OF_FLOATS
        if hasattr(module, name)
    },
    **{getattr(math, name): call for name, call in BY_NAME.items() if hasattr(math, name)},
    **{function: BY_NAME[function.__name__] for function in _BUILTINS},
    math.pow: lambda checker, base, exponent: values.power(checker, on_floats(lambda x: x, base), exponent),
    torch.abs: BY_NAME["abs"],
}


def runs_while_compiling(function: Any) -> bool:
    """Whether Python may simply call the function, if its arguments are known."""
    return function in _BUILTINS or function is isinstance or getattr(function, "__module__", None) == "math"
