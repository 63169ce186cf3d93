"""What an export computes, against eager, at other sizes than it was traced with."""

import collections
import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kcompile
from kcompile import spec

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Cloud:
    points: torch.Tensor
    power: int
    label: str


def test_branches_loops_and_sizes_from_data(loaded):
    def function(x, index):
        y = torch.zeros_like(x).index_add(0, index, x[index].sin())
        kept = y[y[:, 0] > 0] if x.sum() > 0 else y[y[:, 1] < 0].exp()
        steps = 0
        while y.abs().max() > 0.1:
            y, steps = y / 2, steps + 1
        return y, kept, (y > 0).nonzero(), steps, len(x) * 2

    exported = loaded(function, spec("f32[N,3]"), spec("i64[E]"))
    for n, sign in (2, 1), (70, -1), (9000, 1), (5, 0):
        args = torch.randn(n, 3) * abs(sign) + sign, torch.randint(n, (3 * n,))
        assert_close(exported(*args), function(*args))
    with pytest.raises(
        kcompile.BoundsError, match=r"index 9 is out .* size 4\n  test_programs.py:\d+  y = torch.zeros"
    ):
        exported(torch.ones(4, 3), torch.tensor([1, 9]))
    streams = [(torch.randn(n, 3), torch.randint(n, (n,))) for n in range(3000, 3064)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(lambda args: exported(*args), streams)), [function(*args) for args in streams])


def test_nested_arguments_and_results(loaded):
    def function(cloud, data, *, shift):
        moved = cloud.points**cloud.power + data["offsets"][1] + shift
        return {"range": Pair(moved.min(), moved.max().item()), "rows": [moved.T, moved[0]], "none": None, "a": "b"}

    def arguments(points, other, label="first", power=2):
        return Cloud(points, power, label), {"offsets": [other, other], "unused": points}

    exported = loaded(function, *arguments(spec("f64[N,2]"), spec("f64[2]")), kwargs={"shift": 0.5})
    args = arguments(torch.randn(2, 7, dtype=torch.float64).T, torch.randn(2, dtype=torch.float64), "another")
    got, expected = exported(*args, shift=0.5), function(*args, shift=0.5)
    assert [got.pop(key) for key in ("none", "a")] == [expected.pop(key) for key in ("none", "a")]
    assert_close(got, expected)
    assert got["range"].high == got["range"][1] and type(got["range"].high) is float
    wrong = {
        "shift was exported as the constant 0.5, and is 1.5": (args, 1.5),
        "cloud.power was exported as the constant 2, and is 3": (arguments(args[0].points, None, power=3), 0.5),
        "data['offsets'][1] was exported as a tensor, and is a NoneType": (arguments(args[0].points, None), 0.5),
        "data was exported as one with ['offsets', 'unused']": ((args[0], {**args[1], "more": 1}), 0.5),
    }
    for text, (given, shift) in wrong.items():
        with pytest.raises(kcompile.Error, match=re.escape(text)):
            exported(*given, shift=shift)


def test_load_checks_tensors(loaded):
    def function(x, y):
        return x + y if len(x) % 2 == 0 else x - y

    same = spec("f32[N,3]")
    exported, x = loaded(function, same, same), torch.randn(6, 3)
    assert_close(exported(x, y=x.flip(0)), function(x, x.flip(0)))
    freed = torch.ones(6, 3)
    freed.untyped_storage().resize_(0)
    for kind, text, args in [
        (TypeError, "y was exported as torch.float32, and is torch.float64", (x, x.double())),
        (TypeError, r"takes the arguments \(x, y\)", (x,)),
        (kcompile.DeviceError, "y is on meta", (x, x.to("meta"))),
        (ValueError, r"y was exported with the sizes \[N, 3\], and has \[4, 3\]\n  N is 6, from x", (x, x[:4])),
        (ValueError, r"has \[6\]", (x[:, 0], x)),
        (ValueError, r"holds only where .*N.*, and N is 5\n  test_programs.py:\d+  return x \+ y", (x[:5], x[:5])),
        (kcompile.Error, "has been freed", (x, freed)),
    ]:
        with pytest.raises(kind, match=text) as caught:
            exported(*args)
        assert isinstance(caught.value, kcompile.Error)
    with pytest.raises(kcompile.Error, match="no backward pass"):
        (exported(x.requires_grad_(), x) + x).sum().backward()


