"""One training outside a study, with the files that `sharpscape train` writes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sharpscape.core.devices import resolve_device
from sharpscape.core.errors import InputError
from sharpscape.results.data_summary import MetricSummary
from sharpscape.results.run_directory import RunDirectory
from sharpscape.results.run_labels import format_score
from sharpscape.storage.files import lock_directory
from sharpscape.storage.outputs import (
    LOCK_SIGNATURE,
    TENSOR_FILE_SIGNATURE,
    build_figure_signature,
    build_record_signature,
    require_replaceable,
    require_writable,
)
from sharpscape.storage.records import read_record, write_record
from sharpscape.storage.serialization import Record, to_json_value
from sharpscape.study.loading import MODEL_SEED_KEY
from sharpscape.study.measurement import profile_network
from sharpscape.study.provenance import check_test_leakage, collect_training_digests
from sharpscape.study.run_records import (
    create_run_identity,
    get_training_outcome,
    save_trained_model,
    write_origin,
)
from sharpscape.tasks.base import SCRATCH, RunSpec, Task
from sharpscape.tasks.data import TaskData
from sharpscape.tasks.model_factory import Network
from sharpscape.training.api import Run, train

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainingOrigin:
    """What a command's model and data were made from."""

    task: Task
    network: str
    options: Record
    base_directory: Path
    load_data: Callable[[], TaskData]
    model_seed: int = 0
    weights_path: Path | None = None  # of the initial weights

    def get_network(self) -> Network:
        return self.task.get_network(self.network, self.base_directory)


@dataclass(frozen=True)
class TestedRun:
    """A training with its scores on the test split, which are accuracies unless there is a `metric`."""

    run: Run
    id_score: float | None = None
    ood_score: float | None = None
    metric: MetricSummary | None = None

    def to_dict(self) -> Record:
        name = self.metric.name if self.metric else "accuracy"
        return self.run.to_dict() | to_json_value(
            {f"id_{name}": self.id_score, f"ood_{name}": self.ood_score}
        )

    def __str__(self) -> str:
        id_suffix = "" if self.ood_score is None else " on seen domains"
        scores = [
            format_score(score, self.metric) + suffix
            for score, suffix in ((self.id_score, id_suffix), (self.ood_score, " on unseen domains"))
            if score is not None
        ]
        if not scores:
            return str(self.run)
        return f"{self.run}\nTest {self.metric.name if self.metric else 'accuracy'}: {', '.join(scores)}"


def check_run_directory(directory: RunDirectory, keeps_snapshots: bool) -> None:
    """Raise `InputError` unless `train_in_directory` can write its files without replacing any other."""
    tensor_paths = [directory.model_path, directory.checkpoint_path]
    if keeps_snapshots:
        require_writable(directory.get_snapshot_path(0))
        tensor_paths += directory.find_snapshots().values()
    history_signature = build_record_signature("status")
    require_replaceable(
        {
            directory.history_path: history_signature,
            directory.curves_path: build_figure_signature(
                history_signature.matches_file(directory.history_path)
            ),
            directory.training_path: build_record_signature("status"),
            directory.origin_path: build_record_signature("folder"),
            directory.training_digests_path: build_record_signature("train"),
            directory.lock_path: LOCK_SIGNATURE,
            **dict.fromkeys(tensor_paths, TENSOR_FILE_SIGNATURE),
        }
    )
    if directory.model_path.exists() and not directory.checkpoint_path.exists():
        raise InputError(f"{directory.path} contains a model already; choose another --out")


def train_in_directory(
    directory: RunDirectory,
    origin: TrainingOrigin,
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    **options: Any,
) -> TestedRun:
    """Call `train` with `options`, test the model, and write all that a study writes for a run's training."""
    data = origin.load_data()
    if origin.weights_path is not None:
        check_test_leakage(origin.weights_path, data, origin.task.item_noun)
    with lock_directory(directory.path):
        _record_training_digests(directory, collect_training_digests(origin.weights_path, data))
        run = train(model, train_data, valid_data, out=directory.path, **options)
        write_record(directory.history_path, run.to_dict())
        run.plot(directory.curves_path)
        if not run.best_epoch:
            return TestedRun(run)
        device = resolve_device(options.get("device", "auto"), model)
        _record_run(directory, origin, data, model, run, device, options.get("keep_every"))
    return _test_run(origin, data, model, run, device)


def _record_run(
    directory: RunDirectory,
    origin: TrainingOrigin,
    data: TaskData,
    model: nn.Module,
    run: Run,
    device: torch.device,
    keep_every: int | None,
) -> None:
    """Write the model's file and origin.json, and last training.json, which marks the run as finished."""
    network = origin.get_network()
    identity = create_run_identity(
        RunSpec(origin.network, origin.options, run.recipe.settings(), factors={}),
        origin.task,
        network,
        data,
        network_digest=network.compute_source_digest(),
        weights=SCRATCH if origin.weights_path is None else str(origin.weights_path),
        keep_every=keep_every,
    )
    # A study discards a diverged run, but this command keeps its best epoch.
    outcome = get_training_outcome(run) | {"status": "trained"}
    training = save_trained_model(directory, model, identity, network, device, outcome)
    write_origin(
        directory,
        origin.base_directory,
        origin.options,
        origin.task,
        replace(data, origin_entries=data.origin_entries | {MODEL_SEED_KEY: origin.model_seed}),
    )
    write_record(directory.training_path, training, with_checksum=True)


def _test_run(
    origin: TrainingOrigin, data: TaskData, model: nn.Module, run: Run, device: torch.device
) -> TestedRun:
    """Return `run` with the scores of `model` on the test split, if that has examples."""
    if not len(data.splits["test"].examples):
        return TestedRun(run)
    task = origin.task
    try:
        is_built_in = origin.get_network().is_built_in
        engine_identity = {} if is_built_in else profile_network(model, data, task.build_loss(), device)
        evaluation = task.evaluate_model(model, data, device, engine_identity.get("fixed_batch_size"))
    except InputError as error:  # such as test data without labels; the training has succeeded
        logger.warning("The model was not tested: %s", error)
        return TestedRun(run)
    return TestedRun(run, *data.average_domains(evaluation.accuracy["domain"]), data.summary.metric)


def _record_training_digests(directory: RunDirectory, digests: Record) -> None:
    """A checkpoint covers only a sample of data that is not in memory, and these cover all of it."""
    path = directory.training_digests_path
    if directory.checkpoint_path.exists() and path.exists() and read_record(path) != digests:
        raise InputError(f"the run in {directory.path} began on other data or weights; choose another --out")
    write_record(path, digests, with_checksum=True)
