"""Index notation against the same computation in torch."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same, check, on_target
from scalar_code import relu3

import kcompile


def operands(**shapes):
    return {
        name: torch.randn(shape, dtype=torch.float64) if isinstance(shape, tuple) else shape
        for name, shape in shapes.items()
    }


def filtered(x, k, **options):
    return F.conv1d(x[None], k[None, None], **options)[0]


def assigned(y, place, value):
    y[place] = value
    return y


EDGES = torch.tensor([3, 0, 3, 1, 4, 0, 3]), torch.tensor([1, 1, 0, 4, 2, 1, 4])

# The text, the options, the operands, and torch's way.
CASES = {
    "tanh": ("A[k,i,a] = tanh(B[i,a] + C[k,i,a])", {}, dict(B=(3, 4), C=(2, 3, 4)), lambda B, C: (B + C).tanh()),
    "convolution": (
        "y[i,j] = x[i+a, j+b] * k[a,b]",
        {},
        dict(x=(9, 10), k=(7, 7)),
        lambda x, k: F.conv2d(x[None], k[None, None])[0],
    ),
    "stride": (
        "y[i,j] = x[i+a, 2*j+b] * k[a,b]",
        {},
        dict(x=(5, 10), k=(2, 3)),
        lambda x, k: F.conv2d(x[None], k[None, None], stride=(1, 2))[0],
    ),
    "flipped": ("y[i] = x[i-a] * k[a]", {}, dict(x=(9,), k=(3,)), lambda x, k: filtered(x, k.flip(0))),
    "matmul": ("C[i,j] = A[i,k] * B[k,j]", {}, dict(A=(3, 5), B=(5, 4)), lambda A, B: A @ B),
    "scalar": ("s = X[i,j] * log(abs(X[j,i]))", {}, dict(X=(4, 4)), lambda X: (X * X.T.abs().log()).sum()),
    "trace": ("s = X[i,i] + X[0,-1]", {}, dict(X=(4, 4)), lambda X: X.trace() + 4 * X[0, -1]),
    "diagonal": ("D[i,i] = x[i]", {}, dict(x=(4,)), lambda x: x.diag()),
    "max": ("m[i] = x[2*i+a], a in range(2)", dict(reduce="max"), dict(x=(9,)), lambda x: x[:8].view(4, 2).amax(1)),
    "min": ("m[j] = x[i,j]", dict(reduce="min"), dict(x=(3, 4)), lambda x: x.amin(0)),
    "prod": ("p[i] = x[i,j]", dict(reduce="prod"), dict(x=(3, 4)), lambda x: x.prod(1)),
    "difference": ("d[i] = x[i+1] - x[i-1]", {}, dict(x=(7,)), lambda x: x[2:] - x[:-2]),
    "full": ("y[i+a] = x[i] * k[a]", {}, dict(x=(6,), k=(3,)), lambda x, k: filtered(x, k.flip(0), padding=2)),
    "clamp": ("y[i] = x[clamp(i+2)]", {}, dict(x=(6,)), lambda x: x[[2, 3, 4, 5, 5, 5]]),
    "wrap": ("y[i] = x[wrap(i-n)] * x[i]", {}, dict(x=(6,), n=2), lambda x, n: x.roll(n) * x),
    "pad": ("y[i] = x[pad(i+a-1)] * k[a]", {}, dict(x=(6,), k=(3,)), lambda x, k: filtered(x, k, padding=1)),
    "pad_by": ("y[i] = x[pad(i+a, 3)] * k[a]", {}, dict(x=(6,), k=(3,)), lambda x, k: filtered(x, k, padding=3)),
    "finish": ("n[i] = x[i,j]**2 |> sqrt", {}, dict(x=(3, 4)), lambda x: x.norm(dim=1)),
    "finish_with": (
        "n[i] = x[i,j] |> _ * w[i] / x.shape[1]",
        {},
        dict(x=(3, 4), w=(3,)),
        lambda x, w: x.mean(1) * w,
    ),
    "index_as_value": ("y[i] = x[j] if j <= i else 0, i in range(len(x))", {}, dict(x=(5,)), lambda x: x.cumsum(0)),
    "function": ("y[i] = f(x[i]) * t", dict(functions={"f": relu3}), dict(x=(5,), t=()), lambda x, t: relu3(x) * t),
    "gather": ("y[e,f] = x[src[e], f]", {}, dict(x=(5, 3), src=EDGES[0]), lambda x, src: x[src]),
    "new_scatter": (
        "y[dst[e]] = w[e]",
        {},
        dict(w=(7,), dst=EDGES[1]),
        lambda w, dst: w.new_zeros(5).index_add(0, dst, w),
    ),
    "propagate": (
        "out[dst[e], f] += x[src[e], f]",
        {},
        dict(out=(6, 3), x=(5, 3), src=EDGES[0], dst=EDGES[1]),
        lambda out, x, src, dst: out.index_add_(0, dst, x[src]),
    ),
    "accumulate": ("y[i] += x[i,j]", {}, dict(y=(3,), x=(3, 4)), lambda y, x: y.add_(x.sum(1))),
    "overwrite": ("y[j,i] = x[i,j]", {}, dict(y=(4, 3), x=(3, 4)), lambda y, x: y.copy_(x.T)),
    "interior": (
        "y[i] = x[i+1] - x[i-1]",
        {},
        dict(y=(7,), x=(7,)),
        lambda y, x: assigned(y, slice(1, -1), x[2:] - x[:-2]),
    ),
}


def on_copies(function):
    """A leaf that requires a gradient cannot be written to."""
    return lambda **given: function(**{name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()})


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, target):
    text, options, shapes, expected = CASES[name]
    given = operands(**shapes)
    compiled = kcompile.indexed(text, target=target, strict=True, **options)
    if compiled.__name__ in given:
        assert_same(expected, compiled, kwargs=given, target=target)
    for operand in given.values():
        if torch.is_tensor(operand) and operand.is_floating_point():
            operand.requires_grad_()
    assert_same(on_copies(expected), on_copies(compiled), kwargs=given, target=target, grad=True)


@pytest.mark.parametrize("name", ["tanh", "convolution", "scalar"])
def test_gradcheck(name):
    text, options, shapes, _ = CASES[name]
    compiled, args = kcompile.indexed(text, **options), [x.requires_grad_() for x in operands(**shapes).values()]

    def call(*tensors):
        return compiled(**dict(zip(shapes, tensors, strict=True)))

    assert torch.autograd.gradcheck(call, args)
    assert torch.autograd.gradgradcheck(call, args, fast_mode=True)


def test_derivatives_of_a_product_with_zeros():
    x = torch.tensor([[2.0, 3, 4], [2, 0, 4], [0, 3, 0], [0, 0, 0]], dtype=torch.float64, requires_grad=True)
    product = kcompile.indexed("p[i] = x[i,j]", reduce="prod")
    assert torch.autograd.gradcheck(lambda x: product(x=x), [x])
    assert torch.autograd.gradgradcheck(lambda x: product(x=x), [x])


def test_it_fuses_with_its_neighbours(target):
    outer = kcompile.indexed("y[i,j] = a[i] * b[j]")
    check(lambda a, b: outer(a=a.exp(), b=b).relu().sum(1), torch.randn(5), torch.randn(37), target=target, kernels=1)


def test_sizes_change_without_recompiling():
    convolve = pickle.loads(pickle.dumps(kcompile.indexed("y[i] = x[2*i+a] * k[a]")))
    for size in range(8, 16):
        x, k = torch.randn(size), torch.randn(3)
        torch.testing.assert_close(convolve(x=x, k=k), filtered(x, k, stride=2))
    assert kcompile.compilations(convolve) == 2
    assert convolve(x=torch.randn(2), k=k).shape == (0,)


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("s = x[i]", torch.uint8, torch.int64),
        ("y[i] = x[i]", torch.uint8, torch.uint8),
        ("s = x[i]", torch.half, torch.half),
    ],
)
def test_dtypes(text, dtype, expected):
    result = kcompile.indexed(text)(x=torch.full((3,), 200, dtype=dtype))
    assert result.dtype == expected and result.sum() == 600


def test_only_the_indices_that_are_used_are_checked(target):
    x, at = on_target((torch.arange(3.0), torch.tensor([2, -1, 1])), target)
    guarded = kcompile.indexed("y[e] = x[at[e]] if at[e] >= 0 else inf", target=target)
    assert guarded(x=x, at=at).tolist() == [2, math.inf, 1]
    with pytest.raises(kcompile.BoundsError, match=r"(?s)-1.*3.*test_indexed.py"):
        kcompile.indexed("y[e] = x[at[e]]", target=target)(x=x, at=at)


def test_a_wrong_device_is_refused():
    with pytest.raises(kcompile.DeviceError):
        kcompile.indexed("s = a[i] * b[i]", target="cpu")(a=torch.ones(3), b=torch.ones(3, device="meta"))


@pytest.mark.parametrize(
    ("text", "complaint", "place"),
    [
        ("y[i] = x[i] * k[i]", "sizes for i disagree", "i"),
        ("y[i] = x[i] * kk[i] + k[0]", "unknown name kk", "kk"),
        ("y[é] = x[é] * scale + k[0]", "unknown name scale", "scale"),
        ("y[i] = x[i+a] + k[0]", "range of i cannot be inferred", "i"),
        ("y[i] = x[i+a] * k[a], i in range(5)", "runs from 0 to 6", "i+a"),
        ("y[i] = x[i, 0] * k[0]", "x has 1 dimensions, but 2", "x[i, 0]"),
        ("y[i] = x[i / 2] * k[i]", "must be an integer", "i / 2"),
        ("y[i] = bessel(x[i])", "unknown function bessel", "bessel"),
        ("y[i] += x[i] * k[0]", "unknown name y", "y"),
        ("y[i] = x[i] $ 2", "invalid syntax", "$"),
        ("y[i] = x[i] * x.sum()", "not part of index notation", "x.sum()"),
        ("y[i] = open('name')", "not part of index notation", "'name'"),
    ],
)
def test_a_caret_marks_the_mistake(text, complaint, place):
    with pytest.raises(kcompile.CompileError, match=complaint) as raised:
        kcompile.indexed(text)(x=torch.ones(5), k=torch.ones(3))
    shown, carets = str(raised.value).splitlines()[2:4]
    assert shown[carets.index("^") : len(carets)] == place
