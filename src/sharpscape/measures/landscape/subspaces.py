"""The directions that span a landscape: random, given, from the Hessian or from checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.engine.base import LossRequest
from sharpscape.engine.directions import Direction, DirectionSampler
from sharpscape.engine.selection import Selection
from sharpscape.engine.session import EngineSession
from sharpscape.measures.hessian.api import compute_top_eigenpairs
from sharpscape.measures.hessian.config import DEFAULTS as HESSIAN_DEFAULTS
from sharpscape.measures.landscape.config import DEFAULT_RADIUS, LandscapeConfig, SurfaceKind
from sharpscape.measures.landscape.direction_matching import get_floating_tensors, match_directions
from sharpscape.storage.checkpoint_files import Checkpoint
from sharpscape.storage.checkpoints import match_checkpoint

MAX_CHECKPOINT_COUNT = 1000  # of a trajectory, which is held in memory

_VARIANCE_SUFFIX = "running_var"
_EDGE_LOSS_INCREASE = 2  # of a quadratic loss along the top eigenvector, at the default radius; empirical
# Below these, checkpoints count as collinear. Both are empirical.
_MIN_ORTHOGONAL_DISTANCE = 1e-3  # in units of the distance to the first checkpoint
_MIN_VARIANCE_FRACTION = 1e-7  # of the checkpoints' summed squared distances from the model
_GRAM_CHUNK_SIZE = 1 << 18  # weights of each checkpoint that are copied to float64 at once


@dataclass(frozen=True)
class Subspace:
    """A line or a plane through the model's weights.

    Attributes:
        kind: How the directions were chosen.
        directions: The direction of each axis.
        default_radius: The extent of the axes, unless they are fitted to `path`.
        path: The (α, β) of each checkpoint.
        explained_variances: Each axis's fraction of a trajectory's variance.
        eigenvalues: The Hessian's eigenvalue along each axis.
        min_variance_changes: The lower bound on the change of each running variance, which would
            otherwise turn negative beyond the checkpoints.
    """

    kind: SurfaceKind
    directions: Sequence[Direction]
    default_radius: float = DEFAULT_RADIUS
    path: Floats | None = None
    explained_variances: tuple[float, ...] | None = None
    eigenvalues: tuple[float, ...] | None = None
    min_variance_changes: Direction = field(default_factory=dict)

    def move_to_device(self, session: EngineSession, max_direction_count: int) -> Self:
        """Return a copy with the first directions, on the session's device and in its dtype."""
        move_direction = session.weights.move_to_device
        return replace(
            self,
            directions=[move_direction(direction) for direction in self.directions[:max_direction_count]],
            min_variance_changes=move_direction(self.min_variance_changes),
        )

    def build_request(self, points: Floats, example_indices: Indices) -> LossRequest:
        """Return the request for `points`, an array with a row for each point and a column for each axis."""
        if not self.min_variance_changes:
            return LossRequest(self.directions, points, example_indices)
        # Clamping is not linear, so each point has one more direction, which no other point uses.
        corrections = [self._compute_variance_correction(point) for point in points.tolist()]
        coefficients = np.hstack([points, np.eye(len(points))])
        return LossRequest([*self.directions, *corrections], coefficients, example_indices)

    def _compute_variance_correction(self, point: Sequence[float]) -> Direction:
        """Return what raises each running variance at `point` to its lower bound."""
        terms = list(zip(point, self.directions, strict=True))
        return {
            name: (bound - sum(step * direction[name] for step, direction in terms)).clamp_min(0)
            for name, bound in self.min_variance_changes.items()
        }


def build_random_subspace(
    model: nn.Module, session: EngineSession, config: LandscapeConfig, draws_frozen: bool
) -> Subspace:
    weights = session.weights
    sampler = DirectionSampler(model, weights.center, config.normalization, weights.selection, draws_frozen)
    return Subspace("random", sampler.draw_plane(config.seed))


def build_hessian_subspace(
    session: EngineSession, example_indices: Indices, config: LandscapeConfig, progress: bool
) -> Subspace:
    """Use the Hessian's top eigenvectors, with a radius of one significant digit that fits the curvature."""
    autograd = AutogradEngine(session)
    eigenvalues, _, eigenvectors, has_converged = compute_top_eigenpairs(
        autograd, example_indices, config.direction_count, HESSIAN_DEFAULTS.tolerance, config.seed, progress
    )
    if not has_converged:
        raise InputError("the Hessian's top eigenvectors did not converge; sharpscape.hessian shows why")
    radius = DEFAULT_RADIUS
    if eigenvalues[0] > 0:
        radius = float(f"{math.sqrt(2 * _EDGE_LOSS_INCREASE / eigenvalues[0]):.1g}")
    directions = [autograd.unflatten_vector(vector) for vector in eigenvectors]
    return Subspace("hessian", directions, radius, eigenvalues=tuple(eigenvalues.tolist()))


def build_given_subspace(model: nn.Module, given_directions: Any, selection: Selection) -> Subspace:
    """Use one or two mappings from names to tensors, or a direction file of loss-landscape."""
    matched_directions = match_directions(model, given_directions)
    selected_names = selection.select_names(model, get_floating_tensors(model))
    directions = [
        {name: direction[name] for name in selected_names if name in direction}
        for direction in matched_directions
    ]
    min_variance_changes = {
        name: torch.stack([direction[name] for direction in directions]).amin(0).clamp_max(0)
        for name in selected_names
        if name.endswith(_VARIANCE_SUFFIX) and all(name in direction for direction in directions)
    }
    return Subspace("given", directions, min_variance_changes=min_variance_changes)


