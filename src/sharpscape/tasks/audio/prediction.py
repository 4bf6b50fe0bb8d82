"""Predictions for whole recordings: the mean of their segments' probabilities."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.progress import ProgressCallback, show_progress
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.files.decoding import AUDIO_FILES, Waveform, open_recording
from sharpscape.tasks.base import Prediction
from sharpscape.tasks.classification import (
    compute_probabilities,
    select_batch_size,
)

# A recording's length as a multiple of `duration`. Up to this, cropping loses too little to be reported.
_MAX_UNREPORTED_LENGTH = 1.1


def predict_recordings(
    model: nn.Module,
    paths: Sequence[Path],
    features: FeatureExtractor,
    classes: Sequence[str],
    device: torch.device,
) -> list[Prediction]:
    """Classify the recordings at `paths`, and those under each path that is a directory."""
    reader = _SegmentReader(AUDIO_FILES.expand_directories(paths), features)
    batch_size = select_batch_size(features.shape)
    with show_progress("Classifying") as report_progress:
        # Short recordings share a batch, and a long one is never wholly in memory.
        batches = itertools.batched(reader.iterate_segments(report_progress), batch_size, strict=False)
        inputs = (features(torch.from_numpy(np.stack(batch))) for batch in batches)
        segment_probabilities = pd.DataFrame(compute_probabilities(model, inputs, device))
    means = segment_probabilities.groupby(np.array(reader.path_indices, dtype=np.intp)).mean()
    rows = dict(zip(means.index, means.to_numpy().tolist(), strict=True))

    predictions = []
    for index, path in enumerate(reader.paths):
        row = None if index in reader.unreadable_indices else rows.get(index)
        predictions.append(Prediction.from_row(path, classes, row, reader.remarks.get(index, "")))
    return predictions


class _SegmentReader:
    """Decodes recordings lazily, and records which path each segment and each problem belongs to."""

    def __init__(self, paths: list[Path], features: FeatureExtractor) -> None:
        self.paths = paths
        self.path_indices: list[int] = []  # of each segment so far
        self.remarks: dict[int, str] = {}
        self.unreadable_indices: set[int] = set()
        self._features = features

    def iterate_segments(self, report_progress: ProgressCallback) -> Iterator[Waveform]:
        duration = self._features.duration
        for index, path in enumerate(self.paths):
            try:
                with open_recording(path) as recording:
                    if not self._features.segments and recording.seconds > _MAX_UNREPORTED_LENGTH * duration:
                        self.remarks[index] = f"from the first {duration:g} of {recording.seconds:.1f} s"
                    for waveform in self._features.read_waveforms(recording):
                        self.path_indices.append(index)
                        yield waveform
            except InputError as error:
                self.remarks[index] = str(error)
                self.unreadable_indices.add(index)
            report_progress(index + 1, len(self.paths))
