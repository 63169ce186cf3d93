"""Results lie in memory as eager's do, with constant sizes and with symbolic ones."""

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, geometry

import kcompile


def of_an_image(x):
    padded = [F.pad(x, (2, 1, 0, 1), mode) for mode in ("reflect", "replicate", "constant", "circular")]
    normalised = F.batch_norm(x, None, None, training=True)
    resampled = F.interpolate(x, scale_factor=2.0), F.avg_pool2d(x, 2), F.channel_shuffle(x, 2)
    return *padded, *resampled, normalised, x.roll(1, 2), x // 0.5, x.copysign(x.contiguous()), x.flip(1), x.cumsum(2)


def of_a_signal(x):
    signal = x[0].transpose(1, 2)
    return F.interpolate(signal, scale_factor=2.0), F.max_pool1d(signal, 2), signal.xlogy(signal.contiguous().abs())


def of_indices(x):
    index, found = (x[0, 0] > 0).long().t(), (x > 0).nonzero()
    return x[index], x[:, index], x[index, :, index.t().contiguous().t()], x[0, 0, 0][index], found, found + 1


@pytest.mark.parametrize("function", [of_an_image, of_a_signal, of_indices])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)], ids=["channels last", "reversed"])
def test_strides_are_eagers(function, order):
    compiled = kcompile.compile(function)
    for side in 4, 6:
        x = torch.randn(2, 4, side, 5).permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
        assert list(map(geometry, compiled(x))) == list(map(geometry, function(x)))
        assert_same(function, compiled, x, target="cpu")


def test_a_write_reaches_only_what_eager_shares():
    def write_through_a_reshape(x, index):
        found, gathered = x.nonzero(), x[0][index.t()]
        found.reshape(-1).zero_()
        gathered.contiguous().zero_()
        return found, gathered

    arguments = torch.ones(3, 4), torch.randint(4, (2, 5))
    assert_same(write_through_a_reshape, kcompile.compile(write_through_a_reshape), *arguments, target="cpu")
