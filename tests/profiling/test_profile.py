"""What `profile` reports, and that it leaves the user's state alone. No test depends on how long anything takes."""

import copy
import random
import threading

import numpy
import pytest
import torch
from differential import on_target
from torch import nn

import kcompile
from kcompile.passes import pipeline
from kcompile.profiling import measuring, rooflines
from kcompile.profiling.results import Profile, Row
from kcompile.profiling.stopwatch import Stopwatch
from kcompile.runtime import probes


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0)
    monkeypatch.setitem(rooflines._COPIED_BYTES, "cpu", 1 << 20)
    monkeypatch.setitem(rooflines._MATRIX_SIZE, "cpu", 64)


def lines_of(rows):
    return {line.quoted().split("  ", 1)[1] for row in rows for line in row.lines}


def of_kind(profile, kind, is_backward=False):
    return [row for row in profile.rows if (row.kind, row.is_backward) == (kind, is_backward)]


@torch.compiler.disable
def squashed(x):
    return x.tanh()


def mixed(x):
    y = squashed(x.sin() + 1)
    z = y.sort(0).values
    return z.exp().sum(1)


def test_every_kind_of_step_has_a_row_in_both_passes():
    compiled, x = kcompile.compile(mixed), torch.randn(300, 8, requires_grad=True)
    profile, explained = kcompile.profile(compiled, x), kcompile.explain(compiled, x)
    for kind, items in {"kernel": explained.kernels, "library": explained.library_calls}.items():
        assert {row.name for row in profile.rows if row.kind == kind} == {item.name for item in items} != set()
    assert lines_of(of_kind(profile, "library")) == {"z = y.sort(0).values"}
    for is_backward in (False, True):
        (region,), (host,) = of_kind(profile, "eager", is_backward), of_kind(profile, "host", is_backward)
        assert region.name == "squashed" and lines_of([region]) == {"y = squashed(x.sin() + 1)"}
        assert region.limit is None and host.lines == []
        assert "return z.exp().sum(1)" in lines_of(of_kind(profile, "kernel", is_backward))
    seconds = [row.seconds for row in profile.rows]
    assert seconds == sorted(seconds, reverse=True) and min(seconds) > 0 and profile.eager_seconds > 0
    assert all(row.name in profile.table() for row in profile.rows) and "in eager" in str(profile)
    assert x.grad is None and kcompile.compilations(compiled) == 1 and not probes.watchers
    with torch.no_grad():
        assert not any(row.is_backward for row in kcompile.profile(compiled, x).rows)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(40, 40), nn.Softmax(0)) for _ in range(2))

    def forward(self, x):
        return [x := layer(x) for layer in self.layers][-1]


@pytest.mark.parametrize("is_cached", [False, True])
def test_layers_that_share_a_line_are_told_apart_by_module(is_cached, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "verify_each_pass", False)
    model, x = Stack(), torch.randn(30, 40)
    if is_cached:
        kcompile.profile(model, x)
    with caplog.at_level("INFO", "kcompile"):
        profile = kcompile.profile(model, x)
    assert not is_cached or [record.cache_hits for record in caplog.records] == [1, 1]
    assert sorted(row.modules for row in of_kind(profile, "library")) == [["layers.0.0"], ["layers.1.0"]]
    for is_backward in (False, True):
        found = {module for row in of_kind(profile, "kernel", is_backward) for module in row.modules}
        assert found >= {"layers.0.1", "layers.1.1"}


def test_modules_keep_their_names_after_an_eager_region():
    class Block(nn.Module):
        scale = 2

        def forward(self, x):
            return squashed(x).exp() * self.scale

    profile = kcompile.profile(nn.Sequential(nn.Sequential(Block(), nn.ReLU())), torch.randn(9))
    assert [row.modules for kind in ("eager", "kernel") for row in of_kind(profile, kind)] == [["0.0"], ["0.0", "0.1"]]


