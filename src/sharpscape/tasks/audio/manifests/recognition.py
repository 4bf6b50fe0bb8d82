"""Recognition of a published dataset in a directory, with its classes, groups and official splits."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES
from sharpscape.tasks.audio.manifests.official_splits import (
    TAU_LISTS,
    get_splits_from_lists,
    get_splits_from_names,
    is_tau,
    read_lists,
    read_tau_lists,
)
from sharpscape.tasks.audio.manifests.published import PUBLISHED_DATASETS, TAU
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.layouts import (
    ListKey,
    get_common_prefix,
    get_directory_name,
    get_list_key,
    get_stem,
)
from sharpscape.tasks.datasets.manifests.published import (
    PublishedDataset,
    Recognition,
    contains_match,
    describe_omission,
)
from sharpscape.tasks.datasets.manifests.tables import ManifestRow, normalize_path, read_table

# The fraction of the clips that must have a dataset's file names. A majority, so that one added file does not
# silently change how the others are read.
_MIN_MATCHING_FRACTION = 0.5


def recognize_dataset(root: Path) -> Recognition | None:
    """Return the published dataset under `root`, if any. Raise `InputError` if its files are inconsistent."""
    if is_tau(root):
        return _read_tau(root, "")
    paths = AUDIO_FILES.list_paths(root)
    name_recognition = _match_names(root, paths)
    if name_recognition is None:
        return None
    prefix = _find_tau_prefix(root, name_recognition)
    if prefix is not None:
        return _read_tau(root, prefix)
    return _read_published_dataset(root, name_recognition, paths)


def recognize_clips(root: Path, paths: Sequence[str]) -> Recognition | None:
    """Return the published dataset that `paths` are from, even if they are a rearranged subset of it.

    The result has a row for each path with a published file name, with only the fields of that name.
    """
    recognition = _match_names(root, paths)
    prefix = _find_tau_prefix(root, recognition)
    if prefix is not None:
        list_recognition = _read_tau(root, prefix)
        recognition = recognition or Recognition(TAU)
        recognition.table_paths = list_recognition.table_paths
        listed_splits = {
            get_list_key(path): split for path, split in list_recognition.official_splits.items()
        }
        recognition.official_splits = get_splits_from_lists(listed_splits, paths, None)
        return recognition if recognition.rows or recognition.official_splits else None
    if recognition:
        _set_official_splits(recognition, root, paths)
    return recognition


def is_published_table(root: Path, table_path: str) -> bool:
    """Return whether `table_path` is the table of the published dataset under `root`."""
    table_path = normalize_path(table_path)
    if all(posixpath.basename(table_path).lower() != dataset.table_name for dataset in PUBLISHED_DATASETS):
        return False
    recognition = recognize_dataset(root)
    return recognition is not None and table_path in recognition.table_paths


def _match_names(root: Path, paths: Sequence[str]) -> Recognition | None:
    """Return the dataset whose file names most of `paths` have, with a row for each matching path."""
    stems = [get_stem(path) for path in paths]
    for dataset in PUBLISHED_DATASETS:
        regex = re.compile(dataset.stem_regex)
        matches = {
            path: regex.fullmatch(stem)
            for path, stem in zip(paths, stems, strict=True)
            if not contains_match(dataset.excluded_regex, path)
        }
        rows = {path: match.groupdict() | {"path": path} for path, match in matches.items() if match}
        if len(rows) > _MIN_MATCHING_FRACTION * len(matches):
            is_confirmed = (
                not dataset.confirming_regex
                or _are_in_directories(dataset.confirming_regex, rows)
                or _find_file(layouts.list_files(root), dataset.table_name) is not None
            )
            non_example_paths = [path for path in paths if path not in matches]
            recognition = Recognition(dataset, list(rows.values()), non_example_paths=non_example_paths)
            return recognition if is_confirmed else None
    return None


def _find_tau_prefix(root: Path, name_recognition: Recognition | None) -> str | None:
    """Return the directory under `root` that has DCASE's lists, if any."""
    prefixes = [""]
    if name_recognition and name_recognition.dataset is TAU:
        prefixes.append(get_common_prefix(posixpath.dirname(row["path"]) for row in name_recognition.rows))
    return next((prefix for prefix in prefixes if is_tau(root / prefix)), None)


