"""TorchScript as Python: each translation is run in eager beside the scripted or traced original."""

import contextlib
import copy
import enum
import gc
import io
import math
import traceback
import warnings
import weakref
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from differential import assert_same
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only

import kcompile
from kcompile.python.torchscript import as_python

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def translated(callee):
    function, leading = as_python(callee.forward if isinstance(callee, nn.Module) else callee)
    return lambda *args, **kwargs: function(*leading, *args, **kwargs)


def observed(call, args, kwargs, parameters=()):
    """The result, the arguments afterwards, and the gradients."""
    torch.manual_seed(1)
    args = tree_map_only(Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), args)
    result = call(*args, **kwargs)
    outputs = [t.sum() for t in tree_flatten(result)[0] if isinstance(t, Tensor) and t.requires_grad]
    inputs = [t for t in (*tree_flatten(args)[0], *parameters) if isinstance(t, Tensor) and t.requires_grad]
    return result, args, torch.autograd.grad(outputs, inputs, allow_unused=True) if outputs else ()


def assert_alike(got, expected):
    assert type(got).__name__ == type(expected).__name__
    if isinstance(expected, Tensor):
        torch.testing.assert_close(got, expected, equal_nan=True, check_stride=True)
        assert got.requires_grad == expected.requires_grad
    elif isinstance(expected, (list, tuple)):
        assert getattr(got, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, dict):
        assert_alike(list(got.items()), list(expected.items()))
    elif isinstance(expected, Counter):
        assert_alike(vars(got), vars(expected))
    else:
        assert got == expected


def same(scripted, *args, **kwargs):
    parameters = list(scripted.parameters()) if isinstance(scripted, nn.Module) else []
    assert_alike(*(observed(call, args, kwargs, parameters) for call in (translated(scripted), scripted)))


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Pair(NamedTuple):
    values: Tensor
    sizes: tuple[int, float]


class Counter:
    def __init__(self, step: int):
        self.step = step
        self.seen = [0]

    def advanced(self, x: Tensor) -> Tensor:
        self.seen.append(self.step)
        self.step += 1
        return x * self.step


PROGRAMS = {}


def program(*calls):
    def register(function):
        PROGRAMS[function.__name__] = function, calls
        return function

    return register


@program((leaf(4, 3), leaf(3)))
def arithmetic(x, y):
    z = torch.add(x, 2, alpha=3) - torch.sub(x, y, alpha=0.5) + 2 / x + (1 - y) ** 2 + 2**y + x % 0.7
    return (
        z @ y,
        -x,
        x.detach() // 0.3,
        torch.div(x, y, rounding_mode="trunc"),
        (x > 0) & ~(y > 0),
        torch.where(x > 0, x, 0.0),
    )


@program((leaf(4, 3, 2),))
def reductions(x):
    values, indices = x.max(1)
    moments = x.sum(), x.sum([0, -1], keepdim=True), x.mean(1, dtype=torch.float64), x.var(0, unbiased=False)
    return values, indices, moments, x.norm(2, 1), torch.linalg.norm(x), x.softmax(-1), x.topk(2, 1), x.cumsum(0)


@program((leaf(5, 4), torch.tensor([2, 0]), 1), (leaf(5, 4), torch.tensor([1, 1]), -2))
def indexing(x, index, n: int):
    y = x.clone()
    y[index] = 1.0
    y[:, index] += x[:, :2]
    y[n, 1:] = 2
    y[y > 1.5] = 0.5
    return y, x[n], x[..., None, ::2], x[:, index], x[index, index], x[x > 0], x[n:], x.narrow(1, 1, 2), x[index[0]]


@program((leaf(6, 4),))
def shapes(x):
    a, b = x.chunk(2)
    rows, columns = x.shape
    joined = torch.cat([a, b], 1), torch.stack(x.unbind(1)), x.split([1, 5]), torch.broadcast_tensors(a, b[0])
    views = x.view(x.shape[:-1] + (2, -1)), x.T, x.mT.contiguous(), x[None].expand(2, -1, -1), x[:1].squeeze()
    return joined, views, rows * columns, x.size(), len(x), x.dim(), x.numel(), x.stride(), x.is_contiguous()


