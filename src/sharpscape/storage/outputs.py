"""Checking, before any work, that an output can be written and does not replace a user's file.

A file is recognized by its content. That needs no list of written files, so it also works after a kill
and for directories of release 0.1.0.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list

CREATOR = "sharpscape"  # in the metadata of figures

_SAMPLE_BYTES = 1 << 16  # read from each end of a file; covers the headers and metadata that are matched


@dataclass(frozen=True)
class FileSignature:
    """A regular expression that matches the start of each file of one kind that sharpscape writes.

    With `includes_end`, it is matched against the first and the last 64 KiB together.
    """

    pattern: bytes
    includes_end: bool = False

    def matches_file(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
            if self.includes_end:
                file.seek(max(file.tell(), path.stat().st_size - _SAMPLE_BYTES))
                sample += file.read()
        return re.match(self.pattern, sample, re.DOTALL) is not None


def build_record_signature(first_key: str) -> FileSignature:
    """Match a JSON record in which `first_key` follows `format_version`."""
    return FileSignature(rb'\{\s*"format_version": \d+,\s*"%s": ' % first_key.encode())


def build_page_signature(title_pattern: bytes) -> FileSignature:
    """Match an HTML page that extends rendering/page.html, by its icon link and its `.sketches` style."""
    return FileSignature(
        rb'<!doctype html>.*?<link rel="icon" href="data:,">\s*<title>%s</title>.*?\.sketches '
        % title_pattern
    )


LOCK_SIGNATURE = FileSignature(rb"\Z")
TENSOR_FILE_SIGNATURE = FileSignature(rb'.{8}\{"__metadata__":\{"sharpscape":')

_CURRENT_FIGURE_PATTERN = rb"\x89PNG.*?Software\0%b|%%PDF.*?/Creator \(%b\)" % (
    CREATOR.encode(),
    CREATOR.encode(),
)
# Release 0.1.0 left matplotlib as the creator. Its PNG files have 200 dpi, and its PDF files no date.
_LEGACY_FIGURE_PATTERN = (
    rb"\x89PNG.*?Software\0Matplotlib.*?pHYs\0\0\x1e\xc2|%PDF(?!.*/CreationDate).*?\(Matplotlib "
)


def build_figure_signature(has_stored_result: bool) -> FileSignature:
    """Match a figure. One of release 0.1.0 matches only if the result that it shows is stored too."""
    patterns = [_CURRENT_FIGURE_PATTERN]
    if has_stored_result:
        patterns.append(_LEGACY_FIGURE_PATTERN)
    return FileSignature(b"|".join(patterns), includes_end=True)


def require_writable(path: Path) -> None:
    """Raise `InputError` unless a file can be created or replaced at `path`."""
    if path.is_dir():
        raise InputError(f"cannot write the file {path}, which is a directory; choose another path")
    ancestor = next(parent for parent in path.parents if os.path.lexists(parent))
    if not ancestor.is_dir():
        raise InputError(f"cannot write {path}, since {ancestor} is not a directory; choose another path")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}, since {ancestor} is read-only; choose another path")


def require_replaceable(outputs: Mapping[Path, FileSignature], inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` unless each output is absent or matches its signature, and is none of `inputs`."""
    input_paths = [path for path in inputs if path.exists()]
    for path in outputs:
        require_writable(path)
        if path.exists() and any(map(path.samefile, input_paths)):
            raise InputError(
                f"the output would replace {path}, which is an input; choose another output path"
            )
    reject_foreign_files(
        [
            path
            for path, signature in outputs.items()
            if os.path.lexists(path) and not signature.matches_file(path)
        ]
    )


def reject_foreign_files(paths: list[Path]) -> None:
    if paths:
        raise InputError(
            f"the output would replace {format_truncated_list(paths)}, which sharpscape did not write as "
            "this output; choose another output path, or move the existing files"
        )
