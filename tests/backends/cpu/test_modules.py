"""How a program's kernels are shared out among LLVM modules."""

import pytest
import torch
from differential import check

import kcompile
from kcompile.backends.cpu import code, machine


@pytest.fixture
def linked(monkeypatch):
    """The object files and the symbols of each library."""
    found, link = [], machine.link
    monkeypatch.setattr(machine, "link", lambda *given: (found.append(given), link(*given))[1])
    return found


def hops(x, first, second):
    x = torch.zeros_like(x).index_add(0, first, x.sin())
    return torch.zeros_like(x).index_add(0, second, x.sin())


def test_equal_kernels_share_their_code_and_keep_their_lines(linked):
    x, index = torch.randn(50), torch.randperm(50)
    compiled = check(hops, x, index, index.flip(0), target="cpu", kernels=2)
    assert len(linked[0][1]) == 1
    with pytest.raises(kcompile.BoundsError, match="index_add.0, first"):
        compiled(x, index + 1, index)
    with pytest.raises(kcompile.BoundsError, match="index_add.0, second"):
        compiled(x, index, index + 1)


def test_kernels_that_share_maths_can_lie_in_several_modules(linked, monkeypatch):
    monkeypatch.setattr(code, "_MODULE_LENGTH", 0)
    monkeypatch.setattr(machine, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    tensors = [torch.randn(size) for size in range(20, 28)]
    check(lambda tensors: [x.sin().exp() for x in tensors], tensors, target="cpu", kernels=8)
    assert len(linked[0][0]) == 8
