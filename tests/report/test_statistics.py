"""Each statistic against a published value, or against a slow implementation of its definition."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import sharpscape
from sharpscape.report.accuracy_intervals import estimate_accuracy
from sharpscape.report.correlation import encode_factors, fit_pearson
from sharpscape.report.differences import compare_with_best_rival
from sharpscape.report.grid_scores import GridScorer
from sharpscape.report.permutation import compute_p_values
from sharpscape.report.ranking import compute_regret
from sharpscape.report.robustness import ProbitLine

PGDL_MEASURES = ["VPM_1", "VPM_80", "VR", "WCV"]


def analyze_pgdl_task(path):
    factors = pd.read_csv(path).columns.drop(["model", "gap", *PGDL_MEASURES]).tolist()
    return sharpscape.analyze(path, measures=PGDL_MEASURES, target="gap", factors=factors)


def test_analyze_reproduces_pgdl_scores(real_data):
    table = analyze_pgdl_task(real_data("published") / "pgdl_task1.csv").table().set_index("measure")
    expected = {
        "mutual_information": [0.060701, 0.056105, 0.093163, 0.277451],
        "kendall": [0.500439, 0.503509, 0.544298, 0.785526],
        "granulated_kendall": [0.395833, 0.409722, 0.479167, 0.545139],
    }
    for column, values in expected.items():
        assert table.loc[PGDL_MEASURES, column].tolist() == pytest.approx(values, abs=1e-6)


def test_mutual_information_baseline_shows_bias_on_pgdl_grid(real_data):
    score = analyze_pgdl_task(real_data("published") / "pgdl_task2.csv").scores["VR"].mutual_information
    assert score.baseline_mean == pytest.approx(0.018, abs=0.003)
    assert score.baseline_high > score.baseline_mean


def test_probit_line_reproduces_imagenet_v2_fit(real_data):
    table = pd.read_csv(real_data("published") / "imagenet_v2.csv")
    line = ProbitLine.fit(table["id"] / 100, table["ood"] / 100, 50_000, 10_000)
    assert (line.slope, line.intercept, line.r_squared) == pytest.approx(
        (0.914730, -0.285219, 0.999402), abs=1e-6
    )


def test_effective_robustness_keeps_perfect_accuracy_half_an_example_from_one():
    id_accuracy = pd.Series([0.5, 0.7, 0.9, 1.0])
    ood_accuracy = pd.Series([0.0, 0.6, 0.7, 0.9])
    id_probits = stats.norm.ppf([0.5, 0.7, 0.9, 0.995])
    coefficients = np.polyfit(id_probits, stats.norm.ppf([0.05, 0.6, 0.7, 0.9]), 1)
    expected = ood_accuracy - stats.norm.cdf(np.polyval(coefficients, id_probits))
    line = ProbitLine.fit(id_accuracy, ood_accuracy, 100, 10)
    pd.testing.assert_series_equal(line.compute_robustness(id_accuracy, ood_accuracy), expected)


@pytest.fixture
def incomplete_grid():
    """Three settings with some combinations missing, and a measure and a target with ties."""
    generator = np.random.default_rng(0)
    grid = pd.DataFrame(itertools.product("ab", "cde", "fghi"), columns=["x", "y", "z"]).sample(
        19, random_state=0
    )
    target = generator.integers(8, size=len(grid)).astype(float)
    return grid.assign(target=target, measure=target + generator.integers(6, size=len(grid)))


def create_scorer(grid):
    return GridScorer(grid[["x", "y", "z"]], grid["target"].to_numpy())


def test_granulated_kendall_matches_loop_over_groups(incomplete_grid):
    def compute_tau(group):
        pairs = itertools.combinations(group.itertuples(), 2)
        return np.mean([np.sign((a.measure - b.measure) * (a.target - b.target)) for a, b in pairs])

    expected = np.mean(
        [
            np.mean(
                [compute_tau(group) for _, group in incomplete_grid.groupby(list(others)) if len(group) > 1]
            )
            for others in itertools.combinations("xyz", 2)
        ]
    )
    score = create_scorer(incomplete_grid).compute_granulated_kendall(incomplete_grid["measure"].to_numpy())
    assert score.value == pytest.approx(expected)


def test_mutual_information_matches_loop_over_pairs(incomplete_grid):
    def compute_score(factors):
        information = 0
        entropy = 0
        groups = [group for _, group in incomplete_grid.groupby(list(factors))]
        for first, second in itertools.product(groups, repeat=2):
            table = np.zeros((2, 2))
            for a, b in itertools.product(first.itertuples(), second.itertuples()):
                table[int(a.target > b.target), int(a.measure > b.measure)] += 1
            information += stats.entropy(table.ravel(), np.outer(table.sum(1), table.sum(0)).ravel())
            entropy += stats.entropy(table.sum(1))
        return information / entropy

    expected = min(map(compute_score, itertools.combinations("xyz", 2)))
    score = create_scorer(incomplete_grid).compute_mutual_information(incomplete_grid["measure"].to_numpy())
    assert score.value == pytest.approx(expected)


def test_grid_scores_are_undefined_without_comparable_configurations():
    values = np.arange(4.0)
    scorer = GridScorer(pd.DataFrame({"x": list("abcd"), "y": list("efgh")}), values)
    assert scorer.compute_granulated_kendall(values) is None
    assert scorer.compute_mutual_information(values) is None


def test_leave_one_out_values_match_refits():
    x, y, loss = np.random.default_rng(0).lognormal(size=(3, 12))
    covariates = np.column_stack([loss, encode_factors(pd.DataFrame({"level": list("aaaaabbbbbbc")}))])

    def refit(indices):
        residuals = [
            values[indices] - covariates[indices] @ np.linalg.lstsq(covariates[indices], values[indices])[0]
            for values in (x, y)
        ]
        return stats.pearsonr(*residuals).statistic

    subsets = [np.delete(np.arange(12), index) for index in range(12)]
    partial = fit_pearson(x, y, covariates)
    assert partial.value == pytest.approx(refit(np.arange(12)))
    assert partial.leave_one_out_values == pytest.approx([refit(subset) for subset in subsets])
    expected = [stats.pearsonr(x[subset], y[subset]).statistic for subset in subsets]
    assert fit_pearson(x, y).leave_one_out_values == pytest.approx(expected)


def test_pearson_interval_ends_where_its_test_rejects():
    x, noise = np.random.default_rng(0).lognormal(size=(2, 20))
    y = noise - 2 * x
    moments = stats.skew([x, y], axis=1, bias=False) ** 2 + stats.kurtosis([x, y], axis=1, bias=False).clip(0)
    pearson = fit_pearson(x, y).compute_interval()
    bounds = np.array([pearson.low, pearson.high])
    z_scores = (np.arctanh(bounds) - np.arctanh(pearson.value)) / np.sqrt(
        (1 + moments.sum() * bounds**2) / 17
    )
    assert z_scores == pytest.approx(stats.norm.interval(0.95))


def test_p_values_match_exact_permutation_test():
    measures = np.random.default_rng(0).lognormal(size=(6, 3))
    target = measures[:, 0] + np.random.default_rng(1).normal(size=6)
    magnitudes = np.array(
        [np.abs(np.corrcoef(order, measures.T)[0, 1:]) for order in itertools.permutations(target)]
    )
    observed = magnitudes[0] - 1e-12
    p_values = compute_p_values(measures, target)
    assert p_values.single == pytest.approx((magnitudes >= observed).mean(0), abs=0.02)
    assert p_values.adjusted == pytest.approx(
        (magnitudes.max(1, keepdims=True) >= observed).mean(0), abs=0.02
    )


def test_p_value_uses_only_points_that_have_measure():
    measure, noise = np.random.default_rng(0).normal(size=(2, 60))
    target = 0.2 * measure + noise
    measure[::3] = math.nan
    expected = stats.pearsonr(measure[np.isfinite(measure)], target[np.isfinite(measure)]).pvalue
    assert compute_p_values(measure[:, None], target).single[0] == pytest.approx(expected, abs=0.03)


def test_rival_comparison_ignores_signs_and_picks_largest_magnitude():
    target, *noise = np.random.default_rng(0).normal(size=(4, 200))
    measure, weak, strong = -target + noise[0], target + 3 * noise[1], -target + 0.3 * noise[2]
    comparison = compare_with_best_rival(
        {"weak": np.array([target, measure, weak]), "strong": np.array([target, measure, strong])}
    )
    expected = abs(stats.pearsonr(target, measure).statistic) - abs(stats.pearsonr(target, strong).statistic)
    assert (comparison.rival, comparison.difference.value) == ("strong", pytest.approx(expected))
    assert comparison.difference.high < 0


@pytest.mark.parametrize(
    ("is_higher_measure_better", "is_higher_target_better", "expected"),
    [(False, True, 0.4), (False, False, 0.1), (True, True, 0.25), (True, False, 0.25)],
)
def test_regret_follows_directions_and_averages_ties(
    is_higher_measure_better, is_higher_target_better, expected
):
    regret = compute_regret(
        np.array([1, 2, 3, 3.0]),
        np.array([0.5, 0.6, 0.9, 0.4]),
        is_higher_measure_better,
        is_higher_target_better,
    )
    assert regret == pytest.approx(expected)


def test_accuracy_stderr_matches_jackknife_over_groups():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {"domain": generator.integers(3, size=200), "group": generator.integers(15, size=200)}
    )
    table["is_correct"] = generator.random(200) < 0.3 + table["group"] / 25

    def compute_accuracy(rows):
        return rows.groupby("domain")["is_correct"].mean().mean()

    replicates = [compute_accuracy(table[table["group"] != group]) for group in range(15)]
    estimate = estimate_accuracy(
        *(table[name].to_numpy() for name in ("is_correct", "domain", "group")), np.ones(200)
    )
    assert estimate.value == pytest.approx(compute_accuracy(table))
    assert estimate.stderr == pytest.approx(math.sqrt(14 * np.var(replicates)))


@pytest.mark.parametrize("correct_count", [0, 700, 1000])
def test_accuracy_interval_is_exact_for_independent_examples(correct_count):
    estimate = estimate_accuracy(
        np.arange(1000) < correct_count, np.zeros(1000), np.arange(1000), np.ones(1000)
    )
    expected = stats.binomtest(correct_count, 1000).proportion_ci(method="exact")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-4)


def test_accuracy_has_no_interval_if_domain_is_one_group():
    domains = np.arange(20) % 2
    assert estimate_accuracy(np.arange(20) < 15, domains, domains, np.ones(20)) is None
