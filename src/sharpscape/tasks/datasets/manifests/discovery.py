"""Inference of how to read a directory of files, for `init` and the `data` commands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.leading_words import find_leading_pattern, find_repeating_words
from sharpscape.tasks.datasets.manifests.path_fields import could_be_class, find_class_fields
from sharpscape.tasks.datasets.manifests.sidecar_tables import SidecarTable, find_sidecar_tables
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.manifests.tables import (
    HEADINGS,
    match_headings,
    normalize_path,
    read_headings,
    read_table,
)

_MAX_LISTED_CLASSES = 4  # class names that are shown for each candidate


@dataclass(frozen=True)
class SourceCandidate:
    """A source that could read the dataset, and the classes that it gives."""

    source: Source
    classes: list[str]

    def __str__(self) -> str:
        class_names = format_truncated_list(self.classes, _MAX_LISTED_CLASSES)
        return f"{format_options(self.source)} for the classes {class_names}"


class AmbiguousClassError(InputError):
    """The files do not determine the class, so the user must choose one of `candidates`."""

    def __init__(self, reason: str, candidates: Sequence[SourceCandidate]) -> None:
        super().__init__(f"{reason}; pass {'; or '.join(map(str, candidates))}")
        self.reason = reason
        self.candidates = candidates


def format_options(source: Source) -> str:
    """Return the options of `init` that select `source`."""
    options = {"pattern": source.pattern, "table": source.table, "label": source.columns.get("label")}
    return " ".join(f'--{name} "{value}"' for name, value in options.items() if value)


def choose_source(root: Path, requested_source: Source) -> Source:
    """Return a source that reads `root`. `requested_source` may set a pattern, a table and a label column.

    Raises `AmbiguousClassError` if more than one source is plausible.
    """
    if requested_source.columns and not requested_source.table:
        raise InputError("--label names a column of --table, which is not given")
    if requested_source.pattern or requested_source.columns:
        return requested_source
    media = requested_source.media
    default_source = replace(requested_source, table=None)
    if requested_source.table and not media.is_published_table(root, requested_source.table):
        return _choose_label_column(root, requested_source.table, default_source)
    if media.recognize_dataset(root):
        return default_source

    tables = find_sidecar_tables(root, media.file_type)
    item_lists = [table for table in tables if table.item_stems]
    labeled_tables = [
        table for table in item_lists if not table.defect and _find_label_headings(root / table.path)
    ]
    if len(labeled_tables) > 1:
        raise InputError(
            f"{root} has the tables {format_truncated_list(table.path for table in labeled_tables)}; "
            "join them with a split column, or pass --table"
        )
    if labeled_tables:
        return _choose_table(root, labeled_tables[0], item_lists, default_source)
    return _choose_without_labeled_table(root, tables, default_source)


def require_default_source(root: Path, default_source: Source) -> None:
    """Raise `InputError` unless `init` would read `root` without a pattern and without a table."""
    try:
        source = choose_source(root, default_source)
    except AmbiguousClassError as error:
        # Only `init` has the option --label.
        candidates = [candidate for candidate in error.candidates if not candidate.source.columns]
        if candidates:
            raise AmbiguousClassError(error.reason, candidates) from None
        raise InputError(f"{error.reason}; write a study file with sharpscape init") from None
    if source != default_source:
        raise InputError(f"{root} is more than a directory per class; pass {format_options(source)}")


def find_table_base(root: Path, table_path: Path) -> Path:
    """Return the directory that a table's paths are relative to: `root`, or one such as `root/audio`."""
    first_path = read_table(table_path)[0]["path"]
    if (root / first_path).is_file():
        return root
    matches = [path for path in layouts.list_files(root) if path.endswith(f"/{first_path}")]
    return root / min(matches, key=len).removesuffix(first_path) if matches else root


