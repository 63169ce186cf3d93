"""`cuda-tile-rows`: runs small matrix products, and the nests around them, in one kernel with a block for each tile.

Expects fused nests, with the products as library calls between them. Leaves a `loops.tiles` for each cluster of stages
that holds a product. The clusters are found as for a CPU; what may be a stage is the GPU's own choice.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from kcompile.backends.cpu.tiling import stages, tile_rows
from kcompile.backends.cuda import tuning
from kcompile.backends.cuda.schedule import reductions, scatters
from kcompile.dialects import loops, sizes
from kcompile.dialects.tiles import is_product
from kcompile.dialects.types import type_of
from kcompile.nests.nest import Result
from kcompile.nests.reader import read_nest
from kcompile.nests.scalars import Fold


@dataclass(frozen=True)
class TileRowsOnGpu(ModulePass):
    name = "cuda-tile-rows"
    deterministic: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        tile_rows(op, functools.partial(_stage, self.deterministic), _pays)


def _pays(cluster: Sequence[Operation], found: Mapping[Operation, stages.Stage]) -> bool:
    """With nothing to fuse, the library is faster."""
    return len(cluster) > 1 and any(map(is_product, cluster))


def _stage(deterministic: bool, op: Operation, hints: Mapping[str, int]) -> stages.Stage | None:
    """Blocks combine their totals by atomics, in no fixed order."""
    stage = _nest_stage(op, hints) if isinstance(op, loops.NestOp) else _product_stage(op, hints)
    return None if stage is None or (deterministic and stage.totals) else stage


def _product_stage(op: Operation, hints: Mapping[str, int]) -> stages.Stage | None:
    if (stage := stages.product_stage(op, hints, "cuda")) is None:
        return None
    weight = sizes.estimate(type_of(op.results[0] if stage.totals else op.operands[-1]).numel, hints)
    is_brief = weight <= tuning.LARGEST_WEIGHT and weight * sizes.estimate(stage.extent, hints) <= tuning.BRIEF_PRODUCT
    return stage if weight <= tuning.SMALL_WEIGHT or is_brief else None


def _nest_stage(op: loops.NestOp, hints: Mapping[str, int]) -> stages.Stage | None:
    """A stage cannot have a kernel run before it, to fill a start, to balance ragged rows, or to spread a crowd."""
    nest = read_nest(op)
    if (stage := stages.nest_stage(op, nest, hints, "cuda")) is None:
        return None

    def stands_alone(value: SSAValue, result: Result) -> bool:
        if reductions.is_reduction(result):
            return not reductions.shared_folds(result)
        if value in stage.totals:
            return not scatters.is_crowded(result, hints)
        return result.init is None and not scatters.is_contended(result)

    is_ragged = any(isinstance(node, Fold) and node.is_ragged for node in nest.nodes())
    return stage if not is_ragged and all(map(stands_alone, op.results, nest.results)) else None
