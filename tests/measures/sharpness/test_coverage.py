"""The estimator's statistical guarantees, by simulation. benchmarks/coverage.py is the long version.

A pool holds each example's loss at each point of the disc, for 30 planes: (planes, points, examples).
"""

import numpy as np
import pytest
import torch
from helpers import train_briefly
from torch import nn

from sharpscape.measures.sharpness import grid
from sharpscape.measures.sharpness.lower_point import find_lower_point
from sharpscape.measures.sharpness.search import run_search
from tests.reference.disc_losses import compute_disc_losses
from tests.reference.replay import (
    ReplayedLosses,
    compute_exhaustive_values,
    run_estimator,
    simulate_coverage,
    simulate_races,
)

ALPHAS = grid.ROWS[grid.DISC_INDICES, None] / grid.STEP_COUNT
BETAS = grid.COLUMNS[grid.DISC_INDICES, None] / grid.STEP_COUNT


@pytest.fixture(scope="module")
def pools(images):
    """Of a briefly trained model, and of one that has memorized its data, whose losses are heavy-tailed."""
    data = images[0][:500], images[1][:500]
    pools = {}
    for name, step_count in (("trained", 8), ("memorized", 150)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 4))
        train_briefly(model, data, steps=step_count)
        pools[name] = np.stack([compute_disc_losses(model, data, plane_index) for plane_index in range(30)])
    return pools


def generate_quadratic_pool(anisotropy):
    """Return squared errors. With an `anisotropy` of 1, all boundary points nearly tie."""
    generator = np.random.default_rng(0)
    slopes = generator.standard_normal((30, 2, 1000)) * generator.lognormal(0, 0.1, (30, 1, 1))
    slopes[:, 0] *= anisotropy
    return (0.5 * generator.standard_normal(1000) + ALPHAS * slopes[:, :1] + BETAS * slopes[:, 1:]) ** 2


def covers_value(estimator, value):
    lower_limit, upper_limit = estimator.compute_interval()
    return lower_limit <= value <= upper_limit


def simulate_fixed_samples(pool):
    """Return, for 200 seeds, whether the interval covers the exhaustive mean and whether it is flagged."""
    expected = compute_exhaustive_values(pool).mean()
    rows = []
    for seed in range(200):
        estimator = run_estimator(ReplayedLosses(pool, 10_000, seed), planes=12, examples=128, seed=seed)
        rows.append((covers_value(estimator, expected), estimator.may_be_too_narrow()))
    return np.transpose(rows)


# The memorized model needs samples as large as its data, and over 200 planes: the stopping rule ends it, and
# not the minimum of 150 planes for heavy tails.
@pytest.mark.parametrize(
    ("pool_name", "example_count", "tolerance"), [("trained", 10_000, 0.2), ("memorized", 2000, 0.25)]
)
def test_interval_has_nominal_coverage_by_default(pools, pool_name, example_count, tolerance):
    simulation = simulate_coverage(pools[pool_name], example_count, 100, tolerance=tolerance)
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02 + 2 * simulation.bias_error


def test_interval_has_nominal_coverage_with_fixed_samples(pools):
    is_covered, is_flagged = simulate_fixed_samples(pools["trained"])
    assert is_covered.mean() >= 0.92
    assert is_flagged.mean() < 0.2


def test_interval_is_flagged_as_too_narrow_with_fixed_samples_of_heavy_tails(pools):
    """This interval does not have its nominal coverage, so the result must say so."""
    is_covered, is_flagged = simulate_fixed_samples(pools["memorized"])
    assert 0.6 < is_covered.mean() < 0.9
    assert is_flagged.mean() >= 0.8


