"""The records that make a directory a run, whether a study or `sharpscape train` writes them."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from sharpscape.core.devices import describe_machine
from sharpscape.results.run_artifacts import LEARNED_SPLITS, OriginRecord, RunIdentity, TrainingRecord
from sharpscape.results.run_directory import RunDirectory
from sharpscape.storage.hashing import compute_file_sha256
from sharpscape.storage.records import write_record
from sharpscape.storage.serialization import Record, to_record
from sharpscape.storage.tensor_files import save_tensors
from sharpscape.tasks.base import RunSpec, Task
from sharpscape.tasks.data import TaskData
from sharpscape.tasks.model_factory import Network
from sharpscape.training.api import Run
from sharpscape.training.checkpointing import copy_state_dict


def create_run_identity(
    spec: RunSpec,
    task: Task,
    network: Network,
    data: TaskData,
    *,
    network_digest: str | None,
    weights: str,
    keep_every: int | None,
) -> RunIdentity:
    return RunIdentity(
        network=spec.network,
        network_digest=network_digest,
        options=network.normalize_options(spec.options),
        weights=weights,
        training=spec.training,
        augmentation=task.get_augmentation_identity(spec.augmentation, data),
        classes=data.classes,
        split_digests={name: data.splits[name].digest for name in LEARNED_SPLITS},
        keep_every=keep_every,
        task=task.name,
        task_identity=task.get_identity(network, data),
    )


def write_origin(
    directory: RunDirectory, base_directory: Path, options: Record, task: Task, data: TaskData
) -> None:
    origin = OriginRecord(
        base_directory=base_directory,
        options=options,
        task=task.name,
        task_settings=task.to_record() | data.origin_entries,
    )
    write_record(directory.origin_path, origin.to_record())


def get_training_outcome(result: Run) -> dict[str, Any]:
    """Return the fields of `TrainingRecord` that describe a training."""
    return {
        "status": result.status,
        "best_epoch": result.best_epoch,
        "history": result.history,
        "diagnosis": result.diagnosis,
        "recipe": to_record(result.recipe),
        "fallbacks": result.fallbacks,
    }


def save_trained_model(
    directory: RunDirectory,
    model: nn.Module,
    identity: RunIdentity,
    network: Network,
    device: torch.device,
    outcome: dict[str, Any],
) -> Record:
    """Write the model's file, and return the content of training.json."""
    save_tensors(directory.model_path, copy_state_dict(model), {"classes": identity.classes})
    training = TrainingRecord(
        **outcome,
        identity_record=identity.to_record(),
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        weights_digest=compute_file_sha256(directory.model_path),
        masks_padding=network.masks_padding,
        machine=describe_machine(device),
    )
    return to_record(training)
