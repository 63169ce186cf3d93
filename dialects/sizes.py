"""Integer expressions: the sizes and strides of tensors, and the coordinates of reads and updates.

A `Size` is a Python int or an `Expr`: a polynomial over atoms, kept in one normal form and interned, so that equal
expressions are the same object. `+`, `-`, `*`, `//` and `%` work on any mix of the two, and give an int when they can.
Divisors are positive. Division rounds down, as in Python.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

Monomial: TypeAlias = "tuple[Atom, ...]"
Size: TypeAlias = "int | Expr"
_AtomT = TypeVar("_AtomT", bound="Atom")
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

_memos: list[Any] = []
_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()
_serials = itertools.count()
NO_VARIABLES: frozenset[Any] = frozenset()


def memoised(function: _FunctionT) -> _FunctionT:
    """For a function of expressions. A program has few of them, and asks the same of each in nest after nest."""
    _memos.append(functools.lru_cache(maxsize=1 << 14)(function))
    return cast(_FunctionT, _memos[-1])


def forget() -> None:
    """Empties the memos, since a coordinate keeps the IR that it came from alive."""
    for memo in _memos:
        memo.cache_clear()


class Expr:
    """A polynomial that is not a constant. `free` holds the loop variables that it depends on."""

    terms: dict[Monomial, int]
    free: frozenset[Any]
    _proven: bool | None = None

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _modulo(other, self)

    def __repr__(self) -> str:
        return spell(self)


class Atom(Expr):
    """A factor of a polynomial. `order` sorts atoms so that each comes after those that it is made of."""

    order: tuple[int, int, str]
    operands: tuple[Size, ...] = ()

    @property
    def terms(self) -> dict[Monomial, int]:  # type: ignore[override]
        """Stored, it would be a cycle. A coordinate leads to the IR, which would then outlive a collection or two."""
        return {(self,): 1}

    @classmethod
    def interned(cls: type[_AtomT], key: tuple[Any, ...], **fields: Any) -> _AtomT:
        """The one atom of this class with this key; `fields` set it up when it is new."""
        atom = _interned.get((cls, key))
        if atom is None:
            atom = _interned[cls, key] = object.__new__(cls)
            atom.free = NO_VARIABLES
            atom.order = (3, next(_serials), "")
            vars(atom).update(fields)
        return atom

    def limits(self) -> tuple[Size | None, Size | None]:
        """The least and the greatest value, where they are known."""
        return 0, None

    def with_operands(self, *operands: Size) -> Size:
        return self

    def spelling(self, name: Callable[[Atom], str]) -> str:
        return name(self)


class Symbol(Atom):
    """A size known only at run time. It is never negative; a signed number is the difference of two."""

    name: str

    def __new__(cls, name: str) -> Symbol:
        return cls.interned((name,), name=name, order=(0, 0, name))

    def __str__(self) -> str:
        return self.name


class Slot(Atom):
    """In an op's attribute, the op's index operand at this position."""

    position: int

    def __new__(cls, position: int) -> Slot:
        return cls.interned((position,), position=position, order=(1, position, ""))

    def __str__(self) -> str:
        return f"operand({self.position})"


class _Binary(Atom):
    operands: tuple[Size, Size]
    keyword: str

    @classmethod
    def of(cls, left: Size, right: Size) -> Size:
        return cls.interned((left, right), operands=(left, right), free=free(left) | free(right))

    def spelling(self, name: Callable[[Atom], str]) -> str:
        return f"{self.keyword}({', '.join(spell(operand, name) for operand in self.operands)})"


class FloorDiv(_Binary):
    keyword = "div"

    def with_operands(self, *operands: Size) -> Size:
        return operands[0] // operands[1] if operands[1] != 0 else 0

    def limits(self) -> tuple[Size | None, Size | None]:
        numerator, divisor = self.operands
        if not self.free:
            return (0, numerator) if non_negative(numerator) else (None, None)
        low, high = least(numerator), greatest(numerator)
        return None if low is None else low // divisor, None if high is None else high // divisor


class Mod(_Binary):
    keyword = "mod"

    def with_operands(self, *operands: Size) -> Size:
        return operands[0] % operands[1] if operands[1] != 0 else 0

    def limits(self) -> tuple[Size | None, Size | None]:
        return 0, self.operands[1] - 1


class Min(_Binary):
    keyword = "min"

    def with_operands(self, *operands: Size) -> Size:
        return minimum(*operands)


class Max(_Binary):
    keyword = "max"

    def with_operands(self, *operands: Size) -> Size:
        return maximum(*operands)


def _order(atom: Atom) -> tuple[int, int, str]:
    return atom.order


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size}


def free(size: Size) -> frozenset[Any]:
    return size.free if isinstance(size, Expr) else NO_VARIABLES


def polynomial(coefficients: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in coefficients.items() if coefficient}
    if len(kept) <= 1:
        monomial, coefficient = next(iter(kept.items()), ((), 0))
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    key = frozenset(kept.items())
    expr = _interned.get(key)
    if expr is None:
        expr = _interned[key] = Expr()
        expr.terms = dict(sorted(kept.items(), key=lambda term: (not term[0], [atom.order for atom in term[0]])))
        expr.free = NO_VARIABLES.union(*(atom.free for monomial in kept for atom in monomial))
    return expr


@memoised
def _add(left: Expr, right: Size) -> Size:
    total = dict(left.terms)
    for monomial, coefficient in terms(right).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return polynomial(total)


@memoised
def _multiply(first: Expr, second: Size) -> Size:
    total: dict[Monomial, int] = {}
    for (left, a), (right, b) in itertools.product(first.terms.items(), terms(second).items()):
        monomial = tuple(sorted(left + right, key=_order)) if left and right else left + right
        total[monomial] = total.get(monomial, 0) + a * b
    return polynomial(total)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def span(digits: Iterable[tuple[Size, Size]]) -> Size | None:
    """The n such that digits, each a (step, count), reach every number below n once; None if there is none."""
    left = list(digits)
    reach: Size = 1
    while left:
        digit = next((digit for digit in left if digit[0] == reach), None)
        if digit is None:
            return None
        left.remove(digit)
        reach = reach * digit[1]
    return reach


@memoised
def factors(size: Size) -> tuple[Atom, ...]:
    """The atoms of the polynomial itself, each once."""
    return tuple(dict.fromkeys(atom for monomial in terms(size) for atom in monomial))


@memoised
def atoms(size: Size) -> tuple[Atom, ...]:
    """Every atom once, after those inside it."""
    parts = (part for atom in factors(size) for part in (*map(atoms, atom.operands), (atom,)))
    return tuple(dict.fromkeys(itertools.chain.from_iterable(parts)))


@memoised
def weight(size: Size) -> int:
    """How many divisions, minima and maxima of loop variables it takes to write the expression out."""
    return sum(1 + sum(map(weight, atom.operands)) for atom in factors(size) if atom.operands and atom.free)


def symbols(sizes: Iterable[Size]) -> list[Symbol]:
    found = (atom for size in sizes if isinstance(size, Expr) for atom in atoms(size) if isinstance(atom, Symbol))
    return list(dict.fromkeys(found))


def substitute(size: Size, replace: Callable[[Any], Size]) -> Size:
    """`size` with `replace(atom)` for each atom that has no operands, simplified."""
    if isinstance(size, int):
        return size
    if isinstance(size, Atom) and not size.operands:
        return replace(size)
    return _substituted(size, *[replace(atom) for atom in atoms(size) if not atom.operands])


@memoised
def _substituted(size: Expr, *leaves: Size) -> Size:
    """`leaves` are the values of the atoms that have no operands, in their order."""
    replace = dict(zip((atom for atom in atoms(size) if not atom.operands), leaves, strict=True)).__getitem__
    values: dict[Atom, Size] = {}
    for atom in factors(size):
        if not atom.operands:
            values[atom] = replace(atom)
            continue
        operands = tuple(substitute(operand, replace) for operand in atom.operands)
        values[atom] = atom if operands == atom.operands else atom.with_operands(*operands)
    if all(value is atom for atom, value in values.items()):
        return size
    return values[size] if isinstance(size, Atom) else recombine(_evaluate(size, values))


def _evaluate(size: Size, values: Mapping[Atom, Size]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms(size).items():
        for inner, factor in terms(product(values.get(atom, atom) for atom in monomial)).items():
            total[inner] = total.get(inner, 0) + coefficient * factor
    return polynomial(total)


def estimate(size: Size, hints: Mapping[str, int], unknown: int = 1024) -> int:
    """The value of `size` on the call that was compiled. It guides choices; nothing correct depends on it."""
    value = substitute(size, lambda atom: hints.get(atom.name, unknown) if isinstance(atom, Symbol) else 0)
    assert isinstance(value, int)
    return value


@memoised
def recombine(size: Size) -> Size:
    """Turn `div(a, d) * d + mod(a, d)` back into `a`, as in the offset of a reshaped element."""
    for atom in factors(size):
        if isinstance(atom, Mod):
            numerator, divisor = atom.operands
            joined = _evaluate(size, {atom: numerator - divisor * (numerator // divisor)})
            if _divisions(joined) < _divisions(size):
                return recombine(joined)
    return size


def _divisions(size: Size) -> int:
    return sum(isinstance(atom, FloorDiv | Mod) for atom in factors(size))


@memoised
def split(size: Size, atom: Atom) -> tuple[Size, Size] | None:
    """(a, b) with `size == a * atom + b`, or None if `atom` is squared. Other atoms may contain `atom`."""
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms(size).items():
        others = tuple(factor for factor in monomial if factor is not atom)
        if len(others) < len(monomial) - 1:
            return None
        (rest if len(others) == len(monomial) else slope)[others] = coefficient
    return polynomial(slope), polynomial(rest)


@memoised
def slope(size: Size, atom: Atom) -> Size | None:
    """How much `size` grows when `atom` grows by one, or None if that is not the same everywhere."""
    parts = split(size, atom)
    if parts is None or any(atom in free(part) or atom in atoms(part) for part in parts):
        return None
    return parts[0]


# ---- Division ----


@memoised
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """The polynomial `size / divisor`, if there is one."""

    def leading(value: Size) -> tuple[Monomial, int]:
        return max(terms(value).items(), key=lambda term: (len(term[0]), [atom.order for atom in term[0][::-1]]))

    below, scale = leading(divisor)
    result: Size = 0
    while size != 0:
        monomial, coefficient = leading(size)
        left = list(monomial)
        for atom in below:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % scale:
            return None
        step = polynomial({tuple(left): coefficient // scale})
        result, size = result + step, size - step * divisor
    return result


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """(q, r) with `size == q * divisor + r`, where q takes every part that the divisor divides."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in terms(size).items():
        varying = monomial if len(terms(divisor)) == 1 else tuple(atom for atom in monomial if atom.free)
        groups.setdefault(varying, {})[monomial] = coefficient
    quotient: Size = 0
    for group in groups.values():
        quotient += exact_quotient(polynomial(group), divisor) or 0
    if isinstance(divisor, int):
        quotient += terms(size - quotient * divisor).get((), 0) // divisor
    return quotient, size - quotient * divisor


