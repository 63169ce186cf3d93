"""The options of `compile`."""

from __future__ import annotations

from dataclasses import dataclass

from kcompile.errors import CompileError, message

_CHECKS = ("call", "deferred", "sync")


class OptionError(CompileError, ValueError):
    """An option, or a spec, makes no sense."""


@dataclass(frozen=True)
class Options:
    target: str | None = None
    arch: str | None = None
    strict: bool = False
    checks: str = "call"
    dynamic: bool = False
    fallback: bool = False

    def __post_init__(self) -> None:
        for name in ("target", "arch"):
            if not isinstance(getattr(self, name), str | None):
                raise OptionError(message(f"{name} must be a string or None, not {getattr(self, name)!r}"))
        if self.checks not in _CHECKS:
            raise OptionError(message(f"checks must be one of {', '.join(map(repr, _CHECKS))}, not {self.checks!r}"))
