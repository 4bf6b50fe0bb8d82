"""The spectrum of a symmetric matrix that is known only through its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from sharpscape.core.arrays import Floats
from sharpscape.core.devices import copy_to_host
from sharpscape.core.progress import ProgressCallback
from sharpscape.measures.state_file import NO_SLOT, StateSlot
from sharpscape.storage.serialization import declare_keys

MatrixProduct = Callable[[Tensor], Tensor]  # multiplies each row by the matrix

# Steps, each one block of products (empirical).
_MIN_STEP_COUNT = 3
_MAX_STEP_COUNT = 200

# The basis is restarted at this size in bytes, but within these vectors per eigenvalue (empirical).
_MAX_BASIS_BYTES = 2 << 30
_MIN_BASIS_FACTOR = 4
_MAX_BASIS_FACTOR = 30
_RESTART_CHUNK_SIZE = 1 << 18  # columns that a restart transforms at once, which bounds its extra memory

# As a fraction of the largest magnitude: float32 products resolve smaller eigenvalues no better than this.
_MIN_EIGENVALUE_SCALE = 1e-2
# A vector that keeps less than this fraction of its norm lies in the span of the basis, up to rounding.
_MIN_ORTHOGONAL_FRACTION = 1e-4
_ORTHOGONALIZATION_PASS_COUNT = 2  # one pass leaves too large an error in float32


class Eigenpairs(NamedTuple):
    values: Floats  # in descending order
    residuals: Floats  # ‖Hv − λv‖: an eigenvalue lies within that distance of λ
    vectors: Tensor  # one in each row
    converged: bool


class _EigenpairState(NamedTuple):
    step: int
    basis: Tensor
    block_start: int  # the first row of `basis` that has not been multiplied
    projected_matrix: Floats


class _DensityState(NamedTuple):
    current: Tensor
    previous: Tensor
    diagonal: list[Tensor]
    off_diagonal: list[Tensor]


@declare_keys("nodes", "weights")
@dataclass(frozen=True)
class Density:
    """A spectral density: the fraction `weights[i]` of the eigenvalues lies near `nodes[i]`."""

    nodes: tuple[float, ...]
    weights: tuple[float, ...]


def find_top_eigenpairs(
    multiply: MatrixProduct,
    draw_vector: Callable[[], Tensor],
    count: int,
    tolerance: float,
    report_progress: ProgressCallback,
    slot: StateSlot = NO_SLOT,
) -> Eigenpairs:
    """Run block Lanczos until each residual is at most `tolerance` times its eigenvalue.

    The block has `count` vectors, because a single vector finds a repeated eigenvalue only once. The basis
    is restarted to bound its memory. `slot` stores each step, with the generator of `draw_vector`.
    """
    start_vector = draw_vector()
    dimension = len(start_vector)
    capacity = max(_MAX_BASIS_BYTES // start_vector.nbytes, _MIN_BASIS_FACTOR * count + 2)
    capacity = min(capacity, _MAX_BASIS_FACTOR * count, dimension)
    basis = start_vector.new_empty(capacity, dimension)  # rows that are never written take no memory
    state = slot.restore_state(_EigenpairState)
    if state is None:
        first_block = [start_vector, *(draw_vector() for _ in range(count - 1))]
        basis_size = _extend_basis(basis, 0, first_block, draw_vector)
        state = _EigenpairState(0, basis[:basis_size], 0, np.zeros((capacity, capacity)))
    else:
        basis_size = len(state.basis)
        basis[:basis_size] = state.basis
    block_start = state.block_start
    projected_matrix = state.projected_matrix
    for step in range(state.step + 1, _MAX_STEP_COUNT + 1):
        products = multiply(basis[block_start:basis_size])
        overlaps = products @ basis[:basis_size].T
        if not overlaps.isfinite().all():
            return Eigenpairs(np.full(count, np.nan), np.full(count, np.nan), basis[:count], False)
        projected_matrix[block_start:basis_size, :basis_size] = copy_to_host(overlaps)
        values, ritz_vectors = np.linalg.eigh(projected_matrix[:basis_size, :basis_size], "L")
        values = values[::-1]
        ritz_vectors = ritz_vectors[:, ::-1]

        products.addmm_(overlaps, basis[:basis_size], alpha=-1)
        block_rows = ritz_vectors[block_start:basis_size, :count]
        gram_matrix = copy_to_host(products @ products.T)
        residuals = np.sqrt(np.einsum("ik,ij,jk->k", block_rows, gram_matrix, block_rows).clip(0))
        scales = np.maximum(np.abs(values[:count]), _MIN_EIGENVALUE_SCALE * np.abs(values).max())
        max_residuals = tolerance * scales
        is_within_tolerance = bool((residuals <= max_residuals).all())
        converged = basis_size == dimension or (step >= _MIN_STEP_COUNT and is_within_tolerance)
        # Residuals fall about exponentially with the step.
        predicted_step_count = step + 1 + 2 * np.log1p((residuals / max_residuals.clip(1e-300)).max())
        report_progress(step, predicted_step_count, f"{values[0]:.4g}")
        if converged or step == _MAX_STEP_COUNT:
            break

        if basis_size + count > capacity and capacity < dimension:
            # A thick restart: keep the top half of the Ritz vectors.
            kept_count = max(capacity // 2, count)
            rotation = start_vector.new_tensor(ritz_vectors[:, :kept_count].T.copy())
            for columns in basis.split(_RESTART_CHUNK_SIZE, dim=1):
                columns[:kept_count] = rotation @ columns[:basis_size]
            projected_matrix[:kept_count, :kept_count] = np.diag(values[:kept_count])
            basis_size = kept_count
        block_start = basis_size
        basis_size = _extend_basis(basis, basis_size, list(products), draw_vector)
        state = _EigenpairState(step, basis[:basis_size], block_start, projected_matrix)
        slot.save_state(state)
    vectors = start_vector.new_tensor(ritz_vectors[:, :count].T.copy()) @ basis[:basis_size]
    vectors.mul_((vectors @ start_vector).sign()[:, None])  # so that the seed determines the signs
    return Eigenpairs(values[:count], residuals, vectors, converged)


def estimate_density(
    multiply: MatrixProduct,
    probes: Tensor,
    step_count: int,
    report_progress: ProgressCallback,
    slot: StateSlot = NO_SLOT,
) -> Density:
    """Estimate the spectral density by stochastic Lanczos quadrature. Each row of `probes` has entries ±1.

    The quadrature stays accurate when the vectors lose their orthogonality, so each probe keeps only two.
    """
    current, previous, diagonal, off_diagonal = slot.restore_state(_DensityState) or _DensityState(
        current=probes / probes.shape[1] ** 0.5,
        previous=torch.zeros_like(probes),
        diagonal=[],
        off_diagonal=[probes.new_zeros(len(probes), 1)],
    )
    for step in range(len(diagonal), step_count):
        products = multiply(current).addcmul_(previous, off_diagonal[-1], value=-1)
        diagonal.append((products * current).sum(1, keepdim=True))
        products.addcmul_(current, diagonal[-1], value=-1)
        off_diagonal.append(products.square().sum(1, keepdim=True).sqrt())
        previous = current
        current = products.div_(off_diagonal[-1].clamp_min(1e-30))
        slot.save_state(_DensityState(current, previous, diagonal, off_diagonal))
        report_progress(step + 1, step_count)
    diagonals = copy_to_host(torch.cat(diagonal, 1))
    off_diagonals = copy_to_host(torch.cat(off_diagonal, 1))[:, 1:-1]
    decompositions = [eigh_tridiagonal(*bands) for bands in zip(diagonals, off_diagonals, strict=True)]
    nodes = np.concatenate([values for values, _ in decompositions])
    weights = np.concatenate([vectors[0] ** 2 for _, vectors in decompositions]) / len(decompositions)
    order = nodes.argsort()
    return Density(tuple(nodes[order].tolist()), tuple(weights[order].tolist()))


def _extend_basis(
    basis: Tensor, basis_size: int, vectors: list[Tensor], draw_vector: Callable[[], Tensor]
) -> int:
    """Append each vector's orthogonal component, or a random one if it has none. Return the new size."""
    for vector in vectors[: len(basis) - basis_size]:
        while True:
            original_norm = _compute_norm(vector)
            for _ in range(_ORTHOGONALIZATION_PASS_COUNT):
                vector = torch.addmv(vector, basis[:basis_size].T, basis[:basis_size] @ vector, alpha=-1)
            orthogonal_norm = _compute_norm(vector)
            if orthogonal_norm > _MIN_ORTHOGONAL_FRACTION * original_norm:
                break
            vector = draw_vector()
        torch.div(vector, orthogonal_norm, out=basis[basis_size])
        basis_size += 1
    return basis_size


def _compute_norm(vector: Tensor) -> float:
    return float(vector.square().sum()) ** 0.5  # `sum` adds pairwise; `norm` loses digits on long vectors
