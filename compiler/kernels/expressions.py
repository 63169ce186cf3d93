"""Evaluates Python expressions over scalars."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from kcompile.errors import CompileError, Line, message
from kcompile.kernels import library, values
from kcompile.kernels.complexes import Complex
from kcompile.kernels.iterables import ON_RANGES, Range
from kcompile.kernels.paths import Conflict, Path, either, joined
from kcompile.kernels.values import Construct, Refusal, Scalar, truth
from kcompile.nests import build
from kcompile.nests.scalars import FALSE, TRUE, Node, at_line

# What may be applied to tuples whose items are only known at run time.
_ON_TUPLES: dict[Any, Callable[..., Any]] = {
    len: len,
    tuple: tuple,
    list: tuple,
    **{make: lambda *args, make=make, **kwargs: tuple(make(*args, **kwargs)) for make in (zip, enumerate, reversed)},
}

_LONGEST_TUPLE = 1024


def prange(*limits: int) -> range:
    """Like `range`, for a loop of a `kernel` whose iterations may run in parallel."""
    return range(*limits)


def admitted(value: Any) -> Any:
    """An object from outside scalar code, as a value inside it."""
    if isinstance(value, torch.Tensor):
        raise Refusal("scalar code cannot capture a tensor", "Pass it as an argument.")
    if isinstance(value, torch.SymInt | torch.SymFloat):
        # A global that has changed before. This makes it a constant again, and guards it.
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    if isinstance(value, numpy.generic):
        return admitted(value.item())
    if isinstance(value, complex):
        return Complex.of(value)
    if isinstance(value, range):
        return Range(value.start, value.stop, value.step, parallel=False)
    return tuple(map(admitted, value)) if type(value) in (list, tuple) else value


class Evaluator:
    """`path` is where evaluation stands. `effects` holds while no check has failed, and depends on them all."""

    def __init__(self) -> None:
        self.path = Path(TRUE, {})
        self.effects: Node = TRUE

    # ---- what each front end decides

    def lookup(self, name: str) -> Any:
        raise NotImplementedError

    def line(self, node: ast.AST) -> Line | None:
        raise NotImplementedError

    def error(self, node: ast.AST, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line(node), details))

    def call_other(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", values.describe(function))
        raise Refusal(f"{name} cannot be called in scalar code", "Use math, or a Python function made of it.")

    def value_of(self, value: Any) -> Any:
        return value

    # ---- checks and branches

    def require(self, holds: Node, error: str, text: str, *shown: Node) -> None:
        passed = holds | ~self.path.active
        self.effects &= build.check(passed, passed, error, text, *shown)

    def checked(self, value: Node, holds: Node, error: str, text: str, *shown: Node) -> Node:
        return build.check(value, holds | ~self.path.active, error, text, *shown)

    def concluded(self, value: Node) -> Node:
        """`value`, depending on every check so far, so that none is dropped as unused."""
        return build.check(value, self.effects, "value", "an earlier check failed")

    def branch(self, condition: Node, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if condition in (TRUE, FALSE):
            return then() if condition is TRUE else otherwise()
        before, ends, results, complete = self.path, [], [], True
        for holds, run in ((condition, then), (~condition, otherwise)):
            self.path = before.where(holds)
            entered = self.path.active
            results.append(run())
            ends.append(self.path)
            complete &= self.path.active is entered
        self.path = joined(ends[0], ends[1], condition)
        if complete:
            self.path.active = before.active
        result = either(condition, *results)
        if isinstance(result, Conflict):
            raise Refusal(f"this {result.reason}")
        return result

    # ---- expressions

    @contextmanager
    def located(self, node: ast.AST) -> Iterator[None]:
        try:
            with at_line(self.line(node)):
                yield
        except Refusal as refusal:
            raise self.error(node, *refusal.args) from None

    def evaluate(self, node: ast.AST) -> Any:
        with self.located(node):
            visit = getattr(self, f"visit_{type(node).__name__}", None)
            if visit is None:
                kind = "statement" if isinstance(node, ast.stmt) else "expression"
                raise Refusal(f"this kind of {kind} ({type(node).__name__}) is not available in scalar code")
            return visit(node)

    def iterated(self, iterable: Any) -> Any:
        """What a loop over this runs over."""
        return iterable

    def items(self, value: Any) -> tuple[Any, ...]:
        """The items of something that is iterated over while compiling."""
        value = self.iterated(value)
        if isinstance(value, Range):
            if value.known is None or len(value.known) > _LONGEST_TUPLE:
                raise Refusal(f"this range must be constant, with at most {_LONGEST_TUPLE} items", "Use a for loop.")
            return tuple(map(value.item, value.known))
        if not isinstance(value, tuple):
            raise Refusal(f"cannot iterate over {values.describe(value)} here")
        return value

    def visit_Constant(self, node: ast.Constant) -> Any:
        return admitted(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        return self.lookup(node.id)

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self.expanded(node.elts))

    visit_List = visit_Tuple

    def expanded(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            found += self.items(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return found

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return values.operate(self, type(node.op), self.evaluate(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return values.operate(self, type(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        def rest(position: int) -> Any:
            value = self.evaluate(node.values[position])
            if position + 1 == len(node.values):
                return value
            holds, is_and = truth(value), isinstance(node.op, ast.And)
            result = self.branch(holds if is_and else ~holds, lambda: rest(position + 1), lambda: value)
            return _as_logic(result, holds, is_and)

        return rest(0)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = truth(self.evaluate(node.test))
        return self.branch(condition, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, position: int) -> Any:
            right = self.evaluate(node.comparators[position])
            result = self.compare(type(node.ops[position]), left, right)
            if position + 1 == len(node.ops):
                return result
            holds = truth(result)
            return _as_logic(self.branch(holds, lambda: rest(right, position + 1), lambda: result), holds, True)

        return rest(self.evaluate(node.left), 0)

    def compare(self, kind: type[ast.AST], left: Any, right: Any) -> Any:
        if kind in (ast.Is, ast.IsNot):
            if left is not None and right is not None and not values.is_known((left, right)):
                raise Refusal("`is` compares only with None here", "Use ==.")
            return (left is right) == (kind is ast.Is)
        if kind in (ast.In, ast.NotIn):
            found = library.BY_NAME["any"](self, [self.compare(ast.Eq, left, item) for item in self.items(right)])
            return found if kind is ast.In else Scalar(~found.node)
        return values.operate(self, kind, left, right)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.evaluate(node.value), node.attr)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Scalar) and name in library.METHODS:
            return Method(functools.partial(library.METHODS[name], self, owner))
        if isinstance(owner, Complex) and name in ("real", "imag", "conjugate"):
            return Method(owner.conjugate) if name == "conjugate" else getattr(owner, name)
        if not values.is_known(owner) or not hasattr(owner, name):
            raise Refusal(f"{values.describe(owner)} has no attribute {name} in scalar code")
        return admitted(getattr(owner, name))

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(self.evaluate(node.value), self.evaluate(node.slice))

    def subscript(self, container: Any, key: Any) -> Any:
        if not isinstance(container, tuple | dict):
            raise Refusal(f"{values.describe(container)} cannot be indexed")
        if isinstance(key, Scalar) and isinstance(container, tuple) and container:
            position, count = values.integer(key, "an index"), len(container)
            self.require(
                (position >= -count) & (position < count), "bounds", "tuple index {0} is out of range", position
            )
            position, container = build.select(position < 0, position + count, position), self.value_of(container)
            chosen = container[0]
            for number, item in enumerate(container):
                chosen = either(build.apply("eq", position, number), item, chosen)
            if isinstance(chosen, Conflict):
                raise Refusal("the items of a tuple must be alike, if its subscript is not constant")
            return chosen
        try:
            return admitted(container[key])
        except (LookupError, TypeError) as error:
            raise Refusal(f"{type(error).__name__}: {error}") from None

    def visit_Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), self.expanded(node.args)
        if any(keyword.arg is None for keyword in node.keywords):
            raise Refusal("** in a call is not available in scalar code")
        return self.call(function, args, {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords})

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if isinstance(function, Method):
                return function.call(*args, **kwargs)
            if function in (range, prange):
                return self._range(function is prange, *args, **kwargs)
            if function in ON_RANGES and args:
                iterables = [*map(self.iterated, args if function is zip else args[:1])]
                if all(isinstance(iterable, Range) for iterable in iterables):
                    return ON_RANGES[function](self, *iterables, *args[len(iterables) :], **kwargs)
            if function in library.TAKE_ITEMS and args and isinstance(args[0], Construct):
                args = [self.items(args[0]), *args[1:]]
            if function in _ON_TUPLES:
                return _ON_TUPLES[function](
                    *(arg if isinstance(arg, int) else self.items(arg) for arg in args), **kwargs
                )
            if library.runs_while_compiling(function) and values.is_known([*args, *kwargs.values()]):
                return function(*args, **kwargs)
            known = library.BY_FUNCTION.get(function)
            if known:
                return known(self, *args, **kwargs)
        except (TypeError, ValueError, ArithmeticError) as error:
            complaint = re.sub(r"^\S+\(\) ", "it ", str(error))
            name = getattr(function, "__name__", "the call")
            raise Refusal(f"these arguments do not fit {name}: {complaint}") from None
        return self.call_other(function, args, kwargs)

    def _range(self, parallel: bool, first: Any, stop: Any = None, step: Any = 1) -> Range:
        limits: tuple[Any, Any, Any] = (0, first, step) if stop is None else (first, stop, step)
        for limit in limits:
            values.integer(limit, "the limit of a range")
        if not isinstance(step, Scalar) and not step:
            raise Refusal("the step of a range must not be zero")
        self.require(truth(step), "value", "the step of a range must not be zero")
        return Range(*limits, parallel)


@dataclass(frozen=True)
class Method:
    """A method of a value that exists only in scalar code."""

    call: Callable[..., Any]
    __name__: str = "the call"


def _as_logic(result: Any, holds: Node, is_and: bool) -> Any:
    """A select between bools as `and` or `or`, from which later steps can tell what each side implies."""
    if not isinstance(result, Scalar) or getattr(result.node, "function", None) != "select":
        return result
    _, rest, first = result.node.operands
    if first is not holds:
        return result
    return Scalar(holds & rest if is_and else holds | rest)
