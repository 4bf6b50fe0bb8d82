"""The dry run: what a study would compute, and its approximate cost on this machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from sharpscape.core.devices import resolve_device
from sharpscape.core.progress import show_progress
from sharpscape.measures.base import Measure
from sharpscape.results.artifact_store import ArtifactStore
from sharpscape.results.run_artifacts import TrainingRecord
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.run_labels import build_run_names
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import Record, declare_keys
from sharpscape.study.config import StudyConfig
from sharpscape.study.context import RunContext
from sharpscape.study.grid import get_fixed_settings, is_tuned
from sharpscape.study.measurement import RunMeasurer
from sharpscape.study.plan import StudyPlan, create_plan
from sharpscape.tasks.base import RunSpec
from sharpscape.tasks.data import DataPlan, DataSize
from sharpscape.training.context import prepare_training
from sharpscape.training.loop import TrainingLoop
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.defaults import DEFAULT_BUDGET

_TIMING_LEARNING_RATE = 1e-6  # small enough that the timed steps cannot diverge
_MIN_TIMED_CALLS = 2  # the first call is slow
_MAX_TIMED_CALLS = 9  # empirical
_TIMING_SECONDS = 0.3  # for each function, after which no further call starts; empirical
_EXTRA_SNAPSHOT_COUNT = 2  # the initial and the last weights, besides every `keep_every` epochs

_TIME_UNITS = {"days": 86400, "h": 3600, "min": 60}  # in seconds


@declare_keys("name", "factors", "training_seconds", "measuring_seconds", ("bytes", "disk_bytes"))
@dataclass(frozen=True)
class RunCost:
    name: str
    factors: Record
    training_seconds: float | None = None
    measuring_seconds: float | None = None
    disk_bytes: int | None = None


@declare_keys("runs", "device", ("feature_bytes", "cache_bytes"), "remark")
@dataclass(frozen=True)
class CostEstimate(Result):
    """If the data is absent, `cache_bytes` and the runs' costs are None."""

    runs: list[RunCost]
    device: str
    cache_bytes: int | None
    remark: str

    def __str__(self) -> str:
        if self.cache_bytes is None:
            lines = [f"{position:4} {run.name}" for position, run in enumerate(self.runs, 1)]
            return "\n".join([*lines, f"{len(self.runs)} runs. {self.remark}"])
        name_width = max(len(run.name) for run in self.runs)
        lines = []
        total_seconds = 0.0
        for position, run in enumerate(self.runs, 1):
            training_seconds = run.training_seconds or 0
            measuring_seconds = run.measuring_seconds or 0
            total_seconds += training_seconds + measuring_seconds
            work = (
                f"train {_format_duration(training_seconds)}, measure {_format_duration(measuring_seconds)}"
            )
            is_finished = not (training_seconds or measuring_seconds)
            lines.append(f"{position:4} {run.name:{name_width}}  {'finished' if is_finished else work}")
        disk_bytes = self.cache_bytes + sum(run.disk_bytes or 0 for run in self.runs)
        total = (
            f"about {_format_duration(total_seconds)} on {self.device} and {disk_bytes / 1e9:.2g} GB of disk"
        )
        return "\n".join([*lines, f"{len(self.runs)} runs: {total}. {self.remark}"])


class _ModelTiming(NamedTuple):
    training_seconds: float  # for each example
    evaluation_seconds: float  # for each example
    weights_bytes: int


class _PendingWork(NamedTuple):
    needs_training: bool  # and testing
    measures: Sequence[Measure]


def estimate_study_cost(
    study: StudyConfig, output_directory: Path, device: str | None = None
) -> CostEstimate:
    """Time a few steps of each model. For a new study no data is preprocessed, and nothing is written."""
    runs = study.list_runs()
    names = build_run_names([run.factors for run in runs])
    resolved_device = resolve_device(device or study.device)
    data_directory = study.task.data_directory
    if data_directory is not None and not data_directory.is_dir():
        costs = [RunCost(name, run.factors) for name, run in zip(names, runs, strict=True)]
        remark = f"Time and disk are estimated once the data is in {data_directory}."
        return CostEstimate(costs, str(resolved_device), None, remark)

    output = StudyDirectory(output_directory)
    plan = create_plan(study, output)
    sizes = {fold: data_plan.estimate_size() for fold, data_plan in plan.data_plans.items()}
    pending_work = _list_pending_work(plan, output, str(resolved_device))
    costs = []
    timings: dict[str, _ModelTiming] = {}
    with show_progress("Timing a few steps") as report_progress:
        for name, run, work in zip(names, runs, pending_work, strict=True):
            if not (work.needs_training or work.measures):
                costs.append(RunCost(name, run.factors, 0, 0, 0))
                continue
            recipe = Recipe(**get_fixed_settings(run))
            key = compute_fingerprint(
                [run.network, run.options, recipe.optimizer, recipe.batch_size, recipe.precision]
            )
            size = sizes[run.fold]
            if key not in timings:
                timings[key] = _time_model(
                    run, recipe, study, plan.data_plans[run.fold], size, resolved_device
                )
            costs.append(_estimate_run_cost(name, run, recipe.epochs, study, size, timings[key], work))
            report_progress(len(costs), len(runs))
    size = sizes[runs[0].fold]
    uncounted_names = [
        measure.name
        for measure in study.measures
        if measure.estimate_cost(size.example_counts[measure.on]) is None
    ]
    cache_bytes = 0 if output.find_runs() else size.cache_bytes
    return CostEstimate(costs, str(resolved_device), cache_bytes, _format_remark(uncounted_names))


