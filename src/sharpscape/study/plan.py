"""A study with its data and networks, checked as far as is possible before any work."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.engine.selection import select_tensor_names
from sharpscape.results.run_artifacts import TrainingRecord
from sharpscape.results.run_directory import RunDirectory, StudyDirectory
from sharpscape.storage.hashing import compute_file_sha256, compute_fingerprint
from sharpscape.study.config import StudyConfig
from sharpscape.study.context import RunContext, StudyContext
from sharpscape.study.initialization import build_initial_model
from sharpscape.study.provenance import check_test_leakage
from sharpscape.tasks.base import RunSpec, Task
from sharpscape.tasks.data import DataPlan, DataRequest, TaskData

logger = logging.getLogger(__name__)

_MAX_LISTED_CLASSES = 12


@dataclass(frozen=True)
class StudyPlan:
    study: StudyConfig
    runs: list[RunSpec]
    data_plans: dict[int | None, DataPlan]  # by the runs' `fold`
    weights_paths: dict[str, Path]  # by the runs' `weights`
    weights_digests: dict[str, str]  # likewise
    network_digests: dict[str, str | None]  # of each network's code, by its name
    source_train_digests: dict[Path, str]  # of the training split of each checkpoint that is a study's run

    def create_context(self, output: StudyDirectory, device: str) -> StudyContext:
        """Load the data of every fold."""
        data_by_fold = {}
        for fold, data_plan in self.data_plans.items():
            if fold is not None:
                logger.info("Fold %d of %d:", fold, len(self.data_plans))
            data_by_fold[fold] = self._check_data(data_plan.load_data())
        _check_unseen_domains(data_by_fold)
        return StudyContext(
            study=self.study,
            data_by_fold=data_by_fold,
            output=StudyDirectory(output.path.resolve()),
            device=device,
            weights_digests=self.weights_digests,
            network_digests=self.network_digests,
        )

    def check_evaluation(self, context: StudyContext, device: torch.device) -> None:
        """Test the first run's initial model on `device`, unless the study has begun."""
        if not context.output.find_runs():
            run = RunContext(self.runs[0], context)
            run.task.check_evaluation(run.build_initial_model, run.data, device)

    def _check_data(self, data: TaskData) -> TaskData:
        """Check the splits against the runs whose weights the study uses."""
        noun = self.study.task.item_noun
        for run_path, digest in self.source_train_digests.items():
            message = f"{run_path} was trained on other {noun} than those here; use its study's [data]"
            data.splits["train"].require_digest(digest, run_path, message)
        if data.summary.is_chosen_on_test:
            data = replace(data, splits={**data.splits, "valid": data.splits["test"]})
        for weights_path in self.weights_paths.values():
            check_test_leakage(weights_path, data, noun)
        return data


def create_plan(study: StudyConfig, output: StudyDirectory) -> StudyPlan:
    """Check the study's files, data and models. Nothing is written to `output`."""
    task = study.task
    runs = study.list_runs()
    weights_paths = _find_weights_paths(runs, study.base_directory)
    weights_digests = {name: compute_file_sha256(path) for name, path in weights_paths.items()}

    source_runs = []
    if study.checkpoints:
        _check_distinct_checkpoints(runs, weights_digests)
        parents = (RunDirectory(path.parent) for path in weights_paths.values())
        source_runs = [parent for parent in parents if parent.is_finished()]
    request = DataRequest(
        cache_directory=output.cache_directory,
        study=output,
        weights_paths=list(weights_paths.values()),
        uses_listed_splits=study.checkpoints is not None and len(source_runs) < len(weights_paths),
    )
    folds = dict.fromkeys(run.fold for run in runs)
    data_plans = {fold: _plan_fold(study, fold, request) for fold in folds}
    data_plan = data_plans[runs[0].fold]
    source_train_digests = {run.path: _read_train_digest(run, task, data_plan.classes) for run in source_runs}
    for measure in study.measures:
        if measure.by is not None and not data_plan.has_field(measure.by):
            raise InputError(
                f"{measure.name}.by is {measure.by!r} but the {task.item_noun} have no {measure.by}; "
                "add that column or field"
            )

    _check_models(runs, study, len(data_plan.classes))
    network_digests = {
        name: task.get_network(name, study.base_directory).compute_source_digest()
        for name in {run.network for run in runs}
    }
    return StudyPlan(
        study, runs, data_plans, weights_paths, weights_digests, network_digests, source_train_digests
    )


