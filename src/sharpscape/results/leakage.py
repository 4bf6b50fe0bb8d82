"""Sentences on leakage between a study's splits, and on the examples that were excluded to prevent it."""

from collections.abc import Iterable, Sequence

from sharpscape.core.errors import format_truncated_list
from sharpscape.results.data_summary import DataSummary, LeakRecord

_LEGACY_SPLIT_NOTE = (
    "The clips are read and split as by release 0.1.0, since runs were trained on them that way. This "
    "release would read or split them differently: for that, train from scratch with a new --out"
)
_UNCHECKED_NOTE = (
    "This study's split was not checked for leaks, so its accuracies may be too high. Running the study "
    "again checks it, and repeats no finished work"
)
_EXACT_SEARCH_NOTE = (
    "The search for near-duplicates was turned off (near_duplicates = false), so a re-encoded, resampled or "
    "louder copy may be in two splits"
)
_OFFICIAL_TEST_NOTE = (
    "of the dataset's official test set were trained on, so these accuracies do not compare with "
    "published ones"
)
_NON_EXAMPLE_NOTE = "files are used as clips that the dataset does not publish as examples"
_MAX_LISTED_PATHS = 3  # in one sentence; results.json has them all
_RELATION_PHRASES = {"copy": "is a copy of", "group": "shares a group with", "take": "is the same take as"}


def describe_leakage(data: DataSummary) -> list[str]:
    """Return a sentence for each way in which the splits may inflate accuracy, and for excluded copies."""
    noun = data.item_noun or "clips"
    sentences = []
    if data.leaks is None:  # written by release 0.1.0
        sentences.append(_UNCHECKED_NOTE)
    elif data.leaks:
        sentences.append(_describe_leaks(data.leaks, noun))
    held_out_note = f"{noun} were trained on that are marked for testing or validation by {data.held_out_by}"
    for paths, description in (
        (data.trained_official_test_paths, f"{noun} {_OFFICIAL_TEST_NOTE}"),
        (data.trained_held_out_paths, held_out_note),
        (data.non_example_paths, _NON_EXAMPLE_NOTE),
    ):
        if paths:
            sentences.append(f"{len(paths):,} {description}: {_format_list(paths)}")
    if data.corrupt_paths:
        sentences.append(describe_corrupt_clips(data.corrupt_paths))
    if data.is_legacy_split:
        sentences.append(_LEGACY_SPLIT_NOTE)
    if data.near_duplicates is False:
        sentences.append(_EXACT_SEARCH_NOTE)
    if data.excluded_copies:
        pairs = _format_list(f"{copy.path} of {copy.other_path}" for copy in data.excluded_copies)
        count = len(data.excluded_copies)
        sentences.append(f"{count:,} {noun} were left out as copies of {noun} in other splits: {pairs}")
    return [f"{sentence}." for sentence in sentences]


def describe_corrupt_clips(paths: Sequence[str]) -> str:
    return (
        f"{len(paths):,} files are truncated or corrupt. They are decoded as by release 0.1.0 and not "
        f"searched for copies, and a new study refuses them: {_format_list(paths)}"
    )


def _describe_leaks(leaks: Sequence[LeakRecord], noun: str) -> str:
    test_leaks = [leak for leak in leaks if leak.split == "test"]
    valid_leaks = [leak for leak in leaks if leak.split != "test"]
    counts = [
        f"{len(split_leaks):,} {split_name}"
        for split_name, split_leaks in (("test", test_leaks), ("validation", valid_leaks))
        if split_leaks
    ]
    pairs = _format_list(
        f"{leak.path} ({leak.split}) {_RELATION_PHRASES[leak.relation]} "
        f"{leak.other_path} ({leak.other_split})"
        for leak in test_leaks + valid_leaks
    )
    return f"{' and '.join(counts)} {noun} leak from another split, so accuracy on them is too high: {pairs}"


def _format_list(items: Iterable[str]) -> str:
    return format_truncated_list(items, _MAX_LISTED_PATHS)
