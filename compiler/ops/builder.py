"""Appends `tensor` and `scatter` ops to a block, and works out their types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from kcompile.dialects import host, scalars, scatter, sizes, tensor
from kcompile.dialects.accesses import Access, broadcast
from kcompile.dialects.literals import Arguments, Operand
from kcompile.dialects.sizes import Expr, Size, Slot
from kcompile.dialects.syntax import Number, NumberAttr, SizesAttr, location
from kcompile.dialects.types import DType, TensorType, type_of
from kcompile.nests import build
from kcompile.nests import scalars as graph
from kcompile.nests.nest import Nest, Result, tabulate
from kcompile.nests.scalars import TRUE, Node, Place, at_line
from kcompile.nests.writer import write_nest

Scalar: TypeAlias = Number | Expr | SSAValue
"""A Python number: a constant, a size, or a value on the host."""
At: TypeAlias = Sequence[Size]


class Tensor:
    """A tensor value in the IR."""

    def __init__(self, value: SSAValue) -> None:
        self.value, self.type = value, type_of(value)
        self.dtype, self.shape = self.type.dtype, self.type.shape
        self.rank = len(self.shape)

    @property
    def numel(self) -> Size:
        return self.type.numel

    def read(self, at: At, mask: Node = TRUE) -> Node:
        """One element, inside `Builder.tabulate`."""
        return build.read(self.value, at, mask)


class Domain:
    """What a gather or a scatter runs over. `at` are its variables, and `look` adds an index that is read."""

    def __init__(self, shape: At) -> None:
        self.shape, self.at = tuple(shape), _slots(shape)
        self.lookups: list[scatter.Lookup] = []
        self.mask: Access | None = None

    def look(self, index: Tensor, at: At, size: Size, mode: str = "raise") -> Size:
        self.lookups.append(scatter.Lookup(Access(index.value, tuple(at)), size, mode))
        return Slot(len(self.shape) + len(self.lookups) - 1)

    def restrict(self, mask: Tensor, at: At) -> None:
        self.mask = Access(mask.value, tuple(at))

    def indexing(self, *data: Access) -> scatter.Indexing:
        return scatter.Indexing(self.shape, data, tuple(self.lookups), self.mask)


def _slots(shape: At) -> tuple[Size, ...]:
    return tuple(0 if size == 1 else Slot(dimension) for dimension, size in enumerate(shape))


def widened(dtype: DType) -> DType:
    """The dtype that eager computes in for results of this one."""
    return DType.F32 if dtype.is_half else dtype


def scalar(value: Scalar, dtype: DType) -> Node:
    if isinstance(value, SSAValue):
        return build.cast(build.host_number(value), dtype)
    return build.cast(build.index(value), dtype) if isinstance(value, Expr) else build.constant(value, dtype)


def replaced(items: At, position: int, *new: Size) -> tuple[Size, ...]:
    """`items` with any number of others in the place of one."""
    return (*items[:position], *new, *items[position + 1 :])


def common_shape(shapes: Iterable[At]) -> tuple[Size, ...]:
    """What these shapes broadcast to. torch has already checked that they do."""
    common: tuple[Size, ...] = ()
    for shape in shapes:
        longer, shorter = (common, tuple(shape)) if len(common) >= len(shape) else (tuple(shape), common)
        padded = (1,) * (len(longer) - len(shorter)) + shorter
        common = tuple(other if size == 1 else size for size, other in zip(longer, padded, strict=True))
    return common


def _scalar_op(node: Node, operands: list[SSAValue]) -> Operation:
    kind: type[Operation]
    properties: dict[str, Attribute]
    match node:
        case graph.Apply():
            kind, properties = scalars.ApplyOp, {"function": StringAttr(node.function)}
        case graph.Constant():
            kind, properties = scalars.ConstantOp, {"value": NumberAttr(node.value)}
        case graph.Index() | graph.NonNegative():
            kind = scalars.IndexOp if isinstance(node, graph.Index) else scalars.NonNegativeOp
            properties = {"at": SizesAttr((node.size,))}
        case _:
            assert isinstance(node, graph.Check)
            kind, properties = scalars.CheckOp, {"error": StringAttr(node.error), "message": StringAttr(node.message)}
    return kind.create(operands=operands, result_types=[node.dtype.scalar_type], properties=properties)


class Builder:
    """Every op that it adds has this source line, and gives tensors on this device."""

    def __init__(self, block: Block, line: Place, device: str) -> None:
        self.block, self.line, self.device = block, line, device

    def add(self, op: Operation) -> Sequence[SSAValue]:
        op.location = location(self.line)
        self.block.add_op(op)
        return op.results

    def tensor_type(self, dtype: DType, shape: At) -> TensorType:
        return TensorType.of(dtype, shape, self.device)

    def _tensor(self, op: Operation) -> Tensor:
        return Tensor(self.add(op)[0])

    # ---- pointwise

    def map(self, formula: Callable[..., Node], *operands: Tensor, shape: At | None = None) -> Tensor:
        """`formula` of the operands' elements, each in its own dtype."""
        body = Block(arg_types=[operand.dtype.scalar_type for operand in operands])
        root = formula(*map(build.host_number, body.args))
        values: dict[Node, SSAValue] = {}
        for node in graph.walk(root):
            if isinstance(node, graph.HostNumber):
                values[node] = node.value
            else:
                body.add_op(op := _scalar_op(node, [values[operand] for operand in node.operands]))
                values[node] = op.results[0]
        body.add_op(tensor.YieldOp.create(operands=[values[root]]))
        shape = common_shape(operand.shape for operand in operands) if shape is None else shape
        inputs = [operand.value for operand in operands]
        # As in eager, the result lies as its operands do, so that one order of loops suits them all.
        strides = next((x.type.strides for x in operands if x.shape == tuple(shape) and x.type.is_dense), None)
        return self._tensor(tensor.MapOp.of(inputs, body, TensorType.of(root.dtype, shape, self.device, strides)))

    def compute(self, dtype: DType, formula: Callable[..., Node], *operands: Tensor | Scalar) -> Tensor:
        """`formula` of tensors and numbers, all converted to `widened(dtype)`, and then rounded to `dtype`."""

        def converted(*elements: Node) -> Node:
            wide, remaining = widened(dtype), iter(elements)
            nodes = (build.cast(next(remaining), wide) if isinstance(x, Tensor) else scalar(x, wide) for x in operands)
            return build.cast(formula(*nodes), dtype)

        return self.map(converted, *(operand for operand in operands if isinstance(operand, Tensor)))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype is dtype else self.map(lambda element: build.cast(element, dtype), x)

    def full(self, shape: At, value: Scalar, dtype: DType) -> Tensor:
        return self.map(lambda: scalar(value, dtype), shape=shape)

    def iota(self, length: Size, trailing: int = 0) -> Tensor:
        """The numbers below `length`, followed by `trailing` dimensions of size 1 for broadcasting."""
        return self._tensor(tensor.IotaOp.of(0, self.tensor_type(DType.I64, (length, *[1] * trailing))))

    # ---- views

    def view(self, x: Tensor, shape: At, place: Callable[[At], At], fill: Number | None = None) -> Tensor:
        """The tensor whose element at each coordinate is that of `x` at `place(coordinates)`."""
        slots = _slots(shape)
        access = Access(x.value, tuple(place(slots)))
        if tuple(shape) == x.shape and access.at == slots:
            return x
        return self._tensor(tensor.ViewOp.of(access, fill, self.tensor_type(x.dtype, shape)))

    def copy(self, x: Tensor, type: TensorType) -> Tensor:
        """`x` with the strides of `type`."""
        return self._tensor(tensor.ViewOp.of(Access(x.value, _slots(x.shape)), None, type))

    def reshape(self, x: Tensor, shape: At) -> Tensor:
        if [size for size in shape if size != 1] != [size for size in x.shape if size != 1]:
            return self._tensor(tensor.ReshapeOp.of(x.value, self.tensor_type(x.dtype, shape)))

        def place(at: At) -> At:
            moving = (coordinate for coordinate, size in zip(at, shape, strict=True) if size != 1)
            return [0 if size == 1 else next(moving) for size in x.shape]

        return self.view(x, shape, place)

    def expand(self, x: Tensor, shape: At) -> Tensor:
        return self.view(x, shape, lambda at: broadcast(at, x.shape))

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = [x.shape[dimension] for dimension in order]
        return self.view(x, shape, lambda at: [at[order.index(dimension)] for dimension in range(x.rank)])

    def narrow(self, x: Tensor, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        return self.view(x, replaced(x.shape, dim, length), lambda at: replaced(at, dim, start + at[dim] * step))

    def along(self, row: Tensor, dim: int, rank: int) -> Tensor:
        """A 1-D tensor that broadcasts against dimension `dim` of tensors of this rank."""
        return self.reshape(row, (row.numel, *[1] * (rank - dim - 1)))

    def concat(self, pieces: Sequence[Tensor], dim: int) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        shape = replaced(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces))
        type = self.tensor_type(pieces[0].dtype, shape)
        return self._tensor(tensor.ConcatOp.of([piece.value for piece in pieces], dim, type))

    def insert(self, base: Tensor, piece: Tensor, dim: int, start: Size, step: Size = 1) -> Tensor:
        starts, steps = replaced([0] * base.rank, dim, start), replaced([1] * base.rank, dim, step)
        type = self.tensor_type(base.dtype, base.shape)
        return self._tensor(tensor.InsertOp.of(self.cast(piece, base.dtype).value, base.value, starts, steps, type))

    # ---- reductions

    def reduce(
        self, combiner: str, x: Tensor, dims: Iterable[int], keep: bool = False, dtype: DType | None = None
    ) -> Tensor:
        dims = sorted(dims)
        if not dims:
            return self.cast(x, dtype or x.dtype)
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keep or dim not in dims]
        return self._tensor(tensor.ReduceOp.of(combiner, x.value, dims, self.tensor_type(dtype or x.dtype, shape)))

    def sum(self, x: Tensor, dims: Iterable[int] | None = None, keep: bool = False) -> Tensor:
        """A sum that is not yet rounded to f16 or bf16. Bools are counted."""
        dtype = DType.I64 if x.dtype is DType.BOOL else widened(x.dtype)
        return self.reduce("add", x, range(x.rank) if dims is None else dims, keep, dtype)

    def mean(self, x: Tensor, dims: Sequence[int], keep: bool = False) -> Tensor:
        total, count = self.sum(x, dims, keep), sizes.product(x.shape[dim] for dim in dims)
        return self.compute(total.dtype, lambda total, count: total / count, total, count)

    def scan(self, combiner: str, x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
        return self._tensor(tensor.ScanOp.of(combiner, x.value, dim, self.tensor_type(dtype or x.dtype, x.shape)))

    # ---- accesses that depend on data

    def gather(self, domain: Domain, x: Tensor, at: At) -> Tensor:
        indexing = domain.indexing(Access(x.value, tuple(at)))
        return self._tensor(scatter.GatherOp.of(indexing, self.tensor_type(x.dtype, domain.shape)))

    def update(self, combiner: str, domain: Domain, base: Tensor, at: At, source: Tensor, source_at: At) -> Tensor:
        """`base[at]` combined with `source[source_at]` at each point."""
        data = Access(base.value, tuple(at)), Access(self.cast(source, base.dtype).value, tuple(source_at))
        type = self.tensor_type(base.dtype, base.shape)
        return self._tensor(scatter.UpdateOp.of(domain.indexing(*data), type, combiner=StringAttr(combiner)))

    # ---- nests, for what slides a window or walks a row

    def tabulate(self, dtype: DType, shape: At, element: Callable[[At], Node]) -> Tensor:
        with at_line(self.line):
            return self.nest(tabulate(self.tensor_type(dtype, shape), lambda at: build.cast(element(at), dtype)))

    def iterate(self, formula: Callable[..., Node], dtype: DType, *operands: Tensor) -> Tensor:
        """As `map`, for a formula that has a loop in it."""
        shape = common_shape(operand.shape for operand in operands)
        return self.tabulate(dtype, shape, lambda at: formula(*(x.read(broadcast(at, x.shape)) for x in operands)))

    def nest(self, result: Result) -> Tensor:
        if 0 in result.type.shape and result.init is None:
            result = Result(result.type, [], "set", 0)
        return self._tensor(write_nest(Nest([result], line=self.line)))

    # ---- the host

    def number(self, callee: str, dtype: DType, *arguments: Scalar) -> SSAValue:
        """Python's arithmetic: `callee` is one that `host.number` knows, such as "operator.add"."""
        operands = [argument for argument in arguments if isinstance(argument, SSAValue)]
        literals: list[Any] = [Operand(operands.index(x)) if isinstance(x, SSAValue) else x for x in arguments]
        return self.add(host.NumberOp(callee, Arguments(tuple(literals)), operands, [dtype.scalar_type]))[0]

    def item(self, x: Tensor) -> SSAValue:
        """An integer tensor of one element, on the host."""
        return self.add(host.ItemOp(x.value, DType.I64.scalar_type))[0]

    def require(self, left: Scalar, relation: str, right: Scalar, message: str, error: str = "value") -> None:
        """Raises when the program runs unless, say, `left` "ge" `right`. The message may show them as {0} and {1}."""
        holds = self.number(f"operator.{relation}", DType.BOOL, left, right)
        shown = [x if isinstance(x, SSAValue) else self.number("builtins.int", DType.I64, x) for x in (left, right)]
        self.add(host.RequireOp(holds, error, message, shown))
