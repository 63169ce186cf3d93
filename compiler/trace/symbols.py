"""Sizes and Python numbers that stay symbolic while tracing.

A symbol is *backed* when it has a value at the time of the call: a decision on it becomes a guard. It is *unbacked*
when it comes from data: a decision on it must be a branch in the program, and an assumption a run-time check.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from kcompile.trace import private
from kcompile.trace.private import ConstantSource, DimDynamic, PythonPrinter, ShapeEnv, SymNode, ValueRanges
from kcompile.trace.symbolic_numbers import shared

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBERS = (bool, int, float, *SYMBOLIC)
_TYPICAL, _LARGE, _NEIGHBOURS = 1024, 2**31, 32
MODULES = {"builtins": builtins, "math": math, "operator": operator, "torch": torch}
_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@functools.lru_cache(maxsize=4096)
def _free_symbols(expression: sympy.Basic) -> frozenset[Any]:
    return frozenset(expression.free_symbols)


def qualified(function: Callable[..., Any]) -> str:
    """The name of a formula's function, in one of `MODULES`."""
    return f"{function.__module__.lstrip('_')}.{function.__name__}"


@functools.lru_cache(maxsize=4096)
def _value_of(expression: sympy.Basic, *values: tuple[sympy.Symbol, Any]) -> int:
    return int(expression.xreplace({symbol: sympy.sympify(value) for symbol, value in values}))


def kind_of(number: Any) -> type:
    """`bool`, `int` or `float`, whether or not the number is symbolic."""
    return _KINDS.get(type(number), type(number))


