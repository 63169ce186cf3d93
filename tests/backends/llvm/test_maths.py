"""The vector maths routines, run through LLVM's JIT and measured in ulps against torch's float64."""

import ctypes
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from kcompile.backends.llvm import maths
from kcompile.backends.llvm.maths.builder import type_text

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

HOST = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
DTYPES = {"f32": torch.float32, "f64": torch.float64}
# The float64 reference is itself up to an ulp out.
ULPS = dict.fromkeys(maths.FUNCTIONS, 3) | {
    "fmod": 0,
    "pow": 2,
    "tan": 4,
    "tanh": 4,
    "erfc": 5,
    "erfinv": 5,
    "lgamma": 8,
}


def module_text(name, dtype, lanes, features):
    symbol, definitions = maths.define(name, dtype, lanes, features)
    vector = type_text(dtype, lanes)
    operands = ", ".join(f"{vector} %{operand}" for operand in "xy"[: maths.FUNCTIONS[name]])
    return (
        "\n".join(definitions.values())
        + f"""
        define void @apply(ptr %xs, ptr %ys, ptr %out, i64 %count) {{
        entry:
          br label %loop
        loop:
          %i = phi i64 [0, %entry], [%next, %loop]
          %px = getelementptr {type_text(dtype, 1)}, ptr %xs, i64 %i
          %py = getelementptr {type_text(dtype, 1)}, ptr %ys, i64 %i
          %po = getelementptr {type_text(dtype, 1)}, ptr %out, i64 %i
          %x = load {vector}, ptr %px, align 4
          %y = load {vector}, ptr %py, align 4
          %result = call {vector} @{symbol}({operands})
          store {vector} %result, ptr %po, align 4
          %next = add i64 %i, {lanes}
          %more = icmp slt i64 %next, %count
          br i1 %more, label %loop, label %done
        done:
          ret void
        }}"""
    )


def run(name, dtype, lanes, features, x, y):
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
    )
    module = llvm.parse_assembly(module_text(name, dtype, lanes, features))
    module.verify()
    padded = [torch.cat([operand, operand.new_ones(lanes)]) for operand in (x, y)]
    out = torch.empty_like(padded[0])
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        apply = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address("apply"))
        apply(padded[0].data_ptr(), padded[1].data_ptr(), out.data_ptr(), len(x))
    return out[: len(x)]


def operands(dtype, count=20_000):
    """All pairs of edge values, then random bit patterns, moderate numbers, and numbers close to ±1."""
    info = torch.finfo(dtype)
    edges = [
        0,
        info.tiny * info.eps,
        info.tiny,
        0.5,
        1,
        1 - info.eps / 2,
        2,
        2.5,
        3,
        7,
        1e10,
        info.max,
        math.inf,
        math.nan,
    ]
    edges += [math.pi / 2, math.pi, math.log(info.max) - 1e-3, math.log(info.max) + 0.5, 2 / info.eps - 1]
    edges = torch.tensor(edges, dtype=dtype)
    pairs = torch.cartesian_prod(*[torch.cat([edges, -edges])] * 2)
    patterns = torch.randint(256, (count, 2 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    # Signalling NaNs become quiet ones.
    patterns = torch.where(patterns.isnan(), math.nan, patterns)
    normal = torch.randn(4, count, 2, dtype=dtype)
    moderate = normal[0] * (normal[1] * 4).exp()
    near_one = normal[2].sign() - (-6 * normal[3].abs()).exp() * normal[3].sign()
    steep = torch.stack([near_one[:, 0], moderate[:, 1] * 100], 1)
    return torch.cat([pairs, patterns, normal[0] * 2, moderate, near_one, steep]).unbind(1)


def reference(name, x, y):
    x, y = x.double(), y.double()
    if name in ("fmod", "sinh", "cosh"):
        # torch's vectorised forms of these overflow early.
        return torch.from_numpy(getattr(np, name)(*[x.numpy(), y.numpy()][: maths.FUNCTIONS[name]]))
    return getattr(torch, name)(*(x, y)[: maths.FUNCTIONS[name]])


def ulps(name, x, actual, exact):
    info, expected = torch.finfo(actual.dtype), exact.to(actual.dtype)
    size = exact.abs().clamp(min=info.tiny)
    if name == "lgamma":
        size = torch.where(x < 0, size.clamp(min=4), size)
    error = (actual - exact).abs() / (size.log2().floor().exp2() * info.eps)
    error = torch.where((actual == expected) | (actual.isnan() & expected.isnan()), 0, error.nan_to_num(math.inf))
    return torch.where((actual == 0) & (exact == 0) & (actual.signbit() != exact.signbit()), math.inf, error)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", maths.FUNCTIONS)
def test_accuracy(name, dtype):
    x, y = operands(DTYPES[dtype])
    exact = reference(name, x, y)
    for lanes, features in [(1, frozenset()), (32, HOST)]:
        actual = run(name, dtype, lanes, features, x, y)
        error, worst = ulps(name, x, actual, exact).max(0)
        assert error <= ULPS[name], f"{name}({x[worst]}, {y[worst]}) = {actual[worst]}, not {exact[worst]}, {lanes=}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["exp", "log", "sin"])
def test_lanes_do_not_change_a_result(name, dtype):
    x, y = operands(DTYPES[dtype], 1000)
    scalar = run(name, dtype, 1, HOST, x, y)
    for lanes in (2, 3, 4, 8, 64):
        torch.testing.assert_close(run(name, dtype, lanes, HOST, x, y), scalar, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_results_are_exact(dtype):
    def at(name, x, y=None):
        x, y = (torch.tensor(values, dtype=DTYPES[dtype]) for values in (x, y or x))
        return run(name, dtype, 8, HOST, x, y).tolist()

    bases, powers = zip(*[(b, p) for b in range(-40, 41) for p in range(24) if abs(b**p) < 2**24], strict=True)
    assert at("pow", bases, powers) == [b**p for b, p in zip(bases, powers, strict=True)]
    assert at("log10", [10**p for p in range(11)]) == list(range(11))
    assert at("log2", [2.0**p for p in range(-149, 128)]) == list(range(-149, 128))
    assert at("exp2", range(-149, 128)) == [2.0**p for p in range(-149, 128)]
    assert at("exp", [0]) == at("cos", [0]) == at("cosh", [0]) == at("tanh", [30]) == at("erf", [7]) == [1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_everything_lowers_to_ptx_without_a_library(dtype):
    definitions = {}
    for name in maths.FUNCTIONS:
        definitions |= maths.define(name, dtype, 1, frozenset({"nvptx"}))[1]
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu="sm_80")
    ptx = machine.emit_assembly(llvm.parse_assembly("\n".join(definitions.values())))
    assert ".extern" not in ptx
    assert all(f"kcompile_{name}_{dtype}" in ptx for name in maths.FUNCTIONS)
