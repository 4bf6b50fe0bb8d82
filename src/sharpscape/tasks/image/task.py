"""Image classification as a study's task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import nn

from sharpscape.core.validation import NonNegativeFloat, PositiveFloat
from sharpscape.results.run_artifacts import RunIdentity, TrainingRecord
from sharpscape.storage.serialization import Record
from sharpscape.tasks.base import Prediction
from sharpscape.tasks.data import AS_LISTED_KEY, NO_DOMAIN, DataRequest, DataSize, TaskData
from sharpscape.tasks.datasets.content import Copies
from sharpscape.tasks.datasets.file_checks import FileChecks
from sharpscape.tasks.datasets.file_splits import FileSplit
from sharpscape.tasks.datasets.split_summary import log_dataset_summary, summarize_dataset
from sharpscape.tasks.datasets.splits.dataset import read_dataset
from sharpscape.tasks.datasets.task import FileDataPlan, FileTask, require_same_inputs
from sharpscape.tasks.image.augmentation import ImageAugmentation
from sharpscape.tasks.image.cache import analyze_images, load_images
from sharpscape.tasks.image.models import BUILT_IN_MODELS, ImageNetwork
from sharpscape.tasks.image.settings import ImageSettings
from sharpscape.tasks.image.source import ImageSource
from sharpscape.tasks.model_factory import ModelFactory, Network


@dataclass(frozen=True)
class ImageDataPlan(FileDataPlan):
    def estimate_size(self) -> DataSize:
        counts = {name: len(items) for name, items in self.dataset.splits.items()}
        return DataSize(counts, math.prod(self.input_shape) * len(self.dataset.paths))

    def load_data(self) -> TaskData:
        dataset = self.dataset
        size = self.input_shape[-1]
        images = load_images(
            dataset.root, dataset.paths, size, self.cache_directory, self.checks.verified_rows
        )
        images.require_readable(dataset.root, "images")

        def search_copies() -> Copies:
            return analyze_images(images, dataset.source.near_duplicates).select_linked_copies(dataset.labels)

        dataset = self.checks.separate_copies(dataset, search_copies)
        log_dataset_summary(dataset)
        summary = summarize_dataset(dataset)
        note = f"Inputs are the central square of each image, resized to {size} × {size} pixels."
        return TaskData(
            splits={
                name: FileSplit.from_cache(items, dataset.classes, images)
                for name, items in dataset.splits.items()
            },
            summary=replace(summary, notes=(*summary.notes, note)),
            seen_domains=sorted({item.domain or NO_DOMAIN for item in dataset.train}),
            origin_entries={AS_LISTED_KEY: dataset.as_listed},
            shared_paths=[images.row_file.path],
        )


class ImageTask(FileTask):
    name = "image"
    default_network = "resnet20"
    built_in_networks: ClassVar[Mapping[str, ModelFactory]] = BUILT_IN_MODELS
    provided_keywords = ("classes", "size")
    network_axes: ClassVar[Mapping[str, Any]] = {
        "width": PositiveFloat,
        "dropout": Annotated[NonNegativeFloat, Field(lt=1)],
    }
    augmentation_axes: ClassVar[Mapping[str, Any]] = {
        "crop": Annotated[NonNegativeFloat, Field(le=0.5)],
        "flip": Annotated[NonNegativeFloat, Field(le=1)],
        "mixup": NonNegativeFloat,
    }
    item_noun = "images"

    data: ImageSource = ImageSource()
    images: ImageSettings = ImageSettings()

    def to_record(self) -> Record:
        return {"data": self.data.to_record(), "images": self.images.to_record()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            data=ImageSource.from_record(record["data"]), images=ImageSettings(size=record["images"]["size"])
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.images.shape

    def plan_data(self, request: DataRequest) -> ImageDataPlan:
        dataset = read_dataset(self.data_directory, self.data, request.uses_listed_splits)
        cache_directory = Path(self.data.cache or request.cache_directory)
        return ImageDataPlan(dataset, self.input_shape, cache_directory, FileChecks.from_request(request))

    def get_network(self, name: str, base_directory: Path) -> ImageNetwork:
        return ImageNetwork(name, base_directory, self.built_in_networks, self.provided_keywords)

    def build_model(self, network: Network, options: Record, class_count: int, seed: int) -> nn.Module:
        return network.build_classifier(
            {"size": self.images.size, **options}, self.input_shape, class_count, seed
        )

    def build_augmentation(self, settings: Mapping[str, float], data: TaskData) -> ImageAugmentation:
        return ImageAugmentation(len(data.classes), **settings)

    def get_identity(self, network: Network, data: TaskData) -> Record:
        return {"images": self.images.to_record()}

    def check_source_run(self, identity: RunIdentity, run_directory: Path) -> None:
        require_same_inputs(
            identity.task_identity["images"], self.images.to_record(), "images", run_directory
        )

    def prepare_loaded_model(self, model: nn.Module, training: TrainingRecord) -> None:
        vars(model)["front_end"] = self.images

    def predict_files(
        self, model: nn.Module, classes: Sequence[str], paths: Sequence[Path], device: torch.device
    ) -> list[Prediction]:
        from sharpscape.tasks.image.prediction import predict_images  # it needs pandas

        return predict_images(model, paths, self.images, classes, device)
