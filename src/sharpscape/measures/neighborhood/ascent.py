"""Projected gradient ascent on the loss, within a scaled norm ball around θ*."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sharpscape.core.arrays import Indices
from sharpscape.core.progress import ProgressCallback, ignore_progress
from sharpscape.engine.autograd import AutogradEngine
from sharpscape.measures.neighborhood.config import Norm
from sharpscape.measures.state_file import StateSlot

# The ascent starts at the radius divided by this, since a minimum has no gradient to follow.
_START_DIVISOR = 100
_FIRST_STEP_LENGTH = 2.0  # radii: the ball's diameter, which is the best step for a convex loss


class _AscentState(NamedTuple):
    next_step: int
    best_point: Tensor
    best_loss: float
    direction: Tensor
    step_length: float


def maximize_loss(
    engine: AutogradEngine,
    indices: Indices,
    scale: Tensor,
    norm: Norm,
    step_count: int,
    start_direction: Tensor,
    slot: StateSlot,
    report_progress: ProgressCallback = ignore_progress,
) -> float:
    """Return the highest mean loss that the ascent reaches at θ* + scale · u with ‖u‖ ≤ 1.

    A step that does not increase the loss is undone, and the step length is halved.
    """
    state = slot.restore_state(_AscentState) or _AscentState(
        next_step=0,
        best_point=_normalize_direction(start_direction, norm) / _START_DIVISOR,
        best_loss=-math.inf,
        direction=start_direction,
        step_length=_FIRST_STEP_LENGTH,
    )
    first_step, best_point, best_loss, direction, step_length = state
    for step in range(first_step, step_count + 1):
        point = best_point
        if step:
            point = _project_in_place(torch.add(best_point, direction, alpha=step_length), norm)
        loss, gradient = engine.compute_gradient(scale * point, indices)
        if not math.isfinite(loss):
            return math.inf
        if loss > best_loss:
            best_loss = loss
            best_point = point
            direction = _normalize_direction(gradient.mul_(scale), norm)
        else:
            step_length /= 2
        slot.save_state(_AscentState(step + 1, best_point, best_loss, direction, step_length))
        report_progress(step + 1, step_count + 1)
    return best_loss


def _normalize_direction(vector: Tensor, norm: Norm) -> Tensor:
    """Return the point of the unit ball that has the largest inner product with `vector`."""
    if norm == "inf":
        return vector.sign()
    return vector / vector.square().sum().sqrt().clamp_min(1e-30)


def _project_in_place(point: Tensor, norm: Norm) -> Tensor:
    if norm == "inf":
        return point.clamp_(-1, 1)
    return point.div_(point.square().sum().sqrt().clamp_min(1))
