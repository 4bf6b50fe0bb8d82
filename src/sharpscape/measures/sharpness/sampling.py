"""Random samples of units: uniform, or by their fragility. See docs/estimator.md."""

from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats, Indices
from sharpscape.engine.base import Losses
from sharpscape.measures.sharpness.search import PlaneQuery, Population, Search

# A unit's fragility is a power of its loss at θ*. The estimator chooses among these exponents.
FRAGILITY_EXPONENTS = (0.25, 0.5, 1.0)
_UNIFORM_SHARE = 0.2  # of the mean fragility; it limits the weight of a unit to 5 times the uniform one

MAX_CANDIDATE_COUNT = 1 << 16  # units; it bounds the time and memory for drawing one sample


class CandidateSummary(NamedTuple):
    """The losses at θ* of the uniform sample from which units are drawn.

    Attributes:
        size: Its number of units.
        means: Of their loss sums, weights and correct weights.
        mean_powers: Of their absolute loss sums, by fragility exponent.
    """

    size: int
    means: Floats
    mean_powers: dict[float, float]

    @classmethod
    def from_losses(cls, center: Losses) -> CandidateSummary:
        magnitudes = np.abs(center.sums)
        mean_powers = {exponent: float((magnitudes**exponent).mean()) for exponent in FRAGILITY_EXPONENTS}
        return cls(len(center.weights), np.vstack(center).mean(1), mean_powers)

    def compute_fragilities(self, center_losses: Floats, exponent: float) -> Floats:
        """Return the relative probabilities of drawing units. They average 1 over the candidates."""
        mean_power = self.mean_powers[exponent]
        if not 0 < mean_power < np.inf:
            return np.ones(len(center_losses))
        relative_powers: Floats = np.abs(center_losses) ** exponent / mean_power
        return _UNIFORM_SHARE + (1 - _UNIFORM_SHARE) * relative_powers


class Sample(NamedTuple):
    """Units in random order. The mean of `weights` times a quantity estimates the population's mean.

    A uniform sample has the weights 1, and no `candidates` but itself.
    """

    unit_indices: Indices
    weights: Floats
    candidates: CandidateSummary | None = None


def count_candidates(population: Population, size: int, candidate_factor: int) -> int:
    """Return the number of units that are evaluated at θ* for a sample of `size`."""
    return min(max(min(size * candidate_factor, MAX_CANDIDATE_COUNT), size), population.unit_count)


def draw_sample(
    population: Population, size: int, candidate_factor: int, exponent: float, generator: np.random.Generator
) -> Search[Sample]:
    """Draw `size` distinct units by their fragility, from `candidate_factor` times as many uniform ones.

    This is priority sampling (Duffield, Lund and Thorup 2007). Rounding of the losses at θ* can exchange only
    units whose priorities tie at the threshold.
    """
    candidate_count = count_candidates(population, size, candidate_factor)
    if size < candidate_count == population.unit_count:
        # Not yielded, since all planes share these losses and each query would hold a copy of them.
        candidate_indices = np.arange(candidate_count)
        center = population.get_center_losses(candidate_indices)
    else:
        candidate_indices = generator.choice(population.unit_count, candidate_count, replace=False)
        if size >= candidate_count:
            return Sample(candidate_indices, np.ones(candidate_count))
        (center,) = yield [PlaneQuery.at_center(population, candidate_indices)]

    candidates = CandidateSummary.from_losses(center)
    fragilities = candidates.compute_fragilities(center.sums[0], exponent)
    priorities = fragilities / (1 - generator.random(candidate_count))
    order = np.argpartition(-priorities, size)
    threshold = priorities[order[size]]
    positions = generator.permutation(np.sort(order[:size]))
    weights = np.maximum(threshold / fragilities[positions], 1) * size / candidate_count
    return Sample(candidate_indices[positions], weights, candidates)
