"""Branches and loops over blocks, each with its derivative and its batching rule.

A condition is a bool, a symbolic bool, or a 0-dim bool tensor. Only the tensor can differ across a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kcompile.runtime.autograd import all_batched, batch_first
from kcompile.runtime.program import Mask
from kcompile.trace import blocks, tape
from kcompile.trace.blocks import BatchedBlock, Block, Operands, call, selected, spread
from kcompile.trace.graph import Control, If, Loop, Meta, Value, leaves, same_extents
from kcompile.trace.recorder import active
from kcompile.trace.symbols import kind_of, settled, symbols_in

aten = torch.ops.aten

NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def _emit(target: Control, args: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
    recorder = active()
    shapes = [item.shape if isinstance(item, Meta) else item for item in results]
    known = [output.meta.shape for graph in target.graphs for output in graph.outputs if isinstance(output, Value)]
    node, traced = recorder.emit_traced(
        target, tuple(args), {}, results, symbols_in(leaves(shapes)) - symbols_in(leaves(known))
    )
    if any(graph.effects for graph in target.graphs):
        recorder.scope.effects.append(node)
    return tuple(traced)


def _revived(operands: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
    """Operands for a node that was narrowed: any value will do for those that nothing reads."""

    def anything(parameter: Any) -> Any:
        return zeros(parameter.meta) if isinstance(parameter, Value) else kind_of(parameter)()

    return [anything(p) if operand is None else operand for operand, p in zip(operands, parameters, strict=True)]


def zeros(meta: Meta) -> Tensor:
    return torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)


def _rows(mask: Tensor, like: Tensor) -> Tensor:
    return mask.to(like.device).reshape(-1, *[1] * (like.dim() - 1))


def _gated(mask: Tensor, operands: Sequence[Any], batched: Mask, block: Block) -> tuple[list[Any], tuple[bool, ...]]:
    """Operands that do no harm for the samples outside `mask`, which run the block too.

    Their gradient is dropped, so that their NaNs go nowhere. If the block can fail, they copy a sample inside `mask`.
    """
    gated, differentiable = list(operands), block.differentiable[len(block.differentiable) - len(operands) :]
    for position, operand in enumerate(operands):
        if batched[position] and _can_fail(block):
            gated[position] = torch.where(_rows(mask, operand), operand, operand.detach()[mask.byte().argmax()[None]])
        elif differentiable[position]:
            operand = operand if batched[position] else operand.expand(mask.size(0), *operand.shape)
            gated[position] = torch.where(_rows(mask, operand), operand, operand.detach())
    return gated, tuple(a or b for a, b in zip(batched, differentiable, strict=True))


def _can_fail(block: Block) -> bool:
    return bool(block.graph.effects) or any(isinstance(node.target, Control) for node in block.graph.nodes)


def _unless_empty(mask: Tensor, block: Block, operands: Sequence[Any]) -> list[Any]:
    examples = [item.meta for item in block.graph.inputs]
    nothing = blocks.trace(
        lambda *_: [placeholder(item, set()) for item in block.results], examples, block.differentiable
    )
    return Branch(block, nothing)(mask.any(), operands)


def _blend(mask: Tensor, chosen: Any, other: Any) -> Any:
    """A number cannot differ across a batch. It becomes a symbol that nothing defines, which it is an error to use."""
    if isinstance(chosen, Tensor):
        if not same_extents(chosen.shape, other.shape):
            raise active().refusal("under vmap, both arms of a branch must give tensors of one shape")
        return torch.where(_rows(mask, chosen), chosen, other)
    return blocks.result_like(chosen, other)


# ---- branches


@dataclass(frozen=True)
class Branch:
    """Two blocks with the same parameters."""

    then: Block
    otherwise: Block

    def __call__(self, condition: Any, operands: Sequence[Any]) -> list[Any]:
        return list(_Branch.apply(self, condition, *Operands.private_copies(operands)))

    def again(self, args: Sequence[Any]) -> list[Any]:
        return self(args[0], _revived(args[1:], self.then.graph.inputs))


class _Branch(torch.autograd.Function):
    @staticmethod
    def forward(branch: Branch, condition: Any, *operands: Any) -> tuple[Any, ...]:
        then, otherwise = branch.then, branch.otherwise
        results = [blocks.result_like(*pair) for pair in zip(then.results, otherwise.results, strict=True)]
        return _emit(If(then.graph, otherwise.graph, branch), (condition, *operands), results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.branch, ctx.condition, ctx.reaches = *inputs[:2], _reached_through_branch
        pairs = zip(ctx.branch.then.on_tape, ctx.branch.otherwise.on_tape, strict=True)
        Operands.keep(ctx, inputs[2:], output, [a or b for a, b in pairs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        wanted, given = ctx.needs_input_grad[2:], tuple(item is not None for item in cotangents)
        derivative = Branch(ctx.branch.then.vjp(wanted, given), ctx.branch.otherwise.vjp(wanted, given))
        with active().at(ctx.line):
            return None, None, *spread(derivative(ctx.condition, [*ctx.operands, *selected(cotangents, given)]), wanted)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], branch: Branch, condition: Any, *operands: Any) -> tuple[Any, ...]:
        moved, batched = batch_first(operands, in_dims[2:])
        arms = (branch.then, branch.otherwise)
        if in_dims[1] is None:
            whole = Branch(*(BatchedBlock(arm, batched, info.batch_size) for arm in arms))
            return all_batched(whole(condition, moved))
        outcomes = []
        for arm, mask in zip(arms, (condition, ~condition), strict=True):
            gated, has_batch = _gated(mask, moved, batched, arm)
            each = BatchedBlock(arm, has_batch, info.batch_size)
            outcomes.append(_unless_empty(mask, each, gated) if _can_fail(arm) else call(each, gated))
        return all_batched([_blend(condition, *pair) for pair in zip(*outcomes, strict=True)])


def _reached_through_branch(ctx: Any, given: Set[int]) -> list[tape.Flag]:
    arms = ctx.branch.then, ctx.branch.otherwise
    pairs = list(zip(*(arm.reaches(given) for arm in arms), strict=True))
    differing = {(id(a), id(b)): (a, b) for a, b in pairs if a is not b}
    chosen = {}
    if differing:
        tests = [arm.giving([pair[side] for pair in differing.values()]) for side, arm in enumerate(arms)]
        with active().at(ctx.line), torch.no_grad():
            chosen = dict(zip(differing, Branch(*tests)(ctx.condition, ctx.operands), strict=True))
    return Operands.by_edge(ctx, [chosen.get((id(a), id(b)), a) for a, b in pairs])


# ---- loops


@dataclass(frozen=True)
class Repeat:
    """A loop. `body` maps the step's index, `carried` values and invariant ones to a condition and carried values."""

    body: Block
    carried: int

    def __call__(self, limit: Any, condition: Any, operands: Sequence[Any]) -> list[Any]:
        """The number of steps run, then the last carried values."""
        return list(_Repeat.apply(self, limit, condition, *Operands.private_copies(operands)))

    def again(self, args: Sequence[Any]) -> list[Any]:
        return self(args[0], args[1], _revived(args[2:], self.body.graph.inputs[1:]))

    @property
    def always_continues(self) -> bool:
        return self.body.results[0] is True


