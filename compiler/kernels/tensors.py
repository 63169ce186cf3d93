"""Tensors in a loop kernel: their sizes, new ones, and checked reads and writes of their elements."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from xdsl.ir import Block, Operation, SSAValue

from kcompile.dialects import sizes
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import location
from kcompile.dialects.types import DType, TensorType
from kcompile.kernels import formulas, values
from kcompile.kernels.expressions import Method
from kcompile.kernels.iterables import Range
from kcompile.kernels.memory import Buffer, Element, NeedsHost, Ordered, Retry, Unordered, View, stored_type
from kcompile.kernels.notation import subscripts_of
from kcompile.kernels.statements import Interpreter
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.nest import Nest, Result, Update, tabulate
from kcompile.nests.scalars import FALSE, TRUE, Apply, Constant, Node, Var, current_line
from kcompile.nests.writer import write_nest

_OUT_OF_BOUNDS = "index {0} is out of bounds for size {1}"
_ACCUMULATIONS: dict[Any, str] = {ast.Add: "add", ast.Sub: "add", ast.Mult: "mul", "max": "max", "min": "min"}
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
_FACTORIES = {getattr(torch, name + suffix): (name, bool(suffix)) for name in _FILLS for suffix in ("", "_like")}


def _takes_all(node: ast.Subscript) -> bool:
    return all(ast.unparse(subscript) in (":", "...") for subscript in subscripts_of(node))


def _conjuncts(condition: Node) -> Iterator[Node]:
    if isinstance(condition, Apply) and condition.function == "and":
        for operand in condition.operands:
            yield from _conjuncts(operand)
    else:
        yield condition


class TensorInterpreter(Interpreter):
    def __init__(self, block: Block, device: str) -> None:
        super().__init__()
        self.ir, self.device = block, device
        self.buffers: list[Buffer] = []
        self.launch: Unordered | Ordered | None = None
        self.independent: dict[Var, bool] = {}
        """The loops around the present statement that may run in any order, and whether each is a `prange`."""

    # ---- the host program

    def emit(self, op: Operation) -> Sequence[SSAValue]:
        op.location = location(current_line())
        self.ir.add_op(op)
        return op.results

    def buffer(self, name: str, value: SSAValue) -> Buffer:
        self.buffers.append(Buffer(name, value))
        return self.buffers[-1]

    def cell_type(self, dtype: DType) -> TensorType:
        return TensorType.of(dtype, (), self.device)

    def cells(self, nodes: Sequence[Node]) -> Sequence[SSAValue]:
        """Computes scalars on the device, each into a tensor without dimensions."""
        return self.emit(
            write_nest(Nest([Result(self.cell_type(node.dtype), [Update((), (), node)]) for node in nodes]))
        )

    def filled(self, type: TensorType, value: Node) -> SSAValue:
        return self.emit(write_nest(Nest([tabulate(type, lambda _: build.cast(value, type.dtype))])))[0]

    def commit(self) -> None:
        """Runs the checks that are pending outside any launch."""
        if self.effects is not TRUE:
            self.cells([self.effects])
            self.effects = TRUE

    def _between_launches(self, *refusal: str) -> None:
        """Has the loops around a statement that is a launch of its own run on the host."""
        if any(self.independent.values()):
            raise Refusal(*refusal)
        if self.launch is not None:
            raise Retry if isinstance(self.launch, Unordered) else NeedsHost

    # ---- sizes and new tensors

    def attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, View):
            return super().attribute(owner, name)
        shape = tuple(map(values.of_size, owner.shape))
        known = {
            "shape": shape,
            "ndim": len(shape),
            "dtype": getattr(torch, owner.buffer.type.dtype.torch_name),
            "device": self.device,
            "dim": Method(lambda: len(shape)),
            "size": Method(lambda dim=None: shape if dim is None else self.subscript(shape, dim)),
            "numel": Method(lambda: values.of_size(sizes.product(owner.shape))),
            "item": Method(lambda: values.scalar(self.subscript(owner, ()))),
            "clone": Method(lambda: self._clone(owner)),
            "zero_": Method(lambda: self._overwrite(owner, 0)),
            **dict.fromkeys(("fill_", "copy_"), Method(lambda source: self._overwrite(owner, source))),
            **{
                f"new_{kind}": Method(functools.partial(self._allocate, kind, owner.buffer.type.dtype))
                for kind in _FILLS
            },
        }
        if name not in known:
            raise Refusal(
                f"a kernel cannot use .{name} of a tensor: it works on elements",
                "Call the kernel from a function under kcompile.compile, and do this there.",
            )
        return known[name]

    def iterated(self, iterable: Any) -> Any:
        if not isinstance(iterable, View):
            return iterable
        return Range(0, self.call(len, [iterable], {}), 1, False, functools.partial(self.subscript, iterable))

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is len and len(args) == 1 and isinstance(args[0], View):
            return self.subscript(self.attribute(args[0], "shape"), 0)
        if function not in _FACTORIES:
            return super().call(function, args, kwargs)
        kind, is_like = _FACTORIES[function]
        if is_like and args and isinstance(args[0], View):
            allocate = functools.partial(self._allocate, kind, args[0].buffer.type.dtype)
            args = [self.attribute(args[0], "shape"), *args[1:]]
        else:
            allocate = functools.partial(self._allocate, kind, None)
        return super().call(Method(allocate), args, kwargs)

    def _allocate(self, kind: str, like: DType | None, *args: Any, dtype: Any = None, device: Any = None) -> View:
        if device is not None and str(device).partition(":")[0] != self.device.partition(":")[0]:
            raise Refusal(f"a kernel makes its tensors on its own device, {self.device}", "Leave out device=.")
        *lengths, fill = args if _FILLS[kind] is None else (*args, _FILLS[kind])
        lengths = list(lengths[0]) if len(lengths) == 1 and isinstance(lengths[0], tuple) else lengths
        shape = [build.as_size(values.integer(length, "a size")) for length in lengths]
        known = [size for size in shape if size is not None and not sizes.non_negative(-size - 1)]
        if len(known) < len(shape):
            raise Refusal(
                "the sizes of a new tensor must come from the arguments' sizes and Python numbers, and be at least 0"
            )
        value = values.scalar(fill).node
        inferred = (
            value.dtype if kind == "full" and not value.dtype.is_float else formulas.dtype_of(torch.get_default_dtype())
        )
        type = TensorType.of(formulas.dtype_of(dtype) if dtype else like or inferred, known, self.device)
        values.computed_as(type.dtype)
        return self._new_tensor(type, fill, is_typed=bool(dtype or like))

    def _new_tensor(self, type: TensorType, fill: Any, is_typed: bool) -> View:
        self._between_launches("a tensor cannot be made in a prange", "Make it before, with a row for each iteration.")
        return View(self.buffer("a new tensor", self.filled(type, values.scalar(fill).node)))

    def _clone(self, view: View) -> View:
        return self._overwrite(self._allocate("empty", view.buffer.type.dtype, self.attribute(view, "shape")), view)

    def _overwrite(self, view: View, source: Any) -> View:
        """Gives a whole tensor a number, or the elements of another."""
        buffer, is_copy = view.buffer, isinstance(source, View)
        self._between_launches("a whole tensor cannot be overwritten in a prange")
        if is_copy and len(source.shape) != len(view.shape):
            raise Refusal(f"{source.buffer.name} and {buffer.name} differ in their number of dimensions")
        for pair in zip(source.shape, view.shape, strict=True) if is_copy else ():
            found, wanted = map(build.index, pair)
            self.require(build.apply("eq", found, wanted), "value", "a size of {0} is copied to {1}", found, wanted)
        self.commit()

        def element(at: Sequence[Size]) -> Node:
            if is_copy:
                inside = functools.reduce(operator.and_, map(build.in_range, at, source.shape), TRUE)
                value = build.read(source.buffer.value, at, inside)
            else:
                value = values.scalar(source).node
            return build.select(self.path.active, build.cast(value, buffer.type.dtype), build.read(buffer.value, at))

        [buffer.value] = self.emit(write_nest(Nest([tabulate(stored_type(buffer), element)])))
        return view

    # ---- elements

    def _narrowed(self, view: View, key: Any) -> View:
        keys = key if isinstance(key, tuple) else (key,)
        while len(keys) <= len(view.shape) and keys and isinstance(keys[-1], slice) and keys[-1] == slice(None):
            keys = keys[:-1]
        if any(isinstance(item, slice) or item is None or item is Ellipsis for item in keys):
            raise Refusal("a kernel subscripts tensors with integers only", "Write a loop in place of the slice.")
        if len(keys) > len(view.shape):
            raise Refusal(f"{view.buffer.name} has {view.buffer.type.rank} dimensions, and gets more subscripts")
        return View(view.buffer, (*view.leading, *(values.integer(item, "a subscript") for item in keys)))

    def _locate(self, view: View) -> tuple[Element, Callable[[Node], Node]]:
        """The element, and a function that makes a value depend on the checks of its subscripts."""
        inside: Node = TRUE
        coordinates, checks = [], []
        active = self.path.active
        assumed = {TRUE, *_conjuncts(active)}
        for subscript, size in zip(view.leading, view.buffer.type.shape, strict=True):
            at, limit = build.as_size(subscript), build.index(size)
            if isinstance(at, int) and at < 0:
                at = size + at
            if at is not None and (isinstance(subscript, Constant) or build.non_negative(at) in assumed):
                # An affine subscript stays one, so that neighbouring iterations make one vector access.
                fits = build.in_range(at, size)
                inside &= fits
                if not assumed.issuperset(_conjuncts(fits)):
                    checks.append((fits, subscript, limit))
            else:
                at = build.bound(subscript, size, "wrap", active)
                inside &= active
                if self.sequential:
                    checks.append(((subscript >= -limit) & (subscript < limit), subscript, limit))
            coordinates.append(at)

        def checked(value: Node) -> Node:
            for holds, subscript, limit in checks:
                value = self.checked(value, holds, "bounds", _OUT_OF_BOUNDS, subscript, limit)
            return value

        return Element(view.buffer, tuple(coordinates), inside), checked

    def subscript(self, container: Any, key: Any) -> Any:
        if not isinstance(container, View):
            return super().subscript(container, key)
        view = self._narrowed(container, key)
        if view.shape:
            return view
        element, checked = self._locate(view)
        return Scalar(checked((self.launch.load(element) if self.launch else element.initial()).node))

    def visit_Name(self, node: ast.Name) -> Any:
        """A tensor without dimensions is its element, except before a subscript or an attribute."""
        value = self.lookup(node.id)
        return self.subscript(value, ()) if isinstance(value, View) and not value.shape else value

    def _owner(self, node: ast.expr) -> Any:
        with self.located(node):
            return self.lookup(node.id) if isinstance(node, ast.Name) else self.evaluate(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self._owner(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.subscript(self._owner(node.value), self.evaluate(node.slice))

    def _write(self, view: View, value: Any, combiner: str) -> None:
        if self.path.active is FALSE:
            return
        buffer, number = view.buffer, values.scalar(value)
        dtype = values.computed_as(buffer.type.dtype)
        if combiner != "set" and number.node.dtype.is_float and not dtype.is_float:
            raise Refusal(f"a float is accumulated into {buffer.name}, which holds {buffer.type.dtype.torch_name}")
        element, checked = self._locate(view)
        node = checked(build.cast(number.node, dtype))
        if self.launch:
            self.launch.store(element, node, combiner)
            return
        self.commit()
        update = Update((), element.coordinates, element.stored(node), self.path.active & element.inside)
        [buffer.value] = self.emit(write_nest(Nest([Result(stored_type(buffer), [update], combiner, buffer.value)])))

    def _target(self, target: ast.expr) -> View | None:
        if not isinstance(target, ast.Subscript):
            return None
        container = self._owner(target.value)
        return self._narrowed(container, self.evaluate(target.slice)) if isinstance(container, View) else None

    def assign(self, target: ast.expr, value: Any) -> None:
        whole = self._owner(target.value) if isinstance(target, ast.Subscript) and _takes_all(target) else None
        if isinstance(whole, View):
            self._overwrite(whole, value)
        elif view := self._target(target):
            self._write(view, value, "set")
        else:
            super().assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        named = self._owner(node.target) if isinstance(node.target, ast.Name) else None
        view = named if isinstance(named, View) else self._target(node.target)
        if view is None:
            return super().visit_AugAssign(node)
        kind, value = type(node.op), self.evaluate(node.value)
        if kind in _ACCUMULATIONS:
            return self._write(
                view, values.operate(self, ast.USub, value) if kind is ast.Sub else value, _ACCUMULATIONS[kind]
            )
        return self._write(view, values.operate(self, kind, self.subscript(view, ()), value), "set")

    def visit_Assign(self, node: ast.Assign) -> None:
        """`x[i] = x[i] + v` and `x[i] = max(x[i], v)` accumulate, as `x[i] += v` does."""
        match node:
            case ast.Assign([ast.Subscript() as target], ast.BinOp(first, ast.Add() | ast.Mult() as op, second)):
                kind: Any = type(op)
            case ast.Assign(
                [ast.Subscript() as target], ast.Call(ast.Name("max" | "min" as kind), [first, second], [])
            ):
                kind = kind if self.lookup(kind) in (max, min) else None
            case _:
                return super().visit_Assign(node)
        is_target = [ast.unparse(side) == ast.unparse(target) for side in (first, second)]
        view = self._target(target) if kind and sum(is_target) == 1 else None
        if view is None:
            return super().visit_Assign(node)
        return self._write(view, self.evaluate(second if is_target[0] else first), _ACCUMULATIONS[kind])
