"""Loads the user's file, and finds the function to compile and its example inputs."""

from __future__ import annotations

import ast
import codecs
import inspect
import operator
import sys
from collections.abc import Callable, Generator
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, module_from_spec
from pathlib import Path
from typing import Any

import torch

from kcompile.api import Compiled, CompiledModule
from kcompile.cli.mistakes import UsageError
from kcompile.errors import Line, message

_NOT_CANDIDATES = {"get_inputs", "get_init_inputs", "main"}


class Script:
    """A Python file, run as an import would run it, so its `__main__` block does not."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.tree = ast.parse(_read(self.path), str(self.path))
        self.module = self._run()

    def _run(self) -> Any:
        file = str(self.path)
        name = self.path.stem if self.path.stem not in sys.modules else f"{self.path.stem}_script"
        module = module_from_spec(ModuleSpec(name, SourceFileLoader(name, file), origin=file))
        module.__file__ = file
        sys.modules[name] = module
        sys.path.insert(0, str(self.path.resolve().parent))
        argv, sys.argv = sys.argv, [file]
        try:
            exec(compile(self.tree, file, "exec", dont_inherit=True), vars(module))
        finally:
            sys.argv = argv
        return module

    def function(self, name: str | None) -> tuple[str, Callable[..., Any]]:
        """The function or module called `name`, or the file's obvious one. A class is instantiated."""
        name = name or self._obvious_name()
        try:
            found = operator.attrgetter(name)(self.module)
        except AttributeError:
            defined = ", ".join(self._definitions()) or "no functions"
            raise UsageError(f"{self.path.name} has no {name}. It defines {defined}.") from None
        if inspect.isclass(found):
            args, kwargs = self._arguments_from("get_init_inputs") or ((), {})
            self.require_fit(name, found, args, kwargs, "get_init_inputs()")
            found = found(*args, **kwargs)
        if not callable(found):
            raise UsageError(f"{name} in {self.path.name} is a {type(found).__name__}, not a function")
        return name, found

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        return self._arguments_from("get_inputs")

    def require_fit(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any, origin: str) -> None:
        try:
            signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        except ValueError:
            return  # A built-in function has none.
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            node = self._definitions().get(name)
            line = Line(str(self.path), node.lineno) if node else None
            raise UsageError(message(f"the arguments from {origin} do not fit {name}: {error}", line)) from None

    def _arguments_from(self, provider: str) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if not hasattr(self.module, provider):
            return None
        given = getattr(self.module, provider)()
        if isinstance(given, dict):
            return (), given
        if given is None:
            raise UsageError(f"{provider}() in {self.path.name} returns None. It should return a list of arguments.")
        return (tuple(given) if isinstance(given, tuple | list | Generator) else (given,)), {}

    def _definitions(self) -> dict[str, ast.FunctionDef | ast.ClassDef]:
        return {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    def _obvious_name(self) -> str:
        """`Model`, or else the one public function or module that nothing else in the file builds on."""
        if hasattr(self.module, "Model"):
            return "Model"
        definitions = {name: node for name, node in self._definitions().items() if name != "main"}
        helpers = {
            used.id
            for name, node in definitions.items()
            for used in ast.walk(node)
            if isinstance(used, ast.Name) and used.id != name
        }
        candidates = [name for name in definitions if self._is_candidate(name) and name not in helpers]
        decorated = [name for name, value in vars(self.module).items() if is_compiled(value)]
        candidates = candidates or [name for name, value in vars(self.module).items() if _is_assigned_program(value)]
        for names in ([name for name in decorated if name in candidates], decorated, candidates):
            if len(names) == 1:
                return names[0]
        if not candidates:
            raise UsageError(f"{self.path.name} defines no function to compile. Name one with --fn.")
        raise UsageError(f"{self.path.name} defines {', '.join(candidates)}. Choose one with --fn.")

    def _is_candidate(self, name: str) -> bool:
        value = getattr(self.module, name, None)
        runnable = issubclass(value, torch.nn.Module) if inspect.isclass(value) else callable(value)
        return runnable and not name.startswith("_") and name not in _NOT_CANDIDATES


def _is_assigned_program(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or (inspect.isfunction(value) and value.__name__ == "<lambda>")


def is_compiled(value: Any) -> bool:
    return isinstance(value, Compiled | CompiledModule) or hasattr(value, "as_compiled")


def _read(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        raise UsageError(f"{path.name} is UTF-16 or binary, which Python does not read. Save it as UTF-8.")
    try:
        return decode_source(data)
    except (UnicodeDecodeError, SyntaxError) as error:
        try:
            data.decode()
        except UnicodeDecodeError as undecodable:
            line = data.count(b"\n", 0, undecodable.start) + 1
            raise UsageError(f"{path.name}:{line} is not valid UTF-8. Save the file as UTF-8.") from None
        raise UsageError(f"{path.name}: {error}") from None
