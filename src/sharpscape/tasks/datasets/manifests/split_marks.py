"""Splits that the data marks without a field named split: in a directory level, or in another column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.tasks.datasets.manifests.layouts import SPLITS
from sharpscape.tasks.datasets.manifests.tables import ManifestRow


@dataclass(frozen=True)
class SplitMarks:
    origin: str  # the column or directories that mark them, as a noun phrase
    splits: Mapping[str, str]  # train, valid or test, by path
    column: str = ""  # the heading, if the origin is a column


def find_split_marks(rows: Sequence[ManifestRow]) -> list[SplitMarks]:
    """Return the distinct splits that columns of `rows` mark, or else those that directory levels mark."""
    if "split" in rows[0]:
        return []
    columns = ((name, [row.get(name, "") for row in rows]) for name in rows[0])
    levels = (("", names) for names in _generate_directory_levels(rows))
    return _select_marks(rows, columns) or _select_marks(rows, levels)


def require_single_marks(candidates: Sequence[SplitMarks]) -> None:
    if len(candidates) > 1:
        raise InputError(
            f"{' and '.join(marks.origin for marks in candidates)} mark different splits; name the one to "
            "use split, in the table's header, data.columns or data.pattern"
        )


def _select_marks(rows: Sequence[ManifestRow], fields: Iterator[tuple[str, list[str]]]) -> list[SplitMarks]:
    """Return the `fields` that mark splits. Each is a heading ('' for a directory level) and its values."""
    labels = [row["label"] for row in rows]
    candidates: list[SplitMarks] = []
    for column, values in fields:
        splits = {value: SPLITS.get(value.lower(), "") for value in set(values)}
        if all(splits.values()) and len(set(splits.values())) > 1 and values != labels:
            splits_by_path = {row["path"]: splits[value] for row, value in zip(rows, values, strict=True)}
            if all(splits_by_path != other.splits for other in candidates):
                origin = (
                    f"the field {column}"
                    if column
                    else f"the directories {format_truncated_list(sorted(splits))}"
                )
                candidates.append(SplitMarks(origin, splits_by_path, column))
    return candidates


def _generate_directory_levels(rows: Sequence[ManifestRow]) -> Iterator[list[str]]:
    """Yield each level's names, counted from the root and then from the files, since depths may vary."""
    directories = [row["path"].split("/")[:-1] for row in rows]
    for ordered_directories in (directories, map(reversed, directories)):
        yield from map(list, zip(*ordered_directories, strict=False))
