"""Scripted and traced functions and methods as ordinary Python functions, which capture traces like the user's own.

A graph's calls are inlined, each value becomes a local variable, and `prim::If` and `prim::Loop` become `if`, `for` and
`while`. So sizes stay symbols, and no traced tensor reaches TorchScript's executor, which would keep it. The function
is compiled under the file and the line numbers of the original. For example:

    %w : Tensor = prim::GetAttr[name="weight"](%self)       v2 = attribute(v0, 'weight')
    %n : int = aten::size(%x, %zero)                        v4 = v1.size(0)
    %y : Tensor = aten::mul(%w, %n)                         v5 = torch.mul(v2, v4)
"""

from __future__ import annotations

import ast
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, Line, message
from kcompile.python import script_ops
from kcompile.python.script_ops import UNBOUNDED, Expressions, Untranslatable, constant
from kcompile.trace import script_graphs as graphs
from kcompile.trace.script_graphs import Graph, Node, Type, Value

NO_FILE = "<torchscript>"  # The file of a function whose graph has no line of the user's.

# A graph's Python object lasts only while something holds it, so each callee holds its own here.
_GRAPHS: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()
_FUNCTIONS: weakref.WeakKeyDictionary[Graph, FunctionType] = weakref.WeakKeyDictionary()

_FRESH = {"prim::ListConstruct", "prim::DictConstruct", "prim::CreateObject", "aten::size", "aten::list", "aten::copy"}
_TO_NUMBER = {"aten::Int", "aten::IntImplicit", "aten::ScalarImplicit"}
_SIZE_ARITHMETIC = {
    "add": "{0} + {2} * {1}",
    "sub": "{0} - {2} * {1}",
    "rsub": "{1} - {2} * {0}",
    "mul": "{0} * {1}",
    "floor_divide": "{0} // {1}",
    "remainder": "{0} % {1}",
    "neg": "-{0}",
}
_INTEGERS = (int, torch.SymInt, Tensor, *script_ops.NUMBERED.values())
_ACCEPTED: dict[str, Any] = {
    "TensorType": Tensor,
    "IntType": _INTEGERS,
    "FloatType": (int, float, torch.SymInt, torch.SymFloat, Tensor),
    "StringType": str,
    "ListType": (list, tuple),
}


def as_python(callee: Any) -> tuple[FunctionType, tuple[Any, ...]] | None:
    """A function that does what a TorchScript function or method does, and the arguments that go before the call's."""
    is_method = type(callee) is graphs.ScriptMethod
    if not is_method and type(callee) is not torch.jit.ScriptFunction:
        return None
    graph = _GRAPHS[callee] = callee.graph
    if graph not in _FUNCTIONS:
        _FUNCTIONS[graph] = _Translation(graph, callee.schema).function()
    return _FUNCTIONS[graph], (callee.owner,) if is_method else ()


def attribute(module: Any, name: str) -> Any:
    """An attribute of a scripted module. A list, a dict or a submodule comes as a new Python object each time."""
    return module.getattr(name)


def set_attribute(module: Any, name: str, value: Any) -> None:
    module.setattr(name, value)


def method(module: Any, name: str) -> Callable[..., Any]:
    """A method of a module that is chosen while the graph runs."""
    translated = as_python(graphs.method(module, name))
    assert translated is not None
    return functools.partial(translated[0], *translated[1])


def _checked(value: Any, classes: Any, complaint: str) -> Any:
    if not isinstance(value, classes) and not (classes is not Tensor and type(value).__module__ == "numpy"):
        raise RuntimeError(f"{complaint} but instead found type '{type(value).__name__}'.")
    return value


def _numbered(value: Any) -> Any:
    if type(value) not in script_ops.NUMBERED.values():
        return value
    kind: Any = type(value)
    return next(number for number, item in graphs.numbered(kind).items() if item is value)


def _copied(item: Any) -> Any:
    """TorchScript works on a copy of an object, which shares its tensors."""
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    if type(item) is dict:
        return {key: _copied(value) for key, value in item.items()}
    if isinstance(item, Tensor) or not graphs.is_scripted_class(type(item)):
        return item
    twin = copy.copy(item)
    vars(twin).update(_copied(vars(item)))
    return twin


def _caller(line: Line) -> FunctionType:
    """A function that makes a call from `line`, since one code object has only one file."""
    module = ast.increment_lineno(ast.parse("lambda f, /, *a, **k: f(*a, **k)", mode="eval"), line.number - 1)
    return eval(compile(module, line.file, "eval"), {})


def _contained(kind: Type) -> Iterator[Type]:
    yield kind
    for inner in kind.containedTypes():
        yield from _contained(inner)


