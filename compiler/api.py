"""Compiled functions and modules. The compiler itself is imported at the first call, to keep `import` quick."""

from __future__ import annotations

import functools
import gc
import importlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from kcompile import backend
from kcompile.options import Options
from kcompile.python.history import History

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


def _hide_from_dynamo(function: Any) -> None:
    """Under an outer `torch.compile`, the call is a graph break, and nothing below it is traced."""
    frames: Any = torch._C._dynamo.eval_frame
    function._torchdynamo_disable = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _call_original(compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    return compiled.__wrapped__(*args, **kwargs)


def _original_forward(module: CompiledModule) -> Any:
    return module.__wrapped__.forward


_hide_from_dynamo(Compiled.__call__)
vars(Compiled.__call__)["traced_as"] = _call_original  # inside another compiled function, it is a part of that


class CompiledModule:
    """The first base of a compiled module's class. It shares its attributes with the module, so both stay one."""

    __slots__ = ()
    __wrapped__: torch.nn.Module
    _compiled_forward: Compiled

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A module that makes another of its class, as a `Sequential` does when it is sliced, gets a plain one."""
        return cls.__bases__[1](*args, **kwargs)

    @property
    def forward(self) -> Compiled:
        compiled, forward = self._compiled_forward, self.__wrapped__.forward
        if forward != compiled.__wrapped__:  # it has been replaced, on the module or on its class
            object.__setattr__(self, "_compiled_forward", compiled := Compiled(forward, compiled.options))
        return compiled

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        vars(self)["forward"] = function

    def __prepare_scriptable__(self) -> Any:
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _compile_module, (self.__wrapped__, self._compiled_forward.options)


vars(vars(CompiledModule)["forward"].fget)["traced_as"] = _original_forward


def _compile_module(module: torch.nn.Module, options: Options) -> Any:
    kind: Any = type(module)
    members = {"__slots__": ("__wrapped__", "_compiled_forward"), "__module__": __name__}
    compiled: Any = object.__new__(type(kind)(kind.__name__, (CompiledModule, kind), members))
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, "__wrapped__", module)
    object.__setattr__(compiled, "_compiled_forward", Compiled(module.forward, options))
    return compiled


def compile(
    function: Any = None,
    /,
    *,
    target: str | None = None,
    arch: str | None = None,
    strict: bool = False,
    checks: str = "call",
    dynamic: bool = False,
    fallback: bool = False,
) -> Any:
    """Compiles a function, a method or an `nn.Module`. Without one, gives a decorator with these options.

    target: "cpu", "cuda", "cuda-sim" or a plug-in's name. With None, each call follows its tensors.
    arch:   the GPU architecture, such as "sm_90". The default is the device's, or else "sm_80".
    strict: refuse to compile a function that needs a library call.
    checks: when errors from a GPU are raised: by this "call", "deferred" to a later one, or in "sync" with each launch.
    dynamic:  take the arguments' sizes to change from the first call on, which saves a compilation.
    fallback: run the smallest call that cannot be compiled in eager, with a warning.
    """
    options = Options(target, arch, bool(strict), checks, bool(dynamic), bool(fallback))
    if target is not None:
        backend.find(target, arch=arch, checks=checks)
    if function is None:
        return functools.partial(compile, **vars(options))
    if isinstance(function, (Compiled, CompiledModule)):
        function = function.__wrapped__
    if not callable(function):
        raise TypeError(f"kcompile.compile takes a function or a module, not {type(function).__name__}")
    return _compile_module(function, options) if isinstance(function, torch.nn.Module) else Compiled(function, options)


def unwrapped(function: Any) -> tuple[Compiled, tuple[Any, ...]]:
    """The `Compiled` behind what the user holds, and the `self` that it is bound to, if any."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if isinstance(function, MethodType) and isinstance(function.__func__, Compiled):
        return function.__func__, (function.__self__,)
    if isinstance(function, Compiled):
        return function, ()
    if hasattr(function, "as_compiled"):
        return function.as_compiled(), ()
    if not callable(function):
        raise TypeError(f"expected a compiled function, not {type(function).__name__}")
    return Compiled(function, Options()), ()


def compilations(function: Any) -> int:
    """How many times the function has been compiled."""
    record = unwrapped(function)[0].record
    return len(record.reasons) if record else 0


def recompilations(function: Any) -> list[str]:
    """For each compilation after the first, what had changed, and where the function reads it."""
    record = unwrapped(function)[0].record
    return record.reasons[1:] if record else []


def check() -> None:
    """Waits for the GPU, and raises any error that `checks="deferred"` has put off."""
    backend.check_pending()