def work_in(function, *args):
    compiled, watch = kcompile.compile(function, dynamic=True), Stopwatch(lambda: None, counts_work=True)
    compiled(*(item.repeat(2, *[1] * (item.dim() - 1)) if len(item) > 500 else item for item in args))
    with watch.watching(False):
        compiled(*args)
    assert kcompile.compilations(compiled) == 1
    found = [work for calls in watch.work.values() for work in calls]
    return sum(work.bytes for work in found), sum(work.operations for work in found)


def test_work_is_counted_at_the_sizes_of_the_call():
    x, few = torch.randn(1000, 64), torch.randint(1000, (10,))
    assert work_in(lambda x: x * 3 + 1, x) == (2 * x.nbytes, 2 * x.numel())
    assert work_in(lambda x, few: x[few], x, few) == (2 * 10 * 64 * 4 + few.nbytes, 0)
    weight = torch.randn(64, 400)
    assert work_in(torch.mm, x, weight) == (x.nbytes + weight.nbytes + 1000 * 400 * 4, 1000 * 64 * 400)


def test_work_is_counted_in_tiles_and_over_sorted_edges():
    def work_of(function, *args):
        compiled, watch = kcompile.compile(function), Stopwatch(lambda: None, counts_work=True)
        compiled(*args)
        with watch.watching(False):
            compiled(*args)
        return {key[0].name: calls[0] for key, calls in watch.work.items()}

    x, weight, (src, dst) = torch.randn(900, 64), torch.randn(64, 32), torch.randint(900, (2, 7000))
    ((name, work),) = work_of(lambda x, weight: (x @ weight) * 2, x, weight).items()
    assert "tiles" in name and work[:2] == (x.nbytes * 3 // 2 + weight.nbytes, 900 * 32 * 65)
    found = work_of(lambda x, src, dst: torch.zeros_like(x).index_add(0, dst, x[src] * x[dst]), x, src, dst)
    assert len(found) > 1 and 7000 * 64 <= sum(work.operations for work in found.values()) <= 7900 * 64


@pytest.mark.parametrize(
    "seconds, shares, limit",
    [(1, (0.8, 0.2), "memory"), (1, (0.2, 0.6), "arithmetic"), (1, (0.1, 0.05), "other"), (2e-6, (0.5, 0), "launch")],
)
def test_the_limit_is_the_peak_that_a_step_comes_nearest(seconds, shares, limit):
    row = Row("kernel", "a\x1b[2J", seconds, bandwidth=shares[0], arithmetic=shares[1])
    text = str(Profile("f", [row] * 20, 1.0, None, "1 thread"))
    assert row.limit == limit and limit in text and "8 more rows" in text and "\x1b" not in text


def test_shares_are_work_over_time_at_the_peaks(monkeypatch):
    monkeypatch.setattr(rooflines, "_bandwidth", lambda *_: 100.0)
    monkeypatch.setattr(rooflines, "_speed", lambda *_: 10.0)
    (row,) = of_kind(kcompile.profile(lambda x: x * 3, torch.randn(50)), "kernel")
    assert (row.bandwidth * row.seconds, row.arithmetic * row.seconds) == pytest.approx((4.0, 5.0))


def test_a_kernel_in_a_loop_is_one_row(target):
    def relax(x):
        for _ in range(40):
            x = x.roll(1) * 0.5 + 1
        return x

    profile = kcompile.profile(kcompile.compile(relax, target=target), on_target(torch.randn(64), target))
    assert 40 in [row.calls for row in of_kind(profile, "kernel")]
    assert ("simulator" in profile.headline) == (target == "cuda-sim")


CALLS = 0


class Stateful(nn.Module):
    seen = 0

    def __init__(self):
        super().__init__()
        self.norm, self.log, self.noise = nn.BatchNorm1d(4), [], numpy.zeros(2)

    @torch.compiler.disable
    def note(self):
        self.noise += random.random() + numpy.random.rand()
        Stateful.seen += 1

    def forward(self, x, total):
        global CALLS
        CALLS += 1
        self.note()
        self.last = y = nn.functional.dropout(self.norm(x))
        self.log.append(y.sum())
        total += y.sum(0)
        return y


def test_nothing_of_the_users_changes():
    model, x, total = Stateful(), torch.randn(6, 4), torch.zeros(8)[::2]
    model.norm.weight.grad = gradient = torch.ones(4)
    before = copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1:3]
    kcompile.profile(kcompile.compile(model), x, total=total)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (CALLS, Stateful.seen, model.log, hasattr(model, "last"), model.noise.any()) == (0, 0, [], False, False)
    assert not total.any() and total._version == 0 and not total.requires_grad and total._base.is_leaf
    assert model.norm.weight.grad is gradient and gradient.eq(1).all() and model.norm.bias.grad is None
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    numpy.testing.assert_equal(generators[2], numpy.random.get_state()[1:3])


