"""The mean over planes and its confidence interval. See docs/estimator.md."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.core.statistics import get_t_critical_value
from sharpscape.measures.relative_rise import require_loss_above_minus_one
from sharpscape.measures.sharpness import estimator_constants as constants
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum

# The least ratio of the scoring sample's excess to the selection sample's. It limits the scoring sample's
# weight to 2, where the geometric mean's derivative is unbounded.
_MIN_EXCESS_RATIO = 1 / 16


class Estimate(NamedTuple):
    value: float
    stderr: float | None
    half_width: float | None  # of the 95% confidence interval
    plane_values: Floats
    deviations: Floats  # each plane's influence on the mean, through its rise and its sample of L(θ*)
    selection_error: float  # the part of `stderr` that is due to the selection of the maxima
    rounding_correction: float | None  # the part of `value` that corrects scores in low precision


def get_stopping_factor(plane_count: int) -> float:
    """Return the factor on a standard error that corrects for stopping as soon as it is small enough."""
    return math.sqrt(1 + constants.STOPPING_PENALTY / plane_count)


def compute_excesses(maxima: Sequence[PlaneMaximum]) -> Floats:
    """Return two rows: the excess of each plane's scores over its boundary's mean; 0 without a selection."""
    excesses = np.zeros((2, len(maxima)))
    for plane_index, maximum in enumerate(maxima):
        selection = maximum.selection
        if selection is not None:
            excesses[0, plane_index] = selection.selection_rise - selection.boundary_rise
            excesses[1, plane_index] = selection.scoring_rise - selection.boundary_rise
    return excesses


def compute_corrections(excesses: Floats) -> Floats:
    """Return what to add to each plane's rise, to average the two mean excesses geometrically.

    The terms are jackknife pseudo-values, which removes the bias of a square root over few planes.
    """
    if not np.isfinite(excesses).all():
        return np.zeros(excesses.shape[1])
    totals = excesses.sum(1, keepdims=True)
    remainders = totals - excesses
    return _compute_mean_difference(totals, totals) - _compute_mean_difference(remainders, remainders)


def _compute_curvature_error(excesses: Floats) -> float:
    """Return the distance of the geometric mean below its tangent, for each standard error.

    It is taken two standard errors down the scoring excess. The variance between planes covers only
    the tangent.
    """
    if not np.isfinite(excesses).all():
        return 0.0
    means = excesses.mean(1, keepdims=True)
    lowered = means.copy()
    lowered[1] -= 2 * excesses[1].std() / math.sqrt(excesses.shape[1])
    return float(
        (_compute_mean_difference(lowered, means) - _compute_mean_difference(lowered, lowered))[0] / 2
    )


def _compute_mean_difference(excesses: Floats, tangent_excesses: Floats) -> Floats:
    """Return the geometric mean of two rows minus their arithmetic mean, linearized at `tangent_excesses`."""
    selection_excess, scoring_excess = tangent_excesses
    ratio = np.divide(
        scoring_excess, selection_excess, np.ones_like(scoring_excess), where=selection_excess > 0
    )
    weight = np.sqrt(ratio.clip(_MIN_EXCESS_RATIO, 1))
    difference: Floats = ((weight - 1) * excesses[0] + (1 / weight - 1) * excesses[1]) / 2
    return difference


def compute_estimate(
    maxima: Sequence[PlaneMaximum], center_losses: Floats, weights: Floats, is_sequential: bool
) -> Estimate:
    """Combine the planes. `center_losses` and `weights` have an entry for each plane.

    `is_sequential` says that the number of planes depended on their values.

    Raises:
        InputError: No target has a weight, or L(θ*) is -1 or less.
    """
    if not weights.any():
        raise InputError("every target of the data, or of one group in by, is ignored or has no weight")
    require_loss_above_minus_one(center_losses.mean() / weights.mean())
    excesses = compute_excesses(maxima)
    corrections = compute_corrections(excesses)
    rises = np.array([maximum.rise for maximum in maxima]) + corrections
    denominators = weights + center_losses  # proportional to 1 + L(θ*)
    scale = 100 / denominators.mean()
    plane_values = scale * rises
    value = float(plane_values.mean())
    deviations = plane_values - value * denominators / denominators.mean()
    # For a stored plane without both scores, the true maximum is taken as uniform between them.
    uncorrected_error = np.mean([maximum.selection_bias for maximum in maxima]) / math.sqrt(12)
    correction_error = constants.CORRECTION_ERROR * abs(corrections.mean()) + _compute_curvature_error(
        excesses
    )
    selection_error = float(scale * (correction_error + uncorrected_error))
    rounding_changes = [
        maximum.selection.rounding_correction
        for maximum in maxima
        if maximum.selection is not None and maximum.selection.rounding_correction is not None
    ]
    plane_count = len(maxima)
    rounding_correction = float(scale * sum(rounding_changes) / plane_count) if rounding_changes else None
    if plane_count < 2 or not math.isfinite(value):
        return Estimate(
            max(value, 0), None, None, plane_values, deviations, selection_error, rounding_correction
        )
    stopping_factor = get_stopping_factor(plane_count) if is_sequential else 1
    stderr = math.hypot(stopping_factor * deviations.std(ddof=1) / math.sqrt(plane_count), selection_error)
    half_width = get_t_critical_value(plane_count - 1) * stderr
    return Estimate(
        max(value, 0), stderr, half_width, plane_values, deviations, selection_error, rounding_correction
    )
