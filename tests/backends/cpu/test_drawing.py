"""Random numbers that a kernel makes are eager's, bit for bit, and leave the generator where eager leaves it."""

import pytest
import torch
import torch.nn.functional as F

import kcompile
from kcompile.backends.cpu import twister


def draws(x):
    first = torch.randn(3)
    masks = F.dropout(x.t(), 0.2), torch.empty_like(x, dtype=torch.bool).bernoulli_()
    return first, *masks, torch.rand(x.shape), torch.rand_like(x.t(), dtype=torch.float64), torch.randn(())


def test_draws_are_eagers_at_any_size_and_place_in_the_stream():
    compiled = kcompile.compile(draws)
    for seed, rows in enumerate((100, 39, 2, 78, 1001)):
        x, found = torch.randn(rows, 40), []
        for function in (draws, compiled):
            torch.manual_seed(seed)
            torch.rand(312 * seed)
            found.append((*function(x), torch.get_rng_state()))
        assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(*found, strict=True))
    calls = [call.name for call in kcompile.explain(compiled, x).library_calls]
    assert calls.count(twister.CALLEE) == 4


@pytest.mark.parametrize("counts", [(0, 1, 623, 1), (624, 624), (625, 623, 0, 1248)])
def test_words_leave_the_generator_as_single_draws_do(counts):
    ours, theirs = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    for count in counts:
        assert len(twister.random_words(count, ours)) == len(torch.rand(count, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())


def test_a_chance_outside_its_range_is_refused():
    with pytest.raises(RuntimeError, match="p to be in"):
        kcompile.compile(lambda x: torch.empty_like(x).bernoulli_(1.5))(torch.ones(5000))