def _is_mutable(kind: Type) -> bool:
    return kind.kind() in ("ListType", "DictType", "ClassType") and not graphs.is_module(kind)


class _Translation:
    def __init__(self, graph: Graph, schema: Any) -> None:
        self.graph, self.schema = graphs.inlined(graph), schema
        prefix = "v"
        while any(argument.name.startswith(prefix) for argument in schema.arguments):
            prefix += "v"
        self.spell = Expressions(prefix)
        self.nodes = list(graphs.nodes(self.graph))
        self.lines = {node: graphs.user_line(node) for node in self.nodes if node.kind() != "prim::Constant"}
        self.line = next(filter(None, self.lines.values()), Line(NO_FILE, 1))  # The latest line in the function's file.
        self.caller = functools.cache(_caller)
        self.body: list[ast.stmt] = []  # Where the next statement goes.
        changed = [node.inputsAt(0) for node in self.nodes if script_ops.writes_to_first(node)]
        self.changed_types = {str(v.type()) for v in changed if _is_mutable(v.type()) and v.node().kind() not in _FRESH}
        self.held: dict[tuple[str, ...], str] = {}

    def function(self) -> FunctionType:
        parameters = [f"{self.spell.prefix}p{n}" for n in range(len(self.schema.arguments))]
        (definition,) = self._parsed(f"def translated({', '.join(parameters)}): pass")
        definition.body = self.body
        for parameter, argument, value in zip(parameters, self.schema.arguments, self.graph.inputs(), strict=True):
            complaint = (
                f"{self.schema.name}() Expected a value of type '{argument.type}' for argument '{argument.name}'"
            )
            if argument.N:
                is_one = f"isinstance({parameter}, (int, float, torch.SymInt))"
                self._emit(f"{parameter} = [{parameter}] * {argument.N} if {is_one} else {parameter}")
            self._emit(f"{self.spell.variable(value)} = {self._converted(value.type(), parameter, complaint)}")
        self._hold_containers()
        self._block(self.graph)
        results = [self.spell.value(value) for value in self.graph.outputs()]
        self._emit(f"return {', '.join(results)}")

        module = compile(ast.Module([definition], []), self.line.file, "exec", dont_inherit=True)
        code = next(item for item in module.co_consts if isinstance(item, CodeType))
        names = (*(argument.name for argument in self.schema.arguments), *code.co_varnames[len(parameters) :])
        code = code.replace(co_name=self.schema.name, co_qualname=self.schema.name, co_varnames=names)
        defaults = tuple(argument.default_value for argument in self.schema.arguments if argument.has_default_value())
        return FunctionType(code, self.spell.namespace, argdefs=defaults or None)

    # ---- statements

    def _parsed(self, source: str) -> list[Any]:
        module = ast.parse(source)
        for part in ast.walk(module):
            if hasattr(part, "lineno"):
                vars(part).update(lineno=self.line.number, end_lineno=self.line.number, col_offset=0, end_col_offset=0)
        return module.body

    def _emit(self, source: str) -> Any:
        self.body += self._parsed(source)
        return self.body[-1]

    def _assign(self, targets: list[Value], sources: list[Value]) -> None:
        if targets:
            names, values = map(self.spell.variable, targets), map(self.spell.value, sources)
            self._emit(f"{', '.join(names)} = {', '.join(values)}")

    def _block(self, block: Graph) -> None:
        outer = []  # The bodies around the `with` statements that are open.
        for node in block.nodes():
            if line := self.lines.get(node):
                self.line = line if line.file == self.line.file else self.line
                self.spell.call_from = None if line.file == self.line.file else self.caller(line)
            if node.kind() == "prim::Enter":
                outer.append(self.body)
                self.body = self._emit(f"with {self._context(node.input())} as {self._target(node)}: pass").body
            elif node.kind() == "prim::Exit":
                self.body = outer.pop()
            elif node.kind() not in ("prim::Constant", graphs.CALL_SITE):
                try:
                    getattr(self, f"_on_{node.kind().partition('::')[2]}", self._operation)(node)
                except Untranslatable as error:
                    what = message(f"TorchScript's {error} cannot be compiled", self.lines[node])
                    self._emit(f"raise {self.spell.bound(CompileError)}({what!r})")

    def _target(self, node: Node) -> str:
        return ", ".join(map(self.spell.variable, node.outputs()))

    def _result(self, node: Node, text: str) -> None:
        self._emit(f"{self._target(node)} = {text}" if node.outputsSize() else text)

    def _operation(self, node: Node) -> None:
        if not self._size_arithmetic(node):
            self._result(node, self.spell.op(node))

    def _on_If(self, node: Node) -> None:
        around, statement = self.body, self._emit(f"if {self.spell.value(node.input())}: pass")
        for block, self.body in zip(node.blocks(), (statement.body, statement.orelse), strict=True):
            self._block(block)
            self._assign(list(node.outputs()), list(block.outputs()))
        self.body = around

    def _on_Loop(self, node: Node) -> None:
        (block,) = node.blocks()
        (count, enters, *initial), (counter, *carried) = node.inputs(), block.inputs()
        (goes_on, *updated), around = block.outputs(), self.body
        index, limit = self.spell.variable(counter), self.spell.value(count)
        self._assign(carried, initial)
        if constant(enters) is True and constant(goes_on) is True and constant(count) != UNBOUNDED:
            self.body = self._emit(f"for {index} in range({limit}): pass").body
            self._block(block)
            self._assign(carried, updated)
        else:
            test, is_counted = f"{index}_goes_on", bool(counter.uses()) or constant(count) != UNBOUNDED
            bound = "" if constant(count) == UNBOUNDED else f" and {index} < {limit}"
            self._emit(f"{test} = {self.spell.value(enters)}" + f"; {index} = 0" * is_counted)
            self.body = self._emit(f"while {test}{bound}: pass").body
            self._block(block)
            self._emit(f"{test} = {self.spell.value(goes_on)}")
            self._assign(carried, updated)
            self._emit(f"{index} = {index} + 1" if is_counted else "pass")
        self.body = around
        self._assign(list(node.outputs()), carried)

    def _on_RaiseException(self, node: Node) -> None:
        text, *kind = node.inputs()
        name = constant(kind[0]) if kind else None
        start = f"{name if isinstance(name, str) else 'RuntimeError'}: "
        self._emit(f"raise torch.jit.Error({start!r} + {self.spell.value(text)})")

    def _on_TupleUnpack(self, node: Node) -> None:
        self._emit(f"[{self._target(node)}] = {self.spell.value(node.input())}")

    _on_ListUnpack = _on_TupleUnpack

    def _on_PythonOp(self, node: Node) -> None:
        self._operation(node)
        if node.outputsSize() == 1 and (kind := node.output().type()).kind() not in ("TensorType", "NoneType"):
            complaint = f"{node.pyname()}() was declared to return '{kind}'"
            self._result(node, self._converted(kind, self._target(node), complaint))

    # ---- sizes in traced graphs

    def _size_arithmetic(self, node: Node) -> bool:
        """Tracing puts each size into a tensor, computes there, and takes the int out. This computes on the ints.

        It tells whether the node was such a step.
        """
        inputs, sizes = list(node.inputs()), self.spell.sizes
        is_in_place = script_ops.writes_to_first(node)
        if node.kind() in _TO_NUMBER and inputs[0] in sizes:
            self._result(node, sizes[inputs[0]])
            return True
        is_size = node.kind() == "prim::NumToTensor" and inputs[0].type().kind() == "IntType"
        text = self.spell.value(inputs[0]) if is_size else self._of_sizes(node)
        if text is None:
            if is_in_place and inputs[0] in sizes:
                self._emit(f"{self.spell.variable(inputs[0])} = {self.spell.value(inputs[0])}")
                del sizes[inputs[0]]
            return False
        self._result(node, text)
        sizes.update(dict.fromkeys([node.output(), *inputs[:is_in_place]], self._target(node)))
        return True

    def _of_sizes(self, node: Node) -> str | None:
        name, inputs = node.kind().removeprefix("aten::").removesuffix("_"), list(node.inputs())
        if not any(value in self.spell.sizes for value in inputs):
            return None
        if name == "div" and len(inputs) == 3 and constant(inputs[2]) == "floor":
            name, inputs = "floor_divide", inputs[:2]
        if name not in _SIZE_ARITHMETIC or not all(v in self.spell.sizes or type(constant(v)) is int for v in inputs):
            return None
        return _SIZE_ARITHMETIC[name].format(
            *(self.spell.sizes.get(value) or self.spell.value(value) for value in inputs)
        )

    # ---- modules and objects

    def _path(self, node: Node) -> tuple[str, ...]:
        """The variable of the first module, and the names that lead from it to a node's attribute."""
        owner = node.inputsAt(0)
        start = self._path(owner.node()) if owner.node().kind() == "prim::GetAttr" else (self.spell.value(owner),)
        return (*start, node.s("name"))

    def _hold_containers(self) -> None:
        """A module hands out copies of its lists, dicts and objects. Those that may change are stored at the end."""
        parameters = set(map(self.spell.variable, self.graph.inputs()))
        for node in self.nodes:
            if node.kind() in ("prim::GetAttr", "prim::SetAttr") and graphs.is_module(node.inputsAt(0).type()):
                is_store = node.kind() == "prim::SetAttr"
                kind = node.inputsAt(1).type() if is_store else node.output().type()
                parts = [] if graphs.is_module(kind) else list(filter(_is_mutable, _contained(kind)))
                if any(is_store or str(part) in self.changed_types for part in parts):
                    self.held.setdefault(self._path(node), f"{self.spell.prefix}h{len(self.held)}")
        stores = []
        for (module, *names, last), variable in self.held.items():
            if module not in parameters:
                raise CompileError(f"{self.schema.name} changes {last!r} of a module that it chooses while it runs")
            for name in names:
                module = f"{self.spell.bound(attribute)}({module}, {name!r})"
            self._emit(f"{variable} = {self.spell.bound(attribute)}({module}, {last!r})")
            stores.append(f"{self.spell.bound(set_attribute)}({module}, {last!r}, {variable})")
        if stores:
            self.body = self._emit(f"try: pass\nfinally: {'; '.join(stores)}").body

    def _on_GetAttr(self, node: Node) -> None:
        owner, name = self.spell.value(node.input()), node.s("name")
        if graphs.is_module(node.input().type()):
            self._result(node, self.held.get(self._path(node)) or f"{self.spell.bound(attribute)}({owner}, {name!r})")
            return
        text, kind = f"getattr({owner}, {name!r})", node.output().type()
        is_number = script_ops.without_optional(kind).kind() in ("IntType", "FloatType")
        self._result(
            node, self._converted(kind, text, f"Expected '{kind}' for attribute '{name}'") if is_number else text
        )

    def _on_SetAttr(self, node: Node) -> None:
        owner, value = map(self.spell.value, node.inputs())
        if not graphs.is_module(node.inputsAt(0).type()):
            self._emit(f"setattr({owner}, {node.s('name')!r}, {value})")
        elif variable := self.held.get(self._path(node)):
            self._emit(f"{variable} = {value}")
        else:
            self._emit(f"{self.spell.bound(set_attribute)}({owner}, {node.s('name')!r}, {value})")

    def _on_CreateObject(self, node: Node) -> None:
        kind = node.output().type()
        if (python_class := graphs.python_class(kind)) is None:
            raise Untranslatable(f"class {kind}, whose Python class is not imported,")
        self._result(node, f"object.__new__({self.spell.bound(python_class)})")

    def _context(self, manager: Value) -> str:
        python_class, text = graphs.python_class(manager.type()), self.spell.value(manager)
        if python_class is not None and issubclass(python_class, torch.autocast):
            return f"{self.spell.bound(graphs.autocast)}({text})"
        return "torch.no_grad()" if python_class is torch.no_grad else text

    def _on_ModuleContainerIndex(self, node: Node) -> None:
        modules, key = map(self.spell.value, node.inputs())
        self._result(node, f"{self.spell.bound(attribute)}({modules}, str({key}))")

    def _on_CallMethod(self, node: Node) -> None:
        """Inlining leaves the calls through an interface."""
        owner, *arguments = map(self.spell.value, node.inputs())
        find = self.spell.bound(method) if graphs.is_module(node.inputsAt(0).type()) else "getattr"
        self._result(node, f"{find}({owner}, {node.s('name')!r})({', '.join(arguments)})")

    # ---- values that come in from Python

    def _converted(self, kind: Type, text: str, complaint: str, depth: int = 0) -> str:
        """`text` as TorchScript takes it: an int becomes a float, a dtype an int, and a list or a dict is copied."""
        name, inner, item = kind.kind(), kind.containedTypes(), f"{self.spell.prefix}i{depth}"

        def part(position: int, of: str) -> str:
            return self._converted(inner[position], of, complaint, depth + 1)

        if name == "OptionalType":
            return f"(None if {text} is None else {part(0, text)})"
        if name == "TupleType":
            return self.spell.tuple_of(kind, [part(n, f"{text}[{n}]") for n in range(len(inner))])
        if name in _ACCEPTED:
            text = f"{self.spell.bound(_checked)}({text}, {self.spell.bound(_ACCEPTED[name])}, {complaint!r})"
        if name == "ListType":
            return f"[{part(0, item)} for {item} in {text}]"
        if name == "DictType":
            return f"{{{item}k: {part(1, item)} for {item}k, {item} in {text}.items()}}"
        if name in ("ClassType", "InterfaceType") and graphs.is_module(kind):
            return f"{self.spell.bound(graphs.unwrapped)}({text})"
        if name == "ClassType" and self.changed_types:
            return f"{self.spell.bound(_copied)}({text})"
        if name == "IntType":
            return f"int({self.spell.bound(_numbered)}({text}))"
        conversion = {"FloatType": "float", "BoolType": "bool", "DeviceObjType": "torch.device"}.get(name, "")
        return f"{conversion}({text})"
