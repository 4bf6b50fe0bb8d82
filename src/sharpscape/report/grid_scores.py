"""Scores that compare configurations with equal settings, as Jiang et al. (2020) and PGDL define them."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse, special, stats

from sharpscape.core.arrays import Floats
from sharpscape.report.correlation import find_strata
from sharpscape.report.permutation import draw_permutations
from sharpscape.storage.serialization import declare_keys

_BASELINE_QUANTILE = 0.95
_MIN_INFORMATION_FACTOR_COUNT = 3  # two to condition on, and one that varies within their groups
# The cost is that of the pairs of configurations times the permutations, so large grids get fewer of those.
_MAX_PERMUTATION_COUNT = 199
_MIN_PERMUTATION_COUNT = 19
_COMPARISON_BUDGET = 4_000_000


@declare_keys("value", "baseline_mean", "baseline_high")
@dataclass(frozen=True)
class GridScore:
    """A score, beside those that the measure gets when it is permuted between the configurations.

    Attributes:
        value: The score.
        baseline_mean: The mean magnitude of the permuted scores.
        baseline_high: The 95th percentile of their magnitudes.
    """

    value: float
    baseline_mean: float
    baseline_high: float


class GridScorer:
    """Scores measures against one target, over one set of configurations."""

    def __init__(self, levels: pd.DataFrame, target: Floats) -> None:
        """`levels` has a row of settings for each value of `target`."""
        self._levels = levels.loc[:, levels.nunique() > 1]
        self._target = target
        permutation_count = _COMPARISON_BUDGET // len(target) ** 2
        permutation_count = min(max(permutation_count, _MIN_PERMUTATION_COUNT), _MAX_PERMUTATION_COUNT)
        self._permutations = draw_permutations(len(target), permutation_count)[1:]
        self._information_baselines: dict[bytes, Floats] = {}

    def compute_granulated_kendall(self, measure: Floats) -> GridScore | None:
        """Return Ψ, or None if no two configurations differ in exactly one setting."""
        if not self._kendall_weights.any():
            return None
        first, second = np.nonzero(self._kendall_weights)
        measures = np.vstack([measure, measure[self._permutations]])
        scores = np.sign(measures[:, first] - measures[:, second]) @ self._kendall_weights[first, second]
        return _add_baseline(scores[0], scores[1:])

    def compute_mutual_information(self, measure: Floats) -> GridScore | None:
        """Return the conditional mutual information, or None with fewer than three settings that vary."""
        if not self._pair_counters:
            return None
        # The baseline depends on the measure only through its ties, so most measures share one.
        sorted_ranks = np.sort(stats.rankdata(measure))
        key = sorted_ranks.tobytes()
        if key not in self._information_baselines:
            self._information_baselines[key] = self._score_information(sorted_ranks[self._permutations].T)
        return _add_baseline(self._score_information(measure[:, None])[0], self._information_baselines[key])

    @cached_property
    def _kendall_weights(self) -> Floats:
        """The matrix whose sum of products with the signs of the measure's differences is Ψ."""
        point_count = len(self._target)
        weights = np.zeros((point_count, point_count))
        factor_count = 0
        for factor in self._levels:
            groups = find_strata(self._levels.drop(columns=factor))
            sizes = np.bincount(groups)
            group_count = np.count_nonzero(sizes > 1)
            if group_count:
                pair_counts = np.maximum(sizes * (sizes - 1) / 2, 1)
                weights += (groups[:, None] == groups) / (group_count * pair_counts[groups])
                factor_count += 1
        return np.triu(weights * np.sign(self._target[:, None] - self._target)) / max(factor_count, 1)

    @cached_property
    def _pair_counters(self) -> list[sparse.csr_array]:
        """For each two settings, a matrix that sums over the ordered pairs of configurations.

        It has two rows for each ordered pair of groups: for the pairs in which the first target is not the
        greater, and for those in which it is.
        """
        if len(self._levels.columns) < _MIN_INFORMATION_FACTOR_COUNT:
            return []
        is_greater = self._target[:, None] > self._target
        counters = []
        for factors in itertools.combinations(self._levels, 2):
            groups = find_strata(self._levels[list(factors)])
            group_count = groups.max() + 1
            rows = (2 * (groups[:, None] * group_count + groups) + is_greater).ravel()
            entries = (np.ones(len(rows), np.float32), (rows, np.arange(len(rows))))
            counter = sparse.csr_array(entries, shape=(2 * group_count**2, len(rows)))
            # Two settings that determine the target's order leave no information to explain.
            if counter.sum(axis=1).reshape(-1, 2).all(axis=1).any():
                counters.append(counter)
        return counters

    def _score_information(self, measures: Floats) -> Floats:
        """Score each column of `measures`."""
        is_greater = (measures[:, None] > measures).reshape(-1, measures.shape[1]).astype(np.float32)
        scores = []
        for counter in self._pair_counters:
            # The axes are the pair of groups, the target's order and the column.
            totals = counter.sum(axis=1).reshape(-1, 2, 1).astype(float)
            greater_counts = (counter @ is_greater).reshape(len(totals), 2, -1)
            pair_counts = totals.sum(axis=1, keepdims=True)
            joint = np.stack([greater_counts, totals - greater_counts]) / pair_counts
            target_entropy = special.entr(totals / pair_counts).sum()
            measure_entropy = special.entr(joint.sum(axis=2)).sum(axis=(0, 1))
            joint_entropy = special.entr(joint).sum(axis=(0, 1, 2))
            scores.append((target_entropy + measure_entropy - joint_entropy) / target_entropy)
        return np.min(scores, axis=0).clip(0)


def _add_baseline(value: float, permuted_scores: Floats) -> GridScore:
    magnitudes = np.abs(permuted_scores)
    high = np.quantile(magnitudes, _BASELINE_QUANTILE, method="weibull")
    return GridScore(float(value), float(magnitudes.mean()), float(high))
