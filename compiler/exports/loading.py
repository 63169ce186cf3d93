"""`load`: an export as a function on tensors. It calls the object file as C does, and needs nothing of the tracer."""

from __future__ import annotations

import ast
import ctypes
import operator
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kcompile import failures
from kcompile.backends.cpu import machine, memory
from kcompile.dialects.sizes import FUNCTIONS
from kcompile.dialects.types import contiguous_strides
from kcompile.errors import BackendUnavailable, DeviceError, Error, message
from kcompile.exports import folders, outlines
from kcompile.exports.outlines import Mismatch
from kcompile.host.interface import MESSAGE_SIZE, Interface, Parameter, Status
from kcompile.runtime import arguments, private
from kcompile.runtime.loading import completed, first_defined
from kcompile.runtime.program import Layout

_ARITHMETIC = (ast.Expression, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Constant, ast.Load)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.USub)

_free = ctypes.CDLL(None).free
_free.argtypes, _free.restype = [ctypes.c_void_p], None


class WrongSize(Error, ValueError):
    """A tensor has sizes that the export does not take."""


_ERRORS: dict[str, type[Error]] = {
    **failures.CLASSES,
    **{"size": WrongSize, "argument": Error, "processor": BackendUnavailable},
}


def load(folder: str | os.PathLike[str]) -> Callable[..., Any]:
    """The function that was exported to this folder. It runs the folder's machine code: load only what you trust."""
    manifest, code = folders.read(Path(folder))
    wanted, present = manifest["processor"], machine.host()
    if _system(wanted["triple"]) != _system(present.triple):
        what = f"{folder} was exported for {wanted['triple']}, and this machine is {present.triple}"
        raise BackendUnavailable(message(what, details=["Export it again on such a machine."]))
    if not present.is_arm and (lacking := sorted(set(wanted["features"]) - present.features)):
        what = f"{folder} was exported for {wanted['cpu']}, and this processor lacks {', '.join(lacking)}"
        raise BackendUnavailable(message(what, details=["Export it with a lower cpu."]))
    return Loaded(manifest, code)


def _system(triple: str) -> tuple[str, str]:
    """The architecture and the operating system, without the vendor and the system's version."""
    architecture, _, system, *_ = (*triple.split("-"), "", "")
    return architecture, system.rstrip("0123456789.")


def _evaluator(shape: Sequence[str | None], sizes: Sequence[str]) -> Callable[..., tuple[Any, ...]]:
    """From the values of the sizes to a shape. A size may have any name, such as `in` or `max`."""
    names = {name: f"n{position}" for position, name in enumerate(sizes)}
    spelled = (re.sub(r"[A-Za-z_]\w*\b(?!\()", lambda name: names[name[0]], size) if size else "None" for size in shape)
    source = f"({''.join(f'{size}, ' for size in spelled)})"
    if not all(isinstance(node, _ARITHMETIC + _OPERATORS) for node in ast.walk(ast.parse(source, mode="eval"))):
        raise folders.NotAnExport(message(f"the manifest has {list(shape)} for a shape"))
    return eval(
        f"lambda {', '.join(names.values())}: {source}", {"__builtins__": {"min": min, "max": max}, **FUNCTIONS}
    )


