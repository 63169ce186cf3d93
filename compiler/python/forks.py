"""What is done when one program cannot serve every call: a first program finds out which to run.

That program, a test, is the function up to the point in question. It changes nothing, and the program that it leads to
starts from the beginning.

A `Fork` is a branch whose arms cannot be merged: one returns None, say, or prints, or picks another function. All its
paths are compiled at once. A `Read` is a size or an integer from data that Python or torch must look at while tracing.
The rest is compiled when the value is known, and takes it like an argument.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kcompile.python.capture import Captured

KNOWN = ".known"  # the keyword argument that holds what each `Read` so far has given


class Undecided(BaseException):
    """The trace has come to a test on data that its path does not answer."""

    def __init__(self, condition: Any) -> None:
        self.condition = condition


@dataclass(frozen=True)
class Fork:
    test: Captured
    then: Captured | Fork | Read
    otherwise: Captured | Fork | Read


@dataclass(frozen=True)
class Read:
    test: Captured
    places: tuple[str, ...]  # for each number that it gives, the line that takes it from data
    refusal: BaseException  # for when there is no data to read


def knowing(places: tuple[str, ...], kwargs: dict[str, Any], numbers: tuple[int, ...]) -> dict[str, Any]:
    return kwargs | {KNOWN: (*kwargs.get(KNOWN, ()), (places, numbers))}
