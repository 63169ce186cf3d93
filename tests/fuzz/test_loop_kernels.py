"""Derivatives of random loop kernels, against autograd over the same code run as plain Python."""

import runpy

import pytest
import torch
from differential import on_target
from fuzz import loop_kernels
from kernel_derivatives import derivatives

import kcompile


def check(seed, order, target, folder):
    path = folder / f"kernel{seed}.py"
    path.write_text(source := loop_kernels.source(seed))
    function, args = runpy.run_path(str(path))["kernel"], on_target(loop_kernels.arguments(seed), target)
    found = derivatives(kcompile.kernel(function, target=target), args, order)
    torch.testing.assert_close(found, derivatives(function, args, order), msg=lambda text: f"{text}\n{source}")


@pytest.mark.parametrize("seed", range(2))
def test_gradients(seed, tmp_path):
    check(seed, 1, "cpu", tmp_path)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(2, 22))
def test_more_gradients(seed, target, tmp_path):
    check(seed, 1, target, tmp_path)


@pytest.mark.large
@pytest.mark.parametrize("seed", range(22, 28))
def test_second_derivatives(seed, tmp_path):
    check(seed, 2, "cpu", tmp_path)