def _read_published_dataset(
    root: Path, name_recognition: Recognition, all_paths: list[str]
) -> Recognition | None:
    dataset = name_recognition.dataset
    rows = {row["path"]: row for row in name_recognition.rows}
    paths = sorted(set(all_paths) - set(name_recognition.non_example_paths))
    recognition = Recognition(dataset, non_example_paths=name_recognition.non_example_paths)
    first_row = next(iter(rows.values()))
    unique_rows = _remove_copies(rows) if "label" in first_row else {}
    in_one_directory = len({posixpath.dirname(path) for path in unique_rows}) == 1
    if in_one_directory or _are_in_directories(dataset.directory_regex, unique_rows):
        unmatched_paths = [path for path in paths if path not in rows]
        if unmatched_paths:
            raise InputError(
                f"{root} contains {dataset.name}, but {len(unmatched_paths):,} clips do not have its file "
                f"names ({format_truncated_list(unmatched_paths, 3)}); move them, or set data.pattern or "
                "data.table"
            )
        recognition.rows = [_complete_row(dataset, row) for row in unique_rows.values()]
        _add_omission(recognition, sorted(rows.keys() - unique_rows.keys()), "copies of other clips")
        table_path = _find_file(layouts.list_files(root), dataset.table_name)
        if table_path:
            _apply_table(recognition, root, table_path)
    elif "group" in first_row:
        recognition.rows = _read_class_directories(root, dataset, paths, rows)
    else:
        return None  # The directories are user-defined classes, and `recognize_clips` gives the splits.
    is_complete = "split" not in recognition.rows[0]  # user-defined splits need no complete lists
    _set_official_splits(recognition, root, [row["path"] for row in recognition.rows], is_complete)
    return recognition


def _read_tau(root: Path, prefix: str) -> Recognition:
    rows = [row | {"path": prefix + row["path"]} for row in read_tau_lists(root / prefix)]
    table_paths = [prefix + name for name in ("meta.csv", *TAU_LISTS.values())]
    official_splits = {row["path"]: row.pop("split") for row in rows}
    return Recognition(TAU, rows, table_paths, official_splits=official_splits)


def _remove_copies(rows: dict[str, ManifestRow]) -> dict[str, ManifestRow]:
    """Keep one file of each name: the WAV, and then the one in the outermost directory."""
    preferred_paths: dict[str, str] = {}
    for path in sorted(rows, key=lambda path: (layouts.get_extension(path) != ".wav", path.count("/"))):
        preferred_paths.setdefault(get_stem(path), path)
    return {path: rows[path] for path in sorted(preferred_paths.values())}


def _complete_row(dataset: PublishedDataset, row: ManifestRow) -> ManifestRow:
    """Add the name of the class, and the fields of the directory's name."""
    row = row | {"label": dataset.class_names.get(row["label"], row["label"])}
    if dataset.directory_regex:
        match = re.fullmatch(dataset.directory_regex, get_directory_name(row["path"]))
        if match:
            row |= match.groupdict()
    return row


def _read_class_directories(
    root: Path, dataset: PublishedDataset, paths: list[str], rows: dict[str, ManifestRow]
) -> list[ManifestRow]:
    """Take the classes from the directories and the groups from the names. An added clip is one group."""
    prefix = get_common_prefix(map(posixpath.dirname, paths))
    directory_rows = layouts.read_class_directories(root / prefix, [path[len(prefix) :] for path in paths])
    empty_fields = dict.fromkeys(next(iter(rows.values())), "")
    labeled_rows = []
    directories_by_class: dict[str, str] = {}
    for path, directory_row in zip(paths, directory_rows, strict=True):
        row = rows.get(path, empty_fields | {"group": path})
        label = directory_row["label"]
        published_label = row.get("label")
        expected_label = directories_by_class.setdefault(published_label, label) if published_label else label
        if label != expected_label or label != get_directory_name(path):
            raise InputError(
                f"{root} contains clips of {dataset.name} in directories that are not its classes ({path}); "
                "restore the published directories, or name the {label} and the {group} in data.pattern"
            )
        labeled_rows.append(row | directory_row | {"path": path})
    return labeled_rows


