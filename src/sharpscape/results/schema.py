"""The records of results.json, from which the report is made. They also read the files of release 0.1.0."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from sharpscape.core.errors import InputError
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.files import write_atomically
from sharpscape.storage.records import dump_record, parse_record, read_record, write_record
from sharpscape.storage.serialization import Record, declare_keys, decode_float, from_record, to_record
from sharpscape.training.diagnosis import Diagnosis, Epoch

DEFAULT_TASK = "audio"  # the task of a study file or stored record that names none
FOLD_FACTOR = "fold"  # in a cross-validated study, the factor that names a run's key in `StudyRecord.folds`

# The keys that results.json has for a run without trained weights.
_UNTRAINED_RUN_KEYS = (
    "id",
    "factors",
    "status",
    "best_epoch",
    "parameters",
    "diagnosis",
    "recipe",
    "peak_memory",
    "history",
    "cause",
)


@declare_keys("value", "stderr", "label")
@dataclass(frozen=True)
class MeasureValue:
    """One column of a measure. Release 0.1.0 stored no `label`."""

    value: float | None
    stderr: float | None = None
    label: str | None = None


@dataclass(frozen=True, kw_only=True)
class SharpnessSummary:
    """The part of a stored `Sharpness` that tables show. Unlike that class, it needs no torch."""

    value: float
    stderr: float | None
    low: float | None
    high: float | None
    center_loss: float | None
    center_accuracy: float | None
    peak_loss: float | None
    peak_accuracy: float | None
    plane_count: int
    status: str
    saturated: bool | None
    lower_point_found: bool | None  # None if no search was made
    groups: dict[str, SharpnessSummary]

    @classmethod
    def from_record(cls, record: Record) -> SharpnessSummary:
        low, high = record.get("interval") or (None, None)
        return cls(
            value=float(record["value"]),
            stderr=decode_float(record.get("stderr")),
            low=decode_float(low),
            high=decode_float(high),
            center_loss=decode_float(record.get("center_loss")),
            center_accuracy=decode_float(record.get("center_accuracy")),
            peak_loss=decode_float(record.get("peak_loss")),
            peak_accuracy=decode_float(record.get("peak_accuracy")),
            plane_count=len(record["planes"]),
            status=record["status"],
            saturated=record.get("saturated"),
            lower_point_found=record["lower_point"] is not None if record.get("looked_lower") else None,
            groups={name: cls.from_record(group) for name, group in record.get("groups", {}).items()},
        )


@declare_keys(
    ("id", "run_id"),
    "factors",
    "status",
    "best_epoch",
    ("parameters", "parameter_count"),
    "diagnosis",
    "recipe",
    ("peak_memory", "peak_memory_bytes"),
    "history",
    "accuracy",
    "balanced_accuracy",
    ("digest", "predictions_digest"),
    "train_loss",
    "train_accuracy",
    ("predictions", "predictions_path"),
    "id_accuracy",
    "ood_accuracy",
    "id_balanced_accuracy",
    "ood_balanced_accuracy",
    "log_loss",
    ("sharpness", "primary_result"),
    "over_epochs",
    "measures",
    ("landscape", "landscape_path"),
    "cause",
    omit_if_default=["log_loss", "cause"],
)
@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The outcome of one run. Paths are relative to the study's directory.

    If the study has a `DataSummary.metric`, then `accuracy`, `train_accuracy`, `id_accuracy` and
    `ood_accuracy` hold its values, and there is no balanced accuracy.
    """

    run_id: str
    factors: Record  # the settings that describe the run in the results
    status: Literal["trained", "diverged", "untuned", "failed"]
    cause: str | None = None  # of a failure
    best_epoch: int | None = None  # counted from 1
    parameter_count: int | None = None
    diagnosis: Diagnosis | None = None
    recipe: Record | None = None
    peak_memory_bytes: int | None = None
    history: tuple[Epoch, ...] = ()

    # The remaining fields have their defaults unless `status` is "trained".
    accuracy: dict[str, dict[str, float]] = field(default_factory=dict)  # by field, then by its value
    balanced_accuracy: dict[str, float] = field(default_factory=dict)  # by domain
    predictions_digest: str | None = None
    predictions_path: str | None = None
    train_loss: float | None = None
    train_accuracy: float | None = None
    id_accuracy: float | None = None
    ood_accuracy: float | None = None
    id_balanced_accuracy: float | None = None
    ood_balanced_accuracy: float | None = None
    log_loss: dict[str, float] = field(default_factory=dict)  # of a classifier's test predictions, by domain
    primary_result: Record | None = None  # the whole result of the study's primary measure
    over_epochs: tuple[tuple[int, float], ...] = ()  # the primary measure's value at each kept epoch
    measures: dict[str, MeasureValue] = field(default_factory=dict)  # of the other measures, by column
    landscape_path: str | None = None

    @property
    def is_failed(self) -> bool:
        return self.status == "failed"

    @property
    def selected_epoch(self) -> Epoch | None:
        """The epoch whose weights were kept, or None if the study trained none for this run."""
        if self.status != "trained" or not self.best_epoch:
            return None
        return self.history[self.best_epoch - 1]

    @cached_property
    def sharpness(self) -> SharpnessSummary | None:
        return SharpnessSummary.from_record(self.primary_result) if self.primary_result else None

    def to_record(self) -> Record:
        record = to_record(self)
        if self.status == "trained":
            return record
        return {key: value for key, value in record.items() if key in _UNTRAINED_RUN_KEYS}

    def append_to_partial_results(self, study: StudyDirectory) -> None:
        with study.partial_results_path.open("a", encoding="utf-8") as file:
            file.write(dump_record(self.to_record(), with_checksum=True) + "\n")


