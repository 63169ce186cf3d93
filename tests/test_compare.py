"""The comparator must object to each kind of difference, or no differential test means anything."""

import pytest
import torch

from kcompile.compare import differences, replicate


def overwrite_neighbour(x):
    x.as_strided((1,), (1,), 0).fill_(9)
    return x + 1


@pytest.mark.parametrize(
    ("eager", "candidate", "complaint"),
    [
        (lambda x: x + 1, lambda x: x + 1.001, "differs in 6 of 6 elements"),
        (lambda x: x + 1, lambda x: (x + 1).double(), "has dtype"),
        (lambda x: x + 1, lambda x: (x + 1)[None], "has shape"),
        (lambda x: x + 1, lambda x: (x + 1,), "the result holds"),
        (lambda x: x / 0, lambda x: x * 1e30, "eager's is"),
        (lambda x: 3, lambda x: 3.0, "is a float"),
        (lambda x: x.add_(1) * 1, lambda x: x + 1, "args[0] differs"),
        (lambda x: x[1:], lambda x: x[1:].clone(), "shares no memory"),
        (lambda x: (x + 1, x + 1), lambda x: (x + 1,) * 2, "shares memory"),
        (lambda x: x + 1, overwrite_neighbour, "the memory around args[0]"),
    ],
)
def test_a_difference_is_found(eager, candidate, complaint):
    args = (torch.randn(8)[2:],)
    assert not differences(eager, eager, args)
    assert complaint in differences(eager, candidate, args)[0]


def test_gradients_are_compared_on_request():
    args = (torch.randn(5, requires_grad=True),)
    eager, candidate = (lambda x: x * 2), (lambda x: x + x.detach())
    assert not differences(eager, candidate, args)
    assert "gradient of args[0] differs" in differences(eager, candidate, args, grad=True)[0]


def test_no_tolerance_tells_zeros_apart():
    assert differences(lambda x: -x, lambda x: 0 - x, (torch.zeros(3),), tol=0)


def test_a_result_more_accurate_than_eager_agrees():
    args = (torch.randn(50) * 100,)
    assert not differences(lambda x: (x + 1e5) - 1e5, lambda x: x.clone(), args)
    assert differences(lambda x: (x + 1e5) - 1e5, lambda x: x + 0.1, args)


def test_replicas_keep_strides_and_overlap():
    buffer = torch.arange(20.0)
    first, second = replicate((buffer[2:12:2], buffer[4:].view(4, 4).t()))
    first[1] = -1
    assert (first.stride(), second.stride(), second[0, 0], buffer[4]) == ((2,), (1, 4), -1, 4)


def test_a_module_is_compared_with_its_state_and_left_as_it_was():
    norm, args = torch.nn.BatchNorm1d(3), (torch.randn(5, 3),)
    assert not differences(norm, lambda x: norm(x), args, grad=True)
    assert "self.running_mean differs" in differences(norm, lambda x: [norm(x), norm(x)][0], args)[0]
    assert norm.num_batches_tracked == 0
