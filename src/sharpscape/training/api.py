"""`train` and its result."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback
from sharpscape.core.progress import ProgressCallback, ignore_progress, show_progress
from sharpscape.core.validation import validate_value
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.storage.outputs import TENSOR_FILE_SIGNATURE, require_replaceable
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys
from sharpscape.storage.tensor_files import compute_weights_digest
from sharpscape.training.checkpointing import EpochSnapshotWriter, TrainingState, copy_state_dict
from sharpscape.training.context import Augment, TrainingContext, prepare_training
from sharpscape.training.diagnosis import Diagnosis, Epoch, diagnose_history
from sharpscape.training.directory import TrainingDirectory
from sharpscape.training.loop import TrainingLoop
from sharpscape.training.metrics import compute_balanced_accuracy, compute_mean_metrics, sum_losses
from sharpscape.training.recipe import Recipe, get_default_batch_size
from sharpscape.training.settings import EpochCount, SelectionMetric

if TYPE_CHECKING:
    from sharpscape.rendering.figures import StyledFigure

EpochCallback = Callable[[Sequence[Epoch]], object]


@declare_keys(
    "status", "best_epoch", "history", "diagnosis", "recipe", "fallbacks", omit_if_default=["fallbacks"]
)
@dataclass(frozen=True, repr=False)
class Run(Result):
    """The result of `train`.

    Attributes:
        status: "trained" or "diverged".
        best_epoch: The epoch whose weights the model has, counted from 1. None if no epoch was finite.
        history: The metrics of each epoch.
        diagnosis: The classification of the learning curves.
        recipe: The settings that were used.
        fallbacks: The methods that validation or the optimizer abandoned, with their causes.
    """

    status: Literal["trained", "diverged"]
    best_epoch: int | None
    history: tuple[Epoch, ...]
    diagnosis: Diagnosis
    recipe: Recipe
    fallbacks: tuple[Fallback, ...] = ()

    def plot(self, file: str | PathLike[str] | None = None) -> "StyledFigure":
        """Plot the losses, the diagnosis, the accuracy and the learning rate. Writes `file` if given."""
        from sharpscape.training.plots import draw_run

        return draw_run(self.history, self.diagnosis, self.best_epoch).write(file)

    def __repr__(self) -> str:
        return f"<Run of {len(self.history)} epochs, {self.diagnosis.state}>"

    def __str__(self) -> str:
        if self.best_epoch is None:
            return str(self.diagnosis)
        best = self.history[self.best_epoch - 1]
        accuracy = "" if best.valid_accuracy is None else f" and accuracy {best.valid_accuracy:.1%}"
        return (
            f"Kept epoch {self.best_epoch} of {len(self.history)}, with validation loss "
            f"{best.valid_loss:.3g}{accuracy}. {self.diagnosis}"
        )


def train(
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    recipe: Recipe | str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    keep_every: int | None = None,
    augment: Augment | None = None,
    after_epoch: EpochCallback | None = None,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train the model in place, and leave it at its best epoch on `valid_data`, in eval mode.

    Args:
        model: The model to train.
        train_data: The training data, in any form that `sharpness` accepts.
        valid_data: The validation data, which selects the best epoch.
        recipe: A `Recipe` or the path of its file. The default is `Recipe()`, with a loader's batch size.
        out: A directory for a checkpoint after each epoch. The same call then resumes from it.
        resume: Resume from `out` even if the model now has other initial weights.
        keep_every: Also keep the weights of every nth epoch, in the subdirectory `epochs` of `out`.
        augment: A function that transforms each training batch once it is on the device.
        after_epoch: A function that is called with the history after each epoch is saved.
        loss: The loss of an output and its target, as for `sharpness`.
        batch_loss: The loss of the model and a batch, as for `sharpness`.
        device: The device to train on. The model returns to its original device afterwards.
        progress: Show a progress bar.
        **settings: Fields of the recipe to override, such as `epochs=5`.

    Returns:
        The history, the best epoch and the diagnosis. Divergence is a status, and not an exception.

    Raises:
        InputError: An argument is invalid, or `out` contains another run.
    """
    if out is not None and Path(out).is_file():
        raise InputError(f"out must be a directory, but {out} is a file")
    recipe = _resolve_recipe(recipe, train_data).changed(**settings)
    directory = None if out is None else TrainingDirectory(Path(out))
    snapshot_writer = None
    if keep_every is not None:
        interval = validate_value("keep_every", keep_every, EpochCount)
        if directory is None:
            raise InputError(f"keep_every={keep_every} needs out, a directory for the weights")
        require_replaceable(dict.fromkeys(directory.find_snapshots().values(), TENSOR_FILE_SIGNATURE))
        snapshot_writer = EpochSnapshotWriter(directory, interval)
    with (
        prepare_training(
            model, train_data, valid_data, LossSpec(loss, batch_loss), device, augment
        ) as context,
        show_progress("Training", progress) as report_progress,
    ):
        return run_training(
            context,
            recipe,
            checkpoint_path=None if directory is None else directory.checkpoint_path,
            ignore_initial_weights=resume,
            snapshot_writer=snapshot_writer,
            after_epoch=after_epoch,
            report_progress=report_progress,
        )


