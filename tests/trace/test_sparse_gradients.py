"""Lookups with `sparse=True` give eager's gradient: its layout, its values, and the rows that have entries."""

import pytest
import torch
import torch.nn.functional as F
from device_slips import watching
from differential import on_target

import kcompile

OFFSETS = [0, 0, 2, 5]


def bag(table, ids, **options):
    return F.embedding_bag(ids, table, torch.tensor(OFFSETS, device=ids.device), sparse=True, **options)


def lookup(table, ids, **options):
    return F.embedding(ids, table, sparse=True, **options)


def in_a_loop(table, ids, weights):
    total = weights[0]
    for step in range(20):
        total = total + lookup(table, ids[step % 6]).sum() * total.cos()
    return total


FUNCTIONS = {
    "rows": lambda table, ids, weights: lookup(table, ids[:6].view(2, 3).int()),
    "padding": lambda table, ids, weights: lookup(table, ids, padding_idx=-17),
    "raw": lambda table, ids, weights: torch.embedding(table, ids, -1, False, True),
    "weighted sum": lambda table, ids, weights: bag(table, ids, mode="sum", per_sample_weights=weights, padding_idx=3),
    "mean": lambda table, ids, weights: bag(table, ids, mode="mean", padding_idx=3),
    "bags of one size": lambda table, ids, weights: F.embedding_bag(ids[:6].view(3, 2), table, sparse=True),
    "twice": lambda table, ids, weights: lookup(table, ids).sum(0) * bag(table, ids.flip(0)),
    "also densely": lambda table, ids, weights: lookup(table, ids) * table.sum(0),
    "scaled": lambda table, ids, weights: lookup(table * weights.detach()[:4] / 2, ids),
    "gather": lambda table, ids, weights: table.gather(0, ids[:6].view(2, 3), sparse_grad=True),
    "in a branch": lambda table, ids, weights: lookup(table, ids) if ids.sum() % 2 else lookup(table, ids // 2),
    "in a loop": in_a_loop,
}


def gradients(function, *arguments):
    table, ids, weights = (item.clone().requires_grad_(item.is_floating_point()) for item in arguments)
    function(table, ids, weights).sin().sum().backward()
    return table.grad.coalesce() if table.grad.is_sparse else table.grad, weights.grad


def arguments(count):
    return torch.randn(20, 4), torch.cat([torch.tensor([3, 5, 5]), torch.randint(20, (count - 3,))]), torch.rand(count)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    compiled = kcompile.compile(FUNCTIONS[name], strict=True)
    for count in (7,) if name == "in a loop" else (7, 12, 9):
        given = arguments(count)
        torch.testing.assert_close(gradients(compiled, *given), gradients(FUNCTIONS[name], *given))
    assert kcompile.compilations(compiled) <= 2 + (name == "in a branch")  # a branch is split for each size


def test_on_every_target(target):
    function, given = FUNCTIONS["weighted sum"], on_target(arguments(8), target)
    compiled = kcompile.compile(function, target=target, strict=True)
    with watching(function, given, {}):
        torch.testing.assert_close(gradients(compiled, *given), gradients(function, *given))


def test_nothing_has_the_size_of_the_table():
    table, ids = kcompile.spec("f32[1000003,4]", requires_grad=True), kcompile.spec("i64[9]")
    backward = kcompile.emit(FUNCTIONS["twice"], "host", table, ids, None).split("host.func")[-1]
    allocations = [line for line in backward.splitlines() if "host.alloc" in line]
    assert allocations and not any("1000003" in line for line in allocations)


def test_rows_are_renormalised():
    found = []
    for wrap in (lambda module: module), kcompile.compile:
        torch.manual_seed(0)
        module = torch.nn.EmbeddingBag(9, 4, max_norm=0.5, sparse=True)
        wrap(module)(torch.tensor([[1, 2], [2, 7]])).square().sum().backward()
        found.append((module.weight, module.weight.grad.coalesce()))
    torch.testing.assert_close(*found)


def test_second_derivatives():
    def penalised(function):
        def loss(table, ids, weights):
            (first,) = torch.autograd.grad(function(table, ids, weights).sum(), weights, create_graph=True)
            return first

        return loss

    def score(table, ids, weights):
        return (lookup(table, ids) * weights[:, None]).tanh()

    given = arguments(7)
    torch.testing.assert_close(*(gradients(penalised(f), *given) for f in (kcompile.compile(score), score)))


def test_a_sparse_gradient_inside_the_function_is_refused():
    def step(table, ids):
        return torch.autograd.grad(lookup(table, ids).sum(), table)

    with pytest.raises(kcompile.CompileError, match="a sparse gradient cannot be taken inside"):
        kcompile.compile(step)(torch.randn(5, 2, requires_grad=True), torch.tensor([1]))
