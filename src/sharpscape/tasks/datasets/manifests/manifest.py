"""A dataset's manifest: its files with their fields, before they are split."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.csv_reading import normalize_heading, require_consistent_spelling
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.patterns import match_pattern
from sharpscape.tasks.datasets.manifests.published import Recognition, describe_omission
from sharpscape.tasks.datasets.manifests.sidecar_tables import SidecarTable, find_sidecar_tables
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.manifests.split_marks import SplitMarks, find_split_marks, require_single_marks
from sharpscape.tasks.datasets.manifests.tables import ManifestRow, normalize_path, read_table

# The forms in which multi-label data is saved: Rain;Speech, Rain|Speech, Rain,Speech and ['Rain', 'Speech'].
_LABEL_LIST_REGEX = re.compile(r"[^;|][;|]+[^;|]|,[^\s\d]|^\[.*,.*\]$")


@dataclass(frozen=True)
class Manifest:
    root: Path
    source: Source
    rows: list[ManifestRow]
    recognition: Recognition | None  # of a published dataset
    marks: SplitMarks | None = None  # user-defined splits, where no field is named split
    notes: Sequence[str] = ()  # sentences on what was recognized, and on what was left out

    @property
    def has_published_groups(self) -> bool:
        """Whether the groups of `rows` keep each group of a published dataset together."""
        groups = self.recognition.groups if self.recognition else {}
        pairs = {(groups[row["path"]], row.get("group")) for row in self.rows if row["path"] in groups}
        return "group" in self.rows[0] and 0 < len(pairs) == len(dict(pairs))

    def explain_unused_table(self, table: SidecarTable) -> str:
        origin = self.source.table or self.source.pattern or "the directory names"
        if self.recognition and not (self.source.table or self.source.pattern):
            origin = f"the published structure of {self.recognition.dataset.name}"
        reason = table.defect or f"the files are read from {origin}; set data.table to read it instead"
        return f"{table.path} is not used: {reason}"

    def uses_table(self, path: Path) -> bool:
        table_paths = filter(None, (self.source.table, self.source.subset))
        if any(path.resolve() == (self.root / normalize_path(name)).resolve() for name in table_paths):
            return True
        return (
            self.recognition is not None
            and path.is_relative_to(self.root)
            and self.recognition.includes_table(path.relative_to(self.root).as_posix())
        )


def read_manifest_rows(root: Path, source: Source) -> list[ManifestRow]:
    return load_manifest(root, source).rows


def load_manifest(root: Path, source: Source) -> Manifest:
    """Read the rows of the dataset in `root`, and record where they came from.

    For every kind of `source`, the rows get the groups and splits that the data implies and `source` omits.
    """
    check_source(root, source)
    recognition = None if source.table or source.pattern else source.media.recognize_dataset(root)
    if recognition:
        rows = recognition.rows
        notes = [f"Recognized {recognition.dataset.name}: {recognition.dataset.description}."]
    else:
        rows, recognition = _read_rows(root, source)
        notes = [f"Recognized the files of {recognition.dataset.name}."] if recognition else []
    check_rows(rows, source)
    if recognition:
        if recognition.table_paths:
            notes.append(f"Read {', '.join(recognition.table_paths)}.")
        omitted_paths = set(recognition.non_example_paths) - {row["path"] for row in rows}
        notes += recognition.omissions + describe_omission(
            sorted(omitted_paths), "files that are not examples"
        )
    candidates = find_split_marks(rows)
    if not source.selects_test:
        require_single_marks(candidates)
    marks = candidates[0] if len(candidates) == 1 else None
    manifest = _add_splits(_add_published_groups(Manifest(root, source, rows, recognition, marks, notes)))
    return _select_subset(manifest, source.subset) if source.subset else manifest


def check_source(root: Path, source: Source) -> None:
    if not root.is_dir():
        raise InputError(f"the data directory {root} does not exist; set data.path or pass --data")
    if source.table and source.pattern:
        raise InputError("set either data.table or data.pattern, not both")
    if source.columns and not source.table:
        raise InputError("data.columns names the columns of data.table, which is not set")


def read_source_table(root: Path, table_path: str, source: Source) -> list[ManifestRow]:
    return read_table(root / normalize_path(table_path), cast(dict[str, str], source.columns))


def read_path_fields(root: Path, paths: Sequence[str], source: Source) -> list[ManifestRow]:
    if source.pattern:
        return match_pattern(paths, source.pattern, source.media.file_type.extensions)
    return layouts.read_class_directories(root, paths)


def find_manifest_problems(root: Path, source: Source) -> list[str]:
    """Describe the labels that look like lists, and the unused tables that may describe the files.

    Raises `InputError` where `load_manifest` does.
    """
    manifest = load_manifest(root, source)
    unused_tables = find_sidecar_tables(root, source.media.file_type, manifest.uses_table)
    tables = [table for table in unused_tables if table.may_describe_items]
    return [*find_label_problems(manifest.rows), *map(manifest.explain_unused_table, tables)]


def find_label_problems(rows: Sequence[ManifestRow]) -> list[str]:
    counts = Counter(row["label"] for row in rows)
    single_labels = {label.casefold() for label in counts}
    combined_labels = [
        label
        for label in sorted(counts)
        if _LABEL_LIST_REGEX.search(label)
        or not single_labels.isdisjoint(_split_combined_label(label.casefold()))
    ]
    if not combined_labels:
        return []
    return [
        f"{sum(counts[label] for label in combined_labels):,} files have labels that look like several "
        f"labels ({format_truncated_list(map(repr, combined_labels), 3)}), and each combination is a "
        "separate class; give each file one label"
    ]


def check_rows(rows: list[ManifestRow], source: Source) -> None:
    if "label" not in rows[0]:
        raise InputError(
            "the files have no label; give the pattern a {label}, or name the table's column label, or set "
            'columns = { label = "HEADING" } under [data]'
        )
    counts = Counter(posixpath.normpath(row["path"]) for row in rows)
    repeated_paths = [path for path, count in counts.items() if count > 1]
    if repeated_paths:
        raise InputError(
            f"{len(repeated_paths):,} files are listed twice, or in two splits: "
            f"{format_truncated_list(repeated_paths)}"
        )
    for name in rows[0].keys() & {"label", "domain", "group"}:
        require_consistent_spelling(name, {row[name] for row in rows})

    group_heading = normalize_heading(source.columns.get("group", ""))
    is_test_given = "split" in rows[0] or isinstance(source.test, Mapping)
    if (
        group_heading
        and group_heading == normalize_heading(source.columns.get("domain", ""))
        and not is_test_given
    ):
        raise InputError(
            f"data.columns uses the column {group_heading!r} twice, as the domain and as the group, so no "
            "fraction can be held out: a group stays in one split, but a domain must remain in training; "
            "keep one"
        )


def _split_combined_label(label: str) -> list[str]:
    """Split `label` at the separators that also occur in single labels, as in 'Chicken, rooster'."""
    parts = re.split(r"\s*[,+&/]\s*", label)
    return parts if len(parts) > 1 and all(parts) else []


def _read_rows(root: Path, source: Source) -> tuple[list[ManifestRow], Recognition | None]:
    """Read a table or the paths. Omit a published dataset's non-examples, unless a table gives a split."""
    rows = read_source_table(root, source.table, source) if source.table else []
    paths = [row["path"] for row in rows] if source.table else source.media.file_type.list_paths(root)
    recognition = source.media.recognize_files(root, paths)
    omitted_paths = set(recognition.non_example_paths if recognition else ())
    if not source.table:
        example_paths = [path for path in paths if path not in omitted_paths]
        return read_path_fields(root, example_paths, source), recognition
    return [row for row in rows if "split" in row or row["path"] not in omitted_paths], recognition


