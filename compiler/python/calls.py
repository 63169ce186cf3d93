"""Deciding what a call is: Python to interpret, a function with a rule, an op, a pure function, or an eager region.

A rule takes a function's arguments. It gives the result, or a `Tail` for the interpreter to go on with, or `UNSEEN`.
Code that cannot be seen runs while tracing only if it is known to depend on nothing but its arguments.
"""

from __future__ import annotations

import builtins
import collections
import datetime
import functools
import operator
import os
import pathlib
import random
import re
import sys
import threading
import time
import types
import uuid
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import Tensor

from kcompile.python import (
    containers,
    functions,
    iteration,
    lists,
    modes,
    objects,
    operators,
    outside,
    protocols,
    texts,
    torch_functions,
)
from kcompile.python.collecting import Appender, Collected
from kcompile.python.frames import Default, Frame, Generator, binder, machine, resume
from kcompile.python.layout import layout_of
from kcompile.python.outside import ATOMS, Handover, is_changing, is_followed, namespace_of, observed
from kcompile.python.session import UNSEEN, Region, Tail, Why, call, session
from kcompile.python.state import IS_IMMUTABLE, attributes_of
from kcompile.trace import private
from kcompile.trace.user_code import Author, author_of, is_installed, is_opaque
from kcompile.trees import leaves

_TABLES = (objects, operators, iteration, texts, functions, torch_functions)
_RULES = {resume: resume} | {function: rule for table in _TABLES for function, rule in table.RULES.items()}
_HASHED_BY_IDENTITY = (FunctionType, BuiltinFunctionType, type, numpy.ufunc, type(numpy.sum), *objects.METHODS)
_CACHED = type(functools.lru_cache(print))
_IS_GENERATOR, _IS_ASYNCHRONOUS = 0x20, 0x380  # flags of code

