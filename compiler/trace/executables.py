"""A graph on its way to a function that runs: imported, compiled and loaded, each when it is first needed."""

from __future__ import annotations

import contextlib
import marshal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kcompile import progress
from kcompile.errors import BackendUnavailable, CompileError, DeviceError, message
from kcompile.passes import pipeline
from kcompile.runtime import cache, compilation, loading
from kcompile.runtime.arguments import Checked, Run
from kcompile.runtime.compilation import Compilation
from kcompile.runtime.program import Function, Layout, Signature
from kcompile.trace import private
from kcompile.trace.devices import Placement
from kcompile.trace.fingerprint import Fingerprint, Opaque
from kcompile.trace.graph import Graph, Meta, Value
from kcompile.trace.importer import Imported
from kcompile.trace.intercept import LOCK
from kcompile.trace.recorder import Recorder
from kcompile.trace.symbols import Printer


class _UnavailableAndElsewhere(BackendUnavailable, DeviceError):
    """A call for a GPU on a machine that has none is wrong twice over."""

    __module__, __qualname__ = "kcompile", "BackendUnavailable"


class made_once:
    """`cached_property` under the compiler's lock. Python 3.11's has a lock of its own, and the two would deadlock."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __get__(self, owner: Any, kind: type) -> Any:
        with LOCK:
            if self._make.__name__ not in vars(owner):
                vars(owner)[self._make.__name__] = self._make(owner)
            return vars(owner)[self._make.__name__]


@dataclass(eq=False)
class Executable:
    name: str
    recorder: Recorder
    placement: Placement
    assumed: list[Any]  # the guards on symbols that the caller has checked
    graph: Graph
    results: Sequence[Meta | None]
    written: Sequence[Value] = ()
    layouts: Mapping[Value, Meta] = field(default_factory=dict)  # of the inputs that do not arrive as they were traced

    def imported(self) -> Imported:
        """A new module each time, since passes rewrite it."""
        with LOCK, pipeline.compiling(), progress.stage("importing"):
            return Imported(
                self.name, self.graph, self.results, self.written, self.layouts, self.recorder, self.placement
            )

    def compiled(self, imported: Imported) -> Compilation:
        return Compilation(imported.module, self.placement.backend, str(self.placement.device))

    def inspected(self) -> Compilation:
        """A compilation on which no pass has run yet. Checking `strict` runs them all, so it has one of its own."""
        if self.placement.strict:
            self._check_strict(self.compiled(self.imported()))
        return self.compiled(self.imported())

    def _check_strict(self, compiled: Compilation) -> None:
        if self.placement.strict and (calls := compiled.library_calls):
            line = next(iter(calls[0].lines), None)
            names = ", ".join(dict.fromkeys(call.name for call in calls))
            raise CompileError(message(f"strict=True, but {self.name} needs a library call: {names}", line))

    @made_once
    def run(self) -> Run:
        """The program. It trusts its arguments to be as they were traced."""
        with private.without_modes(), private.without_transforms(), pipeline.compiling():
            self._check_available()
            with progress.compilation(self.name, "its first use"):
                run, constants, errors = self._loaded()
        return loading.completed(run, constants, self._written_positions(), errors)

    def _loaded(self) -> tuple[Run, list[Any], dict[str, type[BaseException]]]:
        """From the disk cache if it is there, and without importing the graph if that has no effect but the module."""
        placement, seen = self.placement, Fingerprint(self.recorder.symbols)
        maker, facts, imported = compilation.maker(placement.backend), None, None
        if maker is None:
            imported = self.imported()
            self._check_strict(compiled := self.compiled(imported))
            return compiled.load(), imported.constants, imported.errors
        try:
            facts = seen.facts()
            content = facts + seen.of([self.name, self.graph, self.results, self.written, [*self.layouts.items()]])
        except Opaque:
            seen, imported = Fingerprint(self.recorder.symbols), self.imported()
            content = seen.of_ir(self.compiled(imported).source)
        key = cache.key("program", maker, str(placement.device), str(placement.strict), content)
        progress.note_lookup((entry := cache.load(key)) is not None)
        if entry is not None:
            stands_alone, lines, image = marshal.loads(entry)
            found = imported or (seen if stands_alone else self.imported())
            moved = dict(zip(lines, seen.lines, strict=True))
            return compilation.restored(image, placement.backend, moved), found.constants, found.errors
        stands_alone, imported = imported is None, imported or self.imported()
        stands_alone = stands_alone and seen.facts() == facts and seen.errors == imported.errors
        stands_alone = stands_alone and list(map(id, seen.constants)) == list(map(id, imported.constants))
        self._check_strict(compiled := self.compiled(imported))
        run = compiled.load()
        with contextlib.suppress(ValueError):  # an argument of a library call is no plain value
            cache.store(key, marshal.dumps((stands_alone, list(seen.lines), compiled.image())))
        return run, imported.constants, imported.errors

    def _check_available(self) -> None:
        try:
            self.placement.backend.check_available()
        except BackendUnavailable as unavailable:
            try:
                self.compiled(self.imported()).text("loops")
            except DeviceError as elsewhere:
                raise _UnavailableAndElsewhere(f"{unavailable}\nBesides, {elsewhere}") from None
            raise

    @made_once
    def checked(self) -> Run:
        """The program, for arguments that no guard has seen: cotangents, saved tensors, and batches."""
        return Checked(self.run, self._signature(self.assumed))

    def function(self, assumed: Sequence[Any]) -> Function:
        """All of it as data. The caller checks the `assumed` guards."""
        imported = self.imported()
        with private.on_real_tensors():
            constants = tuple(map(loading.constant_of, imported.constants))
        errors = {text: loading.names_of(kind) for text, kind in imported.errors.items()}
        return Function(self.compiled(imported).source, self._signature(assumed), constants, errors)

    def _written_positions(self) -> tuple[int, ...]:
        written = set(self.written)
        return tuple(at for at, item in enumerate(self.graph.inputs) if isinstance(item, Value) and item in written)

    def _signature(self, assumed: Sequence[Any]) -> Signature:
        symbols = self.recorder.symbols
        printer, known, written = Printer(symbols), set(assumed), set(self.written)

        def layout(meta: Meta) -> Layout:
            shape, strides = (tuple(map(printer.number, extents)) for extents in (meta.shape, meta.strides))
            return Layout(str(meta.dtype).removeprefix("torch."), str(self.placement.real(meta.device)), shape, strides)

        def argument(item: Any) -> Layout | str | None:
            if not isinstance(item, Value):
                return str(next(iter(item.node._expr.free_symbols)))
            meta = self.layouts.get(item, item.meta)
            gives_symbols = not all(isinstance(extent, int) for extent in (*meta.shape, *meta.strides))
            return layout(meta) if self.graph.uses(item) or item in written or gives_symbols else None

        return Signature(
            tuple(map(argument, self.graph.inputs)),
            tuple(None if meta is None else layout(meta) for meta in self.results),
            self._written_positions(),
            tuple(printer.doprint(condition) for condition in symbols.conditions() if condition not in known),
        )