@pytest.mark.parametrize(
    ("pool_name", "batch_size", "options"),
    [
        ("trained", 16, {"tolerance": 0.2}),
        ("trained", 128, {"tolerance": 0.2}),
        ("trained", 128, {"planes": 12, "examples": 128}),
        ("memorized", 128, {"tolerance": 0.3}),
    ],
)
def test_interval_has_nominal_coverage_on_fixed_batches(pools, pool_name, batch_size, options):
    """Each batch's loss is the square root of its mean, which is not a sum over examples."""
    pool = pools[pool_name]
    batches = np.random.default_rng(0).integers(pool.shape[2], size=(6400 // batch_size, batch_size))
    batch_pool = np.stack([np.sqrt(plane[:, batches].mean(2)) for plane in pool])
    simulation = simulate_coverage(batch_pool, len(batches), 60, unit_size=batch_size, **options)
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02 + 2 * simulation.bias_error


def test_interval_has_nominal_coverage_when_noise_selects_maximum():
    simulation = simulate_coverage(generate_quadratic_pool(1.0), 100_000, 100)
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02


def test_interval_has_nominal_coverage_with_ten_exhaustive_planes():
    pool = generate_quadratic_pool(1.5)[:, :, :40]
    expected = compute_exhaustive_values(pool).mean()
    is_covered = [
        covers_value(run_estimator(ReplayedLosses(pool, 40, seed), planes=10, exhaustive=True), expected)
        for seed in range(300)
    ]
    assert 0.91 <= np.mean(is_covered) <= 0.98


@pytest.mark.parametrize("pool_name", ["trained", "memorized"])
def test_racing_finds_exhaustive_maximum(pools, pool_name):
    ratios, _ = simulate_races(pools[pool_name], 5000, 100)
    assert np.mean(np.isclose(ratios, 1)) >= 0.98
    assert min(ratios) > 0.97


def measure_detection_rate(mean_slope):
    """Return how often a lower point is found on linear losses whose slopes vary between examples."""
    slopes = np.random.default_rng(0).standard_normal((30, 2, 1000))
    slopes -= slopes.mean(2, keepdims=True)
    pool = 1 + ALPHAS * (slopes[:, :1] + mean_slope) + BETAS * slopes[:, 1:]
    maxima = run_estimator(ReplayedLosses(pool, 1000, 0), planes=3).maxima
    replays = [ReplayedLosses(pool, 10**5, seed) for seed in range(400)]
    points = [
        run_search(find_lower_point(replay, maxima, seed), replay) for seed, replay in enumerate(replays)
    ]
    return np.mean([point is not None for point in points])


def test_find_lower_point_has_few_false_positives_at_zero_slope():
    assert measure_detection_rate(0.0) <= 0.02


def test_find_lower_point_detects_small_slope():
    assert measure_detection_rate(-0.2) >= 0.95


def test_estimator_pays_for_interior_maxima_only_in_their_planes():
    """In a fifth of the planes the loss peaks at half the radius."""
    pool = generate_quadratic_pool(1.5)
    distances = np.hypot(ALPHAS, BETAS)
    peaked_pool = pool.copy()
    peaked_pool[:6] = pool[0, 40] + 8 * distances * (1.1 - distances) * np.linspace(0.5, 1.5, 1000)
    costs = []
    for losses in (pool, peaked_pool):
        replay = ReplayedLosses(losses, 10_000, 0)
        estimator = run_estimator(replay, planes=60, examples=64)
        costs.append(replay.evaluation_count)
    is_interior = [maximum.point not in grid.BOUNDARY_INDICES for maximum in estimator.maxima]
    assert is_interior == (replay.planes[:60] < 6).tolist()
    assert 0 < costs[1] - costs[0] <= sum(is_interior) * len(grid.DISC_INDICES) * 32


def test_estimator_draws_by_fragility_only_where_center_loss_predicts_rise(pools):
    for pool, expected in ((pools["memorized"], True), (generate_quadratic_pool(1.5), False)):
        estimator = run_estimator(ReplayedLosses(pool, 10_000, 0), tolerance=0.4)
        assert (estimator.round.plan.exponent > 0) == expected


def test_evaluations_do_not_grow_with_data_when_drawn_by_fragility(pools):
    counts = []
    for example_count in (100_000, 1_000_000):
        replay = ReplayedLosses(pools["trained"], example_count, 0)
        estimator = run_estimator(replay, tolerance=0.2)
        counts.append(replay.evaluation_count)
    assert any(maximum.selection.exponent for maximum in estimator.maxima)
    assert counts[1] < 1.3 * counts[0] < 100_000


@pytest.mark.parametrize("seed", range(8))
def test_estimator_accepts_center_loss_above_minus_one_despite_sampling_error(seed):
    pool = generate_quadratic_pool(1.5)
    center_losses = np.random.default_rng(0).normal(0, 4, 1000)
    pool += center_losses - center_losses.mean() - pool[0, 40] - 0.9
    estimate = run_estimator(ReplayedLosses(pool, 6000, seed), planes=2, examples=16, seed=seed).summarize()
    assert estimate.value >= 0


def test_estimator_never_gives_negative_value_for_one_plane(pools):
    for seed in range(30):
        replay = ReplayedLosses(pools["trained"], 10_000, seed)
        estimator = run_estimator(replay, planes=1, examples=16, seed=seed)
        assert estimator.summarize().value >= 0
        assert estimator.maxima[0].loss >= 0


@pytest.mark.parametrize(("relative_height", "searches_all_planes"), [(1.002, False), (2.0, True)])
def test_estimator_searches_all_interiors_only_for_large_gain(relative_height, searches_all_planes):
    pool = generate_quadratic_pool(1.5)[:, :, :100]
    max_losses = pool[np.arange(30), pool.mean(2).argmax(1)]
    center_neighbor = np.flatnonzero(grid.DISC_INDICES == grid.CENTER_INDEX + 1)[0]
    pool[:, center_neighbor] = relative_height * max_losses
    replay = ReplayedLosses(pool, 100, 0)
    estimator = run_estimator(replay, tolerance=0.2)
    assert (len(estimator.fully_searched_planes) == len(estimator.maxima)) == searches_all_planes
    expected = compute_exhaustive_values(pool)[replay.planes[: len(estimator.maxima)]].mean()
    assert estimator.summarize().value == pytest.approx(expected, rel=0.05)


def test_interval_has_nominal_coverage_from_single_batches_with_batch_statistics():
    pool = generate_quadratic_pool(anisotropy=1).reshape(30, -1, 10, 100).mean(3)
    simulation = simulate_coverage(pool, 60, 60, unit_size=100, batch_norm="batch")
    assert simulation.coverage >= 0.9
    assert abs(simulation.bias) < 0.02 + 2 * simulation.bias_error
    assert run_estimator(ReplayedLosses(pool, 60, 0, 100), batch_norm="batch").maxima[0].sample_size == 1
