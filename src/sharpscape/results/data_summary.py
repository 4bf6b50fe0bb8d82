"""The `data` section of results.json: how a study's data was split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean

from sharpscape.storage.serialization import declare_keys


@declare_keys("path", "other_path")
@dataclass(frozen=True)
class CopyRecord:
    """An item that is in no split because it is a copy of `other_path`."""

    path: str
    other_path: str


@declare_keys("path", "split", "relation", "other_path", "other_split")
@dataclass(frozen=True)
class LeakRecord:
    """Two related items in different splits. `relation` is "copy", "group" or "take"."""

    path: str
    split: str
    relation: str
    other_path: str
    other_split: str


@declare_keys("name", "higher_is_better")
@dataclass(frozen=True)
class MetricSummary:
    """What a study's runs are scored by, if that is not accuracy."""

    name: str
    higher_is_better: bool


MEAN_LOSS = MetricSummary("mean_loss", higher_is_better=False)  # of data without classes or a metric


@declare_keys(
    "classes",
    ("unseen", "unseen_domains"),
    "has_groups",
    ("clips", "split_sizes"),
    ("train_clips", "train_domain_sizes"),
    ("test_clips", "test_domain_sizes"),
    ("test_classes", "test_class_sizes"),
    ("left_out", "unseen_exclusion_count"),
    ("left_out_by_group", "group_exclusion_count"),
    ("left_out_copies", "excluded_copies"),
    ("legacy_split", "is_legacy_split"),
    ("trained_official_test_clips", "trained_official_test_paths"),
    ("trained_held_out_clips", "trained_held_out_paths"),
    "held_out_by",
    ("non_example_clips", "non_example_paths"),
    "near_duplicates",
    "notes",
    "leaks",
    ("untested", "untested_classes"),
    ("chosen_on_test", "is_chosen_on_test"),
    ("discarded", "discarded_fraction"),
    ("damaged_clips", "corrupt_paths"),
    "item_noun",
    "metric",
    omit_if_default=["item_noun", "metric"],
)
@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """Sizes count items, such as clips, of which each may give several examples."""

    classes: tuple[str, ...] = ()
    unseen_domains: tuple[str, ...] = ()
    has_groups: bool = False
    split_sizes: dict[str, int]
    train_domain_sizes: dict[str, int] = field(default_factory=dict)
    test_domain_sizes: dict[str, int] = field(default_factory=dict)
    test_class_sizes: dict[str, int] = field(default_factory=dict)
    unseen_exclusion_count: int = 0  # items of unseen domains that share a group with training
    group_exclusion_count: int = 0  # items that share a group with a given test or validation item
    excluded_copies: tuple[CopyRecord, ...] = ()
    is_legacy_split: bool = False  # split as by release 0.1.0
    trained_official_test_paths: tuple[str, ...] = ()
    trained_held_out_paths: tuple[str, ...] = ()
    held_out_by: str | None = None  # what marks `trained_held_out_paths` for testing or validation
    non_example_paths: tuple[str, ...] = ()  # files that the dataset does not publish as examples
    near_duplicates: bool | None = (
        True  # whether copies include similar files; None if the items are not files
    )
    notes: tuple[str, ...] = ()
    leaks: tuple[LeakRecord, ...] | None = None  # None in results of release 0.1.0, which did not check
    untested_classes: tuple[str, ...] = ()
    is_chosen_on_test: bool = False  # whether the test split also serves as the validation split
    discarded_fraction: float = 0.0  # of the input, by cropping
    corrupt_paths: tuple[str, ...] = ()
    item_noun: str | None = (
        None  # plural; set by the tasks that use the shared splitting, unlike release 0.1.0
    )
    metric: MetricSummary | None = None  # None for accuracy


def pool_fold_summaries(folds: Sequence[DataSummary]) -> DataSummary:
    """Test sizes are sums over the folds, and other sizes their rounded means."""

    def sum_counts(counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
        return dict(sum(map(Counter, counts), Counter[str]()))

    def average_counts(counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
        names = dict.fromkeys(chain(*counts))
        return {name: round(fmean(fold_counts.get(name, 0) for fold_counts in counts)) for name in names}

    def merge_items[T](item_lists: Sequence[Sequence[T]]) -> tuple[T, ...]:
        return tuple(dict.fromkeys(chain(*item_lists)))

    split_sizes = [fold.split_sizes for fold in folds]
    test_class_sizes = sum_counts([fold.test_class_sizes for fold in folds])
    return replace(
        folds[0],
        split_sizes=average_counts(split_sizes) | {"test": sum_counts(split_sizes)["test"]},
        train_domain_sizes=average_counts([fold.train_domain_sizes for fold in folds]),
        test_domain_sizes=sum_counts([fold.test_domain_sizes for fold in folds]),
        test_class_sizes=test_class_sizes,
        unseen_exclusion_count=sum(fold.unseen_exclusion_count for fold in folds),
        group_exclusion_count=sum(fold.group_exclusion_count for fold in folds),
        excluded_copies=merge_items([fold.excluded_copies for fold in folds]),
        trained_official_test_paths=merge_items([fold.trained_official_test_paths for fold in folds]),
        trained_held_out_paths=merge_items([fold.trained_held_out_paths for fold in folds]),
        leaks=merge_items([fold.leaks or () for fold in folds]),
        untested_classes=tuple(name for name in folds[0].untested_classes if name not in test_class_sizes),
    )
