"""What a study states about its split: in the log, and under `data` in results.json."""

import logging
from collections import Counter
from dataclasses import replace

from sharpscape.core.errors import format_truncated_list
from sharpscape.results.data_summary import CopyRecord, DataSummary, LeakRecord
from sharpscape.results.leakage import describe_leakage
from sharpscape.tasks.datasets.manifests.source import SplitSettings
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.splits.partition import NO_LABEL, Partition, describe_left_out

logger = logging.getLogger(__name__)

_MAX_LISTED_NAMES = 12  # classes or domains in one line


def log_dataset_summary(dataset: SplitDataset) -> None:
    """Log how the directory was read and split, before hours are spent on it."""
    log_partition(dataset, summarize_dataset(dataset), dataset.source.media.noun)


def log_partition(partition: Partition, summary: DataSummary, noun: str) -> None:
    unit = "group" if summary.has_groups else f"{noun.removesuffix('s')}, as they name no groups"
    lines = [
        *summary.notes,
        f"{len(partition.train):,} training, {len(partition.valid):,} validation and "
        f"{len(partition.test):,} test {noun}, split by {unit}",
    ]
    if summary.classes:
        lines.append(
            f"{len(summary.classes)} classes: {format_truncated_list(summary.classes, _MAX_LISTED_NAMES)}"
        )
    if summary.train_domain_sizes:
        seen_names = format_truncated_list(sorted(summary.train_domain_sizes), _MAX_LISTED_NAMES)
        unseen_names = format_truncated_list(summary.unseen_domains, _MAX_LISTED_NAMES) or "none"
        lines.append(f"Seen domains: {seen_names}; unseen: {unseen_names}")
    lines += describe_left_out(partition.count_left_out(), noun)
    lines += describe_leakage(summary)
    if summary.untested_classes:
        lines.append(f"No test {noun} for the classes {format_truncated_list(summary.untested_classes)}")
    for line in lines:
        logger.info(line)


def summarize_partition(partition: Partition, settings: SplitSettings, noun: str) -> DataSummary:
    exclusion_counts = partition.count_left_out()
    return DataSummary(
        classes=tuple(label for label in partition.classes if label != NO_LABEL),
        unseen_domains=tuple(partition.unseen_domains),
        has_groups=partition.train[0].group is not None,
        split_sizes={name: len(items) for name, items in partition.splits.items()},
        train_domain_sizes=Counter(item.domain for item in partition.train if item.domain),
        test_domain_sizes=Counter(item.domain for item in partition.test if item.domain),
        test_class_sizes=Counter(item.label for item in partition.test if item.label != NO_LABEL),
        unseen_exclusion_count=exclusion_counts.get("unseen", 0),
        group_exclusion_count=exclusion_counts.get("group", 0),
        excluded_copies=tuple(
            CopyRecord(exclusion.path, exclusion.other_path)
            for exclusion in partition.left_out.values()
            if exclusion.reason == "copy"
        ),
        leaks=(),
        untested_classes=tuple(label for label in partition.untested_classes if label != NO_LABEL),
        is_chosen_on_test=settings.validation == "test",
        item_noun=noun,
    )


def summarize_dataset(dataset: SplitDataset) -> DataSummary:
    """The fields that need decoded files keep their defaults."""
    return replace(
        summarize_partition(dataset, dataset.source, dataset.source.media.noun),
        is_legacy_split=dataset.is_legacy,
        trained_official_test_paths=tuple(dataset.deviations.official_test_paths),
        trained_held_out_paths=tuple(dataset.deviations.held_out_paths),
        held_out_by=dataset.deviations.marks_origin,
        non_example_paths=tuple(dataset.deviations.non_example_paths),
        near_duplicates=dataset.source.near_duplicates,
        notes=tuple(dataset.notes),
        leaks=tuple(
            LeakRecord(leak.path, leak.split, leak.relation, leak.other_path, leak.other_split)
            for leak in dataset.leaks
        ),
    )
