"""The tables and lists next to a dataset's files, and whether each can serve as its table."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sharpscape.core.errors import InputError
from sharpscape.storage.csv_reading import MissingHeaderError
from sharpscape.tasks.datasets.manifests import layouts
from sharpscape.tasks.datasets.manifests.layouts import FileType, get_extension, get_stem
from sharpscape.tasks.datasets.manifests.tables import HEADINGS, read_table

_TABLE_EXTENSIONS = frozenset({".csv", ".tsv"})
_TEXT_EXTENSIONS = frozenset({".json", ".jsonl", ".list", ".lst", ".scp", ".txt"})  # if they name files
_BINARY_EXTENSIONS = frozenset({".numbers", ".ods", ".parquet", ".xls", ".xlsx"})
# Prose, which may credit the files by name.
_DOCUMENT_REGEX = re.compile("readme|licen[cs]e|credits|attribution", re.IGNORECASE)
_SAMPLE_BYTES = 1 << 20  # read from each file; thousands of lines, which bounds the time for a large one
# A name without its extension, such as 7, can occur by chance, so this fraction of the lines must have one.
_MIN_STEM_LINE_FRACTION = 0.5


@dataclass(frozen=True)
class SidecarTable:
    path: str  # relative to the dataset's directory
    item_stems: frozenset[str] | None  # of the files that its start names; None for a binary file
    defect: str | None  # why it cannot be read as a table of the files

    @property
    def may_describe_items(self) -> bool:
        return self.item_stems is None or bool(self.item_stems)


def find_sidecar_tables(
    root: Path, file_type: FileType, is_used: Callable[[Path], bool] = lambda path: False
) -> list[SidecarTable]:
    """Return the unused tables in the directories from `root` to the files, and one level below each."""
    paths = layouts.list_files(root)
    item_paths = list(filter(file_type.matches_path, paths))
    prefix = layouts.get_common_prefix(item_paths)
    stems_by_name = {posixpath.basename(path): get_stem(path) for path in item_paths}
    # A file such as 7.txt beside 7.wav annotates that file only.
    annotation_stems = {posixpath.splitext(path)[0] for path in item_paths}
    tables = []
    for path in paths:
        extension = get_extension(path)
        if extension not in _TABLE_EXTENSIONS | _TEXT_EXTENSIONS | _BINARY_EXTENSIONS:
            continue
        is_nearby = prefix.startswith(layouts.get_common_prefix([posixpath.dirname(path)]))
        if not is_nearby or posixpath.splitext(path)[0] in annotation_stems or is_used(root / path):
            continue
        if extension in _BINARY_EXTENSIONS:
            tables.append(SidecarTable(path, None, "only text tables are read; save it as CSV"))
        elif extension in _TABLE_EXTENSIONS or not _DOCUMENT_REGEX.search(get_stem(path)):
            item_stems = _find_item_stems(root / path, stems_by_name, file_type)
            if item_stems:
                tables.append(SidecarTable(path, item_stems, _find_defect(root / path)))
            elif extension in _TABLE_EXTENSIONS:
                tables.append(SidecarTable(path, item_stems, "it names none of the files"))
    return tables


def _find_item_stems(path: Path, stems_by_name: dict[str, str], file_type: FileType) -> frozenset[str]:
    """Return the stems of the files that the file names. It needs no header, delimiter or valid encoding."""
    if not path.is_file():  # a broken link
        return frozenset()
    with path.open("rb") as file:
        contents = file.read(_SAMPLE_BYTES)
    text = contents.decode("utf-8-sig", errors="ignore").replace("\0", "")  # UTF-16 has NULs
    lines = [_split_tokens(line) for line in text.splitlines() if line.strip()]
    names = stems_by_name.keys() & set().union(*lines)
    if names:
        return frozenset(stems_by_name[name] for name in names)
    stems = set(stems_by_name.values())
    matches = [stems & {*tokens, *map(get_stem, filter(file_type.matches_path, tokens))} for tokens in lines]
    if sum(map(bool, matches)) > _MIN_STEM_LINE_FRACTION * len(lines):
        return frozenset().union(*matches)
    return frozenset()


def _split_tokens(line: str) -> set[str]:
    """Return every cell and path component of a line, both whole and split at spaces."""
    cells = re.split(r'[,;|\t"/\\]', line)
    return {token for cell in cells for token in (cell.strip(), *cell.split())}


def _find_defect(path: Path) -> str | None:
    try:
        read_table(path)
    except MissingHeaderError:
        return f"it has no header with a column for the files, such as {HEADINGS['path'][0]!r}"
    except InputError as error:
        return str(error)
    return None
