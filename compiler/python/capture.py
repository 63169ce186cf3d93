"""Tracing one call of a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError, Error, Line, message
from kcompile.python import names, sourceless
from kcompile.python.forks import KNOWN, Fork, Read, Undecided
from kcompile.python.history import History
from kcompile.python.inputs import Inputs
from kcompile.python.results import Results
from kcompile.python.session import UNTRACEABLE, Escape, Session
from kcompile.python.state import CannotUndo, Holder, Snapshot
from kcompile.python.watch import Watch
from kcompile.trace import private, transformer
from kcompile.trace.blocks import Block
from kcompile.trace.devices import Target
from kcompile.trace.generated import Place
from kcompile.trace.graph import Control, Require
from kcompile.trace.intercept import tracing
from kcompile.trace.overlap import overlapping, overlaps_itself
from kcompile.trace.recorder import NeedsWholeStorage, NeedsWholeTensors, Recorder
from kcompile.trace.stages import Stage
from kcompile.trace.user_code import line_of, observed


@dataclass(frozen=True)
class Captured:
    stage: Stage
    inputs: Inputs
    results: Results
    symbols: list[Any]  # the stage's arguments after the tensors
    after: list[str]  # the lines that follow the run
    is_test: bool  # see `forks`


@dataclass(frozen=True)
class _Plan:
    """How bold an attempt is. What fails with symbols or with loops kept may still work without."""

    is_dynamic: bool = True
    may_roll: bool = True
    explores: bool = False  # finds branches by running the function along each path
    retakes_views: bool = False
    shared: list[set[str]] = field(default_factory=list)
    forks: frozenset[Line | None] = frozenset()


class _Again(BaseException):
    def __init__(self, plan: _Plan, error: BaseException | None = None) -> None:
        """`error` is what to raise if the new plan has too many paths."""
        self.plan, self.error = plan, error


class _TooManyPaths(Exception):
    pass


def capture(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], history: History, target: Target
) -> Captured | Fork | Read:
    assumed_at: set[Line | None] = set()

    def tree(plan: _Plan, path: tuple[bool, ...], paths: itertools.count[int]) -> Any:
        attempt = _Attempt(function, history, target, plan, path)
        captured = attempt.run(args, kwargs)
        assumed_at.update(attempt.session.assumed_at)
        if attempt.unread is not None:
            return Read(captured, tuple(attempt.recorder.unknown.values()), attempt.unread)
        if not captured.is_test:
            return captured
        if next(paths) > limits.PATHS or len(path) == limits.FORKS:
            raise _TooManyPaths
        return Fork(captured, tree(plan, (*path, True), paths), tree(plan, (*path, False), paths))

    def settled(plan: _Plan) -> tuple[Any, _Plan]:
        error = None
        while True:
            try:
                return tree(plan, (), itertools.count(2)), plan
            except _Again as again:
                plan, error = again.plan, error or again.error
            except _TooManyPaths:
                raise (error or _TooManyPaths) from None

    captured, plan = settled(_Plan())
    if assumed_at - plan.forks:
        with contextlib.suppress(_TooManyPaths, CompileError):
            captured, _ = settled(replace(plan, forks=plan.forks | assumed_at, explores=False))
    history.commit()
    return captured


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class _Attempt:
    def __init__(
        self, function: Callable[..., Any], history: History, target: Target, plan: _Plan, path: tuple[bool, ...]
    ) -> None:
        self.function, self.target, self.plan, self.path = function, target, plan, path
        self.unread: BaseException | None = None  # what went wrong for want of the numbers that a `Read` gives
        with private.without_modes():
            self.recorder = Recorder()
        self.inputs = Inputs(self.recorder, history, target, plan.is_dynamic, plan.shared)
        symbols = self.recorder.symbols if plan.is_dynamic else None
        self.watch = self.inputs.watch = Watch(history, symbols, self.inputs.from_spec)
        self.session = Session(self.recorder, self.watch, self.inputs, plan.may_roll, plan.forks, path)
        self.recorder.lift, self.recorder.retakes_views = self.inputs.lift, plan.retakes_views
        self.recorder.is_strict = target.options.strict

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured:
        try:
            with observed(None), tracing(self.recorder), self.session.entered():
                captured = self._trace(list(args), dict(kwargs))
        except NeedsWholeStorage as need:
            paths = {
                item.place.path
                for item in self.inputs.lifted
                if item.entry.storage is need.storage and item.real is not None
            }
            if not paths or need.storage in self.recorder.whole_storages:
                raise CompileError(
                    message(
                        "this addresses the memory of a tensor with gaps or overlaps",
                        line_of(need),
                        ["Clone it first."],
                    )
                ) from None
            raise _Again(self._sharing([paths])) from None
        except NeedsWholeTensors:
            raise _Again(replace(self.plan, retakes_views=True)) from None
        except CannotUndo as error:
            if self.plan.may_roll:
                raise _Again(replace(self.plan, may_roll=False)) from None
            what = "a branch or loop on tensor values changes an array or a generator of Python's or NumPy's"
            raise CompileError(message(what, line_of(error), ["Use tensors and torch's random ops there."])) from None
        except (Exception, Escape) as error:
            explained = self._retreat(error)
            raise explained from explained.__cause__
        finally:
            self.recorder.lift = None
            for holder, before, _ in self._changes():
                holder.restore(before)
            self.watch.restore()
        self._check_overlap(captured)
        return captured

    def _trace(self, args: list[Any], kwargs: dict[str, Any]) -> Captured:
        self._visit_call(args, kwargs)
        args = [self.inputs.lift(item) if _is_real(item) else item for item in args]
        kwargs = {key: self.inputs.lift(item) if _is_real(item) else item for key, item in kwargs.items()}
        function, known = transformer.stand_in(self.function), kwargs.get(KNOWN, ())
        for place, number in itertools.chain.from_iterable(zip(*read, strict=True) for read in known):
            self.recorder.given[place].append(number)
        may_read, kwargs = len(known) < limits.FORKS, {key: item for key, item in kwargs.items() if key != KNOWN}

        def call() -> Any:
            return function(*args, **kwargs)

        grad_mode, results = torch.is_grad_enabled(), Results(self.inputs)
        try:
            with observed(self.watch.on_call):
                returned, error = sourceless.explore(call) if self.plan.explores else call(), None
        except Undecided as undecided:
            return self._test(undecided.condition)
        except (Exception, Escape) as caught:
            if may_read and self._wants_numbers(caught):
                return self._read(caught)
            if not self.path or isinstance(error := self._retreat(caught), Error):
                raise
            returned = None  # the program's own error, for the calls that take this path
        self.watch.check_unreplayable()
        with private.without_torch_function():
            after = results.lines(returned, self.session.deferred, self._changes(), error)
        if torch.is_grad_enabled() != grad_mode:
            after.insert(0, f"torch.set_grad_enabled({not grad_mode})")
        stage, symbols = self._stage(results)
        if failure := self._trace_backward(stage):  # eager would raise it later, and so do we if nothing helps
            if may_read and self._wants_numbers(failure):
                return self._read(failure)
            if self._can_retreat():
                raise failure
            if isinstance(failure, CompileError):
                self.session.assumed_at |= self.session.tests
        return Captured(stage, self.inputs, results, symbols, after, is_test=False)

    def _test(self, answer: Any, before: float = math.inf) -> Captured:
        """Of the effects, only those stay that the answer may rely on. The program that follows has them all."""
        root, results = self.recorder.root, Results(self.inputs)
        relevant = [node for node in root.effects if isinstance(node.target, (Require, Control)) or node.is_random]
        root.effects = [node for node in relevant if node.order <= before]
        if self.session.draws_from_outside:
            raise self.recorder.refusal(
                "a generator is drawn from before a value from data is needed", "Draw after it."
            )
        after = results.test_lines(answer)
        stage, symbols = self._stage(results)
        return Captured(stage, self.inputs, results, symbols, after, is_test=True)

    def _wants_numbers(self, error: BaseException) -> bool:
        """Whether the error would go away with the values of the integers that the function has taken from data."""
        cause = error if isinstance(error, private.GuardOnDataDependentSymNode) else error.__cause__
        if not isinstance(cause, private.GuardOnDataDependentSymNode) or self.session.met_bare_test:
            return False
        symbols = self.recorder.symbols
        wanted = set(filter(symbols.is_unbacked, symbols.roots(cause.cond)))
        return bool(wanted) and wanted <= set(self.recorder.unknown) and not self.inputs.is_transformed

    def _read(self, error: BaseException) -> Captured:
        recorder = self.recorder
        self.unread = self._explained(error)
        last = max(recorder.root.definitions[symbol].order for symbol in recorder.unknown)
        return self._test(tuple(map(recorder.symbols.wrap, recorder.unknown)), last)

    def _trace_backward(self, stage: Stage) -> Exception | None:
        if not stage.is_differentiable:
            return None
        before = Snapshot([], self.watch.holders)
        with observed(self.watch.on_call):  # a custom Function's backward reads globals too
            failure = stage.prepare_backward()
        for slot in before.undo()[0]:
            what = f"a hook or a backward method changes {slot}, which a compiled backward pass would not do"
            raise CompileError(message(what, details=["Register the hook outside the compiled function."]))
        return failure

    def _visit_call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        watch, constant = self.watch, self.watch.source.constant
        keys = f"list(kwargs) == {constant(list(kwargs))}" if kwargs else "not kwargs"
        watch.expect(f"len(args) == {len(args)} and {keys}")
        logs = names.only_appended_to(self.function)
        for position, name in enumerate(_positional_names(self.function, len(args))):
            store = functools.partial(args.__setitem__, position)
            watch.visit(args[position], Place(name, f"args[{position}]", name if name in logs else None, store))
        for key, value in list(kwargs.items()):
            store = functools.partial(kwargs.__setitem__, key)
            watch.visit(value, Place(key, f"kwargs[{constant(key)}]", key if key in logs else None, store))
        if isinstance(self.function, MethodType):
            watch.visit(self.function.__self__, Place("self", constant(self.function.__self__)))
        watch.visit(self.function, Place(name_of(self.function), constant(self.function)))

    def _stage(self, results: Results) -> tuple[Stage, list[Any]]:
        symbols, lifted = self.recorder.symbols, self.inputs.lifted
        passed = [symbol for symbol in symbols.backed if symbol not in symbols.replacements]
        if not any(item.entry.leaf.requires_grad for item in lifted):
            extents = [extent for item in lifted for extent in item.entry.value.meta.shape]
            in_types = {extent.node.expr for extent in extents if isinstance(extent, torch.SymInt)}
            passed = [symbol for symbol in passed if symbol not in in_types or self.inputs.is_transformed]
        parameters = [*(item.entry for item in lifted), *map(symbols.wrap, passed)]
        block = Block.close(self.recorder.root, parameters, results.outputs)
        values = [
            *(item.entry.value for item in lifted),
            *(value for node in block.graph.nodes for value in node.values),
        ]
        with private.on_real_tensors():  # this may import a backend
            placement = self.target.place([value.meta.device for value in values])
        return Stage(name_of(self.function), self.recorder, placement, block, results.writes), passed

    def _changes(self) -> list[tuple[Holder, dict[Any, Any], dict[Any, Any]]]:
        """The Python state that the trace has changed, as it was before and as it is."""
        states = [(holder, before, holder.read()) for holder, before in self.watch.holders]
        return [(holder, before, after) for holder, before, after in states if holder.changes(before, after)]

    # ---- trying again

    def _can_retreat(self) -> bool:
        return bool(self.plan.is_dynamic and self.recorder.symbols.backed) or self.session.has_rolled

    def _retreat(self, error: BaseException) -> BaseException:
        """Tries again with a humbler plan. When there is none, gives the error as the user should see it."""
        plan, session = self.plan, self.session
        if self.recorder.count > limits.OPS:
            return self._explained(error)
        if session.met_bare_test and not plan.explores and not plan.forks:
            raise _Again(replace(plan, explores=True))
        if plan.is_dynamic and self.recorder.symbols.backed:
            raise _Again(replace(plan, is_dynamic=False))
        if session.has_rolled:
            raise _Again(replace(plan, may_roll=False))
        explained = self._explained(error)
        left_by_merging = [
            *session.unbound.values(),
            *(item.storage.spoiled for item in self.recorder.aliases.values()),
        ]
        if wanted := (session.tests if explained in left_by_merging else session.wanted_forks) - plan.forks:
            raise _Again(_Plan(shared=plan.shared, forks=plan.forks | wanted), explained)
        return explained

    def _sharing(self, groups: list[set[str]]) -> _Plan:
        shared = self.plan.shared
        for group in groups:
            joined = group.union(*(other for other in shared if other & group))
            shared = [*(other for other in shared if not other & group), joined]
        return replace(self.plan, shared=shared)

    def _check_overlap(self, captured: Captured) -> None:
        """The program takes an input that it writes to for memory of its own. Where it is not, trace again."""
        items = [item for item in self.inputs.lifted if item.real is not None]
        reals: list[Any] = [item.real for item in items]
        written = frozenset(position for position, item in enumerate(items) if item in captured.results.written)
        positions = [[position for position, _ in group] for group in overlapping(reals, written)] if written else []
        positions += [[position] for position in written if overlaps_itself(reals[position])]
        if not positions:
            return

        def paths(position: int) -> set[str]:
            views = {place.path for place, _, _, whole in self.inputs.views if whole is items[position]}
            return views or {items[position].place.path}

        groups = [set().union(*map(paths, group)) for group in positions]
        if self.inputs.is_transformed or all(group in self.plan.shared for group in groups):
            raise CompileError(
                message(f"{' and '.join(sorted(groups[0]))} overlap, and are written to", details=["Clone one first."])
            )
        raise _Again(self._sharing(groups))

    def _explained(self, error: BaseException) -> BaseException:
        """Our refusal, where tracing is at fault. The program's own errors are left as eager would raise them."""
        error = error.__cause__ if isinstance(error, Escape) and error.__cause__ else error
        line = line_of(error)
        if isinstance(error, NameError):
            return self.session.unbound.get(self.session.variable_in(error) or "", error)
        if isinstance(error, RecursionError) and self.session.tests:
            return CompileError(message("this recursion ends only on tensor values", line, ["Write it with `while`."]))
        if isinstance(error, private.GuardOnDataDependentSymNode):
            return CompileError(
                message("Python needs a value here that comes from a tensor's data", line, self._advice(line))
            )
        if isinstance(error, UNTRACEABLE):
            op = getattr(error, "func", "this op")
            what = f"{op} cannot be compiled: torch cannot tell the sizes of its results without their data"
            return CompileError(message(what, line, ["Call it outside the compiled function."]))
        if not isinstance(error, Error) and any(
            hint in str(error) for hint in ("SymInt", "SymFloat", "SymBool", "symbolic")
        ):
            what = "this cannot take a number or a size that comes from a tensor's data"
            return CompileError(message(what, line, [str(error).splitlines()[0], *self._advice(line)]))
        if line and not isinstance(error, Error):
            error.add_note(f"  {line.quoted()}")
        return error

    def _advice(self, line: Line | None) -> list[str]:
        if line and line.file in self.watch.sourceless:
            return ["This may need the function's source, which is not at hand: put the function in a file."]
        return ["Keep it in a tensor (index with it, or use torch.where), or branch on it with `if` or `while`."]


def _is_real(item: Any) -> bool:
    return isinstance(item, Tensor) and not isinstance(item, private.FakeTensor)


def _positional_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    found = [
        name for name, item in parameters.items() if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]
    return [*found, *(f"args[{position}]" for position in range(len(found), count))][:count]
