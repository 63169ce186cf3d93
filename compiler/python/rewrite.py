"""Rewrites a function so that control flow, `int()`, `len()` and `math` go through `hooks`.

    if test:                        def then(): nonlocal y; y = a
        y = a            becomes    def otherwise(): nonlocal y; y = b
    else:                           hooks.branch(test, then, otherwise)
        y = b

The arms share the function's variables as cells, which is how a hook reads, undoes and merges what they assign.
`return`, `break` and `continue` become flags, and the statements after them a branch on those flags.
"""

from __future__ import annotations

import ast
import copy
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from kcompile.python import hooks
from kcompile.python.paths import BROKE, RESULT, RETURNED, SKIPPED
from kcompile.python.source import Definition, compile_like, definition_of

_HOOKS = "\0kcompile hooks"  # a constant that is replaced by the module, so that no name is added to the user's scope
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_READS_ITS_FRAME = {"locals", "eval", "exec"}
_SEQUENCE_MAKERS = {"range", "reversed", "enumerate", "zip", "unbind"}

_rewritten: dict[int, CodeType | None] = {}


def rewritten(function: FunctionType) -> CodeType | None:
    """Code that can stand in for the function's own, or None if its source is not at hand."""
    code = function.__code__
    if id(code) not in _rewritten:
        _rewritten[id(code)] = _rewrite(code, function.__globals__)
        weakref.finalize(code, _rewritten.pop, id(code), None)
    return _rewritten[id(code)]


def _rewrite(code: CodeType, namespace: dict[str, Any]) -> CodeType | None:
    found = definition_of(code, namespace)
    if found is None:
        return None
    new = compile_like(code, _function(copy.deepcopy(found[0])), found[1])
    return _with_hooks(new).replace(co_qualname=code.co_qualname) if new.co_freevars == code.co_freevars else None


def _with_hooks(code: CodeType) -> CodeType:
    def replaced(constant: Any) -> Any:
        return _with_hooks(constant) if isinstance(constant, CodeType) else hooks if constant == _HOOKS else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


# ---- building and searching trees


def _hook(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(args), [])


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(_parameters(), body)


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _name_of(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def _assign(name: str, value: Any) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value))


def _any_of(flags: Sequence[str]) -> ast.expr:
    if len(flags) < 2:
        return _load(flags[0]) if flags else ast.Constant(False)
    return _hook("either", _load(flags[0]), _thunk(_any_of(flags[1:])))


