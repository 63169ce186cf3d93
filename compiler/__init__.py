"""A compiler for Python functions over torch tensors."""

from kcompile.api import check, compilations, compile
from kcompile.backend import register_backend
from kcompile.errors import BackendUnavailable, BoundsError, CompileError, DeviceError, Error, LaunchError
from kcompile.inspection import emit, explain
from kcompile.specs import spec

__all__ = [
    "BackendUnavailable",
    "BoundsError",
    "CompileError",
    "DeviceError",
    "Error",
    "LaunchError",
    "check",
    "compilations",
    "compile",
    "emit",
    "explain",
    "register_backend",
    "spec",
]
