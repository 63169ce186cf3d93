"""Finding a function's syntax tree, and making sure that it is the source of the code that runs."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

_OPERATORS = ("BINARY_OP", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_NEGATIVE", "UNARY_INVERT")


def definition_of(code: CodeType, namespace: dict[str, Any]) -> tuple[Definition, str | None] | None:
    """The definition, and the class that it is in. None if there is no source, or the file has changed since."""
    lines = linecache.getlines(code.co_filename, namespace)
    if not lines and code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        lines = [sys.orig_argv[sys.orig_argv.index("-c") + 1]]
    for definition, owner in _definitions("".join(lines)).get((code.co_name, code.co_firstlineno), []):
        assertions = [node for node in ast.walk(definition) if isinstance(node, ast.Assert)]
        # pytest rewrites assertions as it imports, so those lines never match.
        skipped = {line for node in assertions for line in range(node.lineno, (node.end_lineno or 0) + 1)}
        try:
            compiled = compile_like(code, definition, owner)
        except SyntaxError:
            continue
        if set(_fingerprint(compiled, skipped)) == set(_fingerprint(code, skipped)):
            return definition, owner
    return None


def compile_like(code: CodeType, definition: Definition, owner: str | None) -> CodeType:
    """Compiles a definition with the free variables of `code`, and with private names mangled for its class."""
    scope: Any = ast.parse("def scope(): pass").body[0]
    scope.args.args = [ast.arg(name) for name in code.co_freevars if name != "__class__"]
    statement: Any = ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition
    scope.body = [statement]
    if isinstance(definition, ast.FunctionDef) and definition.name not in code.co_freevars:
        scope.body.insert(0, ast.Global([definition.name]))
    outermost: Any = ast.parse("class Owner: pass").body[0] if owner else scope
    if owner:
        outermost.name, outermost.body = owner, [scope]
    module = ast.fix_missing_locations(ast.Module([outermost], []))
    found = compile(
        module, code.co_filename, "exec", code.co_flags & __future__.annotations.compiler_flag, dont_inherit=True
    )
    for _ in range(3 if owner else 2):
        found = [item for item in found.co_consts if isinstance(item, CodeType)][-1]
    return found


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[tuple[Definition, str | None]]]:
    found: dict[tuple[str, int], list[tuple[Definition, str | None]]] = {}
    try:
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except (SyntaxError, ValueError):
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((node.name, first), []).append((node, owner))
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append((node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def _fingerprint(code: CodeType, skipped: set[int]) -> Iterator[tuple[Any, ...]]:
    """The names, constants and operators of the code, each with the place in the text where it ends."""
    yield (code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],)
    for instruction in dis.get_instructions(code):
        place, value = instruction.positions, instruction.argval
        if place is None or place.lineno in skipped:
            continue
        if isinstance(value, CodeType):
            yield from _fingerprint(value, skipped)
        elif instruction.opname in _OPERATORS:
            yield instruction.argrepr, instruction.arg, place.end_lineno, place.end_col_offset
        elif instruction.opname.startswith(("LOAD_", "STORE_")) and instruction.opname != "LOAD_CLOSURE":
            if value is not None and not str(value).startswith("@py"):
                shown = sorted(map(repr, value)) if isinstance(value, frozenset) else value
                yield repr(shown), place.end_lineno, place.end_col_offset