@program((leaf(3), torch.float64, "cpu"), (leaf(3), None, torch.device("cpu")))
def types(x, dtype: torch.dtype | None, device: torch.device):
    made = torch.zeros(2, dtype=dtype, device=device), torch.ones_like(x, dtype=x.dtype), torch.arange(3), x.new_ones(2)
    data = (
        torch.tensor([[1, 2]]),
        torch.tensor(0.5),
        torch.tensor(torch.jit.annotate(list[int], [])),
        torch.as_tensor(x),
    )
    moved = x.to(torch.float16), x.to(device, torch.int32), x.to(made[0]), x.long(), x.type_as(made[0]), x.cpu()
    facts = x.dtype, x.dtype == torch.float32, x.device, x.device.type, x.is_cuda, x.requires_grad, x.layout
    return made, data, moved, facts, x.clone(memory_format=torch.contiguous_format), torch.full([2], 7), torch.eye(2)


@program((7, 2, 1.5), (-7, 2, 3), (5, -3, 0.25))
def numbers(a: int, b: int, c: float):
    integers = a + b, a // b, a % b, a << 1, a & b, -a, abs(a), min(a, b), int(c), divmod(a, b), math.floor(c)
    floats = a / b, b**2, c**a, a // c, max(a, c), float(a), round(c), math.sqrt(c), math.log(c), c / (a - a), c
    return integers, floats, a < b <= c, not a, bool(c), a > 0 and b > 0, a > 0 or b > 0, math.pi * math.exp(c)


@program(([3, 1, 2], {"a": leaf(2), "b": leaf(3)}), ((5, 4), {"a": leaf(1)}))
def containers(items: list[int], table: dict[str, Tensor]):
    items.append(9)
    items += [4]
    items.insert(0, items.pop())
    items[1] = 7
    items.sort(reverse=True)
    del items[0]
    table["c"] = table["a"] * 2
    pairs = [(key, value.sum()) for key, value in table.items()]
    counts = {key: n for n, key in enumerate(table.keys())}
    found = 7 in items, "b" in table, table.get("b"), items.index(4), items.count(4), sum(items), max(items), any(items)
    return items, items[::-1], sorted(items), items * 2, pairs, counts, found, list(range(9, 0, -2)), table


@program(("a {b}", 2.0))
def strings(text: str, number: float):
    formatted = "{} and {x} {}".format(text, number)  # noqa: F524
    return formatted, f"{len(text)}!", text.upper().split(), text[1:] + str(3), text == "a", "b" in text, "'\"\n{"


@program((leaf(3).abs(), 3), (-leaf(3).abs(), 0), (leaf(3) * 100, 5))
def control_flow(x, n: int):
    if x.sum() < 0:
        return x * 2
    a, b = x, x + 1
    for i in range(1, n, 2):
        if i == 1:
            continue
        a, b = b, a * i
    while bool(a.norm() > 1):
        a = a / 2
        if a.max().item() < 0.7:
            break
    for row in torch.stack([a, b]):
        if float(row.sum()) > 50:
            return row
    return a + b


@program((leaf(2), None), (leaf(2), leaf(2)), (leaf(2), 3), (leaf(2), [1, 2]), (leaf(2), (1, 2.0)))
def refinement(x, other: Any):
    if isinstance(other, Tensor):
        return x + other
    if isinstance(other, int):
        return x * other
    if torch.jit.isinstance(other, list[int]):
        return x - len(other)
    if torch.jit.isinstance(other, tuple[int, float]):
        return x / other[1]
    return x


