"""Reading a table from a text file with an unknown delimiter and, possibly, notes above its header."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sharpscape.core.errors import InputError
from sharpscape.storage.files import read_text, require_file

type NumberedLine = tuple[int, list[str]]  # line number and cells

_DELIMITERS = ",\t;|"
_MAX_HEADER_CANDIDATES = 50  # non-empty lines at the top of a file; empirical
_MAX_HEADER_LENGTH = 100_000  # characters; below the csv module's limit on a field


class MissingHeaderError(InputError):
    """A text file is empty, or has no header with any of the expected columns."""


class _HeaderCandidate(NamedTuple):
    has_expected_heading: bool
    cell_count: int
    delimiter: str
    line: str


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def is_seed_column(heading: str) -> bool:
    return "seed" in re.findall("[a-z]+", heading.lower())


def require_consistent_spelling(name: str, values: set[str]) -> None:
    """Raise `InputError` if two values of the column `name` are equal under `_normalize_spelling`."""
    spellings: dict[str, str] = {}
    for value in sorted(values):
        other = spellings.setdefault(_normalize_spelling(value), value)
        if other != value:
            raise InputError(f"a {name} is spelled both {other!a} and {value!a}; make them equal or distinct")


def read_rows(
    path: Path, expected_headings: Sequence[str]
) -> tuple[list[str], list[tuple[int, dict[str, str]]]]:
    """Read a table that lists files under one of `expected_headings`.

    Returns the normalized header, and each row's line number with its cells by heading.
    """
    raw_header, lines, has_expected_heading = find_header(require_file(path, "list"), expected_headings)
    if not has_expected_heading:
        raise MissingHeaderError(
            f"{path} has no header with a column for the files; name one {expected_headings[0]!r}"
        )
    if not lines:
        raise InputError(f"{path} lists no files")
    header = [normalize_heading(heading) for heading in raw_header]
    padding = [""] * len(header)
    rows = []
    for line_number, cells in lines:
        if any(cells[len(header) :]):
            raise InputError(f"line {line_number} of {path} has more cells than the header; quote its text")
        rows.append((line_number, dict(zip(header, cells + padding, strict=False))))
    return header, rows


def find_header(path: Path, expected_headings: Sequence[str]) -> tuple[list[str], list[NumberedLine], bool]:
    """Return the header, the non-empty lines below it, and whether it has one of `expected_headings`."""
    text = read_text(path)
    header = _select_header(text, expected_headings)
    if header is None:
        raise MissingHeaderError(f"{path} is empty")
    header_offset = ("\n" + text).index("\n" + header.line)
    header_line_number = text.count("\n", 0, header_offset) + 1
    # Strict, or an unbalanced quote would merge the lines after it into one cell.
    reader = csv.reader(
        io.StringIO(text[header_offset:]), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    lines: list[NumberedLine] = []
    line_number = header_line_number
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if not lines or any(cells):
                lines.append((line_number, cells))
            line_number = header_line_number + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {line_number} of {path} cannot be read ({error}); look for a stray quote"
        ) from None
    return lines[0][1], lines[1:], header.has_expected_heading


def _normalize_spelling(value: str) -> str:
    """Remove case, Unicode form, repeated spaces, control characters and a period after the last word."""
    text = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    visible_text = "".join(
        character for character in text if unicodedata.category(character) not in ("Cc", "Cf")
    )
    return re.sub(r"(?<=\w)\.$", "", visible_text)


def _select_header(text: str, expected_headings: Sequence[str]) -> _HeaderCandidate | None:
    """Return the first line and delimiter with the most cells, preferring those with an expected heading."""
    non_empty_lines = filter(str.strip, io.StringIO(text))
    lines = [line[:_MAX_HEADER_LENGTH] for line in itertools.islice(non_empty_lines, _MAX_HEADER_CANDIDATES)]
    candidates = []
    for delimiter, line in itertools.product(_DELIMITERS, lines):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        has_expected_heading = any(normalize_heading(cell) in expected_headings for cell in cells)
        # The first cell counts even if it is empty, as the heading of pandas' index column is.
        cell_count = 1 + sum(bool(cell.strip()) for cell in cells[1:])
        candidates.append(_HeaderCandidate(has_expected_heading, cell_count, delimiter, line))
    return max(
        candidates, key=lambda candidate: (candidate.has_expected_heading, candidate.cell_count), default=None
    )
