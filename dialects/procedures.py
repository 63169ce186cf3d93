"""The part of the `loops` dialect in which the order of loads and stores matters. `kcompile.kernel` makes it.

    %shifted = loops.procedure (%x) : !tensor.of<f32[N, M], cpu> {
      loops.for %i < N {
        %first = loops.load 0[%i, 0] : f32
        loops.store set 0[%i, 1], %first
      }
    }

Each result starts as an operand, and the body changes it in place. The iterations of the one `loops.for` may run in
parallel; each runs its own ops in order. A store that combines is atomic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, prop_def, region_def, result_def, traits_def, var_operand_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from kcompile.dialects.formats import untyped
from kcompile.dialects.loops import ForOp, KernelOp, ResultAccessOp
from kcompile.dialects.primitives import COMBINERS
from kcompile.dialects.syntax import require
from kcompile.dialects.types import TensorType, type_of


@irdl_op_definition
class ProcedureOp(KernelOp):
    name = "loops.procedure"
    starts = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = untyped("`(` $starts `)` (`:` type($outputs)^)? attr-dict-with-keyword $body")

    @property
    def inits(self) -> Sequence[SSAValue]:
        return self.operands

    @property
    def loop(self) -> ForOp:
        loop = self.body.block.last_op
        assert isinstance(loop, ForOp)
        return loop

    def verify_(self) -> None:
        starts, results = ([type_of(value).data[:2] for value in values] for values in (self.operands, self.results))
        require(starts == results, "each result of a procedure starts as an operand of its dtype and sizes")
        loops = [op for op in self.walk() if isinstance(op, ForOp)]
        require(loops == [self.body.block.last_op], "a procedure has one loops.for, at its end")


class _ResultAccessOp(ResultAccessOp):
    @property
    def kernel(self) -> KernelOp:
        op: Operation | None = self
        while op is not None and not isinstance(op, ProcedureOp):
            op = op.parent_op()
        require(op and op.loop.is_ancestor(self), "a load or a store must stand in the loop of a procedure")
        assert op is not None
        return op


@irdl_op_definition
class LoadOp(_ResultAccessOp):
    name = "loops.load"
    LEADING: ClassVar[int] = 0
    result = result_def()


@irdl_op_definition
class StoreOp(_ResultAccessOp):
    name = "loops.store"
    combiner = prop_def(StringAttr)

    def verify_(self) -> None:
        super().verify_()
        require(self.combiner.data in ("set", *COMBINERS), f"unknown combiner '{self.combiner.data}'")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data}")
        super().print(printer)

    @classmethod
    def parse(cls, parser: Parser, **properties: Attribute) -> Self:
        return super().parse(parser, combiner=StringAttr(parser.parse_identifier()))


OPS = [ProcedureOp, LoadOp, StoreOp]
