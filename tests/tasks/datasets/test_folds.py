from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharpscape import InputError
from sharpscape.tasks.datasets.manifests.source import SplitSettings
from sharpscape.tasks.datasets.splits.leaks import compute_units
from sharpscape.tasks.datasets.splits.partition import partition_rows


def partition_folds(rows, fold_count, **settings):
    units = compute_units(rows, ())
    return [
        partition_rows(rows, SplitSettings(folds=fold_count, fold=fold, **settings), units, as_listed=False)
        for fold in range(1, fold_count + 1)
    ]


@given(st.lists(st.integers(1, 5), min_size=40, max_size=60), st.integers(2, 6))
def test_cut_folds_test_each_item_once_and_keep_groups_whole(group_sizes, fold_count):
    rows = [
        {"path": f"{domain}{group}-{index}", "label": "ab"[group % 2], "group": f"g{group}", "domain": domain}
        for group, size in enumerate(group_sizes)
        for index in range(size)
        for domain in ("near", "far")
    ]
    partitions = partition_folds(rows, fold_count, unseen=["far"])
    assert sorted(item.path for fold in partitions for item in fold.test) == sorted(
        row["path"] for row in rows
    )
    for fold in partitions:
        group_sets = [{item.group for item in items} for items in fold.splits.values()]
        assert sum(map(len, group_sets)) == len(set().union(*group_sets)) == len(group_sizes)
        assert {item.domain for item in fold.train + fold.valid} == {"near"}
        assert set(fold.paths) == {row["path"] for row in rows}  # so that each fold finds the same copies
    for label in "ab":
        sizes = [Counter(item.label for item in fold.test)[label] for fold in partitions]
        assert max(sizes) - min(sizes) <= 2 * max(group_sizes)


def make_official_rows(**fields):
    return [
        {"path": f"{index:03}", "label": "ab"[index % 2], "fold": str(index % 11), **fields}
        for index in range(88)
    ]


def test_official_folds_without_groups_validate_on_next_fold():
    for fold_index, fold in enumerate(partition_folds(make_official_rows(), 11)):
        assert {int(item.path) % 11 for item in fold.test} == {fold_index}
        assert {int(item.path) % 11 for item in fold.valid} == {(fold_index + 1) % 11}
        assert len(fold.train) == 72


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (make_official_rows(), {}, "has 11 folds of its own .* set folds = 11"),
        (make_official_rows(fold="", split="test"), {}, "already marks its test"),
        (make_official_rows(fold="", group="one"), {}, "only 1 groups"),
        (make_official_rows(), {"test": 0.2}, "remove test"),
    ],
)
def test_folds_that_contradict_data_are_rejected(rows, settings, message):
    with pytest.raises(InputError, match=message):
        partition_folds(rows, 5, **settings)


def test_unseen_items_without_official_fold_are_tested_once():
    unseen_rows = [{"path": f"far{index}", "label": "a", "fold": "", "domain": "far"} for index in range(22)]
    partitions = partition_folds(make_official_rows(domain="near") + unseen_rows, 11, unseen="far")
    tested_paths = [item.path for fold in partitions for item in fold.test if item.domain == "far"]
    assert sorted(tested_paths) == sorted(row["path"] for row in unseen_rows)