def _common_step(size: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """(g, a, b, d) with `size == g * a + b`, `0 <= b < g` and `divisor == g * d`, for some g other than 1."""
    steps: list[Size] = []
    for monomial, coefficient in terms(size).items():
        fixed = tuple(atom for atom in monomial if not atom.free)
        if monomial:
            steps.append(polynomial({fixed: math.gcd(coefficient, *terms(divisor).values())}))
    for step in dict.fromkeys(steps):
        if step != 1 and step != divisor and (rest := exact_quotient(divisor, step)) is not None:
            coarse, fine = _divide(size, step)
            if within(fine, step):
                return step, coarse, fine, rest
    return None


@memoised
def _floor_divide(size: Size, divisor: Size) -> Size:
    quotient, rest = _divide(size, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient
    if rest == -1:
        return quotient - 1
    if isinstance(rest, FloorDiv):
        return quotient + rest.operands[0] // (rest.operands[1] * divisor)
    if isinstance(rest, Mod) and (ratio := exact_quotient(rest.operands[1], divisor)) is not None:
        return quotient + rest.operands[0] // divisor % ratio
    if common := _common_step(rest, divisor):
        return quotient + common[1] // common[3]
    return quotient + FloorDiv.of(rest, divisor)


@memoised
def _modulo(size: Size, divisor: Size) -> Size:
    _, rest = _divide(size, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if isinstance(rest, Mod) and exact_quotient(rest.operands[1], divisor) is not None:
        return rest.operands[0] % divisor
    if common := _common_step(rest, divisor):
        step, coarse, fine, count = common
        return coarse % count * step + fine
    return Mod.of(rest, divisor)


def power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(left: Size, right: Size) -> Size:
    return left if non_negative(right - left) else right if non_negative(left - right) else Min.of(left, right)


def maximum(left: Size, right: Size) -> Size:
    return right if non_negative(right - left) else left if non_negative(left - right) else Max.of(left, right)


# ---- Proofs. Each removes the outermost atom by moving it to the end of its range that hurts. ----


@memoised
def within(size: Size, limit: Size) -> bool:
    """Whether `0 <= size < limit` is certain."""
    return non_negative(size) and non_negative(limit - 1 - size)


def non_negative(size: Size) -> bool:
    """Whether `size >= 0` is certain. False means unproven."""
    if isinstance(size, int):
        return size >= 0
    if size._proven is None:
        size._proven = False
        size._proven = _prove(size)
    return size._proven


def _outermost(candidates: Iterable[Atom]) -> Atom:
    return max(candidates, key=lambda atom: (bool(atom.free), atom.order))


def _prove(size: Expr) -> bool:
    if all(isinstance(atom, Symbol) for atom in factors(size)):
        return all(coefficient > 0 for coefficient in size.terms.values())
    atom = _outermost(factors(size))
    if (parts := split(size, atom)) is None:
        return False
    scale, rest = parts
    rising = non_negative(scale)
    if not rising and not non_negative(-scale):
        return False
    if isinstance(atom, Min | Max):
        cases = (non_negative(scale * operand + rest) for operand in atom.operands)
        return all(cases) if rising == isinstance(atom, Min) else any(cases)
    limit = atom.limits()[0 if rising else 1]
    if limit is not None and non_negative(scale * limit + rest):
        return True
    if isinstance(atom, FloorDiv):
        numerator, divisor = atom.operands
        scaled = numerator - divisor + 1 if rising else numerator
        if (ratio := exact_quotient(scale, divisor)) is not None:
            return non_negative(ratio * scaled + rest)
        return isinstance(divisor, int) and non_negative(scale * scaled + divisor * rest + divisor - 1)
    return False


@memoised
def least(size: Size) -> Size | None:
    """A lower limit of `size` over all its loop variables, in symbols alone, or None."""
    varying = [atom for atom in factors(size) if atom.free or not (atom.operands or isinstance(atom, Symbol))]
    if not varying:
        return size
    atom = _outermost(varying)
    if (parts := split(size, atom)) is None:
        return None
    scale, rest = parts
    rising = non_negative(scale)
    if isinstance(atom, Min | Max) or not (rising or non_negative(-scale)):
        ends = atom.operands or atom.limits()
        one, other = (None if end is None else least(scale * end + rest) for end in ends)
        if isinstance(atom, FloorDiv | Mod) or one is None or other is None:
            return None
        either_will_do = isinstance(atom, Max if rising else Min) and (rising or non_negative(-scale))
        return maximum(one, other) if either_will_do else minimum(one, other)
    limit = atom.limits()[0 if rising else 1]
    return None if limit is None else least(scale * limit + rest)


def greatest(size: Size) -> Size | None:
    low = least(-size)
    return None if low is None else -low


def spell(size: Size, name: Callable[[Atom], str] = str) -> str:
    """`size` in the IR's syntax, which is also Python's, given functions `div` and `mod`."""
    text = ""
    for monomial, coefficient in terms(size).items():
        parts = [atom.spelling(name) for atom in monomial]
        if abs(coefficient) != 1 or not parts:
            parts.append(str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join(parts)
    return text


FUNCTIONS: dict[str, Any] = {"div": lambda a, b: a // (b or 1), "mod": lambda a, b: a % (b or 1)}
"""Those for evaluating what `spell` gives. A divisor is 0 only around a loop that does not run."""
