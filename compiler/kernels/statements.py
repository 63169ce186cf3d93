"""Interprets Python functions over scalars: assignments, branches, loops, calls and early exits.

A short constant loop is unrolled. Any other becomes a `While` node, which carries the variables that its body
changes. Which those are, and their types, is found by interpreting the body until the answer stops changing.
"""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

from kcompile.dialects.types import DType
from kcompile.errors import Line
from kcompile.kernels import liveness, paths, values
from kcompile.kernels.expressions import Evaluator, admitted
from kcompile.kernels.iterables import Range
from kcompile.kernels.paths import NOTHING, Conflict, Key, Local, Path, Unset, all_joined
from kcompile.kernels.source import Definition, definition_of
from kcompile.kernels.tracing import Lifted, watched
from kcompile.kernels.values import Construct, Refusal, Scalar, truth
from kcompile.nests import build
from kcompile.nests.scalars import FALSE, TRUE, Carried, Node

_DEEPEST_CALL = 32
# How many copies of a statement the constant loops around it may unroll into.
_MOST_COPIES = 16

EFFECTS = Local(0, "effects")
_RUNNING, _RETURNED = Local(0, "running"), Local(0, "returned")


@dataclass(eq=False)
class Frame:
    """One call. That of an `Inner` has the function and the code of the frame that it was defined in, `outer`."""

    function: FunctionType
    code: CodeType
    definition: Definition
    outer: Frame | None = None
    returns: list[Path] = field(default_factory=list)

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", "<lambda>")


@dataclass(frozen=True)
class Inner(Construct):
    """A function that scalar code defines."""

    DESCRIPTION = "a function"

    definition: Definition
    signature: inspect.Signature
    outer: Frame


@dataclass
class Exits:
    """The paths that leave one iteration of a loop early."""

    breaks: list[Path] = field(default_factory=list)
    continues: list[Path] = field(default_factory=list)
    returns: list[Path] = field(default_factory=list)


class Carrier:
    """How a loop holds its variables from one iteration to the next: here, in a `While` node."""

    IS_NODE = True
    is_open = False
    """Whether the loop may never end."""

    def begin(self) -> None:
        """Starts another trial of the body."""
        self.carried: list[Carried] = []

    def placeholder(self, dtype: DType) -> Node:
        self.carried.append(Carried.new(dtype))
        return self.carried[-1]

    def inside(self, running: Node) -> Node:
        """The condition under which the body runs."""
        return running

    def finals(self, starts: list[Node], nexts: list[Node]) -> list[Node]:
        """The values after the loop, which runs while the first of them holds."""
        return build.repeat(self.carried, starts, self.carried[0], nexts, self.is_open)