def _list_pending_work(plan: StudyPlan, output: StudyDirectory, device: str) -> list[_PendingWork]:
    """Finding a run needs its ID and so the data, which a study that has begun already has in its cache."""
    all_work = _PendingWork(needs_training=True, measures=plan.study.measures)
    if not output.find_runs():
        return [all_work] * len(plan.runs)
    context = plan.create_context(output, device)

    def find_pending_work(run: RunContext) -> _PendingWork:
        if not run.directory.is_finished():
            return all_work
        training = TrainingRecord.read(run.directory)
        if training.status != "trained":
            return _PendingWork(needs_training=False, measures=())
        measurer = RunMeasurer(run, training, ArtifactStore(run.directory))
        return _PendingWork(needs_training=False, measures=measurer.list_missing_measures())

    return [find_pending_work(RunContext(spec, context)) for spec in plan.runs]


def _estimate_run_cost(
    name: str,
    run: RunSpec,
    epoch_count: int,
    study: StudyConfig,
    size: DataSize,
    timing: _ModelTiming,
    work: _PendingWork,
) -> RunCost:
    counts = size.example_counts
    snapshot_count = epoch_count // study.keep_every + _EXTRA_SNAPSHOT_COUNT if study.keep_every else 0
    training_seconds = 0.0
    evaluation_count = 0.0
    disk_bytes = 0
    if work.needs_training:
        evaluation_count = counts["train"] + counts["test"]
        disk_bytes = timing.weights_bytes * (1 + snapshot_count)
    if work.needs_training and run.training:
        valid_count = counts["valid"] or counts["test"]
        epoch_seconds = counts["train"] * timing.training_seconds + valid_count * timing.evaluation_seconds
        training_seconds = epoch_count * epoch_seconds
    if is_tuned(run):
        training_seconds *= 1 + DEFAULT_BUDGET

    for measure in work.measures:
        measurement_count = 1 + snapshot_count if measure.over_epochs else 1
        evaluation_count += measurement_count * (measure.estimate_cost(counts[measure.on]) or 0)
    return RunCost(
        name, run.factors, training_seconds, evaluation_count * timing.evaluation_seconds, disk_bytes
    )


def _time_model(
    run: RunSpec,
    recipe: Recipe,
    study: StudyConfig,
    data_plan: DataPlan,
    size: DataSize,
    device: torch.device,
) -> _ModelTiming:
    task = study.task
    network = task.get_network(run.network, study.base_directory)
    model = task.build_model(network, run.options, len(data_plan.classes), seed=0)
    example_count = min(recipe.batch_size, size.example_counts["train"])
    examples = data_plan.create_timing_data(example_count)
    with prepare_training(model, examples, examples, task.build_loss(), device) as context:
        loop = TrainingLoop(
            context, recipe.changed(learning_rate=_TIMING_LEARNING_RATE, seed=0, accumulate=1)
        )
        training_seconds = _time_fastest_call(lambda: loop.run_steps(1))
        evaluation_seconds = _time_fastest_call(context.compute_validation_losses)
    weights_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    return _ModelTiming(training_seconds / example_count, evaluation_seconds / example_count, weights_bytes)


def _time_fastest_call(function: Callable[[], object]) -> float:
    durations: list[float] = []
    for call_count in range(1, _MAX_TIMED_CALLS + 1):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
        if call_count >= _MIN_TIMED_CALLS and sum(durations) >= _TIMING_SECONDS:
            break
    return min(durations)


def _format_remark(uncounted_names: Sequence[str]) -> str:
    remark = "The time of an estimate of sharpness depends on how its planes vary"
    if uncounted_names:
        remark += f"; it does not count {', '.join(dict.fromkeys(uncounted_names))}"
    return f"{remark}."


def _format_duration(seconds: float) -> str:
    """Use the largest unit of which there are more than two, with a decimal up to ten."""
    unit, unit_seconds = next(
        ((name, length) for name, length in _TIME_UNITS.items() if seconds > 2 * length), ("s", 1)
    )
    value = seconds / unit_seconds
    return f"{value:.0f} {unit}" if value > 10 else f"{value:.1f} {unit}"
