"""Where scalar code meets the front end: being called, being guarded, and becoming a node of the traced graph."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, Line, message
from kcompile.kernels.source import keep
from kcompile.kernels.values import Refusal
from kcompile.options import Options
from kcompile.passes.pipeline import compiling
from kcompile.python.compiled import Compiled, checked
from kcompile.python.outside import guard_reads_of
from kcompile.python.session import session
from kcompile.trace import private, recorder
from kcompile.trace.graph import Generated, Meta, contiguous_strides, leaves, mapped
from kcompile.trace.overlap import span
from kcompile.trace.symbols import is_unbacked


def is_dynamic(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and not number.node.expr.is_number


def _settled(item: Any) -> Any:
    return int(item) if isinstance(item, torch.SymInt) and not is_dynamic(item) else item


class Lifted:
    """Inside a compiled function a call becomes a part of it. Anywhere else it is a compiled function itself."""

    __wrapped__: Any
    is_traced = True  # a library that is given one calls it through the interpreter

    def __init__(self, name: str, options: dict[str, Any], source: Any) -> None:
        """`source` is what the guards must watch: the user's functions."""
        self.__name__, self.options, self.__wrapped__ = name, options, source
        for function in leaves(source):
            if isinstance(function, FunctionType):
                keep(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        call.__name__ = call.__qualname__ = name
        if callable(source):
            call.__signature__ = inspect.signature(source)  # type: ignore[attr-defined]
        self._compiled = Compiled(call, checked(Options(**options)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.current() is None:
            return self._compiled(*args, **kwargs)
        with compiling():
            return self._specialising(args, kwargs)

    def _specialising(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A recursion or a comprehension needs constants, so what has become dynamic is made constant again for it."""
        given = list(leaves((args, kwargs)))
        tensors = [x for x in given if isinstance(x, Tensor)]
        # The leading sizes come last, as the likeliest to go on changing.
        numbers = [*given, *(size for x in tensors for size in x.shape[1:]), *(x.size(0) for x in tensors if x.dim())]
        for number in numbers:
            if is_dynamic(number) and not is_unbacked(number):
                with suppress(CompileError):
                    return self.traced(*args, **kwargs)
                int(number)
                args, kwargs = mapped(_settled, (args, kwargs))
        return self.traced(*args, **kwargs)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def as_compiled(self) -> Compiled:
        return self._compiled


class LiftedFunction(Lifted):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        function = function.__wrapped__ if isinstance(function, LiftedFunction) else function
        if not isinstance(function, FunctionType):
            raise TypeError(f"expected a Python function, not {type(function).__name__}")
        super().__init__(function.__name__, options, function)
        functools.update_wrapper(self, function, updated=())
        self.line = Line(function.__code__.co_filename, function.__code__.co_firstlineno)

    def __reduce__(self) -> Any:
        name = self.__wrapped__.__qualname__
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (type(self), (self.__wrapped__, self.options))

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = inspect.signature(self.__wrapped__, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        bound.apply_defaults()
        return bound


@contextmanager
def refusing_at(line: Line | None) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise CompileError(message(refusal.args[0], line, refusal.args[1:])) from None


def watched(function: FunctionType) -> CodeType:
    """The code of a function that is about to be interpreted. What that reads is guarded as if it had run."""
    if session():
        guard_reads_of(function)
    return function.__code__


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Moves 0-dim CPU tensors to the others, as eager does. Any other mix is left for the device check to refuse."""
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), None)
    return [x.to(device) if device and x.device.type == "cpu" and not x.dim() else x for x in tensors]


def may_overlap(first: Tensor, second: Tensor) -> bool:
    active = recorder.active()
    first, second = (private.physical(active.adopt(tensor)) for tensor in (first, second))
    if active.alias(first).storage is not active.alias(second).storage:
        return False
    with private.without_torch_function():
        a, b = first.storage_offset(), second.storage_offset()
        return bool(a < b + span(second)) and bool(b < a + span(first))


def generate(
    lower: Callable[..., Sequence[Any]],
    args: tuple[Any, ...],
    results: Sequence[tuple[torch.dtype, Sequence[Any]]],
    line: Line | None,
    may_raise: bool,
    again: Callable[..., Sequence[Tensor]] | None = None,
) -> list[Tensor]:
    """Adds a node whose IR `lower` builds, on the device of the tensors among `args`, and gives its results."""
    active = recorder.active()
    device = next((Meta.of(item).device for item in leaves(args) if isinstance(item, Tensor)), torch.device("cpu"))
    metas = [Meta(dtype, tuple(shape), contiguous_strides(shape), device) for dtype, shape in results]
    with active.at(line):
        node, tensors = active.emit_traced(Generated("scalar code", lower, again), args, {}, metas)
    if may_raise:
        active.scope.effects.append(node)
    return tensors
