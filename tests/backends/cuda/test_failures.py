"""The statuses and errors of a real GPU. `make gpu-check` runs these."""

import ctypes
import subprocess
import sys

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


def load(text, threads=32):
    return cupy_driver.connect().load(text, "k", torch.device("cuda", 0), threads, "q")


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


def test_an_error_left_in_torchs_runtime_is_seen():
    compiled, x = kcompile.compile(lambda x: x @ x), torch.randn(256, 256, device="cuda")
    compiled(x)
    status = ctypes.CDLL(torch._C.__file__).cudaSetDevice(10_000)
    with pytest.raises(kcompile.LaunchError, match=f"(?s)status {status}.*earlier work"):
        compiled(x)
    torch.testing.assert_close(compiled(x), x @ x)
