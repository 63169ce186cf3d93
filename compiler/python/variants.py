"""One compilation of a function as one flat Python function: its guards, its program, and its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kcompile.api import Compiled
from kcompile.errors import CompileError, message
from kcompile.options import Options
from kcompile.python.capture import Captured, capture
from kcompile.python.forks import KNOWN, Fork, Read, knowing
from kcompile.python.history import History, number_key
from kcompile.python.inputs import Lifted
from kcompile.specs import Spec
from kcompile.trace import private
from kcompile.trace.devices import Target
from kcompile.trace.executables import Executable
from kcompile.trace.generated import tuple_of
from kcompile.trace.graph import leaves
from kcompile.trace.intercept import LOCK
from kcompile.trace.overlap import overlapping, overlaps_itself
from kcompile.trace.recorder import current
from kcompile.trace.stages import Stage
from kcompile.trace.symbols import Printer

__all__ = ["LOCK", "compile_variant", "executables_of", "is_being_traced"]

Function = Callable[..., Any]


def is_being_traced() -> bool:
    return current() is not None


def compile_variant(compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    """A function of `(args, kwargs, MISS)`. It returns `MISS`, having done nothing, unless the guards hold."""
    if private.forward_ad_level() >= 0:
        raise CompileError(message("forward-mode differentiation cannot pass through a compiled function"))
    tree = capture(compiled.__wrapped__, args, kwargs, compiled.history, Target(compiled.options))
    return _variant(tree, compiled, len(kwargs.get(KNOWN, ())))


def _variant(tree: Captured | Fork | Read, compiled: Compiled, reads: int) -> Function:
    if isinstance(tree, Captured):
        return _build(tree)
    test = _build(tree.test)
    if isinstance(tree, Fork):
        then, otherwise = (_variant(arm, compiled, reads) for arm in (tree.then, tree.otherwise))

        def fork(args: tuple[Any, ...], kwargs: dict[str, Any], miss: Any) -> Any:
            holds = test(args, kwargs, miss)
            return miss if holds is miss else (then if holds else otherwise)(args, kwargs, miss)

        return fork
    rest, places = compiled.continuation(), tree.places
    for path in (f"{KNOWN}[{reads}][1][{position}]" for position in range(len(places))):
        rest.history.presume(number_key(path, int), path)

    def read(args: tuple[Any, ...], kwargs: dict[str, Any], miss: Any) -> Any:
        numbers = test(args, kwargs, miss)
        return miss if numbers is miss else rest(*args, **knowing(places, kwargs, numbers))

    return read


def executables_of(
    function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> Iterator[Executable]:
    """The forward programs of a call, each followed by its backward program if it has one."""
    stands_in = all(
        item.device is None if isinstance(item, Spec) else getattr(item, "is_cpu", True)
        for item in leaves((args, kwargs))
    )
    pending = [capture(function, args, kwargs, History(), Target(options, stands_in))]
    is_forked = isinstance(pending[0], Fork)
    while pending:
        tree = pending.pop()
        stage = (tree if isinstance(tree, Captured) else tree.test).stage
        yield stage.forward
        if stage.is_differentiable:
            yield stage.backward(stage.on_tape_mask, (None,) * sum(stage.on_tape_mask))[0]
        if isinstance(tree, Fork):
            pending += [tree.otherwise, tree.then]
        elif isinstance(tree, Read):
            if is_forked or not all(_is_at_hand(item, stage) for item in tree.test.inputs.lifted):
                raise tree.refusal
            numbers = _build(tree.test)(args, kwargs, None)
            yield from executables_of(function, args, knowing(tree.places, kwargs, numbers), options)


def _is_at_hand(item: Lifted, stage: Stage) -> bool:
    return item.real is not None and item.real.device == stage.placement.real(item.entry.value.meta.device)


def _autocast_state() -> list[Any]:
    return [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]


def _build(captured: Captured) -> Function:
    inputs, source = captured.inputs, captured.inputs.watch.source
    if any(item.real is None for item in inputs.lifted):
        raise CompileError(message("a spec has no data to run on", details=["Specs are for emit and explain."]))
    if not inputs.is_transformed:
        _ = captured.stage.forward.run  # decompositions can add guards
    captured.stage.assumed = inputs.recorder.symbols.conditions()
    tensor_guards = list(inputs.guards())
    guards = [*_state_guards(captured), *source.lines, *tensor_guards, *_later_guards(captured)]
    # A lookup that fails, or arithmetic that is out of its domain, also means that this is not the call compiled.
    checked = ["try:", *(f"    {line}" for line in guards), "except Exception:", "    return MISS"]
    return source.function("args, kwargs, MISS", [*checked, *_run(captured), *captured.after])


def _state_guards(captured: Captured) -> Iterator[str]:
    constant = captured.inputs.watch.source.constant
    flags = [torch.is_grad_enabled, torch.get_default_dtype, private.deterministic, private.transforms_active]
    for read in flags:
        yield f"if {constant(read)}() is not {constant(read())}: return MISS"
    optional = ((private.any_autocast, _autocast_state), (private.function_modes, _default_device))
    for is_on, read in optional:
        check = f"{constant(read)}() != {constant(read())}" if is_on() else f"{constant(is_on)}()"
        yield f"if {check}: return MISS"
    yield f"if {constant(torch.autograd.forward_ad)}._current_level >= 0: return MISS"


def _default_device() -> Any:
    """Within a trace it is None, which no guard expects: a compiled function called there is traced with the rest."""
    return None if current() else torch.get_default_device()


def _later_guards(captured: Captured) -> Iterator[str]:
    inputs, results = captured.inputs, captured.results
    constant, symbols = inputs.watch.source.constant, inputs.recorder.symbols
    for condition in captured.stage.assumed:
        yield f"if not ({Printer(symbols).doprint(condition)}): return MISS"
    for item in inputs.lifted if inputs.watch.uses("is_leaf", "grad_fn") else results.written:
        if item.required_grad and item.real is not None:
            yield f"if {item.place.expression}.is_leaf is not {item.real.is_leaf}: return MISS"
    for item in results.written:
        if item.entry.value.meta.memory_order() is None:
            yield f"if {constant(overlaps_itself)}({item.place.expression}): return MISS"
    if results.written and len(inputs.lifted) > 1:
        written = frozenset(position for position, item in enumerate(inputs.lifted) if item in results.written)
        tensors = tuple_of(item.place.expression for item in inputs.lifted)
        yield f"if {constant(overlapping)}({tensors}, {constant(written)}): return MISS"


def _run(captured: Captured) -> Iterator[str]:
    inputs, results, stage = captured.inputs, captured.results, captured.stage
    constant = inputs.watch.source.constant
    arguments = []
    for item in inputs.lifted:
        if item.entry.leaf.requires_grad and item.entry.leaf.is_leaf and not item.required_grad:
            yield f"{item.place.expression}.requires_grad_()"
        is_copied = item in results.copied  # backward may need what it held
        arguments.append(f"{constant(_copy)}({item.place.expression})" if is_copied else item.place.expression)
    contexts = [f"{constant(private.without_autocast)}()"] if private.any_autocast() else []
    if captured.is_test and any(node.is_random for node in stage.forward.graph.nodes):
        gpus = [device for device in [stage.placement.real(stage.placement.device)] if device.type == "cuda"]
        contexts.append(f"torch.random.fork_rng({constant(gpus)})")  # the path draws the same numbers again
    if inputs.is_transformed:
        run = stage.under_transforms
    elif stage.is_differentiable:
        run = stage.on_tape
        contexts += [] if torch.is_grad_enabled() else ["torch.enable_grad()"]
    else:
        run = stage.forward.run
        if torch.is_grad_enabled() and any(item.entry.leaf.requires_grad for item in inputs.lifted):
            contexts.append("torch.no_grad()")
    call = f"{constant(run)}({', '.join([*arguments, *map(str, captured.symbols)])})"
    outputs = [f"o{position}" for position in range(len(results.outputs))]
    statement = f"{tuple_of(outputs)} = {call}"
    yield f"with {', '.join(contexts)}: {statement}" if contexts else statement
    if not stage.is_differentiable and not inputs.is_transformed:
        # These have a history that ends at a leaf made inside the function.
        needs_grad = [getattr(item, "requires_grad", False) for item in results.outputs]
        yield from (f"{name}.requires_grad_()" for name, needs in zip(outputs, needs_grad, strict=True) if needs)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        if private.is_transformed(tensor):
            return tensor.clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
