"""What only a real GPU can confirm. `make gpu-check` runs these."""

import ctypes
import subprocess
import sys
import time

import pytest
import torch

import kcompile
from kcompile.backends.cuda import cupy_driver, ptx
from kcompile.backends.cuda.driver import DriverError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STORE = """
define ptx_kernel void @k(ptr addrspace(1) %p) {
  store i32 1, ptr addrspace(1) %p
  ret void
}
!nvvm.annotations = !{!0}
!0 = !{ptr @k, !"maxntidx", i32 128}
"""
TOO_MUCH_SHARED = ".shared .b8 s[100000]; .reg .b32 %x; ld.volatile.shared.b32 %x, [s]; ret;"


def gather(x, index):
    return (x[index] * 2).tanh()


def inputs(device="cuda"):
    return torch.randn(1000, 64, device=device), torch.randint(1000, (5000,), device=device)


def load(text, threads=32):
    return cupy_driver.connect().load(text, "k", torch.device("cuda", 0), threads, "q")


def test_every_device():
    compiled = kcompile.compile(gather)
    for index in range(torch.cuda.device_count()):
        arguments = inputs(f"cuda:{index}")
        torch.testing.assert_close(compiled(*arguments), gather(*arguments))
        assert torch.cuda.current_device() == 0


def test_a_kernel_is_ordered_with_a_side_stream():
    compiled, (x, index) = kcompile.compile(gather, checks="deferred"), inputs()
    compiled(x, index)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        torch.testing.assert_close(compiled(x.add_(1), index), gather(x, index))


def test_backward_launches_from_autograds_thread():
    x, index = inputs()
    x.requires_grad_()
    ours, eager = (torch.autograd.grad(fn(x, index).sum(), x) for fn in (kcompile.compile(gather), gather))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize(
    "old, new, statuses",
    [("ret;", "nonsense;", {218}), (".version 7.0", ".version 99.0", {218, 222}), ("ret;", TOO_MUCH_SHARED, {218})],
)
def test_the_status_of_bad_ptx(old, new, statuses):
    with pytest.raises(DriverError) as caught:
        load(ptx.from_llvm(STORE, "sm_80").replace(old, new))
    assert caught.value.status in statuses


def test_the_status_of_too_large_a_block():
    with pytest.raises(DriverError) as caught:
        load(ptx.from_llvm(STORE, "sm_75"), 256)(1, torch.zeros(1, device="cuda").data_ptr())
    assert caught.value.status in (1, 701)


CRASH = """
import sys, torch, kcompile
from kcompile.backends.cuda import cupy_driver, ptx
compiled, x = kcompile.compile(lambda x: x.add_(1), checks="sync"), torch.ones(4, device="cuda")
compiled(x)
cupy_driver.connect().load(ptx.from_llvm(sys.argv[1], "sm_75"), "k", x.device, 32, "q")(1, 8)
compiled(x)
"""


def test_a_sticky_error_of_foreign_work_is_reported_as_such():
    errors = subprocess.run([sys.executable, "-c", CRASH, STORE], capture_output=True, text=True).stderr
    assert "LaunchError" in errors and "status 700" in errors and "earlier work" in errors


def test_a_graph_replays_and_reports_a_bad_index():
    compiled, (x, index), graph = kcompile.compile(gather, checks="deferred"), inputs(), torch.cuda.CUDAGraph()
    compiled(x, index)
    with torch.cuda.graph(graph):
        result = compiled(x, index)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, gather(x, index))
    index[7] = 1000
    graph.replay()
    with pytest.raises(kcompile.BoundsError, match="index 1000"):
        kcompile.check()


def test_an_error_left_in_torchs_runtime_is_seen():
    compiled, x = kcompile.compile(lambda x: x @ x), torch.randn(256, 256, device="cuda")
    compiled(x)
    status = ctypes.CDLL(torch._C.__file__).cudaSetDevice(10_000)
    with pytest.raises(kcompile.LaunchError, match=f"(?s)status {status}.*earlier work"):
        compiled(x)
    torch.testing.assert_close(compiled(x), x @ x)


def test_the_simulator_agrees_with_the_hardware_bit_for_bit():
    def exact(x):
        return (x * x + 1).sqrt().sum(1) / x.amax(1), (x * 100).long().cumsum(1), x.bfloat16() * 3

    x = torch.randn(300, 1000)
    simulated = kcompile.compile(exact, target="cuda-sim")(x)
    for real, expected in zip(kcompile.compile(exact, target="cuda")(x.cuda()), simulated, strict=True):
        assert torch.equal(real.cpu(), expected)


def test_many_calls_without_waiting(capsys):
    """Also shows what a call costs the host."""
    compiled, x = kcompile.compile(lambda x: x.add_(1)), torch.zeros(16, device="cuda")
    compiled(x)
    start = time.perf_counter()
    for _ in range(1000):
        compiled(x)
    with capsys.disabled():
        print(f"\none call takes {(time.perf_counter() - start) * 1000:.1f} microseconds")
    assert x.tolist() == [1001] * 16
