"""Parsing a table's numbers, in which a comma or a point may be a decimal mark or a thousands separator."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sharpscape.core.errors import InputError

Column = Mapping[int, str]  # from line number to cell
Setting = int | float | str

_MISSING_VALUES = ("", "-", "–", "na", "n/a", "#n/a", "nan", "null", "none")
# Numbers such as 1,322 and 1.322, whose mark may separate either thousands or decimals.
_AMBIGUOUS_COMMA = re.compile(r"[+\-−]?[1-9]\d{0,2},\d{3}\s*%?")
_AMBIGUOUS_POINT = re.compile(r"[+\-−]?[1-9]\d{0,2}\.\d{3}\s*%?")
_COMMA_FRACTION = re.compile(r"[+\-−]?0,\d+(e[+-]?\d+)?\s*%?", re.IGNORECASE)
_THREE_DIGIT_INTEGER = re.compile(r"[+\-−]?[1-9]\d\d")


class _Cell(NamedTuple):
    column_name: str
    line_number: int
    text: str

    def describe_value(self, path: Path) -> str:
        return f"{self.column_name} in line {self.line_number} of {path} is {self.text!r}"


def has_comma_fraction(cells: Iterable[str]) -> bool:
    """Return whether a cell such as `0,01` proves a decimal comma. `3,5` does not, since it may be a list."""
    return any(map(_COMMA_FRACTION.fullmatch, cells))


def parse_measurements(
    path: Path, columns: Mapping[str, Column], has_decimal_comma: bool
) -> tuple[dict[str, dict[int, float]], bool]:
    """Parse columns in which each cell is a number or missing.

    `has_decimal_comma` says whether other cells of the table have a decimal comma. Returns the numbers,
    and that flag updated by these columns.
    """
    cells = [cell for name, column in columns.items() for cell in _list_cells(name, column)]
    numbers: dict[str, dict[int, float]] = {name: {} for name in columns}
    for cell in cells:
        numbers[cell.column_name][cell.line_number] = _parse_measurement(path, cell)
    comma_cells = [cell for cell in cells if "," in cell.text]
    if comma_cells and any("." in cell.text for cell in cells):
        raise InputError(
            f"{comma_cells[0].describe_value(path)}, with a comma, and other numbers have a point; "
            "use one decimal mark and no thousands separator"
        )
    has_decimal_comma |= any(not _AMBIGUOUS_COMMA.fullmatch(cell.text) for cell in comma_cells)
    if comma_cells and not has_decimal_comma:
        raise _build_ambiguity_error(path, comma_cells[0])
    _reject_ambiguous_points(path, cells, has_decimal_comma)
    return numbers, has_decimal_comma


def parse_settings(
    path: Path, name: str, column: Column, has_decimal_comma: bool, is_numeric: bool = False
) -> dict[int, Setting]:
    """Parse a column of booleans, numbers and text.

    A cell such as `1,322` is a number if the column `is_numeric` or its other cells are numbers, and
    otherwise text.
    """
    cells = _list_cells(name, column)
    settings = {cell.line_number: _parse_setting(cell.text) for cell in cells}
    ambiguous_cells = [cell for cell in cells if _AMBIGUOUS_COMMA.fullmatch(cell.text)]
    other_cells = [
        cell
        for cell in cells
        if not _AMBIGUOUS_COMMA.fullmatch(cell.text) and cell.text.lower() not in _MISSING_VALUES
    ]
    has_text = any(isinstance(settings[cell.line_number], str) for cell in other_cells)
    if not is_numeric and (has_text or not other_cells):
        return settings | {cell.line_number: cell.text for cell in ambiguous_cells}
    has_decimal_comma |= any("," in cell.text for cell in other_cells)
    if ambiguous_cells and not has_decimal_comma:
        raise _build_ambiguity_error(path, ambiguous_cells[0])
    _reject_ambiguous_points(path, cells, has_decimal_comma)
    return settings


def _list_cells(name: str, column: Column) -> list[_Cell]:
    return [_Cell(name, line_number, text) for line_number, text in column.items()]


def _reject_ambiguous_points(path: Path, cells: list[_Cell], has_decimal_comma: bool) -> None:
    """Reject `1.322` only beside decimal commas or a value like `850`, since three decimals are common."""
    point_cells = [cell for cell in cells if "." in cell.text]
    if not all(_AMBIGUOUS_POINT.fullmatch(cell.text) for cell in point_cells):
        return
    ambiguous_columns = {
        cell.column_name for cell in cells if has_decimal_comma or _THREE_DIGIT_INTEGER.fullmatch(cell.text)
    }
    for cell in point_cells:
        if cell.column_name in ambiguous_columns:
            raise _build_ambiguity_error(path, cell)


def _normalize_number(text: str) -> str:
    return text.replace(",", ".").replace("−", "-")


def _parse_setting(text: str) -> Setting:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = _normalize_number(text).replace("_", " ")  # float would accept 1_000
    with suppress(ValueError):
        return int(number)  # a float would round a 64-bit seed
    try:
        value = float(number)
    except ValueError:
        return text
    if not math.isfinite(value):
        return text
    return int(value) if value.is_integer() else value


def _parse_measurement(path: Path, cell: _Cell) -> float:
    if cell.text.lower() in _MISSING_VALUES:
        return math.nan
    try:
        value = float(_normalize_number(cell.text.removesuffix("%")))
    except ValueError:
        raise InputError(
            f"{cell.describe_value(path)}, which is not a number; write it without a thousands separator "
            "or a unit, or leave it empty"
        ) from None
    return value / 100 if cell.text.endswith("%") else value


def _build_ambiguity_error(path: Path, cell: _Cell) -> InputError:
    integer = re.sub("[,.]", "", cell.text)
    fraction = re.sub(r"[,.]\d{3}", r"\g<0>0", cell.text)
    return InputError(
        f"{cell.describe_value(path)}, which is ambiguous: its mark may separate thousands or decimals; "
        f"write {integer} or {fraction}"
    )