def _within(nodes: Sequence[ast.AST], skipping: tuple[type, ...] = _SCOPES) -> Iterator[Any]:
    """The nodes and all below them. What is of a type in `skipping` is given, but not opened."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, skipping):
            pending += ast.iter_child_nodes(node)
        elif isinstance(node, _LOOPS):
            pending += node.orelse


def _has(nodes: Sequence[ast.AST], *kinds: type) -> bool:
    return any(isinstance(node, kinds) for node in _within(nodes))


def _jumps(nodes: Sequence[ast.AST], kind: type) -> bool:
    """Whether there is a `break` or `continue` that belongs to the loop around these nodes."""
    return any(isinstance(node, kind) for node in _within(nodes, (*_SCOPES, *_LOOPS)))


def _exits(nodes: Sequence[ast.AST]) -> bool:
    return _has(nodes, ast.Return) or _jumps(nodes, ast.Break) or _jumps(nodes, ast.Continue)


def _never_falls_through(statements: Sequence[ast.stmt]) -> bool:
    def ends(node: ast.stmt) -> bool:
        if isinstance(node, ast.If):
            return _never_falls_through(node.body) and _never_falls_through(node.orelse)
        if isinstance(node, ast.While):
            return isinstance(node.test, ast.Constant) and bool(node.test.value) and not _jumps(node.body, ast.Break)
        return isinstance(node, (ast.Return, ast.Raise, ast.Break, ast.Continue))

    return any(map(ends, statements))


def _bound_names(nodes: Sequence[ast.AST]) -> set[str]:
    names: set[Any] = set()
    targets = {
        id(name) for node in _within(nodes) if isinstance(node, ast.comprehension) for name in ast.walk(node.target)
    }
    for node in _within(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and id(node) not in targets:
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.pattern)):
            names.update((getattr(node, "name", None), getattr(node, "rest", None)))
    return names - {None}


def _function(definition: Definition) -> Any:
    body: list[Any] = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    reads_frame = any(isinstance(node, ast.Name) and node.id in _READS_ITS_FRAME for node in _within(body))
    exits_in_finally = any(isinstance(node, ast.Try) and _exits(node.finalbody) for node in _within(body))
    if reads_frame or exits_in_finally:
        return definition
    parameters = [*definition.args.posonlyargs, *definition.args.args]
    body = [_Expressions(parameters[0].arg if parameters else None).visit(node) for node in body]
    definition.body = body[0] if isinstance(definition, ast.Lambda) else _Statements(definition, body).run()
    return definition


class _Expressions(ast.NodeTransformer):
    """Rewrites a function's expressions, and those statements that need no flags."""

    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter

    def visit(self, node: Any) -> Any:
        new = super().visit(node)
        return ast.copy_location(new, node) if new is not node and hasattr(node, "lineno") else new

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return _function(node)

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        return _function(node)

    def visit_ClassDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.Assign([self.visit(node.target)], self.visit(node.value)) if node.value else ast.Pass()

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self.first_parameter:
            return ast.Call(node.func, [_load("__class__"), _load(self.first_parameter)], [])
        name = getattr(node.func, "id", None)
        if name == "sum" and len(node.args) == 1 and not node.keywords and self._is_one_loop(node.args[0]):
            return _hook("total", node.func, *self._comprehension(node.args[0]))
        self.generic_visit(node)
        if name == "print":
            node.args = [self._text(node.func, argument) for argument in node.args]
        node.func = ast.copy_location(_hook("callee", node.func), node.func)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return _hook("comprehend", *self._comprehension(node)) if self._is_one_loop(node) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        return _hook("branch", self._test(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_wait(*node.values[1:]):
            return self.generic_visit(node)
        name = "value_of_and" if isinstance(node.op, ast.And) else "value_of_or"
        return self._chain(name, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        is_not = isinstance(node.op, ast.Not)
        return _hook("value_of_not", self._test(node.operand)) if is_not else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 or not self._can_wait(node):
            return self.generic_visit(node)
        # a < b < c is (lambda left, right: left < right and right < c)(a, b)
        left, right = f".left{len(node.ops)}", f".right{len(node.ops)}"
        rest = self.visit(ast.copy_location(ast.Compare(_load(right), node.ops[1:], node.comparators[1:]), node))
        chain = self._chain("value_of_and", [ast.Compare(_load(left), node.ops[:1], [_load(right)]), rest])
        operands = [self.visit(node.left), self.visit(node.comparators[0])]
        return ast.Call(ast.Lambda(_parameters(left, right), chain), operands, [])

    def visit_If(self, node: Any) -> Any:
        test, node.test = node.test, ast.Constant(None)
        self.generic_visit(node)
        node.test = self._test(test)
        return node

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> ast.For:
        iterable, node.iter = node.iter, ast.Constant(None)
        self.generic_visit(node)
        is_native = _has([node], ast.Yield, ast.YieldFrom)
        node.iter = self.visit(iterable) if is_native else self._iterable(iterable)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        error = ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], [])
        failure = ast.copy_location(ast.Raise(ast.copy_location(error, node), None), node)
        return self.visit_If(ast.If(node.test, [], [failure])) if __debug__ else ast.Pass()

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        self.generic_visit(node)
        if node.exc and self._can_wait(node.exc):
            node.exc = ast.copy_location(_hook("error", _thunk(node.exc)), node)
        return node

    def visit_Try(self, node: ast.Try) -> ast.Try:
        self.generic_visit(node)
        if node.handlers and not _has(node.body, ast.Yield, ast.YieldFrom):
            node.body = [ast.copy_location(ast.With([ast.withitem(_hook("trying"))], node.body), node)]
        return node

    def _iterable(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Call) or _name_of(node.func) not in _SEQUENCE_MAKERS:
            return self.visit(node)
        call = _hook("steps", self.visit(node.func), *map(self._iterable, node.args))
        call.keywords = [self.visit(keyword) for keyword in node.keywords]
        return ast.copy_location(call, node)

    def _is_one_loop(self, node: Any) -> bool:
        """Whether a comprehension means the same with each step in a function of its own."""
        if not isinstance(node, (ast.ListComp, ast.GeneratorExp)) or len(node.generators) > 1:
            return False
        closes_over_item = _has([node.elt], ast.Lambda, ast.GeneratorExp)
        return self._can_wait(node) and not closes_over_item and not node.generators[0].is_async

    def _comprehension(self, node: Any) -> tuple[ast.expr, ast.expr]:
        """The iterable, and `lambda item, keep: [keep(element) if tests else None for target in (item,)]`."""
        (loop,) = node.generators
        kept: ast.expr = ast.Call(_load(".keep"), [self.visit(node.elt)], [])
        for test in reversed(loop.ifs):
            kept = ast.copy_location(_hook("branch", self._test(test), _thunk(kept), _thunk(ast.Constant(None))), test)
        once = ast.comprehension(loop.target, ast.Tuple([_load(".item")], ast.Load()), [], 0)
        return self._iterable(loop.iter), ast.Lambda(_parameters(".item", ".keep"), ast.ListComp(kept, [once]))

    def _text(self, function: ast.expr, node: ast.expr) -> ast.expr:
        def part(item: Any) -> ast.expr:
            if not isinstance(item, ast.FormattedValue):
                return item
            return ast.Tuple(
                [item.value, ast.Constant(item.conversion), item.format_spec or ast.Constant("")], ast.Load()
            )

        return _hook("text", function, *map(part, node.values)) if isinstance(node, ast.JoinedStr) else node

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and self._can_wait(*node.values[1:]):
            name = "both" if isinstance(node.op, ast.And) else "either"
            return ast.copy_location(self._chain(name, [self._test(value) for value in node.values]), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return ast.copy_location(_hook("neither", self._test(node.operand)), node)
        return self.visit(node)

    def _chain(self, name: str, values: list[ast.expr]) -> ast.expr:
        return values[0] if len(values) == 1 else _hook(name, values[0], _thunk(self._chain(name, values[1:])))

    @staticmethod
    def _can_wait(*nodes: ast.expr) -> bool:
        """Whether these mean the same inside a lambda."""
        return not _has(nodes, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


class _Statements:
    """Turns a function's branches and loops into nested functions and calls of hooks."""

    def __init__(self, definition: ast.FunctionDef, body: list[ast.stmt]) -> None:
        self.definition, self.body = definition, body
        self.globals = {name for node in _within(body) if isinstance(node, ast.Global) for name in node.names}
        self.nonlocals = {name for node in _within(body) if isinstance(node, ast.Nonlocal) for name in node.names}
        self.shared: set[str] = set()
        self.serials = itertools.count()
        self.loop_flags: list[tuple[str, str]] = []
        # A generator keeps Python's own exits, and with them each statement that has one or that yields.
        self.has_flags = not _has(body, ast.Yield, ast.YieldFrom)

    def run(self) -> list[ast.stmt]:
        body = self.body
        returns_early = any(_has([node], ast.Return) for node in body if not isinstance(node, ast.Return))
        self.lowers_returns = self.has_flags and returns_early
        if self.lowers_returns:
            last = ast.Return(None, lineno=self.definition.end_lineno or 0, col_offset=0)
            body = [_assign(RETURNED, False), *self._block([*body, last]), ast.Return(_load(RESULT))]
        else:
            body = self._block(body)
        # An annotation makes a name local without binding it, so that the nested functions can share it.
        local = sorted(self.shared - self.nonlocals)
        declarations: list[Any] = [ast.AnnAssign(ast.Name(n, ast.Store()), ast.Constant(0), None, 1) for n in local]
        declarations += [ast.Nonlocal(sorted(self.nonlocals))] if self.nonlocals else []
        return [*self._global_declaration(), *declarations, *body]

    def _global_declaration(self) -> list[ast.stmt]:
        return [ast.Global(sorted(self.globals))] if self.globals else []

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for position, node in enumerate(statements):
            rest = [] if _never_falls_through([node]) else statements[position + 1 :]
            flags = self._flags_set_by([node])
            if flags and isinstance(node, ast.If):
                # Where one arm always leaves, what follows belongs to the other.
                for arm, other in ((node.body, node.orelse), (node.orelse, node.body)):
                    if rest and _never_falls_through(arm):
                        other += rest
                        rest = []
            done += [self._placed(new, node) for new in self._statement(node)]
            if flags and rest:
                done += [self._placed(new, rest[0]) for new in self._branch(_any_of(flags), [], rest)]
            if flags or not rest:
                break
        return done or [ast.Pass()]

    @staticmethod
    def _placed(new: ast.stmt, old: ast.stmt) -> ast.stmt:
        if not hasattr(new, "lineno"):
            new.lineno = new.end_lineno = old.lineno
            new.col_offset = new.end_col_offset = 0
        return new

    def _flags_set_by(self, nodes: Sequence[ast.stmt]) -> list[str]:
        flags = [RETURNED] if self.lowers_returns and _has(nodes, ast.Return) else []
        for flag, kind in zip(self.loop_flags[-1] if self.loop_flags else (), (ast.Break, ast.Continue), strict=False):
            flags += [flag] if flag and _jumps(nodes, kind) else []
        return flags

    def _statement(self, node: Any) -> list[ast.stmt]:
        broke, skipped = self.loop_flags[-1] if self.loop_flags else ("", "")
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            return []
        if isinstance(node, ast.Return) and self.lowers_returns:
            return [_assign(RESULT, node.value), _assign(RETURNED, True)]
        if isinstance(node, (ast.Break, ast.Continue)) and broke:
            return [_assign(broke if isinstance(node, ast.Break) else skipped, True)]
        if isinstance(node, ast.If) and self._can_move(node):
            return self._branch(node.test, node.body, node.orelse)
        if isinstance(node, _LOOPS) and self._can_move(node):
            return self._loop(node)
        if not isinstance(node, _SCOPES):
            self._keep_native(node)
        return [node]

    def _can_move(self, node: ast.stmt) -> bool:
        leaves = _has([node], ast.Return) or (_exits([node]) and not all(self.loop_flags[-1]))
        return self.has_flags or not (_has([node], ast.Yield, ast.YieldFrom) or leaves)

    def _keep_native(self, node: Any) -> None:
        if isinstance(node, ast.For) and not _has([node], ast.Yield, ast.YieldFrom):
            node.iter = _hook("plain", node.iter)
        if isinstance(node, ast.Try) and node.orelse and (flags := self._flags_set_by(node.body)):
            node.orelse = [ast.copy_location(ast.If(_any_of(flags), [], node.orelse), node.orelse[0])]
        self.loop_flags += [("", "")] if isinstance(node, _LOOPS) else []
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            if isinstance(getattr(part, "body", None), list):
                part.body = self._block(part.body)
        if isinstance(node, _LOOPS):
            self.loop_flags.pop()
        for field in ("orelse", "finalbody"):
            if getattr(node, field, None):
                setattr(node, field, self._block(getattr(node, field)))

    def _define(self, body: list[ast.stmt], *parameters: str) -> tuple[ast.stmt, ast.expr]:
        name = f"{self.definition.name}.{next(self.serials)}"
        helpers = {node.name for node in _within(body) if isinstance(node, ast.FunctionDef) and "." in node.name}
        shared = _bound_names(body) - self.globals - helpers
        self.shared |= shared
        definition: Any = ast.parse("def _(): pass").body[0]
        declarations = [*self._global_declaration(), *([ast.Nonlocal(sorted(shared))] if shared else [])]
        definition.name, definition.args, definition.body = name, _parameters(*parameters), [*declarations, *body]
        del definition.lineno
        return definition, _load(name)

    def _branch(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> list[ast.stmt]:
        (first, then), (second, otherwise) = self._define(self._block(body)), self._define(self._block(orelse))
        return [first, second, ast.Expr(_hook("branch", test, then, otherwise))]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        serial = next(self.serials)
        broke, skipped = f"{BROKE}{serial}", f"{SKIPPED}{serial}"
        stops = [RETURNED] if self.lowers_returns and _has(node.body, ast.Return) else []
        stops += [broke] if _jumps(node.body, ast.Break) else []
        start = [_assign(broke, False)] if broke in stops else []
        first = [_assign(skipped, False)] if _jumps(node.body, ast.Continue) else []
        last = [ast.Delete([ast.Name(skipped, ast.Del())])] if first else []
        self.loop_flags.append((broke, skipped))
        body = [*first, *self._block(node.body), *last]
        self.loop_flags.pop()
        if isinstance(node, ast.For):
            definition, step = self._define([ast.Assign([node.target], _load(".item")), *body], ".item")
            loop = [definition, ast.Expr(_hook("iterate", node.iter, step, _thunk(_any_of(stops))))]
        else:
            (condition, test), (definition, step) = self._define([ast.Return(node.test)]), self._define(body)
            loop = [condition, definition, ast.Expr(_hook("repeat", test, step, _thunk(_any_of(stops))))]
        return [*start, *loop, *(self._branch(_any_of(stops), [], node.orelse) if node.orelse else [])]
