"""Tracing one segment of a call: from its start, or from an eager region, to its end or to the next region.

An attempt follows a plan. If it fails, the next has a humbler one: constants for symbols, unrolled loops, a stop at a
test whose arms cannot be merged, or a stop at a call that has to run in eager.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType, TracebackType
from typing import Any, NoReturn

import torch

from kcompile import limits, progress
from kcompile.errors import CompileError, Error, Line, message
from kcompile.passes.pipeline import compiling
from kcompile.python import counts, lists, modes, outside, protocols
from kcompile.python.eager_regions import Pending, Site
from kcompile.python.flow import Tracer
from kcompile.python.frames import resume
from kcompile.python.guards import Origin, Place, tuple_of
from kcompile.python.history import History
from kcompile.python.inputs import Inputs
from kcompile.python.layout import cleanups, handlers
from kcompile.python.module_paths import ModulePaths
from kcompile.python.results import Results
from kcompile.python.sequences import Cursor
from kcompile.python.session import UNTRACEABLE, Escape, Interrupt, Region, Session, Stop, Why, session
from kcompile.python.state import CannotUndo
from kcompile.python.world import Shadow, World
from kcompile.trace import private
from kcompile.trace.blocks import Block
from kcompile.trace.devices import Target
from kcompile.trace.intercept import tracing
from kcompile.trace.overlap import overlapping, overlaps_itself
from kcompile.trace.recorder import NeedsWholeStorage, NeedsWholeTensors, Recorder
from kcompile.trace.stages import Stage
from kcompile.trace.user_code import is_about_symbols, line_of, located_by

_LOG = logging.getLogger("kcompile")
_EAGERS_TOO = ("a second time", "modified by an inplace operation")  # errors of a backward pass that no plan mends


@dataclass(frozen=True)
class Request:
    """A call to trace. That of a later segment is one of `resume`."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    history: History
    target: Target
    varying: dict[int, Any] = field(default_factory=dict)  # by id, what an earlier segment knows to change
    path: tuple[bool, ...] = ()  # how the tests that it would stop at come out, where there is no data to run on
    is_rehearsal: bool = False  # nothing is printed or logged
    modules: dict[int, str] = field(default_factory=dict)  # by id, the paths that an earlier segment has found


@dataclass(frozen=True)
class Captured:
    stage: Stage | None  # None if it runs no op
    inputs: Inputs
    results: Results
    symbols: list[Any]  # the stage's arguments after the tensors
    after: list[str]  # the lines that follow the run
    result: str  # an expression: for what the function returns, for a `Pending`, or for an error
    site: Site | None
    error: BaseException | None  # that the function raises, after its effects
    has_backward: bool  # that eager could run too
    has_tried: bool  # an op that may fail stands in a `try`
    guard_lines: dict[Any, Line | None]
    returned: Any  # as the trace holds it


@dataclass(frozen=True)
class _Plan:
    is_dynamic: bool = True
    may_roll: bool = True
    may_stack: bool = True
    retakes_views: bool = False
    shared: list[set[str]] = field(default_factory=list)
    forks: frozenset[Line | None] = frozenset()
    stop: Region | None = None  # its sites count the calls of this very plan
    failed_at: Region | None = None  # where the boldest plan with these forks failed


class _Again(BaseException):
    def __init__(self, plan: _Plan) -> None:
        self.plan = plan


