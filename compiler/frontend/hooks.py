"""What rewritten code calls. On known values each hook does just what the Python that it replaces would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError
from kcompile.frontend import branches, paths
from kcompile.frontend.collecting import private_lists
from kcompile.frontend.functions import callee
from kcompile.frontend.loops import NotWorthRolling, Roll
from kcompile.frontend.paths import truth
from kcompile.frontend.recorder import active
from kcompile.frontend.session import UNTRACEABLE, Escape, session
from kcompile.frontend.symbols import SYMBOLIC, is_unbacked

__all__ = ["callee", "truth"]

# A loop of at most this many steps is unrolled: its steps fuse, and it compiles about as fast as one that is kept.
_SHORT = 16

Thunk = Callable[[], Any]


def nothing() -> None:
    pass


def branch(test: Any, then: Thunk, otherwise: Thunk) -> Any:
    return branches.branch(truth(test), then, otherwise)


def _test(test: Any, then: Thunk, otherwise: Thunk) -> Any:
    """A branch whose value is a condition."""
    condition = truth(test)
    if isinstance(condition, bool):
        return truth(then() if condition else otherwise())
    with session().testing():
        return branches.branch(condition, lambda: truth(then()), lambda: truth(otherwise()))


def both(first: Any, second: Thunk) -> Any:
    return _test(first, second, lambda: False)


def either(first: Any, second: Thunk) -> Any:
    return _test(first, lambda: True, second)


def neither(test: Any) -> Any:
    return paths.negated(truth(test))


def value_of_and(first: Any, second: Thunk) -> Any:
    return branch(first, second, lambda: first)


def value_of_or(first: Any, second: Thunk) -> Any:
    return branch(first, lambda: first, second)


def value_of_not(test: Any) -> Any:
    condition = neither(test)
    return condition.item() if isinstance(condition, Tensor) else condition


def error(make: Thunk) -> Any:
    """The exception of a `raise` or an `assert`."""
    return make() if session() is None else session().worded(make)


@contextmanager
def trying() -> Iterator[None]:
    """The body of a `try`. Its handlers must not take our refusals for the program's own errors."""
    tracing = session()
    if tracing is None:
        yield
        return
    tracing.try_depth += 1
    try:
        yield
    except (CompileError, NameError, *UNTRACEABLE) as caught:
        if isinstance(caught, NameError) and tracing.variable_in(caught) not in tracing.unbound:
            raise
        raise Escape from caught
    finally:
        tracing.try_depth -= 1


# ---- loops


@dataclass(frozen=True)
class _Steps:
    """A sequence that a loop can take by index."""

    count: Any
    item: Callable[[Any], Any]


def steps(function: Any, *args: Any) -> Any:
    """`function(*args)` as the iterable of a `for`, with what is symbolic in it left so."""
    if session() is None:
        return function(*args)
    if function is range and 1 <= len(args) <= 3:
        numbers = [callee(int)(arg) if isinstance(arg, Tensor) and not arg.is_floating_point() else arg for arg in args]
        if any(isinstance(number, torch.SymInt) for number in numbers):
            return _range(*((0, numbers[0]) if len(numbers) == 1 else numbers))
        return range(*numbers)
    inner = _indexable(args[0]) if len(args) == 1 else None
    if function is reversed and inner:
        return _Steps(inner.count, lambda index: inner.item(_position(inner.count - 1 - index)))
    if function is enumerate and inner:
        return _Steps(inner.count, lambda index: (index, inner.item(index)))
    return function(*map(plain, args))


def _range(start: Any, stop: Any, step: Any = 1) -> _Steps:
    span = stop - start if step > 0 else start - stop
    count = (span + abs(step) - 1) // abs(step)
    count = torch.sym_max(count, 0) if is_unbacked(count) else count if count > 0 else 0
    is_natural = step < 0 and not is_unbacked(stop) and stop >= -1
    return _Steps(count, lambda index: _position(start + index * step) if is_natural else start + index * step)


def _position(number: Any) -> Any:
    return active().bound(number) if is_unbacked(number) else number


def _indexable(iterable: Any) -> _Steps | None:
    if isinstance(iterable, range):
        return _range(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Tensor) and iterable.dim():
        return _Steps(iterable.size(0), lambda index: iterable[index])
    return iterable if isinstance(iterable, _Steps) else None


def plain(iterable: Any) -> Any:
    """The iterable of a `for` that Python runs itself."""
    return [iterable.item(index) for index in range(iterable.count)] if isinstance(iterable, _Steps) else iterable


def iterate(iterable: Any, body: Callable[[Any], None], stopped: Thunk) -> None:
    """A `for` loop. `stopped()` says whether a `break` or a `return` has ended it."""
    sequence = _indexable(iterable) if session() else None
    if sequence is not None:
        count = sequence.count
        if is_unbacked(count):
            return _roll_for(sequence, 0, body, stopped, private_lists(body))
        if session().may_roll and (isinstance(count, SYMBOLIC) or count > _SHORT):
            return _roll_or_unroll(sequence, body, stopped)
    _unroll(plain(iterable), body, stopped)


def _unroll(items: Any, body: Callable[[Any], None], stopped: Thunk) -> None:
    counter, has_stopped = _StepCounter(), truth(stopped())
    for item in items if has_stopped is not True else ():
        branches.branch(has_stopped, nothing, lambda item=item: body(item))  # type: ignore[misc]
        has_stopped = truth(stopped())
        if has_stopped is True:
            break
        counter.step()


def _roll_or_unroll(sequence: _Steps, body: Callable[[Any], None], stopped: Thunk) -> None:
    """The first step often differs, by giving a variable its type, so a second attempt leaves it out of the loop."""
    recorder, lists = active(), private_lists(body)
    for done in (0, 1):
        if truth(stopped()) is True or sequence.count <= done:
            return
        effects = len(recorder.scope.effects)
        try:
            _roll_for(sequence, done, body, stopped, lists)
        except NotWorthRolling:
            break
        except (Exception, Escape) as reason:
            del recorder.scope.effects[effects:]
            session().unrolled_because = reason
        else:
            session().has_rolled = True
            return
        if not done:
            body(sequence.item(0))
    _unroll((sequence.item(index) for index in range(done, int(sequence.count))), body, stopped)


def _roll_for(sequence: _Steps, done: int, body: Any, stopped: Thunk, lists: list[Any]) -> None:
    def step(index: Any) -> Any:
        body(sequence.item(index + done))
        return neither(stopped())

    Roll(step, sequence.count - done, (body, stopped), lists).run(neither(stopped()))


def repeat(test: Thunk, body: Thunk, stopped: Thunk) -> None:
    """A `while` loop. Python runs it for as long as its condition is known."""

    def goes_on() -> Any:
        return both(neither(stopped()), test)

    def step(_: Any) -> Any:
        body()
        return goes_on()

    counter = _StepCounter()
    while (condition := goes_on()) is True:
        body()
        counter.step()
    if condition is not False:
        Roll(step, None, (test, body, stopped)).run(condition)


class _StepCounter:
    """Refuses a loop that goes on adding ops, long before the limit on ops would."""

    def __init__(self) -> None:
        self._recorder = active() if session() else None
        self._ops, self._steps = self._recorder.count if self._recorder else 0, 0

    def step(self) -> None:
        if self._recorder is None or self._recorder.count == self._ops:
            return
        self._ops, self._steps = self._recorder.count, self._steps + 1
        if self._steps > limits.UNROLLED_STEPS:
            reason = session().unrolled_because
            raise self._recorder.refusal(
                f"this loop would be unrolled for more than {limits.UNROLLED_STEPS:,} steps",
                *([f"It cannot stay a loop: {str(reason).splitlines()[0]}"] if str(reason or "") else []),
                "Write it as `for i in range(n)`, with tensors that keep their shapes and no list that grows.",
            )
