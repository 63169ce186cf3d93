"""`cpu-plan-loops`: expects loops with their lanes, and gives them tails, strands and totals in registers."""

from __future__ import annotations

from kcompile.backend import Kernel
from kcompile.backends.cpu import tuning
from kcompile.backends.cpu.neighbours import is_loaded
from kcompile.dialects import loops, races, sizes
from kcompile.dialects.schedule import LoopPlan, OpPlan, Tail
from kcompile.dialects.types import DType, dtype_of


def plan(kernel: Kernel, vector_bytes: int) -> None:
    for op in kernel.op.walk():
        if isinstance(op, loops.LoopOp):
            _plan_tail(op, vector_bytes)
            LoopPlan.amend(op, strands=tuning.STRANDS if _may_wait_on_itself(op) else 1, wide=_is_long_sum(op))
        elif isinstance(op, loops.ScanOp):
            # As in eager, f32 is summed and multiplied in f64.
            OpPlan.amend(op, wide=dtype_of(op.result) is DType.F32 and op.combiner.data in ("add", "mul"))
        elif isinstance(op, loops.UpdateOp) and (held := races.longest_hold(op)):
            OpPlan.amend(op, held=held, wide=dtype_of(op.value) is DType.F32 and op.combiner == "add")


def _plan_tail(loop: loops.LoopOp, vector_bytes: int) -> None:
    lanes, extent = LoopPlan.of(loop).lanes, None if loop.is_ragged else loop.extent
    if not loop.has_tail(lanes):
        return
    if isinstance(extent, int):
        LoopPlan.amend(loop, tail=Tail.STEP, tail_lanes=sizes.power_of_two(extent % lanes))
        return
    # Only AVX-512's masks are free, but a scalar tail would walk a ragged loop's indices once for each iteration.
    masks = vector_bytes == 64 or any(isinstance(op, loops.LoopOp) and op.is_ragged for op in loop.body.walk())
    LoopPlan.amend(loop, tail=Tail.MASKED if masks else Tail.SCALAR, tail_lanes=min(lanes, vector_bytes // 4))


def _is_long_sum(loop: loops.LoopOp) -> bool:
    if not isinstance(loop, loops.FoldOp) or loop.is_ragged:
        return False
    totals = [(combiner.data, dtype_of(total)) for combiner, total in zip(loop.combiners, loop.results, strict=True)]
    most = tuning.LONGEST_F32_SUM * LoopPlan.of(loop).lanes
    return ("add", DType.F32) in totals and not sizes.non_negative(most - loop.extent)


def _may_wait_on_itself(loop: loops.LoopOp) -> bool:
    """Whether it is a short scalar scatter, in which a sorted index makes each update wait for the one before."""
    ops = list(loop.body.block.ops)
    if LoopPlan.of(loop).lanes > 1 or len(ops) > tuning.LONGEST_STRAND:
        return False
    scatters = [op for op in ops if isinstance(op, loops.UpdateOp) and op.is_indirect]
    is_straight = not any(op.regions or isinstance(op, loops.ScanOp) for op in ops)
    is_long = not sizes.non_negative(tuning.LEAST_STRANDED - loop.extent)
    return is_straight and is_long and any(map(is_loaded, scatters)) and all(op.combiner != "set" for op in scatters)
