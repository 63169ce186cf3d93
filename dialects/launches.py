"""The ops of the `host` dialect that deal with memory and devices. Passes make them; the front end does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import StringAttr, SymbolNameConstraint
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from kcompile.dialects import syntax
from kcompile.dialects.formats import FormattedOp, untyped
from kcompile.dialects.loops import KernelOp
from kcompile.dialects.operations import Op
from kcompile.dialects.sizes import Size
from kcompile.dialects.syntax import SizesAttr, require
from kcompile.dialects.types import TensorType, type_of


@irdl_op_definition
class AllocOp(Op):
    """A new tensor with arbitrary contents."""

    name = "host.alloc"
    result = result_def(TensorType)
    assembly_format = "attr-dict `:` type($result)"

    def __init__(self, type: Attribute) -> None:
        super().__init__(result_types=[type])


@irdl_op_definition
class FreeOp(FormattedOp):
    """Drops the program's reference to tensors that it does not use again."""

    name = "host.free"
    tensors = var_operand_def(TensorType)
    assembly_format = untyped("$tensors attr-dict")

    def __init__(self, tensors: Sequence[SSAValue]) -> None:
        super().__init__(operands=[tensors])


@irdl_op_definition
class ViewOp(Op):
    """The memory of `base` from `offset` elements on, with the result's sizes and strides."""

    name = "host.view"
    base = operand_def(TensorType)
    result = result_def(TensorType)
    start = prop_def(SizesAttr)

    def __init__(self, base: SSAValue, offset: Size, type: Attribute) -> None:
        super().__init__(operands=[base], result_types=[type], properties={"start": SizesAttr((offset,))})

    @property
    def offset(self) -> Size:
        return self.start.data[0]

    def verify_(self) -> None:
        require(type_of(self.base).dtype is type_of(self.result).dtype, "a view keeps its base's dtype")

    def print(self, printer: Printer) -> None:
        syntax.print_values(printer, self.operands)
        printer.print_string(f" from {self.offset!r}")
        syntax.print_result_types(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        base = parser.parse_operand()
        parser.parse_keyword("from")
        offset = syntax.parse_size(parser)
        parser.parse_punctuation(":")
        return cls(base, offset, parser.parse_type())


@irdl_op_definition
class LaunchOp(FormattedOp):
    """Runs one kernel, which leaves its results in `buffers`. A result that starts from a tensor starts in place.

    A buffer is read, as an operand inside the kernel, only at the very elements that the same iteration sets.
    """

    name = "host.launch"
    buffers = var_operand_def(TensorType)
    sym_name = prop_def(SymbolNameConstraint())
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = untyped("$sym_name `into` ` ` `(` $buffers `)` attr-dict-with-keyword $body")

    def __init__(self, name: str, buffers: Sequence[SSAValue], kernel: KernelOp) -> None:
        super().__init__(
            operands=[buffers], properties={"sym_name": StringAttr(name)}, regions=[Region(Block([kernel]))]
        )

    @property
    def kernel(self) -> KernelOp:
        kernel = self.body.block.first_op
        assert isinstance(kernel, KernelOp)
        return kernel

    def verify_(self) -> None:
        block = self.body.block
        require(len(block.ops) == 1 and isinstance(block.first_op, KernelOp), "a launch holds exactly one kernel")
        require(len(self.buffers) == len(self.kernel.results), "a launch needs one buffer for each result")
        for buffer, result, init in zip(self.buffers, self.kernel.results, self.kernel.inits, strict=True):
            require(type_of(buffer).lies_like(type_of(result)), "a buffer must lie in memory like its result")
            require(not isinstance(init, SSAValue) or init is buffer, "a result must start from its own buffer")


@irdl_op_definition
class CheckOp(Op):
    """Raises, naming this op's line, if the launch or library call just before it failed."""

    name = "host.check"
    assembly_format = "attr-dict"

    def verify_(self) -> None:
        checked = self.prev_op is not None and self.prev_op.name in ("host.launch", "host.call")
        require(checked, "a check must directly follow a launch or a library call")


@irdl_op_definition
class WaitOp(Op):
    """Raises what the kernels launched so far have found wrong, such as an index out of range.

    A device that runs ahead of the host has to be waited for here, unless checks are deferred.
    """

    name = "host.wait"
    assembly_format = "attr-dict"


OPS = (AllocOp, FreeOp, ViewOp, LaunchOp, CheckOp, WaitOp)
