"""A table of checkpoints, as runs that need no training."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.validation import Config
from sharpscape.results.run_artifacts import OriginRecord
from sharpscape.results.run_directory import RunDirectory
from sharpscape.storage.csv_numbers import has_comma_fraction, parse_settings
from sharpscape.storage.csv_reading import (
    is_seed_column,
    normalize_heading,
    read_rows,
    require_consistent_spelling,
)
from sharpscape.storage.files import resolve_relative_path
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record
from sharpscape.study.grid import MAX_RUNS
from sharpscape.tasks.base import RunSpec, Task
from sharpscape.tasks.model_factory import normalize_network_name

_FILE_HEADINGS = ("checkpoint", "path", "file")

type _Rows = Mapping[int, Mapping[str, str]]  # each row's cells by heading, by its line number


class CheckpointsConfig(Config):
    """The [checkpoints] section."""

    table: str
    path: str | None = None  # what the table's files are relative to; by default the table's directory
    network: str | None = None  # for a table without that column
    factors: list[str] | None = None  # by default all other columns


def read_checkpoint_runs(config: CheckpointsConfig, task: Task, base_directory: Path) -> list[RunSpec]:
    """Return a run for each row. `base_directory` is that of the study file."""
    table_path = resolve_relative_path(base_directory, config.table)
    header, rows = _read_table(table_path)
    file_column = next(name for name in _FILE_HEADINGS if name in header)
    other_columns = [name for name in header if name and name != file_column]
    factor_columns = _select_factor_columns(config, table_path, other_columns)
    seed_column = "seed" if "seed" in other_columns else next(filter(is_seed_column, other_columns), None)

    networks = {}
    for line_number, row in rows.items():
        networks[line_number] = normalize_network_name(row.get("network") or config.network or "")
        if not (row[file_column] and networks[line_number]):
            raise InputError(
                f"line {line_number} of {table_path} needs a {file_column} and a network; add them"
            )
    default_options = {
        name: task.get_network(name, base_directory).get_default_options()
        for name in dict.fromkeys(networks.values())
    }
    described_columns = {*factor_columns, seed_column}
    used_columns = [
        name
        for name in other_columns
        if name in described_columns or any(name in options for options in default_options.values())
    ]
    values_by_line = _parse_values(table_path, rows, used_columns, list(default_options.values()))
    for name in factor_columns:
        if name != "network":  # its names are normalized
            require_consistent_spelling(
                name, {str(row[name]) for row in values_by_line.values() if name in row}
            )

    weights_directory = config.path or posixpath.dirname(config.table.replace("\\", "/")) or "."
    has_distinguishing_column = seed_column is not None or any(name != "network" for name in factor_columns)
    runs = []
    first_line_numbers: dict[str, int] = {}
    for line_number, values in values_by_line.items():
        network = networks[line_number]
        filename = rows[line_number][file_column]
        options = {name: values[name] for name in default_options[network] if name in values}
        factors = {"network": network, **options}
        for name, value in values.items():
            if name in described_columns and name != "network":
                factors["seed" if name == seed_column else name] = value
        if not has_distinguishing_column:
            factors["checkpoint"] = filename
        first_line_number = first_line_numbers.setdefault(compute_fingerprint(factors), line_number)
        if first_line_number != line_number:
            raise InputError(
                f"lines {first_line_number} and {line_number} of {table_path} have the same factors; add a "
                "column that distinguishes them, named seed if they are repeats"
            )
        weights = posixpath.join(weights_directory, filename.replace("\\", "/"))
        runs.append(_apply_stored_options(RunSpec(network, options, {}, factors, weights), base_directory))
    return runs


def _read_table(path: Path) -> tuple[Sequence[str], _Rows]:
    header, rows = read_rows(path, _FILE_HEADINGS)
    if len(rows) > MAX_RUNS:
        raise InputError(f"{path} has {len(rows):,} rows and the limit is {MAX_RUNS:,}")
    for name in header:
        if name and header.count(name) > 1:
            raise InputError(f"{path} has two columns named {name!r}; remove or rename one")
    return header, dict(rows)


def _select_factor_columns(config: CheckpointsConfig, table_path: Path, columns: list[str]) -> list[str]:
    if config.factors is None:
        return columns
    requested = [normalize_heading(name) for name in config.factors]
    for name in requested:
        if name not in columns:
            raise InputError(f"{table_path} has no column {name!r}; {format_suggestion(name, columns)}")
    return requested


def _parse_values(
    table_path: Path, rows: _Rows, columns: Sequence[str], default_options: Sequence[Record]
) -> dict[int, Record]:
    """Return each row's non-empty cells in `columns`, with numbers parsed."""
    has_decimal_comma = has_comma_fraction(cell for row in rows.values() for cell in row.values())
    values_by_line: dict[int, Record] = {line_number: {} for line_number in rows}
    for name in columns:
        cells = {line_number: row[name] for line_number, row in rows.items()}
        is_numeric = any(type(options.get(name)) in (int, float) for options in default_options)
        values = parse_settings(table_path, name, cells, has_decimal_comma, is_numeric=is_numeric)
        for line_number, cell in cells.items():
            if cell:
                values_by_line[line_number][name] = values[line_number]
    return values_by_line


def _apply_stored_options(run: RunSpec, base_directory: Path) -> RunSpec:
    """A checkpoint from another study's run has the network options that it was trained with."""
    weights_path = run.find_weights_path(base_directory)
    if weights_path is None:
        return run
    source_run = RunDirectory(weights_path.parent)
    if not source_run.origin_path.is_file():
        return run
    return replace(run, options=OriginRecord.read(source_run).options)
