import pytest
import torch
from differential import check, check_raises

import kcompile


def matrices(*shape, seed=0):
    """Well conditioned, with their large elements off the diagonal, so that they need pivoting."""
    noise = torch.randn(*shape, shape[-1], generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return 0.3 * noise + 2 * torch.eye(shape[-1]).roll(1, 0)


def definite(x):
    return x @ x.mT + torch.eye(x.size(-1), device=x.device)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_small_matrices_are_generated_code(target, size):
    def all_four(a, b):
        return torch.linalg.inv(a), torch.linalg.solve(a, b), a.det(), torch.linalg.cholesky(definite(a))

    check(all_four, matrices(19, size).float(), torch.randn(19, size, 2), target=target)


def test_an_inverse_fuses(target):
    check(lambda a: torch.linalg.inv(a * 2).abs(), matrices(37, 3).float(), target=target, kernels=1)


def test_the_forms_of_solve_and_cholesky():
    def forms(a, vectors, wide):
        solve = torch.linalg.solve
        return (
            solve(a, vectors),
            solve(a[0], wide),
            solve(a, wide.mT, left=False),
            torch.linalg.cholesky(definite(a), upper=True),
        )

    check(forms, matrices(5, 3), torch.randn(5, 3).double(), torch.randn(5, 3, 4).double(), target="cpu")


def test_a_zero_on_the_diagonal_is_no_obstacle(target):
    check(torch.linalg.inv, torch.eye(3).flip(0), target=target, tol=1e-7)


def test_gradients(target):
    def all_four(a, b):
        return a.inverse(), torch.linalg.solve(a, b), torch.linalg.det(a), torch.linalg.cholesky(definite(a))

    check(
        all_four, matrices(5, 3).requires_grad_(), torch.randn(3, 2).double().requires_grad_(), target=target, grad=True
    )


def test_second_derivatives():
    compiled = kcompile.compile(lambda a: a.inverse() * a.det()[:, None, None], strict=True)
    assert torch.autograd.gradgradcheck(compiled, matrices(2, 2).requires_grad_(), fast_mode=True)


def test_the_determinant_of_a_singular_matrix_has_a_gradient():
    a = torch.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    kcompile.compile(lambda a: a.det())(a).backward()
    assert a.grad.tolist() == [[4, -2], [-2, 1]]


def test_vmap():
    check(
        lambda a, b: torch.vmap(torch.linalg.solve, (0, None))(a, b),
        matrices(5, 2),
        torch.ones(2).double(),
        target="cpu",
    )


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize("name", ["inv", "solve", "cholesky"])
def test_a_singular_matrix_is_named_with_its_line(target, size, name):
    def factor(a):
        result = getattr(torch.linalg, name)(*[a] * (2 if name == "solve" else 1))
        return result + 1

    a = definite(matrices(40, size)).float()
    a[23, 1] = a[23, :, 1] = 0
    error = check_raises(
        factor, a, target=target, error=torch.linalg.LinAlgError, match="Batch element 23", strict=size < 5
    )
    assert isinstance(error, kcompile.Error)
    assert f"test_linalg.py:{factor.__code__.co_firstlineno + 1}" in str(error)


def test_larger_matrices_are_library_calls(target):
    a = matrices(3, 6).requires_grad_()
    compiled = check(lambda a: torch.linalg.inv(a * 2), a, target=target, strict=False, grad=True)
    assert any("linalg_inv" in call.name for call in kcompile.explain(compiled, a.detach()).library_calls)


def test_covariance(target):
    def statistics(x, counts):
        return torch.corrcoef(x), x.cov(fweights=counts, aweights=x[0].abs())

    check(statistics, torch.randn(3, 9), torch.arange(9), target=target, strict=False)


def test_the_residual_of_an_inverse_is_comparable_with_eagers():
    x = torch.randn(20_000, 3, 3)
    inverses = kcompile.compile(torch.linalg.inv, strict=True)(x), torch.linalg.inv(x)
    ours, eager = ((x.double() @ inverse.double() - torch.eye(3)).abs().amax((1, 2)) for inverse in inverses)
    assert all(ours.quantile(share) < 1.5 * eager.quantile(share) for share in (0.5, 0.99))
