"""Tracing one call of a function."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, Error, Line, message
from kcompile.frontend import private, sourceless
from kcompile.frontend.blocks import Block
from kcompile.frontend.devices import Target
from kcompile.frontend.history import History
from kcompile.frontend.inputs import Inputs
from kcompile.frontend.intercept import tracing
from kcompile.frontend.overlap import overlapping, overlaps_itself
from kcompile.frontend.recorder import NeedsWholeStorage, Recorder
from kcompile.frontend.results import Results
from kcompile.frontend.session import UNTRACEABLE, Escape, Session
from kcompile.frontend.stages import Stage
from kcompile.frontend.state import Holder, Snapshot
from kcompile.frontend.user_code import line_of
from kcompile.frontend.watch import Place, Watch


@dataclass(frozen=True)
class Captured:
    stage: Stage
    inputs: Inputs
    results: Results
    symbols: list[Any]  # the stage's arguments after the tensors
    after: list[str]  # the lines that follow the run


@dataclass(frozen=True)
class _Plan:
    """How bold an attempt is. What fails with symbols or with loops kept may still work without."""

    is_dynamic: bool = True
    may_roll: bool = True
    explores: bool = False  # finds branches by running the function along each path
    shared: list[set[str]] = field(default_factory=list)


class _Again(Exception):
    def __init__(self, plan: _Plan) -> None:
        self.plan = plan


def capture(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], history: History, target: Target
) -> Captured:
    plan = _Plan()
    while True:
        try:
            captured = _Attempt(function, history, target, plan).run(args, kwargs)
        except _Again as again:
            plan = again.plan
        else:
            history.commit()
            return captured


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class _Attempt:
    def __init__(self, function: Callable[..., Any], history: History, target: Target, plan: _Plan) -> None:
        self.function, self.target, self.plan = function, target, plan
        with private.without_modes():
            self.recorder = Recorder()
        self.inputs = Inputs(self.recorder, history, target, plan.is_dynamic, plan.shared)
        symbols = self.recorder.symbols if plan.is_dynamic else None
        self.watch = self.inputs.watch = Watch(history, symbols, self.inputs.from_spec)
        self.session = Session(self.recorder, self.watch, self.inputs, plan.may_roll)
        self.recorder.lift = self.inputs.lift

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured:
        tracer = sys.gettrace()
        try:
            with tracing(self.recorder), self.session.entered():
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
        except (Exception, Escape) as error:
            self._retreat()
            cause = error.__cause__ if isinstance(error, Escape) and error.__cause__ else error
            raise self._explained(cause) from cause.__cause__
        finally:
            sys.settrace(tracer)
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
        function = self.function

        def call() -> Any:
            return function(*args, **kwargs)

        grad_mode = torch.is_grad_enabled()
        sys.settrace(self.watch.on_call)
        returned = sourceless.explore(call) if self.plan.explores else call()
        sys.settrace(None)
        self.watch.check_generators()
        results = Results(self.inputs)
        with private.without_torch_function():
            after = results.lines(returned, self.session.deferred, self._changes())
        if torch.is_grad_enabled() != grad_mode:
            after.insert(0, f"torch.set_grad_enabled({not grad_mode})")
        stage, symbols = self._stage(results)
        self._trace_backward(stage)
        return Captured(stage, self.inputs, results, symbols, after)

    def _trace_backward(self, stage: Stage) -> None:
        if not stage.is_differentiable:
            return
        before = Snapshot([], self.watch.holders)
        sys.settrace(self.watch.on_call)  # a custom Function's backward reads globals too
        stage.prepare_backward(may_fail=not self._can_retreat())
        sys.settrace(None)
        for slot in before.undo()[0]:
            what = f"a hook or a backward method changes {slot}, which a compiled backward pass would not do"
            raise CompileError(message(what, details=["Register the hook outside the compiled function."]))

    def _visit_call(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        watch, constant = self.watch, self.watch.source.constant
        keys = f"list(kwargs) == {constant(list(kwargs))}" if kwargs else "not kwargs"
        watch.expect(f"len(args) == {len(args)} and {keys}")
        for position, name in enumerate(_positional_names(self.function, len(args))):
            store = functools.partial(args.__setitem__, position)
            watch.visit(args[position], Place(name, f"args[{position}]", store=store))
        for key, value in list(kwargs.items()):
            watch.visit(value, Place(key, f"kwargs[{constant(key)}]", store=functools.partial(kwargs.__setitem__, key)))
        if isinstance(self.function, MethodType):
            watch.visit(self.function.__self__, Place("self", constant(self.function.__self__)))
        watch.visit(self.function, Place(name_of(self.function), constant(self.function)))

    def _stage(self, results: Results) -> tuple[Stage, list[Any]]:
        symbols, lifted = self.recorder.symbols, self.inputs.lifted
        names = [symbol for symbol in symbols.backed if symbol not in symbols.replacements]
        if not any(item.entry.leaf.requires_grad for item in lifted):
            extents = [extent for item in lifted for extent in item.entry.value.meta.shape]
            in_types = {extent.node.expr for extent in extents if isinstance(extent, torch.SymInt)}
            names = [symbol for symbol in names if symbol not in in_types or self.inputs.is_transformed]
        parameters = [*(item.entry for item in lifted), *map(symbols.wrap, names)]
        block = Block.close(self.recorder.root, parameters, results.outputs)
        values = [
            *(item.entry.value for item in lifted),
            *(value for node in block.graph.nodes for value in node.values),
        ]
        with private.on_real_tensors():  # this may import a backend
            placement = self.target.place([value.meta.device for value in values])
        return Stage(name_of(self.function), self.recorder, placement, block, results.writes), names

    def _changes(self) -> list[tuple[Holder, dict[Any, Any], dict[Any, Any]]]:
        """The Python state that the trace has changed, as it was before and as it is."""
        states = [(holder, before, holder.read()) for holder, before in self.watch.holders]
        return [(holder, before, after) for holder, before, after in states if holder.changes(before, after)]

    # ---- trying again

    def _can_retreat(self) -> bool:
        return bool(self.plan.is_dynamic and self.recorder.symbols.backed) or self.session.has_rolled

    def _retreat(self) -> None:
        if self.session.met_bare_test and not self.plan.explores:
            raise _Again(replace(self.plan, explores=True))
        if self.plan.is_dynamic and self.recorder.symbols.backed:
            raise _Again(replace(self.plan, is_dynamic=False))
        if self.session.has_rolled:
            raise _Again(replace(self.plan, may_roll=False))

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
        line = line_of(error)
        if isinstance(error, NameError):
            return self.session.unbound.get(self.session.variable_in(error) or "", error)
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
    names = [
        name for name, item in parameters.items() if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]
    return [*names, *(f"args[{position}]" for position in range(len(names), count))][:count]