def _apply_table(recognition: Recognition, root: Path, table_path: str) -> None:
    """Keep the clips that the dataset's table lists, with its classes and folds."""
    rows = {get_stem(row["path"]): row for row in recognition.rows}
    table = read_table(root / table_path, recognition.dataset.table_columns)
    stems = [get_stem(row["path"]) for row in table]
    _require_listed_clips(root / table_path, [stem for stem in stems if stem not in rows])
    recognition.rows = []
    for stem, table_row in zip(stems, table, strict=True):
        # A spreadsheet may have reformatted the numbers that name the groups, so those come from the name.
        overrides = {
            name: value for name, value in table_row.items() if value and name not in ("path", "group")
        }
        recognition.rows.append(table_row | rows[stem] | overrides)
    recognition.table_paths.append(table_path)
    unlisted_paths = sorted(rows[stem]["path"] for stem in rows.keys() - set(stems))
    _add_omission(recognition, unlisted_paths, f"clips that are not in {table_path}")


def _set_official_splits(
    recognition: Recognition, root: Path, paths: Sequence[str], is_complete: bool = False
) -> None:
    """With `is_complete`, raise `InputError` if a list is missing, or a listed clip of a present class."""
    dataset = recognition.dataset
    file_paths = layouts.list_files(root) if dataset.list_names else []
    optional_paths = {split: _find_file(file_paths, name) for split, name in dataset.list_names.items()}
    list_paths = {split: path for split, path in optional_paths.items() if path}
    if not list_paths:
        recognition.official_splits = get_splits_from_names(dataset, paths)
        return
    listed_splits = read_lists(root, list_paths, dataset)
    if is_complete:
        _check_lists(recognition, root, list_paths, listed_splits)
    recognition.official_splits = get_splits_from_lists(listed_splits, paths, "train")
    recognition.table_paths += list_paths.values()


def _check_lists(
    recognition: Recognition, root: Path, list_paths: dict[str, str], listed_splits: dict[ListKey, str]
) -> None:
    present_keys = {get_list_key(row["path"]) for row in recognition.rows}
    labels = {label for label, _ in present_keys}
    for split, name in recognition.dataset.list_names.items():
        if split not in list_paths:
            raise InputError(f"{root} contains {recognition.dataset.name} without its {name}; restore it")
        keys = [key for key, listed_split in listed_splits.items() if listed_split == split]
        missing_names = ["/".join(key) for key in keys if key[0] in labels and key not in present_keys]
        _require_listed_clips(root / list_paths[split], missing_names)
        if present_keys.isdisjoint(keys):
            raise InputError(f"{root / list_paths[split]} lists none of the clips; restore it")
    absent_labels = {label for label, _ in listed_splits} - labels
    _add_omission(recognition, sorted(absent_labels), "listed classes that have no directory")


def _require_listed_clips(path: Path, missing_names: Sequence[str]) -> None:
    if missing_names:
        raise InputError(
            f"{len(missing_names):,} clips that {path} lists are missing: "
            f"{format_truncated_list(missing_names)}"
        )


def _add_omission(recognition: Recognition, names: Sequence[str], kind: str) -> None:
    recognition.omissions += describe_omission(names, kind)


def _find_file(paths: list[str], name: str | None) -> str | None:
    """Return the outermost file called `name`, ignoring case."""
    matches = [path for path in paths if name and posixpath.basename(path).lower() == name]
    return min(matches, key=lambda path: path.count("/"), default=None)


def _are_in_directories(regex: str | None, rows: dict[str, ManifestRow]) -> bool:
    names = {get_directory_name(path) for path in rows}
    if not regex or not names:
        return False
    return all(re.fullmatch(regex, name) for name in names)
