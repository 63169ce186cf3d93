"""Small vectors and matrices in loop kernels, against torch running the same code."""

import pytest
import simulations
import torch
from differential import assert_same, on_target
from kernel_constructs import floats
from kernel_derivatives import derivatives, leaves, pure
from torch.testing import assert_close

import kcompile
from kcompile import prange


def vectors(x, y, gravity):
    out, total = torch.zeros_like(x), torch.zeros_like(gravity)
    for i in prange(len(x)):
        apart = x[i] - y[i - 1, :]
        turn = torch.linalg.cross(apart, gravity) / apart.norm() + 2 * torch.tanh(apart) * x[i].dot(-y[i])
        out[i] = torch.where(turn > 0, turn, turn.clamp(min=-0.5) ** 2) + apart[1:].sum() + abs(apart).amax()
        total += out[i] * 1
    return out, total


def matrices(A, b):
    out, numbers = torch.zeros_like(A), b.new_zeros(len(b), 3)
    for i in prange(len(A)):
        square = A[i].T @ A[i] + torch.eye(A.shape[1], dtype=A.dtype)
        out[i] = square.inverse() * A[i].det() + torch.outer(b[i], A[i] @ b[i]) + torch.diag(b[i] @ A[i])
        numbers[i] = torch.stack([square.trace(), torch.linalg.solve(square, b[i])[0], A[i][:, 1].norm()])
    return out, numbers


def changes_elements(x, index):
    out = x.new_zeros(len(x), 2, 3)
    for i in prange(len(x)):
        local = torch.zeros(2, 3, dtype=x.dtype)
        local[0] = x[i]
        local[1][index[i]] = 5
        for k in range(3):
            local[1, k] += x[i, k] * local[0, index[i]].clone()
        local *= 2
        mixed, typed = torch.tensor([1, 0.5, 2]), x.new_tensor([0, 0, 0])
        mixed[0] = typed[1] = 0.25
        out[i] = local + mixed + typed
    return out


def limited(v):
    if v.norm() < 1:
        return v
    return v / v.norm()


def merges_rows(x, y, counts):
    out, total = torch.zeros_like(x), 0.0
    for i in prange(len(x)):
        v = x[i]
        if v[0] > 0:
            v = v * y[i]
        for _ in range(counts[i]):
            v = torch.sin(v) + (x[i] if v[1] > 0 else y[i])
        out[i] = limited(v) + limited(y[i])
        total = total + v
    return out, total


def nested_tuples(x, index):
    out = x.new_zeros(len(x))
    for i in prange(len(x)):
        A = ((x[i, 0], 1.0), (x[i, 1] * x[i, 2], x[i, 0]), (2.0, x[i, 2]))
        out[i] = A[index[i]][0] * A[index[i] - 1][index[i] % 2]
    return out


CASES = {
    vectors: lambda: (floats(5, 3), floats(5, 3), floats(3)),
    matrices: lambda: (floats(4, 3, 3), floats(4, 3)),
    changes_elements: lambda: (floats(4, 3), torch.tensor([0, 2, -1, 1])),
    merges_rows: lambda: (floats(6, 3) / 2, floats(6, 3) / 2, torch.tensor([0, 1, 3, 0, 2, 2])),
    nested_tuples: lambda: (floats(4, 3), torch.tensor([0, 2, -1, 1])),
}
each_case = pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)


@each_case
def test_torch_agrees(function):
    compiled, args = kcompile.kernel(function), CASES[function]()
    assert_close(derivatives(compiled, args, 1), derivatives(function, args, 1))


@pytest.mark.large
@each_case
def test_second_derivatives(function, target):
    args = leaves(on_target(CASES[function](), target))
    assert torch.autograd.gradgradcheck(pure(kcompile.kernel(function, target=target)), args, fast_mode=True)


@pytest.mark.large
def test_a_row_may_change_its_length():
    compiled = kcompile.kernel(matrices)
    for count, size in ((3, 2), (5, 3), (6, 4)):
        assert_same(matrices, compiled, floats(count, size, size), floats(count, size), target="cpu")


def lengths(x):
    total = 0.0
    for i in prange(len(x)):
        total += x[i].norm()
    return total


def test_a_vector_of_length_zero_has_no_gradient():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    kcompile.kernel(lengths)(x).backward()
    assert_close(x.grad, torch.tensor([[0.0, 0.0], [0.6, 0.8]]))


def inverts(x):
    for i in prange(len(x)):
        x[i] = x[i].inverse()


def test_a_singular_matrix_raises():
    with pytest.raises(torch.linalg.LinAlgError, match=r"(?s)singular.*test_matrices.py:\d+"):
        kcompile.kernel(inverts)(torch.ones(2, 2, 2))


def changes_an_alias(x):
    for i in prange(len(x)):
        first = x[i] * 2
        second = first
        second += 1
        x[i] = first


def changes_a_chosen_row(x):
    for i in prange(len(x)):
        row = x[i, 0] if i > 0 else x[i, 1]
        row[0] = 1.0


def mismatches(x):
    for i in prange(len(x)):
        x[i, 0] = x[i, 0] + x[i, 1][:2]


def branches_on_a_vector(x):
    for i in prange(len(x)):
        if x[i, 0] > 0:
            x[i, 0, 0] = 1.0


def takes_too_much(x):
    x[0] = x * 2


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (changes_an_alias, "second is changed in place, but may share its elements with first"),
        (changes_a_chosen_row, "may share its elements with a tensor"),
        (mismatches, r"sizes \[2\] do not broadcast to \[5\]"),
        (branches_on_a_vector, "neither true nor false"),
        (takes_too_much, "rows of 1 to 64"),
        (inverts, "at most 4 rows"),
    ],
)
def test_refusals_name_their_line(function, complaint):
    with pytest.raises(kcompile.CompileError, match=rf"(?s){complaint}.*test_matrices.py:\d+"):
        kcompile.kernel(function)(torch.randn(3, 5, 5))


@pytest.mark.large
def test_the_simulations_agree_with_finite_differences(target):
    x, neighbours = simulations.crystal(5)
    start, speed = simulations.falling_block(3)
    cases = {
        simulations.lennard_jones: (x, neighbours, torch.tensor(1.0), torch.tensor(1.0)),
        simulations.elastic_body: (start, speed + torch.randn_like(speed), torch.tensor(60.0), 5),
        simulations.cloth: (*simulations.sheet(3), torch.full((20,), 500.0), 5),
    }
    for kernel, args in cases.items():
        args = leaves(
            on_target([x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args], target)
        )
        compiled = pure(kcompile.kernel(kernel, target=target))
        assert torch.autograd.gradcheck(compiled, args, fast_mode=True, nondet_tol=1e-9)


@pytest.mark.large
def test_the_stiffness_is_found_through_1000_steps():
    assert simulations.fit(side=30, steps=1000) == pytest.approx(60, rel=0.01)
