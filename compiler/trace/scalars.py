"""Symbolic numbers in the IR: as sizes where an op takes a size, and otherwise as arithmetic on the host."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from xdsl.dialects.builtin import f64, i1, i64
from xdsl.ir import Operation, SSAValue

from kcompile.dialects import host, sizes
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Size
from kcompile.trace.symbols import SYMBOLIC, Symbols, kind_of, qualified

NUMBER_TYPES = {bool: i1, int: i64, float: f64}

# By the name of sympy's class: the function, and the type of its result where that is not its operands'.
_FUNCTIONS: dict[str, tuple[str, type | None]] = {
    "Add": ("operator.add", None),
    "Mul": ("operator.mul", None),
    "Pow": ("operator.pow", None),
    "PowByNatural": ("operator.pow", int),
    "FloatPow": ("math.pow", float),
    "FloorDiv": ("operator.floordiv", None),
    "CleanDiv": ("operator.floordiv", None),
    "Mod": ("operator.mod", None),
    "PythonMod": ("operator.mod", None),
    "FloatTrueDiv": ("operator.truediv", float),
    "IntTrueDiv": ("operator.truediv", float),
    "ToFloat": ("builtins.float", float),
    "TruncToInt": ("math.trunc", int),
    "TruncToFloat": ("math.trunc", float),
    "FloorToInt": ("math.floor", int),
    "CeilToInt": ("math.ceil", int),
    "floor": ("math.floor", int),
    "ceiling": ("math.ceil", int),
    "RoundToInt": ("builtins.round", int),
    "RoundDecimal": ("builtins.round", float),
    "Abs": ("builtins.abs", None),
    "Max": ("builtins.max", None),
    "Min": ("builtins.min", None),
    "Identity": ("operator.pos", None),
    "Equality": ("operator.eq", bool),
    "Unequality": ("operator.ne", bool),
    "StrictLessThan": ("operator.lt", bool),
    "LessThan": ("operator.le", bool),
    "StrictGreaterThan": ("operator.gt", bool),
    "GreaterThan": ("operator.ge", bool),
    "And": ("operator.and_", bool),
    "Or": ("operator.or_", bool),
    "Not": ("operator.not_", bool),
    "BitwiseFn_bitwise_and": ("operator.and_", int),
    "BitwiseFn_bitwise_or": ("operator.or_", int),
    "BitwiseFn_bitwise_xor": ("operator.xor", int),
}
_POLYNOMIAL: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
_DIVISIONS = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


class Undefined(Exception):
    """A symbol is used where nothing gives it a value."""


class Scalars:
    """What the symbols are in one block of the IR. `add` appends an op to that block."""

    def __init__(self, symbols: Symbols, add: Callable[[Operation], Any], outer: Scalars | None = None) -> None:
        self._symbols, self._add = symbols, add
        self._sizes: dict[Any, Size] = dict(outer._sizes) if outer else {}
        self._numbers: dict[Any, Any] = dict(outer._numbers) if outer else {}
        self._serials: itertools.count[int] = outer._serials if outer else itertools.count()
        self.hints: dict[str, int] = outer.hints if outer else {}

    def is_defined(self, symbol: sympy.Symbol) -> bool:
        return symbol in self._sizes or symbol in self._numbers

    def define(self, number: Any, value: Any) -> None:
        """Gives the symbol of `number` the value of an SSA number, or of a constant."""
        for symbol in number.node.expr.free_symbols:
            if not self.is_defined(symbol):
                self._numbers[symbol] = value

    def declare(self, symbol: sympy.Symbol) -> sizes.Symbol:
        """A size symbol that the op or the type about to be made binds."""
        bound = self._sizes[symbol] = self._fresh(symbol)
        return bound

    def equate(self, condition: Any) -> None:
        """After a check that two sizes are equal, the types use one of them."""
        expression = condition.node.expr
        if isinstance(expression, sympy.Eq):
            difference = sympy.expand(expression.lhs - expression.rhs)
            candidates = [s for s in difference.free_symbols if self._symbols.is_unbacked(s) and s.is_integer]
            for symbol in sorted(candidates, key=lambda s: (len(s.name), s.name), reverse=True):
                solution = (
                    sympy.expand(symbol - difference / difference.coeff(symbol)) if difference.coeff(symbol) else symbol
                )
                if symbol not in solution.free_symbols and solution.is_integer:
                    old, new = self._size(symbol), self._size(solution)
                    for key, size in self._sizes.items():
                        self._sizes[key] = sizes.substitute(size, lambda atom, a=old, b=new: b if atom is a else atom)  # type: ignore[misc]
                    self._sizes[symbol] = new
                    return

    # ---- sizes

    def size(self, number: Any) -> Size:
        return self._size(number.node.expr) if isinstance(number, SYMBOLIC) else number

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            self._sizes[expression] = self._new_size(expression)
        return self._sizes[expression]

    def _new_size(self, expression: Any) -> Size:
        name, operands = type(expression).__name__, expression.args
        if all(operand.is_integer for operand in operands):
            if name in ("Max", "Min") and (simpler := self._symbols.simplify(expression)) != expression:
                return self._size(simpler)
            if name in _POLYNOMIAL:
                return functools.reduce(_POLYNOMIAL[name], map(self._size, operands))
            if name in _DIVISIONS and self._least(operands[1]) >= 1:
                return _DIVISIONS[name](*map(self._size, operands))
            if name in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
                return sizes.product([self._size(operands[0])] * int(operands[1]))
        value, least = self._number(expression), self._least(expression)
        if not isinstance(value, SSAValue):
            return int(value)
        if least >= 0:
            return self._bind(value, expression)
        # A size symbol is never negative.
        if least > -(2**31):
            return self._bind(self.call("operator.sub", int, value, int(least)), expression) + int(least)
        above = self._bind(self.call("builtins.max", int, value, 0), expression)
        return above - self._bind(self.call("builtins.max", int, self.call("operator.neg", int, value), 0), None)

    def _least(self, expression: Any) -> Any:
        return self._symbols.bound_sympy(expression).lower

    def _bind(self, value: SSAValue, expression: Any) -> Size:
        symbol = self._fresh(expression)
        self._add(host.BindOp(value if value.type == i64 else self.call("builtins.int", int, value), symbol))
        return symbol

    def _fresh(self, expression: Any) -> sizes.Symbol:
        name = self._symbols.names.get(expression)
        while name is None or name in self.hints:
            name = f"{'u' if expression is None or self._symbols.is_unbacked(expression) else 's'}{next(self._serials)}"
        self.hints[name] = (
            abs(self._symbols.estimate_symbol(expression)) if getattr(expression, "is_Symbol", False) else 1
        )
        return sizes.Symbol(name)

    # ---- numbers

    def number(self, number: Any) -> Any:
        """An SSA number, or a constant."""
        if not isinstance(number, SYMBOLIC):
            return number
        return self.converted(self._number(number.node.expr), kind_of(number))

    def value(self, number: Any, kind: type) -> SSAValue:
        found = self.converted(self.number(number), kind)
        return found if isinstance(found, SSAValue) else self.call(f"builtins.{kind.__name__}", kind, found)

    def converted(self, value: Any, kind: type) -> Any:
        if not isinstance(value, SSAValue):
            return (
                kind(value)
                if not isinstance(value, sizes.Expr)
                else self.call(f"builtins.{kind.__name__}", kind, value)
            )
        return value if value.type == NUMBER_TYPES[kind] else self.call(f"builtins.{kind.__name__}", kind, value)

    def call(self, function: str, kind: type, *arguments: Any) -> SSAValue:
        operands = [item for item in arguments if isinstance(item, SSAValue)]
        positions = itertools.count()
        literals = tuple(Operand(next(positions)) if isinstance(item, SSAValue) else item for item in arguments)
        op = host.NumberOp(function, Arguments(literals), operands, [NUMBER_TYPES[kind]])
        self._add(op)
        return op.results[0]

    def _number(self, expression: Any) -> Any:
        if expression.is_Boolean and not expression.free_symbols:
            return bool(expression)
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._numbers:
            self._numbers[expression] = self._new_number(expression)
        return self._numbers[expression]

    def _new_number(self, expression: Any) -> Any:
        name = type(expression).__name__
        if expression in self._symbols.formulas:
            formula, arguments = self._symbols.formulas[expression]
            kind = int if expression.is_integer else float
            return self.call(qualified(formula), kind, *map(self.number, arguments))
        if expression.is_Symbol:
            if expression not in self._sizes:
                raise Undefined
            return self._sizes[expression]
        if name == "Piecewise":
            return self._choice(expression.args)
        operands = [self._number(operand) for operand in expression.args]
        if name == "Equality" and getattr(operands[0], "type", None) == i1 and operands[1] == 1:
            return operands[0]  # torch spells a bool from data as `symbol == 1`
        function, result = _FUNCTIONS.get(name) or (f"math.{name.removeprefix('OpaqueUnaryFn_')}", float)
        result = result or (int if expression.is_integer else float)
        if len(operands) == 1:
            return self.call(function, result, *operands)
        return functools.reduce(lambda a, b: self.call(function, result, a, b), operands)

    def _choice(self, cases: Sequence[Any]) -> Any:
        """Only `int` of a bool, and selections between sizes, come here: their operands are finite."""
        (value, condition), rest = cases[0], cases[1:]
        if not rest:
            return self._number(value)
        kind, other = int if value.is_integer else float, self._choice(rest)
        step = self.call("operator.sub", kind, self._number(value), other)
        return self.call("operator.add", kind, other, self.call("operator.mul", kind, step, self._number(condition)))
