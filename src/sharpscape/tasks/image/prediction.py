"""Predictions for image files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.core.progress import show_progress
from sharpscape.tasks.base import Prediction
from sharpscape.tasks.classification import compute_probabilities, select_batch_size
from sharpscape.tasks.image.decoding import IMAGE_FILES
from sharpscape.tasks.image.settings import ImageSettings


def predict_images(
    model: nn.Module,
    paths: Sequence[Path],
    settings: ImageSettings,
    classes: Sequence[str],
    device: torch.device,
) -> list[Prediction]:
    """Classify the images at `paths`, and those under each path that is a directory."""
    file_paths = IMAGE_FILES.expand_directories(paths)
    errors: dict[Path, str] = {}

    def iterate_inputs() -> Iterator[Tensor]:
        with show_progress("Classifying") as report_progress:
            for finished_count, path in enumerate(file_paths, 1):
                try:
                    yield settings.read_input(path)
                except InputError as error:
                    errors[path] = str(error)
                report_progress(finished_count, len(file_paths))

    batches = itertools.batched(iterate_inputs(), select_batch_size(settings.shape), strict=False)
    rows = iter(compute_probabilities(model, map(torch.stack, batches), device).tolist())
    return [
        Prediction.from_row(path, classes, None if path in errors else next(rows), errors.get(path, ""))
        for path in file_paths
    ]
