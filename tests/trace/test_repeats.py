"""Index arithmetic that each layer repeats is done once."""

import torch
from differential import check

import kcompile


def layers(x, edges):
    for _ in range(3):
        kept = edges[:, edges[0] != edges[1]]
        x = torch.zeros_like(x).index_add(0, kept[1], x[kept[0]].tanh()) / 4
    return x


def test_layers_share_one_selection_and_one_sort(target):
    check(layers, torch.randn(20, 3, requires_grad=True), torch.randint(20, (2, 90)), target=target, grad=True)
    program = kcompile.emit(layers, "host", torch.randn(900, 64, requires_grad=True), torch.randint(900, (2, 9000)))
    assert (program.count("host.bind"), program.count("loops.group")) == (1, 2)  # The backward pass sorts by source.


def test_a_mask_that_has_been_written_to_is_counted_again(target):
    def function(x, kinds):
        mask, twin = kinds > 0, kinds > 0
        first = x[mask]
        mask[0] = False
        return first, x[mask], x[twin], kinds + 1, kinds + True, kinds > 0.5

    check(function, torch.randn(9), torch.tensor([1, 0, 2, 0, 1, 1, 0, 3, 0]), target=target)


def test_equal_results_stay_tensors_of_their_own():
    first, second = kcompile.compile(lambda index: (index + 1, index + 1))(torch.arange(4))
    assert first.zero_().tolist() == [0] * 4 and second.tolist() == [1, 2, 3, 4]
