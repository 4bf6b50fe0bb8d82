"""Reading of a table of files, with the common synonyms for its column headings."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.csv_reading import normalize_heading, read_rows

ManifestRow = dict[str, str]

# The names under which each field is recognized, the most specific first.
HEADINGS = {
    "path": ("path", "file", "filename", "file_name", "filepath", "file_path"),
    "label": ("label", "scene_label", "class", "category"),
    "domain": ("domain", "source_label", "device", "microphone", "mic", "recorder", "speaker"),
    "group": ("group", "identifier", "location", "src_file", "recording_id"),
    "split": ("split", "subset", "set", "partition"),
}


def read_table(path: Path, columns: Mapping[str, str] | None = None) -> list[ManifestRow]:
    """Return the rows under the header, keyed by heading and also by the matching fields of `HEADINGS`.

    `columns` maps a field to its heading, where that is not in `HEADINGS`.
    """
    explicit_headings = {field: normalize_heading(heading) for field, heading in (columns or {}).items()}
    header, lines = read_rows(
        path, (explicit_headings["path"],) if "path" in explicit_headings else HEADINGS["path"]
    )
    missing_headings = [heading for heading in explicit_headings.values() if heading not in header]
    if missing_headings:
        raise InputError(
            f"{path} has no column {missing_headings[0]!r}; it has {format_truncated_list(header, 15)}"
        )
    unassigned_headings = [heading for heading in header if heading not in explicit_headings.values()]
    headings = match_headings(unassigned_headings) | explicit_headings
    if "path" not in headings:  # `columns` gave its only column to another field
        headings["path"] = match_headings(header)["path"]
    _require_distinct_columns(path, headings)
    repeated_headings = [heading for heading in headings.values() if header.count(heading) > 1]
    if repeated_headings:
        raise InputError(f"{path} has two columns named {repeated_headings[0]!r}; remove or rename one")

    rows = []
    for line_number, row in lines:
        fields = {field: row[heading] for field, heading in headings.items()}
        blank_fields = [field for field, value in fields.items() if not value]
        if blank_fields:
            raise InputError(
                f"line {line_number} of {path} has no {headings[blank_fields[0]]}; fill it in or remove it"
            )
        rows.append(row | fields | {"path": normalize_path(fields["path"])})
    return rows


def read_headings(path: Path) -> list[str]:
    """Return the normalized, non-empty headings of a table that has a column for the files."""
    return list(filter(None, read_rows(path, HEADINGS["path"])[0]))


def match_headings(headings: Sequence[str]) -> dict[str, str]:
    """Map each field of `HEADINGS` to its most specific name among `headings`, if there is one."""
    matches = {
        field: [name for name in known_headings if name in headings]
        for field, known_headings in HEADINGS.items()
    }
    return {field: names[0] for field, names in matches.items() if names}


def normalize_path(listed_path: str) -> str:
    return listed_path.replace("\\", "/").removeprefix("./")


def _require_distinct_columns(path: Path, headings: Mapping[str, str]) -> None:
    """Raise `InputError` if two fields share a column, except domain and group: a speaker can be both."""
    for first, second in itertools.combinations(headings, 2):
        if headings[first] == headings[second] and {first, second} != {"domain", "group"}:
            raise InputError(
                f"data.columns uses the column {headings[first]!r} of {path} twice, as the {first} and as "
                f"the {second}; give each field a separate column"
            )
