"""A published dataset's structure, and what was recognized of it in a directory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sharpscape.core.errors import format_truncated_list
from sharpscape.tasks.datasets.manifests.tables import ManifestRow


@dataclass(frozen=True)
class PublishedDataset:
    name: str
    description: str  # of its classes and groups, for the user
    # Matches a file name without its extension. Its named groups are the file's fields; without a group
    # `label`, the file's directory is its class.
    stem_regex: str
    class_names: Mapping[str, str] = field(default_factory=dict)  # by the code in the file name
    directory_regex: str | None = None  # matches the files' directories, where there are several
    # For file names that other data has too: matches the directories that confirm the dataset.
    confirming_regex: str | None = None
    excluded_regex: str | None = None  # occurs in the paths of files that are not examples
    test_stem_regex: str | None = None  # matches the official test files
    list_names: Mapping[str, str] = field(default_factory=dict)  # of the official lists, by split
    table_name: str | None = None  # in lower case
    table_columns: Mapping[str, str] = field(default_factory=dict)
    other_tables_regex: str | None = None  # occurs in the paths of its tables that a study does not need


@dataclass
class Recognition:
    dataset: PublishedDataset
    rows: list[ManifestRow] = field(default_factory=list)
    table_paths: list[str] = field(default_factory=list)  # the tables and lists that were read
    omissions: list[str] = field(default_factory=list)  # sentences about the files that are not in `rows`
    official_splits: dict[str, str] = field(default_factory=dict)  # by path; a file may have none
    non_example_paths: list[str] = field(default_factory=list)  # files that are published with the examples

    @property
    def groups(self) -> dict[str, str]:
        """Each file's group by path; empty for a dataset without groups."""
        return {row["path"]: row["group"] for row in self.rows if "group" in row}

    def includes_table(self, path: str) -> bool:
        """Return whether the table or list at `path` was published with the dataset."""
        return path in self.table_paths or contains_match(self.dataset.other_tables_regex, path)


def describe_omission(names: Sequence[str], kind: str) -> list[str]:
    """Return a list of one sentence, or an empty list if `names` is empty."""
    return [f"Left out {len(names):,} {kind}: {format_truncated_list(names, 2)}."] if names else []


def contains_match(regex: str | None, text: str) -> bool:
    return regex is not None and re.search(regex, text) is not None
