"""Programs on which the fuzzer once found a fault, cut down."""

import torch
from differential import check


def test_a_long_mask_of_several_dimensions(target):
    check(lambda x: x[x > 0], torch.randn(1000, 17), target=target)
