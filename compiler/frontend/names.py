"""The names that a piece of code may look up, read from its bytecode, so that no source is needed."""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    inspected: frozenset[str]  # variables and attributes that are used for more than `.append`


def attributes(code: CodeType) -> Iterator[str]:
    """Attributes are named in the code, or by its strings through `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        yield from (item for item in (constant if isinstance(constant, tuple) else (constant,)) if type(item) is str)


@lru_cache(maxsize=4096)
def names(code: CodeType) -> Names:
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    inspected = {
        name
        for load, following in itertools.pairwise(instructions)
        if load.opname.startswith(_LOADS) and following.argval != "append"
        for name in (load.argval if isinstance(load.argval, tuple) else (load.argval,))
    }
    return Names(
        tuple(item.argval for item in instructions if item.opname.endswith(("_GLOBAL", "LOAD_NAME"))),
        tuple(item.argval for item in instructions if item.opname == "IMPORT_NAME"),
        frozenset(inspected),
    )
