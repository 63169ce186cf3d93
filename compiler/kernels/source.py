"""Finding the syntax tree of a function that is loaded.

A text is trusted only if compiling it gives the function's own code again. Code objects are equal when their
instructions, constants, names, inner functions and positions all are, so no edit of the function goes unseen.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda

_kept: dict[str, list[str]] = {}  # by file, the texts that it has had, latest last
_MOST_KEPT = 16  # for a file that is edited and reloaded all day


def keep(function: FunctionType) -> None:
    """Reads the function's file now, so that it may be edited before the first call."""
    name = function.__code__.co_filename
    text = _present_text(function.__code__, function.__globals__)
    _kept[name] = [*(other for other in _kept.get(name, ()) if other != text), text][-_MOST_KEPT:]


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """None if there is no source, or none that is still this code's."""

    def texts() -> Iterator[str]:
        yield from reversed(_kept.get(code.co_filename, ()))
        yield "".join(linecache.getlines(code.co_filename, namespace))
        yield _present_text(code, namespace)

    return next(filter(None, (_definition(code, text, namespace.get("__loader__")) for text in texts())), None)


def _present_text(code: CodeType, namespace: dict[str, Any]) -> str:
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, namespace)
    if not lines and hasattr(linecache, "_getlines_from_code"):  # where Python 3.13 keeps what is typed at its prompt
        lines = linecache._getlines_from_code(code)
    if not lines and code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        lines = [sys.orig_argv[sys.orig_argv.index("-c") + 1]]
    return "".join(lines)


@lru_cache(maxsize=256)
def _definition(code: CodeType, text: str, loader: Any) -> Definition | None:
    with contextlib.suppress(SyntaxError, ValueError):
        flags, place = code.co_flags & __future__.annotations.compiler_flag, (code.co_name, code.co_firstlineno)
        candidates = _starting_at(_parsed(text), place)
        for position, candidate in enumerate(candidates):
            chosen = (place, position) if len(candidates) > 1 else None
            # A notebook compiles each statement alone, and the imports around a function change its instructions.
            if any(code in _compiled(text, flags, loader, chosen, is_whole) for is_whole in (True, False)):
                return candidate
    return None


_parsed = lru_cache(maxsize=32)(ast.parse)


def _starting_at(tree: ast.AST, place: tuple[str, int]) -> list[Definition]:
    """The definitions of this name and first line, inner ones first. Only lambdas can be several."""

    def place_of(node: Definition) -> tuple[str, int]:
        if isinstance(node, ast.Lambda):
            return "<lambda>", node.lineno
        return node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])

    return [node for node in ast.walk(tree) if isinstance(node, Definition) and place_of(node) == place][::-1]


@lru_cache(maxsize=32)
def _compiled(
    text: str, flags: int, loader: Any, chosen: tuple[tuple[str, int], int] | None, is_whole: bool
) -> set[CodeType]:
    """All the code in the text. The lambdas that share a line with the `chosen` one are made to equal nothing."""
    tree = ast.parse(text)
    if chosen:
        rivals = _starting_at(tree, chosen[0])
        for rival in set(rivals).difference(ast.walk(rivals[chosen[1]])):
            rival.args.kwonlyargs.append(ast.copy_location(ast.arg(".rival"), rival))
            rival.args.kw_defaults.append(None)
    if type(loader).__module__ == "_pytest.assertion.rewrite":  # it rewrites a test file's assertions as it imports
        sys.modules[type(loader).__module__].rewrite_asserts(tree, text.encode(), None, loader.config)
    units = [tree] if is_whole else [ast.Module([statement], []) for statement in tree.body]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    pending, found = [compile(unit, "<source>", "exec", flags, dont_inherit=True) for unit in units], set()
    while pending:
        found.add(code := pending.pop())
        pending += [item for item in code.co_consts if isinstance(item, CodeType)]
    return found
