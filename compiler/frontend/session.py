"""The state of one attempt at tracing a call, as the hooks in rewritten code see it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kcompile.errors import CompileError
from kcompile.frontend import private
from kcompile.frontend.recorder import Recorder
from kcompile.frontend.user_code import line_of

if TYPE_CHECKING:
    from kcompile.frontend.inputs import Inputs
    from kcompile.frontend.watch import Watch

# What torch raises when Python asks for a value that a trace does not have.
UNTRACEABLE = (
    private.GuardOnDataDependentSymNode,
    private.DataDependentOutputException,
    private.DynamicOutputShapeException,
    private.UnsupportedOperatorException,
)

_local = threading.local()


class Escape(BaseException):
    """Carries its cause, a refusal of ours, past the user's `except Exception`."""


def session() -> Any:
    """The `Session` of this thread, or None: rewritten code may also be run by another thread, or after a trace."""
    return getattr(_local, "session", None)


class Session:
    def __init__(self, recorder: Recorder, watch: Watch, inputs: Inputs, may_roll: bool) -> None:
        self.recorder, self.watch, self.inputs, self.may_roll = recorder, watch, inputs, may_roll
        self.has_rolled = False
        self.unrolled_because: BaseException | None = None
        self.unbound: dict[str, CompileError] = {}  # variables that could not be merged, and why
        self.deferred: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        # By a tensor's id: the tensor, and the others that it is, each on a condition. A branch can hand one on.
        self.identities: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}
        self.decide: Callable[[Any], bool] | None = None  # answers a test on data that no hook saw
        self.met_bare_test = False
        self.try_depth = 0
        self.is_testing = False
        self.is_wording_an_error = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer, _local.session = session(), self
        try:
            yield
        finally:
            _local.session = outer

    @contextmanager
    def testing(self) -> Iterator[None]:
        """Merged bools stay tensors here, which `vmap` can batch."""
        before, self.is_testing = self.is_testing, True
        try:
            yield
        finally:
            self.is_testing = before

    def origins(self, tensor: Any) -> list[tuple[Any, Any]]:
        """The conditions on which a tensor is another, and that other; itself among them."""
        others = self.identities.get(id(tensor), (tensor, []))[1]
        return [(True, tensor), *((a & b, origin) for a, other in others for b, origin in self.origins(other))]

    def worded(self, make: Callable[[], Any]) -> Any:
        """An exception, whose message may show tensors."""
        before, self.is_wording_an_error = self.is_wording_an_error, True
        try:
            return make()
        finally:
            self.is_wording_an_error = before

    def raise_unless(self, condition: Any, error: BaseException) -> None:
        with self.recorder.at(line_of(error)):
            if self.try_depth:
                raise self.recorder.refusal(
                    "this error depends on tensor values, and a compiled `try` could not catch it",
                    "Test the condition with `if`, or put the `try` around the call of the compiled function.",
                )
            self.recorder.require(condition, type(error), str(error))

    def defer(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Makes a call at the end of every run, with that run's values."""
        if self.recorder.scope is not self.recorder.root:
            raise self.recorder.refusal(
                f"{function.__name__} cannot run inside a branch or loop on tensor values", "Move it after it."
            )
        self.deferred.append((function, self.recorder.frozen(args), kwargs))

    @staticmethod
    def variable_in(error: NameError) -> str | None:
        found = re.search(r"variable '([^']+)'", str(error))
        return found and found[1]
