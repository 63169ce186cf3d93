"""The simulator, checked without our compiler: on kernels that nvcc compiles, and on PTX written by hand."""

import linecache
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from kcompile.backends.simulator.counters import Counters, sector_use
from kcompile.backends.simulator.faults import InvalidPtx, SanitizerError
from kcompile.backends.simulator.instructions import load
from kcompile.backends.simulator.machine import launch
from kcompile.backends.simulator.memory import mark_uninitialised

SOURCE = Path(__file__).with_name("kernels.cu")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not on PATH, and these tests compare the simulator with what it compiles")
    output = tmp_path_factory.mktemp("nvcc") / "kernels.ptx"
    subprocess.run(["nvcc", "-ptx", "-lineinfo", "-arch=sm_80", SOURCE, "-o", output], check=True)
    kernels = load(output.read_text())

    def run(name, blocks, threads, *arguments, **options):
        counters = Counters(name, blocks, threads)
        block = threads if isinstance(threads, tuple) else (threads,)
        launch(kernels[name], (blocks,), block, arguments, counters=counters, **options)
        return counters

    return run


def test_grid_stride_loop_over_several_waves(run):
    x, y = torch.randn(100_003), torch.randn(100_003)
    expected = (2.5 * x.double() + y).float()
    run("saxpy", 300, 250, x, y, 2.5, len(x))
    assert torch.equal(y, expected)


def test_shuffles_barrier_and_atomics(run):
    x, total = torch.randint(-(2**50), 2**50, (1000,)), torch.zeros(1, dtype=torch.int64)
    counters = run("block_sum", 4, 256, x, total, len(x))
    assert total == x.sum()
    assert counters.global_atomics == 32


