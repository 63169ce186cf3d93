"""The names that traced code may look up, read from its bytecode, so that no source is needed."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import Any, NamedTuple

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_CALLED_IMPLICITLY = ("forward", "backward", "setup_context", "vmap")


class Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    inspected: frozenset[str]  # variables and attributes that are used for more than `.append` and `[key].append`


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
        for position, load in enumerate(instructions)
        if load.opname.startswith(_LOADS) and not _only_appends(instructions[position + 1 : position + 4])
        for name in (load.argval if isinstance(load.argval, tuple) else (load.argval,))
    }
    return Names(
        tuple(item.argval for item in instructions if item.opname.endswith(("_GLOBAL", "LOAD_NAME"))),
        tuple(item.argval for item in instructions if item.opname == "IMPORT_NAME"),
        frozenset(inspected),
    )


def only_appended_to(function: Any) -> set[str]:
    """The parameters that a function does nothing with but append to."""
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType) or "append" not in code.co_names:
        return set()
    return (
        set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - names(code).inspected - {*code.co_cellvars}
    )


def _only_appends(following: list[dis.Instruction]) -> bool:
    if len(following) == 3 and following[0].opname == "LOAD_CONST" and following[1].opname == "BINARY_SUBSCR":
        following = following[2:]
    return bool(following) and following[0].opname in _LOADS[-2:] and following[0].argval == "append"


class Usage:
    """The names that the code entered so far uses, and the actions that wait for others."""

    def __init__(self) -> None:
        self.attributes: set[str] = set(_CALLED_IMPLICITLY)
        self.inspected: set[str] = set()
        self._waiting: dict[Hashable, list[Callable[[], object]]] = defaultdict(list)

    def use(self, attributes: Iterable[str]) -> None:
        for name in attributes:
            if name not in self.attributes:
                self.attributes.add(name)
                self.announce(("attribute", name))

    def inspect(self, variables: Iterable[str]) -> None:
        for name in variables:
            self.inspected.add(name)
            self.announce(("contents", name))

    def announce(self, event: Hashable) -> None:
        for action in self._waiting.pop(event, ()):
            action()

    def wait(self, events: Iterable[Hashable], action: Callable[[], object]) -> None:
        """Runs the action once, at the first of the events."""
        once = cache(action)
        for event in events:
            self._waiting[event].append(once)

    def when_used(self, attributes: tuple[str, ...], action: Callable[[], object]) -> None:
        if self.attributes.isdisjoint(attributes):
            self.wait([("attribute", name) for name in attributes], action)
        else:
            action()
