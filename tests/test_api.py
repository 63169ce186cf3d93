"""The public surface: options, specs, devices, emit and explain."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from differential import check

import kcompile
from kcompile import limits, spec


def scale(x, weights):
    return (x * weights).sum()


def test_every_way_to_apply_compile():
    class Model:
        gain = 3

        @kcompile.compile
        def method(self, x):
            """Scales."""
            return x * self.gain

        @staticmethod
        @kcompile.compile(target="cpu", strict=True)
        def static(x):
            return x + 1

    x, model = torch.ones(2), Model()
    assert (model.method(x).tolist(), model.static(x).tolist()) == ([3, 3], [2, 2])
    assert kcompile.compile(lambda x: model.method(x) + model.static(x))(x).tolist() == [5, 5]
    assert (model.method.__name__, model.method.__doc__, kcompile.compilations(model.method)) == (
        "method",
        "Scales.",
        1,
    )
    assert len(kcompile.explain(model.method, x).kernels) == 1
    assert kcompile.compile(scale).__wrapped__ is scale


def test_importing_loads_no_compiler():
    code = "import sys, kcompile; print({'xdsl', 'llvmlite', 'sympy', 'torch._dynamo'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    "mistake, error, words",
    [
        (lambda: kcompile.compile(scale, target="tpu"), kcompile.BackendUnavailable, "cpu, cuda"),
        (lambda: kcompile.compile(scale, checks="never"), kcompile.CompileError, "'deferred'"),
        (lambda: kcompile.compile(3), TypeError, "not int"),
        (lambda: kcompile.emit(scale, "sass"), kcompile.CompileError, "tensor, loops"),
        (lambda: spec("f31[2]"), kcompile.CompileError, "dtype must be"),
        (lambda: spec("f32[2,-1]"), kcompile.CompileError, "'-1'"),
        (lambda: spec("f32"), kcompile.CompileError, "square brackets"),
        (lambda: spec("f32[2]", strides=(1, 1)), kcompile.CompileError, "2 strides"),
        (lambda: spec("i64[2]", requires_grad=True), kcompile.CompileError, "floating-point"),
        (lambda: kcompile.compile(scale)(spec("f32[2]"), 1), kcompile.CompileError, "no data"),
    ],
)
def test_mistakes_are_named(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_strict_refuses_a_library_call():
    def sorts(x):
        return x.sort().values + 1

    x = torch.randn(500)
    (call,) = kcompile.explain(check(sorts, x, target="cpu", strict=False), x).library_calls
    assert "sort" in call.name and "x.sort()" in call.lines[0].quoted()
    with pytest.raises(kcompile.CompileError, match=r"(?s)strict=True.*sort.*x\.sort\(\)"):
        kcompile.compile(sorts, strict=True)(x)


def test_specs_with_named_sizes_need_no_gpu():
    args = spec("f32[N,64]", device="cuda"), spec("f32[N,1]", device="cuda")
    assert 'f32[N, 64], "cuda:0"' in kcompile.emit(scale, "tensor", *args)
    assert ".entry" in kcompile.emit(scale, "ptx", *args)
    assert ".entry" in kcompile.emit(kcompile.compile(scale, target="cuda"), "ptx", torch.ones(3), torch.ones(3))


def on(device, text="f32[4]"):
    return spec(text, device=device)


@pytest.mark.parametrize(
    "function, args",
    [
        (scale, (on("cuda"), on("cpu", "f32[]"))),
        (lambda x, i: x[i[0]], (on("cuda"), on("cpu", "i64[2,3]"))),
        (lambda x, y: x + y.to(x.device), (on("cuda"), on("cpu"))),
        (lambda x: x + torch.arange(4).cuda() + torch.tensor([1, 2, 3, 4], device="cuda"), (on("cuda"),)),
        (lambda x: (x * 2).cpu() + 1 if x.is_cuda else None, (on("cuda"),)),
    ],
)
def test_the_mixes_of_devices_that_eager_allows(function, args):
    assert kcompile.explain(kcompile.compile(function, target="cuda"), *args).kernels


@pytest.mark.parametrize(
    "function, asked, args, words",
    [
        (scale, None, (on("cuda"), on("cpu")), "x is on cuda:0, weights is on cpu"),
        (scale, None, (on("cuda:0"), on("cuda:1")), "weights is on cuda:1"),
        (scale, "cpu", (on("cuda"), on("cuda")), "x is on cuda:0"),
        (scale, "cuda", (on("cpu"), on("cpu")), "x is on cpu"),
        (lambda x: x + torch.arange(4), None, (on("cuda"),), "one device"),
        (lambda x, i: x.index_select(0, i), None, (on("cuda"), on("cpu", "i64[2]")), "i is on cpu"),
        (lambda x, y: (x.add_(y), None)[1], None, (on("cpu"), on("cuda")), "y is on cuda:0"),
    ],
)
def test_other_mixes_are_refused(function, asked, args, words):
    with pytest.raises(kcompile.DeviceError, match=rf"(?s)test_api.py.*{words}|{words}.*test_api.py"):
        kcompile.explain(kcompile.compile(function, target=asked), *args)


def test_the_device_is_guarded_on_every_call():
    compiled, x = kcompile.compile(scale, target="cpu"), torch.ones(4)
    compiled(x, x + 1)
    for args in [(x, x.to("meta")), (x.to("meta"), x.to("meta"))]:
        with pytest.raises(kcompile.DeviceError, match="weights is on meta"):
            compiled(*args)
    assert compiled(x, x + 1) == 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_target_never_runs_on_the_cpu():
    with pytest.raises(kcompile.BackendUnavailable):
        kcompile.compile(scale, target="cuda")(torch.ones(2), torch.ones(2))


def test_limits(monkeypatch):
    def chain(x, count):
        for gain in [1.5] * count:
            x = x * gain
        return x

    with pytest.raises(kcompile.CompileError, match="16 dimensions"):
        kcompile.compile(lambda x: x.view([1] * 17) + 1)(torch.ones(1))
    monkeypatch.setattr(limits, "UNROLLED_STEPS", 20)
    with pytest.raises(kcompile.CompileError, match=r"(?s)more than 20 steps.*for gain"):
        kcompile.compile(chain)(torch.ones(1), 100)
    monkeypatch.setattr(limits, "OPS", 10)
    with pytest.raises(kcompile.CompileError, match="more than 10 torch ops"):
        kcompile.compile(chain)(torch.ones(1), 100)


def test_nothing_outlives_its_use():
    compiled, x = kcompile.compile(scale), torch.ones(3, requires_grad=True)
    compiled(x, x * 2).backward()
    argument, variant = weakref.ref(x), weakref.ref(compiled.variants[0])
    del x
    gc.collect()
    assert argument() is None
    del compiled
    gc.collect()
    assert variant() is None
