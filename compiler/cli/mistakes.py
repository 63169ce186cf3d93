"""Turns whatever went wrong into a short message that points at the user's file."""

from __future__ import annotations

import os
import sysconfig
import traceback

import kcompile.backends
import kcompile.dialects
from kcompile.errors import Error, Line, message

_OUR_FOLDERS = tuple(
    path + os.sep for package in (kcompile, kcompile.dialects, kcompile.backends) for path in package.__path__
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts"))


class UsageError(Exception):
    """A mistake in the flags, or in what the file defines."""


def describe(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, Error):
        return f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return message(f"{type(error).__name__}: {error.msg}", Line(error.filename, error.lineno))
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(("<", *_OUR_FOLDERS, *_LIBRARY_FOLDERS))]
    what = (
        "the file exits while it is being loaded"
        if isinstance(error, SystemExit)
        else f"{type(error).__name__}: {error}"
    )
    if theirs:
        return message(what, Line(theirs[-1].filename, theirs[-1].lineno or 0))
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else what
    return message(what, None, ["Add --traceback to see where this came from."])
