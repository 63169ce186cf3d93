"""`elementwise` against Python running the same function on each element."""

import math
import pickle

import pytest
import torch
from benchmark import scalar_peers
from differential import assert_same, check, on_target
from scalar_code import relu3

import kcompile

GAIN = 2.0


def in_python(function, dtype):
    def each(*args):
        tensors = torch.broadcast_tensors(
            *(torch.as_tensor(arg, dtype=None if torch.is_tensor(arg) else torch.float64) for arg in args)
        )
        rows = zip(*(tensor.flatten().tolist() for tensor in tensors), strict=True)
        return tensors[0].new_tensor([function(*row) for row in rows], dtype=dtype).view(tensors[0].shape)

    return each


def agrees(function, *args, target, dtype=torch.float64):
    assert_same(in_python(function, dtype), kcompile.elementwise(function, target=target), *args, target=target)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def softplus(x, beta=1.0):
    return x if x * beta > 20 else math.log1p(math.exp(beta * x)) / beta


def newton_root(x):
    if x <= 0:
        return -x
    guess = x
    while abs(guess * guess - x) > 1e-13 * x:
        guess = (guess + x / guess) / 2
    return guess


def series(x, y):
    total, term = 0, 1.0
    for k in range(1, 40):
        if k % 7 == 3:
            continue
        term *= x / k
        if abs(term) < 1e-3 * abs(y):
            break
        total += term
    return total + k


def nested_search(x, y):
    for a in range(20):
        b = 0
        while b < a:
            if a * abs(x) - b * abs(y) > 5 and b > 1:
                return a * x + b * y
            b += 1
    return softplus(x, beta=2) + y


def short_loops(x, y):
    total = sum(c * x**k for k, c in enumerate((1.0, -0.5, 0.25)))
    for edge in (-1, 0, 1):
        if y < edge:
            break
    else:
        edge = 5
    low, high = (x, y) if x < y else (y, x)
    return total + edge * (high - low) + (0 < x < y or not y) + x % 0.7 + y // 0.3 + max(x, y, 0) + math.floor(x)


def all_of_math(x, y):
    a, u = abs(x) + 0.5, math.tanh(y) * 0.9
    total = math.sin(x) * math.cos(y) + math.tan(u) + math.asin(u) + 2 * math.acos(u) + math.atan(x) + math.atan2(x, y)
    total += math.sinh(u) + math.cosh(x) + math.asinh(x) + math.acosh(a + 1) + math.atanh(u) + math.erf(x)
    total += 3 * math.erfc(y) + math.lgamma(a) + math.lgamma(u - 2) + math.log(a, 3) + math.log2(a) + math.log10(a)
    total += math.expm1(u) + math.exp2(u) + math.sqrt(a) + a**y + a**-2 + math.hypot(x, y) + math.cbrt(x)
    return total + math.copysign(x, y) + math.fmod(x, a / 3) + math.degrees(u)


def more_functions(x, y):
    z = (complex(x, y) / (1j + y) - 2).conjugate() ** -2
    total = (
        sum(x**k / math.factorial(k) for k in (3, 25)) + math.gamma(x) + round(y, 1) + math.isclose(x, y, rel_tol=0.5)
    )
    return total + z.imag + math.gcd(int(9 * x), 6) + math.factorial(int(abs(y) * 3)) + len((x,) * 2 + (y,))


def test_relu3(target):
    x = torch.cat([torch.randn(100), torch.tensor([0.0, 1.0, math.nan, math.inf, -math.inf])])
    lifted = kcompile.elementwise(relu3, target=target)
    assert_same(scalar_peers.relu3, lifted, x, target=target)
    assert_same(scalar_peers.relu3, lifted, x[:102].requires_grad_(), target=target, grad=True)


@pytest.mark.parametrize("function", [series, nested_search, short_loops, all_of_math, more_functions])
def test_python_agrees(function, target):
    agrees(function, doubles(7, 1), doubles(11), target=target)


@pytest.mark.parametrize("function", [relu3, newton_root, series, nested_search, all_of_math])
def test_gradcheck(function):
    lifted = kcompile.elementwise(function)
    args = [doubles(*shape).requires_grad_() for shape in [(3, 1), (2,)][: lifted.__wrapped__.__code__.co_argcount]]
    assert torch.autograd.gradcheck(lifted, args)
    if function in (relu3, newton_root):
        assert torch.autograd.gradgradcheck(lifted, args)


