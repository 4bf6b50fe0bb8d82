"""The tables for a paper: each configuration's mean with its uncertainty, and the correlations."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sharpscape.report.analysis import Analysis
from sharpscape.report.predictions import tabulate_errors
from sharpscape.report.ranking import MeasureScore
from sharpscape.report.tables import Results
from sharpscape.report.variables import (
    BALANCED_ACCURACIES,
    ID_LOG_LOSS,
    OOD_LOG_LOSS,
    get_stderr_column,
    has_values,
)

_MIN_BALANCED_DIFFERENCE = 0.01  # one percentage point; a closer balanced accuracy gets no column of text
_SIGNIFICANT_DIGITS = 3  # of the smallest value in a column
_MAX_DECIMAL_COUNT = 6  # a column that needs more is in scientific notation
_STDERR_NOTE = "In parentheses: the standard error of that mean from sampling planes or test examples."


class TextTable(NamedTuple):
    """Formatted cells. The first `factor_count` columns are text, and the others are numbers."""

    headings: list[str]
    rows: list[list[str]]
    factor_count: int
    repeats: str  # what the standard deviations are over
    stderr_note: str  # empty if no cell has a standard error


class Quantity(NamedTuple):
    column: str
    heading: str
    scale: int = 1
    format_spec: str | None = None  # None chooses the decimals from the values


def build_summary_table(results: Results) -> pd.DataFrame:
    """Build summary.csv: the factors, the run count, each quantity's mean and SD, and then their errors."""
    analysis = results.analysis
    runs = analysis.usable_runs
    columns = [
        *(quantity.column for quantity in _list_quantities(results)),
        *(measure.column for measure in results.other_measures),
        *(target.column for target in results.derived_targets),
        *results.domain_columns.values(),
    ]
    groups = runs.groupby("configuration", sort=False)
    statistics = {"runs": groups.size()}
    for column in columns:
        if has_values(runs, column):
            statistics[f"{column}_mean"] = groups[analysis.get_mean_column(column)].mean()
            statistics[f"{column}_sd"] = groups[column].std()
    if analysis.configuration_stderrs.notna().any():
        statistics[analysis.measure.stderr_column] = analysis.configuration_stderrs
    statistics |= tabulate_errors(results.predictions.configuration_estimates)
    levels = analysis.configuration_levels
    table = pd.concat([levels, pd.DataFrame(statistics, levels.index)], axis=1)
    return table.assign(configuration_id=table.index).reset_index(drop=True)


def build_correlation_table(analysis: Analysis) -> pd.DataFrame:
    """Build correlations.csv: a row for each coefficient and target, over configurations."""
    rows = []
    for row in analysis.correlation_rows:
        for target_column, correlation in row.over_configurations.items():
            if correlation is not None:
                keys = [row.method, " and ".join(row.fixed_factors), target_column]
                rows.append([*keys, correlation.value, correlation.low, correlation.high, correlation.count])
    columns = ["method", "held_fixed", "accuracy", "value", "low", "high", "configurations"]
    return pd.DataFrame(rows, columns=columns)


def build_measure_correlation_table(results: Results) -> pd.DataFrame:
    """Build measure_correlations.csv: the correlation table of every measure, after a column `measure`."""
    tables = {
        analysis.measure.column: build_correlation_table(analysis)
        for analysis in (results.analysis, *results.other_analyses)
    }
    return pd.concat(tables, names=["measure"]).reset_index("measure")


def build_ranking_table(results: Results) -> pd.DataFrame | None:
    """Build ranking.csv, or return None if no measure can be correlated with any target."""
    table = tabulate_scores({ranking.target.column: ranking.scores for ranking in results.rankings})
    return None if table.empty else table


def tabulate_scores(scores_by_target: Mapping[str, Mapping[str, MeasureScore]]) -> pd.DataFrame:
    """Return a row for each target and measure."""
    return pd.DataFrame(
        {"target": target} | _flatten_score(score)
        for target, scores in scores_by_target.items()
        for score in scores.values()
    )


