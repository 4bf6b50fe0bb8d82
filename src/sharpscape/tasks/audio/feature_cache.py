"""The features of recordings, in the shared cache of decoded files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sharpscape.core.digests import DIGEST_LENGTH
from sharpscape.core.errors import InputError
from sharpscape.core.progress import ProgressCallback, ignore_progress
from sharpscape.storage.hashing import compute_file_sha256
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.files.decoding import Recording, open_recording
from sharpscape.tasks.audio.files.legacy_decoding import open_legacy_recording
from sharpscape.tasks.audio.files.legacy_mp3 import was_misdecoded
from sharpscape.tasks.datasets.row_cache import (
    AddInput,
    CachedFiles,
    FileEntry,
    RowEncoder,
    VerifiedRows,
    load_cached_files,
)
from sharpscape.tasks.datasets.stamps import read_stamps, require_files

_SAMPLES_PER_BATCH = 1 << 18  # short clips are transformed together, up to what a core's cache holds

# Indices in `FileEntry.flags`. Release 0.1.0 wrote none, but its stamps differ, so its entries are stale.
_MISDECODED = 0  # by release 0.1.0
_CORRUPT = 1  # or truncated, and decoded as by that release


def load_features(
    root: Path,
    paths: Sequence[str],
    extractor: FeatureExtractor,
    cache_directory: Path,
    report_progress: ProgressCallback = ignore_progress,
    allow_corrupt: bool = False,
    verified_rows: VerifiedRows | None = None,
) -> CachedFiles:
    """Return a row for each segment of `paths`. An entry's size is in seconds.

    With `allow_corrupt`, a truncated or corrupt file that release 0.1.0 accepted is decoded as it was then.
    """
    require_files(root, paths, read_stamps(root, paths))
    encoder = _FeatureEncoder(extractor, allow_corrupt)
    features = load_cached_files(root, paths, encoder, cache_directory, report_progress, verified_rows)
    features.require_readable(root, "clips")
    return features


def list_misdecoded_paths(features: CachedFiles) -> list[str]:
    """Return the clips for which release 0.1.0 computed other features."""
    return [path for path, entry in features.entries.items() if entry.flags[_MISDECODED]]


def list_corrupt_paths(features: CachedFiles) -> list[str]:
    return [path for path, entry in features.entries.items() if entry.flags[_CORRUPT]]


def compute_file_digest(path: Path) -> str:
    return compute_file_sha256(path)[:DIGEST_LENGTH]


class _FeatureEncoder(RowEncoder):
    rows_filename = "rows.f32"
    dtype = np.dtype(np.float32)

    def __init__(self, extractor: FeatureExtractor, allow_corrupt: bool) -> None:
        batch_size = max(1, _SAMPLES_PER_BATCH // extractor.samples)
        job_size = 1 if extractor.segments else batch_size
        super().__init__(extractor.to_record(), extractor.shape, batch_size, job_size)
        self._extractor = extractor
        self._allow_corrupt = allow_corrupt

    def decode_file(self, path: Path, add_input: AddInput) -> FileEntry:
        try:
            with open_recording(path) as recording:
                return self._read_segments(path, recording, add_input)
        except InputError:
            if self._allow_corrupt:
                with suppress(InputError), open_legacy_recording(path) as recording:
                    entry = self._read_segments(path, recording, add_input)
                    if not entry.flags[_MISDECODED]:
                        return replace(entry, flags=(False, True))
            raise

    def compute_rows(self, inputs: NDArray[Any]) -> NDArray[Any]:
        return self._extractor(torch.from_numpy(inputs)).numpy()

    def accepts_entry(self, entry: FileEntry) -> bool:
        return self._allow_corrupt or not any(entry.flags[_CORRUPT:])

    @contextmanager
    def reserve_threads(self, file_size: float) -> Iterator[int]:
        """Decoding, resampling and torch all release the GIL. Each worker limits torch to one thread."""
        thread_count = torch.get_num_threads()
        try:
            yield thread_count
        finally:
            torch.set_num_threads(thread_count)

    def initialize_thread(self) -> None:
        torch.set_num_threads(1)

    def _read_segments(self, path: Path, recording: Recording, add_input: AddInput) -> FileEntry:
        extractor = self._extractor
        cropped_seconds = None if extractor.segments else extractor.duration
        file_digest = compute_file_digest(path)
        seconds = recording.seconds
        flags = (was_misdecoded(path, recording, cropped_seconds), False)
        return FileEntry(
            file_digest, seconds, list(map(add_input, extractor.read_waveforms(recording))), flags
        )
