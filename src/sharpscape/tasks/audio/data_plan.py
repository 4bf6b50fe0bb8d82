"""An audio study's data before any clip is decoded."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.files.decoding import sample_headers
from sharpscape.tasks.audio.split_versions import LegacyRuns, finalize_legacy_split
from sharpscape.tasks.audio.study_data import load_study_data
from sharpscape.tasks.data import DataSize, TaskData
from sharpscape.tasks.datasets.split_summary import log_dataset_summary
from sharpscape.tasks.datasets.splits.dataset import search_copies
from sharpscape.tasks.datasets.task import FileDataPlan

_MIN_LAST_SEGMENT_FRACTION = 0.25  # of `duration`; a shorter remainder of a recording gives no segment


@dataclass(frozen=True)
class AudioDataPlan(FileDataPlan):
    legacy_runs: LegacyRuns
    features: FeatureExtractor

    def estimate_size(self) -> DataSize:
        segments_per_clip = self._estimate_segments_per_clip()
        counts = {name: round(segments_per_clip * len(clips)) for name, clips in self.dataset.splits.items()}
        return DataSize(counts, self.features.input_bytes * sum(counts.values()))

    def load_data(self) -> TaskData:
        dataset = self.dataset
        if dataset.is_legacy:
            dataset = finalize_legacy_split(dataset, self.legacy_runs, self.features, self.cache_directory)
        else:
            dataset = self.checks.separate_copies(
                dataset, partial(search_copies, dataset, self.cache_directory)
            )
        log_dataset_summary(dataset)
        return load_study_data(dataset, self.features, self.cache_directory, self.checks.verified_rows)

    def _estimate_segments_per_clip(self) -> float:
        if not self.features.segments:
            return 1
        headers = sample_headers([self.dataset.root / clip.path for clip in self.dataset.train])
        lengths = np.array([header.seconds / self.features.duration for header in headers] or [1])
        return float(np.floor(lengths + (1 - _MIN_LAST_SEGMENT_FRACTION)).clip(1).mean())
