"""`kcompile.indexed`: a tensor defined by one line of index notation."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kcompile.dialects.types import DType
from kcompile.errors import CompileError, Line, message
from kcompile.kernels import formulas, library, ranges, tracing, values
from kcompile.kernels.evaluation import evaluate
from kcompile.kernels.expressions import Method
from kcompile.kernels.formulas import Extent, Formula, Subscript, Terms
from kcompile.kernels.notation import Notation, subscripts_of
from kcompile.kernels.ranges import Affine, Span, Use
from kcompile.kernels.statements import Interpreter
from kcompile.kernels.values import Refusal, Scalar
from kcompile.nests import build
from kcompile.nests.scalars import TRUE, Carried, Node, walk
from kcompile.trace import private
from kcompile.trace.user_code import user_line

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
_EDGES = ("clamp", "wrap", "pad")
_REDUCED = "_"


def indexed(
    text: str, *, reduce: str = "sum", functions: Mapping[str, Callable[..., Any]] | None = None, **options: Any
) -> Callable[..., Tensor]:
    """Compiles index notation, such as "C[i,j] = A[i,k] * B[k,j]". Call the result with its operands by name.

    Indices that are missing on the left are reduced. `functions` are scalar functions that the text may call,
    besides those of `math`. Further options are those of `compile`.
    """
    return _Indexed(text, reduce, dict(functions or {}), options)


class _Indexed(tracing.Lifted):
    def __init__(self, text: str, reduce: str, functions: dict[str, Any], options: dict[str, Any]) -> None:
        self.notation, self.reduce, self.functions = Notation(text, user_line()), reduce, functions
        notation = self.notation
        if reduce not in _COMBINERS:
            raise CompileError(message(f"reduce is one of {', '.join(_COMBINERS)}, not {reduce!r}", notation.line))
        if notation.accumulates and reduce != "sum":
            raise notation.error(notation.target, f"+= adds, so it cannot go with reduce={reduce!r}")
        known = {*library.BY_NAME, *functions, *_EDGES, "len", "range"}
        for node in notation.nodes():
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id not in known:
                raise notation.error(node.func, f"unknown function {node.func.id}", "Give it in `functions=`.")
        super().__init__(notation.name.id, options, functions)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Indexed, (self.notation.text, self.reduce, self.functions, self.options)

    def __repr__(self) -> str:
        return f"kcompile.indexed({self.notation.text!r})"

    def traced(self, /, *args: Any, **operands: Any) -> Tensor:
        notation = self.notation
        if args:
            raise notation.error(notation.value, "operands are passed by name, as in f(A=a, B=b)")
        for name in sorted(operands.keys() - notation.names):
            raise notation.error(notation.value, f"{name} is passed, but the expression does not use it")
        names = [name for name, operand in operands.items() if isinstance(operand, Tensor)]
        operands |= dict(zip(names, tracing.on_one_device([operands[name] for name in names]), strict=True))
        return _Statement(notation, operands, self.functions).run(_COMBINERS[self.reduce])


def _at_the_edge(subscript: ast.expr) -> tuple[str | None, ast.expr, list[ast.expr]]:
    """What a subscript does beyond the edge, the subscript proper, and the width of its padding if that is given."""
    match subscript:
        case ast.Call(ast.Name("pad"), [inner, width]):
            return "pad", inner, [width]
        case ast.Call(ast.Name(edge), [inner]) if edge in _EDGES:
            return edge, inner, []
    return None, subscript, []


class _Statement(Interpreter):
    """One call: interprets the notation over its operands. Inside a helper function it is an ordinary interpreter."""

    def __init__(self, notation: Notation, operands: dict[str, Any], functions: dict[str, Any]) -> None:
        super().__init__()
        self.notation, self.operands, self.functions = notation, operands, functions
        self.terms = Terms()
        self.uses: list[Use] = []
        self.names: dict[str, Any] = {}
        self.places: dict[str, ast.AST] = {}
        subscripts = [
            *notation.subscripts,
            *(node.slice for node in notation.nodes() if isinstance(node, ast.Subscript)),
        ]
        for subscript in subscripts:
            owners = {id(getattr(node, "value", None) or getattr(node, "func", None)) for node in ast.walk(subscript)}
            for node in ast.walk(subscript):
                if isinstance(node, ast.Name) and id(node) not in owners and node.id not in operands:
                    self.places.setdefault(node.id, node)
        self.places |= {name: limits for name, limits in notation.ranges.items() if name not in self.places}
        self.indices: dict[Node, str] = {Carried.new(DType.I64): name for name in self.places}
        self.names = {name: Scalar(node) for node, name in self.indices.items()}

    # ---- the expression

    def line(self, node: ast.AST) -> Line | None:
        return super().line(node) if self.frames else self.notation.line

    def error(self, node: ast.AST, what: str, *details: str) -> CompileError:
        return (super().error if self.frames else self.notation.error)(node, what, *details)

    def lookup(self, name: str) -> Any:
        if self.frames:
            return super().lookup(name)
        if name in self.names:
            return self.names[name]
        if name in self.operands:
            operand = self.operands[name]
            if not isinstance(operand, Tensor):
                return self.terms.number(operand.item() if hasattr(operand, "item") else operand)
            if operand.dim():
                raise Refusal(f"{name} has {operand.dim()} dimensions, so it needs as many subscripts")
            element = self.terms.element(operand, ())
            return Scalar(build.cast(element, DType.F64), True) if element.dtype is DType.F64 else Scalar(element)
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        raise Refusal(f"unknown name {name}", f"It is no index here, and was not passed as {name}=...")

    def tensor(self, node: ast.expr) -> Tensor:
        operand = self.operands.get(node.id) if isinstance(node, ast.Name) else None
        if not isinstance(operand, Tensor):
            name = ast.unparse(node)
            what = (
                f"{name} is {values.describe(operand)}, not a tensor"
                if name in self.operands
                else f"unknown name {name}"
            )
            raise self.notation.error(node, what, f"Pass a tensor as {name}=...")
        return operand

    def function(self, node: ast.Name) -> Any:
        if node.id in self.functions:
            return self.functions[node.id]
        if node.id in library.BY_NAME:
            return Method(lambda *args: library.BY_NAME[node.id](self, *args))
        is_edge = node.id in _EDGES
        hint = f"It must be a whole subscript, as in x[{node.id}(i + 1)]." if is_edge else "Give it in `functions=`."
        raise self.notation.error(node, f"{node.id} cannot be called here", hint)

    def visit_Call(self, node: ast.Call) -> Any:
        if self.frames:
            return super().visit_Call(node)
        assert isinstance(node.func, ast.Name)
        if node.func.id == "len" and len(node.args) == 1:
            return self.size(node.args[0], 0)
        return self.call(self.function(node.func), self.expanded(node.args), {})

    def size(self, name: ast.expr, dimension: Any) -> Any:
        tensor = self.tensor(name)
        if not isinstance(dimension, int) or not -tensor.dim() <= dimension < tensor.dim():
            raise Refusal(f"{ast.unparse(name)} has {tensor.dim()} dimensions, and this is none of them")
        return self.terms.number(tensor.shape[dimension])

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if self.frames:
            return super().visit_Subscript(node)
        if isinstance(node.value, ast.Attribute):
            return self.size(node.value.value, self.evaluate(node.slice))
        tensor = self.tensor(node.value)
        subscripts, inside = self.subscripts(node, tensor)
        mask = inside if all(subscript.fits for subscript in subscripts) else inside & self.path.active
        element = self.terms.element(tensor, subscripts, mask)
        return Scalar(build.select(inside, element, 0))

    def subscripts(self, node: ast.Subscript, tensor: Tensor) -> tuple[list[Subscript], Node]:
        """Also gives where they are not in the padding."""
        name, written = ast.unparse(node.value), subscripts_of(node)
        if len(written) != tensor.dim():
            raise self.error(node, f"{name} has {tensor.dim()} dimensions, but {len(written)} subscripts")
        inside: Node = TRUE
        found = []
        for position, (where, size) in enumerate(zip(written, tensor.shape, strict=True)):
            edge, inner, widths = _at_the_edge(where)
            margin = [*map(self.constant, widths)]
            at, limit = self.integer(inner), self.node(size)
            form = self.affine(at)
            if form and not form.slopes and not edge and form.offset < 0:
                at, form = at + limit, form + Affine(offset=size)
            if form:
                allowed = Span(-sum(margin), size + sum(margin))
                self.uses.append(Use(form, allowed, where, name, position, size, lenient=bool(edge and not margin)))
            if edge == "pad":
                inside &= (at >= 0) & (at < limit)
            elif edge:
                at = (
                    build.apply("mod", at, limit)
                    if edge == "wrap"
                    else build.apply("min", build.apply("max", at, 0), limit - 1)
                )
            found.append(Subscript(at, fits=edge == "pad" or (form is not None and not edge)))
        return found, inside

    def integer(self, node: ast.expr) -> Node:
        with self.located(node):
            return values.integer(self.evaluate(node), "a subscript or a limit")

    def node(self, size: Extent) -> Node:
        return values.scalar(self.terms.number(size)).node

    def affine(self, node: Node) -> Affine | None:
        return ranges.affine(node, self.indices, self.terms.numbers)

    def constant(self, node: ast.expr) -> Extent:
        form = self.affine(self.integer(node))
        if form is None or form.slopes:
            raise self.error(node, "this may use sizes and Python numbers, but no index and no tensor's element")
        return form.offset

    # ---- the statement

    def run(self, combiner: str) -> Tensor:
        notation = self.notation
        with self.located(notation.value):
            value = values.scalar(self.evaluate(notation.value))
        is_passed = notation.name.id in self.operands or notation.accumulates
        out = self.tensor(notation.name) if is_passed else None
        mask: Node = TRUE
        target = [Subscript(self.integer(where)) for where in notation.subscripts if out is None]
        if out is not None and isinstance(notation.target, ast.Subscript):
            target, mask = self.subscripts(notation.target, out)
        elif out is not None and out.dim():
            raise self.error(notation.name, f"{notation.name.id} has {out.dim()} dimensions, but no subscripts")
        given = {name: Span(*[0, *map(self.constant, call.args)][-2:]) for name, call in notation.ranges.items()}
        places = {name: where for name, where in self.places.items() if name != _REDUCED}
        spans = ranges.infer(notation, places, self.uses, given)
        indices = {
            node: (spans[name].start, spans[name].length) for node, name in self.indices.items() if name in spans
        }

        lone = [form.lone_index if (form := self.affine(subscript.node)) else None for subscript in target]
        reduces = set(lone) != set(spans)
        dtype = self.dtype(value, widens=reduces and combiner in ("add", "mul"))
        if out is not None and not torch.can_cast(dtype, out.dtype) and not notation.finish:
            raise self.error(notation.target, f"a {dtype} result cannot be written into a {out.dtype} tensor")
        dtype = dtype if out is None or notation.finish else torch.promote_types(dtype, out.dtype)
        node = self.concluded(build.cast(value.node, values.computed_as(formulas.dtype_of(dtype))))
        formula = Formula(indices, self.terms.numbers, self.terms.accesses, node, (), (), notation.line, combiner, mask)
        if out is None:
            placed = [
                self.new_dimension(formula, *pair, spans) for pair in zip(target, notation.subscripts, strict=True)
            ]
            target, shape = [subscript for subscript, _ in placed], tuple(size for _, size in placed)
        else:
            shape = tuple(out.shape)
        formula = replace(formula, target=tuple(target), shape=shape)

        tensors = self.terms.tensors
        if out is not None and notation.accumulates and not notation.finish:
            start = out.to(getattr(torch, node.dtype.torch_name))
            return out.copy_(self.evaluated(replace(formula, start=len(tensors)), start))
        result = self.evaluated(formula)
        if notation.finish:
            starts = [0 if name is None or out is not None else spans[name].start for name in lone]
            result, dtype = self.finished(result, dtype, lone, starts)
        if out is None:
            return result.to(dtype)
        result = out + result if notation.accumulates else result
        whole = len(set(lone) - {None}) == len(shape) and all(
            spans[str(name)].length == size for name, size in zip(lone, shape, strict=True)
        )
        if not whole:
            reached = self.evaluated(replace(formula, value=TRUE, combiner="max"))
            result = torch.where(reached, result.to(out.dtype), out)
        return out.copy_(result)

    def evaluated(self, formula: Formula, *further: Tensor) -> Tensor:
        """If the formula reads no tensor, the other operands say which device is meant."""
        tensors = [*self.terms.tensors, *further]
        others = [x.new_empty(()) for x in self.operands.values() if isinstance(x, Tensor) and not tensors]
        return evaluate(formula, *tensors, *others)

    def dtype(self, value: Scalar, widens: bool) -> torch.dtype:
        accesses = self.terms.accesses
        operands = [self.terms.tensors[accesses[node].operand] for node in walk(value.node) if node in accesses]
        dtype = formulas.result_dtype(value, operands)
        return torch.int64 if widens and not dtype.is_floating_point else dtype

    def new_dimension(
        self, formula: Formula, subscript: Subscript, where: ast.expr, spans: dict[str, Span]
    ) -> tuple[Subscript, Extent]:
        """A subscript of a new tensor, and the size that it needs."""
        form = self.affine(subscript.node)
        if form is None:
            largest = self.evaluated(replace(formula, value=subscript.node, combiner="max"))
            size = (largest.clamp(min=-1) + 1).item()
            private.check(size >= 0)
            return Subscript(subscript.node, fits=False), size
        if form.lone_index:
            span = spans[form.lone_index]
            return Subscript(subscript.node - self.node(span.start)), span.length
        if any(spans[name].length == 0 for name in form.slopes):
            return subscript, 0
        least, greatest = form.extremes(spans)
        if least < 0:
            raise self.error(where, f"this subscript starts at {int(least)}, before the first element")
        return subscript, greatest + 1

    def finished(
        self, reduced: Tensor, dtype: torch.dtype, lone: list[str | None], starts: list[Extent]
    ) -> tuple[Tensor, torch.dtype]:
        """Applies what follows `|>` to each element. The indices that stand alone on the left keep their meaning."""
        finish = self.notation.finish
        assert finish is not None
        self.terms, self.uses, self.effects = Terms(), [], TRUE
        at = tuple(Subscript(Carried.new(DType.I64)) for _ in lone)
        self.indices = {subscript.node: str(position) for position, subscript in enumerate(at)}
        self.names = {
            name: Scalar(subscript.node + self.node(start))
            for name, subscript, start in zip(lone, at, starts, strict=True)
            if name
        }
        self.names[_REDUCED] = Scalar(self.terms.element(reduced, at))
        with self.located(finish):
            if isinstance(finish, ast.Name) and finish.id not in self.names:
                value = values.scalar(self.call(self.function(finish), [self.names[_REDUCED]], {}))
            else:
                value = values.scalar(self.evaluate(finish))
        spans = {str(position): Span(0, size) for position, size in enumerate(reduced.shape)}
        ranges.infer(self.notation, {}, self.uses, spans)
        if value.node.dtype is not self.names[_REDUCED].node.dtype:
            dtype = self.dtype(value, widens=False)
        node = self.concluded(build.cast(value.node, values.computed_as(formulas.dtype_of(dtype))))
        indices = {subscript.node: (0, size) for subscript, size in zip(at, reduced.shape, strict=True)}
        formula = Formula(
            indices, self.terms.numbers, self.terms.accesses, node, at, tuple(reduced.shape), self.notation.line
        )
        return self.evaluated(formula), dtype
