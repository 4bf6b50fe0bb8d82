"""The partition of items into training, validation and test without leakage, whatever the items are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.tasks.datasets.content import Copies
from sharpscape.tasks.datasets.manifests.source import SplitSettings
from sharpscape.tasks.datasets.manifests.tables import ManifestRow
from sharpscape.tasks.datasets.splits.assignment import Splitter, get_unseen_domains
from sharpscape.tasks.datasets.splits.folds import assign_folds, list_fold_names

NO_LABEL = ""  # of every item of data that has no classes
DEFAULT_TEST_FRACTION = 0.2  # of each class; conventional
DEFAULT_VALIDATION_FRACTION = 0.1  # of each class's files that are not test files; conventional

_MIN_FOLDS_FOR_VALIDATION = 3  # one each for testing, validation and training

ExclusionReason = Literal["unseen", "group", "copy"]

_EXCLUSION_TEXTS: dict[ExclusionReason, str] = {
    "unseen": "of unseen domains that share a group with training",
    "group": "that share a group with the test or validation data",
    "copy": "that are copies of one in another split",
}


@dataclass(frozen=True, order=True)
class Item:
    path: str  # relative to the dataset's directory
    label: str
    domain: str | None = None
    group: str | None = None
    city: str | None = None

    def to_record(self) -> dict[str, str | None]:
        """Return the columns of a predictions file. The values, in this order, enter the hash of a split."""
        return {
            "path": self.path,
            "label": self.label,
            "domain": self.domain,
            "group": self.group,
            "city": self.city,
        }


@dataclass(frozen=True)
class Exclusion:
    """The reason why a file is in no split."""

    path: str
    reason: ExclusionReason
    other_path: str  # the file, in a split, that it would leak into or from


@dataclass(frozen=True)
class Partition:
    train: list[Item]
    valid: list[Item]
    test: list[Item]
    left_out: dict[Item, Exclusion]
    deferred: Sequence[Item] = ()  # of unseen domains, which another fold tests

    @property
    def splits(self) -> dict[str, list[Item]]:
        return {"train": self.train, "valid": self.valid, "test": self.test}

    @property
    def splits_by_path(self) -> dict[str, str]:
        return {item.path: split for split, items in self.splits.items() for item in items}

    @property
    def labels(self) -> dict[str, str]:
        """The label of every file by path, including the excluded files."""
        all_items = chain(*self.splits.values(), self.left_out, self.deferred)
        return {item.path: item.label for item in all_items}

    @property
    def paths(self) -> list[str]:
        return list(self.labels)

    @property
    def classes(self) -> list[str]:
        return sorted({item.label for item in self.train})

    @property
    def untested_classes(self) -> list[str]:
        """The classes without a test file, which the test accuracy does not cover."""
        return sorted(set(self.classes) - {item.label for item in self.test})

    @property
    def unseen_domains(self) -> list[str]:
        seen_domains = {item.domain for item in self.train + self.valid}
        return sorted({item.domain for item in self.test if item.domain and item.domain not in seen_domains})

    def count_left_out(self) -> dict[ExclusionReason, int]:
        return Counter(exclusion.reason for exclusion in self.left_out.values())


def make_item(row: ManifestRow) -> Item:
    return Item(row["path"], row["label"], row.get("domain"), row.get("group"), row.get("city") or None)


def partition_rows(
    rows: Sequence[ManifestRow],
    settings: SplitSettings,
    units: Mapping[str, str],
    as_listed: bool,
    copies: Copies = (),
    noun: str = "files",
) -> Partition:
    """Split `rows`. A given test or validation set is kept, and other items of its `units` are excluded.

    With `settings.folds` and no `settings.fold`, the first fold is the test set.
    """
    unseen_domains = get_unseen_domains(settings, rows)
    splitter = Splitter(rows, units, unseen_domains)
    test_fold = settings.fold or 1
    folds = assign_folds(rows, units, settings.folds, unseen_domains) if settings.folds else {}
    if folds:
        test = splitter.take_fold("test", folds, test_fold)
    else:
        test = splitter.take_split("test", settings.test, 0 if as_listed else DEFAULT_TEST_FRACTION)
    overlap = [] if as_listed else splitter.take_overlap(test)

    if settings.validation == "test":  # the test items select the epoch, as in the paper
        valid = []
    elif settings.folds and _validates_on_fold(rows, settings):
        valid = splitter.take_fold("valid", folds, test_fold % settings.folds + 1)
    else:
        default_fraction = 0 if as_listed else DEFAULT_VALIDATION_FRACTION
        valid = splitter.take_split("valid", settings.validation, default_fraction)
    if not as_listed:
        overlap += splitter.take_overlap(valid)
    train = splitter.remaining_paths

    # An item of an unseen domain belongs to one fold too, so that pooling the folds counts it once.
    unseen_paths: list[str] = []
    deferred_paths: list[str] = []
    for row in rows:
        if row.get("domain") in unseen_domains:
            is_tested = not folds or folds[row["path"]] == test_fold
            (unseen_paths if is_tested else deferred_paths).append(row["path"])
    seen_units = {units[path] for path in valid + train}
    unseen_overlap = [path for path in unseen_paths if units[path] in seen_units]
    exclusions = _explain_overlap(overlap, valid + test, units, copies, "group")
    exclusions += _explain_overlap(unseen_overlap, valid + train, units, copies, "unseen")
    test += [path for path in unseen_paths if units[path] not in seen_units]

    items = {row["path"]: make_item(row) for row in rows}
    partition = Partition(
        train=[items[path] for path in train],
        valid=[items[path] for path in valid],
        test=[items[path] for path in sorted(test)],
        left_out={items[exclusion.path]: exclusion for exclusion in exclusions},
        deferred=[items[path] for path in deferred_paths],
    )
    defect = _find_defect(partition, settings, as_listed, unseen_domains, noun)
    if defect:
        raise InputError(". ".join([defect, *describe_left_out(partition.count_left_out(), noun)]))
    return partition


def _validates_on_fold(rows: Sequence[ManifestRow], settings: SplitSettings) -> bool:
    """Without groups, only the data's own folds are known to keep related items together."""
    fold_count = len(list_fold_names(rows))
    return settings.validation is None and "group" not in rows[0] and fold_count >= _MIN_FOLDS_FOR_VALIDATION


