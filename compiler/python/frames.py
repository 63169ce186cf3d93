"""The interpreter's loop. Frames and generators are plain data, so a trace can stop between two instructions, and
another trace, or eager, can go on from there. `Machine` runs on real values, and `flow.Tracer` on traced ones.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

from kcompile.errors import CompileError, Line, message
from kcompile.python.bytecode import NULL, RESULT, Instruction
from kcompile.python.layout import Layout
from kcompile.python.protocols import MISSING

_local = threading.local()


@dataclass(eq=False)
class Frame:
    layout: Layout
    globals: dict[str, Any]
    locals: dict[str, Any]
    stack: list[Any] = field(default_factory=list)
    pc: int = 0  # of the next instruction; -1 when it has finished
    at: int = 0  # of the one that is running
    handling: BaseException | None = None
    parked: Any = None  # while it is traced: for each position where a path has waited, the stack's depth and the modes

    @property
    def instruction(self) -> Instruction:
        return self.layout.instructions[self.at]

    @property
    def line(self) -> Line:
        return Line(self.layout.file, self.instruction.line or 0)

    def take(self, count: int) -> list[Any]:
        items = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return items

    def variables(self) -> dict[str, Any]:
        """What `locals()` gives."""
        named = {name: value for name, value in self.locals.items() if name.isidentifier()}
        for name, cell in list(named.items()):
            if type(cell) is CellType:
                named[name] = machine().call(getattr, cell, "cell_contents", MISSING)
        return {name: value for name, value in named.items() if value is not MISSING}


@dataclass(frozen=True)
class Exit:
    """How a frame has stopped running: by "return", "yield" or "yield_from", or by "parking" to wait for others."""

    by: str
    value: Any = None


@dataclass(eq=False)
class Generator:
    frame: Frame
    delegate: Any = None  # of a `yield from`
    scope: Any = None  # of the trace, where it was made

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        return machine().send(self, None, None)

    def send(self, value: Any) -> Any:
        return machine().send(self, value, None)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        return machine().send(self, None, value or (error() if isinstance(error, type) else error))

    def close(self) -> None:
        try:
            self.throw(GeneratorExit)
        except (GeneratorExit, StopIteration):
            return
        raise RuntimeError("generator ignored GeneratorExit")


@dataclass(frozen=True)
class Default:
    """An argument that was left out. Its key is one of `__defaults__` or of `__kwdefaults__`."""

    key: int | str


@functools.lru_cache(maxsize=4096)
def binder(code: CodeType, defaults: int, keywords: tuple[str, ...]) -> Callable[..., dict[str, Any]]:
    """A function with the code's parameters that gives them by name: Python binds them, and words the errors."""
    bare = FunctionType(code, {}, closure=tuple(CellType() for _ in code.co_freevars))
    parameters = inspect.signature(bare).parameters
    names = dict(zip(parameters, parameters, strict=True)) | {"implicit0": ".0"}  # the iterator of a comprehension
    pairs = ", ".join(f"{names[name]!r}: {name}" for name in parameters)
    function: Any = eval(f"lambda {str(inspect.signature(bare))[1:-1]}: {{{pairs}}}", {})
    function.__defaults__ = tuple(map(Default, range(defaults)))
    function.__kwdefaults__, function.__qualname__ = {name: Default(name) for name in keywords}, code.co_qualname
    return function


def machine() -> Machine:
    """The one that is running on this thread."""
    return getattr(_local, "machine", None) or Machine()


