"""The test for a nearby point with a lower loss, which shows that θ* is not a minimum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from sharpscape.core.arrays import Floats, Indices
from sharpscape.data.units import count_units
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.point_losses import PointLossCache
from sharpscape.measures.sharpness.search import Population, Search, combine_searches

_SIGNIFICANCE_LEVEL = 0.01  # one-sided, for all candidates and tests together
_MIN_TEST_UNIT_COUNT = 8  # fixed batches; a t-test at 1% has little power on fewer

# The cost of the search (empirical).
_PLANE_COUNT = 3
_SELECTION_EXAMPLE_COUNT = 64
_CANDIDATE_COUNT = 2
_TEST_EXAMPLE_COUNTS = (128, 256, 512, 1024)  # of the successive tests on one growing sample
_CONTINUATION_MARGIN = 1  # standard errors of the last test
MAX_EVALUATION_COUNT = 3000  # the sum of the above, rounded

# A smaller decrease in the loss may be float32 rounding.
_RELATIVE_ROUNDING_ERROR = 1e-5
_ABSOLUTE_ROUNDING_ERROR = 1e-7

_SEED_SUFFIX = (1, 1, 1)  # longer than that of any plane's sample, so that the draws are independent


class LossChange(NamedTuple):
    change: float  # the point's mean loss minus L(θ*); first, so that tuples sort by it
    plane_index: int
    point: int


def find_lower_point(
    population: Population, maxima: Sequence[PlaneMaximum], seed: int
) -> Search[LossChange | None]:
    """Return a point whose loss is significantly below L(θ*), or None.

    The minimum of many noisy values is biased, so one sample selects candidates and a new one tests them.
    """
    center_loss = maxima[0].center_loss / maxima[0].weight
    threshold = -(_RELATIVE_ROUNDING_ERROR * abs(center_loss) + _ABSOLUTE_ROUNDING_ERROR)
    exact_minima = [
        LossChange(change=maximum.minimum[1], plane_index=plane_index, point=maximum.minimum[0])
        for plane_index, maximum in enumerate(maxima)
        if maximum.minimum is not None
    ]
    if exact_minima:
        return min((minimum for minimum in exact_minima if minimum.change < threshold), default=None)

    generator = np.random.default_rng([seed, *_SEED_SUFFIX])

    def draw_sample(sample_size: int) -> Indices:
        return generator.choice(population.unit_count, min(sample_size, population.unit_count), replace=False)

    selection_sample = draw_sample(count_units(_SELECTION_EXAMPLE_COUNT, population.unit_size))
    test_sizes = [
        count_units(count, population.unit_size, _MIN_TEST_UNIT_COUNT) for count in _TEST_EXAMPLE_COUNTS
    ]
    test_sample = draw_sample(test_sizes[-1])
    candidates = yield from _select_candidates(population, min(_PLANE_COUNT, len(maxima)), selection_sample)
    caches = {
        candidate: PointLossCache(population, candidate.plane_index, test_sample) for candidate in candidates
    }
    test_sizes = sorted({min(size, len(test_sample)) for size in test_sizes})
    significance_level = _SIGNIFICANCE_LEVEL / _CANDIDATE_COUNT / len(test_sizes)
    for size in test_sizes:
        if not candidates:
            break
        rises = yield from combine_searches(
            [caches[candidate].compute_rises(np.array([candidate.point]), size) for candidate in candidates]
        )
        weight = population.get_center_losses(test_sample[:size]).weights.mean()
        changes = np.vstack(rises) / weight
        best_index = int(changes.mean(1).argmin())
        change = float(changes[best_index].mean())
        stderr = _compute_stderr(changes[best_index], population.unit_count)
        if change + stdtrit(max(size - 1, 1), 1 - significance_level) * stderr < threshold:
            return candidates[best_index]._replace(change=change)
        # Only the best candidate continues, and only if its mean so far is below zero by the margin.
        final_stderr = stderr * math.sqrt(size / test_sizes[-1])
        candidates = (
            [candidates[best_index]] if change + _CONTINUATION_MARGIN * final_stderr < threshold else []
        )
    return None


def _select_candidates(population: Population, plane_count: int, sample: Indices) -> Search[list[LossChange]]:
    """Return the lowest neighbors of the center, among those less than one standard error above it."""
    points = grid.CENTER_NEIGHBOR_INDICES
    caches = [PointLossCache(population, plane_index, sample) for plane_index in range(plane_count)]
    rises = yield from combine_searches([cache.compute_rises(points, len(sample)) for cache in caches])
    candidates = []
    for plane_index, plane_rises in enumerate(rises):
        for point, changes in zip(points, plane_rises, strict=True):
            if changes.mean() < _compute_stderr(changes, population.unit_count):
                candidates.append(LossChange(float(changes.mean()), plane_index, int(point)))
    return sorted(candidates)[:_CANDIDATE_COUNT]


def _compute_stderr(changes: Floats, population_size: int) -> float:
    unsampled_fraction = 1 - len(changes) / population_size
    return float(changes.std()) * math.sqrt(unsampled_fraction / max(len(changes) - 1, 1))
