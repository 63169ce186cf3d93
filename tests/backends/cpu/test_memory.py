"""The pool of large blocks: memory is used again only when nothing of the user's can see it."""

import io
import weakref

import pytest
import torch

import kcompile
from kcompile.backends.cpu import memory

SIZE = 100_000
plus = kcompile.compile(lambda x, y: x + y)


def filled(value):
    return plus(torch.zeros(SIZE), torch.tensor(float(value)))


@pytest.fixture(autouse=True)
def empty_pool():
    """Only a size that has come before is pooled."""
    filled(0)
    memory.release()


def test_a_size_that_comes_once_is_not_held():
    storage = weakref.ref(plus(torch.zeros(SIZE + 12_345), torch.tensor(1.0)).untyped_storage())
    assert storage() is None


def test_a_dropped_result_is_used_again():
    first = filled(1)
    address = first.data_ptr()
    del first
    in_its_way = torch.empty(SIZE)
    assert filled(2).data_ptr() == address != in_its_way.data_ptr()


def saved_for_backward(result):
    weight = torch.ones(SIZE, requires_grad=True)
    return weight, (weight * result).sum()


HOLDERS = {
    "tensor": (lambda result: result, lambda held: held),
    "view": (lambda result: result[5:9], lambda held: held),
    "detached": (lambda result: result.detach(), lambda held: held),
    "numpy": (lambda result: result.numpy(), torch.from_numpy),
    "storage": (lambda result: result.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "dlpack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "autograd": (saved_for_backward, lambda held: torch.autograd.grad(held[1], held[0])[0]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_result_that_is_held_keeps_its_values(holder):
    hold, read = HOLDERS[holder]
    held = hold(filled(1))
    for value in range(2, 5):
        filled(value)
    assert (read(held) == 1).all()


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.share_memory_, lambda x: x.resize_(2 * SIZE), lambda x: x.untyped_storage().resize_(0)],
    ids=["shared", "grown", "emptied"],
)
def test_a_block_that_the_user_changed_is_not_used_again(change):
    change(filled(1))
    result = filled(2)
    assert not result.is_shared() and result.untyped_storage().nbytes() == 4 * SIZE and (result == 2).all()


def test_a_reused_block_is_an_ordinary_tensor():
    with torch.inference_mode():
        filled(1)
    result = filled(2)
    assert not result.is_inference() and result._base is None and result._version == 0
    file = io.BytesIO()
    torch.save(result.requires_grad_(), file)
    assert len(file.getvalue()) < 4 * SIZE + 4096


def test_sizes_that_are_gone_do_not_stay_in_the_pool():
    storage = weakref.ref(filled(1).untyped_storage())
    for extra in range(1, 100):
        plus(torch.zeros(SIZE + extra), torch.tensor(1.0))
    assert storage() is None
