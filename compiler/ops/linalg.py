"""Inverse, solve, determinant and Cholesky over a batch of small matrices, each as one map that can fuse."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from kcompile.dialects.accesses import broadcast, ravel
from kcompile.dialects.sizes import Size
from kcompile.dialects.types import DType
from kcompile.nests import build
from kcompile.nests.scalars import Node
from kcompile.ops import elimination
from kcompile.ops.builder import At, Builder, Tensor, common_shape
from kcompile.ops.elimination import Rows
from kcompile.ops.formulas import equal, like


def _rows(x: Tensor, batch: At) -> Rows:
    size, at = x.shape[-1], broadcast(batch, x.shape[:-2])
    assert isinstance(size, int)
    return [[x.read((*at, i, j)) for j in range(size)] for i in range(size)]


def _pick(choices: Sequence[Node], position: Size) -> Node:
    """Where the loop over `position` is unrolled, this is one of the choices and no more."""
    picked = choices[-1]
    for number in reversed(range(len(choices) - 1)):
        picked = build.select(build.non_negative(number - position), choices[number], picked)
    return picked


def _checked(value: Node, failures: Sequence[Node], x: Tensor, batch: At, name: str, complaint: str) -> Node:
    """Raises if any step failed. The complaint shows the first that did, from 1, as {1}."""
    first: Node = build.constant(0, DType.I32)
    for step, has_failed in reversed(list(enumerate(failures, 1))):
        first = build.select(has_failed, step, first)
    element = build.index(ravel(broadcast(batch, x.shape[:-2]), x.shape[:-2]))
    which = "(Batch element {0}): " if x.rank > 2 else ""
    return build.check(value, equal(first, 0), "linalg", f"linalg.{name}: {which}{complaint}", element, first)


def _solution(x: Tensor, batch: At, sides: Rows, name: str) -> Rows:
    upper, _ = elimination.eliminate([row + side for row, side in zip(_rows(x, batch), sides, strict=True)])
    is_zero = [equal(row[k], 0) for k, row in enumerate(upper)]
    complaint = "the matrix is singular: diagonal element {1} of its upper factor is zero"
    # Every element of the solution is computed from the last pivot.
    last = len(upper) - 1
    upper[last][last] = _checked(upper[last][last], is_zero, x, batch, name, complaint)
    return elimination.substitute_back(upper)


def inverse(b: Builder, x: Tensor) -> Tensor:
    def element(at: At) -> Node:
        *batch, i, j = at
        identity = [[like(item, p == q) for q, item in enumerate(row)] for p, row in enumerate(_rows(x, batch))]
        return _pick([_pick(row, j) for row in _solution(x, batch, identity, "inv")], i)

    return b.tabulate(x.dtype, x.shape, element)


def solve(b: Builder, x: Tensor, sides: Tensor) -> Tensor:
    def element(at: At) -> Node:
        *batch, i, j = at
        column = [[sides.read((*broadcast(batch, sides.shape[:-2]), k, j))] for k in range(len(_rows(x, batch)))]
        return _pick([row[0] for row in _solution(x, batch, column, "solve")], i)

    return b.tabulate(x.dtype, (*common_shape([x.shape[:-2], sides.shape[:-2]]), *sides.shape[-2:]), element)


def determinant(b: Builder, x: Tensor) -> Tensor:
    def element(batch: At) -> Node:
        upper, is_odd = elimination.eliminate(_rows(x, batch))
        product = functools.reduce(operator.mul, (row[k] for k, row in enumerate(upper)))
        return build.select(is_odd, -product, product)

    return b.tabulate(x.dtype, x.shape[:-2], element)


def cholesky(b: Builder, x: Tensor) -> Tensor:
    def element(at: At) -> Node:
        *batch, i, j = at
        lower, squares = elimination.cholesky(_rows(x, batch))
        complaint = "the matrix is not positive-definite: its leading minor of order {1} is not"
        lower[0][0] = _checked(lower[0][0], [~(square > 0) for square in squares], x, batch, "cholesky", complaint)
        return _pick([_pick(row, j) for row in lower], i)

    return b.tabulate(x.dtype, x.shape, element)
