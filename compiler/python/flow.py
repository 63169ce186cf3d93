"""The interpreter on traced values: where a trace stops for a region, and what it does with a jump on data.

At such a jump the frame *parks*: its stack goes into variables, and a flag for each target says on which condition the
frame is there. The path that is furthest behind then runs as the arm of a branch until it has caught up, so the paths
are merged where they meet. `return`, `break` and `continue` are jumps like any other. A loop whose flag depends on
data, or that is long, is rolled: its body is traced as one step.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError, Line
from kcompile.python import branches, calls, counts, lists, modes, outside, paths, protocols
from kcompile.python.bytecode import Instruction
from kcompile.python.frames import Exit, Frame, Generator, Machine
from kcompile.python.layout import Loop, handlers, is_except
from kcompile.python.loops import NotWorthRolling, Roll
from kcompile.python.paths import AT, STACK, waiting
from kcompile.python.sequences import Cursor, Steps
from kcompile.python.session import UNTRACEABLE, Escape, Interrupt, Region, Session, Stop, Why
from kcompile.python.state import CannotUndo
from kcompile.trace import private
from kcompile.trace.intercept import check_interrupt
from kcompile.trace.symbols import SYMBOLIC, is_unbacked
from kcompile.trace.user_code import Author, author_of, is_about_symbols, note_line
from kcompile.trees import leaves

# A loop of at most this many steps is unrolled: its steps fuse, and it compiles about as fast as one that is kept.
_SHORT = 16
_SHORT_COMPREHENSION = 64  # its steps need not wait for each other, and so are often one kernel
_DEEPEST, _DEEPEST_IN_A_BRANCH = 1000, 8  # calls in progress; and those of one function whose recursion ends on data

_PARKED = Exit("parking")
_IDLE = ("pop", "jump", "nop", "leave")  # a path runs these before it parks, so that it meets the others sooner
_CONSUMER = ".consumer"  # of a generator that is being drained: what takes each item


@dataclass
class _Trip:
    """One run through a loop."""

    ops: int  # that the recorder had after the last step
    guards: int
    steps: int = 0
    steps_with_ops: int = 0
    attempts: int = 0  # at rolling it


@dataclass
class _Activation:
    """One run of a frame."""

    trips: dict[Loop, _Trip]
    tests: set[Line | None]  # on data, since the frame's paths last met
    limit: float = math.inf  # where a path has to park
    barrier: Sequence[Instruction] = ()  # handlers from outside the arm or step that is being traced


class Tracer(Machine):
    def __init__(self, session: Session, stop: Region | None) -> None:
        super().__init__()
        self.session, self.recorder, self.stop = session, session.recorder, stop
        self.marks: list[
            tuple[int, tuple[int, ...]]
        ] = []  # the calls that follow an op, each with the recorder's order
        self.failed_at: tuple[BaseException, Region] | None = None
        self.guard_lines: dict[Any, Line | None] = {}
        self._ticks = self._hidden = self._count = 0
        self._long = counts.LONG  # how many ops there must be for the next look at them
        self._active: list[_Activation] = []

    def line(self) -> Line | None:
        return next((f.line for f in reversed(self.frames) if author_of(f.layout.file) is Author.USER), None)

    # ---- calls

    @property
    def _can_stop(self) -> bool:
        return not self._hidden and self.recorder.scope is self.recorder.root

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._can_stop:
            return self._result(function, args, kwargs)
        check_interrupt()
        if self.recorder.count >= self._long:
            self._long = 2 * self.recorder.count
            self.session.inputs.foresee()
        sites, self._ticks = self.session.sites, self._ticks + 1
        sites.append(tick := self._ticks)
        if self._count != self.recorder.count:
            self._count = self.recorder.count
            self.marks.append((self.recorder.next_order(), tuple(sites)))
        try:
            if self.stop is not None and self.stop.sites[-1] == tick:
                raise Interrupt(self.stop, is_clean=True)
            return self._result(function, args, kwargs)
        except Interrupt as interrupt:
            if interrupt.is_clean and interrupt.region.sites[-1] == tick:
                self._stop(interrupt.region, function, args, kwargs)
            interrupt.is_clean = False
            raise
        except (Exception, Escape) as error:
            cause = error.__cause__ if isinstance(error, Escape) else error
            if self.failed_at is None or self.failed_at[0] is not cause:
                name = str(getattr(function, "__name__", type(function).__name__))
                self.failed_at = cause, Region(Why.FALLBACK, name, self.line(), tuple(sites))  # type: ignore[assignment]
            raise
        finally:
            sites.pop()

    def _stop(self, region: Region, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if self.session.entered:  # what a library's `with` has changed cannot be carried over
            raise Interrupt(region.widened())
        raise Stop(region, list(self.frames), (function, tuple(args), kwargs))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._hiding():
            return self._result(function, args, kwargs)

    def send(self, generator: Generator, value: Any, error: BaseException | None) -> Any:
        with self._hiding():
            return super().send(generator, value, error)

    @contextlib.contextmanager
    def _hiding(self) -> Iterator[None]:
        """Python's own stack is in use, so the frames above it could not be resumed."""
        self._hidden += 1
        try:
            yield
        except Interrupt as interrupt:
            interrupt.is_clean = False
            raise
        finally:
            self._hidden -= 1

    def _result(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        scope, guards = self.recorder.scope, self.recorder.symbols.guards
        effects, known = len(scope.effects), len(guards)
        try:
            result = calls.callee(function, args, kwargs)
        except Exception as error:
            note_line(error, self.recorder.line())
            raise
        if len(guards) > known:
            self.guard_lines = {guard.expr: self.line() for guard in guards[known:]} | self.guard_lines
        if type(result) is Frame:
            return self.run(result).value
        if any(not node.is_random for node in scope.effects[effects:]) and self.is_in_try(must_go_on=True):
            self.session.has_tried = True
            if self.session.world.history.catches_errors:
                self.session.eagerly(getattr(function, "__name__", "an op"), is_clean=False)
        return result

    def finish(self, frame: Frame, first: Callable[[], Any] | None) -> Exit:
        is_in_branch = self.recorder.scope is not self.recorder.root
        if (
            is_in_branch
            and sum(other.layout is frame.layout and bool(other.parked) for other in self.frames) > _DEEPEST_IN_A_BRANCH
        ):
            raise self.recorder.refusal("this recursion ends only on tensor values", "Write it with `while`.")
        if len(self.frames) > _DEEPEST:
            raise RecursionError("maximum recursion depth exceeded")
        self._active.append(_Activation({}, set()))
        try:
            return self._settle(frame, math.inf) if (outcome := self.execute(frame, first)) is _PARKED else outcome
        finally:
            self._active.pop()

    def can_drain(self, generator: Generator) -> bool:
        """Whether the loop of a generator expression is worth rolling, for which it must not be suspended."""
        source = generator.frame.locals.get(".0")
        if generator.frame.pc or type(source) is not Cursor or not source.steps.takes_symbols:
            return False
        return isinstance(count := source.steps.count(), SYMBOLIC) or count > _SHORT_COMPREHENSION

    def drain(self, generator: Generator, consume: Any) -> None:
        generator.frame.locals[_CONSUMER] = consume
        self.call(next, generator, None)

    def _yield(self, frame: Frame, _: Any) -> Exit | None:
        if _CONSUMER not in frame.locals:
            return super()._yield(frame, None)
        frame.stack.append(self.call(frame.locals[_CONSUMER], frame.stack.pop()))
        return None

    def _globals(self, frame: Frame, _: Any) -> None:
        self.session.world.namespace(frame.globals)
        super()._globals(frame, None)

    # ---- errors

    def handler(self, frame: Frame, error: BaseException) -> Instruction | None:
        """The user's handlers must not take our refusals, or a lack of symbols, for the program's own errors."""
        if isinstance(error, Exception):
            note_line(error, self.line())
        is_ours = isinstance(error, (CompileError, *UNTRACEABLE)) or is_about_symbols(error)
        if error is not self.session.raised and (is_ours or not isinstance(error, (Exception, GeneratorExit))):
            return None
        found = super().handler(frame, error)
        return None if found in self._active[-1].barrier else found

    def _raise(self, frame: Frame, count: int) -> None:
        try:
            super()._raise(frame, count)
        except BaseException as error:
            if count > 0 and not isinstance(error, (Interrupt, Stop, Escape, CompileError)):
                self.session.raised = error
            raise

    def unbound(self, name: str) -> BaseException:
        return self.session.unbound.get(name) or super().unbound(name)

    def is_in_try(self, must_go_on: bool, inner: Sequence[Instruction] = ()) -> bool:
        """Whether an error here might be caught, and with `must_go_on`, not be raised again."""
        frames = [frame for frame in self.frames if frame.layout.file != protocols.__file__]
        for item in (item for frame in self.frames for item in (*frame.stack, *frame.locals.values())):
            if type(item) is MethodType and getattr(item.__func__, "__name__", "") == "__exit__":
                if type(item.__self__) is contextlib.suppress:
                    return True
                generator = getattr(item.__self__, "__dict__", {}).get("gen")
                frames += [generator.frame] if type(generator) is Generator else []
        found = [*inner, *(handler for frame in frames for handler in handlers(frame.instruction))]
        return any(is_except(handler) and not (must_go_on and handler.is_doomed) for handler in found)

    def _check(self, barrier: Sequence[Instruction], condition: Any, error: BaseException) -> None:
        with self.recorder.at(note_line(error, None)):
            if self.is_in_try(must_go_on=False, inner=barrier):
                raise self.recorder.refusal(
                    "this error depends on tensor values, and a compiled `try` could not catch it",
                    "Test the condition with `if`, or put the `try` around the call of the compiled function.",
                )
            if len(error.args) > 1 or isinstance(error, KeyError) or any(name[0] != "_" for name in vars(error)):
                self.session.assumed_at |= self._active[-1].tests  # the program can raise only a class and a text
            error.args = tuple(outside.frozen(error.args, outside.worded))
            self.recorder.require(condition, type(error), str(error))
            self.session.has_checked = True

    # ---- paths

    def perform(self, frame: Frame, instruction: Instruction) -> Exit | None:
        if instruction.pc >= self._active[-1].limit and not instruction.is_doomed:
            if instruction.op not in _IDLE or instruction.head_of:
                return self._park(frame, {instruction.pc: True})
        if instruction.head_of is not None and self._rolls(frame, instruction.head_of):
            return _PARKED
        return super().perform(frame, instruction)

    def _jump_if(self, frame: Frame, sense: bool) -> Exit | None:
        if type(condition := frame.stack[-1]) is bool:
            return super()._jump_if(frame, sense)
        session, line = self.session, self.recorder.line()
        session.tests.add(line)
        frame.stack.pop()
        if line in session.forks and self.recorder.scope is self.recorder.root and not private.transforms_active():
            if (decision := next(session.path, None)) is None:
                region = Region(Why.TEST, "a test", line, (*session.sites, 0))
                if not self._can_stop:
                    raise Interrupt(region.widened())
                frame.pc = frame.at
                self._stop(region, bool, (condition,), {})
            frame.stack.append(decision)
            return super()._jump_if(frame, sense)
        self._active[-1].tests.add(line)
        following = frame.pc
        self._jump(frame, None)
        taken, other = (frame.pc, following) if sense else (following, frame.pc)
        return self._park(
            frame, {taken: condition, other: paths.negated(condition)} if taken != other else {taken: True}
        )

    def _park(self, frame: Frame, flags: dict[int, Any]) -> Exit:
        others = [frame.parked[pc][1] for pc in flags if pc in (frame.parked or ())]
        if any(settings != modes.current() for settings in others):  # paths meet that have set other modes
            self.session.assumed_at |= self._active[-1].tests
        frame.parked = (frame.parked or {}) | dict.fromkeys(flags, (len(frame.stack), modes.current()))
        frame.locals.update({f"{STACK}{depth}": item for depth, item in enumerate(frame.take(len(frame.stack)))})
        frame.locals.update({f"{AT}{pc}": flag for pc, flag in flags.items()})
        return _PARKED

    def _unpark(self, frame: Frame, pc: int) -> None:
        """The frame goes on from here, and is nowhere else."""
        depth, settings = frame.parked[pc]
        frame.pc, frame.stack[:] = pc, [frame.locals[f"{STACK}{position}"] for position in range(depth)]
        for name in [name for name in frame.locals if name.startswith((AT, STACK))]:
            del frame.locals[name]
        modes.restore(settings)

    def _move(self, frame: Frame, old: int, new: int) -> None:
        frame.locals[f"{AT}{new}"], frame.parked[new] = frame.locals.pop(f"{AT}{old}"), frame.parked[old]

    def _settle(self, frame: Frame, limit: float, is_parked: bool = True) -> Exit:
        """Runs the frame's paths until all have come as far as `limit`."""
        active, instructions = self._active[-1], frame.layout.instructions
        before, active.limit = active.limit, limit
        try:
            outcome = _PARKED if is_parked else self.execute(frame)
            while outcome is _PARKED:
                flags = waiting(frame)
                pc = min(flags, key=lambda pc: (not instructions[pc].is_doomed, pc))
                if len(flags) == 1:
                    frame.locals[f"{AT}{pc}"] = True
                if pc >= limit and not instructions[pc].is_doomed:
                    break
                if len(flags) > 1:
                    self._split(frame, pc, flags, limit)
                    continue
                if limit == math.inf:
                    active.tests.clear()
                self._unpark(frame, pc)
                outcome = self.execute(frame)
        finally:
            active.limit = before
        if outcome is not _PARKED and limit != math.inf:
            raise self.recorder.refusal("a generator yields inside a branch or loop on tensor values")
        return outcome

    @contextlib.contextmanager
    def _apart(self, barrier: Sequence[Instruction], scope: Any) -> Iterator[None]:
        """Traces what may not run, unless it turns out to be traced in `scope` after all."""
        active, settings, entered = self._active[-1], modes.current(), list(self.session.entered)
        before = active.barrier
        active.barrier = before if self.recorder.scope is scope else [*before, *barrier]
        try:
            yield
            if self.recorder.scope is not scope and entered != self.session.entered:
                raise self.recorder.refusal("a branch or loop on tensor values leaves a `with`")
        finally:
            active.barrier = before
            modes.restore(settings)

    @contextlib.contextmanager
    def _forking_on_error(self) -> Iterator[None]:
        """If this fails, the next attempt stops at the tests that have led here, and traces what follows apart."""
        scope = self.recorder.scope
        try:
            yield
        except (Exception, Escape, Interrupt) as error:
            if error is self.session.raised and self.recorder.scope is scope:
                raise
            self.session.wanted_forks |= self._active[-1].tests
            if isinstance(error, Interrupt):
                error.is_clean = False
            if isinstance(error, Exception):
                note_line(error, self.line())
                raise Escape from error
            raise

    def _split(self, frame: Frame, pc: int, flags: dict[int, Any], limit: float) -> None:
        instruction = frame.layout.instructions[pc]
        loop, condition = instruction.loop, flags.pop(pc)
        if instruction.op == "again":
            self._again(frame, None, loop)
            return self._move(frame, pc, loop.first)
        if instruction.head_of and instruction.op != "step":
            with self._forking_on_error():
                return self._roll_while(frame, instruction.head_of, condition)
        bound = min(limit, math.inf if loop is None else loop.head if pc < loop.head else loop.again)
        barrier = [handler for at in (pc, *flags) for handler in handlers(frame.layout.instructions[at])]
        scope, ends = self.recorder.scope, list[int]()

        def then() -> None:
            with self._apart(barrier, scope):
                self._unpark(frame, pc)
                self._settle(frame, min(bound, *flags), is_parked=False)
            ends[:] = waiting(frame)

        def otherwise() -> None:
            del frame.locals[f"{AT}{pc}"]
            if self.recorder.scope is not scope:
                with self._apart(barrier, scope):
                    self._settle(frame, min(bound, *ends))

        frame.at = pc if not instruction.is_doomed and frame.instruction.op != "jump_if" else frame.at
        with self._forking_on_error():
            branches.branch(
                condition, then, otherwise, frame, self._active[-1].tests, functools.partial(self._check, barrier)
            )
        return None

    # ---- loops

    def _trip(self, loop: Loop) -> _Trip:
        return self._active[-1].trips.setdefault(loop, _Trip(self.recorder.count, len(self.recorder.symbols.guards)))

    def _enter(self, frame: Frame, _: Any) -> None:
        self._active[-1].trips.pop(frame.instruction.next.loop, None)  # type: ignore[union-attr]

    def _again(self, frame: Frame, _: Any, loop: Loop | None = None) -> None:
        """Refuses a loop that goes on adding ops, long before the limit on ops would."""
        trip = self._trip(loop or frame.instruction.loop)
        trip.steps, trip.steps_with_ops = trip.steps + 1, trip.steps_with_ops + (trip.ops != self.recorder.count)
        trip.ops, trip.guards = self.recorder.count, len(self.recorder.symbols.guards)
        if trip.steps_with_ops > limits.UNROLLED_STEPS:
            reason = self.session.unrolled_because
            raise self.recorder.refusal(
                f"this loop would be unrolled for more than {limits.UNROLLED_STEPS:,} steps",
                *([f"It cannot stay a loop: {str(reason).splitlines()[0]}"] if str(reason or "") else []),
                "Write it as `for i in range(n)`, with tensors that keep their shapes and no list that grows.",
            )

    def _rolls(self, frame: Frame, loop: Loop) -> bool:
        """Rolls a loop that is long, or whose length changes. The frame is then parked after it."""
        trip, session = self._trip(loop), self.session
        if (
            trip.attempts > 1
            or frame.layout.file == protocols.__file__
            or loop.yields
            and _CONSUMER not in frame.locals
        ):
            return False
        frame.at = loop.head
        if frame.instruction.op != "step":
            has_guarded = len(self.recorder.symbols.guards) > trip.guards
            if not (session.may_roll and trip.steps_with_ops and (trip.steps >= _SHORT or has_guarded)):
                return False
            return self._attempt(frame, loop, lambda: self._roll_while(frame, loop, True))
        cursor = frame.stack[-1]
        if type(cursor) is not Cursor or not cursor.is_private or trip.steps != trip.attempts:
            return False
        short = _SHORT_COMPREHENSION if loop.is_comprehension else _SHORT
        steps = cursor.steps if cursor.steps.takes_symbols else session.may_roll and lists.stacked(cursor.steps, short)
        if not steps:
            return False
        count = steps.count() - cursor.index
        if not is_unbacked(count) and not (
            session.may_roll and (count > 0 if type(count) in SYMBOLIC else count + trip.steps > short)
        ):
            return False
        # The first step often differs, by giving a variable its type, so a second attempt leaves it out of the loop.
        trip.attempts += 1
        if self._attempt(frame, loop, lambda: self._roll_for(frame, loop, steps, cursor, count)):
            return True
        if is_unbacked(count) and private.transforms_active():
            raise Escape from session.unrolled_because
        if steps is not cursor.steps and trip.attempts > 1:
            raise lists.CannotStack
        return False

    def _attempt(self, frame: Frame, loop: Loop, roll: Callable[[], None]) -> bool:
        """Tries to keep a loop that could be unrolled as well. A failure leaves no trace."""
        session, recorder, trip = self.session, self.recorder, self._trip(loop)
        effects, in_use, wanted = len(recorder.scope.effects), recorder.symbols.in_use, set(session.wanted_forks)
        self._park(frame, {loop.head: True})
        steps = trip.steps
        try:
            roll()
        except (Exception, Escape, Interrupt) as reason:
            if isinstance(reason, CannotUndo):
                raise Escape from reason
            del recorder.scope.effects[effects:]
            recorder.symbols.in_use, session.wanted_forks = in_use or bool(recorder.symbols.backed), wanted
            logging.getLogger("kcompile").debug("a loop at %s was not rolled", self.line(), exc_info=reason)
            session.unrolled_because = reason.__cause__ if isinstance(reason, Escape) else reason
            trip.steps, trip.attempts = steps, 2 if isinstance(reason, (NotWorthRolling, Interrupt)) else trip.attempts
            self._unpark(frame, loop.head)
            return False
        session.has_rolled = True
        return True

    def _roll_for(self, frame: Frame, loop: Loop, steps: Steps, cursor: Cursor, count: Any) -> None:
        first, is_stacked = cursor.index, steps is not cursor.steps
        head, scope = frame.layout.instructions[loop.head], self.recorder.scope
        test: Any = head.next.next  # type: ignore[union-attr]
        body, end = test.next, test.target

        def step(index: Any) -> Any:
            with self._apart(handlers(head), scope):
                self._unpark(frame, loop.head)
                frame.pc = body.pc
                frame.stack.append(item := steps.item(index + first))
                if is_stacked:
                    self.session.rows |= {id(row): row for row in leaves(item) if isinstance(row, Tensor)}
                self._settle(frame, loop.again, is_parked=False)
            if is_stacked:
                exits = [frame.layout.instructions[pc] for pc in waiting(frame) if pc != loop.again]
                live = {name for place in (end, *exits) for name in place.live}
                lists.check_exit(map(frame.locals.get, live), any(not place.is_doomed for place in exits))
            return waiting(frame).get(loop.again, False)

        self._move(frame, loop.head, loop.again)
        Roll(step, count, frame, loop.head, self._active[-1].tests).run(True)
        frame.at, self._trip(loop).attempts = loop.head, 2
        slot = f"{STACK}{frame.parked[loop.head][0] - 1}"
        frame.locals[slot] = replace(frame.locals[slot], steps=Steps("items", ((),)), index=0)

    def _roll_while(self, frame: Frame, loop: Loop, condition: Any) -> None:
        scope, self._trip(loop).attempts = self.recorder.scope, 2

        def step(_: Any) -> Any:
            with self._apart(handlers(frame.layout.instructions[loop.head]), scope):
                self._unpark(frame, loop.head)
                self._settle(frame, loop.again, is_parked=False)
                if loop.again in waiting(frame):
                    self._move(frame, loop.again, loop.first)
                    self._settle(frame, loop.head)
            frame.at = loop.first
            return frame.locals.pop(f"{AT}{loop.head}", False)

        del frame.locals[f"{AT}{loop.head}"]
        frame.at = loop.first
        Roll(step, None, frame, loop.head, self._active[-1].tests).run(condition)
