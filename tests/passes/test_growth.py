"""The work of compiling, counted in Python calls, grows with a program's length and no faster."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check

import kcompile
from kcompile.passes import pipeline


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Compiles a function, checks it against eager, and gives the number of calls that compiling took."""
    monkeypatch.setattr(pipeline, "verify_each_pass", False)
    monkeypatch.setenv("KCOMPILE_CACHE_DIR", str(tmp_path))
    kcompile.compile(lambda x: x.sin().sum())(torch.randn(3, requires_grad=True)).backward()  # imports modules

    def count(function, x):
        compiled = kcompile.compile(function)
        with cProfile.Profile() as profile:
            result = compiled(x)
            if result.requires_grad:
                torch.autograd.grad(result.sum(), x)
        assert_same(function, compiled, x, target="cpu", grad=x.requires_grad)
        return pstats.Stats(profile).total_calls

    return count


def nested(n):
    return "".join(f"{' ' * i} if x.sum() > {-99 - i}:\n{' ' * i}  x = x + 1\n" for i in range(n))


def blocks(n):
    """Ten ops each, and no two alike."""
    block = " y = (x * {} + 0.5).tanh()\n x = (y - y.mean(1, True)).abs() * 0.5 + x.sigmoid() - 0.25\n"
    return " x = x.view(-1, 70)\n" + "".join(block.format(1 + 1 / (n + i)) for i in range(n))


# The shorter of two lengths, and the body of a function of `x`. They are written out, since a loop would stay a loop.
BODIES = {
    "reshapes": (4, lambda n: " x = x.reshape(60, -1).t().reshape(-1) + 1\n" * n),
    "views": (8, lambda n: " x = x.reshape(60, -1).t().reshape(-1)\n" * n),
    "shuffles": (5, lambda n: " x = F.channel_shuffle(x.view(1, 70, -1), 5).relu().view(-1, 3).t().flatten()\n" * n),
    "reflections": (8, lambda n: " x = F.pad(x.view(6, -1), (1, 1), mode='reflect')\n" * n),
    "cat": (166, lambda n: f" x = torch.cat([{', '.join(f'x[{i}:{i + 1 + i % 3}]' for i in range(n))}]) * 2\n"),
    "rows": (66, lambda n: " x = x.view(-1, 7).clone()\n" + "".join(f" x[{i}] = x[{i - 1}] * 2\n" for i in range(n))),
    "layers": (10, lambda n: " x = x.view(-1, 70)\n" + " x = (x @ x[:70] / 99).tanh() + x.mean(1, True)\n" * n),
    "nested ifs": (13, nested),
    "elifs": (33, lambda n: "".join(f" {'el' * (i > 0)}if x[0] < {i - 9}:\n  x = x + {i}\n" for i in range(n))),
}


@pytest.fixture
def growth(calls, tmp_path):
    """How many times the work the longer of two programs is, over how many times as long it is."""

    def count(body, n):
        (path := tmp_path / f"program{n}.py").write_text(f"def f(x):\n{body(n)} return x\n")
        names = {"torch": torch, "F": F}
        exec(compile(path.read_text(), path, "exec"), names)
        return calls(names["f"], torch.rand(29_400)) / n

    return lambda body, short, long: count(body, long) / count(body, short)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * (name != "reshapes")) for name in BODIES]
)
def test_three_times_the_program_is_about_three_times_the_work(name, growth):
    length, body = BODIES[name]
    assert growth(body, length, 3 * length) < 1.25


@pytest.mark.large
def test_ten_thousand_ops_are_ten_times_the_work_of_a_thousand(growth):
    assert growth(blocks, 100, 1000) < 1.1


def test_a_sum_over_a_permuted_tensor_of_high_rank(calls):
    def reversed_sum(x):
        return (x.permute(7, 6, 5, 4, 3, 2, 1, 0) + x).sum((1, 4, 7))

    assert calls(reversed_sum, torch.randn([3] * 8)) < 3_000_000


def test_pooling_twice_with_its_gradient(calls):
    def pooled(x):
        return F.max_pool3d(F.max_pool3d(x, 2), 3).sum(1)

    assert calls(pooled, torch.randn(2, 8, 18, 18, 18, requires_grad=True)) < 8_000_000


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_concatenation(dim, target):
    pieces = [torch.randn(3, i % 4).transpose(1, dim).requires_grad_(i < 4) for i in range(100)]
    check(lambda pieces: torch.cat(pieces, dim).sin(), pieces, target=target, grad=True)
