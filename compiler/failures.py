"""The exceptions of a running program: each names the user's line."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from kcompile import errors
from kcompile.errors import Line

OUT_OF_RANGE = "index {0} is out of bounds for a dimension of size {1}"


class FailedAssertion(errors.Error, AssertionError):
    """An `assert` on tensor values did not hold."""


class LinAlgError(errors.Error, torch.linalg.LinAlgError):
    """A matrix is singular, or not positive definite."""


class OutOfMemory(errors.Error, torch.OutOfMemoryError):
    """An allocation in native code has failed."""


CLASSES: dict[str, type[errors.Error]] = {
    "bounds": errors.BoundsError,
    "value": errors.Error,
    "assertion": FailedAssertion,
    "linalg": LinAlgError,
    "memory": OutOfMemory,
}


class Site(NamedTuple):
    """A check in the program. Calling it with the values to show gives its exception."""

    error: str
    message: str
    line: Line | None

    def __call__(self, *shown: object) -> errors.Error:
        text = filled(self.message, len(shown), lambda position: str(shown[position]))
        return CLASSES[self.error](errors.message(text, self.line))


def filled(message: str, count: int, spell: Callable[[int], str]) -> str:
    """The message of a site that shows `count` values."""

    def fill(hole: re.Match[str]) -> str:
        if hole[1] is None:
            return hole[0][0]  # A doubled brace is a user's own.
        return spell(int(hole[1])) if int(hole[1]) < count else hole[0]

    return re.sub(r"\{\{|\}\}|\{(\d+)\}", fill, message)


class Blame(NamedTuple):
    """A launch, a library call or a piece of arithmetic. Calling it with what failed there gives what to raise."""

    name: str
    line: Line | None

    def __call__(self, cause: BaseException) -> BaseException:
        if isinstance(cause, errors.Error):
            return cause
        kind: type[errors.Error]
        if isinstance(cause, torch.linalg.LinAlgError):
            kind = LinAlgError
        elif isinstance(cause, IndexError):
            kind = errors.BoundsError
        elif isinstance(cause, RuntimeError) and not isinstance(cause, torch.OutOfMemoryError | NotImplementedError):
            kind = errors.LaunchError
        else:
            # Callers catch these by their type.
            cause.add_note(errors.message(f"in {self.name}", self.line))
            return cause
        error = kind(errors.message(f"{self.name} failed: {cause}", self.line))
        error.__cause__ = cause
        return error