def _plan_fold(study: StudyConfig, fold: int | None, request: DataRequest) -> DataPlan:
    try:
        data_plan = study.get_fold_task(fold).plan_data(request)
        data_plan.check_splits()
    except InputError as error:
        if fold in (None, 1):  # the error may have nothing to do with the fold
            raise
        raise InputError(f"in fold {fold}, {error}") from None
    return data_plan


def _check_unseen_domains(data_by_fold: Mapping[int | None, TaskData]) -> None:
    """Pooled accuracies need each domain to be seen in all folds or in none."""
    unseen_sets = [set(data.summary.unseen_domains) for data in data_by_fold.values()]
    inconsistent_domains = sorted(set.union(*unseen_sets) - set.intersection(*unseen_sets))
    if inconsistent_domains:
        raise InputError(
            f"the domains {format_truncated_list(inconsistent_domains)} have too few groups to be trained "
            "on in every fold; list them in data.unseen, or give them as groups and not as domains"
        )


def _find_weights_paths(runs: Sequence[RunSpec], base_directory: Path) -> dict[str, Path]:
    paths = {}
    for run in runs:
        path = run.find_weights_path(base_directory)
        if path is not None:
            paths[run.weights] = path
    missing_paths = [path for path in paths.values() if not path.is_file()]
    if missing_paths:
        raise InputError(
            f"{len(missing_paths):,} files of weights do not exist: {format_truncated_list(missing_paths, 3)}"
        )
    return paths


def _check_distinct_checkpoints(runs: Sequence[RunSpec], digests: Mapping[str, str]) -> None:
    counts = Counter(digests[run.weights] for run in runs)
    duplicates = [run.weights for run in runs if counts[digests[run.weights]] > 1]
    if duplicates:
        raise InputError(
            f"some checkpoints are the same file ({format_truncated_list(duplicates)}); list each once"
        )


def _read_train_digest(run: RunDirectory, task: Task, classes: list[str]) -> str:
    """Check that another study's run suits this study, and return the digest of its training split."""
    training = TrainingRecord.read(run)
    if training.status != "trained":
        raise InputError(f"the status of {run.path} is {training.status}; remove it from the table")
    identity = training.identity
    if identity.task != task.name:
        raise InputError(f"{run.path} is a run of the task {identity.task!r}; remove it from the table")
    if identity.classes != classes:
        stored_classes = format_truncated_list(identity.classes, _MAX_LISTED_CLASSES)
        raise InputError(f"{run.path} was trained on other classes: {stored_classes}")
    task.check_source_run(identity, run.path)
    return identity.split_digests["train"]


def _check_models(runs: Sequence[RunSpec], study: StudyConfig, class_count: int) -> None:
    """Build each distinct initial model. Of listed checkpoints, one is loaded for each architecture."""

    def compute_model_key(run: RunSpec) -> str:
        weights = run.weights if run.training else None
        return compute_fingerprint([run.network, run.options, weights, run.training.get("rate_factors")])

    for run in {compute_model_key(run): run for run in runs}.values():
        model = build_initial_model(run, study.task, study.base_directory, class_count)
        frozen_layers = list(run.training.get("rate_factors", ()))
        parameter_names = [name for name, _ in model.named_parameters()]
        if frozen_layers and select_tensor_names(parameter_names, frozen_layers) == parameter_names:
            raise InputError(f"freeze leaves nothing of {run.network} to train")
