"""A compiler for Python functions over torch tensors."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("kcompile does not run on Windows. Use Linux, for example in WSL 2.")

from kcompile.backend import register_backend
from kcompile.errors import (
    BackendUnavailable,
    BoundsError,
    CompileError,
    DeviceError,
    Error,
    LaunchError,
    RecompileWarning,
)
from kcompile.specs import spec

if TYPE_CHECKING:
    from kcompile.api import check, compilations, compile, recompilations
    from kcompile.exports.loading import load
    from kcompile.exports.writing import export
    from kcompile.inspection import emit, explain
    from kcompile.kernels.elementwise import elementwise
    from kcompile.kernels.expressions import prange
    from kcompile.kernels.indexed import indexed
    from kcompile.kernels.kernel import kernel
    from kcompile.profiling.measuring import profile

# These are imported when they are first used: a program that is only loaded and run needs none of the front end.
_MODULE_OF = {
    **dict.fromkeys(["check", "compilations", "compile", "recompilations"], "kcompile.api"),
    **dict.fromkeys(["emit", "explain"], "kcompile.inspection"),
    "elementwise": "kcompile.kernels.elementwise",
    "export": "kcompile.exports.writing",
    "load": "kcompile.exports.loading",
    "indexed": "kcompile.kernels.indexed",
    "kernel": "kcompile.kernels.kernel",
    "prange": "kcompile.kernels.expressions",
    "profile": "kcompile.profiling.measuring",
}

__all__ = [
    "BackendUnavailable",
    "BoundsError",
    "CompileError",
    "DeviceError",
    "Error",
    "LaunchError",
    "RecompileWarning",
    "check",
    "compilations",
    "compile",
    "elementwise",
    "emit",
    "explain",
    "export",
    "indexed",
    "kernel",
    "load",
    "prange",
    "profile",
    "recompilations",
    "register_backend",
    "spec",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
