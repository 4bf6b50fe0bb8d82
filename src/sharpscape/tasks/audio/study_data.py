"""An audio study's splits, as segments from the feature cache."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sharpscape.core.batches import make_batch_slices
from sharpscape.core.digests import compute_bytes_digest
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.core.progress import show_progress
from sharpscape.results.leakage import describe_corrupt_clips
from sharpscape.tasks.audio.feature_cache import list_corrupt_paths, list_misdecoded_paths, load_features
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.split_versions import build_origin_entries
from sharpscape.tasks.data import NO_DOMAIN, TaskData
from sharpscape.tasks.datasets.file_splits import FileSplit
from sharpscape.tasks.datasets.row_cache import CachedFiles, VerifiedRows
from sharpscape.tasks.datasets.split_summary import summarize_dataset
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.splits.partition import Item

logger = logging.getLogger(__name__)

_MIN_REPORTED_DISCARDED_FRACTION = 0.005  # less would be printed as 0%
_PADDING_SCAN_BATCH_SIZE = 64  # waveforms in memory at a time
_MAX_LISTED_SHARED_SEGMENTS = 20


@dataclass(frozen=True, kw_only=True)
class AudioSplit(FileSplit):
    misdecoded_paths: list[str]  # of the clips that release 0.1.0 decoded wrongly

    @cached_property
    def has_padding(self) -> bool:
        """Whether any example, which must be a waveform, ends in zeros."""
        indices = np.arange(len(self.examples))
        for batch_slice in make_batch_slices(len(indices), _PADDING_SCAN_BATCH_SIZE):
            waveforms, _ = self.examples.read_batches(indices[batch_slice], len(indices))[0]
            if (waveforms[:, -1] == 0).any():
                return True
        return False

    def require_digest(self, expected_digest: str, run_directory: Path, message: str) -> None:
        if self.misdecoded_paths:
            message += (
                f". If release 0.1.0 trained {run_directory}, it decoded "
                f"{format_truncated_list(self.misdecoded_paths, 3)} wrongly; run its study again"
            )
        super().require_digest(expected_digest, run_directory, message)


def load_study_data(
    dataset: SplitDataset,
    extractor: FeatureExtractor,
    cache_directory: Path,
    verified_rows: VerifiedRows | None = None,
) -> TaskData:
    paths = [clip.path for clips in dataset.splits.values() for clip in clips]
    with show_progress("Computing features") as report_progress:
        features = load_features(
            dataset.root,
            paths,
            extractor,
            cache_directory,
            report_progress,
            allow_corrupt=dataset.is_legacy,
            verified_rows=verified_rows,
        )
    corrupt_paths = list_corrupt_paths(features)
    if corrupt_paths:
        logger.warning("%s.", describe_corrupt_clips(corrupt_paths))
    _check_shared_segments(
        dataset.splits, features, compute_bytes_digest(np.zeros(extractor.samples, np.float32).data)
    )

    seconds = np.array([entry.size for entry in features.entries.values()])
    discarded_fraction = float((seconds - extractor.duration).clip(0).sum() / (seconds.sum() or 1))
    _log_cropping(extractor, discarded_fraction, len(features.get_row_indices(paths)))
    summary = replace(
        summarize_dataset(dataset), discarded_fraction=discarded_fraction, corrupt_paths=tuple(corrupt_paths)
    )
    return TaskData(
        splits={
            name: _create_split(clips, dataset.classes, features) for name, clips in dataset.splits.items()
        },
        summary=summary,
        seen_domains=sorted({clip.domain or NO_DOMAIN for clip in dataset.train}),
        input_settings=extractor.to_record(),
        origin_entries=build_origin_entries(dataset),
        shared_paths=[features.row_file.path],
    )


def _create_split(clips: list[Item], classes: Sequence[str], features: CachedFiles) -> AudioSplit:
    all_misdecoded_paths = set(list_misdecoded_paths(features))
    misdecoded_paths = [clip.path for clip in clips if clip.path in all_misdecoded_paths]
    digest_suffix = ["decoded again"] if misdecoded_paths else []
    return AudioSplit.from_cache(clips, classes, features, digest_suffix, misdecoded_paths=misdecoded_paths)


def _log_cropping(extractor: FeatureExtractor, discarded_fraction: float, segment_count: int) -> None:
    if extractor.segments:
        logger.info(
            f"{segment_count:,} segments; cropping would discard {discarded_fraction:.0%} of the audio"
        )
    elif discarded_fraction >= _MIN_REPORTED_DISCARDED_FRACTION:
        logger.info(
            f"Cropping to {extractor.duration:g} s discards {discarded_fraction:.0%} of the audio; "
            "segments = true under [features] would use it"
        )


def _check_shared_segments(
    splits: Mapping[str, Sequence[Item]], features: CachedFiles, silence_digest: str
) -> None:
    """Clips that are not copies as a whole may still have an identical segment."""
    locations = [(split, clip.path) for split, clips in splits.items() for clip in clips]
    first_locations: dict[str, tuple[str, str]] = {}
    pairs_by_path = {}
    for split, path in locations:
        for digest in features.entries[path].input_digests:
            other_split, other_path = first_locations.setdefault(digest, (split, path))
            if other_split != split and digest != silence_digest:
                pairs_by_path[path] = f"{path} ({split}) = {other_path} ({other_split})"
    if pairs_by_path:
        raise InputError(
            f"{len(pairs_by_path):,} clips have the same audio as a clip in another split; remove one of "
            f"each pair: {format_truncated_list(pairs_by_path.values(), _MAX_LISTED_SHARED_SEGMENTS)}"
        )