def loop_of(
    limit: Any, condition: Any, step: Callable[..., Sequence[Any]], carried: Sequence[Any], invariant: Sequence[Any]
) -> list[Any]:
    """A loop whose body is a function of ours."""
    operands = [*carried, *invariant]
    examples = [active().symbols.unbacked(int, least=0), *map(blocks.example_of, operands)]
    body = blocks.trace(step, examples, [blocks.is_inexact(example) for example in examples])
    return Repeat(body, len(carried))(limit, condition, operands)


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(loop: Repeat, limit: Any, condition: Any, *operands: Any) -> tuple[Any, ...]:
        carried = [
            item.meta if isinstance(item, Value) else blocks.result_like(item)
            for item in loop.body.graph.inputs[1 : 1 + loop.carried]
        ]
        steps = active().symbols.unbacked(int, least=0)
        return _emit(Loop(loop.body.graph, loop), (limit, condition, *operands), [steps, *carried])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.loop, limit, ctx.condition, ctx.reaches = *inputs[:3], _reached_through_loop
        ctx.is_counted = ctx.condition is True and ctx.loop.always_continues
        ctx.steps = limit if ctx.is_counted else output[0]
        Operands.keep(ctx, inputs[3:], output, ctx.loop.body.differentiable[: 1 + ctx.loop.carried])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        with active().at(ctx.line):
            found = _ReverseSweep(ctx).run(cotangents[1:])
        return None, None, None, *(g if n else None for g, n in zip(found, ctx.needs_input_grad[3:], strict=True))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], loop: Repeat, *args: Any) -> tuple[Any, ...]:
        (limit, condition, *moved), (_, _, *batched) = batch_first(args, in_dims[1:])
        size, count = info.batch_size, loop.carried
        for position, operand in enumerate(moved[:count]):
            if isinstance(operand, Tensor) and not batched[position]:
                moved[position], batched[position] = operand.expand(size, *operand.shape), True
        tensors = [item for item in (condition, loop.body.results[0]) if isinstance(item, Tensor)]
        if not tensors:
            whole = Repeat(BatchedBlock(loop.body, (False, *batched), size), count)
            return all_batched(whole(limit, condition, moved))

        def per_sample(flag: Any) -> Tensor:
            flag = flag if isinstance(flag, Tensor) else torch.scalar_tensor(flag, dtype=torch.bool)
            return flag.to(tensors[0].device).expand(size)

        def step(index: Any, running: Tensor, *operands: Any) -> list[Any]:
            gated, has_batch = _gated(running, operands, tuple(batched), loop.body)
            again, *news = call(BatchedBlock(loop.body, (False, *has_batch), size), [index, *gated])
            pairs = zip(news, operands, strict=False)
            kept = [_blend(running, new, old) if isinstance(new, Tensor) else new for new, old in pairs]
            running = running & per_sample(again)
            return [running.any(), running, *kept]

        running = per_sample(condition)
        steps, _, *finals = loop_of(limit, running.any(), step, [running, *moved[:count]], moved[count:])
        finals = [item if isinstance(item, Tensor) else blocks.result_like(item) for item in finals]
        return all_batched([steps, *finals])


