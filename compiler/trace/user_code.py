"""Telling the user's code from that of Python, torch and kcompile."""

from __future__ import annotations

import dis
import enum
import io
import logging
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import numpy
import torch

import kcompile
from kcompile.errors import Line

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple({os.path.dirname(os.path.dirname(file)) + os.sep for file in (torch.__file__, numpy.__file__)})
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = tuple(os.path.join(os.path.dirname(kcompile.__path__[0]), name, "") for name in ("dialects", "backends"))
_MACHINERY_PACKAGES = ("numpy", "sympy", "mpmath", "xdsl", "llvmlite", "networkx")
_MACHINERY = (
    kcompile.__path__[0] + os.sep,
    *_OURS,
    *(os.path.join(folder, name, "") for folder in _INSTALLED for name in _MACHINERY_PACKAGES),
    "<kcompile",
)
_TORCH_LIBRARIES = tuple(os.path.join(_TORCH, name, "") for name in ("nn", "optim", "distributions", "ao"))
_OPAQUE_MODULES = ("kcompile", "torch._", "torch.jit", "torch.distributed", "threading", "typing", "sympy")


class Author(enum.Enum):
    USER = enum.auto()  # rewritten, and all that it reads is guarded
    LIBRARY = enum.auto()  # trusted not to change, but it reads the attributes of the user's objects
    MACHINERY = enum.auto()  # ignored


@cache
def author_of(file: str) -> Author:
    if file.startswith(_MACHINERY):
        return Author.MACHINERY
    if file.startswith(_TORCH):
        return Author.LIBRARY if file.startswith(_TORCH_LIBRARIES) else Author.MACHINERY
    if file.startswith("<frozen"):
        return Author.LIBRARY
    if file.startswith(_STANDARD) and "site-packages" not in file and "dist-packages" not in file:
        return Author.LIBRARY
    return Author.USER


def is_library_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "kcompile", *_MACHINERY_PACKAGES)


def is_opaque(item: Any) -> bool:
    """Whether an object's state is none of the program's business."""
    module = type(item).__module__ or ""
    return isinstance(item, (logging.Logger, io.IOBase, enum.Enum)) or module.startswith(_OPAQUE_MODULES)


def user_line() -> Line | None:
    """The innermost line of the user's code that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if author_of(frame.f_code.co_filename) is Author.USER:
            return Line(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
        frame = frame.f_back
    return None


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the user's code that an exception passed through."""
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if author_of(line.file) is Author.USER), None)


def is_deliberate(error: BaseException) -> bool:
    """Whether the program raised this itself, with `raise` or `assert`."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or author_of(last.tb_frame.f_code.co_filename) is Author.MACHINERY:
        return False
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


@contextmanager
def observed(tracer: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(before)


class unobserved:
    """Stops watching which functions are called. Watching doubles the cost of torch's own Python."""

    def __enter__(self) -> None:
        self._tracer: Any = sys.gettrace()
        if self._tracer is not None:
            sys.settrace(None)

    def __exit__(self, *exception: object) -> None:
        if self._tracer is not None:
            sys.settrace(self._tracer)
