"""What a trace holds in place of a string, a range, an `id` or a token, which only a call can make."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kcompile.python.guards import Place


@dataclass(eq=False)
class Text:
    """`function(*args, **kwargs)`, a string. It is made on each call, unless the trace has to look at it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Quote:
    """A string from outside. Its value is guarded only if the trace looks at it, so a file name can pass through."""

    value: str
    place: Place


STRINGS = (Text, Quote)


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` of which some part is symbolic."""

    start: Any
    stop: Any
    step: Any


class Identity(int):
    """The `id` of an object, which each call has to take again."""

    of: Any


@dataclass(eq=False)
class Token:
    """What `ContextVar.set` gives. The variable is set for real only if the trace ends before it is reset."""

    var: Any
    value: Any
