"""The [data] section of the study file that `init` writes: how the files are read and split."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.csv_reading import normalize_heading
from sharpscape.tasks.datasets.manifests.discovery import choose_source, find_table_base
from sharpscape.tasks.datasets.manifests.layouts import SPLITS, get_stem, list_files
from sharpscape.tasks.datasets.manifests.manifest import (
    Manifest,
    find_label_problems,
    load_manifest,
    read_source_table,
)
from sharpscape.tasks.datasets.manifests.sidecar_tables import find_sidecar_tables
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.manifests.tables import match_headings, normalize_path, read_headings
from sharpscape.tasks.datasets.splits.dataset import (
    SplitDataset,
    read_dataset,
)
from sharpscape.tasks.datasets.splits.folds import list_fold_names
from sharpscape.tasks.datasets.splits.parallel_recordings import MaybeParallelError
from sharpscape.tasks.datasets.splits.partition import DEFAULT_TEST_FRACTION, DEFAULT_VALIDATION_FRACTION

logger = logging.getLogger(__name__)

_MIN_UNSEEN_ITEM_COUNT = 10  # an accuracy on fewer files is too noisy to describe a domain; empirical
_MAX_UNSEEN_ATTEMPTS = 5  # domains that are tried as the unseen one; each attempt splits the data again
_MAX_LISTED_NAMES = 10  # classes, domains or columns in one comment, which then fits on about a line


@dataclass(frozen=True)
class TemplateData:
    manifest: Manifest
    source: Source  # the manifest's, with the splits added
    dataset: SplitDataset
    notes: list[str]  # sentences on what was recognized, and on what is not used


def prepare_template_data(root: Path, requested_source: Source) -> TemplateData:
    """Choose how to read and split `root`, within what `requested_source` sets, and log the notes."""
    source = choose_source(root, requested_source)
    base_directory = root
    if source.table:
        table_path = root / normalize_path(source.table)
        base_directory = find_table_base(root, table_path)
        source = replace(source, table=Path(os.path.relpath(table_path, base_directory)).as_posix())
    manifest = load_manifest(base_directory, source)
    missing_paths = [row["path"] for row in manifest.rows if not (base_directory / row["path"]).is_file()]
    if missing_paths:
        raise InputError(
            f"{len(missing_paths):,} listed files are not in {base_directory}: "
            f"{format_truncated_list(missing_paths)}"
        )
    notes = _describe_manifest(root, manifest)
    for note in notes:  # before splitting, because they may explain its errors
        logger.info("%s", note)

    source = _select_folds(manifest)
    try:
        return _split_data(manifest, source, notes)
    except MaybeParallelError as error:
        # A published dataset has one file for each take. For other data, grouping the takes cannot leak.
        has_distinct_names = len({get_stem(row["path"]) for row in manifest.rows}) == len(manifest.rows)
        parallel = not (manifest.recognition and has_distinct_names)
        try:
            return _split_data(manifest, replace(source, parallel=parallel), notes)
        except InputError:
            raise error from None


def format_data_section(data: TemplateData, study_file: Path) -> str:
    source = data.source
    dataset = data.dataset
    item = dataset.train[0]
    root = dataset.root.resolve()
    study_directory = study_file.resolve().parent
    is_nearby = root.is_relative_to(study_directory.parent)
    path = Path(os.path.relpath(root, study_directory)) if is_nearby else root
    settings = {
        "path": path.as_posix(),
        "table": source.table,
        "columns": source.columns,
        "pattern": source.pattern,
    }
    lines = [f"{key} = {format_toml(value)}" for key, value in settings.items() if value]

    fields = {"label": item.label, "domain": item.domain, "group": item.group}
    example = ", ".join(f"{name} {format_toml(value)}" for name, value in fields.items() if value)
    comments = [
        *data.notes,
        f"For example, {format_toml(item.path)} has the {example}.",
        f"The {len(dataset.classes)} classes: {_format_names(dataset.classes)}",
    ]
    if item.group is None and not data.manifest.recognition:
        comments += [
            "Files with one origin (a recording, a subject) leak between splits unless it is named:",
            "by {group} in the pattern, or a group column in a table.",
        ]
    # TOML allows no control character in a comment, and a file name may have one.
    lines += ["# " + re.sub(r"[\x00-\x1f\x7f]", " ", comment) for comment in comments]
    return "\n".join([*lines, *_format_split_settings(data)])


def format_toml(value: object) -> str:
    """Format a mapping as an inline table. Other values have the same syntax in TOML as in JSON."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _describe_manifest(root: Path, manifest: Manifest) -> list[str]:
    """Return notes on what was read and what is unused. `manifest.root` may be a subdirectory of `root`."""
    notes = list(manifest.notes)
    source = manifest.source
    if source.table:
        explicit_headings = {name: normalize_heading(heading) for name, heading in source.columns.items()}
        headings = read_headings(manifest.root / source.table)
        used_headings = {*(match_headings(headings) | explicit_headings).values(), "city", "fold"}
        if manifest.marks:
            used_headings.add(manifest.marks.column)
        unused_headings = [heading for heading in headings if heading not in used_headings]
        if unused_headings:
            notes.append(
                f"Unused columns: {_format_names(unused_headings)}. "
                'Name one with: columns = { group = "NAME" }'
            )
        listed_rows = read_source_table(manifest.root, source.table, source)
        listed_paths = {os.path.relpath(manifest.root / row["path"], root) for row in listed_rows}
        item_paths = filter(source.media.file_type.matches_path, list_files(root))
        unlisted_paths = [path for path in item_paths if os.path.normpath(path) not in listed_paths]
        if unlisted_paths:
            notes.append(
                f"Left out {len(unlisted_paths):,} files that are not in the table: "
                f"{format_truncated_list(unlisted_paths, 2)}."
            )
    tables = find_sidecar_tables(root, source.media.file_type, manifest.uses_table)
    problems = [*find_label_problems(manifest.rows), *map(manifest.explain_unused_table, tables)]
    return notes + [f"{problem}." for problem in problems]