class _NoGradient(torch.autograd.Function):
    """Where eager's results would need a gradient, a backward pass must not take it to be zero."""

    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *tensors: Tensor) -> Any:
        return run(*tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        advice = "Take the gradient inside the function, with `torch.autograd.grad`, and export that."
        raise Error(message("an export has no backward pass", details=[advice]))


class Loaded:
    def __init__(self, manifest: Mapping[str, Any], code: bytes) -> None:
        inputs, outputs = (tuple(Parameter(**item) for item in manifest[key]) for key in ("inputs", "outputs"))
        self._interface = interface = Interface(manifest["name"], tuple(manifest["sizes"]), inputs, outputs)
        self._arguments: dict[str, outlines.Outline] = dict(manifest["arguments"])
        self._result = outlines.builder(manifest["result"])
        self._places = [
            next((k, item.shape.index(size)) for k, item in enumerate(inputs) if size in item.shape)
            for size in interface.sizes
        ]
        self._written = [k for k, item in enumerate(inputs) if item.is_written]
        errors = {text: kind for text, names in manifest["errors"].items() if (kind := first_defined(names))}
        self._run = completed(_Native(interface, self._places, code), (), self._written, errors)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        names = list(self._arguments)
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            given = f"{len(args)} by position{''.join(f', {key}' for key in kwargs)}"
            raise Mismatch(f"{self._interface.name} takes the arguments ({', '.join(names)}), and is given {given}")
        found: dict[int, Tensor] = {}
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            outlines.match(self._arguments[name], value, name, found)
        tensors = [found[position] for position in range(len(found))]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            if on_tape := [k for k in self._written if tensors[k].requires_grad]:
                raise Error(message(f"{self._interface.inputs[on_tape[0]].path} is written to, and needs a gradient"))
            outputs = _NoGradient.apply(self._run, *tensors)
        else:
            outputs = self._run(*tensors)
        private.bump_versions([tensors[k] for k in self._written])
        return self._result(outputs)

    def __repr__(self) -> str:
        return f"<export {self._interface.name}({', '.join(self._arguments)})>"


class _Native:
    """From the input tensors to the output tensors."""

    def __init__(self, interface: Interface, places: Sequence[tuple[int, int]], code: bytes) -> None:
        self._interface, self._places = interface, places
        self._written = [item.name for item in interface.inputs if item.is_written]
        self._inputs, self._outputs = (
            [(item, getattr(torch, item.dtype), _evaluator(item.shape, interface.sizes)) for item in items]
            for items in (interface.inputs, interface.outputs)
        )
        library = machine.link([code], [interface.run, interface.release])
        pointers = len(self._inputs) + sum(1 + item.shape.count(None) for item in interface.outputs) + 1
        kinds = [*[ctypes.c_int64] * len(places), *[ctypes.c_void_p] * pointers]
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(library[interface.run])
        weakref.finalize(self, lambda: ctypes.CFUNCTYPE(None)(library[interface.release])()).atexit = False

    def __call__(self, *given: Tensor) -> tuple[Tensor, ...]:
        sizes = self._sizes(given)
        tensors = [self._dense(tensor, *expected, sizes) for tensor, expected in zip(given, self._inputs, strict=True)]
        if self._written and any(map(operator.is_not, tensors, given)):
            self._check_apart(given)
        pointers: list[Any] = [tensor.data_ptr() for tensor in tensors]
        outputs: list[Any] = []
        for item, dtype, shape_at in self._outputs:
            if item.is_allocated:
                outputs.append(cells := (ctypes.c_int64 * (1 + item.shape.count(None)))())
                pointers += [ctypes.addressof(cells) + 8 * k for k in range(len(cells))]
            else:
                # Sizes that break a condition can make one negative. The call then says which.
                outputs.append(_empty([max(size, 0) for size in shape_at(*sizes)], dtype))
                pointers.append(outputs[-1].data_ptr())
        torch.get_num_threads()  # On a new thread, this is when torch tells OpenMP how many to use.
        text = ctypes.create_string_buffer(MESSAGE_SIZE)
        if status := self._entry(*sizes, *pointers, text):
            raise _ERRORS[Status(status).name.lower()](text.value.decode(errors="replace"))
        for tensor, original, (item, _, _) in zip(tensors, given, self._inputs, strict=True):
            if item.is_written and tensor is not original:
                original.copy_(tensor)
        try:
            return tuple(
                _adopted(x, dtype, at(*sizes)) for x, (_, dtype, at) in zip(outputs, self._outputs, strict=True)
            )
        finally:
            for cells in outputs:
                if not isinstance(cells, Tensor):
                    _free(cells[0])

    def _sizes(self, given: Sequence[Tensor]) -> list[int]:
        for tensor, (item, dtype, _) in zip(given, self._inputs, strict=True):
            if not tensor.is_cpu:
                raise DeviceError(message(f"{item.path} is on {tensor.device}, and an export runs on the CPU"))
            if tensor.dtype is not dtype:
                raise Mismatch(message(f"{item.path} was exported as {dtype}, and is {tensor.dtype}"))
            if tensor.dim() != len(item.shape):
                raise self._wrong_size(item, tensor, [])
        return [given[position].size(dim) for position, dim in self._places]

    def _dense(self, tensor: Tensor, item: Parameter, dtype: torch.dtype, shape_at: Any, sizes: list[int]) -> Tensor:
        if tensor.shape != (shape := shape_at(*sizes)):
            raise self._wrong_size(item, tensor, sizes)
        if not item.is_read:
            return tensor if tensor.layout is torch.strided else torch.empty(0)
        return arguments.conformed(tensor, Layout(item.dtype, "cpu", (), ()), shape, _strides(shape))

    def _check_apart(self, given: Sequence[Tensor]) -> None:
        """The machine code checks this too, but cannot see where a tensor was before it was copied."""
        pairs = zip(self._interface.inputs, given, strict=True)
        ranges = {item.name: _addresses(tensor) for item, tensor in pairs if item.is_read}
        for name in self._written:
            start, stop = ranges[name]
            if any(max(start, first) < min(stop, last) for other, (first, last) in ranges.items() if other != name):
                raise Error(message(f"{name} is written to, and overlaps another argument"))

    def _wrong_size(self, item: Parameter, tensor: Tensor, sizes: Sequence[int]) -> WrongSize:
        what = (
            f"{item.path} was exported with the sizes [{', '.join(map(str, item.shape))}], and has {list(tensor.shape)}"
        )
        details = [
            f"{name} is {size}, from {self._interface.inputs[position].path}"
            for name, size, (position, _) in zip(self._interface.sizes, sizes, self._places, strict=False)
        ]
        return WrongSize(
            message(what, details=details or ["A size stays free only if a spec names it."][: not self._places])
        )


def _addresses(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout is not torch.strided or not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _strides(shape: Sequence[int]) -> Any:
    return contiguous_strides([max(size, 1) for size in shape])


def _empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory.allocator(None)(tuple(shape), _strides(shape), dtype)


def _adopted(output: Any, dtype: torch.dtype, shape: Sequence[int | None]) -> Tensor:
    """An output from malloc is its address, followed by its sizes from data."""
    if isinstance(output, Tensor):
        return output
    address, *found = output
    tensor = _empty([found.pop(0) if size is None else size for size in shape], dtype)
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor
