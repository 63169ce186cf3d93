"""An op that was seen before is not given to fake tensors again, and still has the right result."""

import pytest
import torch
from differential import check, check_raises

from kcompile.trace.inference import Inferences
from kcompile.trace.private import guard_or_false
from kcompile.trace.symbols import Symbols


def test_repeated_layers_are_worked_out_once(monkeypatch):
    worked_out, remember = [], Inferences.remember
    monkeypatch.setattr(Inferences, "remember", lambda *given: (worked_out.append(given[2]), remember(*given))[1])

    def layers(x):
        x = x[x[:, 0] > 0]
        for scale in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8):
            x = (x * scale).t().sin().t()
        return x

    check(layers, torch.randn(9, 4), target="cpu")
    assert 1 <= worked_out.count(torch.ops.aten.mul.Tensor) <= 2


def test_masks_that_look_the_same_select_different_counts(target):
    def select(x, a, b):
        return x[a], x[a], x[b], a.nonzero(), a.nonzero(), b.nonzero()

    check(select, torch.randn(9), torch.arange(9) < 2, torch.arange(9) < 7, target=target, strict=False)


def test_a_repeated_view_is_of_its_own_base(target):
    def write(x, y):
        x[1:].t()[0].add_(1)
        y[1:].t()[0].add_(2)
        first, second = x.split(2), y.split(2)
        return first[1].mul_(3), second[1].mul_(4)

    check(write, torch.randn(4, 3), torch.randn(4, 3), target=target)


def test_numbers_of_different_types_promote_differently(target):
    check(lambda x: (x * 1, x * 1.0, x * True, x * 2.5), torch.arange(4) > 1, target=target)


@pytest.mark.parametrize("sign", [1, -1])
def test_sizes_are_checked_in_each_arm_that_relies_on_them(sign):
    def add(x, y, sign):
        a, b = x[x > 0], y[y > 0]
        return torch.stack([a, b]).sum() if sign > 0 else torch.stack([a, b]).mean()

    x = torch.tensor([1.0, 2, 3, -1])
    check(add, x, x.flip(0), torch.tensor(sign), target="cpu")
    check_raises(add, x, x - 1, torch.tensor(sign), target="cpu")


def test_arithmetic_on_symbols_is_remembered_until_more_is_known():
    symbols = Symbols(lambda condition: None)
    rows, columns = symbols.size(6), symbols.size(6)
    assert (rows * columns).node is (rows * columns).node and (rows - columns).node.maybe_as_int() is None
    assert rows == columns
    assert (rows - columns).node.maybe_as_int() == 0


def test_what_a_branch_has_checked_is_forgotten_after_it():
    symbols = Symbols(lambda condition: None)
    count = symbols.unbacked(int, least=0)
    with symbols.local_facts():
        torch._check(count > 5)
        assert guard_or_false(count > 2)
    assert not guard_or_false(count > 2)