@program((Pair(leaf(3), (2, 3)), Mode.SUM, Counter(2)), (Pair(leaf(3), (2, 0.5)), Mode.MEAN, Counter(5)))
def classes(pair: Pair, mode: Mode, counter: Counter):
    own = Counter(1)
    y = own.advanced(counter.advanced(pair.values))
    return Pair(y.sum() if mode == Mode.SUM else y.mean(), pair.sizes), mode.name, mode.value, own, counter.seen


@program((leaf(4, 3),))
def gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
    (force,) = torch.autograd.grad([(x / scale).sin().sum()], [x], create_graph=True)
    assert force is not None
    return force, scale, x.detach(), torch.is_grad_enabled()


@program((torch.ones(3), torch.tensor([0, 0, 2])))
def mutation(x, index):
    x += 1
    x.index_add_(0, index, x.clone()).clamp_(max=5.0)
    torch.mul(x, 2, out=x)
    return x[1:].zero_(), torch.equal(x, x), torch.jit.annotate(list[float], x.tolist()), torch.allclose(x, x + 1)


@program((leaf(2, 4, 6, 6), leaf(3, 4, 3, 3)))
def functional(x, weight):
    y = F.max_pool2d(F.gelu(F.conv2d(F.pad(x, [1, 1, 1, 1]), weight, stride=2)), 2)
    resized = F.interpolate(x, scale_factor=2.0, mode="bilinear"), F.interpolate(x, size=[3, 3])
    loss = F.cross_entropy(y.flatten(1), torch.tensor([0, 2])), F.one_hot(torch.tensor([1]), 3), F.normalize(x)
    products = torch.einsum("abcd,ebfg->ae", x, weight), torch.tensordot(x, weight, dims=([1], [1]))
    return resized, loss, products, F.dropout(x), F.layer_norm(x, [6]), torch.rand(2), torch.special.expit(x)


@torch.jit.ignore
def in_python(x: Tensor, times: int) -> tuple[Tensor, float]:
    return x * len({times, 1}), 1


def doubled(x):
    return 2 * x


@program((leaf(3),))
def calls(x):
    future = torch.jit.fork(doubled, x)
    return in_python(doubled(x), 3), torch.jit.wait(future), torch.jit.is_scripting()


@pytest.mark.parametrize("name", PROGRAMS)
def test_scripted_programs(name):
    function, calls = PROGRAMS[name]
    scripted = torch.jit.script(function)
    for args in calls:
        same(scripted, *args)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        return factor * x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def of_sizes(x):
    n = x.size(0)
    n += 1
    rows = torch.ones(2 * (n - 1) // 2, x.size(1) % 5) + torch.arange(x.size(0))[:, None]
    return x.reshape(x.size(0) * x.size(1)), x[: x.size(0) - 1, 1:] / x.size(0), rows, x.long() * 0.5, 1 - x


@pytest.mark.parametrize(
    "function", [of_sizes, lambda x: Cube.apply(x, 2), lambda x: x.to(torch.float64) + torch.ones(1)]
)
def test_traced_functions_at_other_sizes(function):
    traced = torch.jit.trace(function, leaf(4, 3))
    same(traced, leaf(6, 2))


def folded(x):
    return x.view(x.size(0) * x.size(1))[: x.shape[0] + 1] + torch.ones(x.size(0) + 1)


@pytest.mark.parametrize("make", [torch.jit.script, lambda function: torch.jit.trace(function, leaf(4, 3))])
def test_sizes_stay_symbols(make):
    graph = make_fx(translated(make(folded)), tracing_mode="symbolic")(torch.randn(6, 4))
    x = torch.randn(9, 2)
    assert_alike(graph(x), folded(x))


MODULES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.SiLU(), nn.Dropout()), (5, 4)),
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2)), (2, 2, 6, 6)),
    "lstm": (lambda: nn.Sequential(nn.LSTM(4, 3, num_layers=2)), (5, 2, 4)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8), (5, 2, 4)),
}


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": lambda module, x: torch.jit.script(module),
    "traced": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "loaded": lambda module, x: reloaded(torch.jit.script(module)),
    "frozen": lambda module, x: torch.jit.freeze(torch.jit.script(module.eval())),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODULES)