_PURE = {
    *"builtins math cmath operator itertools functools collections heapq bisect struct re sre string json".split(),
    *"numpy sympy mpmath decimal fractions statistics unicodedata hashlib codecs datetime weakref random".split(),
    *"enum typing abc inspect types dataclasses contextvars textwrap kcompile numbers array copyreg".split(),
}
_ON_FILES = re.compile(r"load|save|dump$|(from|to)file|genfromtxt|memmap|exec$")  # the exceptions in those packages
_ABOUT_CLASSES = {"typing", "abc"}  # they look into no object
_ONLY_LOOK = {"builtins", "operator", "inspect", "dataclasses", "types", "kcompile", "copyreg"}
_ALSO_PURE = {sys.intern, sys.getsizeof, os.fspath, threading.Lock, type(threading.RLock()), threading.local}
# Python that works with other threads or processes, which would not see what the trace stores. A few only ask.
_CONCURRENT = {"threading", "concurrent", "multiprocessing", "queue", "subprocess", "asyncio", "socket"}
_ASKING = {"is_set", "current_thread", "main_thread", "name", "ident", "RLock"}
_OF_THEIR_OBJECT = {type(threading.Lock()).locked}  # they only read it
_RANDOM = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_VOLATILE = {
    *(getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")),
    *(builtins.input, builtins.open, os.urandom, uuid.uuid4, torch.seed, torch.save, torch.load),
    *(datetime.datetime.now, datetime.datetime.utcnow, datetime.date.today, datetime.datetime.today, sys._getframe),
    *(
        getattr(pathlib.Path, name)
        for name in ("open", "read_text", "read_bytes", "write_text", "write_bytes", "exists")
    ),
}
_UNSEEDED = {numpy.random.default_rng, numpy.random.RandomState, random.Random}
_SETTING = re.compile(
    r"(get|is|are|has|current)_(?!default_device|overridable|testing|ignored)|device_count|\w+_enabled"
)
_SETTER = re.compile(r"_?(set|use|enable)_")
_OF_THE_TRACE = re.compile(r"grad_enabled|enable_grad|autocast|default_dtype")  # `modes` guards and repeats these
_ON_ATOMS = {function for function in operators.RULES if function not in (operator.is_, operator.is_not)}


def callee(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call, or the `Frame` that will give it."""
    if (
        type(function) is BuiltinFunctionType
        and function in _ON_ATOMS
        and all(type(x) in ATOMS for x in args)
        and not kwargs
    ):
        return function(*args)
    while type(result := _step(function, args, kwargs)) is Tail:
        function, args, kwargs = result.function, result.args, result.kwargs
    return result


def _step(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind, tracing = type(function), session()
    if kind is MethodType:
        return Tail(function.__func__, (function.__self__, *args), kwargs)
    if tracing.rows:
        lists.check_call(function, args)
    is_known = issubclass(kind, _HASHED_BY_IDENTITY) or is_opaque(function) and kind.__hash__ is not None
    if is_known and (rule := _RULES.get(function)) is not None:
        if (result := rule(*args, **kwargs)) is not UNSEEN:
            return result
    if is_known and (
        function in _VOLATILE or function in _UNSEEDED and all(x is None for x in (*args, *kwargs.values()))
    ):
        _refuse_volatile(function)
    if kind is FunctionType:
        return _function(function, args, kwargs)
    if issubclass(kind, type):
        return _construction(function, args, kwargs)
    if kind is _CACHED:
        return _cached(function, args, kwargs)
    if kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
        return torch_functions.scripted(function, args, kwargs)
    if (
        kind is BuiltinFunctionType
        and function.__name__ == "apply"
        and type(function.__self__) is type(torch.autograd.Function)
    ):
        return Tail(torch_functions.apply_function, (function.__self__, *args), kwargs)
    if kind in objects.METHODS and function.__objclass__ in containers.OWNERS and args:
        if type(args[0]) in (Appender, Collected):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        return containers.method(function, *args, **kwargs)
    if (
        kind in (BuiltinFunctionType, *objects.METHODS)
        or is_opaque(function)
        and not hasattr(kind.__call__, "traced_as")
    ):
        if (shadow := tracing.world.shadows.get(id(function))) is not None:
            tracing.world.pin(shadow)
        return _unseen(function, args, kwargs)
    method = objects.result_of(objects.special(function, "__call__"))
    if method is None:
        raise TypeError(f"'{objects.type_of(function).__name__}' object is not callable")
    if type(getattr(method, "__func__", None)) is types.WrapperDescriptorType and method.__func__ not in _RULES:
        return _unseen(function, args, kwargs)
    return Tail(method, args, kwargs)


def _function(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tracing, file = session(), function.__code__.co_filename
    if id(function) in tracing.callbacks:
        return Tail(tracing.callbacks[id(function)][1], args, kwargs)
    if function is torch_functions.apply_function or function is private.FUNCTION_APPLY:
        return torch_functions.apply_function(*args, **kwargs)
    if (author := author_of(file)) is Author.MACHINERY and (twin := vars(function).get("traced_as")) is not None:
        return _frame(twin, args, kwargs)
    if author is Author.MACHINERY and (inner := torch_functions.unwrapped(function)) is not None:
        return Tail(inner, args, kwargs)
    if private.is_distributed(function):
        return (
            observed(function, args, kwargs)
            if _SETTING.match(function.__name__)
            else tracing.eagerly(function.__qualname__)
        )
    if (
        author is Author.LIBRARY
        and str(function.__module__).partition(".")[0] in _CONCURRENT
        and function.__name__ not in _ASKING
    ):
        tracing.eagerly(function.__qualname__)
    if function is collections.namedtuple:
        return _unseen(function, args, kwargs)
    values = [*args, *kwargs.values()]
    if (
        author is Author.USER
        and is_installed(file)
        and any(isinstance(item, numpy.ndarray) and is_changing(item) for item in values)
    ):
        tracing.eagerly(function.__name__)
    if author is not Author.MACHINERY or function is torch.nn.functional.gaussian_nll_loss:
        return _frame(function, args, kwargs)
    is_torch = (function.__module__ or "").startswith("torch") and not private.takes_tensors_unannounced(function)
    if is_torch and any(map(_has_state, values)) or function.__closure__ and is_followed(function):
        return _frame(function, args, kwargs)
    return _unseen(function, args, kwargs)


def _has_state(value: Any) -> bool:
    """Whether torch's own Python has to be followed into this argument, which it may read, change or call."""
    is_object = session().world.is_outer(value) and attributes_of(value) is not None and not is_opaque(value)
    return isinstance(value, torch.nn.Module) or is_object and not isinstance(value, (Tensor, FunctionType, type, dict))


def _frame(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Frame | Generator:
    tracing, code = session(), function.__code__
    if (shadow := tracing.world.shadows.get(id(function))) is not None:
        condition = f"{shadow.place.expression}.__code__ is {tracing.world.guards.constant(code)}"
        tracing.world.guards.expect(condition, f"the code of {shadow.place.path} changed")
    if code.co_flags & _IS_ASYNCHRONOUS:
        raise tracing.recorder.refusal(f"{function.__name__} is asynchronous, which cannot be compiled")
    variables = binder(code, len(function.__defaults__ or ()), tuple(function.__kwdefaults__ or ()))(*args, **kwargs)
    for name, value in variables.items():
        if type(value) is Default:
            defaults = call(getattr, function, "__defaults__" if type(value.key) is int else "__kwdefaults__")
            variables[name] = defaults[value.key] if type(value.key) is int else outside.lookup(defaults, value.key)
    if code.co_freevars:
        variables.update(zip(code.co_freevars, call(getattr, function, "__closure__"), strict=True))
    frame = Frame(layout_of(code), namespace_of(function), variables)
    if not code.co_flags & _IS_GENERATOR:
        return frame
    region = Region(Why.EXACT, function.__name__, tracing.recorder.line(), tuple(tracing.sites))
    tracing.generators.append((Generator(frame, scope=tracing.recorder.scope), region))
    return tracing.generators[-1][0]


def _construction(kind: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if type(method := objects.in_class(type(kind), "__call__")) is FunctionType:
        return Tail(method, (kind, *args), kwargs)
    if issubclass(kind, (torch.nn.Module, torch.nn.Parameter)):
        session().constructions.setdefault(session().sites[-1] if session().sites else 0, kind.__name__)
    parts = [objects.in_class(kind, name) for name in ("__new__", "__init__")]
    written = [part for part in (getattr(item, "__func__", item) for item in parts) if type(part) is FunctionType]
    if (
        type(getattr(kind, "__del__", None)) is FunctionType
        and author_of(kind.__del__.__code__.co_filename) is Author.USER
    ):
        session().eagerly(kind.__name__)
    if issubclass(kind, BaseException):
        return Tail(protocols.construct, (kind, *args), kwargs) if written else kind(*args, **kwargs)
    is_native = author_of(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<frozen>") is Author.MACHINERY
    if is_native and not any(map(_has_state, args)) or not written and kind.__flags__ & IS_IMMUTABLE:
        return _unseen(kind, args, kwargs)
    return Tail(protocols.construct, (kind, *args), kwargs)


def _cached(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A cache must not keep traced values. With none among its keys it is used for real, here and by the guard."""
    tracing, keys = (
        session(),
        [outside.concrete(key) if objects.type_of(key) is str else key for key in leaves((args, kwargs))],
    )
    if (shadow := tracing.world.shadows.get(id(function))) is not None:
        tracing.world.pin(shadow)
    is_here = torch.cuda.is_available() or all(key.type == "cpu" for key in keys if isinstance(key, torch.device))
    is_real = all(
        type(key) in ATOMS or tracing.world.shadow(key) or is_opaque(key) and not outside.is_lazy(key) for key in keys
    )
    if is_here and is_real and shadow is not None and function.cache_parameters()["maxsize"] != 0:
        return observed(function, args, kwargs)
    drawn = tracing.recorder.draws
    result = call(call(getattr, function, "__wrapped__"), *args, **kwargs)
    if drawn != tracing.recorder.draws:
        raise tracing.recorder.refusal(
            f"{function.__name__} would draw new random numbers, where its cache keeps the first"
        )
    return result


def _refuse_volatile(function: Any) -> None:
    raise session().recorder.refusal(
        f"{function.__name__}() would be called once, while compiling, and not on later calls",
        "Call it outside the compiled function, and pass in what it gives.",
    )


def _package(function: Any, args: Sequence[Any]) -> str:
    if hasattr(type(function), "is_traced"):
        return "kcompile"
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or getattr(owner, "__module__", None) or type(function).__module__
    if module == "builtins" and type(owner).__name__ in ("PyCapsule", "pybind11_detail_function_record_v1") and args:
        module = type(args[0]).__module__
    return str(module).partition(".")[0].lstrip("_")


def _unseen(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tracing, package = session(), _package(function, args)
    name, first = str(getattr(function, "__name__", type(function).__name__)), args[0] if args else None
    values = [*args, *kwargs.values()]
    if (
        type(first) in (Collected, Appender)
        and type(function) is FunctionType
        and package in ("kcompile", "collections")
    ):
        return function(*args, **kwargs)
    if isinstance(first, BaseException) and name in ("__init__", "add_note"):
        return function(*args, **kwargs)
    if name == "__new__" and package == "builtins" and not issubclass(args[0], (int, float, str, bytes, frozenset)):
        return function(*args, **kwargs)  # it leaves the arguments to `__init__`
    if package in _ABOUT_CLASSES:
        return function(*(outside.concrete(x) if objects.type_of(x) is str else x for x in args), **kwargs)
    if (
        any(isinstance(item, _RANDOM) and tracing.world.is_outer(item) for item in values)
        or name == "seed"
        and not isinstance(first, _RANDOM)
    ):
        if tracing.is_resumed:  # the function may have made it itself, before the region
            tracing.eagerly(name)
        raise tracing.recorder.refusal(
            "the function draws from Python's or NumPy's random numbers, which would be drawn only once",
            "Use torch's random ops, or draw outside and pass the result in.",
        )
    if (
        tracing.world.is_outer(first)
        and not isinstance(first, (Tensor, type, BaseException, int, float, str))
        and _is_method(function, first)
    ):
        return _on_outer_object(function, name, args, kwargs)
    if name == "at" and any(map(tracing.world.is_outer, values)):  # a ufunc's, which writes even to a read-only array
        tracing.eagerly(name)
    if package == "torch" or any(isinstance(item, Tensor) for item in values) and package in ("operator", "builtins"):
        return _of_torch(function, name, args, kwargs)
    if (
        package not in _PURE
        and not any(function is item for item in _ALSO_PURE)
        or _ON_FILES.match(name)
        and name != "loads"
    ):
        tracing.eagerly(name)
    keeps_symbols = package in ("kcompile", "operator") and not any(
        isinstance(item, (numpy.ndarray, numpy.generic)) for item in values
    )
    return Handover(keeps_symbols, wraps=package not in _ONLY_LOOK).call(function, args, kwargs)


def _is_method(function: Any, owner: Any) -> bool:
    """Whether it is one written in C."""
    found = getattr(type(owner), getattr(function, "__name__", ""), None)
    return type(function) is not FunctionType and (found is function or getattr(found, "__func__", None) is function)


def _on_outer_object(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    owner = args[0]
    if isinstance(owner, torch.ScriptModule) and name == "getattr":
        return torch_functions.script_attribute(*args)
    if function in _OF_THEIR_OBJECT or isinstance(owner, torch.ScriptModule) and name != "setattr":
        return observed(function, args, kwargs)
    if function.__objclass__ is object if hasattr(function, "__objclass__") else False:
        return Handover(keeps_symbols=False, wraps=False).call(function, args, kwargs)
    if isinstance(owner, numpy.ndarray) and name != "__setitem__":
        is_view = name in ("__len__", "__getitem__") and all(type(item) in (int, slice) for item in leaves(args[1:]))
        if is_view and not any(item.entry.storage.writes for item in session().inputs.lifted):
            if name == "__len__" or all(type(item) is int for item in leaves(args[1:])):
                return observed(
                    function, args, kwargs, f"{session().world.shadows[id(owner)].place.path}{list(args[1:])}"
                )
        return Handover(keeps_symbols=False, wraps=False).call(function, args, kwargs)
    return session().eagerly(f"{type(owner).__name__}.{name}")


def _of_torch(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tracing = session()
    module, values = str(getattr(function, "__module__", "")), (*args, *kwargs.values())
    if not _OF_THE_TRACE.search(name) and all(objects.type_of(item) in ATOMS for item in values):
        is_flag = name.startswith("_get_") and any("backends" in frame.layout.file for frame in machine().frames[-1:])
        if is_flag or _SETTING.match(name):
            return observed(function, args, kwargs)
        if _SETTER.match(name) or module.startswith("torch.cuda") and ".amp" not in module:
            tracing.eagerly(name)
    if torch.is_grad_enabled() and (backward := private.backward_of(function)) and not outside.is_stateless(backward):
        tracing.eagerly(str(function))
    result = torch_functions.run(function, args, kwargs)
    if name == "__enter__" and not isinstance(args[0], modes.MANAGERS):
        tracing.entered.append(args[0])
    elif name == "__exit__":
        tracing.entered[:] = [item for item in tracing.entered if item is not args[0]]
    return result