def test_a_branch_not_taken_gives_no_nan(target):
    root = kcompile.elementwise(lambda x: math.sqrt(x) if x > 0 else 0.0)
    x = on_target(torch.tensor([-1.0, 0.0, 16.0]), target).requires_grad_()
    kcompile.compile(lambda x: root(x).sqrt().sum(), target=target)(x).backward()
    assert x.grad.tolist() == [0, 0, 1 / 32]


def test_integers(target):
    def collatz(n: int, m: int) -> int:
        steps = 0
        while n != 1:
            n = 3 * n + 1 if n & 1 else n // 2
            steps += 1
        return steps + m ** (steps % 4) + (m << 2) - m % -3

    agrees(collatz, torch.arange(1, 40, dtype=torch.uint8), torch.arange(-20, 19), target=target, dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "dtype", "expected"),
    [
        (lambda x: x * 0.5, torch.bfloat16, torch.bfloat16),
        (lambda x: x * 0.5, torch.int32, torch.float32),
        (lambda x: x + 1, torch.int32, torch.int32),
        (lambda x: x > 2, torch.float32, torch.bool),
        (lambda x: int(x), torch.float32, torch.int64),
    ],
)
def test_result_dtypes(function, dtype, expected):
    agrees(function, torch.arange(5).to(dtype), target="cpu", dtype=expected)


def test_it_fuses_with_its_neighbours(target):
    check(lambda x, b: (relu3(x + b) * 2).sum(-1), torch.randn(5, 37), torch.randn(37), target=target, kernels=1)


def test_several_results_and_vmap(target):
    polar = kcompile.elementwise(lambda x, y: (math.hypot(x, y), math.atan2(y, x)))
    batched = kcompile.compile(lambda x, y: torch.vmap(polar, (1, None))(x, y), target=target)
    assert_same(lambda x, y: (x.T.hypot(y), y.atan2(x.T)), batched, torch.randn(4, 3), torch.randn(4), target=target)


def test_changing_numbers_sizes_and_globals(monkeypatch):
    def amplified(x):
        return GAIN * x

    lifted = kcompile.elementwise(lambda x, shift: amplified(x) + shift if x > 0 else shift)
    for size in range(3, 9):
        x = torch.randn(size)
        torch.testing.assert_close(lifted(x, size / 4), 2 * x.relu() + size / 4)
    assert kcompile.compilations(lifted) == 2
    for gain in (3.0, 5.0, 7.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        torch.testing.assert_close(lifted(x, 1.0), gain * x.relu() + 1)


def test_a_number_that_must_be_constant_stays_so():
    def power(x, n):
        return x * power(x, n - 1) if n else 1.0

    lifted, x = kcompile.elementwise(power), torch.randn(5)
    for n in (2, 3, 4):
        torch.testing.assert_close(lifted(x, n), x**n)


def test_it_pickles_and_takes_plain_numbers():
    assert pickle.loads(pickle.dumps(relu3)) is relu3
    assert relu3(3.0) == 3 - 2 / 3


def divides(n):
    return 12 // n if n > -5 else 0


def asserts(n):
    assert n > 0, "n must be {positive}"
    while n != 1:
        n = n // 2
    return n


def sometimes_unset(n):
    if n > 0:
        result = n
    return result


def falls_off(n):
    if n > 0:
        return n


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (divides, "division or modulo by zero"),
        (asserts, "n must be {positive}"),
        (sometimes_unset, "result is read before it is set"),
        (falls_off, "without returning a value"),
    ],
)
def test_run_time_errors_name_their_line(function, complaint, target):
    lifted = kcompile.elementwise(function, target=target)
    with pytest.raises(kcompile.Error, match=rf"(?s){complaint}.*test_elementwise.py:\d+"):
        lifted(on_target(torch.tensor([3, 0, 2]), target))
    assert lifted(on_target(torch.tensor([3, 1, 2]), target)).min() > 0


def recursive(x):
    return 1.0 if x < 1 else x * recursive(x - 1)


def mixed_paths(x):
    y = (x, x) if x > 0 else x
    return y


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (recursive, "recurses more than"),
        (mixed_paths, "a tuple on one path"),
        (lambda x: print(x), "print cannot be called"),
        (lambda x: {x}, r"expression \(Set\)"),
        (lambda x: math.sin(x, x), "sin takes 1 argument"),
        (lambda x: "x", "returns a str"),
    ],
)
def test_refusals_name_their_line(function, complaint):
    with pytest.raises(kcompile.CompileError, match=rf"(?s){complaint}.*test_elementwise.py:\d+"):
        kcompile.elementwise(function)(torch.randn(3))