def run_training(
    context: TrainingContext,
    recipe: Recipe,
    *,
    checkpoint_path: Path | None = None,
    ignore_initial_weights: bool = False,
    snapshot_writer: EpochSnapshotWriter | None = None,
    after_epoch: EpochCallback | None = None,
    report_progress: ProgressCallback = ignore_progress,
) -> Run:
    """Train for the recipe's epochs, or until the loss is not finite, and load the best weights."""
    model = context.model
    identity = recipe.get_stored_settings() | context.compute_identity() if checkpoint_path else {}
    if checkpoint_path and checkpoint_path.exists():
        state = TrainingState.load(checkpoint_path, identity)
    else:
        state = TrainingState()
    history = state.history
    first_epoch = len(history)
    loop = TrainingLoop(context, recipe, first_epoch=first_epoch)
    with closing(loop.stepper):
        if checkpoint_path and history:
            state.restore_loop(loop, checkpoint_path, ignore_initial_weights)
        else:
            state.best_weights = copy_state_dict(model)  # restored if no epoch is finite
            if checkpoint_path:
                state.initial_weights_digest = compute_weights_digest(state.best_weights)
            if snapshot_writer:
                snapshot_writer.write_if_due(model, 0, recipe.epochs)
        for epoch in range(first_epoch + 1, recipe.epochs + 1):
            if history and not history[-1].is_finite:
                break
            _run_epoch(loop, state)
            if _select_best_epoch(history, recipe.choose_by) == epoch:
                state.best_weights = copy_state_dict(model)
            if snapshot_writer and history[-1].is_finite:
                snapshot_writer.write_if_due(model, epoch, recipe.epochs)
            if checkpoint_path:
                state.capture_loop(loop)
                state.save(checkpoint_path, identity)
            if after_epoch:
                after_epoch(tuple(history))
            report_progress(epoch - first_epoch, recipe.epochs - first_epoch, _format_progress(history))

    model.load_state_dict(state.best_weights)
    diagnosis = diagnose_history(
        history,
        state.first_loss,
        context.loss_adapter.chance_loss,
        is_annealed=recipe.schedule != "constant",
        has_nonfinite_input=loop.has_nonfinite_input,
    )
    return Run(
        status="diverged" if diagnosis.state == "diverged" else "trained",
        best_epoch=_select_best_epoch(history, recipe.choose_by),
        history=tuple(history),
        diagnosis=diagnosis,
        recipe=recipe,
        fallbacks=_merge_fallbacks(state, loop),
    )


def _resolve_recipe(recipe: object, train_data: Any) -> Recipe:
    """Convert the argument `recipe` of `train` to a plain `Recipe`, without the trials of a tuned one."""
    if recipe is None:
        return Recipe(batch_size=get_default_batch_size(train_data))
    if isinstance(recipe, Recipe):
        return Recipe(**recipe.settings(), reasons=recipe.reasons, tuner_version=recipe.tuner_version)
    if isinstance(recipe, str | PathLike):
        return Recipe.load(recipe)
    raise InputError(
        f"recipe must be a Recipe or the path of its file, got {recipe!r}; pass settings by keyword, "
        "as in epochs=5"
    )


def _run_epoch(loop: TrainingLoop, state: TrainingState) -> None:
    """Train and validate one epoch, and append it to the history of `state`."""
    start_time = time.perf_counter()
    step_totals = loop.run_steps(loop.steps_per_epoch)
    if not state.history:
        step_losses = (loss / weight for loss, weight, _ in step_totals.tolist() if weight)
        state.first_loss = next(step_losses, math.nan)
    valid_losses = loop.context.compute_validation_losses(default_batch_size=loop.recipe.batch_size)
    balanced_accuracy = None
    if loop.recipe.choose_by == "balanced_accuracy":
        balanced_accuracy = compute_balanced_accuracy(
            valid_losses.correct[0], valid_losses.weights, loop.context.valid_labels
        )
    train_metrics = compute_mean_metrics(step_totals.sum(0))
    valid_metrics = compute_mean_metrics(sum_losses(valid_losses))
    learning_rate, momentum = loop.get_epoch_hyperparameters()
    state.history.append(
        Epoch(
            train_loss=train_metrics.loss,
            valid_loss=valid_metrics.loss,
            train_accuracy=train_metrics.accuracy,
            valid_accuracy=valid_metrics.accuracy,
            learning_rate=learning_rate,
            momentum=momentum,
            seconds=time.perf_counter() - start_time,
            valid_balanced_accuracy=balanced_accuracy,
        )
    )
    state.fallbacks = _merge_fallbacks(state, loop)


def _merge_fallbacks(state: TrainingState, loop: TrainingLoop) -> tuple[Fallback, ...]:
    """Return the stored fallbacks and those of `loop`, without duplicates."""
    return tuple(dict.fromkeys([*state.fallbacks, *loop.context.fallbacks, *loop.stepper.fallbacks]))


def _select_best_epoch(history: Sequence[Epoch], metric: SelectionMetric) -> int | None:
    """Return the best finite epoch, counted from 1. Ties go to the lowest validation loss, then the last."""

    def get_score(epoch: Epoch) -> float:
        scores = {"accuracy": epoch.valid_accuracy, "balanced_accuracy": epoch.valid_balanced_accuracy}
        return scores.get(metric) or 0

    if metric == "last":
        return max((number for number, epoch in enumerate(history, 1) if epoch.is_finite), default=None)
    ranking = [
        (get_score(epoch), -epoch.valid_loss, index) for index, epoch in enumerate(history) if epoch.is_finite
    ]
    return max(ranking)[2] + 1 if ranking else None


def _format_progress(history: Sequence[Epoch]) -> str:
    epoch = history[-1]
    if epoch.valid_accuracy is None:
        return f"epoch {len(history)}, validation loss {epoch.valid_loss:.3g}"
    return f"epoch {len(history)}, validation {epoch.valid_accuracy:.1%}"
