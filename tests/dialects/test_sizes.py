"""Size expressions against brute force: simplifying keeps every value, and nothing false is ever proven."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.context import Context
from xdsl.parser import Parser

from kcompile.dialects import sizes, syntax
from kcompile.dialects.sizes import Symbol
from kcompile.nests.scalars import Var

N, M = Symbol("N"), Symbol("M")
# Each name's expression. A variable's extent is a tree too, so that brute force needs nothing of `sizes`.
EXTENTS = {"i": "N", "j": 4, "k": ("mul", "M", 2)}
ATOMS = {"N": N, "M": M, "i": Var(N), "j": Var(4), "k": Var(2 * M)}
ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
}
ON_INTEGERS = {**ARITHMETIC, "min": min, "max": max}
ON_SIZES = {**ARITHMETIC, "min": sizes.minimum, "max": sizes.maximum}

DIVISORS = st.sampled_from([2, 3, 4, 8, 12, "N", "M", ("mul", "M", 2), ("mul", "N", 4), ("add", "N", 1)])
# Offsets into reshaped tensors are what the rules for division are there for.
OFFSETS = st.sampled_from(
    [("add", ("mul", "i", 4), "j"), ("add", ("mul", "j", "N"), "i"), ("add", ("mul", ("mul", "i", "M"), 2), "k")]
)


def trees(leaves):
    return st.recursive(
        leaves | st.integers(-3, 9),
        lambda inner: (
            st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
            | st.tuples(st.sampled_from(["div", "mod"]), inner, DIVISORS)
        ),
        max_leaves=6,
    )


TREES = trees(st.sampled_from(list(ATOMS)) | OFFSETS)
repeatable = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def evaluate(tree, names, functions):
    if isinstance(tree, tuple):
        return functions[tree[0]](*(evaluate(operand, names, functions) for operand in tree[1:]))
    return names.get(tree, tree)


def points(tree):
    """Each value of the symbols and variables, by name, with the tree's value there."""
    for n, m in [(1, 1), (2, 1), (1, 3), (3, 2), (5, 1)]:
        symbols = {"N": n, "M": m}
        ranges = [range(evaluate(extent, symbols, ON_INTEGERS)) for extent in EXTENTS.values()]
        for values in itertools.product(*ranges):
            point = symbols | dict(zip(EXTENTS, values, strict=True))
            yield point, evaluate(tree, point, ON_INTEGERS)


def as_function(size):
    """Reads the printed form, which host programs are made of."""
    names = {atom: name for name, atom in ATOMS.items()}
    code = compile(sizes.spell(size, names.__getitem__), "size", "eval")
    return lambda point: eval(code, dict(ON_INTEGERS), point)


@repeatable
@given(TREES)
def test_simplifying_keeps_the_value(tree):
    simplified = as_function(sizes.recombine(evaluate(tree, ATOMS, ON_SIZES)))
    assert all(simplified(point) == value for point, value in points(tree))


@repeatable
@given(TREES, st.integers(-8, 8))
def test_what_is_proven_holds(tree, shift):
    size = evaluate(tree, ATOMS, ON_SIZES)
    values = [value for _, value in points(tree)]
    assert not sizes.non_negative(size + shift) or min(values) + shift >= 0
    assert not sizes.non_negative(shift - size) or shift - max(values) >= 0


@repeatable
@given(TREES)
def test_limits_enclose_every_value(tree):
    size = evaluate(tree, ATOMS, ON_SIZES)
    for limit, encloses in ((sizes.least(size), operator.le), (sizes.greatest(size), operator.ge)):
        if limit is not None:
            assert not sizes.free(limit)
            at = as_function(limit)
            assert all(encloses(at(point), value) for point, value in points(tree))


@repeatable
@given(TREES)
def test_substituting_numbers_gives_the_value(tree):
    size = evaluate(tree, ATOMS, ON_SIZES)
    for point, value in itertools.islice(points(tree), 0, None, 37):
        assert sizes.substitute(size, {ATOMS[name]: number for name, number in point.items()}.__getitem__) == value


@repeatable
@given(trees(st.sampled_from(["N", "M"])))
def test_printing_and_parsing_keeps_the_value(tree):
    parsed = as_function(syntax.parse_size(Parser(Context(), sizes.spell(evaluate(tree, ATOMS, ON_SIZES)))))
    assert all(parsed(point) == value for point, value in points(tree))


def test_equal_expressions_are_one_object():
    assert (N + 1) * (M - 2) is M * N + M - 2 * N - 2
    assert N + M - N is M
    assert (N + 3) - N == 3


@pytest.mark.parametrize("width", [4, M, 2 * M + 1], ids=str)
def test_a_reshape_and_its_inverse_cancel(width):
    row, column, flat = Var(N), Var(width), Var(N * width)
    assert (row * width + column) // width is row
    assert (row * width + column) % width is column
    assert sizes.recombine(flat // width * width + flat % width) is flat


def test_the_coordinates_of_common_views_are_proven_in_range():
    assert sizes.within(N - 1 - Var(N), N)
    assert sizes.within(Var(N * M) // M, N)
    assert sizes.within(2 * Var(sizes.ceil_divide(N, 2)), N)
    assert sizes.within(Var(sizes.minimum(N, 5)), N)
    assert not sizes.within(Var(N) + 1, N)
