"""The checks that decide whether a compiled variant serves a call, as lines of Python, each with its reason."""

from __future__ import annotations

import enum
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kcompile.errors import Line
from kcompile.trace.symbols import MODULES
from kcompile.trace.user_code import interpreted_line

SIZES = ("the size ", "a size ")  # how the reasons begin that are about sizes
Reason = str | Callable[[Callable[[str], Any]], str]  # a function is given a way to evaluate the guard's expressions


class Origin(enum.IntEnum):
    """How likely a size or an integer is to change from call to call."""

    STATE = 0  # a global, or what a module holds
    ARGUMENT = 1
    DATA = 2  # the result of an eager region


@dataclass(frozen=True)
class Place:
    """Where a value is. `path` is what the user would write, `expression` what the guard evaluates."""

    path: str
    expression: str
    origin: Origin = Origin.STATE

    def inner(self, path: str, expression: str) -> Place:
        return replace(self, path=self.path + path, expression=expression)


@dataclass(frozen=True)
class _Check:
    variable: str | None  # that the expression is assigned to. Without one, it is a condition
    expression: str
    reason: Reason
    line: Line | None
    is_about_sizes: bool = False


@dataclass(frozen=True)
class Miss:
    progress: int  # how many checks held
    text: str
    line: Line | None
    is_about_sizes: bool


class Guards:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = dict(MODULES)
        self._constants: dict[int, str] = {}
        self._checks: list[_Check] = []
        self._known: set[str] = set()
        self._serials = itertools.count()

    def constant(self, value: Any) -> str:
        """Values reach the generated code as named constants, never as text."""
        if value is None or type(value) in (bool, int):
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def let(self, place: Place, name: str | None = None) -> Place:
        """The same place, held in a variable."""
        if place.expression.isidentifier() and name is None:
            return place
        name = name or f"v{next(self._serials)}"
        self._checks.append(_Check(name, place.expression, f"{place.path} is gone", interpreted_line()))
        return replace(place, expression=name)

    def expect(self, condition: str, reason: Reason, line: Line | None = None, is_about_sizes: bool = False) -> None:
        if condition not in self._known:
            self._known.add(condition)
            self._checks.append(_Check(None, condition, reason, line or interpreted_line(), is_about_sizes))

    def expect_value(self, condition: str, place: Place, value: Any) -> None:
        """A condition that holds while the place has this value. In it, `{}` stands for the place."""
        path, expression, before = place.path, place.expression, _shown(value)
        self.expect(
            condition.replace("{}", expression),
            lambda evaluate: f"{path} changed from {before} to {_shown(evaluate(expression))}".removesuffix(
                f" from {before} to {before}"
            ),
            is_about_sizes=type(value) is int and place.origin is not Origin.STATE,
        )

    def function(self, lines: Sequence[str]) -> Callable[..., Any]:
        """A function of `(args, kwargs, MISS)`. Unless the checks hold, it returns `MISS`, having done nothing."""
        checks = [
            f"    {item.variable} = {item.expression}"
            if item.variable
            else f"    if not ({item.expression}): return MISS"
            for item in self._checks
        ]
        # A lookup that fails, or arithmetic that is out of its domain, also means that this is not the call compiled.
        body = ["def generated(args, kwargs, MISS):", "try:", *checks, "except Exception: return MISS", *lines]
        exec(compile("\n    ".join(body), "<kcompile call>", "exec"), self.namespace)
        return self.namespace.pop("generated")

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Miss | None:
        """The first check that fails for a call."""
        scope = self.namespace | {"args": args, "kwargs": kwargs}
        for position, check in enumerate(self._checks):
            try:
                value = scope[check.variable or "_"] = eval(check.expression, scope)
                if check.variable or value:
                    continue
                text = check.reason if isinstance(check.reason, str) else check.reason(lambda e: eval(e, scope))
            except Exception:
                text = check.reason if isinstance(check.reason, str) else "something that it read is gone"
            return Miss(position, text, check.line, check.is_about_sizes or text.startswith(SIZES))
        return None


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _shown(value: Any) -> str:
    """No method of the user's is called."""
    kind = type(value)
    if (
        value is None
        or kind in (bool, int, float, complex, str, bytes, range)
        or kind.__module__ == "torch"
        and not hasattr(kind, "shape")
    ):
        return reprlib.repr(value)
    if kind in (tuple, list) and all(type(item) in (bool, int, float, str) for item in value):
        return reprlib.repr(value)
    return f"a {kind.__name__}"


def same(first: Any, second: Any) -> bool:
    """Equality that tells 1 from 1.0 and True, and 0.0 from -0.0, also within tuples and lists."""
    kind = type(second)
    if first is second or type(first) is not kind:
        return first is second
    if issubclass(kind, (tuple, list)):
        firsts, seconds = (list((tuple if issubclass(kind, tuple) else list).__iter__(x)) for x in (first, second))
        return len(firsts) == len(seconds) and all(map(same, firsts, seconds))
    return repr(first) == repr(second) if kind in (float, complex) else bool(first == second)
