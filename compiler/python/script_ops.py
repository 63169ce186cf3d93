"""The Python expression for each of TorchScript's operators.

An op on tensors becomes the public function that eager code would call, since a trace's adapters know those. An op on
numbers, lists, dicts or strings becomes plain Python, which takes symbolic sizes. Whatever is left is called through
`torch.ops`. A dtype, a layout or a memory format is an int in a graph, and stays one until an op takes it.
"""

from __future__ import annotations

import builtins
import collections
import keyword
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace import script_graphs as graphs
from kcompile.trace.script_graphs import Node, Type, Value

UNBOUNDED = 2**63 - 1  # The trip count of a `while` loop, and the end of an open slice.
NUMBERED = {"ScalarTypeType": torch.dtype, "LayoutType": torch.layout, "MemoryFormatType": torch.memory_format}
_UNKNOWN = object()


def _each(names: str, template: str) -> dict[str, str]:
    return {name: template.replace("NAME", name) for name in names.split()}


_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "remainder": "%", "__lshift__": "<<", "__rshift__": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__is__": "is", "__isnot__": "is not"},
    **{"__and__": "&", "__or__": "|", "__xor__": "^"},
}
_MATH = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc"

# Ops whose first operand is no tensor. `{0}` is that operand, `{all}` is all of them, and `{rest}` the others.
_PLAIN = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **_each(f"{_MATH} floor ceil fabs fmod copysign gcd gamma lgamma isnan isinf isfinite pow", "math.NAME({all})"),
    **_each("len list dict abs min max sum any all divmod sorted", "NAME({all})"),
    **_each("append extend insert pop clear remove reverse update setdefault popitem get copy", "{0}.NAME({rest})"),
    **_each("keys values items", "list({0}.NAME())"),
    **_each("__getitem__ select TupleIndex StringIndex", "{0}[{1}]"),
    **_each("type index", "{0}.NAME"),
    "neg": "-{0}",
    "__not__": "not {0}",
    "__contains__": "{1} in {0}",
    "_set_item": "operator.setitem({all})",
    "Delete": "operator.delitem({all})",
    "add_": "operator.iadd({all})",
    "mul_": "operator.imul({all})",
    "sort": "{0}.sort(reverse={1})",
    "slice": "{0}[{1}:{2}:{3}]",
    "Size": "list({0})",
    "rangelist": "list(range({all}))",
    "__range_length": "max(0, -(({0} - {1}) // {2}))",
    "__derive_index": "{1} + {0} * {2}",
    "percentFormat": "{0} % ({rest},)",
    "EnumName": "{0}.name",
    "EnumValue": "{0}.value",
    "device": "torch.device({all})",
    "warn": "warnings.warn({0})",
    "broadcast_shapes": "list(torch.broadcast_shapes({all}))",
    "_infer_size": "list(torch.broadcast_shapes({all}))",
    "set_grad_enabled": "torch.set_grad_enabled({0})",
    "manual_seed": "torch.manual_seed({0})",
    "is_grad_enabled": "torch.is_grad_enabled()",
    "is_autocast_enabled": "torch.is_autocast_enabled()",
    "is_autocast_cpu_enabled": "torch.is_autocast_enabled('cpu')",
    "is_scripting": "True",
}
# Ops that are spelled the same way whatever they take.
_ANY = {
    **_each("unchecked_cast unchecked_unwrap_optional _unwrap_optional", "{0}"),
    **_each("Int IntImplicit", "int({0})"),
    **_each("Float FloatImplicit", "float({0})"),
    **{name: _PLAIN[name] for name in ("__is__", "__isnot__", "len")},
    **_each("has_torch_function _get_tracing_state", "False"),
    "Bool": "bool({0})",
    "ListConstruct": "[{all}]",
    "Print": "print({all})",
    "Uninitialized": "None",
}
# Ops on a tensor that have no function of their name and signature.
_OF_TENSORS = {
    **_each("dim numel element_size storage_offset item cpu cuda", "{0}.NAME()"),
    **_each("size stride", "{0}.NAME({rest})"),
    **_each("device data grad requires_grad itemsize nbytes mT mH is_leaf retains_grad", "{0}.NAME"),
    **_each("is_cpu is_cuda is_meta is_mkldnn is_nested is_quantized is_sparse is_sparse_csr", "{0}.NAME"),
    **_each("ScalarImplicit ComplexImplicit", "{0}.item()"),
    **_each("tolist _tensor_to_list", "{0}.tolist()"),
    "sym_size": "{0}.size({rest})",
    "sym_stride": "{0}.stride({rest})",
    "numpy_T": "{0}.T",
    "matrix_H": "{0}.H",
}
# Public functions that take an op's arguments in the schema's order.
_IN_ORDER: dict[str, Callable[..., Any]] = {
    "aten::__interpolate": F.interpolate,
    "aten::backward": torch.autograd.backward,
}
_CLASSES: dict[str, Any] = {
    "TensorType": Tensor,
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "NumberType": (int, float, torch.SymInt, torch.SymFloat),
    "ComplexType": complex,
    "StringType": str,
    "NoneType": type(None),
    "DeviceObjType": torch.device,
    "AnyListType": list,
    "AnyTupleType": tuple,
    "AnyType": object,
}


