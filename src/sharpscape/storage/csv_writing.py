"""Writing CSV files in which a spreadsheet cannot evaluate a user's text as a formula."""

from pathlib import Path
from typing import Any

import pandas as pd

from sharpscape.storage.files import write_atomically

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    escaped = table.assign(**{name: _escape_column(column) for name, column in table.items()})
    with write_atomically(path) as temporary_path:
        escaped.rename(columns=_escape_cell).to_csv(temporary_path, index=False)


def unescape_cell(cell: str) -> str:
    """Return the text that `write_csv` wrote as `cell`."""
    return cell[1:] if cell.startswith("'") and _needs_escape(cell) else cell


def _escape_column(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column
    return pd.Series(map(_escape_cell, column), column.index, object)


def _escape_cell(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _needs_escape(cell) else cell


def _needs_escape(cell: str) -> bool:
    """A cell that already looks escaped is escaped again, so that `unescape_cell` restores it."""
    return cell.lstrip("'").startswith(_FORMULA_PREFIXES)
