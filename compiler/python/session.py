"""The state of one attempt at tracing a call, as the hooks in rewritten code see it."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from kcompile.errors import CompileError, Line
from kcompile.python.forks import Undecided
from kcompile.trace import private
from kcompile.trace.generated import Place
from kcompile.trace.recorder import Recorder
from kcompile.trace.user_code import line_of, unobserved

if TYPE_CHECKING:
    from kcompile.python.inputs import Inputs
    from kcompile.python.watch import Watch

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
    def __init__(
        self, recorder: Recorder, watch: Watch, inputs: Inputs, may_roll: bool, forks: Set[Any], path: Sequence[bool]
    ) -> None:
        """The tests on data at the lines in `forks` come out as `path` says."""
        self.recorder, self.watch, self.inputs, self.may_roll = recorder, watch, inputs, may_roll
        self._forks, self._path = forks, iter(path)
        self.tests: set[Line | None] = set()  # the lines of all tests on data
        self.wanted_forks: set[Line | None] = set()  # those that an error has passed through
        self.assumed_at: set[Line | None] = set()  # those where a fork would be more exact
        self.aliasing_at: set[Line | None] = set()  # those whose results may share memory with other tensors
        self._is_inference = torch.is_inference_mode_enabled()
        self.generator_states: dict[int, torch.Tensor] = {}
        self.draws_from_outside = False  # from a `torch.Generator` that outlives the call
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

    def decided(self, condition: Any) -> Any:
        """A bool if the trace forks at this line, and otherwise the condition."""
        recorder = self.recorder
        self.tests.add(line := recorder.line())
        if line not in self._forks or recorder.scope is not recorder.root or private.transforms_active():
            return condition
        if (decision := next(self._path, None)) is None:
            raise Undecided(condition.item() if isinstance(condition, torch.Tensor) else condition)
        return decision

    @contextmanager
    def forking_on_error(self) -> Iterator[None]:
        line = self.recorder.line()
        try:
            yield
        except (Exception, Escape):
            self.wanted_forks.add(line)
            raise

    def observe(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a function gives outside any trace. The guard calls it too, and checks the result."""
        with unobserved(), private.on_real_tensors(), private.without_transforms(), self.recorder.suspended():
            _local.session = None
            try:
                value = function(*args, **kwargs)
            finally:
                _local.session = self
        call = "{}(*{}, **{})".format(*map(self.watch.source.constant, (function, args, kwargs)))
        with unobserved(), private.without_torch_function():
            self.watch.visit(value, Place(f"{function.__name__}({', '.join(map(repr, args))})", call))
        return value

    def was_in_inference_mode(self) -> bool:
        """A trace leaves the caller's inference mode."""
        self.watch.expect(f"torch.is_inference_mode_enabled() is {self._is_inference}")
        return self._is_inference or torch.is_inference_mode_enabled()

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
