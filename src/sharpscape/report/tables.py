"""Everything that a report is made from, and its construction from a study's records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from sharpscape.core.errors import InputError
from sharpscape.report import run_table
from sharpscape.report.analysis import Analysis
from sharpscape.report.known_columns import (
    VALID_ACCURACY,
    describe_measure_column,
    is_standard_rival,
    list_training_rivals,
)
from sharpscape.report.predictions import PredictionSummary, summarize_predictions
from sharpscape.report.ranking import Ranking, build_rankings
from sharpscape.report.sharpness import (
    build_sharpness_columns,
    describe_primary_sharpness,
    find_batch_norm_pair,
)
from sharpscape.report.variables import (
    DOMAIN_LEAD,
    MeasureColumn,
    Metric,
    Target,
    find_derived_targets,
    find_test_targets,
    has_values,
)
from sharpscape.results.data_description import get_example_noun
from sharpscape.results.schema import RunRecord, StudyRecord
from sharpscape.storage.serialization import Record, to_json_value


@dataclass(frozen=True)
class Results:
    """The runs of a study or of an external table, with their statistics.

    Attributes:
        title: The title of the page.
        analysis: That of the primary measure, which decides the order of runs and which of them are usable.
        unseen_domains: The domains that OOD accuracy averages.
        other_measures: The remaining measures in `table`.
        derived_targets: Those that are computed from the targets of `analysis`.
        domain_columns: The column of the metric on each domain.
        metric: What the runs are scored by.
        record: The study, or None for an external table.
        study_directory: The directory that the paths in `record` are relative to.
        predictions: What the study's files of predictions show.
    """

    title: str
    analysis: Analysis
    unseen_domains: Sequence[str]
    other_measures: Sequence[MeasureColumn] = ()
    derived_targets: Sequence[Target] = ()
    domain_columns: Mapping[str, str] = field(default_factory=dict)
    metric: Metric = field(default_factory=Metric)
    record: StudyRecord | None = None
    study_directory: Path = Path()
    predictions: PredictionSummary = field(default_factory=PredictionSummary)

    @classmethod
    def read(cls, study_directory: Path) -> Results:
        """Read a finished study. Raises `InputError` if the directory holds none."""
        return cls.from_record(StudyRecord.read(study_directory), study_directory)

    @classmethod
    def from_record(cls, record: StudyRecord, study_directory: Path) -> Results:
        if not record.runs:
            raise InputError(f"the study in {study_directory} has no finished run to report")
        record = run_table.rename_conflicting_measures(record)
        metric = Metric.from_summary(record.data.metric)
        factors = run_table.build_factor_table(record)
        table = run_table.build_run_table(record)
        primary_measure, *other_measures = _list_measures(record, table, metric)
        analysis = Analysis(
            table,
            factors.drop(columns=run_table.list_repeat_factors(record), errors="ignore"),
            primary_measure,
            find_test_targets(table, metric, get_example_noun(record)),
        )
        configurations = analysis.measured_runs["configuration"]
        predictions = summarize_predictions(record, study_directory, configurations)
        if record.folds:
            table = run_table.add_pooled_columns(table, record, configurations)
        table = run_table.add_derived_columns(table, record, configurations.index)
        table = run_table.insert_factors(run_table.add_accuracy_errors(table, predictions), factors)
        domains = dict.fromkeys(domain for run in record.runs for domain in run_table.get_domain_metrics(run))
        return cls(
            title=record.title,
            analysis=replace(analysis, table=table, is_pooled=bool(record.folds)),
            unseen_domains=record.data.unseen_domains,
            other_measures=other_measures,
            derived_targets=find_derived_targets(table, metric),
            domain_columns={domain: metric.get_domain_column(domain) for domain in domains},
            metric=metric,
            record=record,
            study_directory=study_directory,
            predictions=predictions,
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each run, in the order of `run_records`."""
        return self.analysis.table

    @property
    def run_records(self) -> Sequence[RunRecord]:
        return self.record.runs if self.record else ()

    @cached_property
    def rankings(self) -> list[Ranking]:
        """A ranking for each target. The first is the main one: OOD if there are unseen domains."""
        targets = [*reversed(self.analysis.targets), *self.derived_targets]
        if self.largest_domain:
            label = f"lead of {self.largest_domain} over the unseen domains"
            lead = self.metric.create_target(DOMAIN_LEAD, f"Lead of {self.largest_domain}", label)
            targets.append(replace(lead, is_higher_better=None))
        return build_rankings(self.analysis, self.other_measures, targets) if self.analysis.targets else []

    @cached_property
    def other_analyses(self) -> list[Analysis]:
        """An analysis of each other measure, on the runs that are usable for the primary one."""
        return [
            replace(self.analysis, table=self.analysis.usable_runs, measure=measure)
            for measure in self.other_measures
        ]

    @property
    def requested_analyses(self) -> list[Analysis]:
        """`other_analyses` without the rivals that a study has by default."""
        return [
            analysis
            for analysis in self.other_analyses
            if self.record is None or not is_standard_rival(analysis.measure, self.metric)
        ]

    @cached_property
    def batch_norm_analyses(self) -> tuple[Analysis, Analysis] | None:
        """Sharpness with running statistics and with batch statistics, if the study has both."""
        analyses = {analysis.measure.column: analysis for analysis in (self.analysis, *self.other_analyses)}
        columns = find_batch_norm_pair(self.record.primary_settings, list(analyses)) if self.record else None
        return (analyses[columns[0]], analyses[columns[1]]) if columns else None

    @property
    def example_noun(self) -> str:
        return get_example_noun(self.record)

    @property
    def largest_domain(self) -> str | None:
        """The domain of the column `lead`, if `table` has that column."""
        return run_table.find_largest_domain(self.record.data) if self.record else None

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row for each run and group of examples, if the study measured by group."""
        rows = []
        for row_index, run in enumerate(self.run_records):
            summary = run.sharpness
            if summary is None:
                continue
            for group, group_summary in summary.groups.items():
                keys = {"run": run.run_id, "name": self.table["name"][row_index], "group": group}
                rows.append(keys | build_sharpness_columns(group_summary))
        return pd.DataFrame(rows)

    @cached_property
    def accuracy_by_field(self) -> dict[str, pd.DataFrame]:
        """For each metadata field, such as domain or class, a table of runs against the field's values."""
        by_domain = self.table[list(self.domain_columns.values())]
        tables = {"domain": by_domain.set_axis(list(self.domain_columns), axis=1)}
        for name in dict.fromkeys(name for run in self.run_records for name in run.accuracy):
            if name not in tables:
                rows = {
                    row_index: run.accuracy[name]
                    for row_index, run in enumerate(self.run_records)
                    if name in run.accuracy
                }
                tables[name] = pd.DataFrame.from_dict(rows, "index")
        return tables

    @property
    def landscape_paths(self) -> dict[int, Path]:
        """By row index, for the runs that have a landscape."""
        return {
            row_index: self.study_directory / run.landscape_path
            for row_index, run in enumerate(self.run_records)
            if run.landscape_path
        }

    @property
    def over_epochs(self) -> dict[int, Sequence[tuple[int, float]]]:
        """By row index, the (epoch, value) pairs of the primary measure, for the runs that have them."""
        return {
            row_index: run.over_epochs for row_index, run in enumerate(self.run_records) if run.over_epochs
        }

    def to_dict(self) -> Record:
        """Return the statistics and the runs as `--json` prints them."""
        runs = self.table.astype(object).where(self.table.notna(), None).to_dict("records")
        record = self.analysis.to_dict() | {
            "rankings": [ranking.to_dict() for ranking in self.rankings],
            "runs": to_json_value(runs),
        }
        if self.other_analyses:
            record["measures"] = {
                analysis.measure.column: analysis.to_dict() for analysis in self.other_analyses
            }
        return record


def _list_measures(study: StudyRecord, table: pd.DataFrame, metric: Metric) -> list[MeasureColumn]:
    """List the measures that have a value in `table`. The first is the primary measure."""
    labels = {
        column: measurement.label or column.replace("_", " ")  # release 0.1.0 stored no label
        for run in study.runs
        for column, measurement in run.measures.items()
    }
    measures = [describe_measure_column(column, labels[column]) for column in table if column in labels]
    measures = [
        measure
        for measure in measures + list_training_rivals(metric, has_values(table, VALID_ACCURACY))
        if has_values(table, measure.column)
    ]
    measures.sort(key=lambda measure: is_standard_rival(measure, metric))
    has_requested_measure = measures and not is_standard_rival(measures[0], metric)
    if has_requested_measure and all(run.sharpness is None for run in study.runs):
        return measures
    return [describe_primary_sharpness(study.primary_settings), *measures]
