"""The values of α and β at which a landscape is evaluated."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.measures.landscape.config import MAX_POINT_COUNT, LandscapeConfig
from sharpscape.measures.landscape.subspaces import Subspace

_PATH_MARGIN = 0.25  # on each side of the checkpoints, as a fraction of their range
_ZERO_TOLERANCE = 1e-12  # fraction of an axis's extent below which a value is a rounding error of 0


def validate_axis(name: str, values: ArrayLike | None) -> Floats | None:
    """Return the argument `name` as an array of floats, or None if it was omitted."""
    if values is None:
        return None
    axis = np.array(values)
    is_vector = axis.ndim == 1 and axis.dtype.kind in "fiu" and 2 <= len(axis) <= MAX_POINT_COUNT
    if not (is_vector and np.isfinite(axis).all() and (np.diff(axis) > 0).all()):
        raise InputError(f"{name} must be from 2 to {MAX_POINT_COUNT} finite numbers in increasing order")
    return axis.astype(float)


def make_axes(
    subspace: Subspace, explicit_axes: Sequence[Floats | None], config: LandscapeConfig
) -> list[Floats]:
    """Return an axis for each direction: the caller's where there is one, and otherwise the default."""
    return [
        _make_default_axis(subspace, index, config) if axis is None else axis
        for index, axis in enumerate(explicit_axes[: len(subspace.directions)])
    ]


def _make_default_axis(subspace: Subspace, axis_index: int, config: LandscapeConfig) -> Floats:
    if config.radius is not None or subspace.path is None:
        radius = config.radius or subspace.default_radius
        axis = np.linspace(-radius, radius, config.points)
    elif subspace.kind == "checkpoints" and len(subspace.directions) == 1:
        # An integer number of steps from the model at 0 to the checkpoint at 1, so that both are points.
        step_count = max(config.points // 2, 1)
        axis = (np.arange(config.points) - (config.points - 1 - step_count) // 2) / step_count
    else:
        low = min(subspace.path[:, axis_index].min(), 0)
        high = max(subspace.path[:, axis_index].max(), 0)
        margin = _PATH_MARGIN * (high - low)
        axis = np.linspace(low - margin, high + margin, config.points)
        axis -= axis[np.abs(axis).argmin()]  # by less than a step, so that the model's weights are a point
    return np.where(np.abs(axis) < _ZERO_TOLERANCE * np.abs(axis).max(), 0.0, axis)
