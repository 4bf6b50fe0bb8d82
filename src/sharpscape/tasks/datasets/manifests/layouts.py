"""Listing of a dataset's files, and the layouts that need neither a pattern nor a table."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.tasks.datasets.manifests.tables import ManifestRow

ListKey = tuple[str, str]  # a file's directory name and stem, by which a list identifies it

# The accepted names of the splits, in directory names and in a `split` column.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "valid": ("dev", "val", "valid", "validation"),
    "test": ("test", "testing", "eval", "evaluate", "evaluation"),
}
SPLITS = {
    word + suffix: split
    for split, words in _SPLIT_WORDS.items()
    for word in words
    for suffix in ("", "set", "_set", "_data")
}


def read_class_directories(root: Path, paths: Sequence[str]) -> list[ManifestRow]:
    """Return a row for each of `paths`, which are CLASS/... or SPLIT/CLASS/...."""
    path_parts = [path.split("/") for path in paths]
    paths_outside_splits = [
        "/".join(parts) for parts in path_parts if len(parts) < 3 or parts[0].lower() not in SPLITS
    ]
    # A single directory that is named like a split may be a class: `train` is also a vehicle.
    if paths_outside_splits and len({SPLITS.get(parts[0].lower()) for parts in path_parts} - {None}) > 1:
        raise InputError(
            f"{root} has directories named for splits, but {len(paths_outside_splits):,} files are not in "
            "train/CLASS, validation/CLASS or test/CLASS "
            f"({format_truncated_list(paths_outside_splits, 3)}); "
            "move them, or set data.pattern"
        )
    unlabeled_paths = [parts[0] for parts in path_parts if len(parts) == 1]
    if unlabeled_paths:
        raise InputError(
            f"{len(unlabeled_paths):,} files in {root} are in no class directory "
            f"({format_truncated_list(unlabeled_paths, 3)}); "
            "move them, or set data.pattern or data.table"
        )
    fields = ("label",) if paths_outside_splits else ("split", "label")
    return [{"path": "/".join(parts), **dict(zip(fields, parts, strict=False))} for parts in path_parts]


def get_split_mark(row: ManifestRow) -> str:
    mark = row.get("split", "train").lower()
    if mark not in SPLITS:
        raise InputError(f"the split {mark!r} is none of train, validation and test; rename it")
    return SPLITS[mark]


def list_files(root: Path) -> list[str]:
    """Return the sorted POSIX paths, relative to `root`, of all files under it that are not hidden."""
    paths = []
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        prefix = "".join(f"{part}/" for part in Path(directory).relative_to(root).parts)
        paths += [prefix + name for name in names if not name.startswith(".")]
    return sorted(paths)


@dataclass(frozen=True)
class FileType:
    """The files that a task reads."""

    name: str  # as in "audio files"
    extensions: frozenset[str]

    def matches_path(self, path: str) -> bool:
        return get_extension(path) in self.extensions

    def list_paths(self, root: Path) -> list[str]:
        """Return the matching files under `root`. Raise `InputError` without any, or for a non-UTF-8 name."""
        paths = list(filter(self.matches_path, list_files(root)))
        # Bytes that are not UTF-8 arrive as surrogates, which decoders and the tables cannot encode.
        misencoded_paths = [ascii(path) for path in paths if re.search("[\udc80-\udcff]", path)]
        if misencoded_paths:
            raise InputError(
                f"{len(misencoded_paths):,} files' names are not UTF-8; rename them: "
                f"{format_truncated_list(misencoded_paths)}"
            )
        if not paths:
            raise InputError(f"{root} contains no {self.name} files ({', '.join(sorted(self.extensions))})")
        return paths

    def expand_directories(self, paths: Sequence[Path]) -> list[Path]:
        """Replace each directory among `paths` by the matching files under it."""
        file_paths: list[Path] = []
        for path in paths:
            file_paths += [path / name for name in self.list_paths(path)] if path.is_dir() else [path]
        return file_paths

    def count_other_files(self, root: Path) -> dict[str, int]:
        """Count the other files by extension, under the innermost directory that has all matching ones."""
        paths = list_files(root)
        prefix = get_common_prefix(filter(self.matches_path, paths))
        other_paths = [path for path in paths if path.startswith(prefix) and not self.matches_path(path)]
        return dict(Counter(get_extension(path) or "no extension" for path in other_paths).most_common())


def get_list_key(path: str) -> ListKey:
    return get_directory_name(path), get_stem(path)


def get_extension(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def get_stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def get_directory_name(path: str) -> str:
    return posixpath.basename(posixpath.dirname(path))


def get_common_prefix(paths: Iterable[str]) -> str:
    """Return the innermost directory that contains all `paths`, with a trailing slash; '' for the root."""
    directory = posixpath.commonpath({posixpath.dirname(path) for path in paths} or {""})
    return f"{directory}/" if directory else ""
