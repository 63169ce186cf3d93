"""Compiled functions and modules. Stored pickles name `Compiled` and `_compile_module` as parts of this module."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from kcompile import backend
from kcompile.options import Options
from kcompile.python.compiled import Compiled, checked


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


def _original_forward(module: CompiledModule) -> Any:
    return module.__wrapped__.forward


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
    options = checked(Options(target, arch, bool(strict), checks, bool(dynamic), bool(fallback)))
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