def resume(frames: Sequence[Frame], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Finishes frames that have stopped. The last is waiting for a call of `function`, and each other for the next."""
    running = machine()
    if not frames:
        return running.apply(function, args, kwargs)
    return running.run(frames[0], lambda: resume(frames[1:], function, args, kwargs)).value


class Machine:
    def __init__(self) -> None:
        self.frames: list[Frame] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        before, _local.machine = getattr(_local, "machine", None), self
        try:
            yield
        finally:
            _local.machine = before

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call whose result goes straight onto the stack."""
        return function(*args, **kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Any other call."""
        return function(*args, **kwargs)

    def run(self, frame: Frame, first: Callable[[], Any] | None = None) -> Exit:
        """`first` gives the value that the frame is waiting for, or raises."""
        self.frames.append(frame)
        try:
            return self.finish(frame, first)
        finally:
            self.frames.pop()

    def finish(self, frame: Frame, first: Callable[[], Any] | None) -> Exit:
        return self.execute(frame, first)

    def execute(self, frame: Frame, first: Callable[[], Any] | None = None) -> Exit:
        instructions = frame.layout.instructions
        while True:
            try:
                if first is not None:
                    frame.stack.append(first())
                while (outcome := self.perform(frame, instructions[frame.pc])) is None:
                    pass
                return outcome
            except BaseException as error:
                if (handler := self.handler(frame, error)) is None:
                    raise
                depth, has_lasti = handler.arg
                frame.stack[depth:], frame.pc, first = [*[None] * has_lasti, error], handler.pc, None

    def perform(self, frame: Frame, instruction: Instruction) -> Exit | None:
        frame.at, frame.pc = instruction.pc, instruction.next.pc if instruction.next else -1
        return getattr(self, "_" + instruction.op)(frame, instruction.arg)

    def handler(self, frame: Frame, error: BaseException) -> Instruction | None:
        return frame.instruction.handler

    def send(self, generator: Generator, value: Any, error: BaseException | None) -> Any:
        frame = generator.frame
        while frame.pc >= 0:
            if (delegate := generator.delegate) is not None:
                try:
                    if error is None:
                        return self.call(next, delegate) if value is None else self.method(delegate, "send", value)
                    if type(error) is not GeneratorExit and self.call(hasattr, delegate, "throw"):
                        return self.method(delegate, "throw", error)
                except StopIteration as stop:
                    value, error = stop.value, None
                except Exception as raised:
                    error = raised
                generator.delegate = None
            try:
                outcome = self.run(frame, functools.partial(_outcome, value, error))
            except BaseException as raised:
                frame.pc = -1
                if isinstance(raised, StopIteration):
                    raise RuntimeError("generator raised StopIteration") from raised
                raise
            if outcome.by == "yield":
                return outcome.value
            if outcome.by == "return":
                raise StopIteration(outcome.value)
            generator.delegate, value, error = outcome.value, None, None
        raise error or StopIteration

    def method(self, owner: Any, name: str, *args: Any) -> Any:
        return self.call(self.call(getattr, owner, name), *args)

    def handled(self) -> BaseException | None:
        return next((frame.handling for frame in reversed(self.frames) if frame.handling is not None), None)

    def unbound(self, name: str) -> BaseException:
        return UnboundLocalError(f"cannot access local variable '{name}' where it is not associated with a value")

    # ---- the instructions. Each takes the frame and its argument.

    def _nop(self, frame: Frame, _: Any) -> None:
        pass

    _catch = _enter = _again = _nop

    def _const(self, frame: Frame, value: Any) -> None:
        frame.stack.append(value)

    def _globals(self, frame: Frame, _: Any) -> None:
        frame.stack.append(frame.globals)

    def _load(self, frame: Frame, name: str) -> None:
        if name not in frame.locals:
            raise self.unbound(name)
        frame.stack.append(frame.locals[name])

    def _take(self, frame: Frame, name: str) -> None:
        frame.stack.append(frame.locals.pop(name, NULL))

    def _store(self, frame: Frame, name: str) -> None:
        frame.locals[name] = frame.stack.pop()
        if frame.locals[name] is NULL:
            del frame.locals[name]

    def _pop(self, frame: Frame, _: Any) -> None:
        frame.stack.pop()

    def _copy(self, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def _swap(self, frame: Frame, depth: int) -> None:
        frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]

    def _bury(self, frame: Frame, count: int) -> None:
        frame.stack.insert(-count, frame.stack.pop())

    def _spread(self, frame: Frame, _: Any) -> None:
        frame.stack += frame.stack.pop()[::-1]

    def _build(self, frame: Frame, arg: tuple[Any, int]) -> None:
        items = frame.take(arg[1])
        frame.stack.append(arg[0](*items))

    def _apply(self, frame: Frame, arg: tuple[Any, int]) -> None:
        frame.stack.append(self.apply(arg[0], frame.take(arg[1]), {}))

    def _call(self, frame: Frame, arg: tuple[int, Any]) -> None:
        names = frame.stack.pop() if arg[1] is None else arg[1]
        function, *args = (item for item in frame.take(arg[0] + 2) if item is not NULL)
        kwargs = dict(zip(names, args[len(args) - len(names) :], strict=True))
        self._call_from(frame, function, args[: len(args) - len(names)], kwargs)

    def _call_with(self, frame: Frame, _: Any) -> None:
        first, second, args, kwargs = frame.take(4)
        kwargs = {} if kwargs is NULL else self.call(dict, kwargs)
        self._call_from(frame, second if first is NULL else first, list(args), kwargs)

    def _call_from(self, frame: Frame, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Some builtins look at their caller's frame."""
        if function is super and not args:
            items = frame.locals["__class__"], frame.locals[frame.layout.first_argument or ""]
            args = [self.call(getattr, item, "cell_contents") if type(item) is CellType else item for item in items]
        elif (function is locals or function is vars) and not args:
            return frame.stack.append(frame.variables())
        elif function is globals:
            return self._globals(frame, None)
        elif (function is eval or function is exec) and len(args) == 1:
            self._globals(frame, None)
            args = [*args, frame.stack.pop(), frame.variables()]
        return frame.stack.append(self.apply(function, args, kwargs))

    def _jump(self, frame: Frame, _: Any) -> None:
        frame.pc = frame.instruction.target.pc  # type: ignore[union-attr]

    def _jump_if(self, frame: Frame, sense: bool) -> Exit | None:
        if frame.stack.pop() is sense:
            self._jump(frame, None)
        return None

    def _step(self, frame: Frame, _: Any) -> None:
        self._copy(frame, 1)

    def _jump_if_done(self, frame: Frame, _: Any) -> None:
        if frame.stack[-1] is MISSING:
            frame.take(2)
            self._jump(frame, None)

    def _leave(self, frame: Frame, _: Any) -> None:
        frame.stack.clear()
        self._jump(frame, None)

    def _return(self, frame: Frame, _: Any) -> Exit:
        self._load(frame, RESULT)
        return Exit("return", frame.stack.pop())

    def _yield(self, frame: Frame, _: Any) -> Exit | None:
        return Exit("yield", frame.stack.pop())

    def _yield_from(self, frame: Frame, _: Any) -> Exit:
        return Exit("yield_from", frame.stack.pop())

    def _raise(self, frame: Frame, count: int) -> None:
        if count < 0:
            raise frame.stack.pop()
        items = [self.call(item) if isinstance(item, type) else item for item in frame.take(count)]
        error = items[0] if items else self.handled() or RuntimeError("No active exception to reraise")
        if count == 2:
            error.__cause__ = items[1]
        if isinstance(error, BaseException) and error is not self.handled():
            error.__context__ = self.handled()
        raise error

    def _begin_handling(self, frame: Frame, _: Any) -> None:
        frame.stack.insert(-1, frame.handling)
        frame.handling = frame.stack[-1]

    def _end_handling(self, frame: Frame, _: Any) -> None:
        frame.handling = frame.stack.pop()

    def _refuse(self, frame: Frame, what: str) -> None:
        raise CompileError(message(f"{what} cannot be compiled", frame.line))


def _outcome(value: Any, error: BaseException | None) -> Any:
    if error is not None:
        raise error
    return value