def _reached_through_loop(ctx: Any, given: Set[int]) -> list[tape.Flag]:
    """An invariant value is reached if some step uses it for a carried value that a gradient may get to."""
    body, count = ctx.loop.body, ctx.loop.carried
    while True:
        flags = body.reaches(given)
        earlier = {position for position in range(1, 1 + count) if flags[position] is not False}
        if earlier <= given:
            break
        given = given | earlier
    invariant = flags[1 + count :]
    varying = {id(flag): flag for flag in invariant if not isinstance(flag, bool)}
    ever = {id(True): settled(ctx.steps > 0), id(False): False}
    if varying:
        probe = body.giving([*body.results[1:], *varying.values()])

        def step(index: Any, *operands: Any) -> list[Any]:
            found = call(probe, [index, *operands[len(varying) :]])
            return [True, *map(tape.either, operands, found[count:]), *found[:count]]

        with active().at(ctx.line), torch.no_grad():
            starts = [*[False] * len(varying), *ctx.operands[:count]]
            ever |= zip(varying, loop_of(ctx.steps, True, step, starts, ctx.operands[count:])[1:], strict=False)
    return Operands.by_edge(ctx, [*(1 + at in given for at in range(count)), *(ever[id(flag)] for flag in invariant)])


class _ReverseSweep:
    """A loop's derivative: run it again, stacking what each step starts from, then take the steps back."""

    def __init__(self, ctx: Any) -> None:
        self.body, count = ctx.loop.body, ctx.loop.carried
        blocks.check_repeatable(self.body.graph)
        self.steps, self.condition, self.is_counted = ctx.steps, ctx.condition, ctx.is_counted
        self.starts, self.invariant = ctx.operands[:count], ctx.operands[count:]
        self.flowing: Mask = self.body.differentiable[1 : 1 + count]
        self.summed: Mask = tuple(ctx.needs_input_grad[3 + count :])
        self.derivative = self.body.vjp((False, *self.flowing, *self.summed), (False, *self.flowing))
        graph = self.derivative.graph
        self.stacked = [graph.uses(item) for item in graph.inputs[1 : 1 + count]]

    def run(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the carried values' starts, then of the invariant values."""
        pairs = selected(list(zip(self.starts, cotangents, strict=True)), self.flowing)
        flowing = [torch.zeros_like(start) if given is None else given for start, given in pairs]
        totals = [torch.zeros_like(item) for item in selected(self.invariant, self.summed)]
        history = self._record()
        _, *found = loop_of(self.steps, True, self._step_back, [*flowing, *totals], [*history, *self.invariant])
        return spread(found, self.flowing + self.summed)

    def _record(self) -> list[Tensor]:
        """Whether each step ran, then the stacks. Under vmap a sample may stop before the others do."""
        device = next(item.device for item in (*self.starts, *self.invariant) if isinstance(item, Tensor))

        def rows(items: Sequence[Any]) -> list[Tensor]:
            return [
                item
                if isinstance(item, Tensor)
                else torch.scalar_tensor(item, dtype=NUMBER_DTYPES[kind_of(item)], device=device)
                for item in (True, *selected(items, self.stacked))
            ]

        def step(index: Any, *operands: Any) -> list[Any]:
            stacks, rest = operands[: len(empty)], operands[len(empty) :]
            again, *news = call(unchecked, [index, *rest])
            pairs = zip(stacks, rows(rest[: len(news)]), strict=True)
            return [again, *(stack.select_scatter(row, 0, index) for stack, row in pairs), *news]

        unchecked = self.body.unchecked()
        empty = [row.new_zeros((self.steps, *row.shape)) for row in rows(self.starts)]
        return loop_of(self.steps, self.condition, step, [*empty, *self.starts], self.invariant)[1 : 1 + len(empty)]

    def _step_back(self, count: Any, *operands: Any) -> list[Any]:
        carried, stacks = sum(self.flowing + self.summed), 1 + sum(self.stacked)
        olds, history, invariant = operands[:carried], operands[carried:][:stacks], operands[carried + stacks :]
        index = active().bound(self.steps - 1 - count)
        ran, *rows = (stack.select(0, index) for stack in history)
        starts = [
            row if row is None or isinstance(start, Tensor) else row.item()
            for row, start in zip(spread(rows, self.stacked), self.starts, strict=True)
        ]
        starts = _revived(starts, self.body.graph.inputs[1 : 1 + len(starts)])
        flowing = sum(self.flowing)
        found = call(self.derivative, [index, *starts, *invariant, *olds[:flowing]])
        news = [*found[:flowing], *map(_Accumulate.apply, olds[flowing:], found[flowing:])]
        if not self.is_counted:
            news = [torch.where(ran.to(new.device), new, old) for new, old in zip(news, olds, strict=True)]
        return [True, *news]


class _Accumulate(torch.autograd.Function):
    """`total + gradient`. The gradient of `x[step]` is zeros but for one row, and only that row is touched."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradient: Tensor) -> Tensor:
        recorder, pending = active(), [active().read(gradient)]
        while pending:
            node = (value := pending.pop()).node
            target = node and node.target
            is_sum = node and target is aten.add.Tensor and len(node.operands) == 2 and not node.kwargs
            if node and is_sum and all(same_extents(item.meta.shape, total.shape) for item in node.operands):
                pending += node.operands
            elif node and target is aten.select_backward.default:
                row, _, dim, index = node.args
                total = total.select_scatter(total.select(dim, index) + recorder.holding(row), dim, index)
            else:
                total = total + recorder.holding(value)
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        return cotangent, cotangent


def placeholder(item: Any, unknown: Set[Any]) -> Any:
    """A tensor or number of this type, for a path on which nothing reads it, and some symbols are `unknown`."""
    if not isinstance(item, Tensor):
        return kind_of(item)()
    meta = Meta.of(item)
    return zeros(meta.reshaped([0 if symbols_in([size]) & unknown else size for size in meta.shape]))
