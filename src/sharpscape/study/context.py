"""What all runs of a study share, and what one run derives from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from sharpscape.core.devices import resolve_device
from sharpscape.losses.adapters import LossSpec
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.tensor_files import load_tensors
from sharpscape.study.config import StudyConfig
from sharpscape.study.initialization import build_initial_model
from sharpscape.study.run_records import create_run_identity
from sharpscape.tasks.base import RunSpec
from sharpscape.tasks.data import TaskData


@dataclass(frozen=True, kw_only=True)
class StudyContext:
    """It is sent once to the workers of a cluster."""

    study: StudyConfig
    data_by_fold: Mapping[int | None, TaskData]  # by the runs' `fold`
    output: StudyDirectory  # absolute
    device: str
    weights_digests: Mapping[str, str]  # by the runs' `weights`
    network_digests: Mapping[str, str | None]  # of each network's code, by its name


class RunContext:
    """One run's identity, directory and models."""

    def __init__(self, spec: RunSpec, context: StudyContext) -> None:
        self.spec = spec
        self.study = context.study
        self.task = context.study.get_fold_task(spec.fold)
        self.data = context.data_by_fold[spec.fold]
        self.output = context.output
        self.network = self.task.get_network(spec.network, self.study.base_directory)
        self.identity = create_run_identity(
            spec,
            self.task,
            self.network,
            self.data,
            network_digest=context.network_digests[spec.network],
            weights=context.weights_digests.get(spec.weights, spec.weights),
            keep_every=self.study.keep_every,
        )
        self.directory = self.output.get_run(self.identity.compute_run_id())
        self._device_name = context.device

    @cached_property
    def device(self) -> torch.device:
        """Resolved on first use, since the process that starts a cluster's jobs may have no GPU."""
        return resolve_device(self._device_name)

    @cached_property
    def loss(self) -> LossSpec:
        return self.task.build_loss()

    def build_initial_model(self) -> nn.Module:
        return build_initial_model(self.spec, self.task, self.study.base_directory, len(self.data.classes))

    def load_trained_model(self, weights_path: Path | None = None) -> nn.Module:
        """Return a new model with the weights in `weights_path`, by default the run's final ones."""
        model = self.task.build_model(self.network, self.spec.options, len(self.data.classes), self.spec.seed)
        model.load_state_dict(load_tensors(weights_path or self.directory.model_path)[0])
        return model