def test_writes_to_arguments_and_errors_of_the_users(loaded):
    def step(x, v):
        if v.isnan().any():
            raise FloatingPointError("100% of {v} is wrong")
        v.mul_(0.5)
        x += v

    exported = loaded(step, spec("f32[N]"), spec("f32[N]"))
    ours, theirs = (torch.arange(20.0).view(10, 2) for _ in range(2))
    assert exported(ours[:, 0], v := torch.ones(10)) is step(theirs[:, 0], torch.ones(10))
    assert_close((ours, v), (theirs, torch.full((10,), 0.5)))
    with pytest.raises(FloatingPointError, match=re.escape("100% of {v} is wrong")):
        exported(v, v * math.nan)
    for x in v, ours[:, 0]:
        with pytest.raises(kcompile.Error, match="is written to, and overlaps"):
            exported(x, x)


def test_a_module_keeps_the_weights_that_it_had(loaded):
    model = torch.nn.Sequential(torch.nn.Linear(20, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 9)).eval()
    fixed = loaded(model, torch.randn(5, 20))
    free = loaded(kcompile.compile(model, dynamic=True), torch.randn(5, 20), cpu="generic")
    expected = model(x := torch.randn(33, 20))
    torch.nn.init.zeros_(model[0].weight)
    assert_close((free(x), fixed(x[:5])), (expected, expected[:5]))
    with pytest.raises(ValueError, match="stays free only if a spec names it"):
        fixed(x)


@pytest.mark.parametrize("dtype, cpu", [("f32", None), ("f64", "generic")])
def test_products_of_any_sizes(loaded, dtype, cpu):
    def products(a, b, bias, stack):
        return a @ b, torch.addmm(bias, a, b), b.T @ a.T, a.T @ a, stack @ stack.mT, a[a[:, 0] > 9].T @ a[a[:, 0] > 9]

    exported = loaded(products, *(spec(f"{dtype}[{x}]") for x in ("M,K", "K,N", "M,1", "B,M,N")), cpu=cpu)
    for m, k, n, batch in (2, 2, 2, 2), (7, 129, 65, 3), (1000, 300, 128, 2), (30, 5, 200, 17):
        shapes = (m, k), (k, n), (m, 1), (batch, m, n)
        args = [torch.randint(-4, 5, shape).to(spec(f"{dtype}[]").dtype) for shape in shapes]  # so sums are exact
        assert_close(exported(*args), products(*args), rtol=0, atol=0)


