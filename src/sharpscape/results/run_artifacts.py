"""The records of the files in a run's directory. They also read the files of release 0.1.0."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from sharpscape.core.errors import CorruptFileError, InputError, format_truncated_list
from sharpscape.core.fallbacks import Fallback
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.results.schema import DEFAULT_TASK
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.records import read_record
from sharpscape.storage.serialization import Record, declare_keys, from_record
from sharpscape.training.diagnosis import Diagnosis, Epoch

LEARNED_SPLITS = ("train", "valid")  # the splits that influence a run's weights

type SplitDigests = dict[str, set[str]]  # for each of `LEARNED_SPLITS`, the digests of its items


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    """Everything that determines a run's weights. Its fingerprint is the run's ID."""

    network: str
    network_digest: str | None  # of the user's code or model directory
    options: Record  # with the network's defaults
    weights: str | None  # "scratch", "pretrained", the digest of a file, or for `train` its path
    training: Record
    augmentation: Record
    classes: list[str]
    split_digests: dict[str, str]  # for each of `LEARNED_SPLITS`
    keep_every: int | None
    task: str
    task_identity: Record  # stored beside the other keys

    def to_record(self) -> Record:
        record = {
            "network": self.network,
            "network_source": self.network_digest,
            "options": self.options,
            "weights": self.weights,
            "training": self.training,
            "augmentation": self.augmentation,
            "classes": self.classes,
            "data": self.split_digests,
            "keep_every": self.keep_every,
        }
        return _add_task_entries(record, self.task, self.task_identity)

    @classmethod
    def from_record(cls, record: Record) -> RunIdentity:
        remaining = dict(record)
        return cls(
            network=remaining.pop("network"),
            network_digest=remaining.pop("network_source"),
            options=remaining.pop("options"),
            weights=remaining.pop("weights"),
            training=remaining.pop("training"),
            augmentation=remaining.pop("augmentation"),
            classes=remaining.pop("classes"),
            split_digests=remaining.pop("data"),
            keep_every=remaining.pop("keep_every"),
            task=remaining.pop("task", DEFAULT_TASK),
            task_identity=remaining,
        )

    def compute_run_id(self) -> str:
        return compute_fingerprint(self.to_record())


@dataclass(frozen=True, kw_only=True)
class OriginRecord:
    """origin.json: where the run's data and code were when its study last ran."""

    base_directory: Path  # that of the study file
    options: Record  # as the study gave them to the network
    task: str
    task_settings: Record  # stored beside the other keys

    def to_record(self) -> Record:
        record = {"folder": str(self.base_directory), "options": self.options}
        return _add_task_entries(record, self.task, self.task_settings)

    @classmethod
    def read(cls, run: RunDirectory) -> OriginRecord:
        remaining = read_record(run.origin_path)
        if not remaining.keys() >= {"folder", "options"}:  # the file has no checksum
            raise CorruptFileError(run.origin_path, "it lacks the key 'folder' or 'options'")
        return cls(
            base_directory=Path(remaining.pop("folder")),
            options=remaining.pop("options"),
            task=remaining.pop("task", DEFAULT_TASK),
            task_settings=remaining,
        )


def _add_task_entries(record: Record, task: str, entries: Record) -> Record:
    """The default task is not named, so that its runs keep the IDs of release 0.1.0."""
    conflicting_keys = entries.keys() & {"task", *record}
    if conflicting_keys:
        raise ValueError(f"the task {task!r} uses the reserved keys {sorted(conflicting_keys)}")
    if task == DEFAULT_TASK:
        return record | entries
    return record | {"task": task} | entries


@declare_keys(
    "status",
    "best_epoch",
    "history",
    "diagnosis",
    "recipe",
    "fallbacks",
    ("peak_memory", "peak_memory_bytes"),
    ("identity", "identity_record"),
    ("parameters", "parameter_count"),
    ("digest", "weights_digest"),
    "masks_padding",
    "machine",
)
@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """training.json. A listed checkpoint has the status "trained" and no history."""

    status: Literal["trained", "diverged", "untuned"]
    best_epoch: int | None = None
    history: tuple[Epoch, ...] = ()
    diagnosis: Diagnosis | None = None
    recipe: Record | None = None
    fallbacks: tuple[Fallback, ...] = ()
    peak_memory_bytes: int | None = None
    identity_record: Record
    parameter_count: int
    weights_digest: str  # of the model's file
    masks_padding: bool = False  # whether the network ignored the padding of its inputs
    machine: Record

    @cached_property
    def identity(self) -> RunIdentity:
        return RunIdentity.from_record(self.identity_record)

    @classmethod
    def read(cls, run: RunDirectory) -> TrainingRecord:
        """Raises `InputError` unless `run` is a finished run."""
        if run.is_finished():
            return from_record(cls, read_record(run.training_path), run.training_path)
        message = f"{run.path} is not the directory of a finished run"
        if run.history_path.is_file():
            message += "; run its `sharpscape train` again, which completes it and trains nothing twice"
        run_paths = [child.path for child in StudyDirectory(run.path).find_runs() if child.is_finished()]
        if run_paths:
            message += f"; its runs are {format_truncated_list(run_paths, 3)}, which results.csv describes"
        raise InputError(message)


@declare_keys(
    "accuracy", "balanced_accuracy", ("digest", "predictions_digest"), "train_loss", "train_accuracy"
)
@dataclass(frozen=True, kw_only=True)
class EvaluationRecord:
    """test-HASH.json: the accuracy on the test split, and the fit to the training split."""

    accuracy: dict[str, dict[str, float]]  # by field, then by its value
    balanced_accuracy: dict[str, float]  # by domain
    predictions_digest: str
    train_loss: float
    train_accuracy: float


def read_training_digests(run: RunDirectory) -> SplitDigests:
    """Read heard.json: the items that the run, or a run that it was fine-tuned from, has learned from."""
    path = run.training_digests_path
    if not path.is_file():
        raise InputError(f"{run.path} lacks its {path.name}; run its study again, which trains nothing twice")
    record = read_record(path)
    return {split: set(record[split]) for split in LEARNED_SPLITS}


def find_source_run(weights_path: Path) -> RunDirectory | None:
    """Return the study's run that produced `weights_path`, as its model or as one of its kept epochs."""
    for run in map(RunDirectory, weights_path.parents[:2]):
        if run.training_digests_path.is_file() or (run.is_finished() and run.origin_path.is_file()):
            return run
    return None


def read_inherited_digests(weights_path: Path | None) -> SplitDigests:
    """Return the training digests of the run that produced `weights_path`; empty sets for other weights."""
    run = find_source_run(weights_path) if weights_path else None
    return read_training_digests(run) if run else {split: set() for split in LEARNED_SPLITS}
