"""The statistics of one measure against its targets.

The unit of analysis is the configuration, since runs that differ only in their seed or their fold are not
independent.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sharpscape.report.correlation import (
    METHODS,
    Correlation,
    CorrelationMethod,
    compute_correlation,
    compute_cramers_v,
    compute_reliability,
    encode_factors,
    fit_pearson,
)
from sharpscape.report.differences import compute_correlation_difference
from sharpscape.report.variables import MeasureColumn, Target, get_pooled_column
from sharpscape.results.run_labels import build_run_names
from sharpscape.storage.serialization import Record, declare_keys, to_json_value

# Below this fraction of the variance, most of it is noise, and a corrected correlation would be unstable.
MIN_RELIABILITY = 0.5

# The factors that partial correlations hold fixed, in order, each under the names that a table may use.
_CONTROL_FACTOR_NAMES = (("network", "model", "architecture"), ("optimizer", "optimiser"))
_MIN_CONFOUNDING = 0.3  # Cramér's V from which two factors are reported as confounded; empirical

type CorrelationsByTarget = dict[str, Correlation | None]


@declare_keys(
    "method", ("fixed", "fixed_factors"), ("runs", "over_runs"), ("configurations", "over_configurations")
)
@dataclass(frozen=True)
class CorrelationRow:
    """One coefficient against each target's column, over single runs and over configurations' means."""

    method: CorrelationMethod
    fixed_factors: tuple[str, ...]
    over_runs: CorrelationsByTarget
    over_configurations: CorrelationsByTarget


class ConfoundedPair(NamedTuple):
    first_factor: str
    second_factor: str
    cramers_v: float


@dataclass(frozen=True)
class Analysis:
    """The statistics of one measure, each computed when it is first read.

    Attributes:
        table: A row for each run, with the columns `name`, `configuration`, the measure's and the targets'.
        factors: The settings of the same rows, without the seed.
        measure: The measure to analyze.
        targets: What it is correlated with.
        is_pooled: Whether a configuration's test results are in the pooled columns of `table`.
    """

    table: pd.DataFrame
    factors: pd.DataFrame
    measure: MeasureColumn
    targets: tuple[Target, ...]
    is_pooled: bool = False
    _means_by_columns: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict, init=False)

    @property
    def target_columns(self) -> list[str]:
        return [target.column for target in self.targets]

    @cached_property
    def measured_runs(self) -> pd.DataFrame:
        """The rows of `table` in which the measure and every target are finite."""
        return self.table[np.isfinite(self.table[[self.measure.column, *self.target_columns]]).all(axis=1)]

    @cached_property
    def usable_runs(self) -> pd.DataFrame:
        """`measured_runs`, without those of the configurations that lack a fold."""
        runs = self.measured_runs
        return runs[runs[list(map(self.get_mean_column, self.target_columns))].notna().all(axis=1)]

    @cached_property
    def run_levels(self) -> pd.DataFrame:
        """For each usable run, its level of each factor that varies, as text."""
        levels = self.factors.loc[self.usable_runs.index].map(_format_level)
        return levels.loc[:, levels.nunique() > 1]

    @cached_property
    def configuration_levels(self) -> pd.DataFrame:
        """`run_levels`, with one row for each configuration."""
        return self.run_levels.groupby(self.usable_runs["configuration"], sort=False).first()

    @cached_property
    def configuration_names(self) -> dict[str, str]:
        """By configuration. Without factors, it is the name of the configuration's first run."""
        levels = self.configuration_levels
        if levels.columns.empty:
            return self.usable_runs.groupby("configuration")["name"].first().to_dict()
        return dict(zip(levels.index, build_run_names(levels.to_dict("records")), strict=True))

    @cached_property
    def constant_factors(self) -> dict[str, str]:
        """The settings that are equal in all runs."""
        levels = self.factors.dropna(axis=1).map(str)
        return {name: values.iloc[0] for name, values in levels.items() if values.nunique() == 1}

    @cached_property
    def control_factors(self) -> list[str]:
        """The factors that partial correlations hold fixed: the network and the optimizer, if they vary."""
        return [
            name for aliases in _CONTROL_FACTOR_NAMES for name in self.run_levels if name.lower() in aliases
        ]

    @property
    def control_condition(self) -> str:
        return f"with {' and '.join(self.control_factors)} held fixed".lower()

    @cached_property
    def configuration_means(self) -> pd.DataFrame:
        """The mean of the measure and of each target over each configuration's usable runs."""
        return self.average_by_configuration(self.measure.column, *self.target_columns)

    @cached_property
    def correlation_rows(self) -> list[CorrelationRow]:
        """Each coefficient, first as it is and then with each further control factor held fixed."""
        rows = []
        for factor_count in range(len(self.control_factors) + 1):
            fixed_factors = self.control_factors[:factor_count]
            for method in METHODS:
                over_runs = self._correlate_targets(self.usable_runs, method, self.run_levels[fixed_factors])
                over_configurations = self._correlate_targets(
                    self.configuration_means, method, self.configuration_levels[fixed_factors]
                )
                rows.append(CorrelationRow(method, tuple(fixed_factors), over_runs, over_configurations))
        return rows

    def correlate(self, column: str, is_partial: bool = False) -> Correlation | None:
        """Return Pearson's r of the measure with any numeric column of `table`, over configurations.

        Its interval allows for skewed data. With `is_partial`, the control factors are held fixed.
        """
        means = self.average_by_configuration(self.measure.column, column)
        fixed_factors = self.configuration_levels.loc[means.index, self.control_factors if is_partial else []]
        fit = fit_pearson(means[self.measure.column], means[column], encode_factors(fixed_factors))
        return fit.compute_interval() if fit else None

    def average_by_configuration(self, *columns: str) -> pd.DataFrame:
        """Average `columns` over each configuration's usable runs in which all of them are finite."""
        if columns not in self._means_by_columns:
            # A report needs hundreds of these tables, for which pandas' groupby is too slow.
            unique_columns = list(dict.fromkeys(columns))
            values = np.array(
                [self.usable_runs[self.get_mean_column(name)].to_numpy(float) for name in unique_columns]
            )
            is_finite = np.isfinite(values).all(axis=0)
            all_codes, configurations = self._configuration_codes
            used_codes, codes = np.unique(all_codes[is_finite], return_inverse=True)
            means = [np.bincount(codes, row) / np.bincount(codes) for row in values[:, is_finite]]
            self._means_by_columns[columns] = pd.DataFrame(
                np.transpose(means), configurations[used_codes], pd.Index(unique_columns, object)
            )
        return self._means_by_columns[columns]

    @cached_property
    def _configuration_codes(self) -> tuple[np.ndarray, pd.Index]:
        return pd.factorize(self.usable_runs["configuration"])

    def get_mean(self, column: str) -> float:
        """Return the mean of `column` over the usable runs, pooled over any folds."""
        return float(self.usable_runs[self.get_mean_column(column)].mean())

    @cached_property
    def configuration_stderrs(self) -> pd.Series:
        """The standard error of the measure's mean over each configuration's runs; NaN if one lacks it."""
        errors = self.usable_runs.reindex(columns=[self.measure.stderr_column])[self.measure.stderr_column]
        groups = (errors**2).groupby(self.usable_runs["configuration"], sort=False)
        return np.sqrt(groups.sum(skipna=False)) / groups.size()

    @cached_property
    def target_difference(self) -> Correlation | None:
        """Pearson's r with the second of two targets minus that with the first, such as OOD minus ID."""
        if len(self.targets) != 2:
            return None
        first, second = self.target_columns
        means = self.configuration_means
        return compute_correlation_difference(means[self.measure.column], means[second], means[first])

    @cached_property
    def reliability(self) -> float | None:
        """The fraction of the measure's variance between configurations that is not measurement noise."""
        return compute_reliability(self.configuration_means[self.measure.column], self.configuration_stderrs)

    @cached_property
    def disattenuated_correlations(self) -> dict[Target, float]:
        """Pearson's r as it would be without measurement noise. Empty below `MIN_RELIABILITY`."""
        if self.reliability is None or self.reliability < MIN_RELIABILITY:
            return {}
        corrected = {}
        for target in self.targets:
            pearson = self.correlate(target.column)
            if pearson is not None:
                corrected[target] = float(np.clip(pearson.value / math.sqrt(self.reliability), -1, 1))
        return corrected

    @cached_property
    def confounded_pairs(self) -> list[ConfoundedPair]:
        """The pairs of factors that are far from fully crossed, the most confounded first."""
        levels = self.configuration_levels
        pairs = [
            ConfoundedPair(first, second, compute_cramers_v(levels[first], levels[second]))
            for first, second in itertools.combinations(levels, 2)
        ]
        confounded = [pair for pair in pairs if pair.cramers_v >= _MIN_CONFOUNDING]
        return sorted(confounded, key=lambda pair: -pair.cramers_v)

    def to_dict(self) -> Record:
        """Return the statistics as `--json` prints them."""
        return to_json_value(
            {
                "correlations": self.correlation_rows,
                "ood_minus_id": self.target_difference,
                "reliability": self.reliability,
                "confounded": self.confounded_pairs,
            }
        )

    def get_mean_column(self, column: str) -> str:
        """Return the column whose mean over a configuration's runs is that configuration's `column`."""
        pooled_column = get_pooled_column(column)
        return pooled_column if self.is_pooled and pooled_column in self.table else column

    def _correlate_targets(
        self, points: pd.DataFrame, method: CorrelationMethod, fixed_factors: pd.DataFrame
    ) -> CorrelationsByTarget:
        return {
            column: compute_correlation(points[self.measure.column], points[column], method, fixed_factors)
            for column in self.target_columns
        }


def _format_level(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    return str(value)
