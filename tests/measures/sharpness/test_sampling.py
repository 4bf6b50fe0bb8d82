"""The parts of the sampling estimator, each against a closed form."""

import numpy as np
import pytest

from sharpscape.measures.sharpness.estimate import compute_corrections
from sharpscape.measures.sharpness.sampling import draw_sample
from sharpscape.measures.sharpness.search import run_search
from tests.reference.replay import ReplayedLosses


def draw_from_losses(center_losses, seed, candidate_factor, exponent):
    replay = ReplayedLosses(np.tile(center_losses, (1, 81, 1)), len(center_losses), 0)
    return run_search(
        draw_sample(replay, 16, candidate_factor, exponent, np.random.default_rng(seed)), replay
    )


@pytest.fixture
def center_losses():
    return np.random.default_rng(0).lognormal(0, 2, 400)


@pytest.mark.parametrize(("candidate_factor", "exponent"), [(1, 0), (4, 0.5), (400, 1)])
def test_draw_sample_gives_unbiased_mean(center_losses, candidate_factor, exponent):
    rises = np.sqrt(center_losses)
    samples = [draw_from_losses(center_losses, seed, candidate_factor, exponent) for seed in range(1500)]
    estimates = [(sample.weights * rises[sample.unit_indices]).mean() for sample in samples]
    assert all(len(set(sample.unit_indices)) == 16 for sample in samples)
    assert np.mean(estimates) == pytest.approx(rises.mean(), abs=3.5 * np.std(estimates) / np.sqrt(1500))


def test_draw_sample_is_unchanged_by_rounding_of_center_losses(center_losses):
    rounded_losses = center_losses.astype(np.float32).astype(float)
    for seed in range(50):
        samples = [draw_from_losses(losses, seed, 400, 1) for losses in (center_losses, rounded_losses)]
        assert samples[0].unit_indices.tolist() == samples[1].unit_indices.tolist()


@pytest.mark.parametrize("noise", [0.5, 1, 2])
def test_compute_corrections_gives_expected_maximum_of_two_normal_points(noise):
    """Two independent standard normal variables have the expected maximum 1 / √π."""
    losses, selection_noise, scoring_noise = np.random.default_rng(0).standard_normal((3, 2, 200_000))
    observed = losses + noise * selection_noise
    winners = observed.argmax(0), np.arange(200_000)
    excesses = np.stack([observed[winners], (losses + noise * scoring_noise / 2)[winners]]) - observed.mean(0)
    estimates = observed.mean(0) + excesses.mean(0) + compute_corrections(excesses)
    assert estimates.mean() == pytest.approx(1 / np.sqrt(np.pi), rel=0.015)