def test_warp_exchanges(run):
    x, y = torch.randint(-9, 9, (2, 32), dtype=torch.int32), torch.zeros(2, 32, 4, dtype=torch.int32)
    run("warp_tools", 1, 64, x, y)
    lane = torch.arange(32)
    expected = [x.cumsum(1), x[:, lane // 8 * 8 + 3], x[:, lane ^ 5], (x > 0).sum(1, keepdim=True).expand(2, 32)]
    assert torch.equal(y.long(), torch.stack(expected, -1))


def test_threads_meet_again_after_a_loop_of_uneven_length(run):
    def steps(v):
        return 0 if v == 1 else 1 + steps(3 * v + 1 if v % 2 else v // 2)

    y = torch.zeros(128, dtype=torch.int64)
    run("collatz", 2, 64, y)
    assert y.tolist() == [steps(i + 1) + steps((i ^ 1) + 1) for i in range(128)]


def test_integer_instructions(run):
    def signed(value, bits):
        return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def quotient(p, q):
        return abs(p) // abs(q) * (1 if (p < 0) == (q < 0) else -1)

    a, b = (torch.randint(-(2**63), 2**63 - 1, (256,)) >> torch.randint(60, (256,)) for _ in range(2))
    b[b == 0] = 3
    y = torch.zeros(256, 12, dtype=torch.int64)
    run("integers", 1, 256, a, b, y)
    for p, q, row in zip(a.tolist(), b.tolist(), y.tolist(), strict=True):
        low, high = p % 2**32, q % 2**32
        assert row == [
            quotient(p, q),
            p - quotient(p, q) * q,
            p * q >> 64,
            signed((p % 2**64) * (q % 2**64) >> 64, 64),
            p >> (q & 63),
            quotient(signed(p, 32), 7),
            64 - (p % 2**64).bit_length(),
            signed(p, 8),
            int(f"{low:032b}"[::-1], 2),
            low & 0xFF | (high & 0xFF) << 8 | (low & 0xFF00) << 8 | (high & 0xFF00) << 16,
            ((high << 32 | low) << 9 >> 32) % 2**32,
            (low & -low).bit_length(),
        ]


def test_directed_rounding_fusion_and_saturation(run):
    a, b, y = torch.randn(256), torch.randn(256) * 1e-3, torch.zeros(256, 4)
    run("roundings", 1, 256, a, b, y)
    down, up, residue, integer = y.unbind(1)
    exact = a.double() + b
    assert (down <= exact).all() and (exact <= up).all() and (down < up).sum() > 200
    assert (up <= torch.nextafter(down, up)).all()
    assert torch.equal(residue.double(), a.double() * b - (a * b).double())
    assert torch.equal(integer, (a * 1e10).trunc().clamp(-(2.0**31), 2.0**31))


def test_sixteen_bit_floats(run):
    a, b = torch.randn(512).half(), torch.randn(256).bfloat16()
    y, z = torch.zeros_like(a), torch.zeros_like(b)
    run("halves", 1, 256, a, b, y, z)
    assert torch.equal(y, a * a) and torch.equal(z, b * 1.7)


@pytest.mark.parametrize("name, dtype", [("maths32", torch.float32), ("maths64", torch.float64)])
def test_cuda_maths_is_within_a_few_ulps(run, name, dtype):
    x = torch.cat([torch.randn(500, dtype=dtype) * 5, torch.logspace(2, 20, 12, dtype=dtype)])
    y = torch.zeros(512, 8, dtype=dtype)
    run(name, 2, 256, x, y)
    v, exponent = x.double(), torch.tensor(1.7, dtype=dtype).item()
    expected = [v.exp(), v.abs().log(), v.sin(), v.tanh(), v.erf(), v.abs() ** exponent, v.fmod(3), v.atan()]
    torch.testing.assert_close(y, torch.stack(expected, 1).to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_atomics_return_what_they_found(run):
    counter, y = torch.zeros(1, dtype=torch.int32), torch.zeros(128, dtype=torch.int32)
    run("tickets", 2, 64, counter, y)
    assert counter == 128 and y.sort().values.tolist() == list(range(128))


def test_compare_and_swap_loop(run):
    x, y = torch.ones(64, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    x[::4] = 3
    run("product", 2, 32, x, y)
    assert y == 3**16


def test_the_seed_orders_atomics(run):
    x, totals = torch.randn(1024) * 100, torch.zeros(8, 1)
    for seed, total in zip([0, 0, 1, 2, 3, 4, 5, 6], totals, strict=True):
        run("float_sum", 4, 256, x, total, seed=seed)
    assert totals[0] == totals[1] and len(totals.unique()) > 1


def test_sectors(run):
    x, y = torch.randn(1024), torch.zeros(1024)
    whole = run("copy16", 1, 256, x, y)
    assert torch.equal(x, y)
    assert (whole.bytes_read, whole.bytes_written, whole.sectors, sector_use([whole])) == (4096, 4096, 256, 1)
    assert run("strided", 1, 128, x, y, 8).sectors == 128 + 16


@pytest.mark.parametrize("name, conflicts", [("transpose_padded", 0), ("transpose_conflicting", 32 * 31)])
def test_bank_conflicts(run, name, conflicts):
    x, y = torch.randn(32, 32), torch.zeros(32, 32)
    assert run(name, 1, (32, 32), x, y).bank_conflicts == conflicts
    assert torch.equal(y, x.T)


@pytest.mark.parametrize(
    "name, blocks, arguments, kind, who",
    [
        ("past_the_end", 2, [torch.zeros(200)[:100], 100], "out-of-bounds access", "thread 36 of block 1"),
        ("before_the_start", 1, [torch.zeros(65)[1:], torch.zeros(64)], "out-of-bounds access", "thread 0 of"),
        ("shared_overflow", 1, [torch.zeros(64), 1], "out-of-bounds access", "thread 63 of block 0"),
        ("misaligned", 1, [torch.zeros(300), torch.zeros(256)], "misaligned access", "thread 0 of"),
        ("unwritten_shared", 1, [torch.zeros(64)], "uninitialised read", "thread 0 of"),
        ("missing_barrier", 1, [torch.zeros(64)], "data race", "thread 63 of"),
        ("lost_update", 1, [torch.zeros(64)], "data race", "thread 1 of"),
        ("across_blocks", 2, [torch.zeros(128), torch.zeros(128)], "data race", "thread 63 of block 1"),
        ("atomic_and_plain", 2, [torch.zeros(64), torch.zeros(128)], "data race", "thread 36 of block 1"),
        ("divergent_barrier", 1, [torch.zeros(64)], "divergent barrier", "thread 40 of"),
        ("divergent_shuffle", 1, [torch.zeros(64, dtype=torch.int32)], "divergent warp", "thread 32 of"),
    ],
)
def test_planted_fault(run, name, blocks, arguments, kind, who):
    with pytest.raises(SanitizerError) as caught:
        run(name, blocks, 64, *arguments)
    text = str(caught.value)
    assert text.startswith(f"{kind} in kernel {name}\n  kernels.cu:") and who in text
    assert linecache.getline(*caught.value.line).endswith(f"// {name}\n")


def test_a_gap_of_a_strided_view_is_out_of_bounds(run):
    x, y = torch.randn(128), torch.zeros(64)
    run("strided", 1, 64, x[::2], y, 2)
    with pytest.raises(SanitizerError, match="(?s)out-of-bounds.*thread 1 of.*with gaps"):
        run("strided", 1, 64, x[::2], y, 1)


def test_global_memory_is_unwritten_until_a_kernel_or_torch_writes_it(run):
    x, y = torch.empty(96), torch.zeros(96)
    mark_uninitialised(x)
    run("bounded", 1, 64, x)
    with pytest.raises(SanitizerError, match="(?s)uninitialised read.*thread 64 of"):
        run("strided", 1, 96, x, y, 1)
    x[64:] = 1
    run("strided", 1, 96, x, y, 1)
    assert y.sum() == 96


@pytest.mark.parametrize(
    "blocks, threads, extra, shared",
    [(0, 32, [], 0), (2**31, 32, [], 0), (1, 129, [], 0), (1, 32, [1], 0), (1, 32, [], 50_000)],
)
def test_illegal_launch(run, blocks, threads, extra, shared):
    with pytest.raises(SanitizerError, match="illegal launch in kernel bounded"):
        run("bounded", blocks, threads, torch.zeros(256), *extra, shared_bytes=shared)


@pytest.mark.parametrize("statement", ["wmma.load.a.sync %r1, [%r1]", "add.sat.s32 %r1, %r1, 1", "mov.u32 %r1, %clock"])
def test_an_unknown_instruction_is_an_error(statement):
    with pytest.raises(InvalidPtx, match="does not know the instruction"):
        load(".visible .entry k() { .reg .b32 %r<2>; " + statement + "; ret; }")
