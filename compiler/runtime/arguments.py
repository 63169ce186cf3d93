"""Holding arguments that no guard has seen to a signature: cotangents, saved tensors, batches, a loaded program's."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.errors import CompileError, DeviceError, Error, message
from kcompile.runtime import private
from kcompile.runtime.program import Layout, Signature

Run = Callable[..., tuple[Any, ...]]

_MODULES = {"builtins": builtins, "math": math, "operator": operator, "torch": torch}


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives the items at these positions, with no Python for each."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _span(layout: Layout) -> str:
    """The bytes from the first element to the end of the last."""
    steps = "".join(f" + (({size}) - 1) * ({step})" for size, step in zip(layout.shape, layout.strides, strict=True))
    is_filled = " and ".join(f"({size})" for size in layout.shape) or "1"
    return f"({is_filled} and (1{steps}) * {getattr(torch, layout.dtype).itemsize})"


def _known(extents: Sequence[str]) -> list[int | None]:
    return [int(extent) if extent.isdigit() else None for extent in extents]


class Checked:
    """`run`, after its tensors have been made to lie as the signature says, or refused.

    A model has hundreds of them, and nearly always they are right. So one call into C checks all that is constant
    about them, and Python looks at each only when that fails.
    """

    def __init__(self, run: Run, signature: Signature) -> None:
        self._run, self._written = run, signature.written
        layouts = {at: item for at, item in enumerate(signature.arguments) if isinstance(item, Layout)}
        varying = {at: item for at, item in layouts.items() if None in _known((*item.shape, *item.strides))}
        self._layouts = varying | layouts
        self._tensors, self._varying = picker(list(self._layouts)), len(varying)
        self._accepts: Callable[..., bool] = lambda *tensors: False
        self._is_primed = False
        symbols = {item: f"given[{at}]" for at, item in enumerate(signature.arguments) if isinstance(item, str)}
        for at, item in varying.items():
            for method, extents in (("size", item.shape), ("stride", item.strides)):
                for dim in (dim for dim, extent in enumerate(extents) if extent.isidentifier()):
                    symbols.setdefault(extents[dim], f"given[{at}].{method}({dim})")
        spans = [_span(item) for at, item in layouts.items() if at not in varying]
        lines = [
            "def expected(given):",
            *(f"{symbol} = {place}" for symbol, place in symbols.items()),
            *(f"if not ({condition}): refuse()" for condition in signature.conditions),
            f"shapes = [{', '.join(_tuple(item.shape) for item in varying.values())}]",
            f"strides = [{', '.join(_tuple(item.strides) for item in varying.values())}]",
            f"return shapes, strides, {_tuple(map(_span, varying.values()))} + {_tuple(spans)}",
        ]
        namespace: dict[str, Any] = {**_MODULES, "refuse": _outside_assumptions}
        exec(compile("\n    ".join(lines), "<kcompile signature>", "exec"), namespace)
        self._expected = namespace.pop("expected")

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        shapes, strides, spans = self._expected(arguments)
        tensors = self._tensors(arguments)
        if (
            self._accepts(*tensors)
            and list(map(Tensor.size, varying := tensors[: self._varying])) == shapes
            and list(map(Tensor.stride, varying)) == strides
            and all(map(operator.ge, map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)), spans))
        ):
            return self._run(*arguments)
        return self._run(*self._conformed(list(arguments), shapes, strides))

    def _conformed(self, arguments: list[Any], shapes: list[Any], strides: list[Any]) -> list[Any]:
        sizes, steps = (
            [_known(getattr(item, field)) for item in self._layouts.values()] for field in ("shape", "strides")
        )
        shapes, strides = shapes + sizes[self._varying :], strides + steps[self._varying :]
        for (at, layout), shape, stride in zip(self._layouts.items(), shapes, strides, strict=True):
            tensor = conformed(arguments[at], layout, tuple(shape), tuple(stride))
            if tensor is not arguments[at] and at in self._written:
                raise Error(message(f"argument {at} is written to, so it must have the strides {list(stride)}"))
            arguments[at] = tensor
        if self._layouts and not self._is_primed:
            tensors = self._tensors(arguments)
            self._accepts = private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=steps).check
            self._is_primed = True
        return arguments


def conformed(tensor: Tensor, layout: Layout, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    dtype, device = getattr(torch, layout.dtype), torch.device(layout.device)
    if tensor.device != device:
        raise DeviceError(message(f"a tensor is on {tensor.device}, and the program was compiled for {device}"))
    if tensor.shape != shape or tensor.dtype is not dtype:
        what = f"a {dtype} tensor of shape {list(shape)} has changed since the forward pass, or was never one"
        raise Error(message(what, details=[f"It is a {tensor.dtype} tensor of shape {list(tensor.shape)}."]))
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor._is_zerotensor():
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(shape, tensor.stride(), strict=True))
    if all(shape) and tensor.untyped_storage().nbytes() <= last * dtype.itemsize:
        raise Error(message(f"the memory of a {dtype} tensor of shape {list(shape)} has been freed"))
    if tensor.stride() == strides and not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[once].copy_(tensor.detach()[once])
    return result


def _outside_assumptions() -> None:
    what = "this program was compiled for other sizes, and holds only for those"
    raise CompileError(message(what, details=["Compile the function anew for these sizes."]))
