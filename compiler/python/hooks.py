"""What rewritten code calls. On known values each hook does just what the Python that it replaces would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kcompile import limits
from kcompile.errors import CompileError
from kcompile.python import branches, paths
from kcompile.python.collecting import Collected, private_lists
from kcompile.python.functions import Text, callee
from kcompile.python.loops import NotWorthRolling, Roll
from kcompile.python.paths import truth
from kcompile.python.session import UNTRACEABLE, Escape, session
from kcompile.trace.private import guard_or_false
from kcompile.trace.recorder import active
from kcompile.trace.symbols import SYMBOLIC, is_unbacked

__all__ = ["callee", "truth"]

# A loop of at most this many steps is unrolled: its steps fuse, and it compiles about as fast as one that is kept.
_SHORT = 16
_SHORT_COMPREHENSION = 64  # its steps need not wait for each other, and so are often one kernel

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


def text(function: Any, *parts: Any) -> Any:
    """An f-string that is an argument of `print`. A part is a string, or a value, a conversion and a format."""
    words = Text(session().recorder.frozen(parts) if session() and function is print else parts)
    return words if session() and function is print else str(words)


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


def steps(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)` as the iterable of a `for`, with what is symbolic in it left so."""
    if session() is None:
        return function(*args, **kwargs)
    if function is range and 1 <= len(args) <= 3:
        numbers = [callee(int)(arg) if isinstance(arg, Tensor) and not arg.is_floating_point() else arg for arg in args]
        if any(isinstance(number, torch.SymInt) for number in numbers):
            return _range(*((0, numbers[0]) if len(numbers) == 1 else numbers))
        return range(*numbers)
    if isinstance(owner := getattr(function, "__self__", None), Tensor):
        function, args = torch.unbind, (owner, *args)
    inner = _indexable(args[0]) if args else None
    if function is reversed and inner:
        return _Steps(inner.count, lambda index: inner.item(_position(inner.count - 1 - index)))
    if function is enumerate and inner:
        (start,) = (*args[1:], *kwargs.values()) or (0,)
        return _Steps(inner.count, lambda index: (index + start, inner.item(index)))
    if function is torch.unbind and inner:
        (dim,) = (*args[1:], *kwargs.values()) or (0,)
        return _Steps(args[0].size(dim), lambda index: args[0].select(dim, index))
    if function is zip and inner and len(all_steps := [item for item in map(_indexable, args) if item]) == len(args):
        counts = [item.count for item in all_steps]
        if not kwargs.get("strict") or all(guard_or_false(count == counts[0]) for count in counts):
            return _Steps(reduce(torch.sym_min, counts), lambda index: tuple(item.item(index) for item in all_steps))
    return callee(function)(*map(plain, args), **kwargs)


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
    if isinstance(iterable, Collected) and iterable.is_whole and not iterable.earlier:
        return _Steps(iterable.size(), iterable.row)
    return iterable if isinstance(iterable, _Steps) else None


def plain(iterable: Any) -> Any:
    """The iterable of a `for` that Python runs itself."""
    return [iterable.item(index) for index in range(iterable.count)] if isinstance(iterable, _Steps) else iterable


def iterate(iterable: Any, body: Callable[[Any], None], stopped: Thunk, short: int = _SHORT) -> None:
    """A `for` loop. `stopped()` says whether a `break` or a `return` has ended it."""
    sequence = _indexable(iterable) if session() else None
    if sequence is not None:
        count = sequence.count
        if is_unbacked(count):
            return _roll_for(sequence, 0, body, stopped, private_lists(body))
        if session().may_roll and (isinstance(count, SYMBOLIC) or count > short):
            return _roll_or_unroll(sequence, body, stopped)
    _unroll(plain(iterable), body, stopped)


