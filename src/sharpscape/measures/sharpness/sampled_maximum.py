"""The maximum of one plane, estimated from samples of the data. docs/estimator.md derives the method."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats, Indices
from sharpscape.data.units import count_units
from sharpscape.engine.base import Losses
from sharpscape.measures.sharpness import estimator_constants as constants
from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.plane_maximum import PlaneMaximum, Selection
from sharpscape.measures.sharpness.point_losses import PointLossCache
from sharpscape.measures.sharpness.racing import race_points
from sharpscape.measures.sharpness.rounding_correction import correct_rounding
from sharpscape.measures.sharpness.sampling import (
    FRAGILITY_EXPONENTS,
    CandidateSummary,
    Sample,
    draw_sample,
)
from sharpscape.measures.sharpness.search import Population, Search, combine_searches
from sharpscape.storage.serialization import declare_keys

_RACE_MARGIN = 2.0  # standard errors; a race on a sample may lose a near tie


@declare_keys("selection_size", "candidate_factor", "exponent", "uses_whole_boundary")
@dataclass(frozen=True)
class SamplingPlan:
    """How the planes of one round are sampled.

    Attributes:
        selection_size: The number of units that select the maximum. All of them give its exact value.
        candidate_factor: The number of units evaluated at θ* for each one drawn; 1 for uniform samples.
        exponent: The fragility exponent; 0 for uniform samples.
        uses_whole_boundary: Whether all 12 boundary points are evaluated, instead of 8.
    """

    selection_size: int
    candidate_factor: int = 1
    exponent: float = 0.0
    uses_whole_boundary: bool = False

    @property
    def scoring_size(self) -> int:
        return constants.SCORING_FACTOR * self.selection_size


class _BestPoint(NamedTuple):
    point: int
    excess: float  # its mean loss minus the mean around the boundary
    unsearched_point: int  # the point that is selected without a search of the whole disc


def estimate_maximum(
    population: Population,
    plane_index: int,
    seed: int,
    plan: SamplingPlan,
    searches_interior: bool,
    allows_correction: bool,
) -> Search[PlaneMaximum]:
    """Select the maximum on one sample, and score it on that and on an independent one.

    `searches_interior` compares all interior points with the boundary, instead of two. `allows_correction`
    permits scores in low precision, which a subsample in full precision then corrects.
    """
    approximation = population.approximation if allows_correction else None
    while True:
        is_exact = plan.selection_size == population.unit_count
        source = population if approximation is None or is_exact else approximation.population
        samples = yield from _draw_samples(source, plane_index, seed, plan)
        caches = [
            PointLossCache(source, plane_index, sample.unit_indices, sample.weights) for sample in samples
        ]
        maximum = yield from _measure_samples(caches, samples, plan, searches_interior)
        if source is not population:
            maximum = yield from correct_rounding(maximum, caches[-1], population)
            if not math.isfinite(maximum.loss):
                approximation = None
                continue
        if maximum.weight or is_exact:
            return maximum
        # Every sampled target was an ignored one.
        plan = replace(plan, selection_size=min(plan.scoring_size, population.unit_count))


def compute_probe_size(population: Population, selection_size: int) -> int:
    """Return the number of units on which all the points of the disc are compared."""
    min_size = count_units(constants.MIN_SELECTION_EXAMPLE_COUNT, population.unit_size, minimum=1)
    return min(max(min_size, selection_size // constants.SCORING_FACTOR), selection_size)


def _draw_samples(
    population: Population, plane_index: int, seed: int, plan: SamplingPlan
) -> Search[list[Sample]]:
    """Return the selection sample, and the scoring sample unless the first is all the data."""
    is_exact = plan.selection_size == population.unit_count
    sizes = [plan.selection_size] if is_exact else [plan.selection_size, plan.scoring_size]
    generators = np.random.default_rng([seed, plane_index, plan.selection_size]).spawn(len(sizes))
    return combine_searches(
        [
            draw_sample(population, size, plan.candidate_factor, plan.exponent, generator)
            for size, generator in zip(sizes, generators, strict=True)
        ]
    )


def _measure_samples(
    caches: list[PointLossCache], samples: list[Sample], plan: SamplingPlan, searches_interior: bool
) -> Search[PlaneMaximum]:
    uses_whole_boundary = plan.uses_whole_boundary or len(samples) == 1
    boundary_points = grid.BOUNDARY_INDICES if uses_whole_boundary else grid.BOUNDARY_INDICES[::2]
    best = yield from _select_point(caches[0].approximation or caches[0], boundary_points, searches_interior)
    if caches[0].approximation is not None and not np.isfinite(best.excess):
        best = yield from _select_point(caches[0], boundary_points, searches_interior)
    losses = yield from combine_searches([cache.compute_losses(best.point) for cache in caches])
    maximum = _summarize_scores(caches[0].population, best, samples, losses, plan.exponent)
    if best.point == best.unsearched_point:
        return maximum
    points = np.array([best.point, best.unsearched_point])
    rises = yield from caches[-1].compute_rises(points, len(samples[-1].unit_indices))
    return replace(maximum, interior_gain=float((rises[0] - rises[1]).mean()))


def _select_point(
    cache: PointLossCache, boundary_points: Indices, searches_interior: bool
) -> Search[_BestPoint]:
    """Evaluate `boundary_points`, and then the highest one's neighbors.

    If each example's loss is convex, so is any sample's, and no interior point exceeds the boundary. One that
    does starts a race of the whole disc.
    """
    population = cache.population
    sample_size = len(cache.unit_indices)

    def compute_means(points: Indices, size: int = sample_size) -> Search[Floats]:
        rises = yield from cache.compute_rises(points, size)
        means: Floats = rises.mean(1)
        return means

    boundary_means = yield from compute_means(boundary_points)
    highest_point = int(boundary_points[boundary_means.argmax()])
    points = np.array(
        [
            highest_point,
            *grid.get_boundary_neighbors(highest_point),
            grid.get_inward_point(highest_point),
            grid.CENTER_INDEX,
        ]
    )
    means = yield from compute_means(points)
    point = int(points[means.argmax()])
    unsearched_point = point

    probe_size = compute_probe_size(population, sample_size)
    is_interior = point not in grid.BOUNDARY_INDICES
    needs_race = is_interior
    if searches_interior and not is_interior:
        disc = np.concatenate([grid.BOUNDARY_INDICES, grid.INTERIOR_INDICES])  # a tie goes to the boundary
        disc_means = yield from compute_means(disc, probe_size)
        needs_race = disc[disc_means.argmax()] not in grid.BOUNDARY_INDICES
    if needs_race:
        winner = yield from race_points(
            cache, grid.DISC_INDICES, first_sample_size=probe_size, margin=_RACE_MARGIN
        )
        points = np.unique([point, winner])
        means = yield from compute_means(points)
        point = int(points[means.argmax()])
    return _BestPoint(
        point, float(means.max() - boundary_means.mean()), point if is_interior else unsearched_point
    )


def _summarize_scores(
    population: Population, best: _BestPoint, samples: list[Sample], losses: list[Losses], exponent: float
) -> PlaneMaximum:
    summaries = []
    sample_rises = []
    sample_fragilities = []
    for sample, point_losses in zip(samples, losses, strict=True):
        center = population.get_center_losses(sample.unit_indices)
        summary = sample.candidates or CandidateSummary.from_losses(center)
        summaries.append(summary)
        sample_rises.append(point_losses.sums[0] - center.sums[0])
        sample_fragilities.append(
            [summary.compute_fragilities(center.sums[0], power) for power in FRAGILITY_EXPONENTS]
        )
    scores = [
        float((sample.weights * rises).mean()) for sample, rises in zip(samples, sample_rises, strict=True)
    ]
    selection = None
    if len(samples) > 1:
        selection = Selection(
            selection_rise=scores[0],
            scoring_rise=scores[1],
            boundary_rise=scores[0] - best.excess,
            scoring_size=len(samples[1].unit_indices),
            exponent=exponent,
        )

    center_loss, weight, center_correct = np.average(
        [summary.means for summary in summaries], 0, [summary.size for summary in summaries]
    ).tolist()
    weights = np.concatenate([sample.weights for sample in samples])
    rises = np.concatenate(sample_rises)
    pooled_rise = (weights * rises).mean()
    squared_rises = weights * rises**2
    pooled_losses = Losses.concatenate_units(losses)
    accuracy = np.divide((weights * pooled_losses.correct[0]).sum(), (weights * pooled_losses.weights).sum())
    return PlaneMaximum(
        point=best.point,
        rise=float(np.mean(scores)),
        loss=float(center_loss + pooled_rise),
        correct=float(accuracy * weight),
        center_loss=center_loss,
        center_correct=center_correct,
        weight=weight,
        sample_size=len(samples[0].unit_indices),
        variance=float(max(squared_rises.mean() - pooled_rise**2, 0)),
        dominance=float(squared_rises.max() / (squared_rises.sum() or 1)),
        selection=selection,
        weighted_variances=tuple((squared_rises / np.hstack(sample_fragilities)).mean(1).tolist()),
    )
