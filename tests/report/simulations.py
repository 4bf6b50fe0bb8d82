"""Seeded simulations of the report's intervals and claims, on generated data with known true values."""

import math
from pathlib import Path

import numpy as np

from sharpscape.report.accuracy_intervals import estimate_accuracy
from sharpscape.report.correlation import compute_correlation, fit_pearson
from sharpscape.report.differences import compare_with_best_rival, compute_correlation_difference
from sharpscape.report.tables import Results
from tests.report.generated import MEASURES, build_run, build_study, get_settings

SHAPES = ("normal", "skewed measure", "both skewed", "linear in a skewed measure")

# Of exp(z) for a standard normal z: its mean, its standard deviation, and its correlation with z.
_LOGNORMAL_MEAN = math.exp(0.5)
_LOGNORMAL_SD = math.sqrt(math.e * (math.e - 1))
_LOGNORMAL_CORRELATION = 1 / math.sqrt(math.e - 1)


def standardize_lognormal(normal_values):
    return (np.exp(normal_values) - _LOGNORMAL_MEAN) / _LOGNORMAL_SD


def mix(first, second, correlation):
    return correlation * first + math.sqrt(1 - correlation**2) * second


def draw_pair(generator, shape, r, point_count):
    """Draw a measure and a target with mean 0, variance 1 and Pearson's correlation `r`."""
    x, noise = generator.standard_normal((2, point_count))
    if shape == "normal":
        return x, mix(x, noise, r)
    measure = standardize_lognormal(x)
    if shape == "skewed measure":
        return measure, mix(x, noise, r / _LOGNORMAL_CORRELATION)
    if shape == "both skewed":
        return measure, standardize_lognormal(mix(x, noise, math.log(1 + r * (math.e - 1))))
    return measure, mix(measure, noise, r)


def compute_coverage(intervals, true_value):
    return float(np.mean([interval.low <= true_value <= interval.high for interval in intervals]))


def simulate_pearson_coverage(shape, r, point_count, trial_count):
    """Return the coverage of the report's interval, and that of Fisher's."""
    generator = np.random.default_rng(0)
    pairs = [draw_pair(generator, shape, r, point_count) for _ in range(trial_count)]
    return (
        compute_coverage([fit_pearson(*pair).compute_interval() for pair in pairs], r),
        compute_coverage([compute_correlation(*pair) for pair in pairs], r),
    )


def draw_measures(generator, correlations, is_skewed, point_count):
    """Draw a normal target, and measures with `correlations` to it that also share a second cause."""
    target, shared = generator.standard_normal((2, point_count))
    attenuation = _LOGNORMAL_CORRELATION if is_skewed else 1
    measures = [
        mix(target, mix(shared, generator.standard_normal(point_count), 0.6), r / attenuation)
        for r in correlations
    ]
    return target, np.exp(measures) if is_skewed else np.array(measures)


def simulate_rival_coverage(r, rival_correlations, is_skewed, point_count, trial_count):
    """Return the coverage for |r| minus the best rival's, and that if the picked rival is taken as given."""
    generator = np.random.default_rng(0)
    corrected = []
    uncorrected = []
    for _ in range(trial_count):
        target, (measure, *rivals) = draw_measures(
            generator, [r, *rival_correlations], is_skewed, point_count
        )
        samples = {index: np.array([target, measure, rival]) for index, rival in enumerate(rivals)}
        comparison = compare_with_best_rival(samples)
        corrected.append(comparison.difference)
        uncorrected.append(compare_with_best_rival({"picked": samples[comparison.rival]}).difference)
    true_value = abs(r) - max(map(abs, rival_correlations))
    return compute_coverage(corrected, true_value), compute_coverage(uncorrected, true_value)


def simulate_difference_coverage(correlations, point_count, trial_count):
    """Return the coverage for the difference between two correlations of skewed variables with a third."""
    generator = np.random.default_rng(0)
    samples = [draw_measures(generator, correlations, True, point_count) for _ in range(trial_count)]
    differences = [compute_correlation_difference(shared, *others) for shared, others in samples]
    return compute_coverage(differences, correlations[0] - correlations[1])


def simulate_claims(shape, trial_count, planted=None, configuration_count=24):
    """Return the fraction of studies, with ten measures and five targets, whose report claims a predictor.

    Without `planted`, no measure is related to any test accuracy, and any claim counts. Otherwise it is
    (measure, target): that pair has r = 0.7, and only its claim counts.
    """
    generator = np.random.default_rng(0)
    claim_count = 0
    for _ in range(trial_count):
        study = _generate_noise_study(generator, shape, planted, configuration_count)
        claims = {
            (column, ranking.target.column)
            for ranking in Results.from_record(study, Path()).rankings
            if planted is None or ranking.target.column == planted[1]
            for column, evidence in ranking.evidence.items()
            if evidence.is_predictor
        }
        claim_count += planted in claims if planted else bool(claims)
    return claim_count / trial_count


def _generate_noise_study(generator, shape, planted, configuration_count):
    values = {column: draw_pair(generator, shape, 0, configuration_count)[0] for column in MEASURES}
    for column in ("id_accuracy", "ood_accuracy", "domain_offset"):
        values[column] = draw_pair(generator, shape, 0, configuration_count)[1]
    if planted:
        values[planted[0]], values[planted[1]] = draw_pair(generator, shape, 0.7, configuration_count)
    runs = []
    for index in range(configuration_count):
        # These linear maps give plausible values, and change no correlation.
        row = {column: 0.5 + 0.005 * float(values[column][index]) for column in values}
        offset = row["domain_offset"] - 0.5
        accuracies = {
            "a": row["id_accuracy"] + offset,
            "b": row["id_accuracy"] - offset,
            "c": row["ood_accuracy"],
            "d": row["ood_accuracy"],
        }
        runs.append(build_run(get_settings(index), row, accuracies))
    return build_study(runs)


def simulate_accuracy_coverage(accuracy, group_count, trial_count):
    """Return the coverage of the clustered interval, and that of one for independent examples.

    Groups have lognormal sizes and a beta-distributed accuracy, with an intraclass correlation of 0.4, and
    each is in all of three domains.
    """
    generator = np.random.default_rng(0)
    concentration = 1 / 0.4 - 1
    clustered = []
    independent = []
    for _ in range(trial_count):
        sizes = np.ceil(generator.lognormal(1, 0.7, group_count)).astype(int)
        groups = np.tile(np.repeat(np.arange(group_count), sizes), 3)
        domains = np.repeat(np.arange(3), sizes.sum())
        probabilities = generator.beta(accuracy * concentration, (1 - accuracy) * concentration, group_count)
        is_correct = generator.random(len(groups)) < probabilities[groups]
        weights = np.ones(len(groups))
        clustered.append(estimate_accuracy(is_correct, domains, groups, weights))
        independent.append(estimate_accuracy(is_correct, domains, np.arange(len(groups)), weights))
    return compute_coverage(clustered, accuracy), compute_coverage(independent, accuracy)
