"""Finding a finished run, and loading its model and data."""

import logging
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.results.run_artifacts import OriginRecord, TrainingRecord
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.results.run_labels import build_run_names
from sharpscape.results.schema import StudyRecord
from sharpscape.storage.checkpoints import load_weights
from sharpscape.tasks.base import Task
from sharpscape.tasks.data import TaskData
from sharpscape.tasks.registry import load_task_class

logger = logging.getLogger(__name__)

MODEL_SEED_KEY = "model_seed"  # in origin.json

type StrPath = str | PathLike[str]


def load_model(run: StrPath) -> nn.Module:
    """Load the trained model of a run. Its data is not needed, unless a function provides both.

    Args:
        run: A run's directory, or a study's directory for its best run on the validation split.

    Returns:
        The model, in eval mode on the CPU. Its attribute `classes` has the names of its outputs. A model of
        audio or images also has `front_end`, which computes its input from waveforms or from image files.

    Raises:
        InputError: `run` is not a finished run or study, or the run has no trained weights.
    """
    return StoredRun.read(Path(run)).load_model()


@dataclass(frozen=True)
class StoredRun:
    """A finished run of a study or of `sharpscape train`, with the task that it was trained for."""

    directory: RunDirectory
    training: TrainingRecord
    origin: OriginRecord
    task: Task

    @classmethod
    def read(cls, path: Path) -> StoredRun:
        """`path` is a run's directory, or a study's directory for its best run."""
        directory = RunDirectory(_resolve_best_run(path))
        training = TrainingRecord.read(directory)
        origin = OriginRecord.read(directory)
        task = load_task_class(origin.task).from_record(origin.task_settings)
        return cls(directory, training, origin, task.resolve_paths(origin.base_directory))

    @property
    def model_seed(self) -> int:
        """The seed under which the model was built. For `sharpscape train` it is not that of the recipe."""
        recipe_seed: int = self.training.identity.training.get("seed", 0)
        return self.origin.task_settings.get(MODEL_SEED_KEY, recipe_seed)

    def build_untrained_model(self) -> nn.Module:
        identity = self.training.identity
        network = self.task.get_network(identity.network, self.origin.base_directory)
        if network.compute_source_digest() != identity.network_digest:
            logger.warning("the code of %s has changed since this run was trained", network.name)
        return self.task.build_model(network, self.origin.options, len(identity.classes), self.model_seed)

    def load_model(self) -> nn.Module:
        model = self.build_untrained_model()
        _require_trained(self.directory, self.training)
        load_weights(model, self.directory.path)
        vars(model)["classes"] = self.training.identity.classes
        self.task.prepare_loaded_model(model, self.training)
        return model

    def load_data(self, data_directory: Path | None = None) -> TaskData:
        """Return the run's splits, from `data_directory` or else from where its study read them."""
        train_digest = self.training.identity.split_digests["train"]
        return self.task.load_run_data(self.directory, self.origin, train_digest, data_directory)


def resolve_weights_path(path: Path) -> Path:
    """Return what `load_weights` needs for a checkpoint, a run's directory or a study's directory."""
    run = RunDirectory(_resolve_best_run(path))
    if run.origin_path.is_file():
        _require_trained(run, TrainingRecord.read(run))
    return run.path


def _require_trained(run: RunDirectory, training: TrainingRecord) -> None:
    if training.status != "trained":
        raise InputError(f"the run {run.path} has no trained weights; its status is {training.status}")


def _resolve_best_run(path: Path) -> Path:
    """Return the directory of the best run if `path` is a finished study, and otherwise `path`."""
    study = StudyDirectory(path)
    if not study.is_finished():
        return path
    record = StudyRecord.read(path)
    best_run = record.select_best_run()
    if best_run is None:
        raise InputError(
            f"no run in {path} was validated, so none is the best; name one of {study.runs_directory}"
        )
    name = build_run_names([run.factors for run in record.runs])[record.runs.index(best_run)]
    logger.info("The best run on the validation split is %s (runs/%s)", name, best_run.run_id)
    return study.get_run(best_run.run_id).path
