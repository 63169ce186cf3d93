"""Python's builtins and `math`, for arguments that Python would force to concrete values."""

from __future__ import annotations

import builtins
import datetime
import functools
import inspect
import math
import os
import pathlib
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kcompile.python import branches
from kcompile.python.collecting import Collected, joining, stacking_rows
from kcompile.python.paths import negated, truth
from kcompile.python.session import session
from kcompile.trace import generators, private
from kcompile.trace.graph import leaves
from kcompile.trace.recorder import active
from kcompile.trace.symbols import NUMBERS, SYMBOLIC, kind_of

_CACHED = type(functools.lru_cache(print))
_CLOCK_METHODS = {"now", "today", "utcnow"}
_FILE_METHODS = {"open", "read_text", "read_bytes", "write_text", "write_bytes", "exists"}
_PLAIN_KEYS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_INTEGER_MATH = {"comb", "factorial", "gcd", "isqrt", "lcm", "perm"}
_BOOLEAN_MATH = {"isfinite", "isinf", "isnan"}
_OTHER_MATH = {"dist", "frexp", "fsum", "isclose", "modf", "prod", "sumprod", "ceil", "floor", "trunc"}


def callee(function: Any) -> Any:
    """What a trace calls in place of `function`."""
    if session() is None:
        return function
    if type(function) is _CACHED and session().watch.is_users(function.__wrapped__):
        return functools.partial(_cached, function)
    if type(function) in (BuiltinFunctionType, MethodType):  # a bound method is made anew at each lookup
        # `isinstance` would run the owner's own `__getattribute__`, which may be the very code that is calling.
        owner, kind, name = function.__self__, type(function.__self__), getattr(function, "__name__", "")
        if kind is torch.Size and name == "numel":
            return lambda: math.prod(owner)
        if name == "apply" and type(function) is BuiltinFunctionType and kind is type(torch.autograd.Function):
            return owner.apply  # it may have been looked up before `intercept` patched it
        if name in _CLOCK_METHODS and kind is type and issubclass(owner, datetime.date):
            return _volatile(function)
        if name in _FILE_METHODS and issubclass(kind, pathlib.Path):
            return _volatile(function)
    return private.without_dynamo(_REPLACEMENTS.get(id(function), function))


def is_replaced(function: Any) -> bool:
    return id(function) in _REPLACEMENTS


def _cached(function: Any, *args: Any, **kwargs: Any) -> Any:
    """A cache must not keep traced values. With none among its keys it is used for real, here and by the guard."""
    tracing, keys = session(), list(leaves((args, kwargs)))
    is_here = torch.cuda.is_available() or all(key.type == "cpu" for key in keys if isinstance(key, torch.device))
    if is_here and all(isinstance(key, _PLAIN_KEYS) for key in keys):
        return tracing.observe(function, args, kwargs)
    drawn = tracing.recorder.draws
    result = function.__wrapped__(*args, **kwargs)
    if drawn != tracing.recorder.draws:
        raise active().refusal(f"{function.__name__} would draw new random numbers, where its cache keeps the first")
    return result


def _observed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: session().observe(function, args, kwargs)


def _with_own_attributes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`getattr` or `hasattr`. An attribute that a tensor lacks must still be missing on later calls."""

    def look_up(owner: Any, name: str, *default: Any) -> Any:
        if issubclass(type(owner), Tensor) and not hasattr(owner, name):
            session().inputs.expect(owner, f"not hasattr({{}}, {session().watch.source.constant(name)})")
        return function(owner, name, *default)

    return look_up


def _like_math(function: Callable[..., Any], scalar: Callable[..., Any]) -> Callable[..., Any]:
    """One of NumPy's functions, which would force a symbolic number to a constant."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        numbers = list(leaves(args))
        is_symbolic = any(isinstance(n, SYMBOLIC) for n in numbers) and all(isinstance(n, NUMBERS) for n in numbers)
        is_scalar = isinstance(args[0], NUMBERS) != (function is numpy.prod) if args else False
        return callee(scalar)(*args) if is_symbolic and is_scalar and not kwargs else function(*args, **kwargs)

    return apply


def _divmod(first: Any, second: Any) -> Any:
    is_symbolic = isinstance(first, SYMBOLIC) or isinstance(second, SYMBOLIC)
    return (first // second, first % second) if is_symbolic else divmod(first, second)


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _converter(kind: type, symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], (Tensor, *SYMBOLIC)):
            return symbolic(_number(args[0]))
        return kind(*args, **kwargs)

    return convert


def _bool(value: Any = False) -> Any:
    condition = truth(value)
    return condition.item() if isinstance(condition, Tensor) else condition


def _len(value: Any) -> Any:
    if isinstance(value, Collected):
        return value.size()
    return value.size(0) if isinstance(value, Tensor) and value.dim() else len(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or issubclass(_type(value), kinds)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor):
        return torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else Tensor
    if len(args) == 1 and isinstance(args[0], Collected):
        return list
    return kind_of(args[0]) if len(args) == 1 else type(*args, **kwargs)