def _select_folds(manifest: Manifest) -> Source:
    """Test on the last fold. Without groups only folds keep related files together, so validate on one."""
    first_row = manifest.rows[0]
    if "fold" not in first_row or "split" in first_row:
        return manifest.source
    names = list_fold_names(manifest.rows)
    folds = [int(name) if name.isdecimal() else name for name in names]
    source = manifest.source
    if folds[:-1]:
        source = replace(source, test={"fold": folds[-1:]})
    if folds[:-2] and "group" not in first_row:
        source = replace(source, validation={"fold": folds[-2:-1]})
    return source


def _split_data(manifest: Manifest, source: Source, notes: list[str]) -> TemplateData:
    """Hold out the smallest complete domain, unless the data is published or has an unseen domain."""
    dataset = read_dataset(manifest.root, source)
    domains = [] if manifest.recognition or dataset.unseen_domains else _find_complete_domains(dataset)
    for domain in domains[:_MAX_UNSEEN_ATTEMPTS]:
        held_out_source = replace(source, unseen=[domain])
        try:
            return TemplateData(
                manifest, held_out_source, read_dataset(manifest.root, held_out_source), notes
            )
        except MaybeParallelError:
            raise
        except InputError:
            continue  # The remaining files cannot be split.
    return TemplateData(manifest, source, dataset, notes)


def _find_complete_domains(dataset: SplitDataset) -> list[str]:
    """Return the domains that have training files of every class, smallest first."""
    item_counts = Counter(item.domain for item in dataset.train if item.domain)
    class_counts = Counter(domain for domain, _ in {(item.domain, item.label) for item in dataset.train})
    domains = [
        domain
        for domain, item_count in item_counts.items()
        if item_count >= _MIN_UNSEEN_ITEM_COUNT and class_counts[domain] == len(dataset.classes)
    ]
    return sorted(domains, key=lambda domain: (item_counts[domain], domain))


def _format_split_settings(data: TemplateData) -> list[str]:
    source = data.source
    dataset = data.dataset
    marked_splits = {SPLITS.get(row.get("split", "").lower()) for row in data.manifest.rows}
    lines = []
    if source.test:
        lines.append(f"test = {format_toml(source.test)}")
        fold_count = len(list_fold_names(data.manifest.rows))
        lines.append(
            f"# folds = {fold_count}  # in place of test and validation, cross-validates over all folds"
        )
    elif "test" not in marked_splits:
        lines.append(f"# test = {DEFAULT_TEST_FRACTION}  # the fraction of each class")
        lines.append("# folds = 5  # in place of test, cross-validates")
    if source.validation:
        lines.append(f"validation = {format_toml(source.validation)}")
    elif "valid" not in marked_splits:
        lines.append(
            f"# validation = {DEFAULT_VALIDATION_FRACTION}  # the fraction of the files that are not for "
            "testing"
        )
    if source.parallel is not None:
        meaning = "whether paths that differ only in their domain are one take"
        lines.append(f"parallel = {format_toml(source.parallel)}  # {meaning}")
    seen_domains = sorted({item.domain for item in dataset.train if item.domain})
    if source.unseen:
        meaning = f"never trained on; the other domains are {_format_names(seen_domains)}"
        lines.append(f"unseen = {format_toml(source.unseen)}  # {meaning}")
    elif dataset.unseen_domains:
        lines.append(f"# Unseen, as only test files have them: {_format_names(dataset.unseen_domains)}")
    elif seen_domains:
        lines.append(
            f"# unseen = {format_toml(seen_domains[:1])}  # domains to keep out of training, of "
            f"{_format_names(seen_domains)}"
        )
    else:
        lines.append('# unseen = ["phone"]  # domains to keep out of training, once the files name theirs')
    return lines


def _format_names(names: list[str]) -> str:
    return format_truncated_list(map(format_toml, names), _MAX_LISTED_NAMES)
