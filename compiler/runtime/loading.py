"""From a `Program` to a function on tensors, with first-order gradients."""

from __future__ import annotations

import base64
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.parser import Parser

from kcompile import backend
from kcompile.errors import CompileError, Error, message
from kcompile.passes import pipeline
from kcompile.runtime import compilation, private
from kcompile.runtime.arguments import Checked, Run, conformed, picker
from kcompile.runtime.autograd import Step
from kcompile.runtime.program import Constant, Function, Layout, Mask, Node, Order, Program, Routing


def load(program: Program) -> Callable[..., Sequence[Any]]:
    """A function of the program's arguments, which it checks against the signature."""
    stored = _Stored(program)
    step, signature = Step(program.wiring, stored, checks_arguments=True), program.forward.signature
    written = picker(signature.written)

    def call(*arguments: Any) -> Sequence[Any]:
        if len(arguments) != len(signature.arguments):
            raise TypeError(f"the program takes {len(signature.arguments)} arguments, not {len(arguments)}")
        edges = {slot for node in program.wiring.nodes for slot in node.inputs}
        for at, (item, expected) in enumerate(zip(arguments, signature.arguments, strict=True)):
            if isinstance(item, Tensor) == isinstance(expected, str):
                raise TypeError(f"argument {at} must be a {'number' if isinstance(expected, str) else 'tensor'}")
            if at not in edges and isinstance(item, Tensor) and item.requires_grad and torch.is_grad_enabled():
                raise Error(message(f"argument {at} needs a gradient, and the program has none for it"))
        results = step.on_tape(*arguments)
        private.bump_versions(written(arguments))
        return results

    return call


class _Stored:
    """The functions of a step, with no tracer to derive any others."""

    def __init__(self, program: Program) -> None:
        self._program, target = program, program.target
        self._backend = backend.find(target.name, target.arch, target.checks)
        self._backend.check_available()
        self._forward = self._loaded(program.forward)

    def _loaded(self, function: Function) -> Run:
        with pipeline.compiling():
            module = Parser(pipeline.context(), function.ir).parse_module()
            module.verify()
        run = compilation.Compilation(module, self._backend, self._program.target.device).load()
        errors = {text: kind for text, names in function.errors.items() if (kind := first_defined(names))}
        run = completed(run, list(map(_tensor, function.constants)), function.signature.written, errors)
        return Checked(run, function.signature)

    def forward_function(self, checks_arguments: bool) -> Run:
        return self._forward

    def backward_function(self, node: Node, given: Mask, orders: tuple[Order | None, ...]) -> tuple[Run, Routing]:
        for item in self._program.backward:
            if (self._program.wiring.nodes[item.node], item.given) == (node, given):
                return self._loaded(item.function), item.routing
        raise _not_stored("a backward pass from only these of its results")

    def backward_step(self, node: Node, given: Mask, is_transformed: bool) -> tuple[Step, Routing]:
        raise _not_stored("higher derivatives, or a backward pass under torch.func")

    def batched_step(self, batched: Mask, size: int, randomness: str) -> Step:
        raise _not_stored("a form for vmap")


def _not_stored(what: str) -> CompileError:
    return CompileError(message(f"a program that was loaded does not hold {what}", details=["Compile the function."]))


def completed(
    run: Run, constants: Sequence[Tensor], written: Sequence[int], errors: Mapping[str, type[BaseException]]
) -> Run:
    """A host program as its signature describes it: with its constants, and with what goes with an error."""
    if not (constants or written or errors):
        return run
    overwritten = picker(written)

    def complete(*arguments: Any) -> tuple[Any, ...]:
        try:
            return run(*arguments, *constants)
        except BaseException as error:
            # Some of the writes may have happened, and autograd must not take the new values for the old.
            private.bump_versions(overwritten(arguments))
            kind = next((kind for text, kind in errors.items() if str(error).startswith(text)), None)
            if kind is None or not isinstance(error, Error):
                raise
            own = kind.__new__(kind)  # a `raise` in the user's code keeps its type
            own.args = error.args
            raise own from None

    return complete


def names_of(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__}:{base.__qualname__}" for base in kind.__mro__)


def first_defined(names: Sequence[str]) -> type[BaseException] | None:
    """Loading imports nothing: a class that this process lacks gives way to its nearest base."""
    for module, _, path in (name.partition(":") for name in names):
        kind = functools.reduce(
            lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)
        )
        if isinstance(kind, type) and issubclass(kind, BaseException):
            return kind
    return None


def constant_of(tensor: Tensor) -> Constant:
    shape, strides = (tuple(map(str, extents)) for extents in (tensor.shape, tensor.stride()))
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    data = base64.b64encode(flat.view(torch.uint8).numpy().tobytes()).decode()
    return Constant(Layout(str(tensor.dtype).removeprefix("torch."), str(tensor.device), shape, strides), data)


def _tensor(constant: Constant) -> Tensor:
    layout, data = constant.layout, bytearray(base64.b64decode(constant.data))
    shape, strides = (tuple(map(int, extents)) for extents in (layout.shape, layout.strides))
    dtype = getattr(torch, layout.dtype)
    flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
    return conformed(flat.view(shape).to(layout.device), layout, shape, strides)
