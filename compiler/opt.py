"""`kcompile-opt`: runs any of the compiler's passes, or a backend's, on a .mlir file."""

from __future__ import annotations

import functools
import sys

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from kcompile import backend, errors
from kcompile.passes import pipeline


class _Opt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        self.ctx = pipeline.context().clone()

    def register_all_passes(self) -> None:
        found: list[type[ModulePass]] = list(pipeline.PASSES)
        for name in backend.names():
            try:
                found += backend.backend_class(name).passes()
            except errors.BackendUnavailable as error:
                print(f"kcompile-opt: {error}", file=sys.stderr)
        for step in found:
            self.register_pass(step.name, functools.partial(lambda step: step, step))

    def apply_passes(self, prog: ModuleOp) -> None:
        try:
            super().apply_passes(prog)
        except errors.Error as error:
            raise DiagnosticException(f"{type(error).__name__}: {error}") from error


def main() -> int:
    try:
        with pipeline.compiling():
            _Opt(description="Runs kcompile's passes on its IR.").run()
    except (DiagnosticException, ParseError, OSError, ValueError) as error:
        print("\n".join([*getattr(error, "__notes__", ()), str(error)]), file=sys.stderr)
        return 1
    return 0
