import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sharpscape.report.correlation import (
    compute_correlation,
    compute_cramers_v,
    compute_reliability,
)
from sharpscape.report.differences import compute_correlation_difference


def compute_population_coefficients(rho):
    """Return each method's coefficient for a bivariate normal distribution."""
    return {"pearson": rho, "spearman": 6 / np.pi * np.arcsin(rho / 2), "kendall": 2 / np.pi * np.arcsin(rho)}


def draw_bivariate_samples(rho, sample_count, point_count):
    covariance = [[1, rho], [rho, 1]]
    return np.random.default_rng(0).multivariate_normal([0, 0], covariance, (sample_count, point_count))


def compute_coverage(correlations, true_value):
    return np.mean([correlation.low <= true_value <= correlation.high for correlation in correlations])


def test_correlation_matches_scipy():
    x, noise = np.random.default_rng(0).standard_normal((2, 12)).round(1)
    y = x + noise
    pearson = compute_correlation(x, y)
    expected = stats.pearsonr(x, y)
    assert pearson.value == pytest.approx(expected.statistic)
    assert (pearson.low, pearson.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert compute_correlation(x, y, "spearman").value == pytest.approx(stats.spearmanr(x, y).statistic)
    assert compute_correlation(x, y, "kendall").value == pytest.approx(stats.kendalltau(x, y).statistic)


@pytest.mark.parametrize("point_count", [4, 8, 19])
@pytest.mark.parametrize("rho", [0.0, 0.7])
def test_correlation_interval_has_nominal_coverage(point_count, rho):
    samples = draw_bivariate_samples(rho, 1000, point_count)
    for method, true_value in compute_population_coefficients(rho).items():
        if method == "kendall" and point_count < 5:  # it needs five points
            continue
        correlations = [compute_correlation(*sample.T, method) for sample in samples]
        assert compute_coverage(correlations, true_value) >= 0.93


@pytest.mark.parametrize("rho", [0.0, 0.6])
def test_correlation_interval_has_nominal_coverage_with_fixed_factor(rho):
    factors = pd.DataFrame({"optimizer": [0] * 4 + [1] * 8 + [2] * 4 + [3] * 3})
    confounded_samples = draw_bivariate_samples(rho, 500, 19) + 0.7 * factors.to_numpy()
    for method, true_value in compute_population_coefficients(rho).items():
        correlations = [compute_correlation(*sample.T, method, factors) for sample in confounded_samples]
        assert compute_coverage(correlations, true_value) >= 0.92


def test_correlation_is_none_with_too_few_points():
    assert compute_correlation([1, 2, 3], [1, 3, 2]) is None


def test_correlation_is_none_with_variable_constant_up_to_rounding():
    assert compute_correlation([1, 2, 3, 4], [0.3, 0.1 + 0.2, 0.3, 0.3]) is None


@pytest.mark.parametrize(("point_count", "rho1", "rho2"), [(8, 0.5, 0.5), (19, 0.5, 0.3), (19, 0.0, 0.0)])
def test_correlation_difference_interval_has_nominal_coverage(point_count, rho1, rho2):
    covariance = [[1, rho1, rho2], [rho1, 1, 0.8], [rho2, 0.8, 1]]
    samples = np.random.default_rng(0).multivariate_normal([0, 0, 0], covariance, (500, point_count))
    differences = [compute_correlation_difference(*sample.T) for sample in samples]
    assert 0.93 <= compute_coverage(differences, rho1 - rho2) < 0.999


def test_reliability_predicts_attenuation_by_noise():
    true_values, noise = np.random.default_rng(0).standard_normal((2, 5000))
    observed = true_values + 0.75 * noise
    reliability = compute_reliability(observed, np.full(5000, 0.75))
    assert compute_correlation(observed, true_values).value == pytest.approx(reliability**0.5, abs=0.02)


@pytest.mark.parametrize(
    ("levels", "expected"), [([0, 1, 0, 1], 0), ([5, 5, 4, 4], 1)], ids=["crossed", "nested"]
)
def test_cramers_v_separates_crossed_from_nested_factors(levels, expected):
    assert compute_cramers_v(pd.Series([0, 0, 1, 1]), pd.Series(levels)) == expected
