"""`analyze`: the statistics of a report, for any table."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from sharpscape.core.errors import InputError
from sharpscape.core.validation import validate_value
from sharpscape.report.differences import RivalComparison
from sharpscape.report.external_table import read_external_table
from sharpscape.report.ranking import MeasureScore
from sharpscape.report.run_table import DEFAULT_LEVEL
from sharpscape.report.summary import tabulate_scores
from sharpscape.report.table_columns import ColumnIndices, TableColumns
from sharpscape.report.table_results import build_table_results
from sharpscape.report.tables import Results
from sharpscape.report.verdict import build_verdict
from sharpscape.report.verdict_warnings import list_warnings
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys

_DATA_FRAME_TITLE = "the table"


@declare_keys("target", "scores", "rival_comparison", "random_regret", "verdict", "warnings")
@dataclass(frozen=True)
class TableAnalysis(Result):
    """How well some measures predict a target. See the manual's page "Statistics".

    Attributes:
        target: The target's column.
        scores: By the measure's column, with the largest |r| first. A measure that is constant, or known for
            fewer than four configurations, has none.
        rival_comparison: The first measure's |r| minus that of the best rival; None without a rival.
        random_regret: The mean regret of a random choice; None if the target's direction is not known.
        verdict: The sentences with which the report opens.
        warnings: What undermines them.
    """

    target: str
    scores: dict[str, MeasureScore]
    rival_comparison: RivalComparison | None
    random_regret: float | None
    verdict: tuple[str, ...]
    warnings: tuple[str, ...]

    def table(self) -> pd.DataFrame:
        """Return `scores` with a row for each measure, and the columns of ranking.csv."""
        return tabulate_scores({self.target: self.scores})

    def __str__(self) -> str:
        return "\n".join([*self.verdict, *self.warnings])


def analyze(
    table: pd.DataFrame | str | PathLike[str],
    *,
    measures: str | Sequence[str],
    target: str,
    factors: str | Sequence[str] = (),
    higher_is_better: str | Sequence[str] = (),
    lower_is_better: str | Sequence[str] = (),
) -> TableAnalysis:
    """Test whether measures predict a target, as `sharpscape report TABLE` does.

    Args:
        table: A data frame or a CSV file with a row for each model, such as a study's results.csv.
        measures: Columns. The first is compared with the best of the others that is no measure of sharpness.
        target: The column to predict.
        factors: Columns of settings. Rows that are equal in all of them are averaged as one configuration.
        higher_is_better: Measures and the target whose higher values are better, if their names do not say.
        lower_is_better: Those whose lower values are better. Only the regret needs a direction.

    Returns:
        The statistics of each measure, and the verdict.

    Raises:
        InputError: A column is missing or not numeric, or a row of a file is invalid or ambiguous.
    """
    columns = TableColumns(
        measures=_validate_headings("measures", measures),
        target=validate_value("target", target, str),
        factors=_validate_headings("factors", factors),
        higher_is_better=_validate_headings("higher_is_better", higher_is_better),
        lower_is_better=_validate_headings("lower_is_better", lower_is_better),
    )
    if not columns.measures:
        raise InputError("measures is empty; name at least one column")
    if isinstance(table, pd.DataFrame):
        results = _convert_data_frame(table, columns)
    elif isinstance(table, str | PathLike):
        results = read_external_table(Path(table), columns)
    else:
        raise InputError(f"table must be a pandas DataFrame or a path, got {type(table).__name__}")
    (ranking,) = results.rankings
    return TableAnalysis(
        target=ranking.target.column,
        scores=ranking.scores,
        rival_comparison=ranking.rival_comparison,
        random_regret=ranking.random_regret,
        verdict=tuple(build_verdict(results)),
        warnings=tuple(list_warnings(results)),
    )


def _validate_headings(name: str, headings: object) -> str | list[str]:
    return headings if isinstance(headings, str) else validate_value(name, headings, list[str])


def _convert_data_frame(frame: pd.DataFrame, columns: TableColumns) -> Results:
    header = [str(heading) for heading in frame.columns]
    indices = ColumnIndices.find(_DATA_FRAME_TITLE, header, columns)
    frame = frame.reset_index(drop=True)
    values = {}
    for index in indices.numeric:
        cells = frame.iloc[:, index]
        values[index] = pd.to_numeric(cells, errors="coerce").astype(float)
        invalid_cells = cells[cells.notna() & values[index].isna()]
        if not invalid_cells.empty:
            row, cell = next(iter(invalid_cells.items()))
            raise InputError(f"{header[index]} in row {row} of the table is {cell!r}, which is not a number")
    settings = {header[index]: frame.iloc[:, index].tolist() for index in indices.factors}
    factors = {
        row: {heading: _convert_setting(column[row]) for heading, column in settings.items()}
        for row in range(len(frame))
    }
    return build_table_results(_DATA_FRAME_TITLE, indices, pd.DataFrame(values), factors, row_noun="row")


def _convert_setting(value: object) -> str:
    """Return the level as the reader of CSV files would show it."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return DEFAULT_LEVEL
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
