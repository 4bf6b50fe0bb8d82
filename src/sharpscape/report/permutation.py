"""Permutation tests of correlations. They hold for any distribution of the values."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats, Indices

_PERMUTATION_COUNT = 4999
_SEED = 0  # fixed, so that a table always gives the same report
_TIE_TOLERANCE = 1e-9  # relative; statistics that differ by less are equal up to rounding


class PValues(NamedTuple):
    """Two-sided p-values, one for each measure."""

    single: Floats
    adjusted: Floats  # for the number of measures, by the distribution of their largest statistic


@lru_cache(maxsize=2)
def _draw_all_permutations(point_count: int) -> Indices:
    identity = np.tile(np.arange(point_count), (_PERMUTATION_COUNT + 1, 1))
    permutations = np.random.default_rng(_SEED).permuted(identity, axis=1)
    permutations[0] = identity[0]
    permutations.flags.writeable = False
    return permutations


def draw_permutations(point_count: int, permutation_count: int = _PERMUTATION_COUNT) -> Indices:
    """Return the identity, followed by `permutation_count` random permutations, as rows."""
    return _draw_all_permutations(point_count)[: permutation_count + 1]


def compute_p_values(measures: Floats, target: Floats) -> PValues:
    """Test Pearson's r of each measure with `target`, by the single-step method of Westfall and Young (1993).

    Args:
        measures: (points, measures), with NaN where a value is missing. No column is constant.
        target: A finite value for each point.
    """
    is_known = np.isfinite(measures).astype(float)
    counts = is_known.sum(axis=0)
    standardized = np.nan_to_num((measures - np.nanmean(measures, axis=0)) / np.nanstd(measures, axis=0))
    targets = (target - target.mean())[draw_permutations(len(target))]
    variances = targets**2 @ is_known / counts - (targets @ is_known / counts) ** 2
    correlations = targets @ standardized / counts / np.sqrt(variances.clip(_TIE_TOLERANCE * target.var()))
    # Under permutation r has the variance 1 / (count − 1), so this makes different counts comparable.
    statistics = np.abs(correlations) * np.sqrt(counts - 1)
    observed = statistics[0] * (1 - _TIE_TOLERANCE)
    return PValues(
        single=(statistics >= observed).mean(axis=0),
        adjusted=(statistics.max(axis=1, keepdims=True) >= observed).mean(axis=0),
    )