def test_modules(name, form):
    make, shape = MODULES[name]
    same(FORMS[form](make(), leaf(*shape)), leaf(*shape))


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Stateful(nn.Module):
    history: list[float]

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Tanh()])
        self.drop, self.calls, self.scale, self.history = nn.Dropout(), 0, 2.0, []
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, which: int = 0):
        self.calls += 1
        earlier = self.history
        self.history.append(float(x.sum()))
        self.total = self.total + x.detach()
        layer: Layer = self.layers[which]
        return self.shifted(self.drop(layer.forward(x))) * self.scale * self.calls + self.total, len(earlier)

    @torch.jit.ignore
    def shifted(self, x: Tensor) -> Tensor:
        return x + self.scale


def test_attributes_are_read_and_stored_on_each_call():
    ours = torch.jit.script(Stateful())
    theirs, function = copy.deepcopy(ours), translated(ours)
    changes = [lambda m: None, lambda m: m.eval(), lambda m: setattr(m, "scale", 5.0), lambda m: m.history.clear()]
    for number, change in enumerate(changes):
        change(ours), change(theirs)
        assert_alike(*(observed(call, (leaf(2),), {"which": number % 2}) for call in (function, theirs)))
        assert_alike(*((module.calls, list(module.history), module.total) for module in (ours, theirs)))


def test_arguments_by_keyword_and_defaults():
    @torch.jit.script
    def f(v1, vv, torch_: float = 2, sizes: tuple[int, int] = (1, 2), math: str | None = None):
        return v1 - vv * torch_, sizes, math, abs(torch_)

    same(f, leaf(2), vv=leaf(2))
    same(f, math="x", vv=torch.ones(2), torch_=3, v1=torch.zeros(2))
    for call in (f, translated(f)):
        with pytest.raises(RuntimeError, match="Expected a value of type 'Tensor.*' for argument 'vv'"):
            call(leaf(2), 1.0)


def failing(x, n: int):
    assert n != 1, "n is one"
    if n == 2:
        raise ValueError(f"n is {n}")
    y = F.dropout(x, 0.5 * n)
    return y @ y


@pytest.mark.parametrize(
    "n, error, text, source",
    [
        (1, torch.jit.Error, "AssertionError: n is one", "assert n"),
        (2, torch.jit.Error, "builtins.ValueError: n is 2", "raise ValueError"),
        (3, torch.jit.Error, "between 0 and 1, but got 1.5", "y = F.dropout"),
        (0, RuntimeError, "cannot be multiplied", "return y @ y"),
    ],
)
def test_errors_are_eagers_and_name_the_original_line(n, error, text, source):
    scripted = torch.jit.script(failing)
    for call in (scripted, translated(scripted)):
        with pytest.raises(error, match=text) as raised:
            call(torch.ones(2, 3), n)
    assert traceback.extract_tb(raised.tb)[-1].line.startswith(source)


def test_a_line_in_another_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "other's.py").write_text("\n\ndef squared(x):\n    return x @ x\n")
    monkeypatch.syspath_prepend(tmp_path)
    squared = __import__("other's").squared
    traced = torch.jit.trace(lambda x: squared(x + 1), torch.ones(2, 2))
    with pytest.raises(RuntimeError) as raised:
        translated(traced)(torch.ones(2, 3))
    assert traceback.extract_tb(raised.tb)[-1].line == "return x @ x"


def test_the_original_is_left_alone():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.Tanh()))
    before = str(scripted.graph)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for _ in range(3):
            assert translated(scripted)(torch.ones(4, 3)).shape == (4, 2)
    assert str(scripted.graph) == before
    for _ in range(3):
        same(scripted, leaf(4, 3))


def test_a_translation_lasts_as_long_as_its_original():
    scripted = torch.jit.trace(doubled, torch.ones(1))
    function = weakref.ref(as_python(scripted)[0])
    gc.collect()
    assert as_python(scripted)[0] is function()
    del scripted
    gc.collect()
    assert function() is None


