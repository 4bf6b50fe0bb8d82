"""The interface between a study and what it trains: data, models, loss, augmentation and evaluation."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.validation import Config
from sharpscape.losses.adapters import LossSpec
from sharpscape.results.run_artifacts import OriginRecord, RunIdentity, TrainingRecord
from sharpscape.results.run_directory import RunDirectory, get_weights_file
from sharpscape.storage.files import resolve_relative_path
from sharpscape.storage.serialization import Record, declare_keys
from sharpscape.tasks.data import AS_LISTED_KEY, DataPlan, DataRequest, DataSplit, LoadedDataPlan, TaskData
from sharpscape.tasks.model_factory import ModelFactory, Network
from sharpscape.training.context import Augment

if TYPE_CHECKING:
    import pandas as pd

# The values of `weights` that name no file.
SCRATCH = "scratch"
PRETRAINED = "pretrained"


@dataclass(frozen=True)
class RunSpec:
    """One run as the study file specifies it."""

    network: str
    options: Record  # keywords for the network's factory
    training: Record  # settings of a recipe, of which some may be "tuned"; empty for a listed checkpoint
    factors: Record  # the settings that describe the run in the results
    weights: str = SCRATCH  # or PRETRAINED, or a path relative to the study file
    augmentation: dict[str, float] = field(default_factory=dict)
    fold: int | None = None  # counted from 1, in a cross-validated study

    @property
    def seed(self) -> int:
        return self.training.get("seed", 0)

    def find_weights_path(self, base_directory: Path) -> Path | None:
        """Return the file of the initial weights, if any. `base_directory` is that of the study file."""
        if self.weights in (SCRATCH, PRETRAINED):
            return None
        return get_weights_file(resolve_relative_path(base_directory, self.weights))


@dataclass(frozen=True)
class Evaluation:
    """A model's results on the test split.

    Attributes:
        accuracy: By metadata field, and then by its value. The field "domain" is required. If the data has
            a `DataSummary.metric`, these are its values.
        balanced_accuracy: By domain.
        predictions: A row for each item, which the study stores as CSV.
        log_loss: By domain, for a classifier.
        train_metric: The value of `DataSummary.metric` on the training split, unless that is the loss.
    """

    accuracy: dict[str, dict[str, float]]
    balanced_accuracy: dict[str, float]
    predictions: "pd.DataFrame"
    log_loss: dict[str, float] = field(default_factory=dict)
    train_metric: float | None = None


@declare_keys("path", "predicted", "probabilities", "remark")
@dataclass(frozen=True)
class Prediction:
    """The class of one new file. `remark` says why `predicted` is None, or how much of the file was used."""

    path: str
    predicted: str | None
    probabilities: dict[str, float]
    remark: str

    @classmethod
    def from_row(cls, path: Path, classes: Sequence[str], row: Sequence[float] | None, remark: str) -> Self:
        """`row` has the probabilities of `classes`, or is None for a file that could not be read."""
        probabilities = {} if row is None else dict(zip(classes, row, strict=True))
        predicted = max(probabilities, key=probabilities.__getitem__, default=None)
        return cls(str(path), predicted, probabilities, remark)

    def __str__(self) -> str:
        if self.predicted is None:
            return f"{self.path} {self.remark}"
        details = f"{self.probabilities[self.predicted]:.0%}"
        if self.remark:
            details += f", {self.remark}"
        return f"{self.path}: {self.predicted} ({details})"


class Task(Config):
    """What a study trains and evaluates. Each field of a subclass is a section of the study file.

    A subclass sets `name` and `default_network`, implements the four abstract methods, and is listed in
    `tasks.registry`. Every other member has a default.

    Attributes:
        name: The value of `task` in a study file.
        default_network: The network of a grid that names none.
        built_in_networks: Model factories by name. A study may also name a user's `module:function`.
        provided_keywords: The keywords that `build_model` passes to a factory, which no option may override.
        network_axes: Grid keys that are passed to the factory, each with the type of one value.
        augmentation_axes: Grid keys that `build_augmentation` reads, each with the type of one value.
        key_requirements: For a key such as "data.test", the text that replaces pydantic's error message.
        item_noun: What messages call the data's items.
    """

    name: ClassVar[str]
    default_network: ClassVar[str]
    built_in_networks: ClassVar[Mapping[str, ModelFactory]] = {}
    provided_keywords: ClassVar[tuple[str, ...]] = ()
    network_axes: ClassVar[Mapping[str, Any]] = {}
    augmentation_axes: ClassVar[Mapping[str, Any]] = {}
    key_requirements: ClassVar[Mapping[str, str]] = {}
    item_noun: ClassVar[str] = "examples"

    @abstractmethod
    def load_data(self, request: DataRequest) -> TaskData:
        """Return the training, validation and test splits."""

    @abstractmethod
    def build_model(self, network: Network, options: Record, class_count: int, seed: int) -> nn.Module:
        """Return an untrained model in eval mode, usually from `network.build_model`."""

    @abstractmethod
    def evaluate_model(
        self, model: nn.Module, data: TaskData, device: torch.device, fixed_batch_size: int | None
    ) -> Evaluation:
        """Evaluate on the test split. `fixed_batch_size` is set for a model that uses batch statistics."""

    @abstractmethod
    def to_record(self) -> Record:
        """Return the sections as JSON with literal keys. Each run stores them, for `from_record`."""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls.model_validate({name: record[name] for name in cls.model_fields if name in record})

    # Cross-validation

    @property
    def fold_count(self) -> int | None:
        """The number of folds that each run of the grid is repeated on, or None for a single split."""
        return None

    def select_fold(self, fold: int) -> Self:
        """Return the task whose test split is `fold`, which is from 1 to `fold_count`."""
        return self

    # Training

    def get_network(self, name: str, base_directory: Path) -> Network:
        return Network(name, base_directory, self.built_in_networks, self.provided_keywords)

    def build_loss(self) -> LossSpec:
        """Return the loss of training and of all measures. The default is inferred, as in `train`."""
        return LossSpec()

    def build_augmentation(self, settings: Mapping[str, float], data: TaskData) -> Augment | None:
        """`settings` has the run's nonzero `augmentation_axes`. It is not called if there are none."""
        return None

    def find_head(self, model: nn.Module, class_count: int) -> str | None:
        """Return the name of the layer that fine-tuning initializes anew, or None to keep all weights."""
        return None

    # Identity

    def get_identity(self, network: Network, data: TaskData) -> Record:
        """Return the task's part of a run's ID. The study adds the digests of the splits."""
        return self.to_record()

    def get_augmentation_identity(self, settings: Mapping[str, float], data: TaskData) -> Record:
        """Return all that `build_augmentation` depends on besides the data."""
        return dict(settings)

    def get_split_identity(self, network: Network, split: DataSplit) -> list[Any]:
        """Return what results on `split` depend on besides the run's weights and the split's digest."""
        return []

    # Checks before any work; each raises `InputError`

    def plan_data(self, request: DataRequest) -> DataPlan:
        """Override this if `load_data` is slow or writes files, which a dry run must not do."""
        return LoadedDataPlan(self.load_data(request))

    def check_augmentations(self, names: set[str]) -> None:
        """Check the `augmentation_axes` that some run of the grid uses."""

    def check_evaluation(
        self, build_model: Callable[[], nn.Module], data: TaskData, device: torch.device
    ) -> None:
        """Try any of the user's code that `evaluate_model` calls, so that its errors cost no training."""

    def check_weights(self, weights_path: Path) -> None:
        """Check that a file of weights suits the task's inputs."""

    def check_source_run(self, identity: RunIdentity, run_directory: Path) -> None:
        """Check that another study's run, which is listed as a checkpoint, had the same inputs."""

    # Files

    @property
    def data_directory(self) -> Path | None:
        """The directory without which a dry run can only list the runs."""
        return None

    def resolve_paths(self, base_directory: Path, data_directory: Path | None = None) -> Self:
        """Return the task with absolute paths. `data_directory` is the command's `--data`."""
        if data_directory is not None:
            raise InputError(f"the task {self.name!r} reads no directory; remove --data")
        return self

    def list_input_paths(self) -> list[Path]:
        """Return the files that the study's outputs must not replace."""
        return []

    # Commands on a stored run or a built-in network

    def override_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Return the task with the values of command options, by their names without the dashes."""
        if overrides:
            raise InputError(f"the task {self.name!r} has no such option; remove --{next(iter(overrides))}")
        return self

    def load_run_data(
        self, run: RunDirectory, origin: OriginRecord, train_digest: str, data_directory: Path | None
    ) -> TaskData:
        """Return the splits of a stored run, from `data_directory` if its data has moved."""
        task = self.resolve_paths(origin.base_directory, data_directory)
        is_listed = origin.task_settings.get(AS_LISTED_KEY, False)
        data = task.load_data(DataRequest(cache_directory=run.cache_directory, uses_listed_splits=is_listed))
        location = f" in {task.data_directory}" if task.data_directory else ""
        message = f"the training {self.item_noun}{location} are not those that {run.path} was trained on"
        data.splits["train"].require_digest(train_digest, run.path, message)
        return data

    def prepare_loaded_model(self, model: nn.Module, training: TrainingRecord) -> None:
        """Set what a model from `load_model` needs besides its weights."""

    def predict_files(
        self, model: nn.Module, classes: Sequence[str], paths: Sequence[Path], device: torch.device
    ) -> list[Prediction]:
        """Classify new files. A path may be a directory."""
        raise InputError(f"the task {self.name!r} cannot classify files; use load_model instead")