def comprehend(iterable: Any, step: Callable[[Any, Any], Any]) -> Any:
    """A list comprehension. `step(item, keep)` calls `keep` with the item's element, if it has one."""
    elements: list[Any] = []
    iterate(iterable, lambda item: step(item, lambda element: elements.append(element)), nothing, _SHORT_COMPREHENSION)
    return elements


def total(function: Any, iterable: Any, step: Callable[[Any, Any], Any]) -> Any:
    """`sum` of a comprehension, unless the name has another meaning."""
    if function is not sum:
        return callee(function)(comprehend(iterable, step))
    result = 0

    def add(element: Any) -> None:
        nonlocal result
        result = result + element

    iterate(iterable, lambda item: step(item, add), nothing, _SHORT_COMPREHENSION)
    return result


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
    lists = private_lists(body)
    for done in (0, 1):
        if truth(stopped()) is True or sequence.count <= done:
            return
        try:
            if _has_rolled(lambda done=done: _roll_for(sequence, done, body, stopped, lists)):  # type: ignore[misc]
                return
        except NotWorthRolling:
            break
        if not done:
            body(sequence.item(0))
    _unroll((sequence.item(index) for index in range(done, int(sequence.count))), body, stopped)


def _has_rolled(roll: Thunk) -> bool:
    """Tries to keep a loop that could be unrolled as well. A failure leaves no trace."""
    tracing, recorder = session(), active()
    effects, used_symbols, wanted = len(recorder.scope.effects), recorder.symbols.in_use, set(tracing.wanted_forks)
    try:
        roll()
    except (Exception, Escape) as reason:
        del recorder.scope.effects[effects:]
        recorder.symbols.in_use, tracing.wanted_forks = used_symbols or bool(recorder.symbols.backed), wanted
        if isinstance(reason, NotWorthRolling):
            raise
        tracing.unrolled_because = reason
        return False
    tracing.has_rolled = True
    return True


def _roll_for(sequence: _Steps, done: int, body: Any, stopped: Thunk, lists: list[Any]) -> None:
    def step(index: Any) -> Any:
        body(sequence.item(index + done))
        return neither(stopped())

    Roll(step, sequence.count - done, (body, stopped), lists).run(neither(stopped()))


def repeat(test: Thunk, body: Thunk, stopped: Thunk) -> None:
    """A `while` loop. Python runs it while its condition is known, unless it proves long, or its length changes."""

    def goes_on() -> Any:
        condition = both(neither(stopped()), test)
        return condition if isinstance(condition, bool) else session().decided(condition)

    def step(_: Any) -> Any:
        body()
        return goes_on()

    def roll(condition: Any) -> None:
        Roll(step, None, (test, body, stopped)).run(condition)

    counter, may_roll = _StepCounter(), session() is not None and session().may_roll
    guards = active().symbols.guards if may_roll else []
    while True:
        assumed = len(guards)
        if (condition := goes_on()) is not True:
            break
        if may_roll and counter.steps and (counter.steps >= _SHORT or len(guards) > assumed):
            may_roll = False
            with suppress(NotWorthRolling):
                if _has_rolled(lambda: roll(True)):
                    return
        body()
        counter.step()
    if condition is not False:
        with session().forking_on_error():
            roll(condition)


class _StepCounter:
    """Refuses a loop that goes on adding ops, long before the limit on ops would."""

    def __init__(self) -> None:
        self._recorder = active() if session() else None
        self._ops, self.steps = self._recorder.count if self._recorder else 0, 0

    def step(self) -> None:
        if self._recorder is None or self._recorder.count == self._ops:
            return
        self._ops, self.steps = self._recorder.count, self.steps + 1
        if self.steps > limits.UNROLLED_STEPS:
            reason = session().unrolled_because
            raise self._recorder.refusal(
                f"this loop would be unrolled for more than {limits.UNROLLED_STEPS:,} steps",
                *([f"It cannot stay a loop: {str(reason).splitlines()[0]}"] if str(reason or "") else []),
                "Write it as `for i in range(n)`, with tensors that keep their shapes and no list that grows.",
            )
