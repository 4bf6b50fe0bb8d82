"""Short runs of the simulations in benchmarks/report.py. The bounds allow for their sampling error."""

import numpy as np
import pytest

from tests.report import simulations


@pytest.mark.parametrize("shape", simulations.SHAPES)
def test_generated_pair_has_requested_correlation(shape):
    pair = simulations.draw_pair(np.random.default_rng(0), shape, 0.7, 400_000)
    assert np.corrcoef(pair)[0, 1] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("shape", simulations.SHAPES)
@pytest.mark.parametrize("r", [0.0, 0.7])
def test_pearson_interval_covers_on_skewed_data(shape, r):
    coverage, fisher_coverage = simulations.simulate_pearson_coverage(shape, r, 24, 300)
    assert coverage >= max(0.93, fisher_coverage)


def test_fisher_interval_alone_undercovers_on_skewed_data():
    coverage, fisher_coverage = simulations.simulate_pearson_coverage("both skewed", 0.7, 96, 300)
    assert fisher_coverage < 0.75 < 0.93 < coverage


def test_correlation_difference_interval_covers_on_skewed_data():
    assert simulations.simulate_difference_coverage([0.6, 0.3], 24, 300) >= 0.92


@pytest.mark.parametrize("is_skewed", [False, True])
def test_rival_interval_covers_although_best_rival_is_picked(is_skewed):
    coverage, uncorrected_coverage = simulations.simulate_rival_coverage(0.5, [0.5] * 8, is_skewed, 24, 100)
    assert coverage >= 0.94
    assert uncorrected_coverage <= coverage


def test_accuracy_interval_covers_with_correlated_groups():
    coverage, unclustered_coverage = simulations.simulate_accuracy_coverage(0.75, 40, 500)
    assert unclustered_coverage < 0.7
    assert 0.93 <= coverage < 0.99


def test_report_rarely_claims_predictor_on_noise():
    assert simulations.simulate_claims("skewed measure", 30) <= 0.1


def test_report_finds_planted_correlation():
    assert simulations.simulate_claims("normal", 40, ("margin", "ood_accuracy")) >= 0.75
