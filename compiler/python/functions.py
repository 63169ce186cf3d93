"""The builtins that deal in objects, classes, variables and imports. `calls` says what a rule is."""

from __future__ import annotations

import builtins
import collections
import contextvars
import functools
import importlib
import logging
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from kcompile.python import outside, protocols
from kcompile.python.frames import Generator, machine
from kcompile.python.objects import own_method, result_of, special, type_of
from kcompile.python.outside import Handover, concrete, contents, lookup, observed
from kcompile.python.protocols import MISSING
from kcompile.python.session import UNSEEN, Tail, instead, session
from kcompile.python.stand_ins import Identity, Token
from kcompile.python.state import Holder
from kcompile.python.world import DELETED


def _getter(kind: Any, apply: Any) -> Callable[..., Any]:
    def get(getter: Any, owner: Any) -> Any:
        make, args = (
            observed(kind.__reduce__, (getter,), {}) if session().world.is_outer(getter) else getter.__reduce__()
        )
        if kind is not operator.methodcaller:
            return Tail(apply, (args, owner))
        return Tail(apply, (args[0], owner, *args[1:])) if make is kind else session().eagerly("methodcaller")

    return get


def _is_instance(value: Any, kinds: Any) -> bool:
    kind, kinds = type_of(value), Handover(keeps_symbols=False, wraps=False).plain(kinds)
    if kind is type(value) and not isinstance(value, Tensor):
        return isinstance(value, kinds)
    return issubclass(kind, kinds) or (isinstance(value, Tensor) and isinstance(value, kinds))


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        return type_of(args[0])
    return _made(type(concrete(args[0]), *map(contents, args[1:]), **kwargs))


def _made(kind: type) -> type:
    session().world.made[id(kind)] = kind
    return kind


def _build_class(body: FunctionType, name: str, *bases: Any, **options: Any) -> Any:
    """Its body runs as it is."""
    outside.guard_reads_of(body, is_own=True)
    return _made(builtins.__build_class__(body, name, *bases, **options))


def _id(value: Any) -> Any:
    session().world.distinguish(value := concrete(value))
    identity = Identity(id(value))
    identity.of = value
    return identity


def _load_global(namespace: dict[str, Any], name: str) -> Any:
    if (value := lookup(namespace, name)) is not DELETED:
        return value
    return protocols.load_global({}, name)


def _load_cell(cell: Any, name: str) -> Any:
    shadow = session().world.shadows.get(id(cell))
    if shadow is not None and not shadow.reads:
        shadow.rename(name)
    try:
        return result_of(special(cell, "cell_contents"))
    except (AttributeError, ValueError):
        if name in session().unbound:
            raise session().unbound[name] from None
    return protocols.load_cell(types.CellType(), name)


def _for_real(function: Any) -> Callable[..., Any]:
    """An import happens once: it is neither guarded nor traced."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        args = tuple(item if type(item) is dict else concrete(item) for item in args)
        with session().outside():
            return function(*args, **kwargs)

    return apply


def _eval(source: Any, namespace: Any = None, variables: Any = None) -> Any:
    if type(source := concrete(source)) is not str or namespace is None:
        session().eagerly("eval")
    variables = {name: value for name, value in contents(variables or {}).items() if name.isidentifier()}
    code = compile(f"lambda {', '.join(variables)}: ({source}\n)", "<string>", "eval").co_consts[0]
    return Tail(FunctionType(code, namespace), (), variables)


def _exception_info() -> tuple[Any, ...]:
    error = machine().handled()
    return (None, None, None) if error is None else (type(error), error, None)


def _holding(function: Any) -> Callable[..., Any]:
    """A function that keeps its arguments, or asks only for their classes."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _observing(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: observed(function, args, kwargs)


def _dereference(reference: Any) -> Any:
    return observed(weakref.ref.__call__, (reference,), {}) if session().world.is_outer(reference) else reference()


def _set_variable(variable: Any, value: Any) -> Token:
    tracing = session()
    if tracing.world.on_access:
        tracing.world.on_access()
    if all(holder.target is not tracing.tokens for holder in tracing.world.written):
        tracing.world.written.append(Holder(tracing.tokens))
    tracing.world.distinguish(variable)
    tracing.tokens.append(Token(variable, value))
    return tracing.tokens[-1]


def _reset_variable(variable: Any, token: Any) -> None:
    tokens = session().tokens
    if not (tokens and tokens[-1] is token and token.var is variable):
        session().eagerly("ContextVar.reset")
    tokens.pop()


def _get_variable(variable: Any, *default: Any) -> Any:
    for token in reversed(session().tokens):
        if token.var is variable:
            return token.value
    value = observed(contextvars.ContextVar.get, (variable, MISSING), {}, variable.name)
    return (
        value
        if value is not MISSING
        else default[0]
        if default
        else observed(contextvars.ContextVar.get, (variable,), {})
    )


def _hash(value: Any) -> Any:
    if method := own_method(value, "__hash__"):
        return Tail(method)
    return _id(value) if type_of(value).__hash__ in (object.__hash__, Tensor.__hash__) else UNSEEN


def _initialise(made: Any, *args: Any, **kwargs: Any) -> None:
    """A traced tensor is not of the class whose `__new__` has taken the arguments."""
    if not isinstance(made, Tensor):
        object.__init__(made, *args, **kwargs)


_HOLDING = (
    *(object.__new__, object.__init_subclass__, dict.__new__, list.__new__, set.__new__, callable),
    *(collections.OrderedDict.__new__, collections.deque.__new__, collections.defaultdict.__new__, super, slice),
    *(functools.partial, types.MethodType, types.SimpleNamespace, property, staticmethod, classmethod, weakref.ref),
    *(issubclass, types.CellType, BaseException.with_traceback, Generator.send, Generator.throw, Generator.close),
    Generator.__next__,
)
_IMPORTS = (protocols.import_module, builtins.__import__, importlib.import_module)

RULES: dict[Any, Callable[..., Any]] = {
    **{function: _holding(function) for function in _HOLDING},
    **{function: _for_real(function) for function in _IMPORTS},
    **{
        function: _observing(function)
        for function in (logging.getLogger, logging.Logger.isEnabledFor, threading.get_ident)
    },
    isinstance: _is_instance,
    type: _type,
    id: _id,
    hash: _hash,
    eval: _eval,
    builtins.__build_class__: _build_class,
    object.__init__: _initialise,
    type.__call__: instead(protocols.construct),
    functools.partial.__call__: instead(protocols.call_partial),
    functools.cached_property.__get__: instead(protocols.cached_attribute),
    operator.call: instead(protocols.call_function),
    operator.attrgetter.__call__: _getter(operator.attrgetter, protocols.get_attributes),
    operator.itemgetter.__call__: _getter(operator.itemgetter, protocols.get_items),
    operator.methodcaller.__call__: _getter(operator.methodcaller, protocols.call_named),
    weakref.ref.__call__: _dereference,
    contextvars.ContextVar.set: _set_variable,
    contextvars.ContextVar.reset: _reset_variable,
    contextvars.ContextVar.get: _get_variable,
    sys.exc_info: _exception_info,
    sys.exception: lambda: machine().handled(),
    protocols.load_global: _load_global,
    protocols.load_cell: _load_cell,
}
