"""Runs estimators in rounds of planes, and each round in batches that share their engine calls.

The rounds decide what is sampled, and depend on the seed and the losses alone. The batches depend on memory
and time, and change no value.
"""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Sequence

from sharpscape.core.ranks import Ranks
from sharpscape.measures.sharpness.estimator import SharpnessEstimator
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum
from sharpscape.measures.sharpness.result import SharpnessStatus
from sharpscape.measures.sharpness.search import PlaneEvaluator, combine_searches, run_search

# The limits of a batch of several planes: the work that an interruption loses, and the memory of its losses.
MAX_BATCH_SECONDS = 10.0
_MAX_BATCH_COST = 1 << 19  # evaluations

_MIN_SECONDS = 1e-6  # prevents a division by zero on a coarse clock
_MAX_OVERRUN_FRACTION = 0.1  # of the time budget, for the predicted end of a plane
_MIN_PLANE_COUNT = 2  # for a confidence interval, whatever the time budget


def run_estimators(
    estimators: Sequence[SharpnessEstimator],
    evaluator: PlaneEvaluator,
    record_batch: Callable[[], None] = lambda: None,
    time_budget: float = math.inf,
    get_elapsed_seconds: Callable[[], float] = lambda: 0.0,
) -> list[SharpnessStatus]:
    """Measure the same planes with all estimators, until each can stop or the time budget is spent."""
    seconds_per_cost = math.inf  # unknown, so the first batch has one plane
    while True:
        active = [estimator for estimator in estimators if estimator.get_status() != "diverged"]
        if not any(estimator.round.plane_indices for estimator in active) and not _start_round(active):
            return [estimator.get_status() or "plane_limit" for estimator in estimators]
        costs = _estimate_plane_costs(active)
        remaining_seconds = time_budget - get_elapsed_seconds()
        next_seconds = next(iter(costs.values())) * seconds_per_cost if seconds_per_cost < math.inf else 0
        has_interval = all(len(estimator.maxima) >= _MIN_PLANE_COUNT for estimator in active)
        if has_interval and (
            remaining_seconds < 0 or next_seconds > remaining_seconds + _MAX_OVERRUN_FRACTION * time_budget
        ):
            return [_get_interrupted_status(estimator) for estimator in estimators]

        # Half of the remaining time, so that the next batch makes up for a wrong prediction.
        max_cost = min(min(MAX_BATCH_SECONDS, remaining_seconds / 2) / seconds_per_cost, _MAX_BATCH_COST)
        plane_indices = _take_planes(costs, max_cost, evaluator.max_plane_count)
        start_time = time.monotonic()
        evaluator.prepare_planes(list(costs))
        _measure_batch(active, plane_indices, evaluator)
        seconds = max(time.monotonic() - start_time, _MIN_SECONDS)
        seconds_per_cost = seconds / sum(costs[plane_index] for plane_index in plane_indices)
        record_batch()


def run_shared_estimator(estimator: SharpnessEstimator, evaluator: PlaneEvaluator, ranks: Ranks) -> None:
    """Measure this rank's part of each round, and exchange the maxima, so that all ranks decide alike."""

    def measure_own_planes() -> dict[int, PlaneMaximum]:
        remaining = list(estimator.round.plane_indices[ranks.index :: ranks.count])
        maxima: dict[int, PlaneMaximum] = {}
        while remaining:
            evaluator.prepare_planes(remaining)
            batch = remaining[: evaluator.max_plane_count]
            search = combine_searches([estimator.measure_plane(plane_index) for plane_index in batch])
            maxima.update(zip(batch, run_search(search, evaluator), strict=True))
            del remaining[: len(batch)]
        return maxima

    while _start_round([estimator]):
        maxima = ChainMap(*ranks.gather_results(measure_own_planes))
        estimator.add_maxima(dict(sorted(maxima.items())))


def _start_round(estimators: Sequence[SharpnessEstimator]) -> bool:
    """Start a round of stale planes, or else of new ones. Return False if no estimator needs either."""
    stale_planes = [estimator.list_stale_planes() for estimator in estimators]
    if any(stale_planes):
        for estimator, plane_indices in zip(estimators, stale_planes, strict=True):
            estimator.start_round(plane_indices)
        return True
    plane_counts = [estimator.choose_plane_count() for estimator in estimators if not estimator.get_status()]
    if not plane_counts:
        return False
    for estimator in estimators:
        estimator.start_round(range(len(estimator.maxima), max(plane_counts)))
    return True


def _estimate_plane_costs(estimators: Sequence[SharpnessEstimator]) -> dict[int, float]:
    """Return the cost of each remaining plane of the round, in ascending order of the planes."""
    costs: dict[int, float] = {}
    for estimator in estimators:
        for plane_index in estimator.round.plane_indices:
            costs[plane_index] = costs.get(plane_index, 0) + estimator.estimate_plane_cost(plane_index)
    return dict(sorted(costs.items()))


def _take_planes(costs: dict[int, float], max_cost: float, max_count: int) -> list[int]:
    """Return the first planes within both limits, and at least one."""
    plane_indices: list[int] = []
    total_cost = 0.0
    for plane_index, cost in costs.items():
        total_cost += cost
        if plane_indices and (total_cost > max_cost or len(plane_indices) == max_count):
            break
        plane_indices.append(plane_index)
    return plane_indices


def _measure_batch(
    estimators: Sequence[SharpnessEstimator], plane_indices: list[int], evaluator: PlaneEvaluator
) -> None:
    estimator_planes = [
        [plane_index for plane_index in estimator.round.plane_indices if plane_index <= plane_indices[-1]]
        for estimator in estimators
    ]
    searches = [
        combine_searches([estimator.measure_plane(plane_index) for plane_index in planes])
        for estimator, planes in zip(estimators, estimator_planes, strict=True)
    ]
    results = run_search(combine_searches(searches), evaluator)
    for estimator, planes, maxima in zip(estimators, estimator_planes, results, strict=True):
        estimator.add_maxima(dict(zip(planes, maxima, strict=True)))


def _get_interrupted_status(estimator: SharpnessEstimator) -> SharpnessStatus:
    status = estimator.get_status()
    return status if status and not estimator.list_stale_planes() else "out_of_time"