def _extreme(builtin: Callable[..., Any], replaces: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(best: Any, item: Any) -> Any:
        kinds = {kind_of(best), kind_of(item)}
        if kinds == {int}:
            return (torch.sym_max if builtin is max else torch.sym_min)(best, item)
        if kinds == {float} and any(isinstance(number, SYMBOLIC) for number in (best, item)):
            return active().symbols.apply(builtin, float, (best, item))
        return branches.branch(truth(replaces(item, best)), lambda: item, lambda: best)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return builtin(*args, **kwargs)
        items = list(args[0]) if len(args) == 1 else args
        if any(isinstance(item, (Tensor, *SYMBOLIC)) for item in items):
            return functools.reduce(better, items)
        return builtin(items)

    return extreme


def _any(items: Iterable[Any]) -> Any:
    if isinstance(items, Tensor) and items.dim() == 1:
        return _bool(items.any())
    found: Any = False
    for item in items:
        condition = _bool(item)
        if condition is True:
            return True
        found = found if condition is False else condition if found is False else found | condition
    return found


def _all(items: Iterable[Any]) -> Any:
    if isinstance(items, Tensor) and items.dim() == 1:
        return _bool(items.all())
    return negated(_any(negated(truth(item)) for item in items))


def _mathematical(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    kind = int if name in _INTEGER_MATH else bool if name in _BOOLEAN_MATH else float

    def apply(*args: Any) -> Any:
        numbers = tuple(map(_number, args))
        if any(isinstance(number, SYMBOLIC) for number in numbers) and all(isinstance(n, NUMBERS) for n in numbers):
            return active().symbols.apply(function, kind, numbers)
        return function(*numbers)

    return apply


def _volatile(function: Callable[..., Any]) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        if function is numpy.random.default_rng and (args or kwargs):
            return function(*args, **kwargs)
        raise active().refusal(
            f"{function.__name__}() would be called once, while compiling, and not on later calls",
            "Call it outside the compiled function, and pass in what it gives.",
        )

    return refuse


def _without_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The compiler chooses what to recompute."""
    options = inspect.signature(checkpoint).parameters
    return function(*args, **{key: value for key, value in kwargs.items() if key not in options})


def _cond(test: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any = ()) -> Any:
    return branches.branch(truth(test), lambda: then(*operands), lambda: otherwise(*operands))


@dataclass
class Text:
    """An f-string that is formatted when it is printed, with that call's values."""

    parts: tuple[Any, ...]

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else _formatted(*part) for part in self.parts)


def _formatted(value: Any, conversion: int, specification: str) -> str:
    converted = {"s": str, "r": repr, "a": ascii}[chr(conversion)](value) if conversion > 0 else value
    return format(converted, specification)


def _print(*args: Any, **kwargs: Any) -> None:
    session().defer(print, args, kwargs)


_SHARED_WITH_NUMPY = ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "prod")
_SETTINGS = (*(torch.get_num_threads, torch.get_float32_matmul_precision, torch.is_anomaly_enabled),)
_VOLATILE: list[Any] = [
    *(getattr(time, name + unit) for name in ("time", "perf_counter", "monotonic") for unit in ("", "_ns")),
    *(builtins.input, builtins.open, os.urandom, uuid.uuid4, numpy.random.default_rng),
    *(torch.random.fork_rng, torch.seed, torch.set_rng_state, torch.get_rng_state, torch.save, torch.load),
]

_REPLACEMENTS: dict[int, Any] = {
    id(function): _mathematical(function)
    for name, function in vars(math).items()
    if callable(function) and not name.startswith("_") and name not in _OTHER_MATH
} | {
    id(function): replacement
    for function, replacement in {
        builtins.int: _converter(int, torch.sym_int),
        builtins.float: _converter(float, torch.sym_float),
        builtins.bool: _bool,
        builtins.len: _len,
        builtins.isinstance: _isinstance,
        builtins.type: _type,
        builtins.max: _extreme(max, lambda item, best: item > best),
        builtins.min: _extreme(min, lambda item, best: item < best),
        builtins.any: _any,
        builtins.all: _all,
        builtins.divmod: _divmod,
        builtins.getattr: _with_own_attributes(getattr),
        builtins.hasattr: _with_own_attributes(hasattr),
        builtins.print: _print,
        **{getattr(numpy, name): _like_math(getattr(numpy, name), getattr(math, name)) for name in _SHARED_WITH_NUMPY},
        numpy.floor: _like_math(numpy.floor, lambda value: torch.sym_float(math.floor(value))),
        numpy.ceil: _like_math(numpy.ceil, lambda value: torch.sym_float(math.ceil(value))),
        **{function: _observed(function) for function in _SETTINGS},
        torch.is_inference_mode_enabled: lambda: session().was_in_inference_mode(),
        checkpoint: _without_checkpoint,
        torch.ops.higher_order.tag_activation_checkpoint: _without_checkpoint,
        torch.stack: joining(torch.stack),
        **{function: joining(function) for function in (torch.cat, torch.concat, torch.concatenate)},
        torch.vstack: stacking_rows,
        torch.manual_seed: generators.manual_seed,
        torch.cond: _cond,
        torch.ops.higher_order.cond: _cond,
        **{function: _volatile(function) for function in _VOLATILE},
        math.floor: lambda value: math.floor(_number(value)),
        math.ceil: lambda value: math.ceil(_number(value)),
        math.trunc: lambda value: math.trunc(_number(value)),
    }.items()
}
