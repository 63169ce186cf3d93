"""From a function and its arguments to what an export holds: an interface, outlines, and an object file."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from xdsl.ir import Block, SSAValue

from kcompile import progress
from kcompile.backends.cpu.exporting import ExportBackend
from kcompile.dialects import host, sizes
from kcompile.dialects.types import type_of
from kcompile.errors import CompileError, DeviceError, Line, message
from kcompile.exports import header, outlines
from kcompile.exports.arguments import Arguments
from kcompile.exports.flattening import flattened
from kcompile.exports.outlines import Outline
from kcompile.host.interface import Interface, Parameter
from kcompile.options import OptionError, Options
from kcompile.passes import pipeline
from kcompile.python.capture import Captured, Request, capture, name_of, positional_names
from kcompile.python.guards import Origin, same
from kcompile.python.history import History
from kcompile.python.session import Why
from kcompile.python.stand_ins import Quote
from kcompile.python.world import Shadow
from kcompile.runtime.loading import names_of
from kcompile.trace import private
from kcompile.trace.devices import Target
from kcompile.trace.emitter import Emitter
from kcompile.trace.executables import Executable
from kcompile.trace.graph import Graph
from kcompile.trace.intercept import LOCK
from kcompile.trace.overlap import span
from kcompile.trace.symbols import Printer
from kcompile.trees import mapped

_NEEDS_PYTHON = {
    Why.VALUE: "Python needs a number here that comes from a tensor's data",
    Why.TEST: "the arms of this test on data cannot be merged",
}
_ADVICE = {
    Why.VALUE: "Keep it in a tensor, and index with it or use torch.where.",
    Why.TEST: "Let each variable have one type on both arms, and each tensor one dtype and number of dimensions.",
}


@dataclass(frozen=True)
class Exported:
    interface: Interface
    arguments: list[list[Any]]  # the name and the outline of each
    result: Outline
    conditions: list[str]  # on the sizes, for people to read
    errors: dict[str, tuple[str, ...]]  # as in a `Program`
    code: bytes


def exported(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    typical: Mapping[str, int],
    is_dynamic: bool,
    name: str,
    backend: ExportBackend,
) -> Exported:
    names = positional_names(function, len(args))
    if twice := kwargs.keys() & names:
        raise TypeError(f"{name_of(function)} is given {twice.pop()} twice")
    arguments = Arguments({**dict(zip(names, args, strict=True)), **kwargs}, is_dynamic)
    for size, value in typical.items():
        if size not in arguments.named or type(value) is not int or value < 2:
            details = [f"The specs name {', '.join(sorted(map(str, arguments.named))) or 'no size'}."]
            raise OptionError(
                message(f"sizes maps names in specs to 2 or more, not {size!r} to {value!r}", None, details)
            )
    history, flat, values = History(), flattened(function), arguments.values
    history.typical = {**typical, **arguments.typical}
    kind = inspect.Parameter.POSITIONAL_ONLY
    vars(flat)["__signature__"] = inspect.Signature([inspect.Parameter(x, kind) for x in names if x.isidentifier()])
    given = tuple(values[key] for key in names), {key: values[key] for key in kwargs}
    target = Target(Options("cpu"), has_library=False)
    with LOCK, progress.compilation(name_of(function), "an export"):
        captured = capture(Request(name_of(function), flat, *given, history, target, is_rehearsal=True))
        _check_whole(captured, arguments)
        with private.without_modes(), pipeline.compiling(), progress.stage("generating code"):
            return _Lowering(captured, arguments, backend).run(name)


def _refusal(what: str, line: Line | None = None, *details: str) -> CompileError:
    return CompileError(message(f"{what}, so it cannot be exported", line, details))


def _check_whole(captured: Captured, arguments: Arguments) -> None:
    """An export is one program, and has no state."""
    if captured.error is not None:
        raise captured.error
    if captured.site is not None:
        region = captured.site.region
        what = _NEEDS_PYTHON.get(region.why) or f"{region.name} runs in eager"
        raise _refusal(what, region.line, *filter(None, [region.reason, _ADVICE.get(region.why)]))
    advice = "An export keeps no state. Call `.eval()` on a module, or make the state an argument and a result."
    for item in captured.inputs.lifted:
        if item.real is not None and not item.real.is_cpu:
            raise DeviceError(message(f"{item.place.path} is on {item.real.device}, and an export runs on the CPU"))
        if item.real is not None and item.place.origin is Origin.ARGUMENT:  # It would be taken for a weight.
            raise _refusal(f"{item.place.path} is in no tuple, list, dict or `__dict__` of the arguments")
        if item.spec is None and (item in captured.results.written or item in captured.results.copied):
            raise _refusal(f"the function writes to {_as_self(item.place.path)}", None, advice)
        if item in captured.results.copied:
            what = f"the function overwrites {item.place.path} with values that need a gradient"
            raise _refusal(what, None, "Export it under `torch.no_grad()`, or return the new values.")
    own = arguments.containers()
    for shadow in captured.inputs.world.written:
        if isinstance(shadow, Shadow) and id(shadow.object) not in own:
            for key in shadow.stores.keys() & shadow.reads.keys():
                if _is_carried(shadow.reads[key], shadow.stores[key]):
                    raise _refusal(
                        f"the function reads {_as_self(shadow.path_of(key))} and then changes it", None, advice
                    )
    if captured.stage is None:
        raise _refusal("the function returns no tensor and writes to none")


def _as_self(path: str) -> str:
    """The trace finds a module through the variable of `flattened`."""
    return re.sub(r"^function(\.__self__)?\b", "self", path)


def _is_carried(before: Any, after: Any) -> bool:
    """Whether the next call would compute something else. A cache of Python's own objects does not count."""
    if before is after or not isinstance(after, torch.Tensor | int | float | torch.SymInt | torch.SymFloat):
        return False
    return isinstance(after, torch.Tensor | torch.SymInt | torch.SymFloat) or not same(before, after)


