"""The state of one attempt at tracing, and the signals that end it early."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from kcompile.errors import CompileError, Line
from kcompile.python.frames import Frame, Machine, machine
from kcompile.python.inputs import Inputs
from kcompile.python.world import World
from kcompile.trace import private
from kcompile.trace.recorder import Recorder

# What torch raises when Python asks for a value that a trace does not have.
UNTRACEABLE = (
    private.GuardOnDataDependentSymNode,
    private.DataDependentOutputException,
    private.DynamicOutputShapeException,
    private.UnsupportedOperatorException,
)

UNSEEN: Any = object()  # what a rule gives to have the function itself called, like any that cannot be seen

_local = threading.local()


class Why(enum.Enum):
    """Why a trace stops at a call, and another takes over after it."""

    VALUE = "the rest needs a number or a size from data, so the call is traced with the rest"
    TEST = "the arms of a branch cannot be merged, so the rest is traced for each outcome"
    EXACT = "only a real call does what eager does, as with a hook"
    ASKED = "the function is marked so, or is an op that cannot be traced; `strict=True` refuses it"
    FALLBACK = "it cannot be compiled, and `fallback=True`"


@dataclass(frozen=True)
class Region:
    """A call that runs in eager. `sites` counts off the calls in progress: the last is this one, inside the others."""

    why: Why
    name: str
    line: Line | None
    sites: tuple[int, ...]
    reason: str = ""  # if the user should be warned
    refusal: BaseException | None = None  # for when there is no data to run it on

    def widened(self, reason: str = "it cannot be left and taken up again where it stands") -> Region:
        """The call around this one."""
        why = Why.EXACT if self.why in (Why.VALUE, Why.TEST) else self.why
        is_whole = len(self.sites) == 2
        said = self.reason or (f"{self.name} needs eager, and {reason}" if is_whole else "")
        return replace(self, why=why, sites=self.sites[:-1], reason=said)


class Interrupt(BaseException):
    """Asks for a region. It is no `Exception`, so that nothing on its way out takes it for an error."""

    def __init__(self, region: Region, is_clean: bool = False) -> None:
        """It is clean if the call has not done anything yet."""
        self.region, self.is_clean = region, is_clean


class Stop(BaseException):
    """The trace has come to its region, which is a call: a function, its arguments and its keywords."""

    def __init__(self, region: Region, frames: list[Frame], call: tuple[Any, tuple[Any, ...], dict[str, Any]]) -> None:
        self.region, self.frames, self.call = region, frames, call


class Escape(BaseException):
    """Carries its cause past the user's handlers: a refusal of ours, or an error on a path that may not run."""


@dataclass
class Tail:
    """What a rule gives to have another call made in its place."""

    function: Any
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def instead(function: Any) -> Callable[..., Tail]:
    """The rule that calls another function with the same arguments."""
    return lambda *args, **kwargs: Tail(function, args, kwargs)


def session() -> Any:
    """The `Session` of this thread, or None."""
    return getattr(_local, "session", None)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call to its end. No region can start inside it: the call around it would become the region."""
    return machine().call(function, *args, **kwargs)


class Session:
    def __init__(
        self,
        recorder: Recorder,
        world: World,
        inputs: Inputs,
        may_roll: bool = True,
        may_stack: bool = True,
        forks: Set[Any] = frozenset(),
        path: Sequence[bool] = (),
    ) -> None:
        """The trace stops at a test on data on one of the lines in `forks`, unless `path` says how it comes out."""
        self.recorder, self.world, self.inputs, self.may_roll = recorder, world, inputs, may_roll
        self.may_stack, self.forks, self.path = may_stack, forks, iter(path)
        self.sites: list[int] = []
        self.constructions: dict[int, str] = {}  # the sites that make a module or a parameter
        self.tests: set[Line | None] = set()  # the lines of all tests on data
        self.wanted_forks: set[Line | None] = set()  # those that an error has passed through
        self.assumed_at: set[Line | None] = set()  # those where a fork would be more exact
        self.aliasing_at: set[Line | None] = set()  # those whose results may share memory with other tensors
        self.partly_on_tape: dict[Any, set[Line | None]] = {}  # results that need a gradient on some paths only
        self.is_inference = torch.is_inference_mode_enabled()
        self.is_resumed = self.has_rolled = self.has_tried = False
        self.has_checked = False  # whether the program may raise one of the function's own errors
        self.unrolled_because: BaseException | None = None
        self.raised: BaseException | None = None  # by the latest `raise` or `assert`
        self.unbound: dict[str, CompileError] = {}  # variables that could not be merged, and why
        self.deferred: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []
        self.tokens: list[Any] = []  # of the context variables that are set
        self.entered: list[Any] = []  # context managers of libraries, which have changed real state
        self.callbacks: dict[int, tuple[Any, Any]] = {}  # by id, what a library was given in place of a function
        self.escaped: set[int] = set()  # the ids of the trace's own objects that its results hold
        self.mutations = 0  # of attributes and containers, outer or not
        self.attributes: dict[int, tuple[Any, dict[str, Any]]] = {}  # by id, what the program has set on its tensors
        self.stacked: dict[Any, tuple[Any, Any]] = {}  # lists of tensors, each with the stack that a loop has run over
        self.rows: dict[int, Any] = {}  # by id, the rows that stand for the items of those lists
        self.generators: list[tuple[Any, Region]] = []  # each with the call that has made it
        # By a tensor's id: the tensor, and the others that it is, each on a condition. A branch can hand one on.
        self.identities: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _local.session = session(), self
        try:
            yield
        finally:
            _local.session = outer

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Python and torch run as they would without a trace."""
        _local.session = None
        try:
            with private.on_real_tensors(), private.without_transforms(), self.recorder.suspended():
                with Machine().running():
                    yield
        finally:
            _local.session = self

    def eagerly(self, name: str, why: Why = Why.EXACT, is_clean: bool = True) -> NoReturn:
        """Makes the call in progress a region."""
        raise Interrupt(Region(why, name, self.recorder.line(), tuple(self.sites)), is_clean)

    def origins(self, tensor: Any) -> list[tuple[Any, Any]]:
        """The conditions on which a tensor is another, and that other; itself among them."""
        others = self.identities.get(id(tensor), (tensor, []))[1]
        return [(True, tensor), *((a & b, origin) for a, other in others for b, origin in self.origins(other))]

    def ask_whether_on_tape(self, tensor: Any) -> None:
        """If that depends on the path through a merged branch, the next attempt forks there."""
        partly = {} if self.inputs.is_transformed else self.partly_on_tape
        if partly and not tensor.is_leaf and private.leaves_behind([tensor], partly.keys()) == {id(tensor)}:
            self.assumed_at.update(*partly.values())

    def defer(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Makes a call at the end of every run, with that run's values."""
        if self.world.on_access:
            self.world.on_access()
        if self.recorder.scope is not self.recorder.root:
            raise self.recorder.refusal(
                f"{function.__name__} cannot run inside a branch or loop on tensor values", "Move it after it."
            )
        self.deferred.append((function, args, kwargs))
