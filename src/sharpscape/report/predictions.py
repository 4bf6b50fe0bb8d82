"""What the runs' files of predictions add to a report: accuracy intervals and confusion matrices."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sharpscape.report.accuracy_intervals import AccuracyEstimate, estimate_accuracy
from sharpscape.report.folds import (
    compute_run_weights,
    get_fold_name,
    get_run_data,
    has_all_folds,
    is_in_test_set,
)
from sharpscape.report.variables import ID_ACCURACY, OOD_ACCURACY, get_interval_columns, get_stderr_column
from sharpscape.results.schema import RunRecord, StudyRecord
from sharpscape.storage.csv_writing import unescape_cell
from sharpscape.storage.hashing import compute_file_sha256

logger = logging.getLogger(__name__)

_COLUMNS = ("label", "predicted", "domain", "group")
_IS_UNSEEN_BY_COLUMN = {ID_ACCURACY: False, OOD_ACCURACY: True}


class _Predictions(NamedTuple):
    """An entry for each prediction."""

    is_correct: np.ndarray
    domains: np.ndarray
    groups: np.ndarray
    weights: np.ndarray


@dataclass
class PredictionSummary:
    """Each dictionary is by the column of an accuracy.

    Attributes:
        run_estimates: By row index.
        configuration_estimates: Of the accuracy over all seeds and folds, by configuration.
        confusion_counts: Over all runs, by (label, predicted class).
        has_groups: Whether a file names groups. Otherwise each example is its own group.
        unreadable_count: The number of runs whose file is missing or has been modified.
    """

    run_estimates: dict[str, dict[int, AccuracyEstimate]] = field(default_factory=dict)
    configuration_estimates: dict[str, dict[str, AccuracyEstimate]] = field(default_factory=dict)
    confusion_counts: dict[str, Counter[tuple[str, str]]] = field(default_factory=dict)
    has_groups: bool = False
    unreadable_count: int = 0


def summarize_predictions(
    study: StudyRecord, study_directory: Path, configurations: pd.Series
) -> PredictionSummary:
    """Read the predictions of the runs in the index of `configurations`, one configuration at a time."""
    summary = PredictionSummary()
    for configuration, rows in configurations.groupby(configurations, sort=False):
        runs = [study.runs[row_index] for row_index in rows.index]
        parts: dict[str, list[_Predictions]] = {column: [] for column in _IS_UNSEEN_BY_COLUMN}
        has_all_files = has_all_folds(study, runs)
        for row_index, run, weight in zip(rows.index, runs, compute_run_weights(study, runs), strict=True):
            table = _read_predictions(run, study_directory, summary)
            if table is None:
                has_all_files = False
                continue
            for column, predictions in _add_run(study, run, row_index, table, summary).items():
                parts[column].append(predictions._replace(weights=weight * predictions.weights))
        for column, column_parts in parts.items():
            estimate = _estimate_together(column_parts) if has_all_files else None
            if estimate is not None:
                summary.configuration_estimates.setdefault(column, {})[str(configuration)] = estimate
    return summary


def tabulate_errors[K](estimates: Mapping[str, Mapping[K, AccuracyEstimate]]) -> dict[str, pd.Series]:
    """Return the columns of each accuracy's standard error and interval."""
    columns = {}
    for column, rows in estimates.items():
        errors = pd.DataFrame(rows.values(), list(rows))[["stderr", "low", "high"]]
        names = [get_stderr_column(column), *get_interval_columns(column)]
        columns.update(errors.set_axis(names, axis=1).items())
    return columns


def _read_predictions(
    run: RunRecord, study_directory: Path, summary: PredictionSummary
) -> pd.DataFrame | None:
    """Return None unless the run has an intact file with labels and predicted classes."""
    if run.predictions_path is None:
        return None
    path = study_directory / run.predictions_path
    try:
        if run.predictions_digest not in (None, compute_file_sha256(path)):
            raise ValueError("its checksum differs")
        table = pd.read_csv(path, usecols=lambda name: name in _COLUMNS, dtype=object, na_filter=False)
    except (OSError, ValueError) as error:
        logger.debug("Cannot read %s: %s", path, error)
        summary.unreadable_count += 1
        return None
    return table if {"label", "predicted"} <= set(table) else None


def _add_run(
    study: StudyRecord, run: RunRecord, row_index: int, table: pd.DataFrame, summary: PredictionSummary
) -> dict[str, _Predictions]:
    """Add one run to `summary`, and return its predictions by the column of their accuracy."""
    labels = table["label"].to_numpy()
    predicted = table["predicted"].to_numpy()
    domains = table["domain"].to_numpy() if "domain" in table else np.full(len(table), "", object)
    groups = _find_groups(table, get_fold_name(study, run))
    summary.has_groups |= "group" in table and bool(table["group"].ne("").any())
    domain_codes, domain_names = pd.factorize(domains)
    data = get_run_data(study, run)
    predictions = {}
    for column, is_unseen in _IS_UNSEEN_BY_COLUMN.items():
        is_domain_selected = [
            is_in_test_set(data, unescape_cell(name), is_unseen) if name else not is_unseen
            for name in domain_names
        ]
        mask = np.array(is_domain_selected, bool)[domain_codes]
        if not mask.any():
            continue
        counts = summary.confusion_counts.setdefault(column, Counter())
        counts.update(zip(labels[mask], predicted[mask], strict=True))
        if study.data.metric is None:
            is_correct = labels[mask] == predicted[mask]
            predictions[column] = _Predictions(is_correct, domains[mask], groups[mask], np.ones(mask.sum()))
            estimate = estimate_accuracy(*predictions[column])
            if estimate is not None:
                summary.run_estimates.setdefault(column, {})[row_index] = estimate
    return predictions


def _find_groups(table: pd.DataFrame, fold_name: str | None) -> np.ndarray:
    """Return each row's group. A row without one is its own group, in every run of its fold."""
    groups = table["group"].to_numpy(copy=True) if "group" in table else np.full(len(table), "", object)
    ungrouped_indices = np.flatnonzero(groups == "")
    groups[ungrouped_indices] = [f"row {index} of fold {fold_name}" for index in ungrouped_indices.tolist()]
    return groups


def _estimate_together(parts: Sequence[_Predictions]) -> AccuracyEstimate | None:
    if not parts:
        return None
    return estimate_accuracy(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
