"""The verifier skips what a pass has left alone, and so must notice each way in which one can change a kernel."""

import pytest
from xdsl.dialects.builtin import StringAttr, i64
from xdsl.parser import Parser
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import DiagnosticException

from kcompile.dialects import loops, scalars
from kcompile.dialects.schedule import LoopPlan, Sharing
from kcompile.dialects.types import DType, TensorType
from kcompile.passes import pipeline
from kcompile.passes.verification import Verifier

TOTAL = """
host.func @f(%x: !tensor.of<f32[N], cpu>, %i: !tensor.of<i64[N], cpu>) {
  %out = loops.nest (add from 0.0) : !tensor.of<f32[N], cpu> {
    loops.for %e < N {
      %0 = loops.read %i[%e]
      %1 = loops.bound raise %0 < N
      %2 = loops.read %x[%e]
      %3 = loops.apply exp(%2) : f32
      loops.update 0[%1], %3
    }
  }
  host.return %out
}
"""
FAULTS = {
    "a property": lambda ops: ops[scalars.ApplyOp].properties.update(function=StringAttr("add")),
    "an operand": lambda ops: ops[scalars.ApplyOp].operands.__setitem__(0, ops[scalars.BoundOp].operands[0]),
    "a type": lambda ops: setattr(ops[scalars.ApplyOp].result, "_type", i64),
    "the kernel's result": lambda ops: Rewriter.replace_value_with_new_type(
        ops[loops.NestOp].results[0], TensorType.of(DType.F32, [2, 2])
    ),
    "a plan": lambda ops: LoopPlan.amend(ops[loops.ForOp], threads=Sharing.STATIC),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_that_was_sound(fault):
    module, verify = Parser(pipeline.context(), TOTAL).parse_module(), Verifier()
    verify(module)
    FAULTS[fault]({type(op): op for op in module.walk()})
    with pytest.raises(DiagnosticException):
        verify(module)