def is_unbacked(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and any(map(number.node.shape_env.is_unbacked, symbols_in([number])))


def symbols_in(items: Iterable[Any]) -> set[Any]:
    """The symbols that these numbers are computed from. Items of other types have none."""
    found: set[sympy.Symbol] = set()
    for item in items:
        if isinstance(item, SYMBOLIC):
            found |= item.node.shape_env.roots(item.node.expr)
    return found


def settled(number: Any) -> Any:
    """A plain number in place of a symbolic one that has turned out constant."""
    if isinstance(number, SYMBOLIC) and not _free_symbols(number.node.expr):
        return kind_of(number)(number)
    return number


class Symbols(ShapeEnv):
    """torch's reasoning about symbols, made to fit a program with branches."""

    def __init__(self, on_assumption: Callable[[torch.SymBool], None]) -> None:
        self.nodes: dict[Any, Any] = {}
        self.answers: dict[Any, Any] = {}  # what follows from all that is known of the symbols now
        super().__init__(duck_shape=False)
        self.backed: list[Any] = []
        self.formulas: dict[sympy.Symbol, tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        self.names: dict[sympy.Symbol, str] = {}  # those that the user gave, in specs
        self._formula_roots: dict[sympy.Symbol, set[sympy.Symbol]] = {}
        self.in_use = False
        self._on_assumption = on_assumption
        self._hints: dict[sympy.Symbol, Any] = {}
        self._expected: dict[sympy.Symbol, int] = {}

    def size(self, value: int) -> Any:
        """A backed size. It stands for 2 or more: 0 and 1 broadcast differently, and stay constants."""
        return self._backed(self.create_symbol(value, self._source(), DimDynamic.DYNAMIC), value)

    def number(self, value: int | float) -> Any:
        return self._backed(self.create_unspecified_symbol(value, self._source(), DimDynamic.DYNAMIC), value)

    def unbacked(self, kind: type, least: int | None = None, most: int | None = None) -> Any:
        self.in_use = True
        create: dict[type, Callable[[], Any]] = {
            int: self.create_unbacked_symint,
            float: self.create_unbacked_symfloat,
            bool: self.create_unbacked_symbool,
        }
        number = create[kind]()
        if least is not None:
            self.var_to_range[number.node.expr] &= ValueRanges(
                least, self.var_to_range[number.node.expr].upper if most is None else max(most, least + 1)
            )
        return number

    def apply(self, function: Callable[..., Any], kind: type, arguments: tuple[Any, ...]) -> Any:
        """`function(*arguments)` for a function that sympy does not model: a new symbol, computed at run time."""
        if any(map(is_unbacked, arguments)):
            result = self.unbacked(int if kind is bool else kind)
        else:
            value = function(*(self.hint(argument) for argument in arguments))
            if kind is bool or not math.isfinite(value):
                return function(*(kind_of(argument)(argument) for argument in arguments))
            result = self.number(value)
            self.backed.pop()
        self.formulas[result.node.expr] = (function, arguments)
        self._formula_roots[result.node.expr] = symbols_in(arguments)
        return result != 0 if kind is bool else result

    def roots(self, expression: sympy.Basic) -> set[sympy.Symbol]:
        found = set(_free_symbols(expression))
        for symbol in found & self.formulas.keys():
            found = (found - {symbol}).union(*(self.replace(root).free_symbols for root in self._formula_roots[symbol]))
        return found

    def knowledge(self) -> tuple[int, ...]:
        """Changes whenever a symbol is replaced, or a fact about data is learnt or forgotten."""
        return self._get_key()

    def is_unbacked(self, symbol: sympy.Symbol) -> bool:
        return symbol not in self._hints

    def hint(self, number: Any) -> Any:
        """The value that a backed number has in the call being traced."""
        return kind_of(number)(number.node.hint) if isinstance(number, SYMBOLIC) else number

    def estimate(self, size: Any) -> int:
        """A size's value in the call being traced, or a guess. It guides choices; nothing correct depends on it."""
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        return _value_of(expression, *((symbol, self.estimate_symbol(symbol)) for symbol in _free_symbols(expression)))

    def estimate_symbol(self, symbol: sympy.Symbol) -> Any:
        if symbol in self._hints:
            return self._hints[symbol]
        upper = self.var_to_range[symbol].upper
        return int(upper) if upper.is_Integer and 0 <= int(upper) < _LARGE else self._expected.get(symbol, _TYPICAL)

    def expect(self, symbols: Iterable[sympy.Symbol], shape: Sequence[Any]) -> None:
        """Guesses sizes that count some elements of a tensor. Of a matrix of pairs, each row has only so many."""
        for symbol in symbols if shape else ():
            extents = list(map(self.estimate, shape))
            self._expected[symbol] = max(min(math.prod(extents), _NEIGHBOURS * max(extents)), _TYPICAL)

    def wrap(self, symbol: sympy.Symbol) -> Any:
        kind, wrapper = (int, torch.SymInt) if symbol.is_integer else (float, torch.SymFloat)
        return wrapper(shared(SymNode(symbol, self, kind, self._hints.get(symbol))))

    def conditions(self) -> list[sympy.Basic]:
        """All that the trace has assumed about backed symbols."""
        found = [guard.expr for guard in self.guards]
        for symbol in self._hints:
            limits = self.var_to_range[symbol]
            if symbol.is_integer:
                found += [sympy.Ge(symbol, limits.lower, evaluate=False)] if limits.lower.is_Integer else []
                found += [sympy.Le(symbol, limits.upper, evaluate=False)] if limits.upper.is_Integer else []
            if symbol in self.replacements:
                found.append(sympy.Eq(symbol, self.replacements[symbol], evaluate=False))
        return list(dict.fromkeys(found))

    @contextmanager
    def local_facts(self) -> Iterator[None]:
        """What a branch checks about data holds only inside it."""
        ranges = {symbol: limits for symbol, limits in self.var_to_range.items() if self.is_unbacked(symbol)}
        axioms = set(self.axioms)
        assertions = {symbol: list(found) for symbol, found in self.deferred_runtime_asserts.items()}
        count = self.num_deferred_runtime_asserts
        try:
            yield
        finally:
            if count != self.num_deferred_runtime_asserts:
                self.var_to_range.update(ranges)
                self.deferred_runtime_asserts = assertions
                for axiom in set(self.axioms) - axioms:
                    if axiom.free_symbols & ranges.keys():
                        del self.axioms[axiom]
                self.num_deferred_runtime_asserts += 1  # the count is the key of most of torch's caches
                self._update_version_counter()
                private.forget_conclusions()

    @contextmanager
    def collecting(self, assumed: list[torch.SymBool]) -> Iterator[None]:
        """Puts assumptions about data into `assumed`, for the caller to check."""
        before, self._on_assumption = self._on_assumption, assumed.append
        try:
            yield
        finally:
            self._on_assumption = before

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        count = self.num_deferred_runtime_asserts
        holds = super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)
        if count != self.num_deferred_runtime_asserts:
            self._on_assumption(torch.SymBool(SymNode(orig_expr, self, bool, None)))
        return holds

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        """A product's derivative asks whether an operand lies by columns, only to lay out its result."""
        answers, key = self.answers, (sym_node, self._suppress_guards_tls(), *args, *kwargs.items())
        try:
            if key not in answers:
                answers[key] = super().evaluate_sym_node(sym_node, *args, **kwargs)
            return answers[key]
        except private.GuardOnDataDependentSymNode:
            if type(private.running_backward_node()).__name__ not in ("MmBackward0", "AddmmBackward0"):
                raise
            return False

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        # A replacement holds everywhere, even before the check that justifies it, so data gets none.
        if not any(self.is_unbacked(symbol) for symbol in (a, *tgt.free_symbols)):
            before = self.replacements.get(a)
            super()._set_replacement(a, tgt, msg)
            if self.replacements.get(a) != before:
                self.answers = {}

    def _update_version_counter(self) -> None:
        before = self._version_counter
        super()._update_version_counter()
        if self._version_counter != before:
            self.answers = {}

    def create_unbacked_symint(self, *args: Any, **kwargs: Any) -> torch.SymInt:
        return torch.SymInt(shared(super().create_unbacked_symint(*args, **kwargs).node))

    # torch words a stack trace for every symbol and guard, and spends a second importing its exporter to do so.

    def _get_stack_summary(self, *args: Any, **kwargs: Any) -> Any:
        return "", ""

    def _log_create_unbacked_symbol(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _log_guard(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _source(self) -> ConstantSource:
        return ConstantSource(f"symbol{len(self._hints)}")

    def _backed(self, symbol: sympy.Symbol, value: int | float) -> Any:
        self.in_use = True
        self._hints[symbol] = value
        self.backed.append(symbol)
        return self.wrap(symbol)


class Printer(PythonPrinter):
    """Python source for a symbolic number. It needs `MODULES` in scope, and `name` names the symbols."""

    def __init__(self, symbols: Symbols, name: Callable[[sympy.Symbol], str] = str) -> None:
        super().__init__()
        self._symbols, self._name = symbols, name

    def number(self, number: Any) -> str:
        if not isinstance(number, SYMBOLIC):
            return _literal(number)
        source = self.doprint(number.node.expr)
        return f"float({source})" if isinstance(number, torch.SymFloat) and not source.isidentifier() else source

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        if expr not in self._symbols.formulas:
            return self._name(expr)
        function, arguments = self._symbols.formulas[expr]
        return f"{qualified(function)}({', '.join(map(self.number, arguments))})"

    def _print_Float(self, expr: sympy.Float) -> str:
        return _literal(float(expr))

    def _print_Not(self, expr: sympy.Expr) -> str:
        return f"(not ({self._print(expr.args[0])}))"

    def _print_Piecewise(self, expr: sympy.Expr) -> str:
        *cases, (otherwise, _) = expr.args
        chosen = "".join(f"{self._print(value)} if {self._print(condition)} else " for value, condition in cases)
        return f"({chosen}{self._print(otherwise)})"


def _literal(number: Any) -> str:
    return repr(number) if math.isfinite(number) else f"float('{number}')"
