"""`emit` and `explain`: what a call would compile to, without running it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kcompile import progress
from kcompile.api import unwrapped
from kcompile.backend import backend_class
from kcompile.errors import Line, message
from kcompile.options import OptionError
from kcompile.python.compiled import front_end

STAGES = ("tensor", "loops", "host", "llvm", "asm", "ptx")


@dataclass(frozen=True)
class EagerCall:
    name: str
    lines: list[Line]


@dataclass(frozen=True)
class Explanation:
    """The kernels, library calls and eager regions of a call, in order. Those of a backward pass follow its forward."""

    kernels: list[Any]
    library_calls: list[Any]
    temporary_bytes: int
    eager_calls: list[Any]
    _passes: Sequence[tuple[str, Any]]

    def __str__(self) -> str:
        return "\n".join(line for name, compilation in self._passes for line in _describe(name, compilation))

    __repr__ = __str__


def _describe(name: str, compilation: Any) -> Iterator[str]:
    def count(items: Sequence[Any], noun: str) -> str:
        return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"

    if isinstance(compilation, EagerCall):
        yield f"eager call {name}"
        yield from (f"    {line.quoted()}" for line in compilation.lines)
        return
    kernels, calls = compilation.kernels, compilation.library_calls
    temporaries = f"{compilation.temporary_bytes:,} bytes of temporaries"
    yield f"{name}: {count(kernels, 'kernel')}, {count(calls, 'library call')}, {temporaries}"
    for noun, items in (("kernel", kernels), ("library call", calls)):
        for item in items:
            yield f"  {noun} {item.name}"
            yield from (f"    {line.quoted()}" for line in item.lines)


def _passes(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None = None
) -> list[tuple[str, Any]]:
    compiled, bound = unwrapped(function)
    options = replace(compiled.options, target=compiled.options.target or target)
    front_end()
    from kcompile.python.rehearsal import Region, steps_of

    return [
        (
            step.name,
            EagerCall(step.name, [step.line] if step.line else []) if isinstance(step, Region) else step.inspected(),
        )
        for step in steps_of(compiled.__wrapped__, (*bound, *args), kwargs, options)
    ]


def _reported(function: Any, reason: str) -> Any:
    return progress.compilation(str(getattr(function, "__name__", type(function).__name__)), reason)


def emit(function: Any, stage: str, /, *args: Any, **kwargs: Any) -> str:
    """The text of a stage of compilation, for these arguments or specs."""
    target = unwrapped(function)[0].options.target
    stages = dict.fromkeys((*STAGES, *(backend_class(target).stages if target else ())))
    if stage not in stages:
        raise OptionError(message(f"the stage must be one of {', '.join(stages)}, not {stage!r}"))
    with _reported(function, "a call of emit"):
        return _text(_passes(function, args, kwargs, "cuda" if stage == "ptx" else None), stage)


def explain(function: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernels and library calls a call with these arguments or specs makes."""
    with _reported(function, "a call of explain"):
        return _explanation(_passes(function, args, kwargs))


def stages_and_explanation(
    function: Any, stages: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, str], Explanation]:
    """What `emit` gives for each of these stages in order, and what `explain` gives, from one compilation."""
    with _reported(function, "a report"):
        passes = _passes(function, args, kwargs)
        return {stage: _text(passes, stage) for stage in stages}, _explanation(passes)


def _text(passes: list[tuple[str, Any]], stage: str) -> str:
    return "\n".join(program.text(stage) for _, program in passes if not isinstance(program, EagerCall))


def _explanation(passes: list[tuple[str, Any]]) -> Explanation:
    programs = [item for _, item in passes if not isinstance(item, EagerCall)]
    return Explanation(
        [kernel for program in programs for kernel in program.kernels],
        [call for program in programs for call in program.library_calls],
        max((program.temporary_bytes for program in programs), default=0),
        [item for _, item in passes if isinstance(item, EagerCall)],
        passes,
    )
