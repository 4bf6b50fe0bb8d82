"""Results from the parsed columns of an external table."""

import math
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from sharpscape.core.errors import InputError
from sharpscape.report.analysis import Analysis
from sharpscape.report.known_columns import describe_measure_column, describe_target_column
from sharpscape.report.robustness import ProbitLine
from sharpscape.report.run_table import CONFIGURATION_ID_LENGTH
from sharpscape.report.sharpness import SHARPNESS
from sharpscape.report.table_columns import ColumnIndices
from sharpscape.report.tables import Results
from sharpscape.report.variables import (
    EFFECTIVE_ROBUSTNESS,
    FIGURE_NAME,
    ID_ACCURACY,
    OOD_ACCURACY,
    MeasureColumn,
    Metric,
    Target,
    find_derived_targets,
    find_test_targets,
    get_pooled_column,
)
from sharpscape.results.data_description import DEFAULT_EXAMPLE_NOUN
from sharpscape.results.run_labels import build_run_names
from sharpscape.storage.csv_reading import normalize_heading
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record


def build_table_results(
    title: str, indices: ColumnIndices, values: pd.DataFrame, factors: Mapping[int, Record], row_noun: str
) -> Results:
    """Build the results of a table.

    Args:
        title: The table's name.
        indices: The roles of its columns.
        values: The columns `indices.numeric`, by their index. The row labels are those of `factors`.
        factors: The settings of each row, by its number.
        row_noun: What precedes that number in the name of a run.

    Raises:
        InputError: A column has no value, an accuracy is invalid, or a measure has a reserved name.
    """
    header = indices.header
    named_indices = indices.measures | indices.target
    for index in named_indices.values():
        if values[index].isna().all():
            raise InputError(f"no row of {title} has a value in {header[index]!r}; leave that column out")
    names = build_run_names(list(factors.values())) if indices.factors else [""] * len(factors)
    columns = {
        "name": [f"{name} ({row_noun} {row})".lstrip() for name, row in zip(names, factors, strict=True)],
        FIGURE_NAME: [name or f"{row_noun} {row}" for name, row in zip(names, factors, strict=True)],
        # Without factors, each row is its own configuration.
        "configuration": [
            compute_fingerprint(settings or row)[:CONFIGURATION_ID_LENGTH]
            for row, settings in factors.items()
        ],
    }
    domain_columns = {
        header[index]: Metric().get_domain_column(header[index]) for index in indices.id + indices.ood
    }
    if domain_columns:
        columns |= _build_accuracy_columns(indices, values, row_noun)
    for column in named_indices:
        if column in columns:
            raise InputError(f"the report uses the name {column!r} itself; rename that column of {title}")

    primary_measure, *other_measures = (_describe_measure(column, indices) for column in indices.measures)
    table = pd.DataFrame(columns, values.index).assign(
        **{column: values[index] for column, index in (named_indices | indices.companions).items()}
    )
    for index in indices.sd:
        if (values[index] < 0).any():
            raise InputError(f"{header[index]} is not a standard deviation: it has a negative value")
        table[primary_measure.plane_sd_column] = values[index]
        table[primary_measure.stderr_column] = values[index] / math.sqrt(indices.plane_count)

    targets = _describe_targets(indices, table)
    if not targets:
        headings = ", ".join(domain_columns)
        raise InputError(f"no row of {title} has a value in all of {headings}; check --id and --ood")
    factor_table = pd.DataFrame(list(factors.values()), index=table.index, dtype=object)
    is_pooled = any(get_pooled_column(column) in indices.companions for column in indices.target)
    return Results(
        title,
        Analysis(table, factor_table, primary_measure, targets, is_pooled),
        unseen_domains=[header[index] for index in indices.ood],
        other_measures=other_measures,
        derived_targets=find_derived_targets(table[list(columns)], Metric()),
        domain_columns=domain_columns,
    )


def _describe_measure(column: str, indices: ColumnIndices) -> MeasureColumn:
    key = normalize_heading(column)
    measure = SHARPNESS if key == SHARPNESS.column else describe_measure_column(key, column)
    is_higher_better = indices.directions.get(indices.measures[column], measure.is_higher_better)
    return replace(measure, column=column, is_higher_better=is_higher_better)


def _describe_targets(indices: ColumnIndices, table: pd.DataFrame) -> tuple[Target, ...]:
    if not indices.target:
        return find_test_targets(table, Metric(), DEFAULT_EXAMPLE_NOUN)
    ((column, index),) = indices.target.items()
    target = describe_target_column(column)
    component_keys = set()
    if target.component:  # a study with its own metric has id_NAME and train_NAME
        keys = map(normalize_heading, indices.header)
        metric_keys = [key.removeprefix("id_") for key in keys if key.startswith("id_")]
        component_keys = {target.component, *(f"train_{key}" for key in metric_keys)}
    component = next((name for name in indices.measures if normalize_heading(name) in component_keys), None)
    is_higher_better = indices.directions.get(index, target.is_higher_better)
    return (replace(target, is_higher_better=is_higher_better, component=component),)


def _build_accuracy_columns(
    indices: ColumnIndices, values: pd.DataFrame, row_noun: str
) -> dict[str, pd.Series]:
    fractions = pd.DataFrame(
        {
            index: _convert_to_fractions(values[index], indices.header[index], row_noun)
            for index in indices.id + indices.ood
        }
    )
    id_accuracy = fractions[indices.id].mean(axis=1, skipna=False)
    ood_accuracy = fractions[indices.ood].mean(axis=1, skipna=False)
    columns = {ID_ACCURACY: id_accuracy, OOD_ACCURACY: ood_accuracy}
    line = ProbitLine.fit(id_accuracy, ood_accuracy, id_count=None, ood_count=None)
    if line is not None:
        columns[EFFECTIVE_ROBUSTNESS] = line.compute_robustness(id_accuracy, ood_accuracy)
    return columns | {
        Metric().get_domain_column(indices.header[index]): fractions[index] for index in fractions
    }


def _convert_to_fractions(accuracies: pd.Series, heading: str, row_noun: str) -> pd.Series:
    """Convert a column of accuracies, which is in percent if any of them exceeds 1."""
    if accuracies.max() > 1:
        if accuracies.between(0, 1, "right").any():
            location = f"{row_noun} {accuracies.idxmax()}"
            raise InputError(f"{heading} mixes fractions with percentages, as in {location}; use one")
        accuracies = accuracies / 100
    if not accuracies.dropna().between(0, 1).all():
        raise InputError(f"{heading} is not an accuracy: it must be a fraction or a percentage")
    return accuracies
