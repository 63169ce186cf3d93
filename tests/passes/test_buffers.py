"""Updating in place: it happens where it is safe, and only there."""

import pytest
import torch
from differential import check

import kcompile


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def rotate(x, y):
    total = x + y
    x.sub_(y)
    y.copy_(total)


def keep_the_old_value(x, y):
    old = x * 1
    x.add_(y)
    return old, x.sum(0)


def reuse_the_start(x, y):
    start = x @ y
    return start.index_add(0, torch.arange(len(x), device=x.device) // 2, y), start


def shift_in_a_loop(x, y):
    state = x @ y
    while state.amax() < 200:
        state = state.roll(1, 0).abs() + state.t().abs() + 1
    return state


def view_of_a_dead_product(x, y):
    product = x @ y
    return (product + 1) @ product.t(), product[1:] * 2


HAZARDS = {
    "swap": swap,
    "rotate": rotate,
    "old value": keep_the_old_value,
    "own transpose": lambda x, y: x.copy_(x.t() + y),
    "own reverse": lambda x, y: x.add_(x.flip(1)),
    "own neighbour": lambda x, y: x[1:].copy_(x[:-1] * 2),
    "own first row": lambda x, y: x.sub_(x[0].clone()),
    "own first column": lambda x, y: x.sub_(x[:, :1].clone()),
    "own row sums": lambda x, y: x.div_(x.abs().sum(1, keepdim=True) + 1),
    "own scan": lambda x, y: x.copy_(x.cumsum(1)),
    "scatter of itself": lambda x, y: x.index_add_(0, torch.arange(len(x), device=x.device).flip(0) // 2, x * 1),
    "temporary's transpose": lambda x, y: (lambda product: product + product.t())(x @ y),
    "start used later": reuse_the_start,
    "view of a temporary": view_of_a_dead_product,
    "carried": shift_in_a_loop,
    "equal results": lambda x, y: (x + y, x + y, x.clone()),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name, target):
    x, y = (torch.randint(-3, 4, (37, 37)).float() for _ in range(2))
    check(HAZARDS[name], x, y, target=target, strict=False)


def test_a_pointwise_update_needs_no_copy():
    def step(position, velocity):
        velocity.mul_(0.9)
        position.add_(velocity)

    explanation = kcompile.explain(step, kcompile.spec("f32[1000000]"), kcompile.spec("f32[1000000]"))
    assert (len(explanation.kernels), explanation.temporary_bytes) == (1, 0)


FEW_ROWS = {
    "index_add_": lambda table, index, rows: table.index_add_(0, index, rows),
    "assignment": lambda table, index, rows: table.__setitem__(index, rows),
    "read, then write": lambda table, index, rows: table.__setitem__(index, table[index] * 0.9 + rows),
    "slice": lambda table, index, rows: table[5:21].add_(rows),
}


@pytest.mark.parametrize("name", FEW_ROWS)
def test_a_few_rows_of_a_large_table_are_updated_where_they_are(name):
    function = FEW_ROWS[name]
    check(function, torch.randn(300, 64), torch.randperm(300)[:16], torch.randn(16, 64), target="cpu")
    specs = [kcompile.spec(text) for text in ("f32[1000000,64]", "i64[16]", "f32[16,64]")]
    assert kcompile.explain(function, *specs).temporary_bytes <= 16 * 64 * 4
    assert "< 1000000 {" not in kcompile.emit(function, "loops", *specs)


def test_temporaries_are_freed_after_their_last_use():
    def layers(x, weight):
        for _ in range(10):
            x = (x @ weight).relu()
        return x

    explanation = kcompile.explain(layers, kcompile.spec("f32[512,512]"), kcompile.spec("f32[512,512]"))
    assert explanation.temporary_bytes <= 2 * 512 * 512 * 4
