"""Formatting, printing, logging and warning. A string of traced values is made, and shown, after each run."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from kcompile.python import protocols
from kcompile.python.containers import listed
from kcompile.python.frames import machine
from kcompile.python.objects import own_method
from kcompile.python.outside import concrete, frozen, is_lazy
from kcompile.python.session import UNSEEN, Tail, call, session
from kcompile.python.stand_ins import STRINGS, Text
from kcompile.python.state import base_of
from kcompile.trace.recorder import active

_WARNED: dict[str, dict[Any, Any]] = {}  # for each file, the warnings that have been shown


def _text(function: Any, *names: str) -> Callable[..., Any]:
    """`names` are the methods that the function would look for."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        if args and names and (method := own_method(args[0], *names)):
            return Tail(method, (args[1:] or ("",)) if method.__func__.__name__ == "__format__" else ())
        if len(args) == 1 and type(args[0]) in STRINGS and function in (str, format):
            return args[0]
        return Text(function, frozen(args), frozen(kwargs)) if is_lazy((args, kwargs)) else UNSEEN

    return apply


def _join(separator: Any, items: Any) -> Any:
    text = Text(str.join, (separator, listed(items)), {})
    return text if is_lazy(text.args) else concrete(text)


def _shown(value: Any) -> Any:
    """An object describes itself now, while it is as the function has left it."""
    return call(str, value) if own_method(value, "__str__", "__repr__") and not base_of(type(value)) else frozen(value)


def _print(*args: Any, **kwargs: Any) -> None:
    stream = call(getattr, sys, "stdout") if kwargs.get("file") is None else kwargs["file"]
    if not session().world.is_outer(stream):  # the function may read what it has printed
        session().eagerly("print")
    session().defer(print, tuple(map(_shown, args)), kwargs | {"file": stream})


def _log(logger: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("exc_info") is True:
        kwargs = kwargs | {"exc_info": machine().handled()}
    session().defer(logging.Logger._log, (logger, *frozen(args)), frozen(kwargs))


def _warn(text: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **options: Any) -> None:
    line = active().line()
    place = (line.file, line.number) if line else ("<kcompile>", 0)
    registry = session().world.pinned(_WARNED.setdefault(place[0], {}), "the warnings so far").object
    session().defer(warnings.warn_explicit, (text, category or UserWarning, *place), {"registry": registry})


def _among_warnings(function: Any) -> Callable[..., None]:
    """What filters warnings keeps its place among them, unless the function could see its effect."""

    def apply(*args: Any, **kwargs: Any) -> None:
        first = concrete(args[0] if args else kwargs.get("action"))
        if first == "error" if type(first) is str else call(getattr, first, "_record", False):
            session().eagerly(function.__qualname__)
        session().defer(function, args, kwargs)

    return apply


_FILTERS = (
    warnings.catch_warnings.__enter__,
    warnings.catch_warnings.__exit__,
    warnings.simplefilter,
    warnings.filterwarnings,
)

RULES: dict[Any, Callable[..., Any]] = {
    **{function: _text(function) for function in (str.format, protocols.joined, ascii)},
    str: _text(str, "__str__", "__repr__"),
    repr: _text(repr, "__repr__"),
    format: _text(format, "__format__", "__str__", "__repr__"),
    **{function: _among_warnings(function) for function in _FILTERS},
    str.join: _join,
    print: _print,
    logging.Logger._log: _log,
    warnings.warn: _warn,
}
