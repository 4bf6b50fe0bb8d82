"""Student's t intervals and ratio estimates."""

import math

import numpy as np
from scipy.special import stdtrit

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError


def get_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the half-width of a two-sided 95% confidence interval, in standard errors."""
    return float(stdtrit(degrees_of_freedom, 0.975))


def compute_total_weight(weights: Floats) -> float:
    """Return Σ weights, the denominator of a mean loss. Raises InputError if all weights are 0."""
    if not weights.any():
        raise InputError("every target of the examples used is ignored or has no weight")
    return float(weights.sum())


def estimate_ratio(sums: Floats, weights: Floats) -> tuple[float, float]:
    """Return Σ sums / Σ weights over independent draws, and its standard error by the delta method.

    The standard error is NaN for a single draw, and for a ratio that is not finite.
    """
    ratio = float(sums.sum()) / compute_total_weight(weights)
    if len(sums) < 2 or not math.isfinite(ratio):
        return ratio, math.nan
    residuals = sums - ratio * weights
    return ratio, float(np.std(residuals, ddof=1) / weights.mean() / math.sqrt(len(sums)))
