"""Evaluation and measurement of a run's trained weights. Each result is cached as an artifact."""

import itertools
import time
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from sharpscape.core.devices import describe_machine
from sharpscape.engine.factory import create_engine
from sharpscape.engine.selection import freeze_layers
from sharpscape.engine.validator import compute_example_losses
from sharpscape.losses.adapters import LossSpec
from sharpscape.measures.base import Column, FileMeasure, Measure, MeasureContext
from sharpscape.measures.options import STATE_FILE_SUFFIX
from sharpscape.results.artifact_store import ArtifactStore
from sharpscape.results.run_artifacts import EvaluationRecord, TrainingRecord
from sharpscape.results.schema import MeasureValue, RunRecord
from sharpscape.storage.csv_writing import write_csv
from sharpscape.storage.hashing import compute_file_sha256, compute_fingerprint
from sharpscape.storage.serialization import Record, from_record, to_record
from sharpscape.study.context import RunContext
from sharpscape.tasks.base import Evaluation
from sharpscape.tasks.data import TaskData

_RESERVED_RESULT_KEYS = {"seconds", "machine", "checksum"}  # added to each result when it is stored


class RunMeasurer:
    """Computes the artifacts of one trained run that `store` lacks, and loads the others."""

    def __init__(self, run: RunContext, training: TrainingRecord, store: ArtifactStore) -> None:
        self._run = run
        self._training = training
        self._store = store
        self._evaluation: Evaluation | None = None

    def add_results(self, record: RunRecord) -> RunRecord:
        """Return `record` with the test results and all the study's measures."""
        record = self._add_evaluation(record)
        study = self._run.study
        primary_result = self._get_result(study.primary_measure)
        over_epochs = self._measure_snapshots(study.primary_measure)
        values: dict[str, MeasureValue] = {}
        file_paths = {}
        for measure in study.other_measures:
            if isinstance(measure, FileMeasure):
                file_paths[measure.name] = self._get_relative_path(self._complete_file(measure))
                continue
            for column in measure.get_result_columns(self._get_result(measure)):
                column = _make_column_unique(column, values)
                values[column.name] = MeasureValue(column.value, column.stderr, column.label)
        return replace(
            record,
            primary_result=primary_result,
            over_epochs=over_epochs,
            measures=values,
            landscape_path=file_paths.get("landscape"),
        )

    def list_missing_measures(self) -> list[Measure]:
        """Return the study's measures that `add_results` would compute. Nothing is computed."""
        run = self._run
        if not run.network.is_built_in and not self._profile_path.exists():
            return list(run.study.measures)

        def is_stored(measure: Measure) -> bool:
            path = run.directory.get_artifact_path(measure.name, self._compute_measure_fingerprint(measure))
            return measure.is_complete(path) if isinstance(measure, FileMeasure) else path.exists()

        return [measure for measure in run.study.measures if not is_stored(measure)]

    def _add_evaluation(self, record: RunRecord) -> RunRecord:
        run = self._run
        fixed_batch_size = self._engine_identity.get("fixed_batch_size")
        hash_inputs = [run.data.splits["test"].metadata_digest]
        if fixed_batch_size:
            hash_inputs.append(fixed_batch_size)
        fingerprint = self._compute_fingerprint("test", hash_inputs)
        path = run.directory.get_artifact_path("test", fingerprint)
        predictions_path = run.directory.get_predictions_path(fingerprint)
        stored_evaluation = self._store.load_or_compute_record(
            path,
            "testing",
            lambda: self._store_evaluation(predictions_path),
            predictions_path,
        )
        evaluation = from_record(EvaluationRecord, stored_evaluation, path)
        id_accuracy, ood_accuracy = run.data.average_domains(evaluation.accuracy["domain"])
        id_balanced_accuracy, ood_balanced_accuracy = run.data.average_domains(evaluation.balanced_accuracy)
        # A separate artifact, so that the runs of release 0.1.0 gain it and keep their predictions.
        log_loss = self._store.load_or_compute_record(
            run.directory.get_artifact_path("log-loss", fingerprint),
            "testing",
            lambda: {"domain": self._get_evaluation().log_loss},
        )
        return replace(
            record,
            accuracy=evaluation.accuracy,
            balanced_accuracy=evaluation.balanced_accuracy,
            predictions_digest=evaluation.predictions_digest,
            predictions_path=self._get_relative_path(predictions_path),
            train_loss=evaluation.train_loss,
            train_accuracy=evaluation.train_accuracy,
            id_accuracy=id_accuracy,
            ood_accuracy=ood_accuracy,
            id_balanced_accuracy=id_balanced_accuracy,
            ood_balanced_accuracy=ood_balanced_accuracy,
            log_loss={domain: float(value) for domain, value in log_loss["domain"].items()},
        )

    def _get_evaluation(self, model: nn.Module | None = None) -> Evaluation:
        """Evaluate on the first call. Without `model`, the run's weights are loaded."""
        if self._evaluation is None:
            run = self._run
            model = run.load_trained_model() if model is None else model
            fixed_batch_size = self._engine_identity.get("fixed_batch_size")
            self._evaluation = run.task.evaluate_model(model, run.data, run.device, fixed_batch_size)
        return self._evaluation

    def _store_evaluation(self, predictions_path: Path) -> Record:
        run = self._run
        model = run.load_trained_model()
        evaluation = self._get_evaluation(model)
        write_csv(evaluation.predictions, predictions_path)
        train_losses = compute_example_losses(model, run.data.splits["train"].examples, run.loss, run.device)
        total_weight = train_losses.weights.sum()
        train_loss = train_losses.sums.sum() / total_weight
        train_score: float = train_losses.correct.sum() / total_weight
        if run.data.summary.metric:
            train_score = train_loss if evaluation.train_metric is None else evaluation.train_metric
        record = EvaluationRecord(
            accuracy=evaluation.accuracy,
            balanced_accuracy=evaluation.balanced_accuracy,
            predictions_digest=compute_file_sha256(predictions_path),
            train_loss=train_loss,
            train_accuracy=train_score,
        )
        return to_record(record)

    def _measure_snapshots(self, measure: Measure) -> tuple[tuple[int, float], ...]:
        """Return the measure's first column at each kept epoch, if the study asks for it."""
        if not measure.over_epochs:
            return ()
        ungrouped_measure = measure.model_copy(update={"by": None})
        values = []
        for epoch, path in self._run.directory.find_snapshots().items():
            column = measure.get_result_columns(self._get_result(ungrouped_measure, path))[0]
            if column.value is not None:
                values.append((epoch, column.value))
        return tuple(values)

    def _get_result(self, measure: Measure, snapshot_path: Path | None = None) -> Record:
        """Load or compute the result for the weights in `snapshot_path`, by default the final ones."""
        directory = self._run.directory
        fingerprint = self._compute_measure_fingerprint(measure, snapshot_path)
        resume_path = directory.get_resume_path(measure.name, fingerprint)

        def compute_result() -> Record:
            start_time = time.perf_counter()
            result = measure.compute(self._create_context(resume_path, snapshot_path))
            seconds = time.perf_counter() - start_time
            reserved_keys = sorted(_RESERVED_RESULT_KEYS.intersection(result))
            if reserved_keys:
                raise TypeError(f"the measure {measure.name!r} returned the reserved keys {reserved_keys}")
            return result | {"seconds": seconds, "machine": describe_machine(self._run.device)}

        result = self._store.load_or_compute_record(
            directory.get_artifact_path(measure.name, fingerprint),
            f"measuring {measure.name}",
            compute_result,
        )
        resume_path.unlink(missing_ok=True)
        resume_path.with_suffix(STATE_FILE_SUFFIX).unlink(missing_ok=True)
        return result

    def _complete_file(self, measure: FileMeasure) -> Path:
        """Compute the measure's file if it is absent or incomplete, and return its path."""
        path = self._run.directory.get_artifact_path(measure.name, self._compute_measure_fingerprint(measure))
        if not self._store.retry_after_corruption(lambda: measure.is_complete(path)):
            self._store.set_activity(f"measuring {measure.name}")
            measure.compute(self._create_context(path))
            self._store.has_computed = True
        return path

    def _create_context(self, output_path: Path, snapshot_path: Path | None = None) -> MeasureContext:
        run = self._run

        def build_initial_model() -> nn.Module:
            return run.build_initial_model().to(run.device).eval()

        return MeasureContext(
            model=freeze_layers(
                run.load_trained_model(snapshot_path), run.spec.training.get("rate_factors", {})
            ),
            splits=run.data.splits,
            device=run.device,
            output_path=output_path,
            history=[to_record(epoch) for epoch in self._training.history],
            build_initial_model=build_initial_model if run.spec.training else None,
            unseen_domains=run.data.summary.unseen_domains,
            loss=run.loss.loss,
            batch_loss=run.loss.batch_loss,
        )

    @cached_property
    def _engine_identity(self) -> Record:
        run = self._run
        if run.network.is_built_in:
            return {}
        return self._store.load_or_compute_record(
            self._profile_path,
            "profiling its network",
            lambda: profile_network(run.load_trained_model(), run.data, run.loss, run.device),
        )

    @property
    def _profile_path(self) -> Path:
        return self._run.directory.get_artifact_path("evaluator", self._compute_fingerprint("train", []))

    def _compute_measure_fingerprint(self, measure: Measure, snapshot_path: Path | None = None) -> str:
        data = self._run.data
        snapshot_name = snapshot_path.name if snapshot_path else None
        hash_inputs = measure.get_cache_key(data.splits, snapshot_name, data.summary.unseen_domains)
        if self._engine_identity:
            hash_inputs = [*hash_inputs, self._engine_identity]
        return self._compute_fingerprint(measure.on, hash_inputs)

    def _compute_fingerprint(self, split_name: str, hash_inputs: Sequence[object]) -> str:
        """Return the hash in an artifact's name. Its inputs and their order are those of release 0.1.0."""
        split = self._run.data.splits[split_name]
        split_identity = self._run.task.get_split_identity(self._run.network, split)
        return compute_fingerprint(
            [self._training.weights_digest, split.digest, *hash_inputs, *split_identity]
        )

    def _get_relative_path(self, path: Path) -> str:
        return path.relative_to(self._run.output.path).as_posix()


def profile_network(model: nn.Module, data: TaskData, loss: LossSpec, device: torch.device) -> Record:
    """Return how the engine must run the network, such as its fixed batch size. Empty in the usual case."""
    with create_engine(model, data.splits["train"].examples, loss, device) as session:
        return session.profile.get_identity()


def _make_column_unique(column: Column, existing_names: Container[str]) -> Column:
    """Number a repeated column, from two sections that differ only in an option that its name omits."""
    if column.name not in existing_names:
        return column
    suffix = next(count for count in itertools.count(2) if f"{column.name}_{count}" not in existing_names)
    return replace(column, name=f"{column.name}_{suffix}", label=f"{column.label} ({suffix})")
