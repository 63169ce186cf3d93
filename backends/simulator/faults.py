"""What the simulator raises."""

from __future__ import annotations

from kcompile.errors import LaunchError


class InvalidPtx(Exception):
    """The text is malformed, or uses something that the simulator does not know."""


class SanitizerError(LaunchError):
    """A kernel did something that is undefined on a GPU. `kind` is a short name for what."""

    def __init__(self, text: str, kind: str = "") -> None:
        super().__init__(text)
        self.kind = kind


class Fault(Exception):
    """A finding inside an instruction. The machine adds the kernel and the line, and raises a SanitizerError."""

    def __init__(self, kind: str, position: int, detail: str) -> None:
        self.kind = kind
        self.position = position  # of the guilty thread, among those that execute the instruction
        self.detail = detail
