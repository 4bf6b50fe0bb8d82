"""The maximum of one plane with its loss on all the data. docs/estimator.md describes the race."""

import math
from dataclasses import replace

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.data.units import count_units
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.config import SharpnessConfig
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.point_losses import PointLossCache
from sharpscape.measures.sharpness.racing import race_points
from sharpscape.measures.sharpness.search import Population, Search

# The constants are empirical; benchmarks/coverage.py measures their effect. c is the coefficient of variation
# of the winner's rise between units.
_FIRST_ROUND_EXAMPLE_COUNT = 32
_MIN_FIRST_ROUND_UNIT_COUNT = 4  # fewer fixed batches give no usable variance
_MARGIN = 3.5  # standard errors
_LOW_PRECISION_DATA_FRACTION = 1 / 4  # the largest sample in low precision, as a fraction of the data
_TAIL_SAMPLE_FACTOR = 16  # the first round needs this many units times c², or it understates the errors
_HEAVY_TAIL_THRESHOLD = 3  # c, for single examples, above which the tails count as heavy
_HEAVY_TAIL_DEVIATION_FACTOR = 3  # a difference then varies at least this many times as much as that rise


def find_exact_maximum(
    population: Population, plane_index: int, config: SharpnessConfig
) -> Search[PlaneMaximum]:
    """Return the maximum with its loss on all the data."""
    unit_count = population.unit_count
    unit_indices = np.random.default_rng([config.seed, plane_index]).permutation(unit_count)
    cache = PointLossCache(population, plane_index, unit_indices)
    points = grid.AUTHORS_DISC_INDICES if config.variant == "authors" else grid.DISC_INDICES
    first_sample_size = unit_count
    if not config.exhaustive:
        first_sample_size = count_units(
            _FIRST_ROUND_EXAMPLE_COUNT, population.unit_size, _MIN_FIRST_ROUND_UNIT_COUNT
        )
    maximum = yield from _find_extremum(cache, points, first_sample_size)

    if config.exhaustive:
        changes = (yield from cache.compute_rises(grid.DISC_INDICES, unit_count)).mean(1)
        lowest_point = int(grid.DISC_INDICES[changes.argmin()])
        maximum = replace(maximum, minimum=(lowest_point, changes.min() / maximum.weight))
    if config.variant == "authors":
        minimum = yield from _find_extremum(cache, grid.SQUARE_INDICES, first_sample_size, minimize=True)
        # Scaled so that dividing by 1 + L(θ*), as for every plane, divides by 1 + the lowest loss.
        rise = (maximum.loss - minimum.loss) * (maximum.weight + maximum.center_loss)
        maximum = replace(maximum, rise=rise / (maximum.weight + minimum.loss))
    return maximum


def _find_extremum(
    cache: PointLossCache, points: Indices, first_sample_size: int, minimize: bool = False
) -> Search[PlaneMaximum]:
    population = cache.population
    unit_count = population.unit_count
    max_low_precision_size = int(unit_count * _LOW_PRECISION_DATA_FRACTION)
    if minimize or first_sample_size == unit_count:  # low points differ by less than low precision resolves
        max_low_precision_size = 0
    min_deviation = 0.0
    while True:
        winner = yield from race_points(
            cache,
            points,
            first_sample_size=first_sample_size,
            margin=_MARGIN,
            max_low_precision_size=max_low_precision_size,
            minimize=minimize,
            min_deviation=min_deviation,
        )
        extremum = yield from _evaluate_point(cache, winner)
        # The winner's losses on all the data show how heavy the tails are. Where a few examples dominate
        # the rise, a small sample understates its errors, and the race is repeated from a larger one.
        scale = extremum.loss if minimize else extremum.rise
        required_size = 0.0
        if scale and math.isfinite(scale):
            required_size = _TAIL_SAMPLE_FACTOR * extremum.variance / scale**2
        if first_sample_size >= min(required_size, unit_count):
            return extremum
        first_sample_size = min(2 ** math.ceil(math.log2(required_size)), unit_count)
        # With heavy tails, another point's rare losses may be larger still.
        if extremum.variance * population.unit_size > (_HEAVY_TAIL_THRESHOLD * scale) ** 2:
            min_deviation = _HEAVY_TAIL_DEVIATION_FACTOR * math.sqrt(extremum.variance)
        if not minimize and winner in grid.BOUNDARY_INDICES and len(points) == len(grid.DISC_INDICES):
            points = grid.BOUNDARY_INDICES


def _evaluate_point(cache: PointLossCache, point: int) -> Search[PlaneMaximum]:
    losses = yield from cache.compute_losses(point)
    center = cache.population.get_center_losses(cache.unit_indices)
    rises = losses.sums - center.sums
    return PlaneMaximum(
        point=point,
        rise=float(rises.mean()),
        loss=float(losses.sums.mean()),
        correct=float(losses.correct.mean()),
        center_loss=float(center.sums.mean()),
        center_correct=float(center.correct.mean()),
        weight=float(center.weights.mean()),
        sample_size=len(cache.unit_indices),
        variance=float(rises.var()),
    )
