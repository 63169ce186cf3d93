"""Jumping over what a mask hides changes no result."""

import math

import pytest
import torch
from differential import check, check_raises

import kcompile


def masked_softmax(scores, lengths):
    position = torch.arange(scores.size(-1))
    hidden = (position > position[: scores.size(-2), None]) | (position >= lengths[:, None, None])
    return (scores / 3).masked_fill(hidden, -math.inf).softmax(-1)


def test_a_softmax_neither_reads_nor_exponentiates_hidden_vectors(processor, guarded):
    scores, lengths = torch.randn(26, 203, 203), torch.randint(1, 204, (26,))
    lengths[3] = 0  # All its rows are NaN.
    scores[:, 0, 1:], scores[5, 9, 2] = math.nan, math.nan
    assert kcompile.emit(masked_softmax, "host", scores, lengths).count("skips = ") == 2
    check(masked_softmax, scores, lengths, target="cpu")


@pytest.mark.parametrize("side", [0, 1])
def test_either_choice_is_skipped_unless_floats_decide(side):
    def padded(x, lengths):
        return torch.where((torch.arange(300) < lengths[:, None]) != side, *(x.tanh(), 2.0)[:: 1 - 2 * side])

    x, lengths = torch.randn(5, 300), torch.tensor([0, 1, 64, 299, 300])
    assert "skips = " in kcompile.emit(padded, "host", x, lengths)
    check(padded, x, lengths, target="cpu")
    assert "skips = " not in kcompile.emit(lambda x: torch.where(x > 0, x.tanh(), 2.0), "host", x)


def by_type(x, source, target, kinds):
    chosen = kinds == 1
    return torch.zeros_like(x).index_add(0, target[chosen], x[source[chosen]])


def test_the_rows_of_unselected_edges_are_passed_over(processor):
    x, (source, target), kinds = torch.randn(50, 40), torch.randint(50, (2, 900)), torch.randint(4, (900,))
    source[kinds == 2] = 1000
    assert "guarded" in kcompile.emit(by_type, "host", x, source, target, kinds)
    check(by_type, x, source, target, kinds, target="cpu")
    check_raises(by_type, x, source, target, kinds - 1, target="cpu", error=IndexError)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_hidden_entry_is_zero_unless_the_rows_peak_makes_it_nan(processor, dtype):
    def weights(scores, lengths):
        scores = scores.masked_fill(torch.arange(200) >= lengths[:, None], -math.inf)
        return (scores - scores.amax(1, keepdim=True)).exp()

    scores, lengths = torch.randn(5, 200, dtype=dtype), torch.tensor([0, 70, 70, 70, 200])
    scores[1, 3], scores[2, 69] = math.inf, math.nan
    assert kcompile.emit(weights, "host", scores, lengths).count("apply exp") == 1
    check(weights, scores, lengths, target="cpu")
