"""What makes a kernel fast, asserted on the machine code that ptxas makes of it."""

import pytest
import torch
import torch.nn.functional as F
from benchmark import sass

import kcompile

pytestmark = pytest.mark.skipif(not (sass.tool("ptxas") and sass.tool("nvdisasm")), reason="needs ptxas and nvdisasm")


def opcodes(fn, *specs, arch="sm_90", **options):
    arguments = [kcompile.spec(text) if isinstance(text, str) else text for text in specs]
    return sass.opcodes(
        kcompile.emit(kcompile.compile(fn, target="cuda", arch=arch, **options), "ptx", *arguments), arch
    )


def matching(found, *words):
    return [opcode for opcode in found if all(word in opcode for word in words)]


def scatter(reducer, rows):
    def scattered(source, index):
        index = index if source.dim() == 1 else index[:, None].expand_as(source)
        return source.new_zeros(rows, *source.shape[1:]).scatter_reduce(0, index, source, reducer)

    return scattered


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.large), "sm_90"])
@pytest.mark.parametrize(
    "reducer, dtype", [("sum", "f16"), ("sum", "f32"), ("sum", "f64"), ("sum", "i64"), ("amax", "f32"), ("amin", "i32")]
)
def test_a_scatter_waits_for_no_old_value(arch, reducer, dtype):
    found = opcodes(scatter(reducer, 50_000), f"{dtype}[90000,3]", "i64[90000]", arch=arch)
    assert matching(found, "RED")
    assert matching(found, "ATOM") == matching(found, "ATOMG", "EXCH"), "only the report of a bad index may"


@pytest.mark.parametrize("width", [8, 64, 200])
@pytest.mark.parametrize("arch, is_vector", [("sm_80", False), ("sm_90", True)])
def test_rows_are_added_by_vector_atomics_where_there_are_any(arch, is_vector, width):
    found = matching(opcodes(scatter("sum", 50_000), f"f32[90000,{width}]", "i64[90000]", arch=arch), "RED")
    assert found and all(("F32x4" in opcode) == is_vector for opcode in found)


@pytest.mark.parametrize("reducer", ["sum", "amax"])
@pytest.mark.parametrize("dtype", ["i32", "i64", "f32", "f64"])
def test_a_histogram_never_spins(reducer, dtype):
    found = opcodes(scatter(reducer, 100), f"{dtype}[1000000]", "i64[1000000]")
    assert not matching(found, "CAS") and not matching(found, "ATOMS", "64")


@pytest.mark.parametrize(
    "fn, specs",
    [
        (lambda x, bias: (x + bias).relu(), ["f32[4000,131]", "f32[131]"]),
        (lambda x, scale: x * scale[:, None], ["f32[4000,131]", "f32[4000]"]),
        (lambda x: x.softmax(1), ["f32[4000,131]"]),
        (lambda x: x.softmax(1), ["bf16[4000,50257]"]),
        (lambda x, w: F.layer_norm(x, (767,), w), ["f32[4000,767]", "f32[767]"]),
        (lambda x: x.softmax(1), ["f32[N,M]"]),
    ],
)
def test_rows_of_any_width_move_by_vectors(fn, specs):
    found = opcodes(fn, *specs)
    assert matching(found, "LDG", "128") and matching(found, "STG", "128")


def test_a_long_sum_of_any_length_reads_vectors():
    assert matching(opcodes(torch.sum, "f32[3000001]"), "LDG", "128")


@pytest.mark.parametrize("fn", [lambda x, bias: x + bias, lambda x, bias: (x * bias).t().contiguous()])
def test_dynamic_sizes_cost_no_division(fn):
    found = opcodes(fn, "f32[N,M]", "f32[M]")
    assert not matching(found, "CALL") and not matching(found, "MUFU.RCP")


def test_a_csr_row_has_several_entries_in_flight():
    rows = torch.arange(0, 8001, 8)
    matrix = torch.sparse_csr_tensor(rows, torch.arange(8000) % 1000, torch.ones(8000), check_invariants=True)
    found = opcodes(torch.mm, matrix, torch.ones(1000, 64))
    stretches = " ".join(found).split("BRA")
    assert max(stretch.count("LDG.E.128") for stretch in stretches) >= 4


@pytest.mark.parametrize("width", [3, 512])
def test_a_sum_of_products_uses_fused_multiply_adds(width):
    found = opcodes(lambda x, y: (x * y).sum(1), *[f"f32[100000,{width}]"] * 2)
    assert matching(found, "FFMA") and not matching(found, "FMUL")


def test_a_product_and_a_sum_that_are_no_accumulation_round_apart():
    assert not matching(opcodes(lambda x, y: x * y + x, "f32[1000]", "f32[1000]"), "FFMA")
