"""What the simulator raises."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple


class SourceLine(NamedTuple):
    """What a `.loc` directive names."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.number}"


class InvalidPtx(Exception):
    """The text is malformed, or uses something that the simulator does not know."""


class SanitizerError(Exception):
    """A kernel did something that is undefined on a GPU."""

    def __init__(self, what: str, line: SourceLine | None, details: Sequence[str]) -> None:
        super().__init__("\n  ".join([what, *([str(line)] if line else []), *details]))
        self.what, self.line, self.details = what, line, details


class Fault(Exception):
    """A finding inside an instruction. The machine adds the kernel and the line, and raises a SanitizerError."""

    def __init__(self, kind: str, position: int, detail: str) -> None:
        self.kind = kind
        self.position = position  # of the guilty thread, among those that execute the instruction
        self.detail = detail
