"""One run of a study: training, evaluation and measurement.

A run's directory is named by a hash of its settings and data, and each artifact in it by a hash of its other
inputs. Resuming a study, extending it and running it on a cluster all rest on that.
"""

import logging
import traceback
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from filelock import FileLock
from torch import nn

from sharpscape.core.errors import InputError, is_disk_full
from sharpscape.core.interrupts import preserve_interrupts
from sharpscape.core.memory import track_peak_memory
from sharpscape.data.examples import Examples
from sharpscape.results.artifact_store import ArtifactStore
from sharpscape.results.run_artifacts import TrainingRecord
from sharpscape.results.schema import RunRecord
from sharpscape.storage.files import remove_partial_files, write_atomically
from sharpscape.storage.serialization import Record, from_record
from sharpscape.study.context import RunContext, StudyContext
from sharpscape.study.grid import get_fixed_settings, is_tuned
from sharpscape.study.measurement import RunMeasurer
from sharpscape.study.provenance import collect_training_digests
from sharpscape.study.run_records import get_training_outcome, save_trained_model, write_origin
from sharpscape.study.tensorboard import TensorBoardLog
from sharpscape.tasks.base import RunSpec
from sharpscape.training.api import train
from sharpscape.training.diagnosis import Epoch
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.api import tune
from sharpscape.tuning.budget import NoLearningRateError

logger = logging.getLogger(__name__)


class JobResult(NamedTuple):
    record: RunRecord
    did_work: bool  # False if every artifact was already stored


class Job:
    def __init__(self, spec: RunSpec, context: StudyContext) -> None:
        self.run = RunContext(spec, context)
        self._store = ArtifactStore(self.run.directory)

    def execute(self) -> JobResult:
        """Compute the artifacts that are missing. An error in the run gives a record of the failure."""
        directory = self.run.directory
        directory.path.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.lock_path):  # a worker may outlive the command that started it
            remove_partial_files(directory.path)
            directory.failure_path.unlink(missing_ok=True)
            try:
                with preserve_interrupts():
                    result = JobResult(self._complete_run(), self._store.has_computed)
            except Exception as error:
                if is_disk_full(error):
                    raise  # the other runs would fail too
                with write_atomically(directory.failure_path) as partial_path:
                    partial_path.write_text(traceback.format_exc(), encoding="utf-8")
                result = self.create_failure(error)
            directory.activity_path.unlink(missing_ok=True)
        return result

    def create_failure(self, error: BaseException) -> JobResult:
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        record = RunRecord(
            run_id=self.run.directory.run_id,
            factors=self.run.spec.factors,
            status="failed",
            cause=" ".join(cause.split()),
        )
        return JobResult(record, did_work=True)

    def _complete_run(self) -> RunRecord:
        directory = self.run.directory
        self._write_provenance()
        stored_training = self._store.load_or_compute_record(
            directory.training_path, "training", self._train_model, directory.model_path
        )
        training = from_record(TrainingRecord, stored_training, directory.training_path)
        directory.checkpoint_path.unlink(missing_ok=True)
        self._log_history(training.history)
        record = RunRecord(
            run_id=directory.run_id,
            factors=self.run.spec.factors,
            status=training.status,
            best_epoch=training.best_epoch,
            parameter_count=training.parameter_count,
            diagnosis=training.diagnosis,
            recipe=training.recipe,
            peak_memory_bytes=training.peak_memory_bytes,
            history=training.history,
        )
        if training.status != "trained":
            return record
        return RunMeasurer(self.run, training, self._store).add_results(record)

    def _write_provenance(self) -> None:
        run = self.run
        write_origin(run.directory, run.study.base_directory, run.spec.options, run.task, run.data)
        weights_path = run.spec.find_weights_path(run.study.base_directory)
        self._store.load_or_compute_record(
            run.directory.training_digests_path,
            "recording its training data",
            lambda: collect_training_digests(weights_path, run.data),
        )

    def _train_model(self) -> Record:
        """Write the model's file, and return the content of training.json."""
        run = self.run
        model = run.build_initial_model()
        try:
            outcome = self._fit_model(model) if run.spec.training else {"status": "trained"}
        except NoLearningRateError as error:
            logger.warning("the run was not trained: %s", error)
            outcome = {"status": "untuned"}
        return save_trained_model(run.directory, model, run.identity, run.network, run.device, outcome)

    def _fit_model(self, model: nn.Module) -> dict[str, Any]:
        """Train `model` in place, and return the fields of `TrainingRecord` that describe the training."""
        run = self.run
        train_examples = run.data.splits["train"].examples
        valid_examples = run.data.splits["valid"].examples
        keywords: dict[str, Any] = {
            "device": run.device,
            "loss": run.loss.loss,
            "batch_loss": run.loss.batch_loss,
        }
        if run.spec.augmentation:
            keywords["augment"] = run.task.build_augmentation(run.spec.augmentation, run.data)

        if is_tuned(run.spec):
            recipe = self._load_or_tune_recipe(model, train_examples, valid_examples, **keywords)
        else:
            recipe = Recipe(**run.spec.training)

        def report_epoch(history: Sequence[Epoch]) -> None:
            self._store.set_activity(f"training, {len(history)} of {recipe.epochs} epochs done")
            self._log_history(history)

        with track_peak_memory(run.device) as memory_usage:
            result = train(
                model,
                train_examples,
                valid_examples,
                recipe,
                out=run.directory.path,
                resume=True,
                keep_every=run.study.keep_every,
                after_epoch=report_epoch,
                **keywords,
            )
        return get_training_outcome(result) | {"peak_memory_bytes": memory_usage.peak_bytes}

    def _load_or_tune_recipe(
        self, model: nn.Module, train_examples: Examples, valid_examples: Examples, **keywords: Any
    ) -> Recipe:
        """The recipe is stored, so that its training resumes with it even under a later tuner."""
        directory = self.run.directory
        if not directory.recipe_path.exists():
            self._store.set_activity("tuning")
            settings = get_fixed_settings(self.run.spec)
            tuned = tune(
                model,
                train_examples,
                valid_examples,
                out=directory.tuning_progress_path,
                **keywords,
                **settings,
            )
            tuned.report(directory.recipe_report_path)
            tuned.save(directory.recipe_path)
        directory.tuning_progress_path.unlink(missing_ok=True)
        return Recipe.load(directory.recipe_path)

    def _log_history(self, history: Sequence[Epoch]) -> None:
        if self.run.study.tensorboard:
            self._tensorboard_log.write_history(history)

    @cached_property
    def _tensorboard_log(self) -> TensorBoardLog:
        return TensorBoardLog(self.run.directory.tensorboard_directory)
