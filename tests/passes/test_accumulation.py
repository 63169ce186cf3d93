"""A loop's backward pass costs as much as each step touches, also where the step is inside a branch."""

import re

import torch
from differential import check

import kcompile


def experts(x, weights, choice):
    out = torch.zeros_like(x)
    for expert in choice.bincount().nonzero():
        if expert[0] == 2:
            continue
        (rows,) = torch.where(choice == expert[0])
        out.index_add_(0, rows, torch.tanh(x[rows] @ weights[expert[0]]))
    return out


def arguments():
    return torch.randn(30, 12, requires_grad=True), torch.randn(5, 12, 12, requires_grad=True), torch.randint(5, (30,))


def test_gradients_are_added_in_place(target):
    check(experts, *arguments(), target=target, grad=True, strict=False)


def test_no_step_fills_or_copies_a_whole_total_or_runs_a_third_time():
    program = kcompile.emit(experts, "host", *arguments())
    assert len(re.findall(r"host.alloc : !tensor.of<f32\[5, 12, 12\]", program)) == 1
    assert program.count("apply tanh") == 2


def test_second_derivatives():
    x, weights, choice = arguments()
    found = []
    for function in (experts, kcompile.compile(experts)):
        (first,) = torch.autograd.grad(function(x, weights, choice).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), (x, weights)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_a_branch_takes_over_only_what_nothing_reads_afterwards(target):
    def function(x, index):
        kept, spent = x * 2, x + 1
        first, second = kept, spent
        if x.sum() > 0:
            first, second = kept.index_fill(0, index, 7), spent.index_add(0, index, x[:2])
            if x.max() < 2:
                second = second * spent
        return first + 0, second, kept

    for sign in (1, -1):
        check(function, sign * torch.rand(6), torch.tensor([1, 4]), target=target)
