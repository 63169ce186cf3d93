"""A compiled function. The compiler itself is imported at the first call, to keep `import` quick."""

from __future__ import annotations

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from kcompile import backend
from kcompile.options import Options
from kcompile.python.history import History
from kcompile.runtime.private import hide_from_dynamo

_MISS = object()


@functools.cache
def front_end() -> Any:
    """Imports the compiler. Collecting garbage meanwhile finds none, and takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module("kcompile.python.variants")
    finally:
        if was_enabled:
            gc.enable()


def checked(options: Options) -> Options:
    """Raises at once if the target or its architecture is unknown."""
    if options.target is not None:
        backend.find(options.target, arch=options.arch, checks=options.checks)
    return options


class Compiled:
    """A function with its variants: one for each kind of call that it has seen."""

    __slots__ = ("options", "variants", "history", "record", "__dict__", "__weakref__")
    __wrapped__: Callable[..., Any]
    is_traced = True

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self.variants: list[Callable[..., Any]] = []
        self.history = History(options.dynamic)
        self.record: Any = None  # of its compilations, from the first on

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for variant in self.variants:
            result = variant(args, kwargs, _MISS)
            if result is not _MISS:
                return result
        compiler = front_end()
        with compiler.LOCK:
            self.record = self.record or compiler.Record(self.__wrapped__, self.options, self.history, self.variants)
        return self.record.call(args, kwargs)

    @property
    def __code__(self) -> Any:
        """`torch.export` asks a module's `forward` for it."""
        return self.__wrapped__.__code__

    def __prepare_scriptable__(self) -> Any:
        """`torch.jit.script` takes the original."""
        return self.__wrapped__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, as functions are. Compiled code is never pickled."""
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self.__wrapped__, self.options))

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


def _call_original(compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    return compiled.__wrapped__(*args, **kwargs)


hide_from_dynamo(Compiled.__call__)
vars(Compiled.__call__)["traced_as"] = _call_original  # inside another compiled function, it is a part of that
