"""A study's records as the table of results.csv."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import pandas as pd

from sharpscape.report.folds import DomainValues, has_all_folds, is_in_test_set, pool_domains, pool_test_set
from sharpscape.report.predictions import PredictionSummary, tabulate_errors
from sharpscape.report.robustness import ProbitLine
from sharpscape.report.sharpness import build_plane_sd_column, build_sharpness_columns
from sharpscape.report.variables import (
    BALANCED_ACCURACIES,
    DOMAIN_LEAD,
    EFFECTIVE_ROBUSTNESS,
    GENERALIZATION_GAP,
    ID_ACCURACY,
    ID_LOG_LOSS,
    OOD_ACCURACY,
    OOD_LOG_LOSS,
    TRAIN_LOSS,
    Metric,
    get_pooled_column,
    get_stderr_column,
)
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.run_labels import TUNED, build_run_names
from sharpscape.results.schema import FOLD_FACTOR, RunRecord, StudyRecord
from sharpscape.storage.hashing import compute_fingerprint

CONFIGURATION_ID_LENGTH = 8  # hexadecimal digits
LEADING_COLUMNS = ("run", "name", "configuration")  # of results.csv, before the factors
DEFAULT_LEVEL = "default"  # of a setting that a run omits, since it has its default or no effect


def rename_conflicting_measures(study: StudyRecord) -> StudyRecord:
    """Prefix "measure_" to each column of a measure whose name results.csv uses for something else."""
    reserved_names = {DOMAIN_LEAD, GENERALIZATION_GAP, EFFECTIVE_ROBUSTNESS}
    for run in study.runs:
        reserved_names.update(_build_row(study, replace(run, measures={}), name=""))
    runs = []
    for run in study.runs:
        measures = {
            f"measure_{column}" if column in reserved_names else column: measurement
            for column, measurement in run.measures.items()
        }
        runs.append(replace(run, measures=measures))
    return replace(study, runs=tuple(runs))


def list_repeat_factors(study: StudyRecord) -> list[str]:
    """List the factors in which the runs of one configuration differ."""
    return ["seed", FOLD_FACTOR] if study.folds else ["seed"]


def build_factor_table(study: StudyRecord) -> pd.DataFrame:
    """Return a row of settings for each run, in which an omitted setting has its default."""
    defaults = {
        name: 0 if name in study.augmentations else DEFAULT_LEVEL
        for run in study.runs
        for name in run.factors
    }
    return pd.DataFrame([defaults | run.factors for run in study.runs], dtype=object)


def build_run_table(study: StudyRecord) -> pd.DataFrame:
    """Build the columns that each run determines alone."""
    names = build_run_names([run.factors for run in study.runs])
    table = pd.DataFrame([_build_row(study, run, name) for run, name in zip(study.runs, names, strict=True)])
    return table.astype({"best_epoch": "Int64", "planes": "Int64", "parameters": "Int64"})


def add_pooled_columns(table: pd.DataFrame, study: StudyRecord, configurations: pd.Series) -> pd.DataFrame:
    """Add each configuration's test results over all folds. They are empty if it lacks a fold.

    `configurations` has the configuration of each run that has results, by row index.
    """
    rows = {}
    for configuration, members in configurations.groupby(configurations):
        runs = [study.runs[row_index] for row_index in members.index]
        if has_all_folds(study, runs):
            rows[configuration] = _pool_runs(study, runs)
    metric = Metric.from_summary(study.data.metric)
    pooled = pd.DataFrame.from_dict(rows, "index", float).dropna(axis=1, how="all")
    columns = dict.fromkeys([metric.id_column, metric.ood_column, *pooled])
    pooled = pooled.reindex(index=table["configuration"], columns=list(columns)).set_axis(table.index)
    return pd.concat([table, pooled.astype(float).rename(columns=get_pooled_column)], axis=1)


def add_derived_columns(table: pd.DataFrame, study: StudyRecord, row_indices: pd.Index) -> pd.DataFrame:
    """Add the lead, the generalization gap and effective robustness, whose line fits the given rows."""
    metric = Metric.from_summary(study.data.metric)
    largest_domain = find_largest_domain(study.data)
    column_namers: list[Callable[[str], str]] = [str, get_pooled_column] if study.folds else [str]
    line = None
    if metric.is_accuracy:
        accuracies = table.loc[row_indices, [column_namers[-1](ID_ACCURACY), column_namers[-1](OOD_ACCURACY)]]
        counts = [sum(list_test_sizes(study.data, is_unseen)) for is_unseen in (False, True)]
        line = ProbitLine.fit(accuracies.iloc[:, 0], accuracies.iloc[:, 1], *counts)
    columns = {}
    for get_column in column_namers:
        id_values = table[get_column(metric.id_column)]
        ood_values = table[get_column(metric.ood_column)]
        if largest_domain:
            domain_values = table.get(get_column(metric.get_domain_column(largest_domain)), math.nan)
            columns[get_column(DOMAIN_LEAD)] = -metric.compute_advantage(ood_values, domain_values)
        gap = metric.compute_advantage(table[metric.train_column], id_values)
        columns[get_column(GENERALIZATION_GAP)] = gap
        if line is not None:
            columns[get_column(EFFECTIVE_ROBUSTNESS)] = line.compute_robustness(id_values, ood_values)
    return table.assign(**columns)


def add_accuracy_errors(table: pd.DataFrame, predictions: PredictionSummary) -> pd.DataFrame:
    return table.assign(**tabulate_errors(predictions.run_estimates))


def insert_factors(table: pd.DataFrame, factors: pd.DataFrame) -> pd.DataFrame:
    factor_columns = factors.rename(columns=lambda name: f"option_{name}" if name in table else name)
    leading_columns = list(LEADING_COLUMNS)
    return pd.concat([table[leading_columns], factor_columns, table.drop(columns=leading_columns)], axis=1)


def get_domain_metrics(run: RunRecord) -> DomainValues:
    return run.accuracy.get("domain", {})


def find_largest_domain(data: DataSummary) -> str | None:
    """Return the one domain with the most training examples, if it can be compared with unseen domains."""
    max_size = max(data.train_domain_sizes.values(), default=0)
    largest = [domain for domain, size in data.train_domain_sizes.items() if size == max_size]
    if len(largest) == 1 and data.unseen_domains and largest[0] in data.test_domain_sizes:
        return largest[0]
    return None


def list_test_sizes(data: DataSummary, is_unseen: bool) -> list[int]:
    """List the number of test examples in each OOD or ID domain."""
    if not data.test_domain_sizes:
        return [] if is_unseen else [data.split_sizes["test"]]
    return [
        size for domain, size in data.test_domain_sizes.items() if is_in_test_set(data, domain, is_unseen)
    ]


def _pool_runs(study: StudyRecord, runs: Sequence[RunRecord]) -> dict[str, float]:
    metric = Metric.from_summary(study.data.metric)
    sources: list[tuple[Callable[[RunRecord], DomainValues], str, str]] = [
        (get_domain_metrics, metric.id_column, metric.ood_column),
        (
            lambda run: run.balanced_accuracy,
            BALANCED_ACCURACIES[ID_ACCURACY],
            BALANCED_ACCURACIES[OOD_ACCURACY],
        ),
        (lambda run: run.log_loss, ID_LOG_LOSS, OOD_LOG_LOSS),
    ]
    cells = {}
    for get_values, id_column, ood_column in sources:
        cells[id_column] = pool_test_set(study, runs, get_values, is_unseen=False)
        cells[ood_column] = pool_test_set(study, runs, get_values, is_unseen=True)
    domain_values = pool_domains(study, runs, get_domain_metrics)
    return cells | {metric.get_domain_column(domain): value for domain, value in domain_values.items()}


def _build_row(study: StudyRecord, run: RunRecord, name: str) -> dict[str, Any]:
    metric = Metric.from_summary(study.data.metric)
    settings = run.factors | dict.fromkeys(list_repeat_factors(study))
    return {
        "run": run.run_id,
        "name": name,
        "configuration": compute_fingerprint(settings)[:CONFIGURATION_ID_LENGTH],
        "status": run.status,
        **build_sharpness_columns(run.sharpness),
        **build_plane_sd_column(run),
        **_build_measure_columns(run),
        **_build_metric_columns(study, run, metric),
        **{metric.get_domain_column(domain): value for domain, value in get_domain_metrics(run).items()},
        "best_epoch": run.best_epoch,
        "diagnosis": run.diagnosis.state if run.diagnosis else None,
        **_build_tuned_columns(run),
        "parameters": run.parameter_count,
        "predictions": run.predictions_path,
        "cause": run.cause,
    }


def _build_measure_columns(run: RunRecord) -> dict[str, float]:
    cells = {}
    for column, measurement in run.measures.items():
        cells[column] = math.nan if measurement.value is None else measurement.value
        if measurement.stderr is not None:
            cells[get_stderr_column(column)] = measurement.stderr
    return cells


def _build_metric_columns(study: StudyRecord, run: RunRecord, metric: Metric) -> dict[str, float]:
    epoch = run.selected_epoch
    metrics = {metric.id_column: run.id_accuracy, metric.ood_column: run.ood_accuracy}
    if metric.is_accuracy:
        metrics[BALANCED_ACCURACIES[ID_ACCURACY]] = run.id_balanced_accuracy
        metrics[BALANCED_ACCURACIES[OOD_ACCURACY]] = run.ood_balanced_accuracy
    if run.log_loss:
        metrics[ID_LOG_LOSS] = pool_test_set(study, [run], lambda run: run.log_loss, is_unseen=False)
        metrics[OOD_LOG_LOSS] = pool_test_set(study, [run], lambda run: run.log_loss, is_unseen=True)
    metrics |= {
        TRAIN_LOSS: run.train_loss,
        metric.train_column: run.train_accuracy,
        "valid_loss": epoch.valid_loss if epoch else None,
        "valid_accuracy": epoch.valid_accuracy if epoch else None,
        "valid_balanced_accuracy": epoch.valid_balanced_accuracy if epoch else None,
        "seconds_per_epoch": median(epoch.seconds for epoch in run.history) if run.history else None,
        "peak_memory_mb": None if run.peak_memory_bytes is None else run.peak_memory_bytes / 1e6,
    }
    return {column: math.nan if value is None else float(value) for column, value in metrics.items()}


def _build_tuned_columns(run: RunRecord) -> dict[str, Any]:
    if not run.recipe:
        return {}
    return {
        f"tuned_{setting}": run.recipe[setting] for setting, value in run.factors.items() if value == TUNED
    }
