"""The ways in which people write a loop whose length changes: each stays one loop."""

import numpy
import pytest
import torch
from differential import assert_same

import kcompile


def zipped(rows):
    state = torch.zeros(2)
    for count, (row, pair) in enumerate(zip(rows, rows.flip(0).t().unbind(1), strict=True), start=1):
        state = state + (row * pair - state) / count
    return state


def comprehensions(rows):
    discounted = sum(rows[step] * 0.9**step for step in range(len(rows)))
    return torch.stack([rows[step] * step for step in range(len(rows))]) + discounted


def reads_its_last_state(rows):
    states = [rows[0]]
    for row in rows:
        states.append((states[-1] + row).tanh())
    return torch.stack(states[::-1]), states[-1], len(states)


def returns_its_logs(rows):
    state, states, sums = rows[0], [], []
    for row in rows:
        state = state * row
        states += [state]
        sums.append(state.sum().item())
    return torch.vstack(states), sum(item * item for item in states), sums


def stops_early(rows):
    state, norms = rows[0].clone(), []
    for row in rows:
        state += row.abs()
        norms.append(state.sum())
        if state.sum() > 6:
            break
    return torch.stack(norms)


def counts_by_hand(rows):
    step, state = 0, rows[0]
    while step < len(rows):
        state, step = (state + rows[step]).sin(), step + 1
    return state


def writes_through_an_outer_view(rows):
    field = rows.clone()
    inner = field[1:-1]
    for _ in range(len(rows)):
        inner += 0.1 * (field[2:] + field[:-2] - 2 * inner)
    return field


@pytest.mark.parametrize(
    "program",
    [
        zipped,
        comprehensions,
        reads_its_last_state,
        returns_its_logs,
        stops_early,
        counts_by_hand,
        writes_through_an_outer_view,
    ],
)
def test_a_changing_length_compiles_twice(program):
    compiled = kcompile.compile(program, strict=True)
    assert_same(program, compiled, torch.randn(2, 2), target="cpu")
    for length in (7, 12):
        assert_same(program, compiled, torch.randn(length, 2).double().requires_grad_(), target="cpu", grad=True)
    assert kcompile.compilations(compiled) == 2


def test_a_generator_made_inside_is_drawn_from_at_each_step():
    def jitter(x):
        generator = numpy.random.RandomState(0)
        for _ in range(20):
            x = x + generator.rand()
        return x

    assert_same(jitter, kcompile.compile(jitter), torch.zeros(2), target="cpu")


def test_a_list_sees_later_writes_to_its_items():
    def running(rows):
        total, totals = rows[0], []
        for row in rows:
            total = total + row
            totals.append(total)
        total.zero_()
        return torch.stack(totals)

    assert_same(running, kcompile.compile(running), torch.randn(18, 2), target="cpu")


def test_a_loop_that_draws_and_trains_stays_a_loop():
    def diffuse(x):
        for _ in range(40):
            x = torch.nn.functional.dropout(x.tanh(), 0.1) + 0.3 * x * torch.randn_like(x)
        return x, torch.rand(2)

    x = torch.randn(5, 3).t().requires_grad_()
    assert_same(diffuse, kcompile.compile(diffuse), x, target="cpu", grad=True)
    assert "host.while" in kcompile.emit(diffuse, "tensor", x)
