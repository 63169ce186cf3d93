"""A graph on its way to a function that runs: imported, compiled and loaded, each when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kcompile.errors import BackendUnavailable, CompileError, DeviceError, Error, message
from kcompile.passes import pipeline
from kcompile.runtime.compilation import Compilation
from kcompile.trace import private
from kcompile.trace.generated import Source, tuple_of
from kcompile.trace.graph import Graph, Meta, Value
from kcompile.trace.importer import Imported
from kcompile.trace.intercept import LOCK
from kcompile.trace.symbols import Printer

if TYPE_CHECKING:
    from kcompile.trace.stages import Stage

Run = Callable[..., tuple[Any, ...]]


class _UnavailableAndElsewhere(BackendUnavailable, DeviceError):
    """A call for a GPU on a machine that has none is wrong twice over."""

    __module__, __qualname__ = "kcompile", "BackendUnavailable"


class _made_once:
    """`cached_property` under the compiler's lock. Python 3.11's has a lock of its own, and the two would deadlock."""

    def __init__(self, make: Callable[[Any], Run]) -> None:
        self._make = make

    def __get__(self, owner: Any, kind: type) -> Run:
        with LOCK:
            if self._make.__name__ not in vars(owner):
                vars(owner)[self._make.__name__] = self._make(owner)
            return vars(owner)[self._make.__name__]


class Executable:
    def __init__(
        self,
        stage: Stage,
        name: str,
        graph: Graph,
        results: Sequence[Meta | None],
        written: Sequence[Value] = (),
        layouts: Mapping[Value, Meta] | None = None,
    ) -> None:
        """`layouts` gives the strides of the inputs that do not arrive as they were traced."""
        self.stage, self.name, self.graph, self.results = stage, name, graph, results
        self.written, self.layouts = written, layouts or {}

    def imported(self) -> Imported:
        """A new module each time, since passes rewrite it."""
        stage = self.stage
        with LOCK, pipeline.compiling():
            return Imported(
                self.name, self.graph, self.results, self.written, self.layouts, stage.recorder, stage.placement
            )

    def compiled(self, imported: Imported) -> Compilation:
        placement = self.stage.placement
        return Compilation(imported.module, placement.backend, str(placement.device))

    def inspected(self) -> Compilation:
        """A compilation on which no pass has run yet. Checking `strict` runs them all, so it has one of its own."""
        if self.stage.placement.strict:
            self._check_strict(self.compiled(self.imported()))
        return self.compiled(self.imported())

    def _check_strict(self, compilation: Compilation) -> None:
        if self.stage.placement.strict and (calls := compilation.library_calls):
            line = next(iter(calls[0].lines), None)
            names = ", ".join(dict.fromkeys(call.name for call in calls))
            raise CompileError(message(f"strict=True, but {self.name} needs a library call: {names}", line))

    @_made_once
    def run(self) -> Run:
        """The program. It trusts its arguments to be as they were traced."""
        with private.without_modes(), private.without_transforms():
            imported = self.imported()
            self._check_available(imported)
            self._check_strict(compilation := self.compiled(imported))
            run = compilation.load()
        if imported.constants:
            run = _with_constants(run, imported.constants)
        return _with_own_errors(run, imported.errors) if imported.errors else run

    def _check_available(self, imported: Imported) -> None:
        try:
            self.stage.placement.backend.check_available()
        except BackendUnavailable as unavailable:
            try:
                self.compiled(imported).text("loops")
            except DeviceError as elsewhere:
                raise _UnavailableAndElsewhere(f"{unavailable}\nBesides, {elsewhere}") from None
            raise

    @_made_once
    def checked(self) -> Run:
        """The program, for arguments that no guard has seen: cotangents, saved tensors, and batches."""
        run, source = self.run, Source()
        symbols = self.stage.recorder.symbols
        printer, lines = Printer(symbols), []
        names = [f"a{position}" for position in range(len(self.graph.inputs))]
        for name, item in zip(names, self.graph.inputs, strict=True):
            if not isinstance(item, Value):
                lines.append(f"{next(iter(item.node._expr.free_symbols))} = {name}")
        for condition in symbols.conditions():
            if condition not in self.stage.assumed:
                lines.append(f"if not ({printer.doprint(condition)}): {source.constant(_outside_assumptions)}()")
        for name, item in zip(names, self.graph.inputs, strict=True):
            if isinstance(item, Value) and self.graph.uses(item):
                meta = self.layouts.get(item, item.meta)
                shape, strides = (tuple_of(map(printer.number, part)) for part in (meta.shape, meta.strides))
                dtype, device = source.constant(meta.dtype), source.constant(self.stage.placement.real(meta.device))
                lines.append(f"{name} = {source.constant(_conformed)}({name}, {shape}, {strides}, {dtype}, {device})")
        return source.function(", ".join(names), [*lines, f"return {source.constant(run)}({', '.join(names)})"])


def _conformed(
    tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if tensor.device != device:
        raise DeviceError(message(f"a tensor of the backward pass is on {tensor.device}, and was on {device}"))
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise Error(message(f"a {dtype} tensor of shape {list(shape)} has changed since the forward pass"))
    if tensor.stride() == strides and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()):
        return tensor
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[once].copy_(tensor[once])
    return result


def _outside_assumptions() -> None:
    raise CompileError(
        message(
            "this backward pass was compiled for other sizes, and holds only for those",
            details=["Compile the function anew for these sizes."],
        )
    )


def _with_constants(run: Run, constants: list[Tensor]) -> Run:
    return lambda *arguments: run(*arguments, *constants)


def _with_own_errors(run: Run, errors: dict[str, type[BaseException]]) -> Run:
    """A `raise` in the user's code keeps its type."""

    def run_and_retype(*arguments: Any) -> tuple[Any, ...]:
        try:
            return run(*arguments)
        except Error as error:
            kind = next((kind for text, kind in errors.items() if str(error).startswith(text)), None)
            if kind is None:
                raise
            own = kind.__new__(kind)
            own.args = error.args
            raise own from None

    return run_and_retype