def capture(request: Request, eagerly_because: str | None = None) -> Captured:
    """With a reason, the whole segment is an eager region."""
    plan = _Plan(stop=Region(Why.FALLBACK, request.name, None, (1,), eagerly_because) if eagerly_because else None)
    while True:
        attempt = _Attempt(request, plan)
        try:
            with progress.stage("tracing", attempt.count):
                captured = attempt.run()
        except _Again as again:
            plan = again.plan
            continue
        if not attempt.session.assumed_at - plan.forks or attempt.inputs.is_transformed:
            request.history.commit()
            return captured
        plan = replace(plan, forks=plan.forks | attempt.session.assumed_at, stop=None)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class _Attempt:
    def __init__(self, request: Request, plan: _Plan) -> None:
        self.request, self.plan, self.options = request, plan, request.target.options
        with private.without_modes():
            recorder = self.recorder = Recorder()
        world = self.world = World(request.history, recorder.symbols if plan.is_dynamic else None, request.varying)
        self.inputs = Inputs(recorder, world, request.target, plan.is_dynamic, plan.shared)
        self.session = Session(recorder, world, self.inputs, plan.may_roll, plan.may_stack, plan.forks, request.path)
        self.tracer = Tracer(self.session, plan.stop)
        world.lift, world.on_spec, world.key = self.inputs.lift_if_possible, self.inputs.from_spec, outside.key
        recorder.lift, recorder.retakes_views = self.inputs.lift, plan.retakes_views
        self.modules = ModulePaths(self.tracer.frames, world, request.modules)
        recorder.module = self.modules.current
        recorder.is_strict = self.options.strict or not request.target.has_library
        self.session.is_resumed = request.function is resume
        world.guards.constant(recorder.kept)

    def count(self) -> str:
        return f"{self.recorder.count:,} ops"

    def run(self) -> Captured:
        try:
            with compiling(), tracing(self.recorder), self.session.active(), self.tracer.running():
                start = modes.current()
                try:
                    with located_by(self.tracer.line):
                        captured = self._trace(start)
                finally:
                    for manager in reversed(self.session.entered):
                        manager.__exit__(None, None, None)
                    modes.restore(start)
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
            self._again(retakes_views=True)
        except counts.Foreseen:
            self._again()
        except lists.CannotStack:
            self._again(may_stack=False)
        except Interrupt as interrupt:
            self._fork_if_wanted(self.session.wanted_forks)
            self._stop_at(interrupt.region)
        finally:
            self.recorder.lift, self.recorder.module = None, str
        self._check_overlap(captured)
        return captured

    def _trace(self, start: modes.Modes) -> Captured:
        stop, error, returned = None, None, None
        try:
            returned = self.tracer.apply(*self._call())
        except Stop as stopped:
            stop = stopped
        except (Exception, Escape) as caught:
            error = self._retreat(caught)
            if isinstance(error, Error) or not (self._has_effects(start) or _holds_traced(error)):
                raise error from error.__cause__
        lists.check_unwritten()
        if stop is None:
            self._check_generators()
        self.world.guard_distinctness()
        results, constant = Results(self.inputs, is_final=stop is None), self.world.guards.constant
        try:
            with private.without_torch_function():
                results.replay([] if self.request.is_rehearsal else self.session.deferred)
                site, result = (
                    self._pending(stop, results)
                    if stop
                    else (
                        None,
                        results.expression(error or returned) if not error or _holds_traced(error) else constant(error),
                    )
                )
                after = results.lines()
            if (end := modes.current()) != start:
                after.insert(0, f"{constant(modes.repeat)}({constant(start)}, {constant(end)})")
            stage, symbols = self._stage(results)
        except _Refused as refusal:
            raise CompileError(*refusal.args) from None
        except CompileError as refusal:
            if stop is not None and len(stop.region.sites) > 1:
                self._stop_at(stop.region.widened(str(refusal).splitlines()[0]))
            raise self._retreat(refusal) from None
        # Eager would raise an error of the backward pass later, and so do we if nothing helps.
        failure = stage and stage.prepare_backward()
        has_backward = not any(words in str(failure) for words in _EAGERS_TOO)
        if failure and has_backward:
            self._retreat(failure)
            if isinstance(failure, CompileError):
                self.session.assumed_at |= self.session.tests
        has_tried, lines = self.session.has_tried, self.tracer.guard_lines
        return Captured(
            stage, self.inputs, results, symbols, after, result, site, error, has_backward, has_tried, lines, returned
        )

    def _call(self) -> tuple[Any, list[Any], dict[str, Any]]:
        """The function and its arguments, as the trace holds them."""
        world, function, args, kwargs = self.world, self.request.function, self.request.args, self.request.kwargs
        constant = world.guards.constant
        keys = f"list(kwargs) == {constant(list(kwargs))}" if kwargs else "not kwargs"
        world.guards.expect(f"len(args) == {len(args)} and {keys}", "other arguments were given")
        places = [
            Place(name, f"args[{k}]", Origin.ARGUMENT) for k, name in enumerate(positional_names(function, len(args)))
        ]
        if function is resume and args[1] is protocols.same:
            places[2] = Place("the results of an eager call", "args[2]", Origin.DATA)
        traced = list(map(world.read, args, places))
        named = {
            key: world.read(item, Place(key, f"kwargs[{constant(key)}]", Origin.ARGUMENT))
            for key, item in kwargs.items()
        }
        if function is resume:
            return resume, [*traced[:3], outside.contents(traced[3])], {}
        if type(function) is MethodType:
            parts = world.pinned(function.__func__, name_of(function)), world.pinned(function.__self__, "self")
            return MethodType(*(part.object for part in parts)), traced, named
        return world.pinned(function, name_of(function)).object, traced, named

    def _check_generators(self) -> None:
        """Python closes a generator when it loses the last reference to it, and only eager knows when that is."""
        for generator, region in self.session.generators:
            if generator.frame.pc > 0 and cleanups(generator.frame.instruction):
                raise Interrupt(region.widened("it is left unfinished inside `with` or `finally`"))

    def _has_effects(self, start: modes.Modes) -> bool:
        """Whether a call that ends in the program's own error has done something before it."""
        has_stores = any(isinstance(item, Shadow) and item.stores for item in self.world.written)
        has_written = any(item.entry.storage.writes for item in self.inputs.lifted)
        has_run = has_stores or has_written or bool(self.session.deferred or self.recorder.draws)
        has_run |= self.session.is_resumed or self.session.has_checked
        return self.recorder.scope is self.recorder.root and (has_run or modes.current() != start)

    def _pending(self, stop: Stop, results: Results) -> tuple[Site, str]:
        region = stop.region
        if self.options.strict and (region.why in (Why.ASKED, Why.FALLBACK) or region.reason):
            raise _Refused(
                message(
                    f"strict=True, but {region.name} would run in eager", region.line, filter(None, [region.reason])
                )
            )
        if region.name in ("register_hook", "retain_grad"):
            results.hooked = (
                getattr(stop.call[0], "__self__", None)
                if not stop.call[1] or type(stop.call[0]) is MethodType
                else stop.call[1][0]
            )
        parts = [results.expression(item) for item in (tuple(stop.frames), *stop.call)]
        # A loop over a list reaches other objects at each step, so each step is a site of its own.
        cursors = [item for frame in stop.frames for item in frame.stack if type(item) is Cursor]
        key = (
            *((frame.layout, frame.pc) for frame in stop.frames),
            *(int(cursor.index) for cursor in cursors if not cursor.steps.takes_symbols),
            region.why,
        )
        may_catch = any(not item.is_doomed for frame in stop.frames for item in handlers(frame.instruction))
        site = Site(region, key, may_catch, tuple(results.varying.values()), self.modules.paths)
        constant = self.world.guards.constant
        return site, f"{constant(Pending)}({constant(site)}, {', '.join(parts)}, {tuple_of(results.varying)})"

    def _stage(self, results: Results) -> tuple[Stage | None, list[Any]]:
        if not (results.outputs or results.writes or self.recorder.root.effects):
            return None, []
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
            placement = self.request.target.place([value.meta.device for value in values])
        return Stage(self.request.name, self.recorder, placement, block, results.writes), passed

    # ---- trying again

    def _again(self, **changes: Any) -> NoReturn:
        raise _Again(replace(self.plan, stop=None, **changes)) from None

    def _stop_at(self, region: Region) -> NoReturn:
        if self.plan.stop is not None and region.sites == self.plan.stop.sites:
            region = region.widened()
        if not region.sites:
            raise CompileError(message(f"{region.name} cannot be compiled here, nor be run in eager", region.line))
        raise _Again(replace(self.plan, stop=region)) from None

    def _fork_if_wanted(self, lines: set[Line | None]) -> None:
        if lines - self.plan.forks and not self.inputs.is_transformed:
            self._again(is_dynamic=True, may_roll=True, forks=self.plan.forks | lines, failed_at=None)

    def _retreat(self, caught: BaseException) -> BaseException:
        """Tries again with a humbler plan. When there is none, gives the error as the user should see it."""
        _LOG.debug("an attempt at tracing %s failed", self.request.name, exc_info=caught)
        plan, session, error = self.plan, self.session, caught.__cause__ if isinstance(caught, Escape) else caught
        assert error is not None
        failed_at = self.tracer.failed_at[1] if self.tracer.failed_at and self.tracer.failed_at[0] is error else None
        failed_at = failed_at or Region(Why.FALLBACK, self.request.name, line_of(error), (1,))
        if self.recorder.count <= limits.OPS:
            self._ask_for_numbers(error, failed_at)
            if plan.is_dynamic and self.recorder.symbols.backed:
                self._again(is_dynamic=False, failed_at=plan.failed_at or failed_at)
            if session.has_rolled or isinstance(error, CannotUndo) and plan.may_roll:
                self._again(may_roll=False, failed_at=plan.failed_at or failed_at)
            left_by_merging = [*session.unbound.values(), *(a.storage.spoiled for a in self.recorder.aliases.values())]
            self._fork_if_wanted(session.tests if error in left_by_merging else session.wanted_forks)
        is_the_programs = error is session.raised or isinstance(error, Error) and not isinstance(error, CompileError)
        explained = self._explained(error)
        if self.options.fallback and not is_the_programs and (plan.stop is None or plan.stop.sites != (1,)):
            reason = str(explained).partition("\n")[0]
            if plan.failed_at is not None and plan.failed_at.line == failed_at.line:
                bold = replace(plan, is_dynamic=True, may_roll=True, failed_at=None)
                raise _Again(replace(bold, stop=replace(plan.failed_at, reason=reason)))
            self._stop_at(replace(failed_at, reason=reason))
        return explained

    def _ask_for_numbers(self, error: BaseException, failed_at: Region) -> None:
        """If integers from data would mend the error, stops just after the op that gives the last of them."""
        cause = error if isinstance(error, private.GuardOnDataDependentSymNode) else error.__cause__
        if not isinstance(cause, private.GuardOnDataDependentSymNode) or self.inputs.is_transformed:
            return
        symbols, definitions = self.recorder.symbols, self.recorder.root.definitions
        wanted = set(filter(symbols.is_unbacked, symbols.roots(cause.cond)))
        if not wanted or not all(symbol.is_integer for symbol in wanted):
            return
        if wanted <= definitions.keys():
            last = max(definitions[symbol].order for symbol in wanted)
            if sites := next((sites for order, sites in self.tracer.marks if order > last), None):
                self._stop_at(Region(Why.VALUE, failed_at.name, failed_at.line, sites, refusal=self._explained(error)))
        elif cause is not error:  # a derivative needs what an arm has taken from data
            self._fork_if_wanted(self.session.tests)
        if not self.session.wanted_forks - self.plan.forks and len(failed_at.sites) > 1:
            self._stop_at(replace(failed_at, why=Why.EXACT, refusal=self._explained(error)))

    def _sharing(self, groups: list[set[str]]) -> _Plan:
        shared = self.plan.shared
        for group in groups:
            joined = group.union(*(other for other in shared if other & group))
            shared = [*(other for other in shared if not other & group), joined]
        return replace(self.plan, shared=shared, stop=None)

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
        vars(error).pop("_kcompile_line", None)
        advice = "Keep it in a tensor (index with it, or use torch.where), or branch on it with `if` or `while`."
        if isinstance(error, CannotUndo):
            what = "a branch or loop on tensor values changes an array or a generator of Python's or NumPy's"
            return CompileError(message(what, line, ["Use tensors and torch's random ops there."]))
        if isinstance(error, UNTRACEABLE):
            return CompileError(message("Python needs a value here that comes from a tensor's data", line, [advice]))
        if not isinstance(error, Error) and error is not self.session.raised and is_about_symbols(error):
            what = "this cannot take a number or a size that comes from a tensor's data"
            return CompileError(message(what, line, [str(error).splitlines()[0], advice]))
        if line and not isinstance(error, Error):
            error.add_note(f"  {line.quoted()}")
        return error.with_traceback(_traceback_at(line))


class _Refused(Exception):
    """No other plan would help."""


def _holds_traced(error: BaseException) -> bool:
    """Whether the program has put values into its exception that only the run gives."""
    return error is session().raised and outside.is_lazy((error.args, vars(error)))


def _traceback_at(line: Line | None) -> TracebackType | None:
    """The user's line, in place of the interpreter's own calls. The log has those."""
    if line is None:
        return None
    code = (lambda: inspect.currentframe()).__code__.replace(co_filename=line.file, co_name="compiled code")
    return TracebackType(None, FunctionType(code, globals())(), -1, line.number)


def positional_names(function: Any, count: int) -> list[str]:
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
