"""Factorisations of one small matrix, written out on scalars. Pivoting is by `select`, so a batch vectorises."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile.nests.build import select
from kcompile.nests.scalars import FALSE, Node
from kcompile.ops.formulas import absolute, like, sqrt

Rows = list[list[Node]]


def eliminate(rows: Rows) -> tuple[Rows, Node]:
    """Gaussian elimination with partial pivoting, and whether it swapped rows an odd number of times.

    What is on and above the diagonal is the upper factor. Further columns, the right-hand sides, go along.
    """
    rows = [list(row) for row in rows]
    is_odd: Node = FALSE
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            is_better = absolute(rows[i][k]) > absolute(rows[k][k])
            is_odd = is_better if is_odd is FALSE else is_odd ^ is_better
            rows[k], rows[i] = _chosen(is_better, rows[i], rows[k]), _chosen(is_better, rows[k], rows[i])
        pivot = rows[k]
        for i in range(k + 1, len(rows)):
            # Below a zero pivot the column is zero already.
            factor = select(absolute(pivot[k]) <= 0, 0, rows[i][k] / pivot[k])
            rows[i][k + 1 :] = [x - factor * y for x, y in zip(rows[i][k + 1 :], pivot[k + 1 :], strict=True)]
    return rows, is_odd


def _chosen(condition: Node, then: Sequence[Node], otherwise: Sequence[Node]) -> list[Node]:
    return [select(condition, x, y) for x, y in zip(then, otherwise, strict=True)]


def substitute_back(rows: Rows) -> Rows:
    """The solution for each right-hand side of what `eliminate` gave."""
    size, solved = len(rows), [row[len(rows) :] for row in rows]
    for k in reversed(range(size)):
        for later in range(k + 1, size):
            solved[k] = [x - rows[k][later] * y for x, y in zip(solved[k], solved[later], strict=True)]
        solved[k] = [x / rows[k][k] for x in solved[k]]
    return solved


def cholesky(rows: Rows) -> tuple[Rows, list[Node]]:
    """The lower factor, from the lower triangle, and the squares of its diagonal: all must be positive."""
    lower = [[like(x, 0) for x in row] for row in rows]
    squares = []
    for j in range(len(rows)):
        for i in range(j, len(rows)):
            rest = rows[i][j]
            for k in range(j):
                rest = rest - lower[i][k] * lower[j][k]
            if i == j:
                squares.append(rest)
            lower[i][j] = sqrt(rest) if i == j else rest / lower[j][j]
    return lower, squares