def test_a_training_step_trains_nothing():
    model = nn.Linear(4, 2)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), copy.deepcopy(model.state_dict())

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    assert of_kind(kcompile.profile(kcompile.compile(step, fallback=True), torch.randn(3, 4)), "kernel")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and model.weight.grad is None


def test_the_callers_graph_survives():
    leaf = torch.randn(5, requires_grad=True)
    argument, outer = leaf.exp(), leaf.sin()
    profile = kcompile.profile(lambda x: x.mul_(2) * outer, argument)
    assert of_kind(profile, "kernel", is_backward=True) and leaf.grad is None
    (argument + outer).sum().backward()
    torch.testing.assert_close(leaf.grad, leaf.exp() + leaf.cos())


def test_state_is_put_back_after_an_error():
    def bump(x, index):
        return x.add_(1)[index]

    x = torch.zeros(4)
    with pytest.raises(kcompile.BoundsError):
        kcompile.profile(bump, x, torch.tensor([9]))
    assert not x.any() and not probes.watchers
    with pytest.raises(kcompile.CompileError, match="a spec has no data"):
        kcompile.profile(bump, kcompile.spec("f32[4]"), torch.tensor([1]))
    with pytest.raises(TypeError, match="expected a compiled function"):
        kcompile.profile(3)


def test_odd_tensors_can_be_remembered():
    base = torch.tensor([1.0, float("nan")])
    with torch.inference_mode():
        frozen = torch.ones(2)
    held = [base.expand(3, 2), base.to(torch.complex64).conj(), torch.eye(2).to_sparse(), torch.empty(0), frozen]
    held += [torch.ones(2, device="meta"), torch.tensor(True), torch.eye(2).to_sparse_csr(), base.half()]
    assert kcompile.profile(lambda x, others: x + 1, base, held).rows


def test_methods_and_scalar_code():
    class Scaler:
        @kcompile.compile
        def scale(self, x):
            return x * 2

    @kcompile.elementwise
    def twice(x):
        return x * 2

    assert kcompile.profile(Scaler().scale, torch.ones(3)).eager_seconds > 0
    profile = kcompile.profile(twice, torch.ones(3))
    assert profile.eager_seconds is None and of_kind(profile, "kernel") and "eager" not in profile.headline


def test_another_threads_calls_are_not_counted():
    other = kcompile.compile(lambda x: x.cos())
    other(x := torch.ones(3))

    @torch.compiler.disable
    def meanwhile():
        thread = threading.Thread(target=other, args=(x,))
        thread.start()
        thread.join()

    assert len(of_kind(kcompile.profile(lambda x: meanwhile() or x + 1, x), "kernel")) == 1


def test_torchs_profiler_shows_kernels_by_name_and_line(target):
    def scale(x):
        return x * 2

    compiled, x = kcompile.compile(scale, target=target), on_target(torch.ones(3), target)
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
    (kernel,) = kcompile.explain(compiled, x).kernels
    assert f"{kernel.name} ({kernel.lines[0]})" in {event.name for event in profile.events()}


def test_a_loaded_export_is_refused(tmp_path):
    kcompile.export(lambda x: x + 1, tmp_path / "export", torch.ones(3))
    with pytest.raises(kcompile.CompileError, match="a loaded export .* cannot be profiled"):
        kcompile.profile(kcompile.load(tmp_path / "export"), torch.ones(3))
