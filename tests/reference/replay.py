"""Simulations of the estimator on recorded losses, where the true value is known and a trial is quick.

A pool is an array of losses with the shape (planes, the 81 points of the disc, units).
"""

from typing import NamedTuple

import numpy as np

from sharpscape.engine.base import Losses
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.config import SharpnessConfig
from sharpscape.measures.sharpness.estimator import SharpnessEstimator
from sharpscape.measures.sharpness.rounds import run_estimators
from sharpscape.measures.sharpness.search import Approximation

_MAX_PLANE_COUNT = 10_000  # of one trial

# The index of a grid point → its row in a pool.
_POOL_ROWS = np.full(len(grid.SQUARE_INDICES), -1)
_POOL_ROWS[grid.DISC_INDICES] = np.arange(len(grid.DISC_INDICES))


class ReplayedLosses:
    """A `Population` and its `PlaneEvaluator`, which read from a pool.

    Each plane is one of the pool's, drawn at random. The data is the pool's units repeated to
    `unit_count`, so that sampling them is as hard as in a dataset of that size with the same tails.
    With `unit_size` above 1, each of the pool's values is the mean loss of a fixed batch of that size.
    """

    approximation = None

    def __init__(self, pool, unit_count, seed, unit_size=1, max_plane_count=1000):
        assert unit_count % pool.shape[2] == 0
        self.pool = pool
        self.unit_count = unit_count
        self.unit_size = unit_size
        self.max_plane_count = max_plane_count
        self.planes = np.random.default_rng([1, seed]).integers(len(pool), size=_MAX_PLANE_COUNT)
        self._plane_evaluation_count = 0
        self._is_center_evaluated = np.zeros(unit_count, bool)

    @property
    def evaluation_count(self):
        """The evaluations of single examples, with each one at θ* counted once."""
        return (self._plane_evaluation_count + self._is_center_evaluated.sum()) * self.unit_size

    def get_center_losses(self, unit_indices):
        self._is_center_evaluated[unit_indices] = True
        return self._read_losses(0, np.array([grid.CENTER_INDEX]), unit_indices)

    def prepare_planes(self, plane_indices):
        pass

    def compute_losses(self, queries):
        return [query.population._answer_query(query) for query in queries]

    def _answer_query(self, query):
        if query.plane_index is None:
            return self.get_center_losses(query.unit_indices)
        self._plane_evaluation_count += len(query.points) * len(query.unit_indices)
        return self._read_losses(self.planes[query.plane_index], query.points, query.unit_indices)

    def _read_losses(self, pool_index, points, unit_indices):
        sums = self.pool[pool_index][_POOL_ROWS[points][:, None], unit_indices % self.pool.shape[2]]
        return Losses(sums, np.ones(len(unit_indices)), np.zeros_like(sums))


class Coverage(NamedTuple):
    coverage: float  # the fraction of confidence intervals that contain the true value
    bias: float  # relative to the true value
    bias_error: float  # the standard error of `bias`
    mean_plane_count: float
    mean_evaluation_count: float


def compute_exhaustive_values(pool):
    """Return each plane's sharpness, from every point and every unit."""
    mean_losses = pool.mean(2)
    center_losses = mean_losses[:, _POOL_ROWS[grid.CENTER_INDEX]]
    return 100 * (mean_losses.max(1) - center_losses) / (1 + center_losses)


def run_estimator(replay, **options):
    """Return the finished estimator. `options` are keywords of `sharpness`."""
    estimator = SharpnessEstimator(replay, SharpnessConfig(**options))
    run_estimators([estimator], replay)
    return estimator


def simulate_coverage(pool, size, trials, unit_size=1, low_precision_pool=None, **options):
    """Run the estimator with as many seeds as there are trials. `options` are keywords of `sharpness`.

    With `low_precision_pool`, the estimator uses those losses without testing their precision, and only
    its evaluations of `pool` are counted.
    """
    true_value = compute_exhaustive_values(pool).mean()
    is_covered = []
    relative_errors = []
    plane_counts = []
    evaluation_counts = []
    for seed in range(trials):
        replay = ReplayedLosses(pool, size, seed, unit_size)
        if low_precision_pool is not None:
            replay.approximation = Approximation(
                ReplayedLosses(low_precision_pool, size, seed, unit_size), 0.0
            )
        estimator = run_estimator(replay, seed=seed, **options)
        summary = estimator.summarize()
        lower_limit, upper_limit = estimator.compute_interval()
        is_covered.append(lower_limit <= true_value <= upper_limit)
        relative_errors.append(summary.value / true_value - 1)
        plane_counts.append(len(estimator.maxima))
        evaluation_counts.append(replay.evaluation_count)
    return Coverage(
        coverage=np.mean(is_covered),
        bias=np.mean(relative_errors),
        bias_error=np.std(relative_errors) / np.sqrt(trials),
        mean_plane_count=np.mean(plane_counts),
        mean_evaluation_count=np.mean(evaluation_counts),
    )


def simulate_races(pool, size, trials, unit_size=1):
    """Return, for each trial, racing's value over the exhaustive one, and its passes besides that at θ*."""
    true_values = compute_exhaustive_values(pool)
    value_ratios = []
    pass_counts = []
    for seed in range(trials):
        replay = ReplayedLosses(pool, size, seed, unit_size)
        value = run_estimator(replay, planes=1, seed=seed).summarize().value
        value_ratios.append(value / true_values[replay.planes[0]])
        pass_counts.append(replay.evaluation_count / size / unit_size - 1)
    return np.array(value_ratios), np.array(pass_counts)
