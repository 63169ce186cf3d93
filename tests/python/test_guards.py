"""A compiled function is never stale, and does not recompile for what merely changes in size or value."""

import collections
import copy
import dataclasses
import functools
import math
import random
import threading
import time
import types
import weakref

import numpy
import pytest
import torch
from differential import assert_same, check

import kcompile
from kcompile import limits

X = torch.linspace(-1, 1, 5)
SETTINGS = {"scale": 2.0, "table": torch.ones(5)}
calls = 0


def follows(function, *changes):
    compiled = kcompile.compile(function)
    for change in (lambda: None, *changes):
        change()
        torch.testing.assert_close(compiled(X), function(X))
    return compiled


def test_items_of_a_global(monkeypatch):
    follows(
        lambda x: x * SETTINGS["scale"] + SETTINGS["table"],
        lambda: monkeypatch.setitem(SETTINGS, "scale", 3.0),
        lambda: monkeypatch.setitem(SETTINGS, "scale", -0.0),
        lambda: monkeypatch.setitem(SETTINGS, "table", torch.arange(5)),
        lambda: SETTINGS["table"].add_(1),
    )


def test_a_function_without_source():
    namespace = {"torch": torch}
    exec("k = 2\ndef helper(x): return x * k\ndef f(x): return torch.relu(helper(x)) if x.dim() else x", namespace)
    follows(namespace["f"], lambda: namespace.update(k=5), lambda: exec("def helper(x): return -x", namespace))


def test_attributes_properties_classes_and_modules():
    class Base:
        shift = 1

        @property
        def scale(self):
            return self.gain * 2

    class Config(Base):
        gain = 1.5

    config, module, array = Config(), types.ModuleType("settings_of_the_user"), numpy.ones(5, dtype="float32")
    module.power = 2
    follows(
        lambda x: (x * config.scale + config.shift) ** module.power + torch.tensor(array),
        lambda: setattr(Config, "gain", 3.0),
        lambda: setattr(config, "gain", 4.0),
        lambda: setattr(Base, "shift", 7),
        lambda: setattr(module, "power", 3),
        lambda: array.fill(2),
    )


def test_defaults_partials_and_caches():
    state = [1.0]

    @functools.cache
    def ones(n):
        return torch.ones(n)

    def helper(x, gain, offset=1):
        return x * gain[0] + offset + ones(5)

    partial = functools.partial(helper, gain=state)
    follows(lambda x: partial(x), lambda: state.__setitem__(0, 2.0), lambda: setattr(helper, "__defaults__", (5,)))


def test_what_is_reached_indirectly():
    class Plain:
        gain = 1

    table, plain, local = {"a": 1}, Plain(), threading.local()
    view, lookup, reference, local.shift = types.MappingProxyType(table), {"b": 1}.get, weakref.ref(Plain), 0
    follows(
        lambda x: x * view["a"] * lookup("b") * reference().gain + getattr(plain, "extra", 0) + local.shift,
        lambda: table.update(a=2),
        lambda: lookup.__self__.update(b=3),
        lambda: setattr(Plain, "gain", 4),
        lambda: setattr(Plain, "extra", 5),
        lambda: setattr(local, "shift", 6),
    )


def test_names_and_attributes_that_appear():
    namespace, table = {"table": torch.ones(5)}, [1] * 100
    exec("def f(x): return abs(x) * globals().get('k', 1) * getattr(table, 'gain', 1)", namespace)
    follows(
        namespace["f"],
        lambda: namespace.update(abs=torch.sin),
        lambda: namespace.update(k=3),
        lambda: setattr(namespace["table"], "gain", 2),
    )
    follows(lambda x: x.long() * table[3], lambda: table.__setitem__(3, 1.0))


def test_a_cache_keeps_its_object():
    @functools.cache
    def settings(size):
        return types.SimpleNamespace(gain=1, projection=torch.randn(size))

    follows(
        lambda x: x * settings(5).projection * settings(5).gain,
        lambda: setattr(settings(5), "gain", 2),
        settings.cache_clear,
    )


def test_a_replaced_forward_and_new_data():
    class Decay(torch.nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data * 0.5
            return super().forward(x)

    module = Decay(5, 5)
    twin, compiled = copy.deepcopy(module), kcompile.compile(module)
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(f(X).square().sum(), f.weight) for f in (compiled, twin)))
    Decay.forward = lambda self, x: -x
    torch.testing.assert_close(compiled(X), -X)


