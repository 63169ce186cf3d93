"""In-place ops, views and overlapping arguments."""

import pytest
import torch
from differential import assert_same, check, check_raises

import kcompile


def through_views(x):
    x.t()[1:3].mul_(2)
    x.diagonal().zero_()
    x.view(-1)[::5] += 1
    first, second = x.chunk(2)
    first.copy_(second)
    return x.sum(0)


def earlier_view_sees_the_write(x):
    y = x * 2
    row = y[1]
    y.relu_()
    y.unbind(1)[2].fill_(7)
    return row + 1, y


def returns_aliases(x):
    y = x + 1
    return x, x[1:, ::2], x.detach().t(), y, y[0], y, (x * 3)[:, None].expand(4, 2, 4), x.clone()


def with_out(x):
    y = torch.empty(0, device=x.device)
    torch.add(x, 1, out=y)
    torch.mul(y[0], y[1], out=x[0])
    return y.unsqueeze_(0).transpose_(1, 2)


def narrows_in_place(x):
    half = x.half()
    half += x
    return half, (x > 0).logical_not_(), x.clone().gt_(0)


def strided_by_hand(x):
    x.as_strided((2, 2), (5, 1), 1).add_(10)
    return x.unfold(1, 2, 2) * 1


def many_at_once(x):
    torch._foreach_mul_([x[0], x[2]], 3.0)
    return x.data.add_(1) * 2


@pytest.mark.parametrize(
    "program",
    [
        *(through_views, earlier_view_sees_the_write, returns_aliases, with_out),
        *(narrows_in_place, strided_by_hand, many_at_once),
    ],
)
def test_mutation_and_aliasing_match_eager(program, target):
    check(program, torch.randn(5, 4)[1:], target=target, strict=program is not many_at_once)


def test_a_mask_of_no_dimensions():
    def program(x, flag):
        x[flag] = 3.0
        return x[~flag], flag >> 1, x[:0].nonzero().add_(1)

    for flag in (True, False):
        check(program, torch.randn(2, 2), torch.tensor(flag), target="cpu")


def test_overlap_is_guarded_and_its_offset_can_change():
    def bump(a, b):
        a.add_(1)
        return a * b

    compiled, buffer = kcompile.compile(bump, strict=True), torch.randn(20)
    for start in (10, 3, 2, 1, 0, 12):
        assert_same(bump, compiled, buffer[:6], buffer[start : start + 6], target="cpu")
    assert_same(bump, compiled, buffer, buffer, target="cpu")
    assert kcompile.compilations(compiled) <= 4


def test_a_write_bumps_the_version():
    x = torch.ones(3, requires_grad=True) * 1
    loss = x.sin().sum()
    with torch.no_grad():
        kcompile.compile(lambda x: x.mul_(2))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[:1].expand(3, 4).add_(1),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x),
        lambda x: x.requires_grad_().add_(1),
    ],
)
def test_writes_that_eager_refuses(program):
    check_raises(program, torch.randn(3, 4), target="cpu", error=RuntimeError)


def test_updating_rows_of_a_table_copies_nothing():
    def update(table, rows, values):
        table.index_add_(0, rows, values)
        table[3] = 0

    args = torch.randn(1000, 8), torch.tensor([5, 7]), torch.randn(2, 8)
    assert kcompile.explain(check(update, *args, target="cpu"), *args).temporary_bytes < 1000


def test_a_custom_op_that_mutates():
    @torch.library.custom_op("kcompile_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def program(x):
        double_(x[1])
        return x + 1

    check(program, torch.randn(3, 4), target="cpu", strict=False)


@pytest.mark.large
def test_a_tensor_of_more_than_2_to_the_31_elements():
    def bump(x, index):
        x.add_(1)
        return x[index], x.argmax(), (x == 1).sum()

    size = 2**31 + 100
    x, index = torch.zeros(size, dtype=torch.uint8), torch.tensor([0, size - 2, -1])
    x[size - 2] = 6
    picked, largest, ones = kcompile.compile(bump, strict=True)(x, index)
    assert (picked.tolist(), largest.item(), ones.item()) == ([1, 7, 1], size - 2, size - 1)


def test_a_mask_is_assigned_through_itself(target):
    def clear(mask, x):
        mask[mask] = False
        x[x > 0] = x[0]

    check(clear, torch.tensor([True, False, True]), torch.randn(9), target=target)

    def shifted(mask):
        mask[1:][mask[:-1]] = False

    check_raises(shifted, torch.ones(4, dtype=torch.bool), target=target, error=RuntimeError, match="memory location")
