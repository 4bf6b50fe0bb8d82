"""Reading a user's CSV table, with a row for each model and columns that the user names."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sharpscape.core.errors import InputError
from sharpscape.report.run_table import DEFAULT_LEVEL, LEADING_COLUMNS
from sharpscape.report.table_columns import ColumnIndices, TableColumns
from sharpscape.report.table_results import build_table_results
from sharpscape.report.tables import Results
from sharpscape.storage.csv_numbers import has_comma_fraction, parse_measurements, parse_settings
from sharpscape.storage.csv_reading import find_header, require_consistent_spelling
from sharpscape.storage.csv_writing import unescape_cell
from sharpscape.storage.files import require_file
from sharpscape.storage.serialization import Record

_TOTAL_PATTERN = re.compile(r"((grand )?totals?|overall)\W*", re.IGNORECASE)
# These words may also be levels of a factor, such as kinds of pooling.
_STATISTIC_PATTERN = re.compile(r"(mean|average|avg|median|sum|sd|std|stdev|min|max)\W*", re.IGNORECASE)

type _RowsByLine = dict[int, list[str]]


def read_external_table(path: Path, columns: TableColumns) -> Results:
    """Read a table. Rows without a measure or a target, such as section titles, are skipped.

    Raises:
        InputError: A column is missing, or a cell or a row is invalid or ambiguous.
    """
    path = require_file(path, "table")
    header, lines, _ = find_header(path, columns.list_primary_headings())
    indices = ColumnIndices.find(str(path), header, columns)
    if tuple(header[: len(LEADING_COLUMNS)]) == LEADING_COLUMNS:
        lines = [(line_number, _restore_own_cells(cells, indices.factors)) for line_number, cells in lines]
    rows = _select_result_rows(path, header, lines, indices.results, indices.factors)
    numeric_columns, has_decimal_comma = parse_measurements(
        path,
        {header[index]: _get_column(rows, index) for index in indices.numeric},
        has_comma_fraction(cell for cells in rows.values() for cell in cells),
    )
    factors = _parse_factors(path, header, rows, indices.factors, has_decimal_comma)
    values = pd.DataFrame({index: numeric_columns[header[index]] for index in indices.numeric})
    return build_table_results(path.name, indices, values, factors, row_noun="line")


def _restore_own_cells(cells: list[str], factor_indices: list[int]) -> list[str]:
    """Read the factors of a results.csv, in which release 0.1.0 left an omitted setting blank."""
    return [
        unescape_cell(cell) or DEFAULT_LEVEL if index in factor_indices else cell
        for index, cell in enumerate(cells)
    ]


def _select_result_rows(
    path: Path,
    header: list[str],
    lines: Sequence[tuple[int, list[str]]],
    result_indices: list[int],
    factor_indices: list[int],
) -> _RowsByLine:
    """Return the rows that have a cell in `result_indices`, padded to the header's length."""
    rows = {}
    for line_number, line_cells in lines:
        location = f"line {line_number} of {path}"
        if any(line_cells[len(header) :]):
            raise InputError(f"{location} has more cells than the header; quote its text")
        cells = (line_cells + [""] * len(header))[: len(header)]
        if cells == header or not any(cells[index] for index in result_indices):
            continue
        first_cell = next(filter(None, cells))
        has_all_factors = len(factor_indices) > 1 and all(cells[index] for index in factor_indices)
        is_statistic = _STATISTIC_PATTERN.fullmatch(first_cell) and not has_all_factors
        if is_statistic or _TOTAL_PATTERN.fullmatch(first_cell):
            raise InputError(f"{location} ({first_cell}) summarizes other rows; remove it")
        for index in factor_indices:
            if not cells[index]:
                raise InputError(
                    f"{location} has no {header[index]}; fill it in, with - if it does not apply"
                )
        rows[line_number] = cells
    if not rows:
        raise InputError(f"{path} has no rows with results")
    return rows


def _get_column(rows: _RowsByLine, index: int) -> dict[int, str]:
    return {line_number: cells[index] for line_number, cells in rows.items()}


def _parse_factors(
    path: Path, header: list[str], rows: _RowsByLine, factor_indices: list[int], has_decimal_comma: bool
) -> dict[int, Record]:
    """Return the settings of each row, by line number."""
    columns = {
        header[index]: parse_settings(path, header[index], _get_column(rows, index), has_decimal_comma)
        for index in factor_indices
    }
    for heading, column in columns.items():
        require_consistent_spelling(heading, {str(level) for level in column.values()})
    return {line: {heading: column[line] for heading, column in columns.items()} for line in rows}