def test_logs_and_numpy_formulas_do_not_recompile():
    def step(x, losses, metrics):
        losses.append(x.sum())
        metrics["size"].append(x.shape.numel())
        return x / numpy.sqrt(len(x)) * numpy.prod(x.shape)

    compiled, losses, metrics = kcompile.compile(step), [], {"size": []}
    for size in range(2, 7):
        torch.testing.assert_close(compiled(torch.ones(size), losses, metrics), torch.ones(size) * size**0.5)
    assert losses == metrics["size"] == [2, 3, 4, 5, 6] and kcompile.compilations(compiled) == 2


def test_float_arithmetic_keeps_pythons_order():
    def numbers(x, a, b):
        return (a + b) - a, a * b * 0.1, (-a) ** 2, a // b

    compiled = kcompile.compile(numbers)
    for a, b in [(1.5, 2.0), (2.5, 3.0), (1e17, 1.0), (0.1, 0.7)]:
        assert compiled(X, a, b) == numbers(X, a, b)
    assert kcompile.compilations(compiled) == 2


def test_a_module_as_it_changes():
    net = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.LeakyReLU(0.1), torch.nn.Dropout(1.0))
    follows(
        lambda x: net(x),
        net.eval,
        lambda: setattr(net[1], "negative_slope", 0.5),
        lambda: setattr(net[0], "bias", None),
        lambda: net[0].register_forward_hook(lambda module, args, result: result + 1),
        lambda: net.append(torch.nn.Tanh()),
    )


def test_grad_mode_autocast_and_default_dtype():
    weight = torch.randn(5, 5, requires_grad=True)

    def project(x):
        return x[None] @ weight + torch.ones(1).to(x.device), torch.ones(2)

    compiled = kcompile.compile(project)
    for context in (torch.enable_grad(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            ours, theirs = compiled(X)[0], project(X)[0]
        torch.testing.assert_close(ours, theirs)
        assert ours.requires_grad == theirs.requires_grad
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(X)[1].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_changing_sizes_compile_at_most_three_times(target):
    def propagate(x, src, dst):
        return torch.zeros(len(x), x.size(1), device=x.device).index_add(0, dst, x[src]) / math.sqrt(len(src))

    compiled = kcompile.compile(propagate, target=target, strict=True)
    for nodes, edges in [(5, 9), (5, 12), *((6 + n, 40 - n) for n in range(20))]:
        args = torch.randn(nodes, 4), torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))
        assert_same(propagate, compiled, *args, target=target)
    assert kcompile.compilations(compiled) == 3


def test_sizes_zero_and_one_and_changing_strides():
    def blend(x, y):
        return (x + y).sum(0), x[1:]

    compiled = kcompile.compile(blend, strict=True)
    for rows, other in [(3, 3), (4, 4), (1, 4), (4, 1), (0, 1), (1, 1), (7, 7)]:
        assert_same(blend, compiled, torch.randn(rows, 2), torch.randn(other, 2), target="cpu")
    for step in (2, 3, 4, 5):
        assert_same(blend, compiled, torch.randn(6, 2 * step)[:, ::step], torch.randn(2, 6).t(), target="cpu")


def test_a_size_that_is_computed_to_be_one_broadcasts():
    def halves(x, y):
        return x.unflatten(0, (-1, 2))[:, :1] + y[:, None], x[x > 0].cummax(0).values

    compiled = kcompile.compile(halves, strict=True)
    for count, other in [(6, 3), (2, 4), (8, 4), (2, 5)]:
        assert_same(halves, compiled, torch.randn(count), torch.randn(other), target="cpu")


def test_changing_numbers_compile_twice(target):
    def step(x, count, rate, betas):
        rate = min(rate, 0.5) if isinstance(rate, float) else 0
        return x * rate / math.sqrt(1 - betas[1] ** count) + int(count * rate) - count // 3

    compiled = kcompile.compile(step, target=target, strict=True)
    for count in range(2, 12):
        assert_same(step, compiled, X, count, 0.1 * count, (0.9, 1 - 1 / count), target=target)
    assert kcompile.compilations(compiled) == 2


def test_a_number_that_must_be_a_constant_stays_right():
    def pick(x, dim, names):
        return x.sum(dim), names[dim], f"{dim:02d}"

    compiled = kcompile.compile(pick)
    for dim in (0, 1, -1, 0):
        assert_same(pick, compiled, torch.randn(2, 3), dim, {0: "rows", 1: "columns", -1: "last"}, target="cpu")


