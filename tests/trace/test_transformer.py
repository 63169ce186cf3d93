"""`nn.TransformerEncoder` gives zeros at padded positions just where eager does."""

import pytest
import torch
from differential import assert_same
from torch import nn

import kcompile


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_padded_positions(mask_check):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), mask_check=mask_check).eval()
    nn.init.normal_(encoder.norm.bias)
    compiled, x = kcompile.compile(encoder), torch.randn(3, 4, 8)
    aligned = torch.arange(4) >= torch.tensor([[4], [2], [1]])
    with_a_hole = aligned.clone().index_put_((torch.tensor(0), torch.tensor(1)), torch.tensor(True))
    with torch.no_grad():
        for padding in aligned, with_a_hole:
            assert_same(encoder, compiled, x, None, padding, target="cpu")
        encoder.use_nested_tensor = False
        assert_same(encoder, compiled, x, None, aligned, target="cpu")
    encoder.use_nested_tensor = True
    assert_same(encoder, compiled, x, None, aligned, target="cpu")  # with gradients, eager computes every position
