"""Telling the user's code from that of Python, torch and kcompile."""

from __future__ import annotations

import enum
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

import numpy
import torch

from kcompile.errors import Line

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = tuple({os.path.dirname(os.path.dirname(file)) + os.sep for file in (torch.__file__, numpy.__file__)})
_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMPILER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_OURS = (_COMPILER, *(os.path.join(os.path.dirname(_COMPILER[:-1]), name, "") for name in ("dialects", "backends")))
_PACKAGES = ("numpy", "scipy", "sympy", "mpmath", "xdsl", "llvmlite", "networkx")


def _within(folder: str, names: str) -> tuple[str, ...]:
    return tuple(os.path.join(folder, *name.split("/")) for name in names.split())


# The most specific folder or file decides. What torch's own Python is not listed for sees only tensors and numbers.
_FOLLOWED = (
    *_within(_COMPILER, "python/protocols.py python/torchscript.py python/script_ops.py trace/transformer.py"),
    *_within(_COMPILER, "exports/flattening.py"),
    *_within(
        _TORCH, "nn/ optim/ distributions/ ao/ backends/ jit/_script.py jit/_trace.py fx/graph_module.py random.py"
    ),
    *_within(_TORCH, "autograd/function.py utils/hooks.py utils/_pytree.py _functorch/functional_call.py"),
    _STANDARD,
    *("<frozen", "<torchscript>"),
)
_UNSEEN = (
    *_OURS,
    *(os.path.join(folder, name, "") for folder in _INSTALLED for name in _PACKAGES),
    *(_TORCH, *_within(_TORCH, "nn/functional.py nn/init.py nn/grad.py nn/attention/__init__.py")),
    *_within(_STANDARD, "typing.py enum.py re/ inspect.py abc.py textwrap.py fractions.py statistics.py json/ uuid.py"),
    *("<kcompile", "<frozen abc", "<frozen importlib"),
)
_OPAQUE_MODULES = ("kcompile", "torch._", "typing", "sympy")

_local = threading.local()


class Author(enum.Enum):
    USER = enum.auto()  # interpreted, and named in messages
    LIBRARY = enum.auto()  # interpreted
    MACHINERY = enum.auto()  # called as it is, and trusted to read nothing but its arguments


@cache
def author_of(file: str) -> Author:
    found = [
        (len(start), author)
        for starts, author in ((_FOLLOWED, Author.LIBRARY), (_UNSEEN, Author.MACHINERY))
        for start in starts
        if file.startswith(start) and not (start == _STANDARD and is_installed(file))
    ]
    return max(found, key=lambda pair: pair[0])[1] if found else Author.USER


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_library_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "kcompile", *_PACKAGES)


def is_opaque(item: Any) -> bool:
    """Whether an object's state is none of the program's business."""
    kind = type(item)
    return (
        issubclass(kind, enum.Enum)
        or str(kind.__module__).startswith(_OPAQUE_MODULES)
        and not issubclass(kind, torch.nn.Module)
    )


@contextmanager
def located_by(line: Callable[[], Line | None]) -> Iterator[None]:
    """While the user's code is interpreted, Python's own stack does not show it."""
    before, _local.line = getattr(_local, "line", None), line
    try:
        yield
    finally:
        _local.line = before


def interpreted_line() -> Line | None:
    return _local.line() if getattr(_local, "line", None) else None


def user_line() -> Line | None:
    """The innermost line of the user's code that is running."""
    if (line := interpreted_line()) is not None:
        return line
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if author_of(frame.f_code.co_filename) is Author.USER:
            return Line(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)
        frame = frame.f_back
    return None


def note_line(error: BaseException, line: Line | None) -> Line | None:
    """Gives an exception a line, unless it has one."""
    if line is not None and line_of(error) is None:
        with suppress(AttributeError):
            vars(error)["_kcompile_line"] = line
    return line_of(error)


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the user's code that an exception passed through."""
    if "_kcompile_line" in vars(error):
        return vars(error)["_kcompile_line"]
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if author_of(line.file) is Author.USER), None)


def is_about_symbols(error: BaseException) -> bool:
    """Whether one of torch's functions has refused a symbolic number."""
    words = error.args[0] if error.args and type(error.args[0]) is str else ""
    return any(hint in words for hint in ("SymInt", "SymFloat", "SymBool", "symbolic"))
