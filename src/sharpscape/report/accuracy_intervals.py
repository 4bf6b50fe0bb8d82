"""The uncertainty of a test accuracy whose examples come in groups, such as the clips of one recording."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from sharpscape.core.arrays import Floats
from sharpscape.core.statistics import get_t_critical_value
from sharpscape.report.correlation import TAIL_PROBABILITY


class AccuracyEstimate(NamedTuple):
    value: float
    stderr: float
    low: float
    high: float
    group_count: int


def estimate_accuracy(
    is_correct: np.ndarray, domains: np.ndarray, groups: np.ndarray, weights: Floats
) -> AccuracyEstimate | None:
    """Estimate the unweighted mean over domains of their accuracies, with a 95% confidence interval.

    The standard error is that of the jackknife that leaves out one group, in all domains at once. The
    interval is Korn and Graubard's (1998): Clopper and Pearson's, at the sample size that gives that error.

    Args:
        is_correct: A value for each prediction, as in the other arguments.
        domains: The label of its domain.
        groups: The label of its group.
        weights: Its weight. The predictions of several runs for one example share a weight of 1.

    Returns:
        None if a domain has fewer than two groups, which cannot show how much groups differ.
    """
    if not len(is_correct):
        return None
    domain_codes, domain_labels = pd.factorize(domains)
    group_codes, group_labels = pd.factorize(groups)
    shape = (len(group_labels), len(domain_labels))
    cells = np.ravel_multi_index((group_codes, domain_codes), shape)
    counts = np.bincount(cells, weights, math.prod(shape)).reshape(shape)
    correct_counts = np.bincount(cells, weights * is_correct, math.prod(shape)).reshape(shape)
    if np.count_nonzero(counts, axis=0).min() < 2:
        return None

    domain_counts = counts.sum(axis=0)
    domain_correct_counts = correct_counts.sum(axis=0)
    value = float((domain_correct_counts / domain_counts).mean())
    replicates = ((domain_correct_counts - correct_counts) / (domain_counts - counts)).mean(axis=1)
    variance = float((len(replicates) - 1) * replicates.var())
    # Kish's effective number of groups, which is lower than their count if their weights differ.
    effective_group_count = 1 / float(((counts / domain_counts).mean(axis=1) ** 2).sum())
    if math.isclose(value, 0, abs_tol=1e-12) or math.isclose(value, 1):
        # Without an error, or without a success, nothing shows that a group is more than one trial.
        sample_size = effective_group_count
    else:
        independent_size = len(domain_counts) ** 2 / float((1 / domain_counts).sum())
        sample_size = 1 / max(variance / (value * (1 - value)), 1 / independent_size)
    degrees_of_freedom = max(effective_group_count - 1, 1)
    sample_size *= (get_t_critical_value(math.inf) / get_t_critical_value(degrees_of_freedom)) ** 2
    low, high = _compute_clopper_pearson_interval(min(value, 1), sample_size)
    return AccuracyEstimate(value, math.sqrt(variance), low, high, len(group_labels))


def _compute_clopper_pearson_interval(value: float, sample_size: float) -> tuple[float, float]:
    """SciPy's version takes only whole numbers of trials."""
    correct_count = value * sample_size
    error_count = sample_size - correct_count
    low = betaincinv(correct_count, error_count + 1, TAIL_PROBABILITY) if correct_count else 0
    high = betaincinv(correct_count + 1, error_count, 1 - TAIL_PROBABILITY) if error_count else 1
    return min(float(low), value), max(float(high), value)