def _as_script_prints(number: Any) -> Any:
    if type(number) is not float:
        return number
    return f"{number:.0f}." if number.is_integer() and abs(number) < 1e10 else f"{number:.17g}"


def _index(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def is_tensor(value: Value) -> bool:
    return value.type().kind() == "TensorType"


def without_optional(kind: Type) -> Type:
    return kind.getElementType() if kind.kind() == "OptionalType" else kind


def constant(value: Value) -> Any:
    """What a value is known to hold, or an object that equals nothing."""
    return value.toIValue() if value.node().kind() == "prim::Constant" else _UNKNOWN


class Untranslatable(Exception):
    """A node has no meaning outside TorchScript's executor."""


class Expressions:
    """Spells values and ops. None of the graph's text is put into source but through `repr`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix  # No parameter's name starts with it.
        self.namespace: dict[str, Any] = {"torch": torch, "math": math, "operator": operator, "warnings": warnings}
        self.namespace["__builtins__"] = builtins
        self.sizes: dict[Value, str] = {}  # The int in each tensor that a traced graph made of sizes.
        self._names: dict[int, str] = {}
        self.call_from: Callable[..., Any] | None = None  # Makes calls from a line of another file, where there is one.

    def bound(self, item: Any) -> str:
        """The name of a global that holds `item`."""
        if id(item) not in self._names:
            self._names[id(item)] = f"{self.prefix}_{len(self._names)}"
            self.namespace[self._names[id(item)]] = item
        return self._names[id(item)]

    def literal(self, item: Any) -> str:
        if item is None or type(item) in (bool, str):
            return repr(item)
        if type(item) is int or (type(item) is float and math.isfinite(item)):
            return f"({item!r})"
        if type(item) is list:
            return f"[{', '.join(map(self.literal, item))}]"
        if type(item) is dict:
            return f"{{{', '.join(f'{self.literal(key)}: {self.literal(value)}' for key, value in item.items())}}}"
        return self.bound(item)

    def variable(self, value: Value) -> str:
        return f"{self.prefix}{value.unique()}"

    def value(self, value: Value) -> str:
        if value in self.sizes:
            return f"torch.tensor({self.sizes[value]}, device='cpu')"
        known = constant(value)
        return self.variable(value) if known is _UNKNOWN else self.literal(known)

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        callees = [function] if self.call_from is None else [self.call_from, function]
        first, *others = map(self.bound, callees)
        return f"{first}({', '.join([*others, *arguments])})"

    def tuple_of(self, kind: Type, items: list[str]) -> str:
        name = kind.annotation_str.rpartition(".")[2]
        if name.isidentifier() and (fields := graphs.field_names(kind)):
            return f"{self.bound(collections.namedtuple(name, fields))}({', '.join(items)})"
        return f"({''.join(item + ', ' for item in items)})"

    def op(self, node: Node) -> str:
        """What a node without blocks computes: its one output, or a sequence of its outputs."""
        text = self._op(node)
        kind = node.output().type().kind() if node.outputsSize() == 1 else None
        if kind == "FloatType" and any(value.type().kind() == "IntType" for value in node.inputs()):
            return f"float({text})"
        return f"list({text})" if kind == "ListType" and _is_from_torch(node) else text

    def _op(self, node: Node) -> str:
        namespace, name = node.kind().split("::")
        inputs, schema = list(node.inputs()), graphs.schema_of(node)
        operands = [self.value(value) for value in inputs]
        if namespace in ("aten", "prim"):
            special = getattr(self, f"_op_{name}", None)
            if special and (text := special(node, *operands)):
                return text
            table = _OF_TENSORS if inputs and is_tensor(inputs[0]) else {} if graphs.is_dispatched(schema) else _PLAIN
            if template := _ANY.get(name) or table.get(name):
                return template.format(*operands, all=", ".join(operands), rest=", ".join(operands[1:]))
        if schema is None or any(_changes_container(argument) for argument in schema.arguments):
            raise Untranslatable(node.kind())
        if schema.name in _IN_ORDER:
            return self.call(_IN_ORDER[schema.name], *operands)
        function = graphs.binding(schema)
        return self.call(function or graphs.overload(schema), *self._arguments(node, by_name=function is not None))

    def _arguments(self, node: Node, *, by_name: bool) -> list[str]:
        """A public function gets optional arguments by name, since it may read other overloads into their places."""
        schema, texts = graphs.schema_of(node), []
        assert schema is not None
        inputs = list(node.inputs())
        for argument, value in zip(schema.arguments, inputs, strict=False):
            text = self._argument(argument, value)
            if not argument.kwarg_only and not (by_name and argument.has_default_value()):
                texts.append(text)
            elif not _is_default(argument, value):
                is_word = argument.name.isidentifier() and not keyword.iskeyword(argument.name)
                texts.append(f"{argument.name}={text}" if is_word else f"**{{{argument.name!r}: {text}}}")
        return texts + [self.value(value) for value in inputs[len(schema.arguments) :]]

    def _argument(self, argument: Any, value: Value) -> str:
        kind = NUMBERED.get(without_optional(argument.real_type).kind())
        return self._object(kind, value) if kind else self.value(value)

    def _object(self, kind: type, value: Value) -> str:
        objects, known = graphs.numbered(kind), constant(value)
        if known is not _UNKNOWN:
            return self.literal(objects.get(known))
        return f"{self.bound(objects)}.get({self.variable(value)})"

    def _named(self, node: Node) -> dict[str, Value]:
        """The arguments of an op that are not the constant None."""
        schema = graphs.schema_of(node)
        assert schema is not None
        pairs = zip(schema.arguments, node.inputs(), strict=True)
        return {argument.name: value for argument, value in pairs if constant(value) is not None}

    def _options(self, given: dict[str, Value], *names: str) -> list[str]:
        kinds = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
        return [
            f"{name}={self._object(kinds[name], given[name]) if name in kinds else self.value(given[name])}"
            for name in names
            if name in given and constant(given[name]) is not False
        ]

    # Each `_op_NAME` takes the node and its operands. It gives nothing where the general rules apply.

    def _op_TupleConstruct(self, node: Node, *items: str) -> str:
        return self.tuple_of(node.output().type(), list(items))

    def _op_TupleSlice(self, node: Node, items: str) -> str:
        return f"tuple({items}[{node.i('beg')}:{node.i('end')}])"

    def _op_DictConstruct(self, node: Node, *items: str) -> str:
        return f"{{{', '.join(f'{key}: {value}' for key, value in zip(items[::2], items[1::2], strict=True))}}}"

    def _op_dtype(self, node: Node, tensor: str) -> str:
        return self._number_of(torch.dtype, f"{tensor}.dtype")

    def _op_layout(self, node: Node, tensor: str) -> str:
        return self._number_of(torch.layout, f"{tensor}.layout")

    def _number_of(self, kind: type, text: str) -> str:
        return f"{self.bound({item: number for number, item in graphs.numbered(kind).items()})}[{text}]"

    def _op_isinstance(self, node: Node, item: str) -> str:
        return " or ".join(self._is_of(kind, item) for kind in node.tys("types"))

    def _is_of(self, kind: Type, item: str) -> str:
        inner, name = kind.containedTypes(), kind.kind()
        if name in ("OptionalType", "UnionType"):
            tests = [self._is_of(member, item) for member in inner] + [f"{item} is None"] * (name == "OptionalType")
        elif name == "ListType":
            tests = [f"isinstance({item}, list) and (not {item} or {self._is_of(inner[0], f'{item}[0]')})"]
        elif name == "DictType":
            parts = zip(inner, (f"list({item})[0]", f"list({item}.values())[0]"), strict=True)
            tests = [f"isinstance({item}, dict) and (not {item} or {' and '.join(self._is_of(*p) for p in parts)})"]
        elif name == "TupleType":
            members = [self._is_of(member, f"{item}[{n}]") for n, member in enumerate(inner)]
            tests = [" and ".join([f"isinstance({item}, tuple)", f"len({item}) == {len(inner)}", *members])]
        elif name == "IntType":
            tests = [f"isinstance({item}, (int, torch.SymInt)) and not isinstance({item}, bool)"]
        elif classes := _CLASSES.get(name) or (name == "ClassType" and graphs.python_class(kind)):
            tests = [f"isinstance({item}, {self.bound(classes)})"]
        else:
            raise Untranslatable(f"isinstance(..., {kind})")
        return f"({' or '.join(tests)})"

    def _op_format(self, node: Node, template: str, *operands: str) -> str:
        pattern, *values = node.inputs()
        if isinstance(known := constant(pattern), str):  # Only `{}` is a field.
            template = repr("{}".join(part.replace("{", "{{").replace("}", "}}") for part in known.split("{}")))
        return f"{template}.format({', '.join(map(self._printed, values))})"

    def _op_str(self, node: Node, item: str) -> str:
        return f"str({self._printed(node.input())})"

    def _printed(self, value: Value) -> str:
        text = self.value(value)
        return f"{self.bound(_as_script_prints)}({text})" if value.type().kind() == "FloatType" else text

    def _op_div(self, node: Node, first: str, second: str, *_: str) -> str | None:
        if is_tensor(node.inputsAt(0)):
            return None
        if constant(node.inputsAt(1)) not in (0, _UNKNOWN):
            return f"{first} / {second}"
        return f"{first} / {second} if {second} != 0 else {first} * math.copysign(math.inf, {second})"

    def _op_index(self, node: Node, first: str, *rest: str) -> str | None:
        if not is_tensor(node.inputsAt(0)):
            return f"{first}.index({', '.join(rest)})" if rest else None
        return self.call(operator.getitem, first, f"{self.bound(_index)}({rest[0]})")

    def _op_index_put_(self, node: Node, *operands: str) -> str:
        """The method does not take None among its indices."""
        return self.call(torch.ops.aten.index_put_.default, *operands)

    def _op_index_put(self, node: Node, *operands: str) -> str:
        return self.call(torch.ops.aten.index_put.default, *operands)

    def _op_slice(self, node: Node, items: str, *bounds: str) -> str | None:
        if not is_tensor(node.inputsAt(0)):
            return None
        dim, start, end, step = bounds
        end = "None" if constant(node.inputsAt(3)) == UNBOUNDED else end
        if isinstance(known := constant(node.inputsAt(1)), int) and known >= 0:
            return self.call(operator.getitem, items, f"({'slice(None), ' * known}slice({start}, {end}, {step}),)")
        return self.call(torch.ops.aten.slice.Tensor, items, dim, start, end, step)

    def _op_to(self, node: Node, tensor: str, *_: str) -> str:
        given = self._named(node)
        other = [self.value(given["other"])] if "other" in given else []
        options = self._options(given, "device", "dtype", "non_blocking", "copy", "memory_format")
        return self.call(Tensor.to, tensor, *other, *options)

    def _op_tensor(self, node: Node, data: str, *_: str) -> str:
        given, kind = self._named(node), node.inputsAt(0).type()
        while kind.kind() == "ListType":
            kind = kind.getElementType()
        options = self._options(given, "dtype", "device", "requires_grad")
        if "dtype" not in given and (dtype := {"IntType": torch.int64, "BoolType": torch.bool}.get(kind.kind())):
            options.append(f"dtype={self.bound(dtype)}")  # An empty list has its type too.
        return self.call(torch.as_tensor if kind.kind() == "TensorType" else torch.tensor, data, *options)

    _op_as_tensor = _op_tensor

    def _op_NumToTensor(self, node: Node, number: str) -> str:
        dtype = f"torch.float64 if isinstance({number}, (float, torch.SymFloat)) else None"
        return self.call(torch.tensor, number, f"dtype={dtype}", "device='cpu'")

    def _op_einsum(self, node: Node, *operands: str) -> str | None:
        is_equation = node.inputsAt(0).type().kind() == "StringType"
        return self.call(torch.einsum, operands[0], f"*{operands[1]}") if is_equation else None

    def _op_tensordot(self, node: Node, first: str, second: str, *dims: str) -> str | None:
        return self.call(torch.tensordot, first, second, f"dims=({', '.join(dims)})") if len(dims) == 2 else None

    def _op_grad(self, node: Node, *operands: str) -> str | None:
        if node.kind() == "prim::grad":
            return None
        return self.call(torch.autograd.grad, *operands[:-1], f"allow_unused={operands[-1]}")

    def _op_PythonOp(self, node: Node, *operands: str) -> str:
        constants, values = iter(node.scalar_args()), iter(operands)
        arguments = [self.bound(next(constants)) if code == "c" else next(values) for code in node.cconv()]
        return self.call(node.pyobj(), *arguments)


def _is_from_torch(node: Node) -> bool:
    """Whether a result comes from one of torch's functions, which give a tuple where a graph has a list."""
    is_on_tensor = node.inputsSize() > 0 and is_tensor(node.inputsAt(0)) and node.kind().startswith("aten::")
    return is_on_tensor or node.kind() == "aten::grad" or graphs.is_dispatched(graphs.schema_of(node))


def _is_default(argument: Any, value: Value) -> bool:
    """Whether an argument can be left out. An int cannot: Python's bindings misread the default of `reduction`."""
    known, default = constant(value), argument.default_value
    is_safe = argument.has_default_value() and (argument.kwarg_only or type(known) is not int)
    return is_safe and type(known) is type(default) and known == default


def _changes_container(argument: Any) -> bool:
    """`torch.ops` would change a copy of a list or a dict."""
    return _is_written(argument) and "Tensor" not in str(argument.type)


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def writes_to_first(node: Node) -> bool:
    """Whether a node changes the tensor, the list, the dict or the object that is its first operand."""
    schema = graphs.schema_of(node)
    return node.kind() == "prim::SetAttr" or (schema is not None and any(map(_is_written, schema.arguments[:1])))
