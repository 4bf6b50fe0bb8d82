"""The common part of the tasks that classify files: their paths, their folds and their evaluation."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from torch import nn

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.data.examples import Examples, TensorExamples
from sharpscape.storage.files import resolve_relative_path
from sharpscape.storage.serialization import Record
from sharpscape.tasks.base import Evaluation, Task
from sharpscape.tasks.data import DataPlan, DataRequest, TaskData
from sharpscape.tasks.datasets.file_checks import FileChecks
from sharpscape.tasks.datasets.file_splits import FileSplit
from sharpscape.tasks.datasets.manifests.source import Source, SplitSettings
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.stamps import read_stamps, require_files
from sharpscape.tasks.model_factory import PROBE_BATCH_SIZE, find_classifier_head

_SELECTION_REQUIREMENT = "must be a fraction, or fields with lists of values such as { fold = [5] }"


class SplitTask(Task):
    """A task whose [data] section has the shared settings for splits and folds."""

    key_requirements: ClassVar[Mapping[str, str]] = {
        "data.test": _SELECTION_REQUIREMENT,
        "data.validation": _SELECTION_REQUIREMENT,
    }

    data: SplitSettings

    @property
    def fold_count(self) -> int | None:
        return None if self.data.fold else self.data.folds

    def select_fold(self, fold: int) -> Self:
        return self.replace_data(fold=fold)

    def replace_data(self, **settings: Any) -> Self:
        return self.model_copy(update={"data": replace(self.data, **settings)})


class FileTask(SplitTask):
    """A classifier of the files in a directory."""

    data: Source

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one model input."""

    @property
    def data_directory(self) -> Path:
        return Path(self.data.path)

    def load_data(self, request: DataRequest) -> TaskData:
        return self.plan_data(request).load_data()

    def resolve_paths(self, base_directory: Path, data_directory: Path | None = None) -> Self:
        return self.model_copy(update={"data": self.data.resolve_paths(base_directory, data_directory)})

    def list_input_paths(self) -> list[Path]:
        table_paths = filter(None, (self.data.table, self.data.subset))
        return [resolve_relative_path(self.data_directory, path) for path in table_paths]

    def override_settings(self, overrides: Mapping[str, Any]) -> Self:
        other_overrides = dict(overrides)
        path = Path(other_overrides.pop("data", self.data.path)).resolve()
        pattern = other_overrides.pop("pattern", None) or self.data.pattern
        return super().override_settings(other_overrides).replace_data(path=str(path), pattern=pattern)

    def find_head(self, model: nn.Module, class_count: int) -> str:
        return find_classifier_head(model, torch.zeros(PROBE_BATCH_SIZE, *self.input_shape), class_count)

    def evaluate_model(
        self, model: nn.Module, data: TaskData, device: torch.device, fixed_batch_size: int | None
    ) -> Evaluation:
        # Imported on use, since they need pandas and measuring a run does not.
        from sharpscape.tasks.classification import evaluate_probabilities, predict_items, select_batch_size

        split = cast(FileSplit, data.splits["test"])
        batch_size = select_batch_size(self.input_shape)
        probabilities = predict_items(
            model, split.examples, split.item_indices, device, batch_size, fixed_batch_size
        )
        metadata = [item.to_record() for item in split.items]
        return evaluate_probabilities(metadata, probabilities, data.classes, ["city"])


@dataclass(frozen=True)
class FileDataPlan(DataPlan):
    """A study's data before any file is decoded."""

    dataset: SplitDataset  # provisional, since the search for copies may still move files
    input_shape: tuple[int, ...]
    cache_directory: Path
    checks: FileChecks

    @property
    def classes(self) -> list[str]:
        return self.dataset.classes

    def check_splits(self) -> None:
        dataset = self.dataset
        paths = list(dataset.splits_by_path)
        require_files(dataset.root, paths, read_stamps(dataset.root, paths))
        if dataset.as_listed and (isinstance(dataset.source.test, float) or not dataset.test):
            raise InputError(
                f"say which {dataset.source.media.noun} the checkpoints were not trained on: by a split "
                "column, or as in test = { fold = [5] }"
            )

    def has_field(self, name: str) -> bool:
        return self.dataset.train[0].to_record().get(name) is not None

    def create_timing_data(self, example_count: int) -> Examples:
        inputs = torch.randn(example_count, *self.input_shape, generator=torch.Generator())
        return TensorExamples([inputs, torch.zeros(example_count, dtype=torch.long)])


def require_same_inputs(stored: Record, current: Record, section: str, run_directory: Path) -> None:
    """Raise `InputError` unless a run's settings of `section` are the study's."""
    differences = [f"{name} = {value}" for name, value in stored.items() if current[name] != value]
    if differences:
        raise InputError(
            f"{run_directory} was trained on other {section}, with {format_truncated_list(differences)}; "
            f"set those under [{section}]"
        )
