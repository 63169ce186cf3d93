"""Running a call that consists of several segments, with an eager region between each two.

A segment ends by rebuilding the frames that were in progress. The region then runs on real values, and the next
segment is a compiled function of those frames and of its result. Each segment is a step of torch's autograd, so
gradients pass through a region as they do in eager.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kcompile.python import protocols
from kcompile.python.bytecode import Instruction
from kcompile.python.frames import Exit, Frame, Machine, resume
from kcompile.python.layout import cleanups
from kcompile.python.session import Region, Why
from kcompile.runtime import probes


@dataclass(frozen=True)
class Site:
    """What every call that stops at one place has in common."""

    region: Region
    key: tuple[Any, ...]  # the positions of its frames
    may_catch: bool  # whether a handler might go on from an error of the region
    varying: tuple[Any, ...]  # for each of `Pending.values`: its dimensions that change, or True for a number
    modules: dict[int, str] = field(compare=False)  # see `ModulePaths`


@dataclass(frozen=True)
class Raised:
    """What a later segment gives for the program's own error, whose handlers it has traced."""

    error: BaseException


class _Unwinding(Machine):
    """The segment that has failed may have been past any `except`, but what was begun before it has to be ended."""

    def __init__(self, error: BaseException | None) -> None:
        super().__init__()
        self.error = error  # until it is raised

    def perform(self, frame: Frame, instruction: Instruction) -> Exit | None:
        """The region may have been an `__enter__`, so the error waits until its result has been put away."""
        if self.error is not None and frame.layout.file != protocols.__file__:
            is_leaving = len(cleanups(instruction)) < len(cleanups(frame.instruction))
            if is_leaving or instruction.op not in ("spread", "store", "pop", "nop"):
                error, self.error, frame.at = self.error, None, frame.at if is_leaving else instruction.pc
                raise error
        return super().perform(frame, instruction)

    def handler(self, frame: Frame, error: BaseException) -> Instruction | None:
        return next(iter(cleanups(frame.instruction)), None)


@dataclass
class Pending:
    """A call that has come to a region, which is `function(*args, **kwargs)`."""

    site: Site
    frames: tuple[Frame, ...]
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values: tuple[Any, ...]

    def unwind(self, error: BaseException, args: tuple[Any, ...]) -> None:
        """Leaves each `with` and `finally` that was open at the region, since the segment after it has failed."""
        has_result = args[1] is protocols.same
        with _Unwinding(error if has_result else None).running():
            resume(*args) if has_result else resume(self.frames, protocols.throw, (error,), {})

    def _probed(self) -> Any:
        name, line = self.site.region.name, self.site.region.line
        probe = probes.Probe("eager", name, [line] if line else [], list(filter(None, [getattr(line, "module", "")])))
        return probe.run(self.function, *self.args, **self.kwargs)

    def advance(self, warn: Callable[[Region], None]) -> tuple[Any, tuple[Any, ...]]:
        """Runs the region. Gives the key of the segment that follows, and that segment's arguments for `resume`."""
        if self.site.region.why is Why.VALUE:
            return self.site.key, (self.frames, self.function, self.args, self.kwargs)
        try:
            result = self._probed() if probes.watchers else self.function(*self.args, **self.kwargs)
        except BaseException as error:
            is_compiled = self.site.may_catch and isinstance(error, Exception)
            return (*self.site.key, type(error)) if is_compiled else None, (self.frames, protocols.throw, (error,), {})
        if self.site.region.reason:
            warn(self.site.region)
        outcome = result if self.site.region.why is Why.TEST else None
        return (*self.site.key, outcome) if self.frames else None, (self.frames, protocols.same, (result,), {})
