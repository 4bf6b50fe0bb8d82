from functools import partial

import pytest
import torch

from sharpscape.core.progress import ignore_progress
from sharpscape.measures.hessian import lanczos
from sharpscape.measures.hessian.config import DEFAULTS


def find_eigenpairs(diagonal, count, tolerance):
    draw_vector = partial(torch.randn, len(diagonal))
    return lanczos.find_top_eigenpairs(diagonal.mul, draw_vector, count, tolerance, ignore_progress)


@pytest.mark.parametrize(("dimension", "count"), [(1, 1), (3, 3), (5, 2), (400, 1), (400, 3)])
def test_lanczos_finds_largest_signed_eigenvalues_with_minimal_basis(dimension, count, monkeypatch):
    monkeypatch.setattr(lanczos, "_MAX_BASIS_BYTES", 0)
    eigenvalues = torch.linspace(1, -3, dimension)
    eigenpairs = find_eigenpairs(eigenvalues, count, 2e-3)
    assert eigenpairs.converged
    assert eigenpairs.values == pytest.approx(eigenvalues[:count].numpy(), abs=2e-3)


def test_lanczos_finds_largest_of_close_eigenvalues_at_default_tolerance():
    for _ in range(150):
        eigenvalues = torch.cat([torch.ones(1), 0.3 + 0.7 * torch.rand(3), 0.01 * torch.randn(200)])
        assert find_eigenpairs(eigenvalues, 1, DEFAULTS.tolerance).values[0] > 0.99
