"""The units of files that must share a split, and the leaks where they do not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from sharpscape.tasks.datasets.components import merge_linked_names
from sharpscape.tasks.datasets.content import Copies
from sharpscape.tasks.datasets.manifests.tables import ManifestRow
from sharpscape.tasks.datasets.splits.parallel_recordings import strip_leading_zeros

Relation = Literal["copy", "group", "take"]

_SPLIT_ORDER = ("train", "valid", "test")


@dataclass(frozen=True, order=True)
class Leak:
    """A validation or test file, and a related file that is used for training or model selection."""

    path: str
    split: str
    relation: Relation
    other_path: str
    other_split: str

    def to_record(self) -> dict[str, str]:
        return {
            "path": self.path,
            "split": self.split,
            "relation": self.relation,
            "other_path": self.other_path,
            "other_split": self.other_split,
        }


def get_unit_name(row: ManifestRow) -> str:
    return row.get("group") or row["path"]


def compute_units(rows: Sequence[ManifestRow], copies: Copies) -> dict[str, str]:
    """Map each path to a name for the set of files that groups and copies connect to it.

    An unconnected group or file keeps its name, so copies do not change the split of other units.
    """
    names = {row["path"]: get_unit_name(row) for row in rows}
    links = [(names[paths[0]], names[path]) for paths in (*copies, *list_groups(rows)) for path in paths]
    merged_names = merge_linked_names(link for link in links if link[0] != link[1])
    return {path: merged_names.get(name, name) for path, name in names.items()}


def list_groups(rows: Sequence[ManifestRow]) -> list[list[str]]:
    """Return the paths of each group. Numbers in the groups' names compare as numbers."""
    keys = {group: strip_leading_zeros(group) for group in {row.get("group") for row in rows} if group}
    groups = defaultdict(list)
    for row in rows:
        if row.get("group"):
            groups[keys[row["group"]]].append(row["path"])
    return list(groups.values())


def find_leaks(
    splits: Mapping[str, str], related_paths: Mapping[Relation, Iterable[Sequence[str]]]
) -> list[Leak]:
    """Return a leak for each file that is related to one of an earlier split. `splits` is keyed by path."""
    leaks: dict[str, Leak] = {}
    for relation, path_sets in related_paths.items():
        for path_set in path_sets:
            paths = [path for path in path_set if path in splits]
            first_path = min(paths, key=lambda path: _SPLIT_ORDER.index(splits[path]), default="")
            for path in paths:
                if splits[path] != splits[first_path]:
                    leaks.setdefault(path, Leak(path, splits[path], relation, first_path, splits[first_path]))
    return sorted(leaks.values())
