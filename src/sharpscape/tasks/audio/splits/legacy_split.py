"""A dataset as release 0.1.0 listed and split it, for the studies that it started.

That release recognized no published dataset but TAU, read splits only from a field of that name, skipped
files of other extensions, compared the numbers in names as text, and did not search for copies.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.tasks.audio.manifests.official_splits import is_tau, read_tau_lists
from sharpscape.tasks.audio.manifests.recognition import recognize_clips
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.manifest import (
    check_rows,
    check_source,
    read_path_fields,
    read_source_table,
)
from sharpscape.tasks.datasets.manifests.source import Source
from sharpscape.tasks.datasets.manifests.split_marks import find_split_marks
from sharpscape.tasks.datasets.manifests.tables import ManifestRow
from sharpscape.tasks.datasets.splits.dataset import (
    SplitDataset,
    add_format_variants,
    search_copies,
    split_rows,
)
from sharpscape.tasks.datasets.splits.deviations import find_deviations
from sharpscape.tasks.datasets.splits.leaks import find_leaks, get_unit_name, list_groups
from sharpscape.tasks.datasets.splits.parallel_recordings import assign_takes_as_groups, list_parallel_takes

_LEGACY_EXTENSIONS = (
    ".aif",
    ".aifc",
    ".aiff",
    ".au",
    ".caf",
    ".flac",
    ".mp3",
    ".oga",
    ".ogg",
    ".opus",
    ".wav",
)


def read_legacy_dataset(root: Path, source: Source, as_listed: bool) -> SplitDataset:
    rows = read_legacy_rows(root, source)
    if source.parallel:
        rows = assign_takes_as_groups(rows, numbers_as_text=True)
    units = {row["path"]: get_unit_name(row) for row in rows}
    return replace(split_rows(root, source, rows, units, as_listed), is_legacy=True)


def read_legacy_rows(root: Path, source: Source) -> list[ManifestRow]:
    check_source(root, source)
    if source.table:
        rows = read_source_table(root, source.table, source)
        check_rows(rows, source)
        return rows
    if not source.pattern and is_tau(root):
        return read_tau_lists(root)
    paths = [
        path
        for path in source.media.file_type.list_paths(root)
        if layouts.get_extension(path) in _LEGACY_EXTENSIONS
    ]
    rows = read_path_fields(root, paths, source)
    if not rows or "label" not in rows[0]:
        raise InputError(f"{root} has no labeled clips that release 0.1.0 could read")
    return rows


def annotate_leaks(dataset: SplitDataset, cache_directory: Path | None) -> SplitDataset:
    """Return `dataset`, a result of `read_legacy_dataset`, with the leaks and deviations of its split."""
    rows = read_legacy_rows(dataset.root, dataset.source)
    splits = dataset.splits_by_path
    takes = []
    if dataset.source.parallel:
        takes = list_groups(assign_takes_as_groups(rows))
    elif dataset.source.parallel is None:
        takes = list_parallel_takes(dataset.root, rows, splits, dataset.source.media)
    copies = add_format_variants(search_copies(dataset, cache_directory), dataset.labels)
    recognition = None
    with suppress(InputError):  # that release did not read the lists, so an invalid one is no error
        recognition = recognize_clips(dataset.root, dataset.paths)
    groups = list_groups(rows) + list_groups(recognition.rows if recognition else [])
    marks = next(iter(find_split_marks(rows)), None)
    return replace(
        dataset,
        leaks=find_leaks(splits, {"copy": copies, "group": groups, "take": takes}),
        deviations=find_deviations(splits, recognition, marks, dataset.source.validation is not None),
    )
