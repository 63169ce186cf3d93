"""One direction of an LSTM layer as one library call to oneDNN, which is how eager runs it on the CPU.

torch's own op cannot be recorded as it is: grad mode decides whether it returns the workspace that its gradient needs,
and its fake says that the workspace is empty. The ops here wrap it, and give the workspace a size from data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcompile.trace import private
from kcompile.trace.blocks import selected, spread
from kcompile.trace.recorder import active, requires_grad

aten = torch.ops.aten

_LSTM = 2  # oneDNN's number for the kind of cell
_OPERANDS = "Tensor x, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor h, Tensor c"
_LIBRARY = torch.library.Library("kcompile_onednn", "DEF")
_LIBRARY.define(f"lstm({_OPERANDS}, bool reverse, bool differentiated) -> Tensor[]")
_LIBRARY.define(f"lstm_backward({_OPERANDS}, bool reverse, Tensor[] results, Tensor[] cotangents) -> Tensor[]")


def _as_torch_takes(x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any, h: Tensor, c: Tensor) -> list[Tensor]:
    biases = [w_ih.new_zeros(w_ih.size(0))] * 2 if b_ih is None else [b_ih, b_hh]
    return [item.contiguous() for item in (x, w_ih, w_hh, *biases, h, c)]


def _run(*args: Any) -> list[Tensor]:
    *operands, is_reversed, is_differentiated = args
    options: Any = (is_reversed, [], _LSTM, operands[5].size(1), 1, True, False, False, is_differentiated)
    with torch.set_grad_enabled(is_differentiated):
        return list(aten.mkldnn_rnn_layer.default(*_as_torch_takes(*operands), *options)[: 3 + is_differentiated])


def _run_backward(*args: Any) -> list[Tensor]:
    *operands, is_reversed, (*results, workspace), cotangents = args
    tensors = [*_as_torch_takes(*operands), *(item.contiguous() for item in (*results, *cotangents))]
    options: Any = (is_reversed, _LSTM, operands[5].size(1), 1, True, True, False, [], False)
    found = aten.mkldnn_rnn_layer_backward.default(*tensors, *options, workspace)
    return [*found[:4], *found[5:]]  # the two biases have one gradient


def _fake(*args: Any) -> list[Tensor]:
    x, *_, h, c, _, is_differentiated = args
    results = [x.new_empty(*x.shape[:2], h.size(1)), h.new_empty(h.shape), c.new_empty(c.shape)]
    if is_differentiated:
        results.append(x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8))
    return results


def _fake_backward(x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any, h: Tensor, *_: Any) -> list[Tensor]:
    shapes = (x.shape, w_ih.shape, w_hh.shape, w_ih.shape[:1], h.shape, h.shape)
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


for _name, _real, _faked in (("lstm", _run, _fake), ("lstm_backward", _run_backward, _fake_backward)):
    _LIBRARY.impl(_name, _real, "CPU")
    torch.library.register_fake(f"kcompile_onednn::{_name}", _faked, lib=_LIBRARY)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, looped: Any, is_reversed: bool, *operands: Any) -> tuple[Tensor, ...]:
        results = torch.ops.kcompile_onednn.lstm.default(*operands, is_reversed, True)
        ctx.looped, ctx.is_reversed = looped, is_reversed
        ctx.save_for_backward(*operands, *results)
        return tuple(results[:3])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        operands, results, wanted = ctx.saved_tensors[:7], ctx.saved_tensors[7:], ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():  # the library's gradient has no gradient, and the loop's has
            own = [item if item is None else item.clone() for item in operands]
            found = private.run_backward(list(ctx.looped(*own)), list(cotangents), selected(own, wanted), True)
        else:
            every = torch.ops.kcompile_onednn.lstm_backward.default(*operands, ctx.is_reversed, results, cotangents)
            found = tuple(selected([*every[:4], every[3].clone(), *every[4:]], wanted))
        return None, None, *spread(found, wanted)


def layer(looped: Callable[..., Sequence[Tensor]], is_reversed: bool, *operands: Any) -> Sequence[Tensor]:
    """The output and the last states, from the operands of the ops above. `looped` computes the same anywhere."""
    recorder, tensors = active(), [item for item in operands if item is not None]
    x = tensors[0]
    is_transformed = recorder.is_per_sample or private.transforms_active() or private.forward_ad_level() >= 0
    is_uniform = all(item.device.type == "cpu" and item.dtype == x.dtype for item in tensors)
    if recorder.is_strict or is_transformed or not is_uniform or private.guard_or_false(x.numel() == 0):
        return looped(*operands)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    with private.eagerly():
        is_fused = private.has_fused_lstm(x.dtype) and private.has_fused_lstm(dtype)
    if not is_fused:
        return looped(*operands)
    copies = [item if item is None else item.to(dtype, copy=True) for item in operands]
    if torch.is_grad_enabled() and any(map(requires_grad, tensors)):
        return [result.clone() for result in _Layer.apply(looped, is_reversed, *copies)]
    return torch.ops.kcompile_onednn.lstm.default(*copies, is_reversed, False)
