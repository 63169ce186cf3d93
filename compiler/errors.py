"""The exceptions that kcompile raises, and the one layout of their messages."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterable
from typing import NamedTuple


class Line(NamedTuple):
    """A line of the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    def quoted(self) -> str:
        """`model.py:14  return x[i]`, or the place alone when there is no source to quote."""
        return f"{self}  {linecache.getline(self.file, self.number).strip()}".rstrip()

    def within(self, module: str) -> Line:
        """The same line, with a note of the `nn.Module` that ran it. Comparisons of lines ignore the note."""
        if not module:
            return self
        vars(line := _NotedLine(*self))["module"] = module
        return line


class _NotedLine(Line):
    """Unlike a named tuple, its subclass has room for an attribute."""


def message(what: str, line: Line | None = None, details: Iterable[str] = ()) -> str:
    """What happened, then where, then the values involved and what to do, one to a line."""
    return "\n  ".join([what, *([line.quoted()] if line else []), *details])


class Error(RuntimeError):
    """The base of every error that kcompile raises."""

    __module__ = "kcompile"


class CompileError(Error):
    """The function cannot be compiled as it is written, or with these options."""

    __module__ = "kcompile"


class DeviceError(Error):
    """A tensor is on another device than the one that computes on it."""

    __module__ = "kcompile"


class LaunchError(Error):
    """Loading or launching a kernel, or a library call, failed."""

    __module__ = "kcompile"


class BackendUnavailable(Error):
    """The target is unknown, or this machine lacks what it needs to run."""

    __module__ = "kcompile"


class RecompileWarning(UserWarning):
    """A function has been compiled five times. `kcompile.recompilations` says why."""

    __module__ = "kcompile"


class BoundsError(Error, IndexError):
    """An index is out of range. Eager torch raises IndexError or RuntimeError there, so this is both."""

    __module__ = "kcompile"