def _add_published_groups(manifest: Manifest) -> Manifest:
    """Add the published groups, unless the rows have groups or each domain is a single group."""
    rows = manifest.rows
    groups = manifest.recognition.groups if manifest.recognition else {}
    if not groups or "group" in rows[0]:
        return manifest
    grouped_rows = [row | {"group": groups.get(row["path"], row["path"])} for row in rows]
    pairs = {(row.get("domain"), groups[row["path"]]) for row in rows if row["path"] in groups}
    if "domain" in rows[0] and len(pairs) == len(dict(pairs)):
        # A domain must occur in every split, but a group in only one.
        return manifest
    return replace(manifest, rows=grouped_rows, notes=[*manifest.notes, "Its groups are used."])


def _add_splits(manifest: Manifest) -> Manifest:
    """Add the user's split marks, or else the official splits. `source` overrides each split it sets."""
    source = manifest.source
    rows = manifest.rows
    official_splits = manifest.recognition.official_splits if manifest.recognition else {}
    marks = manifest.marks
    if marks is None and "split" not in rows[0] and "train" in official_splits.values():
        marks = SplitMarks("the dataset's official splits", official_splits)
    if marks is None:
        return manifest
    is_overridden = {"test": source.selects_test, "valid": source.validation is not None}
    used_splits = [
        name for name in is_overridden if not is_overridden[name] and name in marks.splits.values()
    ]
    if not used_splits:
        return manifest
    names = " and ".join({"test": "test", "valid": "validation"}[split] for split in used_splits)
    notes = [*manifest.notes, f"The {names} files are given by {marks.origin}."]
    if "test" in used_splits:
        unlisted_paths = [row["path"] for row in rows if row["path"] not in marks.splits]
        notes += describe_omission(unlisted_paths, "files that are in no official split")
        rows = [row for row in rows if row["path"] in marks.splits]
    splits = {path: split for path, split in marks.splits.items() if split in used_splits}
    return replace(
        manifest, rows=[row | {"split": splits.get(row["path"], "train")} for row in rows], notes=notes
    )


def _select_subset(manifest: Manifest, table_path: str) -> Manifest:
    """Keep the training files that a table lists, and all that are marked for validation or testing."""
    splits = {layouts.get_list_key(row["path"]): layouts.get_split_mark(row) for row in manifest.rows}
    if "test" not in splits.values():
        raise InputError("data.subset selects training files, so it needs data that marks its test files")
    listed_paths = [row["path"] for row in read_table(manifest.root / normalize_path(table_path))]
    invalid_paths = [path for path in listed_paths if splits.get(layouts.get_list_key(path)) != "train"]
    if invalid_paths:
        raise InputError(
            f"{len(invalid_paths):,} files that {table_path} lists are not among the training files: "
            f"{format_truncated_list(invalid_paths, 3)}"
        )
    listed_keys = set(map(layouts.get_list_key, listed_paths))
    rows = [
        row
        for row in manifest.rows
        if layouts.get_split_mark(row) != "train" or layouts.get_list_key(row["path"]) in listed_keys
    ]
    note = f"The training files are the {len(listed_keys):,} that {table_path} lists."
    return replace(manifest, rows=rows, notes=[*manifest.notes, note])
