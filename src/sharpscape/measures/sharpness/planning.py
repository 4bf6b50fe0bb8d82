"""The sizes of the next samples, from the planes so far. See docs/estimator.md."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.data.units import count_units
from sharpscape.measures.sharpness import estimator_constants as constants
from sharpscape.measures.sharpness.config import DEFAULT_TOLERANCE
from sharpscape.measures.sharpness.estimate import compute_corrections, compute_excesses
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.sampled_maximum import SamplingPlan
from sharpscape.measures.sharpness.sampling import FRAGILITY_EXPONENTS, MAX_CANDIDATE_COUNT
from sharpscape.measures.sharpness.search import Population

_MIN_RISE = 1e-30  # prevents a division by zero
_MAX_SELECTION_EXAMPLE_COUNT = 1 << 16  # bounds the memory of one plane
_MAX_GROWTH_FACTOR = 8
_ROUNDING_FACTOR = math.sqrt(2)  # the most by which rounding to a power of two reduces a size
# The variance of the points' errors over that of their true losses. The mean of a few fixed batches is
# further from the normal distribution that the correction assumes.
_MAX_NOISE_RATIO = 4.0
_MAX_FIXED_BATCH_NOISE_RATIO = 1.0
_CANDIDATE_FACTORS = (4, 16, 64)  # besides all the data

# For each unit of the selection sample: the units of both samples, and their evaluations away from θ*.
UNITS_PER_SELECTION_UNIT = 1 + constants.SCORING_FACTOR
EVALUATIONS_PER_SELECTION_UNIT = 9 + constants.SCORING_FACTOR
_UNIFORM_COST = EVALUATIONS_PER_SELECTION_UNIT + UNITS_PER_SELECTION_UNIT


@dataclass(frozen=True)
class SamplePlanner:
    """Statistics of finite planes, and the samples that they call for. Sizes count units."""

    population: Population
    maxima: tuple[PlaneMaximum, ...]
    tolerance: float
    min_unit_count: int

    def round_selection_size(self, size: float) -> int:
        """Return a power of two, which keeps batch shapes few, or all units if that costs about the same."""
        population = self.population
        min_size = count_units(
            constants.MIN_SELECTION_EXAMPLE_COUNT, population.unit_size, self.min_unit_count
        )
        max_size = count_units(_MAX_SELECTION_EXAMPLE_COUNT, population.unit_size)
        rounded_size = 1 << round(math.log2(min(max(size, min_size), max_size)))
        return population.unit_count if 2 * rounded_size >= population.unit_count else rounded_size

    @cached_property
    def mean_rise(self) -> float:
        """The mean rise, but at least its standard error and the rise of a loss that counts as flat."""
        denominator = float(np.mean([maximum.weight + maximum.center_loss for maximum in self.maxima]))
        flat_rise = denominator * constants.FLAT_HALF_WIDTH / self.tolerance / 100
        rises = np.array([maximum.rise for maximum in self.maxima]) + compute_corrections(self._excesses)
        return max(float(rises.mean()), float(rises.std()) / math.sqrt(len(rises)), flat_rise, _MIN_RISE)

    @cached_property
    def relative_variances(self) -> dict[float, float]:
        """The variance of one weighted unit's rise over the squared mean rise, by fragility exponent."""
        variances = {0.0: np.mean([maximum.variance for maximum in self.maxima])}
        rows = [maximum.weighted_variances for maximum in self.maxima if maximum.weighted_variances]
        if rows:
            variances |= dict(zip(FRAGILITY_EXPONENTS, np.mean(rows, 0), strict=True))
        return {exponent: float(variance) / self.mean_rise**2 for exponent, variance in variances.items()}

    def choose_plan(self, plane_count: float, is_center_cached: bool, min_size: float) -> SamplingPlan:
        """Return the plan that takes the fewest evaluations for `plane_count` planes.

        `is_center_cached` says that the losses of all units at θ* cost nothing more.
        """
        unit_count = self.population.unit_count
        uniform_variance = self.relative_variances[0]
        options = [(self._build_plan(1, 0.0, uniform_variance, min_size), uniform_variance)]
        # One plane's candidates may at most double the cost so far, or they would not fit in a time budget.
        max_candidate_count = sum(maximum.sample_size for maximum in self.maxima) * _UNIFORM_COST
        for exponent, factor in product(FRAGILITY_EXPONENTS, (unit_count, *_CANDIDATE_FACTORS)):
            if exponent not in self.relative_variances:
                continue
            variance = self.relative_variances[exponent]
            if factor < unit_count:  # the candidates are themselves a sample
                variance += uniform_variance / factor
            plan = self._build_plan(factor, exponent, variance, min_size)
            candidate_count = min(plan.selection_size * UNITS_PER_SELECTION_UNIT * factor, unit_count)
            if is_center_cached or candidate_count <= min(max_candidate_count, MAX_CANDIDATE_COUNT):
                options.append((plan, variance))

        def count_evaluations(option: tuple[SamplingPlan, float]) -> float:
            plan, variance = option
            selection_count = plane_count * self._compute_size_for_noise(variance)
            center_count = min(selection_count * UNITS_PER_SELECTION_UNIT * plan.candidate_factor, unit_count)
            if plan.candidate_factor == unit_count:
                center_count = unit_count
            return selection_count * EVALUATIONS_PER_SELECTION_UNIT + (
                0 if is_center_cached else center_count
            )

        return min(options, key=count_evaluations)[0]

    def choose_fixed_plan(self, selection_size: int) -> SamplingPlan:
        """Return samples of this size, by fragility if the gain outweighs the cost of the candidates."""
        candidate_factor = _CANDIDATE_FACTORS[0]
        variances = self.relative_variances
        exponent = min(variances, key=variances.__getitem__)
        variance = variances[exponent] + variances[0] / candidate_factor
        cost = EVALUATIONS_PER_SELECTION_UNIT + UNITS_PER_SELECTION_UNIT * candidate_factor
        if variance * cost < variances[0] * _UNIFORM_COST:
            return SamplingPlan(selection_size, candidate_factor, exponent)
        return SamplingPlan(selection_size)

    def is_undersampled(self, maximum: PlaneMaximum) -> bool:
        """Return whether the plane's sample is too small for the variance of the rise.

        The scores are not considered: replacing planes for low scores would bias their mean.
        """
        exponent = 0.0 if maximum.selection is None else maximum.selection.exponent
        variance = self.relative_variances.get(exponent, self.relative_variances[0])
        size = self._compute_size_for_noise(variance)
        size = min(size, count_units(_MAX_SELECTION_EXAMPLE_COUNT, self.population.unit_size))
        is_exact = maximum.sample_size == self.population.unit_count
        return not is_exact and constants.SCORING_FACTOR * maximum.sample_size <= size

    @cached_property
    def _excesses(self) -> Floats:
        return compute_excesses(self.maxima)

    @cached_property
    def _size_for_correction(self) -> float:
        """The size at which the selection is more than noise, or else has a negligible effect.

        The ratio of the two excesses is 1 + noise / signal, where the noise is a variance in proportion to
        1 / size. The scoring sample's excess is taken one standard error higher, since it is uncertain.
        """
        selection_excesses, scoring_excesses = self._excesses
        selection_excess = selection_excesses.mean()
        scoring_excess = scoring_excesses.mean() + scoring_excesses.std() / math.sqrt(len(self.maxima))
        growth_factor = (selection_excess / self.tolerance / self.mean_rise) ** 2
        if scoring_excess > 0:
            max_ratio = _MAX_NOISE_RATIO if self.population.unit_size == 1 else _MAX_FIXED_BATCH_NOISE_RATIO
            growth_factor = min(growth_factor, (selection_excess / scoring_excess - 1) / max_ratio)
        sizes = [maximum.sample_size for maximum in self.maxima if maximum.selection is not None]
        return float(growth_factor * statistics.harmonic_mean(sizes)) if sizes else 0.0

    @cached_property
    def _size_limits(self) -> tuple[int, int]:
        """The lower and upper limits of the next selection size.

        A plane that is measured again gets a larger sample, so that repetition ends.
        A variance from small samples can rest on one example, so the samples grow in steps.
        """
        stale_sizes = [maximum.sample_size for maximum in self.maxima if self.is_undersampled(maximum)]
        largest_size = max(maximum.sample_size for maximum in self.maxima)
        return 2 * max(stale_sizes, default=0), _MAX_GROWTH_FACTOR * largest_size

    def _build_plan(
        self, candidate_factor: int, exponent: float, variance: float, min_size: float
    ) -> SamplingPlan:
        lower_limit, upper_limit = self._size_limits
        size = min(max(self._compute_size_for_noise(variance), self._size_for_correction), upper_limit)
        selection_size = self.round_selection_size(max(size, _ROUNDING_FACTOR * min_size, lower_limit))
        example_count = selection_size * self.population.unit_size
        is_large = selection_size > 1 and example_count >= constants.WHOLE_BOUNDARY_EXAMPLE_COUNT
        return SamplingPlan(selection_size, candidate_factor, exponent, uses_whole_boundary=is_large)

    def _compute_size_for_noise(self, relative_variance: float) -> float:
        return relative_variance / constants.SELECTION_NOISE_FACTOR / min(self.tolerance, DEFAULT_TOLERANCE)
