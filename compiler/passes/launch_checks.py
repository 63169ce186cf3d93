"""Puts a check after every launch and library call, and refuses a program that lacks one.

Where a kernel can find a fault, the host also waits for that news before it relies on the kernel's results: before it
reads a number, returns, or calls a library to which some values are errors or addresses. A matrix product takes any
values, and needs no wait. Whatever the host skips so, it makes up before a kernel writes to an argument.

    host.launch @gather_0 into (%y) { ... }
    host.check
    host.wait
    host.return %y
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

from kcompile.dialects import host, launches
from kcompile.dialects.queries import raises, walk
from kcompile.dialects.types import TensorType

_CHECKED = launches.LaunchOp | host.CallOp

# No value in a tensor makes one of these raise, assert, or reach other memory, or decides the size of its result.
_TAKE_ANY_VALUES = frozenset(
    """
    mm addmm bmm baddbmm addbmm mv addmv dot convolution convolution_backward _fft_c2c _fft_r2c _fft_c2r
    sort topk cummax cummin logcumsumexp native_dropout native_dropout_backward rand randn rand_like randn_like
    cudnn_batch_norm cudnn_batch_norm_backward _thnn_fused_lstm_cell _thnn_fused_gru_cell
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    """.split()
)


@dataclass(frozen=True)
class InsertLaunchChecks(ModulePass):
    name = "insert-launch-checks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, host.FuncOp):
                _insert(function.body.block, _News.NONE)


class _News(IntEnum):
    """What the host may not have heard of."""

    NONE = 0
    FAULT = 1
    OVERDUE = 2  # a fault from before a library call


def _takes_any_values(call: host.CallOp) -> bool:
    types = [value.type for value in call.operands if isinstance(value.type, TensorType)]
    namespace, name, *_ = call.callee.data.split(".")
    return namespace == "aten" and name in _TAKE_ANY_VALUES and all(type.layout == "strided" for type in types)


def _is_the_callers(buffer: SSAValue) -> bool:
    """What a branch or a loop hands on may be an argument."""
    if isinstance(buffer.owner, launches.ViewOp):
        return _is_the_callers(buffer.owner.base)
    return not isinstance(buffer.owner, launches.AllocOp | host.CallOp)


def _must_know(op: Operation, news: _News) -> bool:
    if isinstance(op, launches.LaunchOp):
        return news is _News.OVERDUE and any(map(_is_the_callers, op.buffers))
    if isinstance(op, host.CallOp):
        return not _takes_any_values(op)
    return isinstance(op, host.ItemOp | host.ReturnOp)


def _insert(block: Block, news: _News) -> _News:
    """`news` holds on entry, and the result on exit."""
    for op in list(block.ops):
        if news and _must_know(op, news):
            block.insert_op_before(launches.WaitOp.create(location=op.location), op)
            news = _News.NONE
        if isinstance(op, _CHECKED) and not isinstance(op.next_op, launches.CheckOp):
            block.insert_op_after(launches.CheckOp.create(location=op.location), op)
        if isinstance(op, launches.LaunchOp | host.WhileOp) and any(map(raises, op.walk())):
            news = max(news, _News.FAULT)
        if isinstance(op, host.CallOp) and news:
            news = _News.OVERDUE
        elif isinstance(op, host.IfOp):
            news = max([_insert(region.block, news) for region in op.regions])
        elif isinstance(op, host.WhileOp):
            calls = news and any(isinstance(inner, host.CallOp) for inner in op.walk())
            news = _News.OVERDUE if calls else news
            _insert(op.body.block, news)
    return news


@dataclass(frozen=True)
class VerifyLaunchChecks(ModulePass):
    name = "verify-launch-checks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in walk(op):
            if isinstance(inner, _CHECKED) and not isinstance(inner.next_op, launches.CheckOp):
                complaint = f"{inner.name} is not followed by host.check"
                inner.emit_error(complaint, VerifyException(complaint))
