"""Nodes that are built straight in the IR, for what no ATen op expresses: sparse products, small factorisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import Rewriter

from kcompile import ops as aten
from kcompile.dialects.types import TensorType
from kcompile.nests.scalars import at_line
from kcompile.trace import private, recorder
from kcompile.trace.graph import Generated, Meta, contiguous_strides, mapped


def built(
    build: Callable[..., aten.Tensor],
    args: Sequence[Any],
    dtype: torch.dtype,
    shape: Sequence[Any],
    again: Callable[..., torch.Tensor] | None = None,
    strides: Sequence[Any] | None = None,
) -> torch.Tensor:
    """Records `build(builder, *args)`, whose result is new and lies on the device of the first argument.

    The node has no gradient, and runs even if nothing reads it, since it may raise. `again` stands in for it when
    `vmap` has batched an argument.
    """
    active = recorder.active()
    line = active.line()

    def lower(block: Block, types: Sequence[TensorType], *operands: Any) -> list[SSAValue]:
        wrapped = mapped(lambda x: aten.Tensor(x) if isinstance(getattr(x, "type", None), TensorType) else x, operands)
        with at_line(line):
            result = build(aten.Builder(block, line, types[0].device), *wrapped)
        return [Rewriter.replace_value_with_new_type(result.value, types[0])]

    def replay(*args: Any) -> list[torch.Tensor]:
        return [again(*args) if again else built(build, args, dtype, shape, None, strides)]

    args = mapped(lambda x: private.physical(active.adopt(x)) if isinstance(x, torch.Tensor) else x, tuple(args))
    meta = Meta(dtype, tuple(shape), tuple(strides or contiguous_strides(shape)), Meta.of(args[0]).device)
    node, (result,) = active.emit_traced(Generated(build.__name__.strip("_"), lower, replay), tuple(args), {}, [meta])
    active.scope.effects.append(node)
    return result
