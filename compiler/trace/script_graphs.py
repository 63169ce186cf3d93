"""Reading TorchScript's graphs, which torch exposes only through private names."""

from __future__ import annotations

import enum
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from kcompile.errors import Line
from kcompile.trace.user_code import Author, author_of

Graph: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any
Type: TypeAlias = Any
Schema: TypeAlias = Any

ScriptMethod = torch._C.ScriptMethod
CALL_SITE = "kcompile::call"  # A node that does nothing, and keeps the line of a call that was inlined after it.

_SCRIPTED_AT = re.compile(r'\s*File "(.+)", line (\d+)')
_TRACED_AT = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)
_BINDINGS: Any = torch._C
_FUNCTIONS = (_BINDINGS._VariableFunctions, _BINDINGS._nn, _BINDINGS._linalg, _BINDINGS._special, _BINDINGS._fft)


def inlined(graph: Graph) -> Graph:
    """A copy in which calls and forks are replaced by their bodies."""
    graph = graph.copy()
    for node in list(nodes(graph)):
        if node.kind() in ("prim::CallFunction", "prim::CallMethod"):
            site = graph.create(CALL_SITE, 0)
            site.copyMetadata(node)
            site.insertBefore(node)
    _BINDINGS._jit_pass_inline(graph)
    while any(node.kind() == "prim::fork" for node in nodes(graph)):
        _BINDINGS._jit_pass_inline_fork_wait(graph)
        _BINDINGS._jit_pass_inline(graph)
    return graph


def nodes(block: Graph) -> Iterator[Node]:
    """A graph's or a block's nodes, and those nested in them."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes(inner)


def user_line(node: Node) -> Line | None:
    """The line of the user's code that a node was scripted or traced from, if that has a file."""
    text = node.sourceRange()
    scripted = _SCRIPTED_AT.match(text)
    for file, number in [scripted.groups()] if scripted else _TRACED_AT.findall(text):
        if not file.startswith(("<", "code/__torch__")) and author_of(file) is Author.USER:
            return Line(file, max(1, int(number)))
    return None


def schema_of(node: Node) -> Schema | None:
    return _parsed(node.schema())


@functools.cache
def _parsed(text: str) -> Schema | None:
    return None if text == "(no schema)" else _BINDINGS.parse_schema(text)


@functools.cache
def numbered(kind: type) -> dict[int, Any]:
    """TorchScript holds a dtype, a layout or a memory format as an int. These are the objects, by those ints."""
    with torch._C.DisableTorchFunction():
        return {torch.ops.aten.add.int(item, 0): item for item in vars(torch).values() if type(item) is kind}


def is_dispatched(schema: Schema | None) -> bool:
    """Whether an op is one of eager torch's, and not of TorchScript's interpreter alone."""
    return schema is not None and _BINDINGS._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))


def overload(schema: Schema) -> Callable[..., Any]:
    namespace, name = schema.name.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")


def binding(schema: Schema) -> Callable[..., Any] | None:
    """The function or method that eager code calls for an ATen op. It takes the schema's arguments, by their names."""
    namespace, name = schema.name.split("::")
    if namespace != "aten" or not is_dispatched(schema):
        return None
    if name == "stft" or any(argument.is_out for argument in schema.arguments):  # Names do not tell stft's two apart.
        return None
    has_self = bool(schema.arguments) and (schema.arguments[0].name, str(schema.arguments[0].type)) == (
        "self",
        "Tensor",
    )
    for owner in (*_FUNCTIONS, *([_BINDINGS.TensorBase] if has_self else [])):
        if callable(function := getattr(owner, name, None)):
            return function
    return None


def is_module(kind: Type) -> bool:
    return kind.kind() == "InterfaceType" or (kind.kind() == "ClassType" and python_class(kind) is None)


def python_class(kind: Type) -> type | None:
    """The class that a scripted class was made from. A module has none."""
    found = torch.jit._state._get_python_class(kind.qualified_name())
    if found is None:  # The graph was loaded from a file.
        *path, name = (part for part in kind.qualified_name().split(".")[1:] if not part.startswith("___torch_mangle"))
        found = getattr(sys.modules.get(".".join(path) or "__main__"), name, None)
    return found if isinstance(found, type) and not issubclass(found, torch.nn.Module) else None


def is_scripted_class(python_class: type) -> bool:
    return torch.jit._state._get_script_class(python_class) is not None and not issubclass(python_class, enum.Enum)


def field_names(kind: Type) -> list[str]:
    """Those of a named tuple, which only a printed graph tells."""
    graph = _BINDINGS.Graph()
    graph.addInput().setType(kind)
    if not (found := re.match(r"graph\(%\S+ : NamedTuple\((.*)", str(graph))):
        return []
    text, count = found[1], 1
    while count:
        text, count = re.subn(r"\([^()]*\)", "", text)
    return re.findall(r"(\w+) : ", text)


def unwrapped(module: Any) -> Any:
    """The object that TorchScript holds for a module."""
    return module._c if isinstance(module, torch.jit.ScriptModule) else module


def method(module: Any, name: str) -> Any:
    return module._get_method(name)


def autocast(scripted: Any) -> torch.autocast:
    """The context that a scripted `torch.autocast` stands for. Scripted, its constructor only keeps its arguments."""
    return torch.autocast(scripted.device, numbered(torch.dtype).get(scripted.fast_dtype), scripted._enabled)