def test_sizes_from_data(target):
    def summarise(x, index):
        count = int(index.max()) + 1
        chosen = x[x > 0]
        return x.new_zeros(count).index_add(0, index, x), chosen * 2, len(chosen), x[: int(index[0])], x.sum().item()

    compiled = kcompile.compile(summarise, target=target, strict=True)
    for x, index in [(X, [2, 0, 4, 1, 1]), (-X.abs(), [0, 0, 0, 0, 0]), (X.abs() + 1, [9, 3, 3, 1, 0])]:
        assert_same(summarise, compiled, x, torch.tensor(index), target=target)
    assert kcompile.compilations(compiled) == 1


def test_two_sizes_from_data_must_agree():
    def pairs(x, y):
        return x[x > 0] * y[y > 0]

    compiled = check(pairs, X, -X, target="cpu")
    with pytest.raises(RuntimeError, match="neither 1 nor the size"):
        compiled(X, X + 0.6)


def test_side_effects_happen_on_every_call(capsys):
    class Meter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.history = 0, []
            self.register_buffer("average", torch.zeros(5))

        def forward(self, x):
            global calls
            calls += 1
            self.steps += 1
            self.average = self.average + (x - self.average) / self.steps
            self.history.append(x.sum().item())
            print("step", self.steps)
            return self.average * 2

    eager, meter, start = Meter(), kcompile.compile(Meter()), calls
    for step in range(5):
        torch.testing.assert_close(meter(X + step), eager(X + step))
    assert (meter.steps, meter.history, calls - start) == (5, pytest.approx(eager.history), 10)
    assert capsys.readouterr().out.count("step 5") == 2
    assert kcompile.compilations(meter) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x * numpy.random.rand(),
        lambda x: x * time.time(),
        lambda x: x.numpy().sum(),
        lambda x, items=iter(range(9)): x * next(items),  # noqa: B008
    ],
)
def test_what_would_go_stale_is_refused(function):
    with pytest.raises(kcompile.CompileError):
        kcompile.compile(function)(X)


def test_structures_in_and_out():
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Report:
        total: torch.Tensor
        notes: list

    def shuffle(pair, *rest, options, **more):
        doubled = {key: value * 2 for key, value in more.items()}
        total = sum(item for item in (*pair, *rest))
        return Report(total, [options["name"], pair.left.shape]), Pair(doubled, None), total.max(0)

    compiled = kcompile.compile(shuffle)
    for x in (X, X + 1):
        ours, theirs = (f(Pair(x, X), 3, options={"name": "n"}, extra=x) for f in (compiled, shuffle))
        assert list(map(type, ours)) == list(map(type, theirs)) and ours[0].notes == theirs[0].notes
        torch.testing.assert_close((ours[0].total, ours[1:]), (theirs[0].total, theirs[1:]))


def test_the_same_tensor_twice_is_told_from_two():
    def compare(a, b):
        return a + (1 if a is b else 2) * b

    compiled = kcompile.compile(compare)
    for args in [(X, X + 1), (X, X), (X + 2, X)]:
        torch.testing.assert_close(compiled(*args), compare(*args))


def test_too_many_variants(monkeypatch):
    monkeypatch.setattr(limits, "VARIANTS", 2)
    compiled = kcompile.compile(lambda x, name: x * len(name))
    compiled(X, "a"), compiled(X, "b")
    with pytest.raises(kcompile.CompileError, match="compiled 2 times"):
        compiled(X, "c")


def test_random_ops_follow_the_seed():
    def noisy(x):
        torch.rand(3)
        return torch.nn.functional.dropout(x, 0.5) + torch.randn(5) + torch.empty(5).uniform_()

    compiled, results = kcompile.compile(noisy), []
    for function in (compiled, noisy):
        torch.manual_seed(1)
        results.append([function(X), function(X)])
    torch.testing.assert_close(*results)


def test_generators_and_seeds():
    def noisy(x, generator, seed):
        own = torch.Generator().manual_seed(3)
        torch.manual_seed(seed)
        drawn = [torch.randn(5, generator=item) for item in (generator, own, own, None)]
        return x + torch.stack(drawn) + torch.empty(5).uniform_(generator=generator)

    compiled, generator, results = kcompile.compile(noisy), torch.Generator(), []
    for function in (compiled, noisy):
        generator.manual_seed(1)
        results.append([function(X, generator, seed) for seed in range(3)])
    torch.testing.assert_close(*results)
    assert kcompile.compilations(compiled) == 2