class Interpreter(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.frames: list[Frame] = []
        self.loops: list[Exits] = []
        self.copies = 1
        self.sequential = 0
        """How many `While` loops are around the present statement."""

    def line(self, node: ast.AST) -> Line | None:
        return Line(self.frames[-1].code.co_filename, getattr(node, "lineno", 0))

    def local(self, name: str) -> Local:
        return Local(len(self.frames), name)

    def lookup(self, name: str) -> Any:
        frame, key = self.frames[-1], self.local(name)
        while frame.outer and key not in self.path.variables:
            frame = frame.outer
            key = Local(self.frames.index(frame) + 1, name)
        function, code = frame.function, frame.code
        if key in self.path.variables or name in (*code.co_varnames, *code.co_cellvars):
            value = self.path[key]
            if value is NOTHING:
                raise Refusal(f"{name} has no value here", "Set it before the loop or the branch.")
            if isinstance(value, Conflict):
                self.conflicted(name)
                raise Refusal(
                    f"{name} {value.reason}",
                    "Only numbers, and tuples of them, can differ. In place of swapping tensors, copy their elements.",
                )
            self.require(~truth(self.path[Unset(key)]), "value", f"{name} is read before it is set")
            return value
        if name in code.co_freevars and function.__closure__:
            return admitted(function.__closure__[function.__code__.co_freevars.index(name)].cell_contents)
        for namespace in (function.__globals__, vars(builtins)):
            if name in namespace:
                return admitted(namespace[name])
        raise Refusal(f"{name} is not defined")

    def held(self, name: str, value: Any) -> Any:
        """What a variable holds once this is assigned to it."""
        return value

    def conflicted(self, name: str) -> None:
        """Is told, before it is refused, of a variable whose values no select can choose between."""

    def checked(self, value: Node, holds: Node, error: str, text: str, *shown: Node) -> Node:
        if not self.sequential:
            return super().checked(value, holds, error, text, *shown)
        # A loop must stop at a failure, or it might never end.
        self.require(holds, error, text, *shown)
        return value

    # ---- functions

    def call_other(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Lifted):
            function = function.__wrapped__
        if isinstance(function, MethodType):
            function, args = function.__func__, [function.__self__, *args]
        if isinstance(function, Inner):
            outer, signature = function.outer, function.signature
            if outer not in self.frames:
                raise Refusal(f"this function is called after {outer.name}, which defines it, has returned")
            frame = Frame(outer.function, outer.code, function.definition, outer)
        elif isinstance(function, FunctionType):
            frame, signature = _frame_of(function), inspect.signature(function, follow_wrapped=False)
        else:
            return super().call_other(function, args, kwargs)
        if len(self.frames) >= _DEEPEST_CALL:
            raise Refusal(f"{frame.name} recurses more than {_DEEPEST_CALL} calls deep", "Write it as a loop.")
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Refusal(f"these arguments do not fit {frame.name}: {error}") from None
        bound.apply_defaults()
        return self._run(frame, bound.arguments)

    def visit_Lambda(self, node: Definition) -> Inner:
        given = node.args
        if given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg or getattr(node, "decorator_list", []):
            raise Refusal("an inner function has plain parameters, and no decorator", "Define it outside.")
        defaults = [inspect.Parameter.empty] * (len(given.args) - len(given.defaults)) + self.expanded(given.defaults)
        parameters = [
            inspect.Parameter(parameter.arg, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for parameter, default in zip(given.args, defaults, strict=True)
        ]
        return Inner(node, inspect.Signature(parameters), self.frames[-1])

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.path[self.local(node.name)] = self.visit_Lambda(node)

    def _run(self, frame: Frame, arguments: dict[str, Any]) -> Any:
        entered, definition = self.path.active, frame.definition
        self.frames.append(frame)
        try:
            with self.located(definition):
                for name, value in arguments.items():
                    self.path[self.local(name)] = self.held(name, admitted(value))
                if isinstance(definition, ast.Lambda):
                    self._leave(self.evaluate(definition.body))
                else:
                    self.block(definition.body)
                result = self._result(frame)
        finally:
            self.frames.pop()
        depth = len(self.frames)
        kept = {key: value for key, value in self.path.variables.items() if _depth(key) <= depth}
        self.path = Path(entered, kept)
        return result

    def _result(self, frame: Frame) -> Any:
        key = self.local("return")
        if any(path[key] is not None for path in frame.returns):
            self.require(FALSE, "value", f"{frame.name} reaches its end without returning a value")
        else:
            self._leave(None)
        self.path = all_joined(frame.returns)
        if isinstance(self.path[key], Conflict):
            self.conflicted("return")
            raise Refusal(f"the result of {frame.name} {self.path[key].reason}")
        return self.path[key]

    # ---- simple statements

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.path.active is FALSE:
                return
            self.evaluate(statement)

    def _exit_to(self, destination: list[Path]) -> None:
        destination.append(self.path)
        self.path = self.path.where(FALSE)

    def _leave(self, result: Any) -> None:
        self.path[self.local("return")] = self.held("return", result)
        self._exit_to(self.frames[-1].returns)

    def visit_Return(self, node: ast.Return) -> None:
        self._leave(node.value and self.evaluate(node.value))

    def visit_Break(self, node: ast.Break) -> None:
        self._exit_to(self.loops[-1].breaks)

    def visit_Continue(self, node: ast.Continue) -> None:
        self._exit_to(self.loops[-1].continues)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def visit_Assert(self, node: ast.Assert) -> None:
        self.require(truth(self.evaluate(node.test)), "assertion", _quoted(node.msg or node.test))

    def visit_Raise(self, node: ast.Raise) -> None:
        self.require(FALSE, "value", _quoted(node.exc or node))
        self.path = self.path.where(FALSE)

    def visit_If(self, node: ast.If) -> None:
        self.branch(truth(self.evaluate(node.test)), lambda: self.block(node.body), lambda: self.block(node.orelse))

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        current = self.evaluate(node.target)
        self.assign(node.target, values.operate(self, type(node.op), current, self.evaluate(node.value)))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.path[self.local(target.id)] = self.held(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self.items(value)
            if len(items) != len(target.elts):
                raise Refusal(f"cannot unpack {len(items)} values into {len(target.elts)} names")
            for inner, item in zip(target.elts, items, strict=True):
                self.assign(inner, item)
        else:
            raise Refusal("only local variables, and the elements of a kernel's tensors, can be assigned to")

    def visit_GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp) -> tuple[Any, ...]:
        found = []
        names = [name.id for loop in node.generators for name in ast.walk(loop.target) if isinstance(name, ast.Name)]
        own = [key for name in names for key in (self.local(name), Unset(self.local(name)))]
        shadowed = {key: self.path.variables[key] for key in own if key in self.path.variables}

        def generate(loops: list[ast.comprehension]) -> None:
            if not loops:
                found.append(self.evaluate(node.elt))
                return
            for item in self.items(self.evaluate(loops[0].iter)):
                self.assign(loops[0].target, item)
                conditions = [truth(self.evaluate(test)) for test in loops[0].ifs]
                if not set(conditions) <= {TRUE, FALSE}:
                    raise Refusal("the condition of a comprehension must be constant", "Use `a if condition else b`.")
                if FALSE not in conditions:
                    generate(loops[1:])

        generate(node.generators)
        self.path.variables = {key: value for key, value in self.path.variables.items() if key not in own} | shadowed
        return tuple(found)

    visit_ListComp = visit_GeneratorExp

    # ---- loops

    def visit_For(self, node: ast.For) -> None:
        if node.orelse:
            return self._with_else(node)
        iterable = self.iterated(self.evaluate(node.iter))
        if isinstance(iterable, Range) and not self.unrolls(iterable):
            self.range_loop(node, iterable)
        else:
            self.unrolled_loop(node, iterable)

    def _with_else(self, node: ast.For | ast.While) -> None:
        """Runs the bare loop, whose breaks set a flag, and then a branch on that."""
        bare, flag = copy.copy(node), self._break_flag(node)
        bare.orelse, bare.end_lineno = [], node.body[-1].end_lineno
        self.path[flag] = False
        self.evaluate(bare)
        if self.path.active is not FALSE:
            self.branch(truth(self.path.variables.pop(flag)), lambda: None, lambda: self.block(node.orelse))

    def _break_flag(self, loop: ast.stmt) -> Local:
        return self.local(f"break at {loop.lineno}")

    def unrolls(self, steps: Range) -> bool:
        return steps.known is not None and self.copies * len(steps.known) <= _MOST_COPIES

    def unrolled_loop(self, node: ast.For, iterable: Any) -> None:
        # A tensor's element is read only when its turn comes.
        items, item = (
            (iterable.known or (), iterable.item) if isinstance(iterable, Range) else (self.items(iterable), None)
        )
        entered, copies, breaks, has_returns = self.path.active, self.copies, [], False
        self.copies *= len(items)
        for step in items:
            self.assign(node.target, item(step) if item else step)
            exits = self.iteration(node, lambda: self.block(node.body))
            breaks += exits.breaks
            self.frames[-1].returns += exits.returns
            has_returns |= bool(exits.returns)
        self.copies = copies
        self.path = all_joined([*breaks, self.path])
        if not has_returns and self.path.active is not FALSE:
            self.path.active = entered

    def iteration(self, loop: ast.stmt, body: Callable[[], None]) -> Exits:
        """Runs a loop's body once, up to where the next iteration would start."""
        exits, frame, entered = Exits(), self.frames[-1], self.path.active
        outer, frame.returns = frame.returns, exits.returns
        self.loops.append(exits)
        try:
            body()
        finally:
            self.loops.pop()
            frame.returns = outer
        for path in exits.breaks:
            if self._break_flag(loop) in path.variables:
                path[self._break_flag(loop)] = True
        self.path = all_joined([*exits.continues, self.path])
        if not exits.breaks and not exits.returns and self.path.active is not FALSE:
            self.path.active = entered
        return exits

    def range_loop(self, node: ast.For, steps: Range, carrier: Carrier | None = None) -> None:
        counter = self.local(f"counter at {node.lineno}")
        self.path[counter] = steps.start

        def test() -> Node:
            at, stop, step = (values.integer(item, "a limit") for item in (self.path[counter], steps.stop, steps.step))
            return build.select(step > 0, at < stop, at > stop)

        def body() -> None:
            self.assign(node.target, steps.item(self.path[counter]))
            self.path[counter] = values.operate(self, ast.Add, self.path[counter], steps.step)
            self.block(node.body)

        self.sequential_loop(node, test, body, carrier or Carrier())

    def visit_While(self, node: ast.While) -> None:
        if node.orelse:
            return self._with_else(node)
        self.while_loop(node, Carrier())

    def while_loop(self, node: ast.While, carrier: Carrier) -> None:
        carrier.is_open = True
        self.sequential_loop(node, lambda: truth(self.evaluate(node.test)), lambda: self.block(node.body), carrier)

    def sequential_loop(
        self, node: ast.For | ast.While, test: Callable[[], Node], body: Callable[[], None], carrier: Carrier
    ) -> None:
        running = test() & self.path.active & self.effects
        if running is FALSE:
            return
        entry, result = self.path, self.local("return")
        start = entry.where(TRUE)
        start.variables |= {_RUNNING: Scalar(running), _RETURNED: False, EFFECTS: Scalar(self.effects), result: NOTHING}
        for key in map(self.local, self.read_after(node)):
            if key not in start.variables:
                start.variables |= {key: NOTHING, Unset(key): True}

        def trial() -> Path:
            self.path.active = carrier.inside(truth(self.path[_RUNNING]))
            self.effects = truth(self.path[EFFECTS])
            self.sequential += carrier.IS_NODE
            try:
                exits = self.iteration(node, body)
                goes_on = FALSE if self.path.active is FALSE else test() & self.path.active & self.effects
            finally:
                self.sequential -= carrier.IS_NODE
            for path in exits.returns:
                path[_RETURNED] = True
            end = all_joined([*exits.returns, *exits.breaks, self.path])
            end.variables |= {_RUNNING: Scalar(goes_on), EFFECTS: Scalar(self.effects)}
            return end

        carried, end = self.settle(start, {_RUNNING: start[_RUNNING]}, carrier, trial)
        starts, nexts = (
            [node for key, value in carried.items() for node in paths.nodes_like(path[key], value)]
            for path in (start, end)
        )
        finals = iter(carrier.finals(starts, nexts))
        start.variables |= {key: paths.with_nodes(value, lambda _: next(finals)) for key, value in carried.items()}
        self._resume(start, entry)

    def settle(
        self, start: Path, changing: dict[Key, Any], carrier: Carrier, trial: Callable[[], Path]
    ) -> tuple[dict[Key, Any], Path]:
        """The placeholders of what a loop's body changes, and the variables at the end of an iteration."""
        while True:
            carrier.begin()
            carried = {
                key: paths.with_nodes(value, lambda old: carrier.placeholder(old.dtype))
                for key, value in changing.items()
            }
            inside = Path(start.active, start.variables | carried)
            self.path = inside.where(TRUE)
            end = trial()
            grown = dict(changing)
            for key in end.variables | start.variables:
                if (key in start.variables or key.OUTLIVES_LOOPS) and not paths.same(end[key], inside[key]):
                    grown[key] = paths.either(TRUE, changing.get(key, start[key]), end[key])
            if [*map(paths.kinds, grown.values())] == [*map(paths.kinds, changing.values())]:
                return carried, end
            changing = grown

    def _resume(self, after: Path, entry: Path) -> None:
        """Goes on after a loop, except on the paths that returned from inside it."""
        self.effects, returned = truth(after[EFFECTS]), truth(after[_RETURNED])
        # A loop around this one has its own state under the same keys.
        for key in (_RETURNED, _RUNNING, EFFECTS):
            after.variables[key] = entry.variables.get(key, False)
        if returned is not FALSE:
            self.frames[-1].returns.append(after.where(returned))
        self.path = after.where(~returned)
        self.path[self.local("return")] = NOTHING

    def read_after(self, loop: ast.stmt) -> list[str]:
        return liveness.read_after(loop, self.frames[-1].definition)


def _frame_of(function: FunctionType) -> Frame:
    code = watched(function)
    found = definition_of(code, function.__globals__)
    if found is None:
        raise Refusal(
            f"the source of {function.__name__} cannot be found, or has changed since it was imported",
            "Define it in a file or a notebook cell.",
        )
    return Frame(function, code, found)


def _depth(key: Key) -> int:
    key = key.local if isinstance(key, Unset) else key
    return key.depth if isinstance(key, Local) else 0


def _quoted(node: ast.AST) -> str:
    """A user's words or code as the message of a check, in which braces are special."""
    text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)
    return text.replace("{", "{{").replace("}", "}}")