@declare_keys(
    "title",
    "version",
    "task",
    "data",
    "features",
    ("sharpness", "primary_settings"),
    ("checkpoints", "is_checkpoint_study"),
    "augmentations",
    "folds",
    ("planned_runs", "planned_run_count"),
    "runs",
    omit_if_default=["task", "features", "augmentations", "folds", "planned_runs"],
)
@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """The settings and results of a study's current grid."""

    title: str
    version: str = ""  # of sharpscape
    task: str = DEFAULT_TASK
    data: DataSummary  # with `folds`, its test sizes are their sums, and its other sizes their means
    features: Record | None = None  # the [features] section, which only an audio study has
    primary_settings: Record  # the section of the primary measure
    is_checkpoint_study: bool = False
    # The task's factors that a run omits at strength 0. The default is for the files of release 0.1.0.
    augmentations: tuple[str, ...] = ("mixstyle", "spec_augment", "mixup")
    folds: dict[str, DataSummary] = field(default_factory=dict)  # of a cross-validated study, by name
    planned_run_count: int | None = None  # set only if the study has not finished, so that `runs` has fewer
    runs: tuple[RunRecord, ...]

    @classmethod
    def read(cls, study_directory: Path) -> StudyRecord:
        """Return the finished runs of a stopped study if it has any new one, and else its last results."""
        study = StudyDirectory(study_directory)
        partial = cls._read_partial_results(study.partial_results_path)
        if study.is_finished():
            finished = cls._read_results(study)
            finished_ids = {run.run_id for run in finished.runs}
            has_new_run = partial is not None and any(run.run_id not in finished_ids for run in partial.runs)
            return partial if partial and has_new_run else finished
        if partial and partial.runs:
            return partial
        if study.runs_directory.is_dir():
            raise InputError(
                f"the study in {study.path} is unfinished, and has no run to report; "
                f"`sharpscape status {study.path}` shows its progress"
            )
        raise InputError(
            f"{study.path} has no {study.results_path.name}; run `sharpscape study` with that --out first"
        )

    @classmethod
    def _read_partial_results(cls, path: Path) -> StudyRecord | None:
        if not path.is_file():
            return None
        # What follows the last newline is empty, or a line that was being written.
        header, *lines, _ = path.read_bytes().split(b"\n")
        return from_record(
            cls, parse_record(header, path) | {"runs": [parse_record(line, path) for line in lines]}, path
        )

    @classmethod
    def _read_results(cls, study: StudyDirectory) -> StudyRecord:
        record = read_record(study.results_path)
        if not record.keys() >= {"title", "data", "runs"}:
            raise InputError(f"{study.results_path} does not hold a study's results; give a study's --out")
        return from_record(cls, record, study.results_path)

    def write(self, study_directory: Path) -> None:
        record = to_record(replace(self, runs=())) | {"runs": [run.to_record() for run in self.runs]}
        study = StudyDirectory(study_directory)
        write_record(study.results_path, record, with_checksum=True)
        study.partial_results_path.unlink(missing_ok=True)

    def start_partial_results(self, study: StudyDirectory, planned_run_count: int) -> None:
        """Write the settings, to which `RunRecord.append_to_partial_results` adds each run as it ends."""
        header = to_record(replace(self, runs=(), planned_run_count=planned_run_count))
        with write_atomically(study.partial_results_path) as path:
            path.write_text(dump_record(header, with_checksum=True) + "\n", encoding="utf-8")

    def select_best_run(self) -> RunRecord | None:
        """Return the run with the highest validation accuracy, or None if no run was validated.

        Balanced accuracy is compared if all those runs have it. Ties, and runs that have no accuracy,
        go by the lower validation loss.
        """
        candidates = [(run, run.selected_epoch) for run in self.runs if run.selected_epoch is not None]
        if not candidates:
            return None
        is_balanced = all(_is_number(epoch.valid_balanced_accuracy) for _, epoch in candidates)

        def get_score(candidate: tuple[RunRecord, Epoch]) -> tuple[float, float]:
            epoch = candidate[1]
            accuracy = epoch.valid_balanced_accuracy if is_balanced else epoch.valid_accuracy
            return accuracy if accuracy is not None and _is_number(accuracy) else 0, -epoch.valid_loss

        return max(candidates, key=get_score)[0]


def _is_number(value: float | None) -> bool:
    return value is not None and not math.isnan(value)
