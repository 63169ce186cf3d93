"""LLVM IR to PTX: what would end the process, or pass in silence, is an exception."""

import pytest

from kcompile.backends.cuda import libdevice, ptx
from kcompile.errors import BackendUnavailable, CompileError


def kernel_calling(function):
    return f"""
declare float @{function}(float)
define ptx_kernel void @k(ptr addrspace(1) %p) {{
  %x = load float, ptr addrspace(1) %p
  %y = call float @{function}(float %x)
  store float %y, ptr addrspace(1) %p
  ret void
}}"""


@pytest.mark.parametrize("function", ["llvm.sin.f32", "llvm.exp.f32", "llvm.tanh.f32", "llvm.exp2.f32"])
def test_an_intrinsic_that_llvm_cannot_lower_is_refused(function):
    with pytest.raises(CompileError, match=function):
        ptx.from_llvm(kernel_calling(function), "sm_80")


@pytest.mark.parametrize("function", ["__nv_expf", "llvm.nvvm.misspelt"])
def test_an_unresolved_call_is_refused(function):
    with pytest.raises(CompileError, match="nothing defines"):
        ptx.from_llvm(kernel_calling(function), "sm_80")


@pytest.mark.parametrize("name", ["<lambda>", "a-b", "é", "a.b", "9k", "WARP_SZ", 'a"b\n'])
def test_any_name_makes_a_valid_entry(name):
    entry = ptx.entry_name(name)
    assert f".entry {entry}(" in ptx.from_llvm(f"define ptx_kernel void @{entry}() {{ ret void }}", "sm_80")


@pytest.mark.parametrize(
    "asked, used", [("sm_90", "sm_90"), ("sm_90a", "sm_90"), ("sm_87", "sm_86"), ("sm_130", "sm_120")]
)
def test_architectures_are_clamped_to_known_ones(asked, used):
    assert f".target {used}\n" in ptx.from_llvm(kernel_calling("llvm.sqrt.f32"), asked)


@pytest.mark.parametrize("arch", ["", "sm_52", "90", "hopper", 90])
def test_a_bad_architecture_is_refused(arch):
    with pytest.raises(CompileError, match="Choose from sm_70"):
        ptx.architecture(arch)


def test_only_the_called_part_of_libdevice_is_linked():
    if not (path := libdevice.find()):
        pytest.skip("libdevice is not installed")
    text = ptx.from_llvm(kernel_calling("__nv_expf"), "sm_80", path)
    assert "ex2.approx" in text and len(text) < 5000


def test_libdevice_override(monkeypatch, tmp_path):
    monkeypatch.setenv("KCOMPILE_LIBDEVICE", "none")
    assert libdevice.find() is None
    monkeypatch.setenv("KCOMPILE_LIBDEVICE", str(tmp_path / "libdevice.bc"))
    with pytest.raises(BackendUnavailable, match="names no file"):
        libdevice.find()
    (tmp_path / "libdevice.bc").write_text("not bitcode")
    with pytest.raises(BackendUnavailable, match="cannot read libdevice"):
        ptx.from_llvm(kernel_calling("__nv_expf"), "sm_80", libdevice.find())