def describe_left_out(counts: Mapping[ExclusionReason, int], noun: str) -> list[str]:
    return [f"Left out: {count:,} {noun} {_EXCLUSION_TEXTS[reason]}" for reason, count in counts.items()]


def _explain_overlap(
    overlap: Sequence[str],
    kept_paths: Sequence[str],
    units: Mapping[str, str],
    copies: Copies,
    default_reason: ExclusionReason,
) -> list[Exclusion]:
    """Pair each path of `overlap` with the file of `kept_paths` that is its copy or shares its unit."""
    kept_path_set = set(kept_paths)
    paths_by_unit = {units[path]: path for path in kept_paths}
    originals: dict[str, str] = {}
    for paths in copies:
        if not kept_path_set.isdisjoint(paths):
            originals |= dict.fromkeys(paths, min(kept_path_set.intersection(paths)))
    return [
        Exclusion(path, "copy", originals[path])
        if path in originals
        else Exclusion(path, default_reason, paths_by_unit[units[path]])
        for path in sorted(overlap)
    ]


def _find_defect(
    dataset: Partition, settings: SplitSettings, as_listed: bool, unseen_domains: set[str], noun: str
) -> str | None:
    """Return the reason why no study can run on `dataset`, if any."""
    splits = {"training": dataset.train, "validation": dataset.valid, "test": dataset.test}
    may_be_empty = {
        "training": False,
        "validation": as_listed or settings.validation == "test",
        "test": as_listed,
    }
    for name, items in splits.items():
        if not items and not may_be_empty[name]:
            return f"no {noun} are left for {name}; there are too few distinct {noun} or groups to split"
    if len(dataset.classes) < 2 and dataset.classes != [NO_LABEL]:
        return f"all training {noun} have the label {dataset.classes[0]!r}; a study needs two"
    for name in ("test", "validation"):
        unknown_labels = sorted({item.label for item in splits[name]} - set(dataset.classes))
        if unknown_labels:
            return f"{name} {noun} have labels that training lacks: {format_truncated_list(unknown_labels)}"
    untestable_domains = sorted(unseen_domains - set(dataset.unseen_domains))
    if untestable_domains:
        return (
            f"all {noun} of {format_truncated_list(untestable_domains)} share a group or their content with "
            "training, so none can be tested"
        )
    return None
