"""One traced segment as one flat Python function: its guards, its program, and its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, message
from kcompile.python.capture import Captured
from kcompile.python.eager_regions import Raised
from kcompile.python.guards import tuple_of
from kcompile.trace import private
from kcompile.trace.overlap import overlapping, overlaps_itself
from kcompile.trace.recorder import current
from kcompile.trace.symbols import Printer

Entry = Callable[..., Any]


def entry_of(captured: Captured, finish: Callable[[Any], Any] | None, on_error: Callable[[], None]) -> Entry:
    """A function of `(args, kwargs, MISS)`, which gives `MISS` unless the guards hold.

    `finish` takes over where the segment stops for a region. If an op fails that stands in a `try`, the entry undoes
    its writes, calls `on_error` and gives `MISS`, so that a more careful variant can take the call.
    """
    inputs, stage, guards = captured.inputs, captured.stage, captured.inputs.guards
    if any(item.real is None for item in inputs.lifted):
        raise CompileError(message("a spec has no data to run on", details=["Specs are for emit and explain."]))
    if stage is not None and not inputs.is_transformed:
        _ = stage.forward.run  # decompositions can add guards
    conditions = inputs.recorder.symbols.conditions()
    _guard_modes(captured)
    inputs.guard(stage.forward.graph if stage else None)
    for condition in conditions:
        reason = f"a size or a number changed, so that {inputs.spelled(condition)} no longer holds"
        guards.expect(Printer(inputs.recorder.symbols).doprint(condition), reason, captured.guard_lines.get(condition))
    _guard_writes(captured)
    lines = [
        f"{item.place.expression}.requires_grad_()"
        for item in inputs.lifted
        if item.entry.leaf.requires_grad and item.entry.leaf.is_leaf and not item.required_grad
    ]
    if stage is not None:
        stage.assumed = conditions
        run = list(_run(captured))
        if captured.has_tried:
            tensors = tuple_of(item.place.expression for item in captured.results.written)
            lines.append(f"undo = {guards.constant(undoer)}({tensors}, {guards.constant(random_devices(captured))})")
            run = [
                "try:",
                *(f"    {line}" for line in run),
                f"except Exception: return undo() or {guards.constant(on_error)}() or MISS",
            ]
        lines += run
    result = f"{guards.constant(finish)}({captured.result})" if captured.site and finish else captured.result
    if captured.error and not finish:
        result = f"{guards.constant(Raised)}({result})"
    return guards.function([*lines, *captured.after, f"{'raise' if captured.error and finish else 'return'} {result}"])


def random_devices(captured: Captured) -> list[torch.device]:
    """Those whose generators the program draws from."""
    if captured.stage is None or not any(node.is_random for node in captured.stage.forward.graph.nodes):
        return []
    return [torch.device("cpu"), captured.stage.placement.real(captured.stage.placement.device)]


def undoer(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> Callable[[], None]:
    """A function that gives the tensors, and the devices' generators, the state that they have now."""
    copies = [tensor.detach().clone() for tensor in tensors]
    libraries: list[tuple[Any, Any]] = [
        (torch, ()) if item.type == "cpu" else (torch.cuda, (item,)) for item in devices
    ]
    states = [library.get_rng_state(*device) for library, device in libraries]

    def undo() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        for (library, device), state in zip(libraries, states, strict=True):
            library.set_rng_state(state, *device)

    return undo


def _autocast_state() -> list[Any]:
    return [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]


def _default_device() -> Any:
    """Within a trace or a mode of the caller's it is None, which no guard expects."""
    return None if current() or private.foreign_modes() else torch.get_default_device()


def _guard_modes(captured: Captured) -> None:
    guards, constant = captured.inputs.guards, captured.inputs.guards.constant
    flags: dict[str, Callable[[], Any]] = {
        "grad mode": torch.is_grad_enabled,
        "the default dtype": torch.get_default_dtype,
        "deterministic mode": private.deterministic,
        "being under vmap or grad": private.transforms_active,
    }
    for name, read in flags.items():
        guards.expect(f"{constant(read)}() is {constant(read())}", f"{name} changed")
    optional = {
        "autocast": (private.any_autocast, _autocast_state),
        "the default device": (private.function_modes, _default_device),
    }
    for name, (is_on, read) in optional.items():
        guards.expect(
            f"{constant(read)}() == {constant(read())}" if is_on() else f"not {constant(is_on)}()", f"{name} changed"
        )
    is_observed = f"{constant(private.dispatch_modes)}() or {constant(private.is_jit_tracing)}()"
    guards.expect(f"not ({is_observed} or {constant(torch.autograd.forward_ad)}._current_level >= 0)", "a mode is on")


def _guard_writes(captured: Captured) -> None:
    inputs, written = captured.inputs, captured.results.written
    guards, constant = inputs.guards, inputs.guards.constant
    for item in written:
        variable, path = item.place.expression, item.place.path
        if item.required_grad and item.real is not None:
            guards.expect(f"{variable}.is_leaf is {item.real.is_leaf}", f"{path}.is_leaf changed")
        if item.entry.value.meta.memory_order() is None:
            guards.expect(f"not {constant(overlaps_itself)}({variable})", f"{path} overlaps itself")
    if written and len(inputs.lifted) > 1:
        positions = frozenset(position for position, item in enumerate(inputs.lifted) if item in written)
        tensors = tuple_of(item.place.expression for item in inputs.lifted)
        guards.expect(
            f"not {constant(overlapping)}({tensors}, {constant(positions)})",
            "an input that is written to overlaps another",
        )


def _run(captured: Captured) -> Iterator[str]:
    inputs, results, stage = captured.inputs, captured.results, captured.stage
    assert stage is not None
    constant = inputs.guards.constant
    # The backward pass may need what an input held before the call overwrote it.
    arguments = [
        f"{constant(_copy)}({item.place.expression})" if item in results.copied else item.place.expression
        for item in inputs.lifted
    ]
    contexts = [f"{constant(private.without_autocast)}()"] if private.any_autocast() else []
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


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        if private.is_transformed(tensor):
            return tensor.clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
