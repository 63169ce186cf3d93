"""Which of the variables that a loop sets are needed after it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from kcompile.kernels.source import Definition


def read_after(loop: ast.stmt, definition: Definition) -> list[str]:
    """The names that the loop sets, and that later lines may read before they set them."""
    assert isinstance(definition, ast.FunctionDef)
    assigned = set(_names(loop, ast.Store))
    return [name for name in dict.fromkeys(_exposed(definition.body, loop.end_lineno or 0, set())) if name in assigned]


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[str]:
    """Without the variables of comprehensions, which are their own."""
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, context) else []
    own = [name for loop in getattr(node, "generators", ()) for name in _names(loop.target, ast.Store)]
    found = [name for child in ast.iter_child_nodes(node) for name in _names(child, context) if name not in own]
    if isinstance(node, ast.AugAssign) and context is ast.Load:
        found += _names(node.target, ast.Store)
    return found


def _exposed(block: Sequence[ast.stmt], line: int, assigned: set[str]) -> Iterator[str]:
    """The names that are read beyond the line without being `assigned`, which gains those that every path sets."""
    for statement in block:
        if not isinstance(statement, ast.If | ast.For | ast.While):
            if statement.lineno > line:
                yield from (name for name in _names(statement, ast.Load) if name not in assigned)
                assigned.update(_names(statement, ast.Store))
            continue
        in_body, otherwise = set(assigned), set(assigned)
        if statement.lineno > line:
            head = statement.iter if isinstance(statement, ast.For) else statement.test
            yield from (name for name in _names(head, ast.Load) if name not in assigned)
            in_body.update(_names(statement.target, ast.Store) if isinstance(statement, ast.For) else ())
        yield from _exposed(statement.body, line, in_body)
        yield from _exposed(statement.orelse, line, otherwise)
        if isinstance(statement, ast.If):
            assigned |= in_body & otherwise
