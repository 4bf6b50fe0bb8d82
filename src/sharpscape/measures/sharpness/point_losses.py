"""The losses of one plane's points on prefixes of a sequence of units, each computed once."""

from functools import cached_property

import numpy as np

from sharpscape.core.arrays import Floats, Indices
from sharpscape.engine.base import Losses
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.search import PlaneQuery, Population, Search


class PointLossCache:
    """`weights` are those of a `Sample` of `unit_indices`, or None for a uniform sample."""

    def __init__(
        self, population: Population, plane_index: int, unit_indices: Indices, weights: Floats | None = None
    ) -> None:
        self.population = population
        self.unit_indices = unit_indices
        self.plane_index = plane_index
        self.weights = np.ones(len(unit_indices)) if weights is None else weights
        self._rows: dict[int, Floats] = {}  # by point: a row of loss sums and a row of correct weights

    @cached_property
    def approximation(self) -> PointLossCache | None:
        """The cache of the same units in low precision, if the population has an approximation."""
        approximation = self.population.approximation
        if approximation is None:
            return None
        return PointLossCache(approximation.population, self.plane_index, self.unit_indices, self.weights)

    def compute_rises(self, points: Indices, sample_size: int) -> Search[Floats]:
        """Return the weighted rises of the first `sample_size` units, with one row for each point."""
        center = yield from self._fill_rows(points, sample_size)
        sums = [
            center.sums[0] if point == grid.CENTER_INDEX else self._rows[point][0, :sample_size]
            for point in points
        ]
        rises: Floats = (np.array(sums) - center.sums) * self.weights[:sample_size]
        return rises

    def compute_losses(self, point: int) -> Search[Losses]:
        """Return one point's unweighted losses on the whole sequence."""
        center = yield from self._fill_rows(np.array([point]), len(self.unit_indices))
        if point == grid.CENTER_INDEX:
            return center
        sums, correct = self._rows[point]
        return Losses(sums[None], center.weights, correct[None])

    def _fill_rows(self, points: Indices, sample_size: int) -> Search[Losses]:
        """Compute what is missing in one step, and return the losses of the same units at θ*."""
        points = points[points != grid.CENTER_INDEX]
        cached_sizes = np.array([self._count_cached_units(point) for point in points])
        queries = [
            PlaneQuery(
                self.population,
                self.plane_index,
                points[cached_sizes == start],
                self.unit_indices[start:sample_size],
            )
            for start in np.unique(cached_sizes[cached_sizes < sample_size])
        ]
        center_query = PlaneQuery.at_center(self.population, self.unit_indices[:sample_size])
        if not queries:
            return self.population.get_center_losses(center_query.unit_indices)
        center, *responses = yield [center_query, *queries]
        for query, losses in zip(queries, responses, strict=True):
            for point, rows in zip(query.points, np.stack([losses.sums, losses.correct], 1), strict=True):
                self._rows[point] = np.hstack([self._rows[point], rows]) if point in self._rows else rows
        return center

    def _count_cached_units(self, point: int) -> int:
        return self._rows[point].shape[1] if point in self._rows else 0