def _choose_table(
    root: Path, table: SidecarTable, item_lists: list[SidecarTable], default_source: Source
) -> Source:
    """Return the source for `table`. If another list names its files and may give splits, ask the user."""
    source = _choose_label_column(root, table.path, default_source)
    rows = read_table(root / table.path)
    stems = {layouts.get_stem(row["path"]) for row in rows}
    overlapping_lists = [
        other for other in item_lists if other != table and stems & (other.item_stems or set())
    ]
    if overlapping_lists:
        candidate = SourceCandidate(source, sorted({row["label"] for row in rows}))
        raise AmbiguousClassError(_explain_unusable_tables(overlapping_lists), [candidate])
    return source


def _choose_label_column(root: Path, table_path: str, default_source: Source) -> Source:
    label_headings = _find_label_headings(root / normalize_path(table_path))
    if len(label_headings) == 1 or "label" in label_headings:
        return replace(default_source, table=table_path)
    reason = f"{table_path} has no column named label"
    candidates = _find_column_candidates(root, table_path, default_source)
    if candidates:
        raise AmbiguousClassError(reason, candidates)
    raise InputError(f"{reason}, and no other that could be the class; add one")


def _choose_without_labeled_table(root: Path, tables: list[SidecarTable], default_source: Source) -> Source:
    paths = default_source.media.file_type.list_paths(root)
    fields = find_class_fields(paths)
    item_lists = [table for table in tables if table.item_stems]
    words = find_repeating_words(paths) if all(field.is_directory for field in fields) else []
    if len(fields) == 1 and fields[0].is_top_directory and not (item_lists or words):
        return default_source if fields[0].is_default else replace(default_source, pattern=fields[0].pattern)

    candidates = [
        candidate
        for table in item_lists
        if not table.defect
        for candidate in _find_column_candidates(root, table.path, default_source)
    ]
    candidates += [
        SourceCandidate(replace(default_source, pattern=field.pattern), field.classes) for field in fields
    ]
    reason = f"the paths in {root}, such as {paths[0]}, do not say which field is the class"
    leading_pattern = find_leading_pattern(paths) if words else None
    if leading_pattern:
        pattern, classes = leading_pattern
        candidates.append(SourceCandidate(replace(default_source, pattern=pattern), classes))
    elif words:
        reason += (
            " (it could be the start of the file names: "
            f"{format_truncated_list(words, _MAX_LISTED_CLASSES)}; no one pattern "
            "reads that, so list such classes in a --table)"
        )
    if candidates:
        raise AmbiguousClassError(_explain_unusable_tables(item_lists) or reason, candidates)
    if any("/" in path for path in paths) and not item_lists:
        layouts.read_class_directories(root, paths)  # raises an error that names any misplaced files
    reason = (
        f"the paths in {root}, such as {paths[0]}, do not show the classes; put the files in a directory "
        'per class, or pass --table, or --pattern such as "{label}_{domain}_{index}"'
    )
    raise InputError("; ".join(filter(None, [_explain_unusable_tables(tables), reason])))


def _find_label_headings(path: Path) -> list[str]:
    return [heading for heading in read_headings(path) if heading in HEADINGS["label"]]


def _find_column_candidates(root: Path, table_path: str, default_source: Source) -> list[SourceCandidate]:
    path = root / normalize_path(table_path)
    headings = read_headings(path)
    split_heading = match_headings(headings).get("split")
    rows = read_table(path)
    candidates = []
    for heading in _find_label_headings(path) or headings:
        values = [row[heading] for row in rows]
        if heading != split_heading and could_be_class(values):
            source = replace(default_source, table=table_path, columns={"label": heading})
            candidates.append(SourceCandidate(source, sorted(set(values))))
    return candidates


def _explain_unusable_tables(tables: list[SidecarTable]) -> str:
    explanations = []
    for table in tables:
        defect = table.defect or "it has no column named label"
        if table.may_describe_items:
            explanations.append(f"{table.path} may hold the files' classes or splits, but {defect}")
        else:
            explanations.append(f"{table.path} is not used: {defect}")
    return "; ".join(explanations)
