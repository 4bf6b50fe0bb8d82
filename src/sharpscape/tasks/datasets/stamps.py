"""File stamps, by which a cache detects that a file has changed without reading it."""

import os
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list

# Part of each stamp. Incremented when decoding changes, so that every file is decoded and checked again.
_DECODER_VERSION = 2


def read_stamps(root: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return a string of the size and modification times for each of `paths` that exists."""
    stamps = {}
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(os.path.join(root, path))  # noqa: PTH116, PTH118  (a third of pathlib's time)
            stamps[path] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {_DECODER_VERSION}"
    return stamps


def require_files(root: Path, paths: Iterable[str], existing_paths: Container[str]) -> None:
    missing_paths = [path for path in paths if path not in existing_paths]
    if missing_paths:
        raise InputError(
            f"{len(missing_paths):,} listed files are missing from {root}: "
            f"{format_truncated_list(missing_paths)}"
        )


def is_writable_cache(directory: Path) -> bool:
    """Return whether this process may create `directory`, or may write to it and to its files."""
    if not directory.is_dir():
        return os.access(next(parent for parent in directory.resolve().parents if parent.exists()), os.W_OK)
    files = filter(Path.is_file, directory.glob("[!.]*"))  # a hidden one is another process's partial file
    return all(os.access(path, os.W_OK) for path in (directory, *files))
