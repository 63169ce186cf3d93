"""The syntax of index notation. It is Python's, so Python's parser reads it; nothing here runs any of it.

target = value [|> finish] [, index in range(...)]...
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator

from kcompile.errors import CompileError, Line, message

_LONGEST = 10_000
_DEEPEST = 100
_FORM = "Write it as in `C[i,j] = A[i,k] * B[k,j]`."


class Notation:
    def __init__(self, text: str, line: Line | None) -> None:
        self.line = line
        if not isinstance(text, str) or len(text) > _LONGEST:
            raise CompileError(message(f"index notation is a string of at most {_LONGEST:,} characters", line, [_FORM]))
        self.text = " ".join(text.encode(errors="replace").decode().split())
        statement = self._parse()
        self.accumulates = isinstance(statement, ast.AugAssign)
        target = statement.target if isinstance(statement, ast.AugAssign) else statement.targets[0]
        name = target.value if isinstance(target, ast.Subscript) else target
        if not isinstance(name, ast.Name):
            raise self.error(target, "the left side must be a name, with or without subscripts", _FORM)
        self.name, self.target = name, target
        self.subscripts = subscripts_of(target) if isinstance(target, ast.Subscript) else []

        self.value, *clauses = (
            statement.value.elts
            if isinstance(statement.value, ast.Tuple) and statement.value.elts
            else [statement.value]
        )
        self.finish: ast.expr | None = None
        self.ranges: dict[str, ast.Call] = {}
        for clause in clauses:
            self._add_clause(clause)
        for part in self.parts:
            self._admit(part, 0)

    @property
    def parts(self) -> list[ast.expr]:
        return [*self.subscripts, self.value, *([self.finish] if self.finish else []), *self.ranges.values()]

    @property
    def names(self) -> set[str]:
        return {self.name.id, *(node.id for node in self.nodes() if isinstance(node, ast.Name))}

    def nodes(self) -> Iterator[ast.AST]:
        return (node for part in self.parts for node in ast.walk(part))

    def error(self, node: ast.AST, what: str, *details: str) -> CompileError:
        start, end = (self._column(getattr(node, field)) for field in ("col_offset", "end_col_offset"))
        return self._error_at(start, end, what, *details)

    def _column(self, byte: int) -> int:
        return len(self.text.encode()[:byte].decode(errors="ignore"))

    def _error_at(self, start: int, end: int, what: str, *details: str) -> CompileError:
        return CompileError(message(what, self.line, [self.text, " " * start + "^" * max(1, end - start), *details]))

    def _parse(self) -> ast.Assign | ast.AugAssign:
        if "#" in self.text:
            raise self._error_at(self.text.index("#"), 0, "index notation has no comments")
        try:
            with warnings.catch_warnings(action="ignore"):
                # A comma of the same width keeps every column where it is.
                statements = ast.parse(self.text.replace("|>", ", ")).body
        except SyntaxError as error:
            raise self._error_at((error.offset or len(self.text) + 1) - 1, 0, error.msg, _FORM) from None
        except (ValueError, RecursionError, MemoryError):
            raise self._error_at(0, len(self.text), "this cannot be parsed", _FORM) from None
        match statements:
            case [ast.Assign(targets=[_]) | ast.AugAssign(op=ast.Add()) as statement]:
                return statement
        raise self._error_at(0, len(self.text), "expected one assignment, with = or +=", _FORM)

    def _add_clause(self, clause: ast.expr) -> None:
        if self.text[: self._column(clause.col_offset)].rstrip("( ").endswith("|>"):
            if self.finish:
                raise self.error(clause, "only one |> may follow the value", "Compose them, as in `|> sqrt(abs(_))`.")
            self.finish = clause
            return
        match clause:
            case ast.Compare(ast.Name(index), [ast.In()], [ast.Call(ast.Name("range"), [_] | [_, _]) as limits]):
                if index in self.ranges:
                    raise self.error(clause, f"{index} is given two ranges")
                self.ranges[index] = limits
            case _:
                raise self.error(clause, "expected a range, as in `i in range(n)` or `a in range(-1, 2)`")

    def _admit(self, node: ast.expr, depth: int) -> None:
        """Refuses all but arithmetic, calls by name, subscripts and sizes."""
        if depth > _DEEPEST:
            raise self.error(node, f"this is nested more than {_DEEPEST} deep")
        match node:
            case ast.Constant(bool() | int() | float()):
                inner: list[ast.expr] = []
            case ast.Subscript(ast.Name() | ast.Attribute(ast.Name(), "shape")):
                inner = subscripts_of(node)
            case ast.Call(ast.Name(), args, []):
                inner = args
            case ast.Name() | ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
                inner = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            case _:
                raise self.error(node, "this is not part of index notation")
        for child in inner:
            self._admit(child, depth + 1)


def subscripts_of(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
