"""LSTM, GRU and RNN as loops, so that neither the graph nor the compile time grows with the sequence.

Only the product with the previous step's state is inside a loop, forward and backward. The products with the inputs,
and the gradients of all weights, are each one product over the whole sequence. Where eager would run an LSTM layer as
one kernel of oneDNN, so does the program.

Each entry of `RULES` stands in for the torch function behind an `nn` module.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kcompile.trace import fused_lstm, private
from kcompile.trace.blocks import selected, spread
from kcompile.trace.graph import same_extents
from kcompile.trace.recorder import active
from kcompile.trace.regions import loop_of

Tensors = Sequence[Any]  # with None for what is absent
Cell = Callable[..., tuple[Tensor, ...]]  # from the input's and the state's share of the gates, and the states

_PARAMETERS = "input hx params has_biases num_layers dropout train bidirectional batch_first".split()


def _lstm_cell(given: Tensor, carried: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    admit, forget, candidate, show = (carried + given).chunk(4, -1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru_cell(given: Tensor, carried: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
    given_gates, carried_gates = given.chunk(3, -1), carried.chunk(3, -1)
    reset, keep = ((carried_gates[gate] + given_gates[gate]).sigmoid() for gate in (0, 1))
    candidate = (given_gates[2] + carried_gates[2] * reset).tanh()
    return ((hidden - candidate) * keep + candidate,)


def _scan(
    step: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]],
    starts: Tensors,
    sequences: Tensors,
    constants: Tensors,
    is_reversed: bool,
) -> tuple[Tensors, Tensors]:
    """`step` maps states, a row of each sequence and the constants to new states and rows. Gives the last states, and
    those rows stacked."""
    length, operands = sequences[0].size(0), [*sequences, *constants]
    present = [item is not None for item in operands]

    def at(index: Any, states: Tensors, operands: Tensors) -> tuple[Tensors, Tensors]:
        rows = [None if item is None else item.select(0, index) for item in operands[: len(sequences)]]
        return step(states, rows, operands[len(sequences) :])

    def body(index: Any, *values: Tensor) -> list[Any]:
        states, stacks, rest = values[: len(starts)], values[len(starts) : len(carried)], values[len(carried) :]
        index = active().bound(length - 1 - index) if is_reversed else index
        news, rows = at(index, states, spread(rest, present))
        return [True, *news, *(stack.select_scatter(row, 0, index) for stack, row in zip(stacks, rows, strict=True))]

    # A first step tells the types, and nothing reads its values.
    states, rows = at(0, starts, operands)
    carried = [start.to(state.dtype).expand_as(state).contiguous() for start, state in zip(starts, states, strict=True)]
    carried += [row.new_zeros((length, *row.shape)) for row in rows]
    if private.forward_ad_level() >= 0:  # loops have no forward derivative
        for index in range(length):
            order = length - 1 - index if is_reversed else index
            states, rows = at(order, carried[: len(starts)], operands)
            pairs = zip(carried[len(starts) :], rows, strict=True)
            carried = [*states, *(stack.select_scatter(row, 0, order) for stack, row in pairs)]
    else:
        carried = loop_of(length, True, body, carried, selected(operands, present))[1:]
    return carried[: len(starts)], carried[len(starts) :]


class _Direction(NamedTuple):
    """One pass of one layer over the sequence."""

    cell: Cell
    is_reversed: bool

    def step(self, states: Tensors, rows: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        weight, bias, projection = weights
        carried = F.linear(states[0].to(weight.dtype), weight, bias)
        hidden, *others = self.cell(rows[0], carried, *states)
        states = [hidden if projection is None else F.linear(hidden.to(projection.dtype), projection), *others]
        return states, [carried, *states]

    def sweep(self, given: Tensor, weight: Tensor, bias: Any, projection: Any, *starts: Tensor) -> tuple[Tensor, ...]:
        """The last states; then, for each step, the state's share of the gates and the states."""
        finals, stacks = _scan(self.step, starts, [given], [weight, bias, projection], self.is_reversed)
        return *finals, *stacks

    def step_back(self, flowing: Tensors, rows: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        """The rows are the cell's operands, then the cotangents of what `step` stacks."""
        (weight, projection), count = weights, len(flowing)
        operands, to_carried, to_states = rows[: 2 + count], rows[2 + count], rows[3 + count :]
        to_hidden, *others = map(_plus, flowing, to_states)
        results, pull_back = torch.func.vjp(self.cell, *operands)[:2]
        to_cell = to_hidden if projection is None else to_hidden @ projection.conj()
        to_given, own, direct, *others = pull_back((to_cell.to(results[0].dtype), *others))
        to_carried = _plus(own, to_carried)
        return [direct + to_carried @ weight.conj(), *others], [to_given, to_carried, to_hidden]

    def before_each_step(self, start: Tensor, stack: Tensor) -> Tensor:
        start = start.to(stack.dtype).expand(1, *stack.shape[1:])
        joined = torch.cat([stack, start] if self.is_reversed else [start, stack])
        return joined.narrow(0, int(self.is_reversed), stack.size(0))


def _plus(total: Tensor, term: Tensor | None) -> Tensor:
    return total if term is None else total + term


def _over_all_steps(cotangents: Tensor, operands: Tensor) -> Tensor:
    """The gradient of the weight that each step has multiplied its operand by."""
    return cotangents.flatten(0, 1).t() @ operands.flatten(0, 1).to(cotangents.dtype).conj()


class _Sweep(torch.autograd.Function):
    """A loop's own derivative would run it again, and take a weight's gradient at each step. All that this one saves is
    among its results, so it can be differentiated again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(direction: _Direction, *operands: Any) -> tuple[Tensor, ...]:
        return direction.sweep(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.direction, ctx.count = inputs[0], len(output) // 2
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *output[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        direction, count = ctx.direction, ctx.count
        given, weight, bias, projection, *rest = ctx.saved_tensors
        starts, carried, stacks = rest[:count], rest[count], rest[count + 1 :]
        operands = [given, carried, *map(direction.before_each_step, starts, stacks)]
        flowing = [_plus(torch.zeros_like(stack[0]), last) for stack, last in zip(stacks, cotangents, strict=False)]
        sequences = [*operands, *cotangents[count:]]
        to_starts, (to_given, to_carried, to_hidden) = _scan(
            direction.step_back, flowing, sequences, [weight, projection], not direction.is_reversed
        )
        to_bias = None if bias is None else to_carried.sum((0, 1))
        to_projection = None if projection is None else _over_all_steps(to_hidden, direction.cell(*operands)[0])
        return None, to_given, _over_all_steps(to_carried, operands[2]), to_bias, to_projection, *to_starts


def _looped(direction: _Direction, x: Tensor, weights: Tensors, starts: Tensors) -> Sequence[Tensor]:
    """The output, then the last states."""
    given = F.linear(x, weights[0], weights[2])
    # Autocast has chosen the dtype of the products.
    recurrent = [item if item is None or given.dtype == x.dtype else item.to(given.dtype) for item in weights]
    operands: Tensors = [item if item is None else item.clone() for item in (recurrent[1], *recurrent[3:], *starts)]
    sweep = direction.sweep if private.forward_ad_level() >= 0 else functools.partial(_Sweep.apply, direction)
    with private.without_autocast():
        found = sweep(given, *operands)
    return found[len(starts) + 1].clone(), *found[: len(starts)]


def _one_step(cell: Cell, function: Any, *args: Any, **kwargs: Any) -> Any:
    """torch would call a kernel of its own on a GPU, and update the gates in place on a CPU. Neither fuses."""
    if kwargs or len(args) != 6 or args[0].dim() != 2 or args[0].dtype not in (torch.float32, torch.float64):
        return function(*args, **kwargs)
    x, given, to_input, to_state, input_bias, state_bias = args
    states = list(given) if cell is _lstm_cell else [given]
    gates = F.linear(x, to_input, input_bias), F.linear(states[0], to_state, state_bias)
    count = 4 if cell is _lstm_cell else 3
    fits = all(same_extents(gate.shape, (*s.shape[:-1], count * s.size(-1))) for gate in gates for s in states)
    if (
        not fits
        or torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
        or len({tensor.dtype for tensor in (x, *states)}) > 1
    ):
        return function(*args)
    results = cell(*gates, *states)
    return results if cell is _lstm_cell else results[0]


def _layers(cell: Cell, function: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    if "batch_sizes" in named or isinstance(named.get("has_biases"), list | tuple):
        raise active().refusal("packed sequences cannot be compiled", "Run on the padded batch, and mask by length.")
    x, starts, params, has_biases, layers, dropout, is_training, is_both, is_batch_first = operator.itemgetter(
        *_PARAMETERS
    )(named)
    starts, sides = list(starts) if isinstance(starts, list | tuple) else [starts], 1 + bool(is_both)
    each, left_over = divmod(len(params), layers * sides)
    own = 4 if has_biases else 2
    if x.dim() != 3 or any(start.dim() != 3 or start.size(0) != layers * sides for start in starts):
        raise RuntimeError(f"{function.__name__} needs a 3-D input, and 3-D states with {layers * sides} rows")
    if left_over or each not in (own, own + (cell is _lstm_cell)):
        raise RuntimeError(f"{function.__name__} got an incorrect number of parameters: {len(params)}")
    x, finals = x.transpose(0, 1) if is_batch_first else x, []
    private.check(x.size(0) > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    with private.enable_python_dispatcher():  # a loop's index is a symbol
        for layer in range(layers):
            if layer and is_training and dropout:
                x = x * (torch.empty_like(x).bernoulli_(1 - dropout).div_(1 - dropout) if dropout < 1 else 0)
            outputs = []
            for side in range(sides):
                row, direction = layer * sides + side, _Direction(cell, bool(side))
                mine = params[row * each : (row + 1) * each]
                weights = [*mine[:own], *[None] * (4 - own), mine[own] if each > own else None]
                output, *last = _direction(direction, x, weights, [start[row] for start in starts])
                outputs.append(output)
                finals.append(last)
            x = torch.cat(outputs, -1) if is_both else outputs[0]
        return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _direction(direction: _Direction, x: Tensor, weights: Tensors, starts: Tensors) -> Sequence[Tensor]:
    def looped(x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        return _looped(direction, x, [*rest[:4], None], rest[4:])

    if direction.cell is _lstm_cell and weights[4] is None and _fit_together(x, weights, starts):
        return fused_lstm.layer(looped, direction.is_reversed, x, *weights[:4], *starts)
    return _looped(direction, x, weights, starts)


def _fit_together(x: Tensor, weights: Tensors, starts: Tensors) -> bool:
    """Whether an LSTM's operands have just their usual sizes. The ops of the loop broadcast others, or refuse them."""
    size = starts[0].size(1)
    shapes = [(4 * size, x.size(2)), (4 * size, size), (4 * size,), (4 * size,), *[(x.size(1), size)] * 2]
    pairs = zip((*weights[:4], *starts), shapes, strict=True)
    return all(item is None or same_extents(item.shape, shape) for item, shape in pairs)


RULES: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_layers, _lstm_cell),
    torch.gru: functools.partial(_layers, _gru_cell),
    torch.lstm_cell: functools.partial(_one_step, _lstm_cell),
    torch.gru_cell: functools.partial(_one_step, _gru_cell),
    torch.rnn_tanh: functools.partial(_layers, lambda given, carried, hidden: ((carried + given).tanh(),)),
    torch.rnn_relu: functools.partial(_layers, lambda given, carried, hidden: ((carried + given).relu(),)),
}
