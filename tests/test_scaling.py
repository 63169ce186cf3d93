"""With more threads, the total work stays bounded and the longest thread's share falls. It is counted, not timed."""

import pytest
import torch
from benchmark.scaling import model


def scatter(rows):
    return lambda index, source: source.new_zeros(rows, *source.shape[1:]).index_add(0, index, source.exp())


@pytest.mark.parametrize(
    ("rows", "width"), [(20_000, 64), (300, 1), (4_000_000, 64)], ids=["sorted", "private copies", "owners"]
)
def test_each_way_to_share_a_scatter_scales(rows, width):
    found = model(scatter(rows), (torch.zeros(400_000, dtype=torch.int64), torch.empty(400_000, width)))
    assert all(total < 1.25 for total, _ in found.values())
    assert found[2][1] < 0.51 and found[16][1] < 0.08 and found[64][1] <= found[16][1]
