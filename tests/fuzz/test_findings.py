"""Programs on which the fuzzer once found a fault, cut down."""

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check


def test_a_long_mask_of_several_dimensions(target):
    check(lambda x: x[x > 0], torch.randn(1000, 17), target=target)


@pytest.mark.parametrize(
    "use",
    [
        lambda v: v[v != 0].sign().sum(),
        lambda v: v[v != 0].flip(0).roll(1).cumsum(0),
        lambda v: F.pad(torch.cat([v[v > 0], v[v < 0]]), (1, 1)),
        lambda v: v.clone().index_put_((v > 0,), v[v > 0] * 2),
    ],
)
def test_a_mask_over_a_slice_that_has_become_empty(target, use):
    def program(x):
        return use(x[..., 1:-1])

    compiled = check(program, torch.randn(10, 4), target=target)
    for x in (torch.randn(8, 2), torch.zeros(7, 5)):
        assert_same(program, compiled, x, target=target)


def test_the_tail_of_a_long_sum_is_wider_than_its_running_total(target):
    check(lambda x: x.sign().sum(1), torch.randn(20, 2750), target=target)


def test_a_deviation_whose_square_overflows(target):
    check(lambda x: x.std(1), torch.randn(3, 50) * 1e25, target=target)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_vector_times_a_matrix_shares_memory_with_its_views(target, needs_gradient):
    def program(vector, matrix):
        product = vector @ matrix
        product[0] += 1
        return product[::2], product

    vector = torch.randn(5, requires_grad=needs_gradient)
    check(program, vector, torch.randn(5, 4), target=target, grad=needs_gradient)


def test_runs_of_equal_rows(target):
    def program(x):
        return x.unique_consecutive(dim=0), *x.unique(return_inverse=True, return_counts=True)

    check(program, torch.randint(2, (20, 2)).float(), target=target, strict=False)
