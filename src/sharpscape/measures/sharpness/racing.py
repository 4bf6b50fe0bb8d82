"""Successive elimination: a plane's maximum without evaluating every point on every example.

All points are evaluated on the same random sample. A point whose paired difference from another point is
significantly negative is eliminated, and then the sample grows.
"""

import numpy as np
import torch
from scipy.special import ndtr, stdtrit

from sharpscape.core.arrays import Floats, Indices
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.point_losses import PointLossCache
from sharpscape.measures.sharpness.search import Search

# In low precision, a point must also trail by this many times the measured rounding error (empirical).
_LOW_PRECISION_MARGIN = 4
# Examples from which an additional round costs less than the evaluations that it saves (empirical).
_TWO_STEP_EXAMPLE_COUNT = 512


def race_points(
    cache: PointLossCache,
    points: Indices,
    *,
    first_sample_size: int,
    margin: float,
    max_low_precision_size: int = 0,
    minimize: bool = False,
    min_deviation: float = 0.0,
) -> Search[int]:
    """Find the point with the highest mean loss, on samples that grow up to the cache's whole sequence.

    Args:
        cache: The losses of one plane.
        points: The candidates.
        first_sample_size: The number of units in the first round.
        margin: The number of standard errors by which a point must trail to be eliminated.
        max_low_precision_size: The largest sample that may be evaluated in low precision.
        minimize: Find the lowest finite mean loss instead.
        min_deviation: A lower bound on the standard deviation of a paired difference between units, since a
            sample may contain none of the units that matter.
    """
    population = cache.population
    max_sample_size = len(cache.unit_indices)
    approximation = population.approximation if max_low_precision_size else None
    sample_size = first_sample_size
    while True:
        if sample_size + 1 >= max_sample_size:  # never leave a single unit for the next round
            sample_size = max_sample_size
        if sample_size > max_low_precision_size:
            approximation = None
        round_cache = (approximation and cache.approximation) or cache
        rises = yield from round_cache.compute_rises(points, sample_size)
        if minimize:
            rises = -rises
            is_finite = np.isfinite(rises).all(1)
            if is_finite.any():
                points = points[is_finite]
                rises = rises[is_finite]
        means = rises.mean(1)
        if not np.isfinite(means).all():
            if approximation is None:
                return int(points[means.argmax()])
            approximation = None  # repeat the round in full precision
            continue

        rounding_margin = 0.0
        if approximation is not None:
            rounding_margin = _LOW_PRECISION_MARGIN * approximation.error * abs(means.max())
        critical_value = stdtrit(max(sample_size - 1, 1), ndtr(margin))
        candidates, left_indices, right_indices = _list_comparisons(points)
        differences = (means[left_indices] + means[right_indices]) / 2 - means[candidates]
        variances = _compute_difference_variances(rises, candidates, left_indices, right_indices).clip(
            min_deviation**2
        )
        unsampled_fraction = 1 - sample_size / population.unit_count  # the finite population correction
        standard_errors = np.sqrt(variances * unsampled_fraction / sample_size)
        eliminated = candidates[differences > critical_value * standard_errors + rounding_margin]
        survivors = np.delete(points, eliminated)
        if sample_size == max_sample_size or len(survivors) == 1:
            return int(points[means.argmax()])
        points = survivors
        sample_size = _get_next_size(sample_size, population.unit_size)


def _get_next_size(sample_size: int, unit_size: int) -> int:
    """Add a power of two, so that the size doubles in one round, or in two once it is large."""
    step = 1 << (sample_size.bit_length() - 1)
    is_large = sample_size * unit_size >= _TWO_STEP_EXAMPLE_COUNT
    return sample_size + (max(step // 2, 1) if is_large else step)


def _list_comparisons(points: Indices) -> tuple[Indices, Indices, Indices]:
    """Return triples of positions in `points`. The first is no maximum if it is below the others' mean.

    The other two are the same point, since any point can eliminate any other, or lie symmetrically about the
    first. The slope of each unit's loss then cancels, which is most of the noise where the rise is small.
    """
    candidates, left_indices = np.indices((len(points), len(points))).reshape(2, -1)
    positions = np.full(len(grid.SQUARE_INDICES) + 1, -1)
    positions[points] = np.arange(len(points))
    mirrored = positions[grid.reflect_points(points[left_indices], points[candidates])]
    is_symmetric = mirrored > left_indices
    return (
        np.concatenate([candidates, candidates[is_symmetric]]),
        np.concatenate([left_indices, left_indices[is_symmetric]]),
        np.concatenate([left_indices, mirrored[is_symmetric]]),
    )


def _compute_difference_variances(
    rises: Floats, candidates: Indices, left_indices: Indices, right_indices: Indices
) -> Floats:
    """Return the variance between units of each candidate's rise minus the mean of the other two."""
    # In torch, since NumPy's BLAS threads would compete with torch's.
    centered = torch.from_numpy(rises - rises.mean(1, keepdims=True))
    covariance = (centered @ centered.T).numpy() / max(rises.shape[1] - 1, 1)
    variances: Floats = (
        covariance[candidates, candidates]
        + (
            covariance[left_indices, left_indices]
            + covariance[right_indices, right_indices]
            + 2 * covariance[left_indices, right_indices]
        )
        / 4
        - covariance[candidates, left_indices]
        - covariance[candidates, right_indices]
    )
    return variances
