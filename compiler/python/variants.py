"""The variants of a compiled function: choosing one, compiling another, and saying why that was needed."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kcompile import limits, progress
from kcompile.errors import CompileError, Line, RecompileWarning, message
from kcompile.options import Options
from kcompile.python import modes
from kcompile.python.capture import Captured, Request, capture, name_of
from kcompile.python.eager_regions import Pending, Raised
from kcompile.python.entries import Entry, entry_of
from kcompile.python.frames import resume
from kcompile.python.guards import Guards, Miss
from kcompile.python.history import History
from kcompile.python.session import Region, call, session
from kcompile.trace import private
from kcompile.trace.devices import Target
from kcompile.trace.intercept import LOCK
from kcompile.trace.recorder import current

__all__ = ["LOCK", "Record"]

_MISS = object()
_WARNING_AT = 5  # compilations
_RACES = 3  # times that a new variant may miss its own call, because another thread has changed what it read
_OPTION = "With fallback=True, the smallest call that cannot be compiled runs in eager."


class Record:
    """All that has been compiled for one function: its first segment, and those that follow its eager regions."""

    def __init__(self, function: Callable[..., Any], options: Options, history: History, variants: list[Entry]) -> None:
        self.name, self.options = name_of(function), options
        owner = getattr(function, "__self__", None)
        self.title = f"{type(owner).__name__}.{self.name}" if isinstance(owner, torch.nn.Module) else self.name
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.line = code and Line(code.co_filename, code.co_firstlineno)
        self.reasons: list[str] = []  # for each call that had to compile
        self.is_counted = False  # whether the call in progress is among them
        self._first = _Segment(self, function, history, variants)
        self._later: dict[Any, _Segment] = {}
        self._warned: set[Any] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that no variant has taken."""
        function = self._first.function
        if current() is not None:
            return call(function, *args, **kwargs) if session() else function(*args, **kwargs)
        if self._is_observed():
            return function(*args, **kwargs)
        try:
            return self._first.run(args, kwargs)
        finally:
            self.is_counted = False

    def _is_observed(self) -> bool:
        """A mode, `torch.export` and `torch.jit.trace` have to see each op, so they are given the original."""
        is_exported = torch.compiler.is_exporting() or private.is_jit_tracing()
        if not is_exported and (found := private.foreign_modes()):
            self.warn_once(
                f"{self.name} runs in eager while a {type(found[-1]).__name__} is on, which has to see each op"
            )
            return True
        return is_exported

    def finish(self, start: modes.Modes, step: Any) -> Any:
        """Runs the rest of a call. If a segment fails, the modes that earlier ones have changed are put back."""
        try:
            while type(step) is Pending:
                key, args = step.advance(self._warn_of)
                if key is None or private.function_modes() + private.dispatch_modes() and self._is_observed():
                    return resume(*args)
                if key not in self._later:
                    self._later.setdefault(key, _Segment(self, resume, History(self.options.dynamic), []))
                try:
                    step = self._later[key].run(args, {}, step)
                except BaseException as error:
                    try:
                        step.unwind(error, args)
                    finally:
                        modes.restore(start)
                    raise
            if type(step) is Raised:
                raise step.error
            return step
        finally:
            self.is_counted = False

    def count(self, reason: str) -> None:
        if not self.is_counted:
            self.reasons.append(reason)
        if not self.is_counted and len(self.reasons) == _WARNING_AT:
            details = [f"The latest reason: {reason}", "kcompile.recompilations(f) lists them all."]
            warnings.warn(
                message(f"{self.name} has been compiled {_WARNING_AT} times", None, details),
                RecompileWarning,
                stacklevel=6,
            )
        self.is_counted = True

    def _warn_of(self, region: Region) -> None:
        self.warn_once(message(f"this runs in eager: {region.reason}", region.line))

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=4)


class _Segment:
    def __init__(self, record: Record, function: Callable[..., Any], history: History, variants: list[Entry]) -> None:
        self.record, self.function, self.history, self.variants = record, function, history, variants
        self._guards: dict[Entry, Guards] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], pending: Pending | None = None) -> Any:
        for _ in range(_RACES):
            known = self.variants.copy()
            for variant in known:
                if (result := variant(args, kwargs, _MISS)) is not _MISS:
                    return result
            with LOCK:
                if any(variant not in known for variant in self.variants):  # another thread may have compiled it
                    continue
                if len(known) >= limits.VARIANTS and self.record.options.fallback:
                    self.record.warn_once(
                        f"{self._too_many(args, kwargs)}\n  Calls that would compile again run in eager."
                    )
                    break
                variant = self._compile(args, kwargs, pending)
            if (result := variant(args, kwargs, _MISS)) is not _MISS:
                return result
        else:
            details = [miss.text] if (miss := self._miss(args, kwargs)) else []
            raise CompileError(
                message("the function's arguments or globals changed while it was being compiled", None, details)
            )
        return self.function(*args, **kwargs)

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        """Why the variant that came nearest does not serve a call."""
        misses = [self._guards[variant].miss(args, kwargs) for variant in self.variants[:_WARNING_AT]]
        return max(filter(None, misses), key=lambda miss: (miss.progress, miss.is_about_sizes), default=None)

    def _located(self, miss: Miss) -> str:
        return f"{miss.text}, at {line}" if (line := miss.line or self.record.line) else miss.text

    def _too_many(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        details = [f"The latest reason: {self._located(miss)}"] if (miss := self._miss(args, kwargs)) else []
        advice = (
            "It must be a constant to the compiled function. Pass it in a tensor, or move its use out of the function."
        )
        return message(f"{self.record.name} has been compiled {limits.VARIANTS} times", None, [*details, advice])

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any], pending: Pending | None) -> Entry:
        record, options = self.record, self.record.options
        if private.forward_ad_level() >= 0:
            raise CompileError(message("forward-mode differentiation cannot pass through a compiled function"))
        if len(self.variants) >= limits.VARIANTS:
            raise CompileError(self._too_many(args, kwargs))
        if (miss := self._miss(args, kwargs)) and miss.is_about_sizes:
            self.history.note_miss_on_sizes()
        varying = dict(zip(map(id, pending.values), pending.site.varying, strict=True)) if pending else {}
        request = Request(record.name, self.function, args, kwargs, self.history, Target(options), varying)
        request = replace(request, modules=pending.site.modules) if pending else request
        reason = self._located(miss) if miss else "an op failed inside a `try`" if self._guards else "the first call"
        with progress.compilation(record.title, f"{reason}, after {pending.site.region.name}" if pending else reason):
            try:
                variant, captured = self._entry(capture(request), pending)
            except CompileError as error:
                if not options.fallback and not options.strict and _OPTION not in str(error):
                    error.args = (f"{error}\n  {_OPTION}",)
                if not options.fallback or options.strict:
                    raise
                variant, captured = self._entry(capture(request, str(error).partition("\n")[0]), pending)
        if captured.error is None:  # it holds the one exception
            if miss or self._guards or pending is None:
                record.count(reason)
            self._guards[variant] = captured.inputs.guards
            self.variants[:] = [variant, *self.variants]
        return variant

    def _entry(self, captured: Captured, pending: Pending | None) -> tuple[Entry, Captured]:
        def on_error() -> None:
            self.history.catches_errors = True
            self.variants[:] = [item for item in self.variants if item is not variant]

        finish = None if pending else functools.partial(self.record.finish, modes.current())
        return (variant := entry_of(captured, finish, on_error)), captured
