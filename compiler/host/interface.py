"""The C interface of an export, which its machine code, its header and its manifest all follow.

`NAME_run` takes the sizes, the inputs, the outputs and a buffer for a message, and returns a `Status`. An output with
a size from data is a pointer to a pointer, followed by a pointer for each such size. This is version 1 of the format,
which `load` must go on reading: a change to it needs a new version.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

MESSAGE_SIZE = 1024


class Status(enum.IntEnum):
    """The name of each failure is the `error` of its sites."""

    OK = 0
    BOUNDS = 1
    VALUE = 2
    ASSERTION = 3
    LINALG = 4
    SIZE = 5
    ARGUMENT = 6
    MEMORY = 7
    PROCESSOR = 8


@dataclass(frozen=True)
class Parameter:
    """A dense tensor in row-major order."""

    name: str  # in C
    path: str  # in Python, as in "data['positions']"
    dtype: str  # torch's name
    shape: tuple[str | None, ...]  # expressions in the sizes, with `div`, `mod`, `min` and `max`; None if from data
    is_read: bool = True
    is_written: bool = False

    @property
    def is_allocated(self) -> bool:
        """Whether the export gets the memory from malloc, since the caller cannot know its size."""
        return None in self.shape


@dataclass(frozen=True)
class Interface:
    name: str
    sizes: tuple[str, ...]
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]

    @property
    def run(self) -> str:
        return f"{self.name}_run"

    @property
    def release(self) -> str:
        return f"{self.name}_release"
