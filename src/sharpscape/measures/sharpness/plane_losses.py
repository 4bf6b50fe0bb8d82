"""The losses of a model on numbered planes: the implementation of the protocols in `search`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.core.devices import LowPrecision, is_out_of_memory
from sharpscape.data.units import Units, count_examples, count_units, get_unit_size
from sharpscape.engine.base import Losses, LossRequest
from sharpscape.engine.directions import Direction
from sharpscape.engine.out_of_memory import BatchTooLargeError
from sharpscape.engine.prefetch import PlanePrefetcher
from sharpscape.engine.session import EngineSession
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.center_cache import CenterLossCache
from sharpscape.measures.sharpness.config import DEFAULT_TOLERANCE, SharpnessConfig
from sharpscape.measures.sharpness.estimator_constants import MAX_ROUNDING_ERROR
from sharpscape.measures.sharpness.search import Approximation, PlaneQuery

# Low precision is tested on this many examples at four boundary points of the first plane (empirical).
_PRECISION_TEST_EXAMPLE_COUNT = 64
_PRECISION_TEST_POINTS = grid.BOUNDARY_INDICES[::3]


class ModelPlaneEvaluator:
    """Merges the queries of all the radii and groups of a measurement into engine calls."""

    def __init__(self, session: EngineSession, prefetcher: PlanePrefetcher) -> None:
        self.session = session
        self._prefetcher = prefetcher
        self._example_caches: dict[LowPrecision | None, CenterLossCache] = {}

    @property
    def max_plane_count(self) -> int:
        return max(self._prefetcher.capacity * 2 // 3, 1)  # the rest is for the next planes

    def get_center_cache(self, units: Units, low_precision: LowPrecision | None) -> CenterLossCache:
        """Return the cache for a population. Each has different fixed batches, but they share examples."""
        if units.ndim == 2:
            return CenterLossCache(len(units), low_precision, units)
        if low_precision not in self._example_caches:
            self._example_caches[low_precision] = CenterLossCache(
                self.session.profile.example_count, low_precision
            )
        return self._example_caches[low_precision]

    def prepare_planes(self, plane_indices: Sequence[int]) -> None:
        self._prefetcher.schedule_planes(plane_indices)

    def compute_losses(self, queries: Sequence[PlaneQuery]) -> list[Losses]:
        """Take one engine call, or several if the directions of the planes exceed their memory budget."""
        plane_indices = [query.plane_index for query in queries if query.plane_index is not None]
        remaining_planes = list(dict.fromkeys(plane_indices))
        responses: dict[int, Losses] = {}
        while True:
            plane_group = remaining_planes[: self._prefetcher.capacity]
            try:
                responses |= self._compute_plane_group(queries, plane_group)
            except (RuntimeError, BatchTooLargeError) as error:
                needs_memory = isinstance(error, BatchTooLargeError) or is_out_of_memory(error)
                if not (needs_memory and self._prefetcher.halve_capacity()):
                    raise
                action = f"Directions are kept for at most {self._prefetcher.capacity} planes at a time"
                self.session.context.log.record_fallback("plane_count", action, error)
                continue
            del remaining_planes[: len(plane_group)]
            if not remaining_planes:
                break
        for index, query in enumerate(queries):
            if query.plane_index is None:
                population = _get_population(query)
                responses[index] = population.center_cache.get_losses(
                    population.get_cache_indices(query.unit_indices)
                )
        return [responses[index] for index in range(len(queries))]

    def _compute_plane_group(
        self, queries: Sequence[PlaneQuery], plane_group: list[int]
    ) -> dict[int, Losses]:
        """Return the losses of the queries on these planes, by index, and cache all those at θ*."""
        planes = self._prefetcher.get_planes(plane_group)
        requests = {
            index: _get_population(query).build_request(query, planes[query.plane_index])
            for index, query in enumerate(queries)
            if query.plane_index in planes
        }
        blocks = _list_uncached_blocks(queries)
        all_requests = [*requests.values(), *(cache.build_request(block) for cache, block in blocks)]
        responses = self.session.compute_losses(all_requests) if all_requests else []
        for (cache, block), losses in zip(blocks, responses[len(requests) :], strict=True):
            cache.store_losses(block, losses)
        return dict(zip(requests, responses, strict=False))


class ModelPopulation:
    """All the examples or those of one group, on discs of one radius, in float32 or in `low_precision`.

    Attributes:
        screening: The arithmetic of `approximation`, once that has been used.
    """

    def __init__(
        self,
        evaluator: ModelPlaneEvaluator,
        config: SharpnessConfig,
        units: Units,
        low_precision: LowPrecision | None = None,
    ) -> None:
        self.unit_count = len(units)
        self.unit_size = get_unit_size(units)
        self.example_count = count_examples(units)
        self.center_cache = evaluator.get_center_cache(units, low_precision)
        self.screening: LowPrecision | None = None
        self._evaluator = evaluator
        self._config = config
        self._units = units
        self._low_precision = low_precision

    @cached_property
    def approximation(self) -> Approximation | None:
        """The fastest arithmetic whose rounding error is small beside the rise, if there is one."""
        session = self._evaluator.session
        if self._low_precision or not session.low_precisions:
            return None
        if self.example_count < 2 * _PRECISION_TEST_EXAMPLE_COUNT:
            return None
        has_exact_center = self.center_cache.contains_units(
            self.get_cache_indices(np.arange(self.unit_count))
        )
        sample_size = count_units(_PRECISION_TEST_EXAMPLE_COUNT, self.unit_size, minimum=1)
        sample = np.random.default_rng(self._config.seed).choice(self.unit_count, sample_size, replace=False)
        query = PlaneQuery(self, 0, _PRECISION_TEST_POINTS, sample)
        exact, center = self._evaluator.compute_losses([query, PlaneQuery.at_center(self, sample)])
        rise = np.abs((exact.sums - center.sums).mean(1)).max()
        max_error = MAX_ROUNDING_ERROR * min(self._config.effective_tolerance, DEFAULT_TOLERANCE)
        for low_precision in session.low_precisions:
            population = ModelPopulation(self._evaluator, self._config, self._units, low_precision)
            if has_exact_center:
                population.center_cache = self.center_cache
            (approximate,) = self._evaluator.compute_losses([query._replace(population=population)])
            error = float(np.sqrt(np.mean((approximate.sums - exact.sums).mean(1) ** 2)) / rise)
            if error < max_error and low_precision in session.low_precisions:  # unless the engine fell back
                self.screening = low_precision
                return Approximation(population, error)
        return None

    def get_center_losses(self, unit_indices: Indices) -> Losses:
        (losses,) = self._evaluator.compute_losses([PlaneQuery.at_center(self, unit_indices)])
        return losses

    def get_cache_indices(self, unit_indices: Indices) -> Indices:
        """Return the indices of these units in `center_cache`."""
        return unit_indices if self._units.ndim == 2 else self._units[unit_indices]

    def build_request(self, query: PlaneQuery, directions: list[Direction]) -> LossRequest:
        return LossRequest(
            directions=directions,
            coefficients=np.array(
                [grid.get_coordinates(point, self._config.radius) for point in query.points]
            ),
            example_indices=self._units[query.unit_indices],
            low_precision=self._low_precision,
        )

    def count_examples(self, unit_count: int) -> int:
        """Return the number of examples in a sample of `unit_count` units."""
        if unit_count == self.unit_count:
            return self.example_count
        return min(unit_count * self.unit_size, self.example_count)


def _get_population(query: PlaneQuery) -> ModelPopulation:
    return cast("ModelPopulation", query.population)


def _list_uncached_blocks(queries: Sequence[PlaneQuery]) -> list[tuple[CenterLossCache, Indices]]:
    indices_by_cache = defaultdict(list)
    for query in queries:
        if query.plane_index is None:
            population = _get_population(query)
            indices_by_cache[population.center_cache].append(population.get_cache_indices(query.unit_indices))
    return [
        (cache, block)
        for cache, indices in indices_by_cache.items()
        for block in cache.split_uncached(np.concatenate(indices))
    ]