def _flatten_score(score: MeasureScore) -> dict[str, Any]:
    cells: dict[str, Any] = {"measure": score.measure, "configurations": score.pearson.count}
    for names, suffixes in (
        (("pearson", "spearman", "kendall", "with_train_loss_fixed"), ("low", "high")),
        (("granulated_kendall", "mutual_information"), ("baseline_mean", "baseline_high")),
    ):
        for name in names:
            statistic = getattr(score, name)
            cells[name] = getattr(statistic, "value", math.nan)
            cells |= {f"{name}_{suffix}": getattr(statistic, suffix, math.nan) for suffix in suffixes}
    return cells | {
        "leave_one_out_low": score.leave_one_out[0],
        "leave_one_out_high": score.leave_one_out[1],
        "most_influential": score.most_influential,
        "regret": math.nan if score.regret is None else score.regret,
        "p_value": score.p_value,
        "adjusted_p_value": score.adjusted_p_value,
        "is_predictor": score.is_predictor,
    }


def format_summary_table(results: Results) -> TextTable:
    """Format the main columns of the summary, with "mean ± SD (standard error)" in each cell."""
    analysis = results.analysis
    table = build_summary_table(results)
    factor_count = len(analysis.configuration_levels.columns)
    leading_count = factor_count + 1  # the factors and the run count
    names = [str(name).replace("_", " ") for name in table.columns[:leading_count]]
    headings = [name[:1].upper() + name[1:] for name in names]
    columns = [table.iloc[:, index].astype(str) for index in range(leading_count)]

    redundant_columns = _find_redundant_balanced_accuracies(analysis.usable_runs)
    has_stderr = False
    for quantity in _list_quantities(results):
        column = quantity.column
        if f"{column}_mean" not in table or column in redundant_columns:
            continue
        statistics = table.iloc[:, leading_count:].reindex(
            columns=[f"{column}_mean", f"{column}_sd", get_stderr_column(column)]
        )
        has_stderr |= get_stderr_column(column) in table
        values = quantity.scale * statistics.to_numpy(float)
        format_spec = quantity.format_spec or _choose_format_spec(values[:, 0])
        headings.append(quantity.heading)
        columns.append([_format_cell(mean, sd, stderr, format_spec) for mean, sd, stderr in values])
    return TextTable(
        headings,
        [list(row) for row in zip(*columns, strict=True)],
        factor_count,
        repeats="seeds and folds" if analysis.is_pooled else "seeds",
        stderr_note=_STDERR_NOTE if has_stderr else "",
    )


def list_log_losses(results: Results) -> list[Quantity]:
    if results.record is None:
        return []
    if has_values(results.table, OOD_LOG_LOSS):
        headings = {ID_LOG_LOSS: "ID log loss", OOD_LOG_LOSS: "OOD log loss"}
    else:
        headings = {ID_LOG_LOSS: "Log loss"}
    return [
        Quantity(column, heading, format_spec=".2f")
        for column, heading in headings.items()
        if has_values(results.table, column)
    ]


def _list_quantities(results: Results) -> list[Quantity]:
    analysis = results.analysis
    quantities = [Quantity(analysis.measure.column, analysis.measure.heading)]
    for target in analysis.targets:
        format_spec = ".1f" if target.is_fraction else None
        quantities.append(Quantity(target.column, target.add_unit(target.heading), target.scale, format_spec))
    if results.record is None:
        return quantities
    if results.metric.is_accuracy:
        quantities += [
            Quantity(BALANCED_ACCURACIES[target.column], f"{target.heading}, balanced (%)", 100, ".1f")
            for target in analysis.targets
        ]
    return [
        *quantities,
        *list_log_losses(results),
        Quantity("seconds_per_epoch", "Epoch (s)"),
        Quantity("peak_memory_mb", "Memory (MB)", format_spec=".0f"),
    ]


def _find_redundant_balanced_accuracies(runs: pd.DataFrame) -> set[str]:
    return {
        balanced_column
        for column, balanced_column in BALANCED_ACCURACIES.items()
        if {column, balanced_column} <= set(runs)
        and np.allclose(runs[balanced_column], runs[column], atol=_MIN_BALANCED_DIFFERENCE)
    }


def _choose_format_spec(means: np.ndarray) -> str:
    """Choose one number of decimals for a whole column, so that its ± signs line up."""
    smallest = min((abs(mean) for mean in means if mean and math.isfinite(mean)), default=1)
    decimal_count = max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(smallest)))
    return f".{decimal_count}f" if decimal_count <= _MAX_DECIMAL_COUNT else f".{_SIGNIFICANT_DIGITS - 1}e"


def _format_cell(mean: float, sd: float, stderr: float, format_spec: str) -> str:
    if not math.isfinite(mean):
        return "–"
    text = format(mean, format_spec)
    if math.isfinite(sd):
        text += f" ± {sd:{format_spec}}"
    if math.isfinite(stderr):
        text += f" ({stderr:{format_spec}})"
    return text
