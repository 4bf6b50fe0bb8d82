"""Tracking of the items that a run's weights have learned from, so that none of them is used for testing."""

from pathlib import Path

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.results.run_artifacts import read_inherited_digests
from sharpscape.storage.serialization import Record
from sharpscape.tasks.data import TaskData


def collect_training_digests(weights_path: Path | None, data: TaskData) -> Record:
    """For `train` and `valid`, return the sorted item digests of `data` and of the run behind the weights."""
    return {
        split: sorted(digests.union(data.splits[split].item_digests.values()))
        for split, digests in read_inherited_digests(weights_path).items()
    }


def check_test_leakage(weights_path: Path, data: TaskData, item_noun: str) -> None:
    """Raise `InputError` if the study that produced the weights split the same data in another way."""
    learned_digests: set[str] = set()
    for split, digests in read_inherited_digests(weights_path).items():
        # This study may have a test item in the same split too: silence, or with validation = "test".
        learned_digests |= digests.difference(data.splits[split].item_digests.values())
    leaked_names = [
        name for name, digest in data.splits["test"].item_digests.items() if digest in learned_digests
    ]
    if leaked_names:
        raise InputError(
            f"{weights_path} was trained or validated on {len(leaked_names):,} of the test {item_noun} here "
            f"({format_truncated_list(leaked_names, 3)}); split the data as its study did, "
            "or start from other weights"
        )