@pytest.mark.parametrize("callee", [doubled, torch.add, nn.Tanh(), None])
def test_other_callees_are_not_translated(callee):
    assert as_python(callee) is None


def e3nn_modules():
    with warnings.catch_warnings(), torch.serialization.safe_globals([slice]):
        warnings.simplefilter("ignore")
        from e3nn import nn as layers
        from e3nn import o3

    return {
        "TensorProduct": lambda: (o3.FullyConnectedTensorProduct("2x0e+2x1o", "0e+1o", "2x0e+1x1o+1x2e"), 8, 4),
        "Linear": lambda: (o3.Linear("2x0e+2x1o", "3x0e+1x1o+1x2e", biases=True), 8),
        "SphericalHarmonics": lambda: (o3.SphericalHarmonics([0, 1, 2], normalize=True), 3),
        "FullyConnectedNet": lambda: (layers.FullyConnectedNet([3, 4, 2], F.silu), 3),
        "Gate": lambda: (layers.Gate("2x0e", [torch.tanh], "1x0e", [torch.sigmoid], "1x1o"), 6),
    }


@pytest.mark.parametrize("name", ["TensorProduct", "Linear", "SphericalHarmonics", "FullyConnectedNet", "Gate"])
def test_e3nn(name):
    module, *widths = e3nn_modules()[name]()
    from e3nn.util import jit

    scripted = jit.compile(module)
    for rows in (5, 1):
        same(scripted, *(leaf(rows, width) for width in widths))


# ---- compiled with their callers


@pytest.mark.parametrize("make", [torch.jit.script, lambda function: torch.jit.trace(function, leaf(4, 3))])
def test_a_caller_settles_over_changing_sizes(make):
    callee = make(folded)
    compiled = kcompile.compile(lambda x: callee(x).sin())
    for rows in range(5, 11):
        assert_same(compiled.__wrapped__, compiled, leaf(rows, 3), target="cpu", grad=True)
    assert kcompile.compilations(compiled) <= 2


def test_a_caller_sees_weights_and_the_training_flag():
    model = nn.Sequential(nn.Tanh(), torch.jit.script(nn.Sequential(nn.Linear(2, 8), nn.Dropout())))
    compiled = kcompile.compile(model)
    for change in (
        model.train,
        model.eval,
        lambda: setattr(getattr(model[1], "0"), "bias", nn.Parameter(torch.ones(8))),
    ):
        change()
        assert_same(model, compiled, leaf(4, 2), target="cpu", grad=True)


def test_a_caller_gets_branches_and_loops_on_data():
    @torch.jit.script
    def shrunk(x):
        while bool(x.norm() > 1):
            x = x / 2
        return x if bool(x.sum() > 0) else -x

    compiled = kcompile.compile(lambda x: shrunk(x) + 1)
    for factor in (0.1, 9, -9):
        assert_same(compiled.__wrapped__, compiled, factor * torch.ones(3), target="cpu")
    assert kcompile.compilations(compiled) == 1


@pytest.mark.parametrize("fails", [False, True])
def test_the_original_runs_after_a_compilation(fails):
    scripted, x = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.Tanh())), leaf(4, 3)
    compiled = kcompile.compile(lambda x: scripted(x).data_ptr() if fails else scripted(x))
    with pytest.raises(kcompile.CompileError) if fails else contextlib.nullcontext():
        compiled(x)
    for _ in range(4):  # The executor profiles its first calls, and then optimises.
        torch.testing.assert_close(scripted(x), F.linear(x, *scripted.parameters()).tanh())


@pytest.mark.parametrize("make", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(2, 3))])
def test_a_copy_that_has_never_run(make):
    original = nn.Sequential(make(nn.Sequential(nn.Linear(3, 4), nn.Tanh())), nn.ReLU())
    compiled, x = kcompile.compile(copy.deepcopy(original)), torch.randn(2, 3)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), original(x))
    assert kcompile.compilations(compiled) == 1
