"""A finished run's predictions for new files."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd
import torch

from sharpscape.core.devices import resolve_device
from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys
from sharpscape.study.loading import StoredRun, StrPath
from sharpscape.tasks.base import Prediction
from sharpscape.tasks.classification import build_prediction_table


@declare_keys("run", "recordings")
@dataclass(frozen=True)
class Predictions(Result):
    """The result of `predict`.

    Attributes:
        run: The directory of the run whose model was used.
        recordings: A prediction for each file.
    """

    run: str
    recordings: tuple[Prediction, ...]

    def table(self) -> pd.DataFrame:
        """Return a row for each file that could be read, in the layout of a run's test predictions."""
        probabilities = pd.DataFrame(
            {
                prediction.path: prediction.probabilities
                for prediction in self.recordings
                if prediction.predicted
            }
        ).T
        paths = pd.DataFrame({"path": probabilities.index})
        return build_prediction_table(paths, probabilities.to_numpy(), list(probabilities))

    def __str__(self) -> str:
        return "\n".join(map(str, self.recordings))


def predict(
    run: StrPath, files: StrPath | Iterable[StrPath], device: str | torch.device = "auto"
) -> Predictions:
    """Classify recordings or images, preprocessed as those of the run's study were.

    Args:
        run: A run's directory, or a study's directory for its best run on the validation split.
        files: Recordings or images, or directories of them.
        device: As for `sharpness`.

    Returns:
        Each file's class and probabilities. A file that cannot be read has no class, and a remark instead.

    Raises:
        InputError: `run` is not a trained run, or no file can be read.
    """
    paths = [Path(files)] if isinstance(files, str | PathLike) else [Path(file) for file in files]
    stored_run = StoredRun.read(Path(run))
    predictions = stored_run.task.predict_files(
        stored_run.load_model(), stored_run.training.identity.classes, paths, resolve_device(device)
    )
    if not any(prediction.predicted for prediction in predictions):
        raise InputError(f"there is nothing to classify: {format_truncated_list(predictions)}")
    return Predictions(str(stored_run.directory.path), tuple(predictions))
