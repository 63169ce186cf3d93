import itertools

import pytest
import torch
from differential import assert_same, check, on_target

import kcompile

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def dense(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrix(kind, rows=9, columns=7, seed=1):
    """About a third full, with one empty row."""
    full = dense(rows, columns, seed=seed) * (dense(rows, columns, seed=seed + 1) > 0.4)
    full[2] = 0
    coo, csr = full.to_sparse(), full.to_sparse_csr()
    if kind == "uncoalesced":
        indices, values = coo.indices().repeat(1, 2).flip(1), torch.cat([coo.values() + 1, -torch.ones(coo._nnz())])
        return torch.sparse_coo_tensor(indices, values.flip(0), full.shape, check_invariants=True)
    if kind == "csr32":
        parts = csr.crow_indices().int(), csr.col_indices().int(), csr.values()
        return torch.sparse_csr_tensor(*parts, full.shape, check_invariants=True)
    return {"coo": coo, "csr": csr, "csc": full.to_sparse_csc()}[kind]


@pytest.mark.parametrize("kind", ["coo", "uncoalesced", "csr", "csr32", "csc"])
def test_products(target, kind):
    def products(a, x, y, v):
        return a @ x, torch.mv(a, v), a.t() @ y, torch.addmm(y, a, x, beta=0.5, alpha=2), a.to_dense()

    check(products, matrix(kind), dense(7, 5), dense(9, 5), dense(7), target=target)


def test_dense_times_sparse(target):
    check(lambda x, a: torch.mm(input=x, mat2=a), dense(4, 9), matrix("csr"), target=target)


def test_sparse_times_sparse(target):
    check(lambda a, b: a @ b, matrix("uncoalesced"), matrix("coo", 7, 5), target=target)


def test_a_batch_of_products(target):
    batch = torch.stack([matrix("coo"), matrix("coo", seed=5)])
    check(torch.bmm, batch, dense(2, 7, 3).requires_grad_(), target=target, grad=True)


def test_a_branch_chooses_between_sparse_results():
    def scaled(a):
        return a * 2 if a.sum() > 0 else a * 3

    assert_same(scaled, check(scaled, matrix("coo"), target="cpu"), -matrix("coo"), target="cpu")


def test_products_follow_autocast():
    check(torch.autocast("cpu")(lambda a, x: a @ x), matrix("coo"), dense(7, 3), target="cpu")


def test_a_sparse_weight_and_a_sparse_increment(target):
    def step(x, weight, total):
        total += weight.to_sparse_coo()
        return torch.nn.functional.linear(x, weight)

    check(step, dense(4, 7), matrix("csr"), dense(9, 7), target=target)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_no_entries(target, layout):
    check(lambda a, x: (a @ x, a * a, a.sum()), torch.zeros(9, 7).to_sparse(layout=layout), dense(7, 3), target=target)


def test_a_csr_product_fuses_with_what_follows(target):
    args = matrix("csr"), dense(7, 16), dense(16)
    check(lambda a, x, bias: torch.relu(a @ x + bias), *args, target=target, kernels=1)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("grad", [False, True])
def test_reducers(target, reduce, grad):
    a, x = matrix("csr").requires_grad_(grad), dense(7, 3).round().requires_grad_(grad)
    check(lambda a, x: torch.sparse.mm(a, x, reduce), a, x, target=target, grad=grad)


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_gradients_reach_the_values_and_the_dense_operand(target, kind):
    a, x = matrix(kind).requires_grad_(), dense(7, 3).requires_grad_()
    check(lambda a, x: torch.sparse.mm(a, x).tanh(), a, x, target=target, grad=True)


def test_second_derivatives_through_a_matrix_built_inside():
    a = matrix("csr")

    @kcompile.compile(strict=True)
    def product(values, x):
        return (torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), values, a.shape) @ x).sin()

    args = a.values().double().requires_grad_(), dense(7, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(product, args, fast_mode=True)


@pytest.mark.parametrize("kind", ["uncoalesced", "csr"])
def test_pointwise_ops_give_sparse_results(target, kind):
    def pointwise(a, b, d):
        return a.abs().sqrt(), -a * 2, a * a, a * b, a + b, d + a, a * d

    check(pointwise, matrix(kind), matrix(kind, seed=5), dense(9, 7), target=target)


def test_sums_and_softmax(target):
    def reductions(a):
        return (
            a.sum(),
            torch.sparse.sum(a, 1).values(),
            a.sum(0),
            torch.sparse.softmax(a, 1),
            torch.sparse.log_softmax(a, 0),
        )

    check(reductions, matrix("uncoalesced"), target=target)
    check(lambda a: (a.sum(), a.sum(1, keepdim=True)), matrix("csr"), target=target)


def test_sampled_addmm(target):
    args = matrix("csr"), dense(9, 4).requires_grad_(), dense(4, 7).requires_grad_()
    check(lambda a, x, y: torch.sparse.sampled_addmm(a, x, y, beta=0.5, alpha=2), *args, target=target, grad=True)


def test_construction_and_conversion(target):
    def build(indices, values, d):
        a = torch.sparse_coo_tensor(indices, values, (9, 7), check_invariants=False)
        return a, a.coalesce().indices(), a.to_sparse_csr().crow_indices(), d.relu().to_sparse().values()

    a = matrix("uncoalesced")
    check(build, a._indices(), a._values(), dense(3, 4), target=target)


def test_inside_a_loop_and_a_branch(target):
    def iterate(a, x, steps):
        for _ in range(steps):
            x = (a @ x).tanh()
        return a @ x if x.sum() > 0 else x

    check(iterate, matrix("csr", 7, 7), dense(7, 2), 100, target=target, tol=1e-4)


def test_vmap_over_the_dense_operand():
    a, xs = matrix("csr"), dense(3, 7, 2)
    inside = kcompile.compile(lambda a, xs: torch.vmap(lambda x: a @ x)(xs))
    around = kcompile.compile(lambda x: a @ x)
    torch.testing.assert_close(inside(a, xs), a.to_dense() @ xs)
    torch.testing.assert_close(torch.vmap(around)(xs), a.to_dense() @ xs)


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_new_sizes_do_not_keep_compiling(kind):
    def product(a, x):
        return a @ x

    compiled = kcompile.compile(product, strict=True)
    for step in range(12):
        rows, columns = (9, 7) if step < 6 else (9 + step, 5 + 2 * step)
        assert_same(product, compiled, matrix(kind, rows, columns, seed=step), dense(columns, 3), target="cpu")
    assert kcompile.compilations(compiled) <= 3


@pytest.mark.parametrize("use", [lambda a, x: a @ x, lambda a, x: a.to_dense()], ids=["product", "to_dense"])
def test_a_malformed_matrix_is_a_bounds_error(target, use):
    def csr(pointers, columns):
        parts = torch.tensor(pointers), torch.tensor(columns), torch.ones(3)
        return on_target(torch.sparse_csr_tensor(*parts, (3, 4), check_invariants=False), target)

    compiled, x = kcompile.compile(use, target=target, strict=True), on_target(dense(4, 2), target)
    decreasing, overrunning, short, negative = [0, 2, 1, 3], [0, 1, 2, 900], [0, 3], [0, -5, 2, 3]
    broken = [csr(pointers, [0, 1, 2]) for pointers in (decreasing, overrunning, short, negative)]
    broken += [csr([0, 1, 2, 3], columns) for columns in ([0, 4, 2], [0, -1, 2])]
    indices = torch.tensor([[0, 3], [1, 1]])
    broken.append(on_target(torch.sparse_coo_tensor(indices, torch.ones(2), (3, 4), check_invariants=False), target))
    for a in broken:
        with pytest.raises(kcompile.BoundsError):
            compiled(a, x)
    sound = csr([0, 1, 2, 3], [0, 3, 2])
    torch.testing.assert_close(compiled(sound, x), use(sound, x))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("devices", [*itertools.product(["cpu", "cuda:0"], repeat=3)], ids="-".join)
def test_addmm_on_every_mix_of_devices(layout, devices):
    def layer(bias, adjacency, x):
        return torch.addmm(bias, adjacency, x)

    specs = [
        kcompile.spec("f32[8,4]", device=devices[0]),
        kcompile.spec("f32[8,6]", device=devices[1], layout=layout),
        kcompile.spec("f32[6,4]", device=devices[2]),
    ]
    compiled, name = kcompile.compile(layer), str(layout).removeprefix("torch.")
    if len(set(devices)) == 1:
        assert name in kcompile.emit(compiled, "tensor", *specs)
        assert kcompile.emit(compiled, "llvm", *specs)
        return
    with pytest.raises(kcompile.DeviceError, match="addmm needs its operands on one device") as raised:
        kcompile.emit(compiled, "tensor", *specs)
    assert "bias is on {}, adjacency ({}) is on {}, x is on {}".format(devices[0], name, *devices[1:]) in str(
        raised.value
    )


@pytest.mark.parametrize(
    "function, a, complaint",
    [
        (lambda a: a.narrow_copy(0, 0, 2), matrix("coo"), "narrow_copy on a sparse tensor"),
        (lambda a: a.div(2, rounding_mode="floor"), matrix("coo"), "div with these arguments"),
        (lambda a: a.mul_(2), matrix("coo"), "mul_ on a sparse tensor"),
        (lambda a: a.values(), dense(4, 4).to_sparse_bsr(2), "layout torch.sparse_bsr"),
    ],
)
def test_refusals(function, a, complaint):
    with pytest.raises(kcompile.CompileError, match=complaint):
        kcompile.compile(function)(a)


@pytest.mark.parametrize("kind", ["coo", "uncoalesced"])
def test_index_select(target, kind):
    def select(a, hybrid, index):
        return a.index_select(0, index), torch.index_select(a, -1, index), hybrid.index_select(1, index.abs())

    arguments = matrix(kind), dense(4, 7).to_sparse(1)
    check(select, *arguments, torch.tensor([2, 6, -1, 0, 6]), target=target)
    compiled = kcompile.compile(lambda a, index: a.index_select(1, index), target=target)
    with pytest.raises(kcompile.BoundsError):
        compiled(*on_target((arguments[0], torch.tensor([7])), target))


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="eager multiplies CSR matrices with MKL")
def test_a_product_of_csr_matrices_has_eagers_order():
    def entries(a, b):
        product = a @ b
        return product.crow_indices().long(), product.col_indices().long(), product.values(), product.t().to_dense()

    check(entries, matrix("csr"), matrix("csr", 7, 12, seed=4), target="cpu")


@pytest.mark.large
def test_asap_pooling_on_graphs_of_changing_sizes():
    pool = pytest.importorskip("torch_geometric.nn").ASAPooling(4, ratio=0.5)
    compiled = kcompile.compile(pool)
    for nodes in 12, 17, 30:
        x, edges = dense(nodes, 4), torch.randint(nodes, (2, 3 * nodes))
        with torch.no_grad():
            assert_same(pool, compiled, x, edges, None, torch.arange(nodes) * 3 // nodes, target="cpu")
    assert kcompile.compilations(compiled) == 2


def test_the_indices_and_the_values_of_a_coalesced_tensor_share_one_sort():
    def product(index, values, x):
        matrix = torch.sparse_coo_tensor(index, values, (9, 9), check_invariants=False).coalesce()
        (rows, columns), summed = matrix.indices(), matrix.values()
        return torch.zeros_like(x).index_add(0, rows, summed * x[columns])

    args = torch.randint(9, (2, 50)), torch.randn(50), torch.randn(9)
    check(product, *args, target="cpu", grad=True)
    assert sum("_group_" in kernel.name for kernel in kcompile.explain(product, *args).kernels) == 2