class _Lowering:
    def __init__(self, captured: Captured, arguments: Arguments, backend: ExportBackend) -> None:
        self.captured, self.arguments, self.backend = captured, arguments, backend
        self.symbols, self.executable = captured.inputs.recorder.symbols, _executable(captured, backend)
        self.imported = self.executable.imported()
        self.sizes = self.free_sizes()
        self.guards, self.conditions = self.guard_function()
        self.function = self.executable.compiled(self.imported).host_function
        self.names = header.Names(self.sizes.values())

    def run(self, name: str) -> Exported:
        world, values = self.captured.inputs.world, self.arguments.values
        described = [[key, self.arguments.outline(value, key, world)] for key, value in values.items()]
        result = mapped(lambda item: item.value if type(item) is Quote else item, self.captured.returned[0])
        inputs, outputs = self.inputs(described), self.outputs(result)
        first = [size for item in inputs.values() for size in item.shape]
        in_order = tuple(sorted(self.sizes.values(), key=first.index))
        interface = Interface(name, in_order, tuple(inputs.values()), tuple(outputs))
        code = self.backend.object_file(interface, self.function, self.guards, self.others() | inputs)
        errors = {text: names_of(kind) for text, kind in self.imported.errors.items()}
        return Exported(interface, described, result, self.conditions, errors, code)

    def parameter(self, value: SSAValue, path: str, words: Iterable[str], **facts: bool) -> Parameter:
        known, type = set(map(sizes.Symbol, self.sizes.values())), type_of(value)
        shape = tuple(sizes.spell(size) if known.issuperset(sizes.symbols([size])) else None for size in type.shape)
        return Parameter(self.names.fresh(words), path, type.dtype.torch_name, shape, **facts)

    def inputs(self, described: list[list[Any]]) -> dict[SSAValue, Parameter]:
        pairs = zip(self.captured.inputs.lifted, self.function.body.block.args, strict=False)
        lifted = {id(item.spec): (item, value) for item, value in pairs if item.real is None}
        found: dict[SSAValue, Parameter] = {}
        for leaf, path, words in (leaf for key, part in described for leaf in outlines.leaves(part, key, (key,))):
            if "tensor" in leaf:
                item, value = lifted.pop(id(self.arguments.specs[leaf["tensor"]]))
                is_written = item in self.captured.results.written
                found[value] = self.parameter(
                    value, path, words, is_read=is_written or bool(value.uses), is_written=is_written
                )
        for item, _ in lifted.values():
            raise _refusal(f"{item.place.path} is a spec that is not among the arguments")
        return found

    def outputs(self, result: Outline) -> list[Parameter]:
        returned, found = host.yielded(self.function.body), list[Parameter]()
        for leaf, path, words in outlines.leaves(result, "result", ("result",)):
            if "unknown" in leaf:
                advice = "Return dense tensors and numbers, in tuples, lists or dicts."
                raise _refusal(f"{path} is a {leaf['unknown']}", None, advice)
            if "tensor" in leaf or "number" in leaf:
                found.append(self.parameter(returned[len(found)], path, words))
        return found

    def others(self) -> dict[SSAValue, Any]:
        """The arguments of the function that C does not pass: the bytes of weights, and the symbols of numbers."""
        args, inputs = self.function.body.block.args, self.executable.graph.inputs
        lifted = self.captured.inputs.lifted
        tensors = [*zip(args, (item.real for item in lifted), strict=False)]
        tensors += zip(args[len(inputs) :], self.imported.constants, strict=True)
        numbers = zip(args[len(lifted) :], inputs[len(lifted) :], strict=False)
        return {
            **{value: _bytes(tensor) for value, tensor in tensors if tensor is not None and value.uses},
            **{value: sizes.Symbol(self.sizes[number.node._expr]) for value, number in numbers},
        }

    def free_sizes(self) -> dict[Any, str]:
        """The symbols of the named sizes, without those that the trace has shown to follow from others."""
        symbols = self.symbols
        for symbol, name in symbols.names.items():
            if name in self.arguments.named and (value := symbols.replace(symbol)).is_number:
                lines = (line for test, line in self.captured.guard_lines.items() if test.free_symbols == {symbol})
                advice = f"If it is to be fixed, put the number in the spec in place of {name}."
                what = f"the size {name} is not free: the function holds it to the {value} that it was traced with"
                raise CompileError(message(what, next(reversed(list(lines)), None), [advice]))
        return {symbol: name for symbol, name in symbols.names.items() if symbol not in symbols.replacements}

    def guard_function(self) -> tuple[host.FuncOp, list[str]]:
        """A function that fails unless the sizes are as the trace has assumed, and its conditions as text."""
        symbols, block, texts = self.symbols, Block(), list[str]()
        emitter = Emitter(self.executable.recorder, self.executable.placement, block)
        for symbol in self.sizes:
            emitter.scalars.declare(symbol)
        values = {symbol: symbols.replace(symbol) for symbol in symbols.replacements}
        for original in symbols.conditions():
            condition = original.xreplace(values)
            if (
                not (roots := sorted(symbols.roots(condition), key=symbols.names.__getitem__))
                or condition is sympy.true
            ):
                continue
            if (text := self.spelled(condition)) not in texts:
                texts.append(text)
                emitter.line = self.captured.guard_lines.get(original)
                holds = emitter.condition(torch.SymBool(private.SymNode(condition, symbols, bool, None)))
                shown = [emitter.scalars.value(symbols.wrap(symbol), int) for symbol in roots]
                found = ", ".join(f"{symbols.names[symbol]} is {{{k}}}" for k, symbol in enumerate(roots))
                emitter.add(host.RequireOp(holds, "value", f"the export holds only where {text}, and {found}", shown))
        emitter.add(host.ReturnOp([]))
        return host.FuncOp("guards", block, [], {}), texts

    def spelled(self, condition: Any) -> str:
        if isinstance(condition, sympy.Rel) and condition.free_symbols <= self.sizes.keys():
            named = {symbol: sympy.Symbol(name) for symbol, name in self.sizes.items()}
            if all(side.is_polynomial() for side in condition.args):
                return f"{condition.lhs.xreplace(named)} {condition.rel_op} {condition.rhs.xreplace(named)}"
        return Printer(self.symbols, self.sizes.__getitem__).doprint(condition)


def _executable(captured: Captured, backend: ExportBackend) -> Executable:
    """The forward function, without what is only stored in Python's objects or saved for a backward pass."""
    assert captured.stage is not None
    whole, outputs = captured.stage.forward, list(map(id, captured.results.outputs))
    kept = [outputs.index(id(tensor)) for tensor in captured.returned[1]]
    finals = whole.graph.outputs[len(whole.results) :]
    graph = Graph(whole.graph.inputs, [*(whole.graph.outputs[k] for k in kept), *finals], whole.graph.effects)
    placement = replace(whole.placement, backend=backend)
    return replace(whole, graph=graph, results=[whole.results[k] for k in kept], placement=placement)


def _bytes(tensor: Any) -> memoryview:
    """From its first element to its last."""
    with private.eagerly():
        flat = tensor.detach().as_strided((span(tensor) if tensor.numel() else 0,), (1,)).resolve_conj().resolve_neg()
        return memoryview(flat.view(torch.uint8).numpy())
