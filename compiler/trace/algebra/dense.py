"""Moves dense matrix products from the edges of a graph to its nodes, and reorders chains of them, where that pays.

    cat([x[i], e], 1) @ W        becomes    (x @ W1)[i] + e @ W2
    cat([x[i], e], 1).T @ g      becomes    cat([x.T @ scatter(g, i), e.T @ g])
    scatter((g @ W)[:, a:b], i)  becomes    scatter(g, i) @ W[:, a:b]
    (A @ B) @ C                  becomes    A @ (B @ C), or the other way
    one_hot(z) @ W               becomes    W[z]

The second and third are also the gradients of the first. A row that no index names is masked in both, so that a NaN in
it, or in W, goes no further than in eager.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kcompile.passes.lower_contractions import is_thin
from kcompile.trace import schemas, views
from kcompile.trace.algebra.editing import GATHERS, SCATTERS, Editor, Rows
from kcompile.trace.algebra.matrices import Matrices
from kcompile.trace.graph import Node, Value

aten = torch.ops.aten

# In multiply-adds of a large matrix product, of which a core does about 32 in a cycle.
_GATHERED = 8  # an element that a kernel reads through an index, or adds at one
_CALL = 100_000  # one more library call or kernel: a few microseconds
_MOST_PIECES = 16

_PRODUCTS = {aten.mm.default, aten.addmm.default}
_LINEAR = {aten.slice.Tensor, aten.add.Tensor, aten.sub.Tensor, aten.neg.default, aten.cat.default, *views.RESHAPES}


class _Product(NamedTuple):
    left: Value
    right: Value
    addend: Value | None = None


class _Block(NamedTuple):
    """`sign` times columns of `value`, from `first`, at the columns from `start` of a matrix that is zero elsewhere."""

    sign: int
    value: Value
    first: int
    start: int
    width: int
    nodes: frozenset[Node] = frozenset()  # on the way from `value`


class Dense:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.m = editor, Matrices(editor)
        self.has_changed = False
        self._narrowed: dict[Node, _Product] = {}
        self._scattered: dict[Node, tuple[Rows, list[_Block]]] = {}
        self._dissolved: dict[Value, _Product] = {}

    def run(self) -> bool:
        nodes = [node for node in self.editor.graph.nodes if not node.is_final]
        for node in nodes:
            if (product := self._product(node)) and not self._gathers(product.left):
                self._plan_scatters(node, product)
        for node in nodes:
            if node in self._narrowed:
                self._define(node, self._columns_of(self._narrowed[node], *self._range(node)))
            elif node in self._scattered:
                self._define(node, self._after_scattering(*self._scattered[node]))
            elif (product := self._product(node)) and node.values[0] not in self._dissolved:
                rules = (self._as_lookup, self._before_gathering, self._summed_by_node, self._reordered)
                if found := next(filter(None, (rule(product) for rule in rules)), None):
                    self._define(node, found)
        return self.has_changed

    def _define(self, node: Node, value: Value) -> None:
        self.editor.redefine(node, aten.view.default, (value, list(node.values[0].meta.shape)))
        self.has_changed = True

    # ---- reading

    def _product(self, node: Node | None) -> _Product | None:
        """Unless it is so thin that it fuses, and moves nothing through memory."""
        if node is None or node.target not in _PRODUCTS or not self.editor.is_real(node):
            return None
        if any(type(scale) not in (int, float) or scale != 1 for scale in node.kwargs.values()):
            return None
        product = _Product(*node.args[-2:], *node.args[:-2])
        return None if is_thin(self.editor.shape(node.values[0]), self.editor.shape(product.left)[1]) else product

    def _extents(self, value: Value) -> list[int]:
        return list(map(self.editor.estimate, self.editor.shape(value)))

    def _rows(self, node: Node | None, kinds: set[Any]) -> Rows | None:
        rows = self.editor.rows(node) if node and node.target in kinds and self.editor.is_real(node) else None
        return rows if rows and rows.dim == 0 and len(rows.base.meta.shape) == 2 else None

    def _range(self, node: Node) -> tuple[int, int]:
        """The first column and the width of a slice of a matrix, or of its gradient. Any other op has no width."""
        if node.target is aten.slice.Tensor:
            whole, dim, start, _, step = schemas.positional(node.target, node.args, node.kwargs)
            part = node.values[0]
        elif node.target is aten.slice_backward.default:
            (part, _, dim, start, _, step), whole = node.args, node.values[0]
        else:
            return 0, 0
        outer, inner = self.editor.shape(whole), self.editor.shape(part)
        if (
            len(outer) != 2
            or not all(type(item) is int for item in (start or 0, step, outer[1], inner[1]))
            or step != 1
        ):
            return 0, 0
        if outer == inner:
            return 0, inner[1]  # type: ignore[return-value]
        return (max((start or 0) + outer[1] * ((start or 0) < 0), 0), inner[1]) if dim % 2 else (0, 0)  # type: ignore[type-var,return-value]

    def _blocks(self, value: Value, sought: Collection[Any], depth: int = 8) -> list[_Block]:
        """A matrix of a fixed width, seen through concatenations, slices and sums that lead to a `sought` op."""
        node, shape = self.editor.source(value), self.editor.shape(value)
        assert isinstance(width := shape[1], int)
        parts: list[tuple[Value, int, int]] = []  # each with its sign, and where its first column goes
        if node is None or not depth or not self.editor.is_real(node):
            return [_Block(1, value, 0, 0, width)]
        if node.target is aten.cat.default and schemas.positional(node.target, node.args, node.kwargs)[1] % 2:
            start: Any = 0
            for piece in node.args[0]:
                parts.append((piece, 1, start))
                start += self.editor.shape(piece)[-1]
        elif node.target in (aten.add.Tensor, aten.sub.Tensor) and node.kwargs.get("alpha", 1) == 1:
            if all(isinstance(item, Value) and self.editor.shape(item) == shape for item in node.args):
                parts = [(node.args[0], 1, 0), (node.args[1], 1 if node.target is aten.add.Tensor else -1, 0)]
        elif node.target is aten.neg.default:
            parts = [(node.args[0], -1, 0)]
        elif node.target in views.RESHAPES and self.editor.shape(node.args[0]) == shape:
            parts = [(node.args[0], 1, 0)]
        elif (columns := self._range(node))[1]:
            parts = [(node.args[0], 1, columns[0] * (-1 if node.target is aten.slice.Tensor else 1))]
        found = []
        for part, sign, shift in parts:
            if part.meta.dtype is not value.meta.dtype or not isinstance(self.editor.shape(part)[-1], int):
                return [_Block(1, value, 0, 0, width)]
            for block in self._blocks(part, sought, depth - 1):
                low, high = max(block.start + shift, 0), min(block.start + shift + block.width, width)
                first = block.first + low - block.start - shift
                found += [_Block(sign * block.sign, block.value, first, low, high - low, block.nodes | {node})] * (
                    low < high
                )
        is_of_use = any(block.value.node and block.value.node.target in sought for block in found)
        return found if is_of_use and len(found) <= _MOST_PIECES else [_Block(1, value, 0, 0, width)]

    def _gathers(self, matrix: Value) -> dict[Rows | None, list[_Block]]:
        """Its blocks by the rows that they gather, if some gather from far fewer rows than it has."""
        if not isinstance(self.editor.shape(matrix)[1], int):
            return {}
        found: dict[Rows | None, list[_Block]] = defaultdict(list)
        for block in self._blocks(matrix, GATHERS):
            rows = self._rows(self.editor.source(block.value), GATHERS)
            found[rows if rows and self._extents(rows.base)[0] < self._extents(matrix)[0] else None].append(block)
        return found if any(found) else {}

    def _pays(self, matrix: Value, gathers: dict[Rows | None, list[_Block]], columns: int) -> bool:
        edges, width = self._extents(matrix)
        after = 0
        for rows, blocks in gathers.items():
            count = self._extents(rows.base)[0] if rows else edges
            spans = {(block.value, block.first, block.width) for block in blocks}
            after += sum(_CALL + count * width * columns for _, _, width in spans) + edges * columns * _GATHERED
        return after < _CALL + edges * width * (columns + _GATHERED)

    # ---- products of gathered rows

    def _before_gathering(self, product: _Product) -> Value | None:
        m, (left, right, addend) = self.m, product
        if not (gathers := self._gathers(left)) or not self._pays(left, gathers, self._extents(right)[1]):
            return None
        totals = []
        for rows, blocks in sorted(gathers.items(), key=lambda pair: pair[0] is not None):
            weights: dict[tuple[Value, int, int], list[Value]] = defaultdict(list)
            for block in blocks:
                span = rows.base if rows else block.value, block.first, block.width
                weights[span].append(m.signed(block.sign, m.narrow(right, 0, block.start, block.width)))
            total = None
            if addend is not None and self.editor.shape(addend)[:-1] in ((), (1,)) and rows:
                total, addend = addend, None  # a bias is added once for each node
            for (value, first, width), parts in weights.items():
                total = m.mm(m.narrow(value, 1, first, width), m.total(parts), total)
            assert total is not None
            totals.append(m.gather(total, rows) if rows else total)
        return m.total(totals if addend is None else [*totals, addend])

    def _summed_by_node(self, product: _Product) -> Value | None:
        """A product that sums over the edges, such as the gradient of a weight."""
        m, flipped = self.m, self.editor.source(product.left)
        if flipped is None or not m.is_transpose(flipped):
            return None
        for side, (matrix, other) in enumerate([(flipped.args[0], product.right), (product.right, flipped.args[0])]):
            if (gathers := self._gathers(matrix)) and self._pays(matrix, gathers, self._extents(other)[1]):
                parts = []
                for rows, blocks in gathers.items():
                    for block in blocks:
                        piece = m.narrow(rows.base if rows else block.value, 1, block.first, block.width)
                        pair = (m.where_named(piece, rows), m.scatter(other, rows)) if rows else (piece, other)
                        part = m.signed(block.sign, m.mm(m.t(pair[side]), pair[1 - side]))
                        parts.append(m.padded(part, side, block.start, matrix.meta.shape[1]))
                return m.total(parts if product.addend is None else [*parts, product.addend])
        return None

    # ---- products that are scattered

    def _scatters_after(self, value: Value, depth: int = 6) -> Iterator[Node]:
        for user in self.editor.users[value] if depth else ():
            if (rows := self._rows(user, SCATTERS)) and rows.source is value and not user.is_final:
                yield user
            elif user.target in _LINEAR and len(user.values[0].meta.shape) == 2:
                yield from self._scatters_after(user.values[0], depth - 1)

    def _plan_scatters(self, node: Node, product: _Product) -> None:
        """The product must vanish: whatever reads it is on the way to a scatter, or is a slice of its columns."""
        value, shape = node.values[0], self.editor.shape(node.values[0])
        if not isinstance(shape[1], int) or (product.addend and self.editor.shape(product.addend) != shape[1:]):
            return
        (edges, inner), plans, after = self._extents(product.left), {}, 0
        for scatter in self._scatters_after(value):
            rows = self._rows(scatter, SCATTERS)
            assert rows and rows.source
            if isinstance(self.editor.shape(rows.source)[1], int) and scatter not in plans:
                plans[scatter] = rows, self._blocks(rows.source, _PRODUCTS)
                widths = [block.width for block in plans[scatter][1] if block.value is value]
                after += sum(_CALL + self._extents(rows.base)[0] * inner * width for width in widths)
                after += _CALL + edges * _GATHERED * (inner - max(widths, default=0))
        on_the_way = {each for _, blocks in plans.values() for block in blocks for each in block.nodes}

        def vanishes(user: Node, read: Value) -> bool:
            if user in plans:
                return plans[user][0].base is not read
            result = user.values[0] if user in on_the_way else None
            if result is None or result in self.editor.outputs:
                return False
            return all(vanishes(each, result) for each in self.editor.users[result])

        staying = [user for user in self.editor.users[value] if not vanishes(user, value)]
        if (
            not plans
            or value in self.editor.outputs
            or any(u.is_final or u.target is not aten.slice.Tensor for u in staying)
        ):
            return
        widths = [self._range(user)[1] for user in staying]
        if all(widths) and after + sum(_CALL + edges * inner * width for width in widths) < edges * inner * shape[1]:
            self._dissolved[value] = product
            self._scattered |= plans
            self._narrowed |= dict.fromkeys(staying, product)

    def _columns_of(self, product: _Product, first: int, width: int) -> Value:
        addend = product.addend and self.m.narrow(product.addend, 0, first, width)
        return self.m.mm(product.left, self.m.narrow(product.right, 1, first, width), addend)

    def _after_scattering(self, rows: Rows, blocks: Sequence[_Block]) -> Value:
        m, parts = self.m, [] if self.editor.is_zeros(rows.base) else [rows.base]
        weights: dict[tuple[Value, int, int], list[Value]] = defaultdict(list)
        placed = functools.partial(m.padded, dim=1, size=rows.base.meta.shape[1])
        for sign, value, first, start, width, _ in blocks:
            if (product := self._dissolved.get(value)) is None:
                parts.append(placed(m.signed(sign, m.scatter(m.narrow(value, 1, first, width), rows)), start=start))
                continue
            weights[product.left, start, width].append(m.signed(sign, m.narrow(product.right, 1, first, width)))
            if product.addend:
                bias = m.times_count(m.signed(sign, m.narrow(product.addend, 0, first, width)), rows)
                parts.append(placed(m.where_named(bias, rows), start=start))
        for (left, start, _), found in weights.items():
            parts.append(placed(m.where_named(m.mm(m.scatter(left, rows), m.total(found)), rows), start=start))
        return m.total(parts)

    # ---- chains

    def _reordered(self, product: _Product) -> Value | None:
        m, (left, right, addend) = self.m, product
        for side, value in enumerate((left, right)):
            inner = self._product(self.editor.source(value))
            if not inner or inner.addend or len(self.editor.users[value]) > 1 or value in self.editor.outputs:
                continue
            first, second, third = (left, inner.left, inner.right) if side else (inner.left, inner.right, right)
            (a, b), (c, d) = self._extents(first), self._extents(third)
            costs = a * c * (b + d), b * d * (a + c)  # with the first two multiplied first, and with the last two
            if left is not right and 5 * costs[1 - side] < 4 * costs[side]:
                return m.mm(m.mm(first, second), third, addend) if side else m.mm(first, m.mm(second, third), addend)
        return None

    def _as_lookup(self, product: _Product) -> Value | None:
        if (classes := self.m.classes_of(product.left)) is None:
            return None
        rows = self.m.rows_or_zeros(product.right, classes)
        return rows if product.addend is None else self.m.total([rows, product.addend])
