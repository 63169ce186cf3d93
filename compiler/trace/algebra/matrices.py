"""Adds ATen nodes on matrices to a graph, with their layouts. The same op on the same values is added once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kcompile.trace import views
from kcompile.trace.algebra.editing import Editor, Rows
from kcompile.trace.graph import Meta, Node, Value, leaves

aten = torch.ops.aten


class Matrices:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._made: dict[Any, Value] = {}

    def _add(self, op: Any, args: Sequence[Any], meta: Meta, **kwargs: Any) -> Value:
        spelled = (self.editor.size(item) if isinstance(item, torch.SymInt) else item for item in leaves(args))
        if (key := (op, meta.dtype, *spelled)) not in self._made:
            self._made[key] = self.editor.add(op, args, meta, **kwargs)
        return self._made[key]

    def _full(self, meta: Meta, value: int) -> Value:
        return self._add(aten.full.default, (list(meta.shape), value), meta, dtype=meta.dtype, device=meta.device)

    def _column(self, vector: Value) -> Value:
        shape = [vector.meta.shape[0], 1]
        return self._add(aten.view.default, (vector, shape), vector.meta.reshaped(shape))

    def t(self, x: Value) -> Value:
        return self._add(aten.t.default, (x,), replace(x.meta, shape=x.meta.shape[::-1], strides=x.meta.strides[::-1]))

    def narrow(self, x: Value, dim: int, start: int, length: int) -> Value:
        if self.editor.shape(x)[dim] == length:
            return x
        meta = replace(x.meta, shape=(*x.meta.shape[:dim], length, *x.meta.shape[dim + 1 :]))
        return self._add(aten.slice.Tensor, (x, dim, start, start + length), meta)

    def padded(self, x: Value, dim: int, start: int, size: int) -> Value:
        if (length := self.editor.shape(x)[dim]) == size:
            return x
        shape = [*x.meta.shape[:dim], size, *x.meta.shape[dim + 1 :]]
        return self._add(aten.slice_backward.default, (x, shape, dim, start, start + length, 1), x.meta.reshaped(shape))

    def signed(self, sign: int, x: Value) -> Value:
        return x if sign > 0 else self._add(aten.neg.default, (x,), x.meta.dense())

    def total(self, parts: Sequence[Value]) -> Value:
        """The others broadcast to the first."""
        return functools.reduce(lambda x, y: self._add(aten.add.Tensor, (x, y), x.meta.dense()), parts)

    def mm(self, left: Value, right: Value, addend: Value | None = None) -> Value:
        meta = left.meta.reshaped([left.meta.shape[0], right.meta.shape[1]])
        if addend is None:
            return self._add(aten.mm.default, (left, right), meta)
        return self._add(aten.addmm.default, (addend, left, right), meta)

    # ---- rows. The indices and their number of rows are those of `rows`.

    def gather(self, x: Value, rows: Rows) -> Value:
        meta = x.meta.reshaped([*rows.indices.meta.shape, *x.meta.shape[1:]])
        if rows.wraps:
            return self._add(aten.index.Tensor, (x, [rows.indices]), meta)
        return self._add(aten.index_select.default, (x, 0, rows.indices), meta)

    def scatter(self, x: Value, rows: Rows) -> Value:
        zeros = self._full(meta := x.meta.reshaped([rows.base.meta.shape[0], *x.meta.shape[1:]]), 0)
        if rows.wraps:
            return self._add(aten.index_put.default, (zeros, [rows.indices], x, True), meta)
        return self._add(aten.index_add.default, (zeros, 0, rows.indices, x), meta)

    def _counts(self, rows: Rows) -> Value:
        ones = self._full(replace(rows.indices.meta.reshaped(rows.indices.meta.shape), dtype=torch.int64), 1)
        return self._column(self.scatter(ones, rows))

    def _where(self, condition: Value, x: Value) -> Value:
        zero = self._full(x.meta.reshaped(()), 0)
        return self._add(aten.where.self, (condition, x, zero), x.meta.reshaped(x.meta.shape))

    def where_named(self, x: Value, rows: Rows) -> Value:
        """With zeros in the rows that no index names."""
        counts = self._counts(rows)
        return self._where(self._add(aten.gt.Scalar, (counts, 0), replace(counts.meta, dtype=torch.bool)), x)

    def times_count(self, row: Value, rows: Rows) -> Value:
        meta = row.meta.reshaped([rows.base.meta.shape[0], *row.meta.shape])
        return self._add(aten.mul.Tensor, (self._counts(rows), row), meta)

    def rows_or_zeros(self, table: Value, classes: Value) -> Value:
        """`table[classes]`, where a class that is out of range gives zeros."""
        meta = classes.meta.reshaped(classes.meta.shape)
        inside = self._add(aten.clamp.default, (classes, 0, table.meta.shape[0] - 1), meta)
        is_inside = self._add(aten.eq.Tensor, (inside, classes), replace(meta, dtype=torch.bool))
        return self._where(self._column(is_inside), self.gather(table, Rows(table, 0, inside, False)))

    # ---- reading

    def is_transpose(self, node: Node) -> bool:
        if len(node.values) != 1 or len(node.values[0].meta.shape) != 2:
            return False
        if node.target is aten.permute.default:
            return node.args[1][0] % 2 == 1
        return node.target is aten.t.default or (node.target is aten.transpose.int and sum(node.args[1:]) % 2 == 1)

    def classes_of(self, matrix: Value) -> Value | None:
        """The vector that a matrix is the one-hot form of: `classes[:, None] == arange(width)`, cast."""
        source, shape = self.editor.source, self.editor.shape
        node = source(matrix)
        while node and node.target is aten._to_copy.default and node.args[0].meta.device == matrix.meta.device:
            node = source(node.args[0])
        if node is None or node.target is not aten.eq.Tensor or not all(isinstance(x, Value) for x in node.args):
            return None
        for column, steps in (node.args, node.args[::-1]):
            view, counting = source(column), source(steps)
            if view and view.target in views.RESHAPES and counting and counting.target is aten.arange.default:
                classes = view.args[0]
                fits = (*shape(classes), *shape(steps)) == shape(matrix) and shape(column) == (*shape(classes), 1)
                if fits and classes.meta.dtype is steps.meta.dtype is torch.int64:
                    return classes
        return None
