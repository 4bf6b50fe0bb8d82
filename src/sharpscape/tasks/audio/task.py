"""Audio classification as a study's task."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, cast

import torch
from pydantic import Field
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.validation import NonNegativeFloat, PositiveFloat
from sharpscape.results.run_artifacts import OriginRecord, RunIdentity, TrainingRecord
from sharpscape.results.run_directory import RunDirectory
from sharpscape.storage.checkpoint_files import read_weights
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.augmentation import Augmentation
from sharpscape.tasks.audio.data_plan import AudioDataPlan
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.hub_models import WaveformInputs
from sharpscape.tasks.audio.microphones import MicrophoneAugmentation, list_training_responses
from sharpscape.tasks.audio.models import BUILT_IN_MODELS
from sharpscape.tasks.audio.network import AudioNetwork
from sharpscape.tasks.audio.source import AudioSource
from sharpscape.tasks.audio.split_versions import (
    find_legacy_runs,
    read_provisional_dataset,
    read_run_dataset,
    recover_run_dataset,
)
from sharpscape.tasks.audio.study_data import AudioSplit, load_study_data
from sharpscape.tasks.base import Prediction
from sharpscape.tasks.data import DataRequest, DataSplit, TaskData
from sharpscape.tasks.datasets.file_checks import FileChecks
from sharpscape.tasks.datasets.splits.dataset import SplitDataset
from sharpscape.tasks.datasets.task import FileTask, require_same_inputs
from sharpscape.tasks.model_factory import ModelFactory, Network

_MEL_FILTER_TOLERANCE = 1e-5  # absolute; covers the float32 rounding of librosa's filters in PANNs files


class AudioTask(FileTask):
    name = "audio"
    default_network = "cnn10"
    built_in_networks: ClassVar[Mapping[str, ModelFactory]] = BUILT_IN_MODELS
    provided_keywords = ("classes", "frames", "bands", "samples", "rate")
    network_axes: ClassVar[Mapping[str, Any]] = {
        "width": PositiveFloat,
        "dropout": Annotated[NonNegativeFloat, Field(lt=1)],
    }
    augmentation_axes: ClassVar[Mapping[str, Any]] = {
        "microphones": Annotated[NonNegativeFloat, Field(le=1)],
        "mixstyle": Annotated[NonNegativeFloat, Field(le=1)],
        "spec_augment": Annotated[NonNegativeFloat, Field(le=0.5)],
        "mixup": NonNegativeFloat,
    }
    item_noun = "clips"

    data: AudioSource = AudioSource()
    features: FeatureExtractor = FeatureExtractor()

    def to_record(self) -> Record:
        return {"data": self.data.to_record(), "features": self.features.to_record()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            data=AudioSource.from_record(record["data"]),
            features=FeatureExtractor.from_record(record["features"]),
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.features.shape

    # Data

    def plan_data(self, request: DataRequest) -> AudioDataPlan:
        legacy_runs = find_legacy_runs(request.study, request.weights_paths)
        dataset = read_provisional_dataset(
            self.data_directory, self.data, request.uses_listed_splits, legacy_runs
        )
        cache_directory = Path(self.data.cache or request.cache_directory)
        checks = FileChecks.from_request(request)
        return AudioDataPlan(dataset, self.input_shape, cache_directory, checks, legacy_runs, self.features)

    def load_run_data(
        self, run: RunDirectory, origin: OriginRecord, train_digest: str, data_directory: Path | None
    ) -> TaskData:
        root = data_directory or self.data_directory
        cache_directory = Path(self.data.cache or run.cache_directory)

        def load_and_verify(dataset: SplitDataset) -> TaskData:
            data = load_study_data(dataset, self.features, cache_directory)
            message = f"the training clips in {root} are not those that {run.path} was trained on"
            data.splits["train"].require_digest(train_digest, run.path, message)
            return data

        try:
            return load_and_verify(read_run_dataset(origin, root, self.data, cache_directory))
        except InputError:
            with suppress(InputError):  # the first error names the cause
                return load_and_verify(recover_run_dataset(run, root, self.data))
            raise

    def override_settings(self, overrides: Mapping[str, Any]) -> Self:
        other_overrides = dict(overrides)
        features = replace(self.features, duration=other_overrides.pop("duration", self.features.duration))
        return super().override_settings(other_overrides).model_copy(update={"features": features})

    # Models

    def get_network(self, name: str, base_directory: Path) -> AudioNetwork:
        return AudioNetwork(name, base_directory, self.built_in_networks, self.provided_keywords)

    def build_model(self, network: Network, options: Record, class_count: int, seed: int) -> nn.Module:
        return network.build_classifier(
            self.features.model_keywords | options, self.input_shape, class_count, seed
        )

    def build_augmentation(self, settings: Mapping[str, float], data: TaskData) -> Augmentation:
        other_settings = dict(settings)
        probability = other_settings.pop("microphones", 0)
        microphones = None
        if probability:
            microphones = MicrophoneAugmentation(self._list_responses(data), self.features, probability)
        return Augmentation(len(data.classes), **other_settings, microphones=microphones)

    def get_augmentation_identity(self, settings: Mapping[str, float], data: TaskData) -> Record:
        if "microphones" not in settings:
            return dict(settings)
        return {**settings, "impulse_responses": compute_fingerprint(list(self._list_responses(data)))}

    def _list_responses(self, data: TaskData) -> dict[str, Path]:
        directory = Path(self.data.impulse_responses or "")
        return list_training_responses(directory, self.data_directory, tuple(data.summary.unseen_domains))

    def prepare_loaded_model(self, model: nn.Module, training: TrainingRecord) -> None:
        vars(model)["front_end"] = self.features
        waveform_inputs = getattr(model, "waveform_inputs", None)
        if isinstance(waveform_inputs, WaveformInputs):
            waveform_inputs.masks_padding = training.masks_padding

    def predict_files(
        self, model: nn.Module, classes: Sequence[str], paths: Sequence[Path], device: torch.device
    ) -> list[Prediction]:
        from sharpscape.tasks.audio.prediction import predict_recordings  # it needs pandas

        return predict_recordings(model, paths, self.features, classes, device)

    # Identity. The keys and values are those of release 0.1.0 unless a network masks padding.

    def get_identity(self, network: Network, data: TaskData) -> Record:
        identity: Record = {"features": self.features.to_identity()}
        if any(_masks_padding(network, data.splits[name]) for name in ("train", "valid")):
            identity["padding"] = "masked"
        return identity

    def get_split_identity(self, network: Network, split: DataSplit) -> list[Any]:
        return ["masked padding"] if _masks_padding(network, split) else []

    # Checks

    def check_augmentations(self, names: set[str]) -> None:
        if self.features.kind == "waveform" and names & {"mixstyle", "spec_augment"}:
            raise InputError(
                "mixstyle and spec_augment need log-mel features; waveforms take mixup and microphones"
            )
        if "microphones" in names and not self.data.impulse_responses:
            raise InputError('microphones needs impulse_responses = "DIRECTORY" under [data]')

    def check_weights(self, weights_path: Path) -> None:
        """A pretrained PANNs file holds its mel filters, and is valid only for the same features."""
        for name, filters in read_weights(weights_path).items():
            if name.endswith("logmel_extractor.melW") and not self._has_mel_filters(filters):
                raise InputError(
                    f"{weights_path} was trained on other features, with a window of {2 * len(filters) - 2}; "
                    "most PANNs need rate = 32000, window = 1024, hop = 320 and fmax = 14000, "
                    "and Cnn14_16k the defaults"
                )

    def check_source_run(self, identity: RunIdentity, run_directory: Path) -> None:
        require_same_inputs(
            identity.task_identity["features"], self.features.to_identity(), "features", run_directory
        )

    def _has_mel_filters(self, filters: torch.Tensor) -> bool:
        expected = self.features.mel_filters
        return filters.shape == expected.shape and torch.allclose(
            filters.float(), expected, atol=_MEL_FILTER_TOLERANCE
        )


def _masks_padding(network: Network, split: DataSplit) -> bool:
    return network.masks_padding and cast(AudioSplit, split).has_padding
