"""The study file. Its task and its measures contribute their sections through their registries."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError, create_model

from sharpscape.core.errors import InputError
from sharpscape.core.validation import Config
from sharpscape.measures.base import Measure
from sharpscape.measures.baselines.measure import BaselinesMeasure
from sharpscape.measures.registry import PRIMARY_MEASURE, get_measure_classes
from sharpscape.results.schema import DEFAULT_TASK, FOLD_FACTOR
from sharpscape.storage.files import require_file, resolve_relative_path
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record
from sharpscape.study.checkpoint_table import CheckpointsConfig, read_checkpoint_runs
from sharpscape.study.config_errors import explain_errors
from sharpscape.study.document import get_task_name, read_document
from sharpscape.study.grid import MAX_RUNS, Axis, create_grid_class, expand_grid
from sharpscape.tasks.base import RunSpec, Task
from sharpscape.tasks.registry import load_task_class
from sharpscape.training.settings import EpochCount


class _CommonKeys(Config):
    """The keys that a study file has with any task and any measures."""

    title: str = "Sharpness study"
    task: str = DEFAULT_TASK
    device: str = "auto"
    tensorboard: bool = False
    keep_every: EpochCount | None = None
    checkpoints: CheckpointsConfig | None = None


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """A validated study file."""

    path: Path
    title: str
    device: str
    tensorboard: bool
    keep_every: int | None  # epochs between the weights that are kept
    task: Task  # with absolute paths
    grid: tuple[Record, ...]  # the axes of each block
    checkpoints: CheckpointsConfig | None
    primary_measure: Measure
    other_measures: tuple[Measure, ...]  # the baselines, which every study has, and those of its sections

    def __post_init__(self) -> None:
        if bool(self.grid) == bool(self.checkpoints):
            raise InputError("a study needs either a [grid] to train or [checkpoints] to measure")
        if self.checkpoints and self.keep_every:
            raise InputError("keep_every needs a [grid]; list each epoch's checkpoint in the table")
        if self.task.fold_count and self.checkpoints:
            raise InputError("folds needs a [grid]; name the fold that the checkpoints left out, with fold")
        if self.task.fold_count and any(FOLD_FACTOR in block["options"] for block in self.grid):
            raise InputError(f"grid.options.{FOLD_FACTOR} has the name of one of the study's own settings")
        self.task.check_augmentations(
            {name for block in self.grid for name in self.task.augmentation_axes if any(block[name] or ())}
        )
        if self.tensorboard and not find_spec("tensorboard"):
            raise InputError("tensorboard = true needs that package; pip install tensorboard")
        lacks_snapshots = self.primary_measure.over_epochs and self.keep_every is None
        if lacks_snapshots or any(measure.over_epochs for measure in self.other_measures):
            raise InputError(
                "over_epochs needs keep_every above the first section, "
                f"and belongs in the first [{self.primary_measure.name}]"
            )

    @property
    def base_directory(self) -> Path:
        """What the paths in the study file are relative to."""
        return self.path.parent

    @property
    def measures(self) -> tuple[Measure, ...]:
        return self.primary_measure, *self.other_measures

    def list_input_paths(self) -> list[Path]:
        """Return the study file and the tables that it names."""
        paths = [self.path, *self.task.list_input_paths()]
        if self.checkpoints:
            paths.append(resolve_relative_path(self.base_directory, self.checkpoints.table))
        return paths

    def list_runs(self) -> list[RunSpec]:
        """Return the runs of the table of checkpoints, or those of all the grid's blocks without repeats."""
        if self.checkpoints:
            return read_checkpoint_runs(self.checkpoints, self.task, self.base_directory)
        # A grid's factors determine all the other fields of a run.
        runs = {
            compute_fingerprint(run.factors): run
            for block in self.grid
            for run in expand_grid(block, self.task)
        }
        fold_count = self.task.fold_count
        run_count = len(runs) * (fold_count or 1)
        if run_count > MAX_RUNS:
            raise InputError(f"the grid has {run_count:,} runs and the limit is {MAX_RUNS:,}")
        if fold_count is None:
            return list(runs.values())
        # The folds vary fastest, so that a stopped study has whole configurations.
        return [
            replace(run, fold=fold, factors=run.factors | {FOLD_FACTOR: fold})
            for run in runs.values()
            for fold in range(1, fold_count + 1)
        ]

    def get_fold_task(self, fold: int | None) -> Task:
        return self.task if fold is None else self.task.select_fold(fold)


def read_study(path: Path, data_directory: Path | None = None) -> StudyConfig:
    """Read and validate a study file. `data_directory` overrides where its task reads the data from."""
    path = require_file(path, "study file")
    document = read_document(path)
    try:
        study = _validate_document(document, path.resolve())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(study, task=study.task.resolve_paths(path.parent, data_directory))


def _validate_document(document: Record, path: Path) -> StudyConfig:
    task_class = load_task_class(get_task_name(document))
    measure_classes = get_measure_classes()
    file_class, section_classes = _create_file_class(task_class, tuple(measure_classes.values()))
    task_sections = {key: value for key, value in document.items() if key in task_class.model_fields}
    other_sections = {key: value for key, value in document.items() if key not in task_sections}

    validated: list[Any] = []
    errors = []
    for model_class, sections in ((task_class, task_sections), (file_class, other_sections)):
        try:
            validated.append(model_class.model_validate(sections))
        except ValidationError as error:
            errors += error.errors()
    if errors:
        raise InputError(explain_errors(errors, file_class, section_classes, task_class))
    task, settings = validated

    measures: list[Measure] = []
    for name, measure_class in measure_classes.items():
        sections = getattr(settings, name)
        if sections:
            measures += sections if measure_class.repeatable else [sections]
        elif name == PRIMARY_MEASURE:
            measures.append(measure_class())
    primary_measure = measures.pop([measure.name for measure in measures].index(PRIMARY_MEASURE))
    return StudyConfig(
        path=path,
        title=settings.title,
        device=settings.device,
        tensorboard=settings.tensorboard,
        keep_every=settings.keep_every,
        task=task,
        grid=tuple(dict(block) for block in settings.grid),
        checkpoints=settings.checkpoints,
        primary_measure=primary_measure,
        other_measures=(BaselinesMeasure(), *measures),
    )


@cache
def _create_file_class(
    task_class: type[Task], measure_classes: tuple[type[Measure], ...]
) -> tuple[type[Config], dict[str, type[Config]]]:
    """Return the model of the file without the task's sections, and the models of its sections by name."""
    grid_class: Any = create_grid_class(task_class)
    section_classes = {"grid": grid_class, "checkpoints": CheckpointsConfig}
    fields: dict[str, Any] = {"grid": (Axis[grid_class], [])}
    for measure_class in measure_classes:
        section_type: Any = measure_class
        section_classes[measure_class.name] = section_type
        fields[measure_class.name] = (Axis[section_type] if measure_class.repeatable else section_type, None)
    return create_model("StudyFile", __base__=_CommonKeys, **fields), section_classes
