"""The 11 × 11 grid on which a plane is sampled. A point is its row-major index, from 0 to 120."""

import numpy as np

from sharpscape.core.arrays import Indices

STEP_COUNT = 5  # grid steps from the center to the boundary of the disc, as in the paper
_SIDE_LENGTH = 2 * STEP_COUNT + 1

ROWS, COLUMNS = np.mgrid[-STEP_COUNT : STEP_COUNT + 1, -STEP_COUNT : STEP_COUNT + 1].reshape(2, -1)
_SQUARED_DISTANCES = ROWS**2 + COLUMNS**2

SQUARE_INDICES = np.arange(len(_SQUARED_DISTANCES))
CENTER_INDEX = len(SQUARE_INDICES) // 2
DISC_INDICES = np.flatnonzero(_SQUARED_DISTANCES <= STEP_COUNT**2)
CENTER_NEIGHBOR_INDICES = np.flatnonzero(_SQUARED_DISTANCES == 1)

# The 12 points at exactly the radius are the vertices of the disc's convex hull, so a convex surface
# has its maximum among them. They are ordered by angle.
_BY_ANGLE = np.argsort(np.arctan2(COLUMNS, ROWS))
BOUNDARY_INDICES = _BY_ANGLE[_SQUARED_DISTANCES[_BY_ANGLE] == STEP_COUNT**2]
INTERIOR_INDICES = np.setdiff1d(DISC_INDICES, BOUNDARY_INDICES)

# The paper's code compares floats at its radius of 0.25, and rounding excludes four boundary points.
_AUTHORS_RADIUS = 0.25
_AUTHORS_AXIS = np.linspace(-_AUTHORS_RADIUS, _AUTHORS_RADIUS, _SIDE_LENGTH)
AUTHORS_DISC_INDICES = np.flatnonzero(_AUTHORS_AXIS[:, None] ** 2 + _AUTHORS_AXIS**2 <= _AUTHORS_RADIUS**2)


def get_coordinates(point: int, radius: float) -> tuple[float, float]:
    """Return (α, β) of a point."""
    return radius * int(ROWS[point]) / STEP_COUNT, radius * int(COLUMNS[point]) / STEP_COUNT


def get_inward_point(boundary_point: int) -> int:
    """Return the point nearest to one step from `boundary_point` toward the center."""
    fraction = (STEP_COUNT - 1) / STEP_COUNT
    row = round(fraction * int(ROWS[boundary_point]))
    column = round(fraction * int(COLUMNS[boundary_point]))
    return CENTER_INDEX + row * _SIDE_LENGTH + column


def get_boundary_neighbors(boundary_point: int) -> Indices:
    """Return the boundary points on either side of `boundary_point`."""
    position = BOUNDARY_INDICES.tolist().index(boundary_point)
    return BOUNDARY_INDICES.take([position - 1, position + 1], mode="wrap")


def reflect_points(points: Indices, centers: Indices) -> Indices:
    """Return the point opposite each of `points` about its center, or -1 if that is outside the square."""
    rows = 2 * ROWS[centers] - ROWS[points]
    columns = 2 * COLUMNS[centers] - COLUMNS[points]
    is_inside = np.maximum(abs(rows), abs(columns)) <= STEP_COUNT
    return np.where(is_inside, CENTER_INDEX + rows * _SIDE_LENGTH + columns, -1)
