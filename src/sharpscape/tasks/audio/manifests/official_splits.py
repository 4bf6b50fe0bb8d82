"""The splits that a published dataset's authors define, by lists or by file names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.files import read_text
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES
from sharpscape.tasks.datasets.manifests.layouts import ListKey, get_directory_name, get_list_key, get_stem
from sharpscape.tasks.datasets.manifests.published import PublishedDataset
from sharpscape.tasks.datasets.manifests.tables import ManifestRow, normalize_path, read_table

TAU_LISTS = {"train": "evaluation_setup/fold1_train.csv", "test": "evaluation_setup/fold1_evaluate.csv"}


def is_tau(root: Path) -> bool:
    return (root / "evaluation_setup").is_dir()


def read_tau_lists(root: Path) -> list[ManifestRow]:
    """Read DCASE's layout: the lists give the split and label, and meta.csv the device and location."""
    metadata_rows = {row["path"]: row for row in read_table(root / "meta.csv")}
    rows = [row | {"split": split} for split, name in TAU_LISTS.items() for row in read_table(root / name)]
    unknown_paths = [row["path"] for row in rows if row["path"] not in metadata_rows]
    if unknown_paths:
        raise InputError(
            f"{len(unknown_paths):,} listed clips are not in {root}/meta.csv: "
            f"{format_truncated_list(unknown_paths)}"
        )
    rows = [metadata_rows[row["path"]] | row for row in rows]
    return [{"city": row.get("group", "").rpartition("-")[0]} | row for row in rows]  # as in lisbon-1000


def get_splits_from_names(dataset: PublishedDataset, paths: Sequence[str]) -> dict[str, str]:
    """Return each path's split, or an empty dict if the dataset's file names define no splits."""
    if not dataset.test_stem_regex:
        return {}
    regex = re.compile(dataset.test_stem_regex)
    return {path: "test" if regex.fullmatch(get_stem(path)) else "train" for path in paths}


def get_splits_from_lists(
    listed_splits: Mapping[ListKey, str], paths: Sequence[str], default_split: str | None
) -> dict[str, str]:
    """Return each path's split. An unlisted path gets `default_split`, or no entry if that is None.

    A clip that was moved out of the listed directories is found by its stem.
    """
    directory_names = {directory_name for directory_name, _ in listed_splits}
    splits_by_stem = {stem: split for (_, stem), split in listed_splits.items()}
    splits = {}
    for path in paths:
        directory_name, stem = get_list_key(path)
        is_moved = directory_name not in directory_names
        listed_split = splits_by_stem.get(stem) if is_moved else listed_splits.get((directory_name, stem))
        split = listed_split or default_split
        if split:
            splits[path] = split
    return splits


def read_lists(root: Path, list_paths: Mapping[str, str], dataset: PublishedDataset) -> dict[ListKey, str]:
    """Return the split of each clip in lists of CLASS/FILE. `list_paths` is keyed by split."""
    splits: dict[ListKey, str] = {}
    for split, list_path in list_paths.items():
        keys = _read_list(root / list_path, dataset)
        repeated_keys = ["/".join(key) for key in keys if key in splits]
        if repeated_keys:
            raise InputError(
                f"{len(repeated_keys):,} clips are in both lists of {root}: "
                f"{format_truncated_list(repeated_keys)}"
            )
        splits |= dict.fromkeys(keys, split)
    return splits


def _read_list(path: Path, dataset: PublishedDataset) -> list[ListKey]:
    keys = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        listed_path = normalize_path(line.strip())
        if not listed_path:
            continue
        if not (get_directory_name(listed_path) and AUDIO_FILES.matches_path(listed_path)):
            raise InputError(
                f"line {line_number} of {path} is {line!r}, not CLASS/FILE as in {dataset.name}; correct it"
            )
        keys.append(get_list_key(listed_path))
    return keys
