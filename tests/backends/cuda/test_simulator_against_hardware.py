"""The same PTX in the simulator and on a real GPU. Where no order is left open, the bits must agree."""

import pytest
import torch

import kcompile
from kcompile.backends.cuda import ptx
from kcompile.compare import tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROGRAMS = {
    "a row reduction": lambda x, index: (x * x + 1).sqrt().sum(1) / x.amax(1),
    "skewed rows": lambda x, index: x - (x * x).sum(1, keepdim=True),
    "columns": lambda x, index: x.sum(0),
    "a scan": lambda x, index: (x * 100).long().cumsum(1),
    "halves": lambda x, index: (x.bfloat16() * 3, x.half() / 7),
    "conversions": lambda x, index: ((x * 1e10).int(), x.double() / 3, (x * 50).long() % 7),
    "gathered rows": lambda x, index: x[index, :64].sum(0),
    "a scatter of maxima": lambda x, index: x[0].scatter_reduce(0, index, x[1, index % 5], "amax"),
    "vector atomics": lambda x, index: x.new_zeros(300, 64).index_add(0, index, x[index, :64].round()),
    "a histogram": lambda x, index: index.new_zeros(4).index_add(0, index % 4, index << 30),
    "a product in tiles": lambda x, index: (x[index, :32] * 2 @ x[:32, :32]).relu(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_bit_for_bit(name):
    x, index, arch = torch.randn(300, 1001), torch.randint(300, (5000,)), ptx.architecture_for("cuda", None)
    simulated = kcompile.compile(PROGRAMS[name], target="cuda-sim", arch=arch, strict=True)(x, index)
    real = kcompile.compile(PROGRAMS[name], target="cuda")(x.cuda(), index.cuda())
    for ours, expected in zip(tensors(real), tensors(simulated), strict=True):
        assert torch.equal(ours.cpu(), expected)
