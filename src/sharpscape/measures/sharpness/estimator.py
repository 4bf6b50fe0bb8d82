"""The planes of one radius and group: which to measure next, and when to stop. See docs/estimator.md."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats, Indices
from sharpscape.data.sampling import sample_indices
from sharpscape.data.units import count_units
from sharpscape.measures.relative_rise import require_loss_above_minus_one
from sharpscape.measures.sharpness import estimator_constants as constants
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.config import MAX_PLANE_COUNT, SharpnessConfig
from sharpscape.measures.sharpness.estimate import Estimate, compute_estimate
from sharpscape.measures.sharpness.exact_maximum import find_exact_maximum
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.planning import (
    EVALUATIONS_PER_SELECTION_UNIT,
    UNITS_PER_SELECTION_UNIT,
    SamplePlanner,
)
from sharpscape.measures.sharpness.result import SharpnessStatus
from sharpscape.measures.sharpness.sampled_maximum import SamplingPlan, compute_probe_size, estimate_maximum
from sharpscape.measures.sharpness.sampling import count_candidates
from sharpscape.measures.sharpness.search import Population, Search
from sharpscape.storage.serialization import declare_keys

_SEARCHED_PLANE_INDICES = range(constants.FIRST_ROUND_PLANE_COUNT - 2, constants.FIRST_ROUND_PLANE_COUNT)
_PILOT_PLANE_COUNT = 3  # with `examples`: the uniform planes from which the others' fragility is chosen
_MAX_LOG_HALF_WIDTH = 3
_SKIPPED_BOUNDARY_POINT_COUNT = 4
_MIN_PLANE_LIMIT = 200
_FLAT_LOSS_EXAMPLE_FACTOR = 4  # rare examples are then the whole rise
PASSES_PER_RACE = 3  # typical, over all the data
_RARE_EVENT_COUNT = 3  # a sample in which 3 are expected includes one with probability 0.95


class CenterStatistics(NamedTuple):
    """Means over units at θ*, as in `PlaneMaximum`."""

    loss: float
    correct: float
    weight: float


@declare_keys("plane_indices", "plan", "searches_interiors", "tolerance")
@dataclass(frozen=True)
class Round:
    """Planes whose samples were planned together, so that they can be measured in any batches.

    Attributes:
        plane_indices: The planes that remain, in ascending order. One that exists is measured again.
        plan: None for exact maxima.
        searches_interiors: Whether every plane has its whole interior searched.
        tolerance: The tolerance for which it was planned. A call with another one plans anew.
    """

    plane_indices: tuple[int, ...] = ()
    plan: SamplingPlan | None = None
    searches_interiors: bool = False
    tolerance: float | None = None


class SharpnessEstimator:
    """The planes measured so far, for one radius and one group of examples. Sample sizes count units.

    Attributes:
        maxima: The maximum of each plane, by plane index.
        fully_searched_planes: The indices of the planes whose whole interior was searched.
        round: The current round.
        exact_center: The statistics of all the data at θ*, unless each plane estimates them.
    """

    def __init__(self, population: Population, config: SharpnessConfig) -> None:
        self.population = population
        self.config = config
        self.fully_searched_planes: set[int] = set()
        self.round = Round()
        self.exact_center: CenterStatistics | None = None
        self._tolerance = config.effective_tolerance
        self._estimate: Estimate | None = None
        self._set_maxima(())
        self._has_all_center_losses = self._needs_exact_center()
        if self._has_all_center_losses:
            self.exact_center = self._compute_center(np.arange(population.unit_count))

    def restore_planes(
        self, maxima: Iterable[PlaneMaximum], fully_searched_planes: Iterable[int], current_round: Round
    ) -> None:
        self._set_maxima(maxima)
        self.fully_searched_planes = set(fully_searched_planes)
        self.round = current_round if current_round.tolerance == self._tolerance else Round()

    def list_stale_planes(self) -> list[int]:
        """Return the planes whose sample or search has turned out to be too small."""
        if self.config.planes is not None or not self._is_finite:
            return []
        if len(self.maxima) < constants.FIRST_ROUND_PLANE_COUNT:
            return []
        needs_interiors = self._needs_interior_searches()
        return [
            plane_index
            for plane_index, maximum in enumerate(self.maxima)
            if self._planner.is_undersampled(maximum)
            or (needs_interiors and plane_index not in self.fully_searched_planes)
        ]

    def choose_plane_count(self) -> int:
        """Return the number of planes to have after the next round."""
        plane_count = len(self.maxima)
        if self.config.planes is not None:
            is_pilot = self.config.examples is not None and plane_count < _PILOT_PLANE_COUNT
            return min(self.config.planes, _PILOT_PLANE_COUNT) if is_pilot else self.config.planes
        if plane_count < constants.FIRST_ROUND_PLANE_COUNT:
            return constants.FIRST_ROUND_PLANE_COUNT
        # The prediction is uncertain, so a round goes part of the way, and at most triples the planes.
        step = min(
            max((self.predict_plane_count() - plane_count) * 2 / 3, plane_count / 16, 2), 2 * plane_count
        )
        return min(max(plane_count + math.ceil(step), constants.MIN_PLANE_COUNT), self._get_plane_limit())

    def start_round(self, plane_indices: Iterable[int]) -> None:
        self.round = Round(
            tuple(plane_indices), self._choose_plan(), self._needs_interior_searches(), self._tolerance
        )

    def measure_plane(self, plane_index: int) -> Search[PlaneMaximum]:
        """Return the search for a plane of the current round. Pass its result to `add_maxima`."""
        if self.round.plan is None:
            return find_exact_maximum(self.population, plane_index, self.config)
        return estimate_maximum(
            self.population,
            plane_index,
            self.config.seed,
            self.round.plan,
            self._searches_interior(plane_index),
            allows_correction=self.config.planes is None,
        )

    def add_maxima(self, maxima: dict[int, PlaneMaximum]) -> None:
        """Store the first remaining planes of the current round, by plane index."""
        self.fully_searched_planes.update(filter(self._searches_interior, maxima))
        self._has_all_center_losses |= bool(maxima) and self._draws_from_all_units()
        self._set_maxima((dict(enumerate(self.maxima)) | maxima).values())
        self.round = replace(self.round, plane_indices=self.round.plane_indices[len(maxima) :])

    def estimate_plane_cost(self, plane_index: int) -> float:
        """Return the approximate number of evaluations for a plane of the current round."""
        plan = self.round.plan
        unit_count = self.population.unit_count
        if plan is None:
            cost = unit_count * (len(grid.DISC_INDICES) if self.config.exhaustive else PASSES_PER_RACE)
            return cost * self.population.unit_size
        cost = plan.selection_size * EVALUATIONS_PER_SELECTION_UNIT
        if plan.uses_whole_boundary:
            cost += plan.selection_size * _SKIPPED_BOUNDARY_POINT_COUNT
        if self._searches_interior(plane_index):
            cost += len(grid.INTERIOR_INDICES) * compute_probe_size(self.population, plan.selection_size)
        if not self._draws_from_all_units():
            sizes = (plan.selection_size, plan.scoring_size)
            cost += sum(count_candidates(self.population, size, plan.candidate_factor) for size in sizes)
        elif not self._has_all_center_losses and plane_index == self.round.plane_indices[0]:
            cost += unit_count
        return cost * self.population.unit_size

    def get_center_statistics(self) -> Floats:
        """Return one row of `CenterStatistics` for each plane."""
        if self.exact_center is not None:
            return np.tile(self.exact_center, (len(self.maxima), 1))
        return np.array([(plane.center_loss, plane.center_correct, plane.weight) for plane in self.maxima])

    def summarize(self) -> Estimate:
        if self._estimate is None:
            self._validate_sampled_center()
            center_losses, _, weights = self.get_center_statistics().T
            self._estimate = compute_estimate(self.maxima, center_losses, weights, self.config.planes is None)
        return self._estimate

    def compute_interval(self) -> tuple[float, float] | None:
        """Return the 95% confidence interval, which is Student's unless single units dominate the rise."""
        estimate = self.summarize()
        if estimate.half_width is None:
            return None
        upper_limit = estimate.value + estimate.half_width
        if self.may_be_too_narrow() and estimate.value:
            # The error is then skewed, since a sample usually lacks the largest rises.
            log_half_width = min(estimate.half_width / estimate.value, _MAX_LOG_HALF_WIDTH)
            upper_limit = max(upper_limit, estimate.value * math.exp(log_half_width))
        return max(estimate.value - estimate.half_width, 0.0), upper_limit

    def get_status(self) -> SharpnessStatus | None:
        """Return the reason to stop, or None if more planes are needed."""
        plane_count = len(self.maxima)
        if plane_count == 0:
            return None
        if not np.isfinite(self.get_center_statistics()[:, 0]).all():
            return "diverged"
        if self.config.planes is not None and plane_count < self.config.planes:
            return None
        if not self._is_finite:
            return "overflow"
        if self.config.planes is not None:
            return "complete"

        estimate = self.summarize()
        if estimate.half_width is None or plane_count < self._get_min_plane_count():
            return None
        if plane_count < self._get_plane_limit() and self._count_outstanding_units() > 0:
            return None
        target_half_width = self._tolerance * estimate.value
        if estimate.half_width <= max(target_half_width, constants.FLAT_HALF_WIDTH):
            is_precise = 0 < estimate.half_width <= target_half_width
            is_large = estimate.value > constants.FLAT_HALF_WIDTH / self._tolerance
            return "converged" if is_precise or is_large else "flat"
        return "plane_limit" if plane_count >= self._get_plane_limit() else None

    def predict_plane_count(self) -> float:
        """Return the number of planes at which the estimator is expected to stop."""
        if self.config.planes is not None:
            return self.config.planes
        estimate = self.summarize()
        target_half_width = max(self._tolerance * estimate.value, constants.FLAT_HALF_WIDTH)
        width_ratio = estimate.half_width / target_half_width if estimate.half_width else 0
        plane_count = max(len(self.maxima) * width_ratio**2, self._get_min_plane_count())
        return min(plane_count, self._get_plane_limit())

    def may_be_too_narrow(self) -> bool:
        """Return whether single units dominate samples of a fixed size, which narrows the interval."""
        if self.config.examples is None or not self._is_finite:
            return False
        uniform_maxima = [
            maximum for maximum in self.maxima if not (maximum.selection and maximum.selection.exponent)
        ]
        dominance = np.mean([maximum.dominance for maximum in uniform_maxima])
        # One of n equal units has the share 1/n, which is large for a few fixed batches.
        return bool(dominance > constants.MAX_DOMINANCE + 1 / _count_scored_units(self.maxima[0]))

    def _set_maxima(self, maxima: Iterable[PlaneMaximum]) -> None:
        self.maxima = tuple(maxima)
        self._is_finite = bool(self.maxima) and all(
            math.isfinite(maximum.rise * maximum.rise + maximum.variance) for maximum in self.maxima
        )
        min_unit_count = constants.MIN_SELECTION_UNIT_COUNTS[self.config.batch_norm]
        self._planner = SamplePlanner(self.population, self.maxima, self._tolerance, min_unit_count)
        self._estimate = None

    def _compute_center(self, unit_indices: Indices) -> CenterStatistics:
        losses = self.population.get_center_losses(unit_indices)
        return CenterStatistics(
            float(losses.sums.mean()), float(losses.correct.mean()), float(losses.weights.mean())
        )

    def _validate_sampled_center(self) -> None:
        """Use all the data for L(θ*) if only the planes' small samples put it at -1 or less."""
        center_loss, _, weight = self.get_center_statistics().mean(0)
        if self.exact_center is None and center_loss <= -weight < 0:
            unit_count = self.population.unit_count
            sample_size = count_units(constants.MAX_EXACT_CENTER_EXAMPLE_COUNT, self.population.unit_size)
            center = self._compute_center(sample_indices(unit_count, sample_size, self.config.seed))
            require_loss_above_minus_one(center.loss / center.weight)
            self.exact_center = self._compute_center(np.arange(unit_count))

    def _needs_exact_center(self) -> bool:
        if self.config.planes is not None:
            return self.config.examples is None
        example_count = self.population.unit_count * self.population.unit_size
        return example_count <= constants.MAX_EXACT_CENTER_EXAMPLE_COUNT and self.config.time_budget is None

    def _choose_plan(self) -> SamplingPlan | None:
        population = self.population
        if self.config.examples is not None:
            size = count_units(self.config.examples, population.unit_size)
            if size >= population.unit_count:
                return SamplingPlan(population.unit_count)
            return self._planner.choose_fixed_plan(size // 2) if self._is_finite else SamplingPlan(size // 2)
        if self.config.planes is not None:
            return None
        if not self._is_finite or len(self.maxima) < constants.FIRST_ROUND_PLANE_COUNT:
            return SamplingPlan(self._planner.round_selection_size(1))
        remaining_count = max(
            self.predict_plane_count() - len(self.maxima), constants.FIRST_ROUND_PLANE_COUNT
        )
        min_size = self._count_outstanding_units() / UNITS_PER_SELECTION_UNIT / remaining_count
        is_center_cached = self.exact_center is not None or self._draws_from_all_units()
        # Costs are compared over one round at most, since the predicted number of planes is uncertain.
        return self._planner.choose_plan(
            min(remaining_count, 2 * len(self.maxima)), is_center_cached, min_size
        )

    def _draws_from_all_units(self) -> bool:
        return self.round.plan is not None and self.round.plan.candidate_factor == self.population.unit_count

    def _searches_interior(self, plane_index: int) -> bool:
        if self.config.planes is not None:
            return False
        return self.round.searches_interiors or plane_index in _SEARCHED_PLANE_INDICES

    def _needs_interior_searches(self) -> bool:
        """Return whether searches of whole interiors have raised the maxima by enough to matter."""
        if not (self._is_finite and self.fully_searched_planes):
            return False
        gain = np.mean([self.maxima[plane_index].interior_gain for plane_index in self.fully_searched_planes])
        return bool(gain > constants.MAX_INTERIOR_GAIN * self._tolerance * self._planner.mean_rise)

    def _get_min_plane_count(self) -> float:
        unit_variance = self._planner.relative_variances[0] if self._is_finite else 0
        variation = math.sqrt(unit_variance * self.population.unit_size)
        heavy_tail_count = min(constants.MIN_PLANE_COUNT * variation, constants.MAX_HEAVY_TAIL_PLANE_COUNT)
        return max(constants.MIN_PLANE_COUNT, heavy_tail_count)

    def _get_plane_limit(self) -> int:
        """Two standard errors reach the tolerance here, if planes have a coefficient of variation of 2."""
        return min(max(round((4 / self._tolerance) ** 2), _MIN_PLANE_LIMIT), MAX_PLANE_COUNT)

    def _count_outstanding_units(self) -> float:
        """Return the number of units that must still be scored, so that rare ones are included."""
        unit_count = self.population.unit_count
        if any(maximum.sample_size == unit_count for maximum in self.maxima):
            return 0
        half_width = self._tolerance * self.summarize().value
        if half_width < constants.FLAT_HALF_WIDTH:
            example_count: float = _FLAT_LOSS_EXAMPLE_FACTOR * constants.MAX_REQUIRED_EXAMPLE_COUNT
        else:
            example_count = _RARE_EVENT_COUNT * constants.MAX_EXAMPLE_SHARPNESS / half_width
            example_count = min(example_count, constants.MAX_REQUIRED_EXAMPLE_COUNT)
        required_count = min(example_count / self.population.unit_size, _RARE_EVENT_COUNT * unit_count)
        return required_count - sum(map(_count_scored_units, self.maxima))


def _count_scored_units(maximum: PlaneMaximum) -> int:
    """Without a selection, the second sample was as large as the first."""
    selection = maximum.selection
    return maximum.sample_size + (maximum.sample_size if selection is None else selection.scoring_size)
