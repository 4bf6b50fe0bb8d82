"""Recorded losses of the workloads, which take minutes to compute and are cached."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.workloads import load_or_compute
from sharpscape.measures.sharpness import grid
from tests.reference.disc_losses import compute_disc_losses

# Workload → the planes and the examples of its pool. The heavy-tailed ones need more examples.
POOL_SIZES = {
    "A": (40, 512),
    "B": (80, 512),
    "C": (60, 512),
    "D": (20, 256),
    "memorised": (80, 2000),
    "overfitted": (80, 2000),
    "barely trained": (30, 640),
}
_WHOLE_DISC_PLANE_COUNT = 2
_BOUNDARY_INDICES = np.sort(grid.BOUNDARY_INDICES)  # in the order of a pool's rows
_MIN_LOSS = 1e-15  # float64 rounds a smaller cross-entropy to zero


def load_disc_losses(workload, plane_count):
    """Return the losses of all the workload's examples, with the shape (planes, 81, examples)."""
    return np.stack([_load_plane(workload, index, grid.DISC_INDICES) for index in range(plane_count)])


def load_loss_pool(workload, precision="float32", size=None):
    """Return a pool for `tests.reference.replay`, by default with the size in `POOL_SIZES`."""
    plane_count, example_count = size or POOL_SIZES[workload.name]
    return build_pool(
        partial(_load_plane, workload.take_first(example_count), precision=precision), plane_count
    )


def build_pool(get_losses, plane_count):
    """Record the first planes whole, and the others' boundary, with `get_losses(plane_index, points)`."""
    planes = [get_losses(index, grid.DISC_INDICES) for index in range(_WHOLE_DISC_PLANE_COUNT)]
    center_losses = planes[0][grid.DISC_INDICES == grid.CENTER_INDEX]
    for plane_index in range(_WHOLE_DISC_PLANE_COUNT, plane_count):
        planes.append(interpolate_disc(center_losses, get_losses(plane_index, _BOUNDARY_INDICES)))
    return np.stack(planes)


def interpolate_disc(center_losses, boundary_losses):
    """Fit each example's logit of the true class by a quadratic, which is exact at the center."""

    def compute_logits(losses):
        return -np.log(np.expm1(losses.clip(_MIN_LOSS)))

    monomials = np.stack(
        [grid.ROWS, grid.COLUMNS, grid.ROWS**2, grid.ROWS * grid.COLUMNS, grid.COLUMNS**2], axis=1
    )
    center_logits = compute_logits(center_losses)
    changes = compute_logits(boundary_losses) - center_logits
    coefficients = np.linalg.pinv(monomials[_BOUNDARY_INDICES]) @ changes
    losses = np.logaddexp(0, -(center_logits + monomials[grid.DISC_INDICES] @ coefficients))
    losses[np.isin(grid.DISC_INDICES, _BOUNDARY_INDICES)] = boundary_losses
    losses[grid.DISC_INDICES == grid.CENTER_INDEX] = center_losses
    return losses


def _load_plane(workload, plane_index, points, precision="float32"):
    name = f"{workload.name}-plane{plane_index}-{len(points)}x{workload.example_count}"
    if precision != "float32":
        name += f"-{precision}"
    return load_or_compute(name, partial(_record_plane, workload, plane_index, points, precision)).numpy()


def _record_plane(workload, plane_index, points, precision):
    losses = compute_disc_losses(
        workload.model,
        workload.data,
        plane_index,
        points=points,
        precision=precision,
        batch_loss=_compute_float64_losses,
    )
    return torch.from_numpy(losses)


def _compute_float64_losses(model, batch):
    """Return cross-entropies from which the logit of the true class can be recovered."""
    return F.cross_entropy(model(batch[0]).double(), batch[1], reduction="none")