def test_other_products_and_convolutions(loaded):
    weights = torch.randint(-3, 4, (6, 2, 3, 2)).float(), torch.arange(6.0)

    def products(a, images):
        return (
            *(a.long() @ a.long().T, a.bfloat16().T @ a.bfloat16(), a @ a[0]),
            torch.addmm(a[0], a.T, a, beta=2, alpha=3),
            F.conv2d(images, *weights, stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
        )

    exported = loaded(products, spec("f32[N,70]"), spec("f32[B,4,9,W]"))
    args = torch.randint(-2, 3, (40, 70)).float(), torch.randint(-3, 4, (3, 4, 9, 11)).float()
    assert_close(exported(*args), products(*args), rtol=0, atol=0)


@pytest.mark.large
def test_attention_with_its_gradient_and_other_layers(loaded):
    lstm = torch.nn.LSTM(8, 5)

    def attend(query, pairs, mask):
        query, pairs = query.detach().requires_grad_(), pairs.detach().requires_grad_()
        causal = F.scaled_dot_product_attention(query, *pairs, is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(query, *pairs, attn_mask=mask, scale=0.3, enable_gqa=True)
        gradients = torch.autograd.grad((causal * masked).sum(), (query, pairs))
        return causal, masked, gradients, torch.cdist(query[0, 0], pairs[0, 0, 0]), lstm(query[0].float())

    exported = loaded(attend, spec("f64[2,4,L,8]"), spec("f64[2,2,2,S,8]"), spec("bool[L,S]"))
    args = torch.randn(2, 4, 30, 8).double(), torch.randn(2, 2, 2, 7, 8).double(), torch.rand(30, 7) < 0.2
    assert not args[2].any(1).all()
    assert_close(exported(*args), attend(*args))


def test_sorts(loaded):
    def sorts(x, keys):
        return (
            *(tuple(x.sort(dim=dim, descending=dim == 0, stable=True)) for dim in (0, 1)),
            *(x.topk(10, dim=0).values, x.kthvalue(3, 1).values, x.median(0).values, x.nanmedian(), keys.median()),
            keys.unique(return_inverse=True, return_counts=True),
            keys.unique(dim=1, return_inverse=True, return_counts=True),
            torch.isin(x, x[0]),
        )

    exported = loaded(sorts, spec("f32[N,5]"), spec("i64[2,E]"))
    for n in 10, 37, 3000:
        x = torch.randint(-9, 9, (n, 5)) / 4
        x[0, :2], x[3, 1:4] = torch.tensor([-0.0, math.nan]), torch.tensor([math.inf, -math.inf, -math.nan])
        keys = torch.randint(-3, 4, (2, n)) * 2**60
        assert_close(exported(x, keys), sorts(x, keys), rtol=0, atol=0, equal_nan=True)


def test_arithmetic_on_numbers_is_pythons(loaded):
    def numbers(whole, real):
        (a, b), (x, y) = (whole[0].item(), whole[1].item()), (real[0].item(), real[1].item())
        return (
            *(a // b, a % b, a / b, a * b - a, abs(a) ** 3, max(a, b), a & b, a < x),
            *(x // y, x % y, x / y, min(x, y), math.floor(x), round(x), int(x), math.sqrt(abs(x)), math.log(y * y)),
        )

    exported = loaded(numbers, spec("i64[2]"), spec("f64[2]"))
    for a, b, x, y in (7, 2, 2.5, 0.75), (-7, 2, -3.5, 2.0), (7, -2, 1.0, -0.1), (0, -5, -4.0, -2.0):
        args = torch.tensor([a, b]), torch.tensor([x, y], dtype=torch.float64)
        assert exported(*args) == numbers(*args)
    for text, a, b, x in ("division by zero", 1, 0, 1.0), ("64 bits", 2**40, 1, 1.0), ("not finite", 1, 1, math.inf):
        with pytest.raises(kcompile.Error, match=text):
            exported(torch.tensor([a, b]), torch.tensor([x, 1.0], dtype=torch.float64))


@torch.compiler.disable
def hidden(x):
    return x + 1


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        return x * self.steps


@pytest.mark.parametrize(
    "function, text",
    [
        (lambda x: hidden(x) * 2, r"hidden runs in eager, so it cannot be exported\n  test_programs.py:\d+  \(lambda"),
        (lambda x: torch.fft.rfft(x).abs(), r"_fft_r2c.* cannot be exported\n  test_programs.py:\d+  \(lambda"),
        (lambda x: x + torch.rand_like(x), r"rand.* cannot be exported\n  test_programs.py:\d+ .*\n.*call .eval"),
        (lambda x: x * len(str(len(x))), r"the size N is not free.*\n  test_programs.py:\d+  \(lambda"),
        (lambda x: (x + 1, {x.dtype}), r"result\[1\] is a set"),
        (torch.nn.BatchNorm1d(3), r"the function writes to .*\n.*\.eval\(\)"),
        (lambda x: x[0] if x.sum() > 0 else x, r"cannot be merged.*\n  test_programs.py:\d+  \(lambda"),
        (Counter(), r"reads self.steps and then changes it"),
    ],
)
def test_what_cannot_be_exported(function, text, tmp_path):
    with pytest.raises(kcompile.CompileError, match=text):
        kcompile.export(function, tmp_path / "export", spec("f32[N,3]"))
    assert not list(tmp_path.iterdir())


class Slotted:
    __slots__ = ("weight", "__dict__")

    def __init__(self):
        self.weight = torch.ones(2)


@pytest.mark.parametrize(
    "text, args, options",
    [
        ("x.weight is in no tuple", [Slotted()], {}),
        ("name must be", [spec("f32[2]")], {"name": "../up"}),
        ("cpu must be", [spec("f32[2]")], {"cpu": "z80"}),
        ("sizes maps names", [spec("f32[N]")], {"sizes": {"M": 9}}),
        ("x is on cuda:0", [spec("f32[2]", device="cuda")], {}),
        ("x is sparse", [torch.eye(2).to_sparse()], {}),
        ("x is a Linear, which C cannot pass", [torch.nn.Linear(2, 2)], {}),
    ],
)
def test_bad_arguments(text, args, options, tmp_path):
    with pytest.raises(kcompile.Error, match=text):
        kcompile.export(lambda x: getattr(x, "weight", x) * 2, tmp_path, *args, **options)
