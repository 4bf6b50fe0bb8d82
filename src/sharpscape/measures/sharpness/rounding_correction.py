"""The correction of a maximum that was scored in low precision. See docs/estimator.md."""

import math
from dataclasses import replace

import numpy as np

from sharpscape.measures.sharpness import estimator_constants as constants
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.point_losses import PointLossCache
from sharpscape.measures.sharpness.search import Population, Search


def correct_rounding(
    maximum: PlaneMaximum, scoring_cache: PointLossCache, population: Population
) -> Search[PlaneMaximum]:
    """Add the mean paired difference of `population`'s losses from the first ones of `scoring_cache`.

    Those units are independent of the selected point, so the difference is unbiased. Each plane has its own,
    so the variance between planes includes its error.
    """
    assert maximum.selection is not None
    size = math.ceil(len(scoring_cache.unit_indices) / constants.CORRECTION_DIVISOR)
    unit_indices = scoring_cache.unit_indices[:size]
    weights = scoring_cache.weights[:size]
    exact_cache = PointLossCache(population, scoring_cache.plane_index, unit_indices, weights)
    points = np.array([maximum.point])
    exact_rises = yield from exact_cache.compute_rises(points, size)
    approximate_rises = yield from scoring_cache.compute_rises(points, size)
    rise_change = float(np.mean(exact_rises - approximate_rises))
    exact_center = population.get_center_losses(unit_indices)
    approximate_center = scoring_cache.population.get_center_losses(unit_indices)
    center_change = float(np.mean(weights * (exact_center.sums - approximate_center.sums)))
    # All three move together, which keeps the excesses that measure the bias of the selection.
    selection = replace(
        maximum.selection,
        selection_rise=maximum.selection.selection_rise + rise_change,
        scoring_rise=maximum.selection.scoring_rise + rise_change,
        boundary_rise=maximum.selection.boundary_rise + rise_change,
        rounding_correction=rise_change,
    )
    return replace(
        maximum,
        rise=maximum.rise + rise_change,
        loss=maximum.loss + center_change + rise_change,
        center_loss=maximum.center_loss + center_change,
        selection=selection,
    )