def build_checkpoint_subspace(
    model: nn.Module, checkpoints: Sequence[Checkpoint], selection: Selection
) -> Subspace:
    """Put the first checkpoint at (1, 0). β is orthogonal to α and in the same units."""
    if len(checkpoints) not in (1, 2):
        raise InputError(f"toward takes one checkpoint for a line or two for a plane, got {len(checkpoints)}")
    offsets = _CheckpointOffsets(model, checkpoints, selection)
    gram = offsets.gram
    if not gram[0, 0]:
        raise InputError("the checkpoint in toward has the same weights as the model")
    if len(checkpoints) == 1:
        return offsets.build_subspace("checkpoints", np.eye(1), np.array([[0.0, 0], [1, 0]]))
    alpha = gram[0, 1] / gram[0, 0]  # of the second checkpoint
    beta = math.sqrt(max(gram[1, 1] / gram[0, 0] - alpha**2, 0))
    if beta < _MIN_ORTHOGONAL_DISTANCE:
        raise InputError("the model and the two checkpoints lie on one line; give toward only one of them")
    coefficients = np.array([[1, 0], [-alpha / beta, 1 / beta]])
    return offsets.build_subspace("checkpoints", coefficients, np.array([[0, 0], [1, 0], [alpha, beta]]))


def build_trajectory_subspace(
    model: nn.Module, checkpoints: Sequence[Checkpoint], selection: Selection, component_count: int
) -> Subspace:
    """Use the checkpoints' principal components, of length 1, through the model's weights."""
    if not component_count < len(checkpoints) <= MAX_CHECKPOINT_COUNT:
        raise InputError(
            f"trajectory needs from {component_count + 1} to {MAX_CHECKPOINT_COUNT:,} checkpoints, "
            f"got {len(checkpoints):,}"
        )
    offsets = _CheckpointOffsets(model, checkpoints, selection)
    gram = offsets.gram
    centering = np.eye(len(checkpoints)) - 1 / len(checkpoints)
    ascending = np.linalg.eigh(centering @ gram @ centering)
    variances = ascending.eigenvalues[::-1]
    eigenvectors = ascending.eigenvectors[:, ::-1]
    if variances[component_count - 1] <= _MIN_VARIANCE_FRACTION * np.trace(gram):
        raise InputError("the checkpoints are all the same, or lie on one line, which needs line=True")
    coefficients = (centering @ eigenvectors[:, :component_count] / np.sqrt(variances[:component_count])).T
    coefficients *= np.where(coefficients @ gram[0] < 0, -1, 1)[:, None]  # the start has α, β ≥ 0
    path = np.pad(gram @ coefficients.T, [(0, 0), (0, 2 - component_count)])
    explained_variances = variances[:component_count] / variances.clip(0).sum()
    subspace = offsets.build_subspace("trajectory", coefficients, path)
    return replace(subspace, explained_variances=tuple(explained_variances.tolist()))


class _CheckpointOffsets:
    """Each checkpoint minus the model.

    Attributes:
        gram: The inner products of the offsets. They count only parameters, although buffers move too.
    """

    def __init__(self, model: nn.Module, checkpoints: Sequence[Checkpoint], selection: Selection) -> None:
        tensors = get_floating_tensors(model)
        parameters = dict(model.named_parameters())
        states = [match_checkpoint(model, checkpoint) for checkpoint in checkpoints]
        selected_names = selection.select_names(model, tensors)
        missing_names = [
            name
            for name in selected_names
            if name in parameters and any(name not in state for state in states)
        ]
        if missing_names:
            raise InputError(
                f"a checkpoint lacks the parameters {format_truncated_list(missing_names)}, which the "
                "model's state dict omits; pass layers to move only the others"
            )
        self.gram = np.zeros((len(states), len(states)))
        self._offsets: Direction = {}  # each tensor has a leading dimension over the checkpoints
        for name in selected_names:
            if name not in states[0]:  # a buffer that is not persistent
                continue
            dtype = torch.promote_types(tensors[name].dtype, torch.float32)
            center = tensors[name].detach().to("cpu", dtype)
            stacked = torch.stack([state.pop(name).to("cpu", dtype) for state in states])
            if (stacked == center).all():
                continue
            offsets = stacked.sub_(center)
            if not offsets.isfinite().all():
                raise InputError(f"{name} is not finite in the model or in a checkpoint")
            self._offsets[name] = offsets
            if name in parameters:
                for chunk in offsets.reshape(len(states), -1).split(_GRAM_CHUNK_SIZE, dim=1):
                    self.gram += (chunk.double() @ chunk.double().T).numpy()

    def build_subspace(self, kind: SurfaceKind, coefficients: Floats, path: Floats) -> Subspace:
        """Use each row of `coefficients` as a linear combination of the offsets."""
        directions = [
            {
                name: torch.tensordot(offsets.new_tensor(row), offsets, 1)
                for name, offsets in self._offsets.items()
            }
            for row in coefficients
        ]
        min_variance_changes = {
            name: offsets.amin(0).clamp_max(0)
            for name, offsets in self._offsets.items()
            if name.endswith(_VARIANCE_SUFFIX)
        }
        return Subspace(kind, directions, path=path, min_variance_changes=min_variance_changes)
