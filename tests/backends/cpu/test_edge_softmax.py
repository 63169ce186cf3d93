"""A softmax over each node's edges shares one kernel with its weighted sum, with several heads in each vector."""

import math

import pytest
import torch
from differential import check, check_raises

import kcompile


def attend(h, left, right, src, dst):
    score = left[src] + right[dst]
    peak = torch.zeros_like(left).scatter_reduce(0, dst[:, None].expand_as(score), score, "amax", include_self=False)
    weight = (score - peak[dst]).exp()
    alpha = weight / torch.zeros_like(left).index_add(0, dst, weight)[dst]
    return torch.zeros_like(h).index_add(0, dst, alpha[..., None] * h[src])


def arguments(heads, width, dtype=torch.float32):
    """Some nodes have no edges, and one has hundreds."""
    floats = (torch.randn(shape, dtype=dtype) * 3 for shape in [(601, heads, width), (601, heads), (601, heads)])
    return *floats, torch.randint(601, (3001,)), (torch.rand(3001) ** 4 * 590).long()


@pytest.mark.parametrize(
    ("heads", "width", "dtype"),
    [(8, 8, torch.float32), (5, 8, torch.float64), (4, 16, torch.float64), (11, 2, torch.float64)],
)
def test_it_is_a_sort_and_one_kernel_with_two_walks(heads, width, dtype, processor, guarded):
    given = arguments(heads, width, dtype)
    given[1][7] = -math.inf
    check(attend, *given, target="cpu", kernels=2)
    program = kcompile.emit(attend, "host", *given)
    assert program.count("loops.fold") == 2
    # Very narrow heads may be cheaper with the heads alone in the lanes.
    assert width < 8 or "way = repeated, narrow" in program


@pytest.mark.parametrize(("heads", "width"), [(4, 16), (5, 16), (3, 24), (1, 64), (19, 2)])
def test_gradients(heads, width):
    given = [item.requires_grad_() if item.is_floating_point() else item for item in arguments(heads, width)]
    check(attend, *given, target="cpu", grad=True)


def test_heads_that_fill_several_steps_share_one_walk_for_the_weighted_sum(processor):
    given = arguments(8, 16)
    program = kcompile.emit(check(attend, *given, target="cpu"), "host", *given)
    assert "loops.apply exp" not in program.rpartition("host.launch")[2]


def test_a_score_that_a_heads_lanes_share_is_worked_out_once(processor, guarded):
    def scored(h, left, right, src, dst):
        return attend(h, left, (h * h[0]).sum(2), src, dst)

    given = arguments(8, 8)
    program = kcompile.emit(check(scored, *given, target="cpu"), "host", *given).rpartition("host.launch")[2]
    assert "each_lane" not in program


def test_saving_for_the_backward_pass_leaves_the_heads_in_one_vector(processor, guarded):
    given = [item.requires_grad_() if item.is_floating_point() else item for item in arguments(8, 8)]
    compiled = check(attend, *given, target="cpu", grad=True)
    forward = kcompile.emit(compiled, "host", *given).partition("attend_backward")[0]
    assert "way = repeated, narrow" in forward and forward.count("loops.apply exp") == 2


@pytest.mark.parametrize("which", [3, 4])
def test_both_indices_stay_checked(which):
    given = arguments(4, 16)
    given[which][1234] = 601
    check_raises(attend, *given, target="cpu", error=IndexError)


def test_weights_that_may_be_huge_are_divided_first():
    def mean(h, left, right, src, dst):
        weight = (left[src] * 0 + 80).exp()
        alpha = weight / torch.zeros_like(left).index_add(0, dst, weight)[dst]
        return torch.zeros_like(h).index_add(0, dst, alpha[..., None] * (h[src].abs() * 1e4))

    assert check(mean, *arguments(4, 16), target="cpu")(*arguments(4, 16)).isfinite().all()


@pytest.mark.parametrize("step", [1, 3, 20])
def test_repeated_elements_as_values_and_as_indices(step, processor, guarded):
    def function(x, table, index):
        place = torch.arange(150) // 4 * step
        return x[:, place].sin() * 2, table[index[place]] + x[0, place]

    check(function, torch.randn(3, 37 * step + 1), torch.randn(9), torch.randint(9, (37 * step + 1,)), target="cpu")
