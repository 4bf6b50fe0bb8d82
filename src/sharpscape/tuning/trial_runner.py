"""Short trainings that all start from the same weights, and the count of their cost."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.batches import move_batch_to_device
from sharpscape.core.devices import copy_to_host, resolve_device
from sharpscape.core.models import require_model
from sharpscape.core.random_state import fork_random_state
from sharpscape.data.sampling import sample_indices
from sharpscape.engine.parameters import use_parameter_copies
from sharpscape.losses.adapters import LossSpec
from sharpscape.training.checkpointing import copy_state_dict
from sharpscape.training.context import Augment, TrainingContext, prepare_training
from sharpscape.training.loop import Schedule, TrainingLoop
from sharpscape.training.metrics import MeanMetrics, compute_mean_metrics
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.trial import TrialCurves

VALIDATION_COST = 0.3  # of one example, relative to training on it: a forward pass without a backward pass

# The validation batch size of a model with batch norm. Without gradients, an example needs far less memory.
_VALIDATION_BATCH_MULTIPLE = 4  # of the training batch size
_MAX_VALIDATION_BATCH_SIZE = 64
# If a batch has only one loss, smaller batches give the comparison of two trials enough units.
_MIN_VALIDATION_BATCH_COUNT = 12
_MIN_VALIDATION_BATCH_SIZE = 8

_TRAINING_CURVE_POINT_COUNT = 16


class TrialRunner:
    """Runs short trainings of one model. `create_trial_runner` creates it."""

    def __init__(self, context: TrainingContext, seed: int) -> None:
        self.context = context
        self.cost = 0.0  # so far, in training examples
        self.has_nonfinite_input = False
        self._initial_weights = copy_state_dict(context.model)
        self._validation_order = sample_indices(len(context.valid_examples), None, seed)

    def create_loop(self, recipe: Recipe, schedule: Schedule | None = None) -> TrainingLoop:
        """Reset the model to its initial weights, and return a new loop for it."""
        self.context.model.load_state_dict(self._initial_weights)
        return TrainingLoop(self.context, recipe, schedule)

    def run_steps(self, loop: TrainingLoop, step_count: int) -> float:
        """Take `step_count` steps, and return their mean training loss."""
        return _compute_mean_loss(self._run_segments(loop, [step_count]))

    def record_curves(
        self, loop: TrainingLoop, step_count: int, validation_count: int, example_count: int
    ) -> TrialCurves:
        """Train as `run_steps` does, and validate `validation_count` times on `example_count` examples."""
        valid_bounds = _divide_steps(step_count, validation_count)
        valid_losses = []

        def record_validation_loss() -> None:
            valid_losses.append(self.validate_model(loop, example_count).loss)

        rows = self._run_segments(loop, np.diff(valid_bounds).tolist(), record_validation_loss)
        train_bounds = _divide_steps(step_count, _TRAINING_CURVE_POINT_COUNT)
        return TrialCurves(
            train_steps=train_bounds[1:],
            train_loss=tuple(
                _compute_mean_loss(rows[start:end]) for start, end in itertools.pairwise(train_bounds)
            ),
            valid_steps=valid_bounds[1:],
            valid_loss=tuple(valid_losses),
            valid_example_count=example_count,
        )

    def validate_model(self, loop: TrainingLoop, example_count: int) -> MeanMetrics:
        return compute_mean_metrics(self.compute_unit_totals(loop, example_count).sum(1))

    @torch.no_grad()
    def compute_unit_totals(self, loop: TrainingLoop, example_count: int) -> Floats:
        """Validate on `example_count` examples. They are always the same, so that trials are comparable.

        Returns:
            Three rows, with a column for each example or batch: the summed loss, its weight, and the weight
            classified correctly.
        """
        indices = self._validation_order[:example_count]
        self.cost += VALIDATION_COST * len(indices)
        batch_norms = [norm for norm in self.context.batch_norms if norm not in loop.frozen_batch_norms]
        if batch_norms and len(indices) > 1:
            batch_size = min(_VALIDATION_BATCH_MULTIPLE * loop.recipe.batch_size, _MAX_VALIDATION_BATCH_SIZE)
            return self._validate_with_batch_statistics(batch_norms, indices, batch_size)
        return np.vstack(self.context.compute_validation_losses(indices))

    def _run_segments(
        self, loop: TrainingLoop, step_counts: list[int], after_segment: Callable[[], None] | None = None
    ) -> Floats:
        self.cost += sum(step_counts) * len(self.context.train_examples) / loop.steps_per_epoch
        rows = loop.run_segments(step_counts, after_segment)
        self.has_nonfinite_input |= loop.has_nonfinite_input
        return rows

    def _validate_with_batch_statistics(
        self, batch_norms: list[Any], indices: Indices, batch_size: int
    ) -> Floats:
        """Return the unit totals of the examples `indices`, with `batch_norms` in train mode.

        In a short training or at a high learning rate, the running statistics lag behind the weights, and
        that lag would dominate the loss.
        """
        context = self.context
        context.model.eval()
        for norm in batch_norms:
            norm.train()
        adapter = context.loss_adapter
        has_one_loss = adapter.returns_scalar or adapter.is_whole_batch
        if has_one_loss:
            batch_size = min(
                batch_size, max(len(indices) // _MIN_VALIDATION_BATCH_COUNT, _MIN_VALIDATION_BATCH_SIZE)
            )
        batch_totals = []
        # The batches are of nearly equal size, so that none has only one example.
        for batch_indices in np.array_split(indices, math.ceil(len(indices) / batch_size)):
            (batch,) = context.valid_examples.read_batches(batch_indices, len(batch_indices))
            batch = move_batch_to_device(batch, context.device, context.dtype)
            if has_one_loss:
                losses = adapter.compute_batch_totals(context.model, batch)
            else:
                losses = adapter.compute_losses(context.model, batch, len(batch_indices))
            batch_totals.append(torch.stack(losses).reshape(len(losses), -1))
        totals = copy_to_host(torch.cat(batch_totals, dim=1))
        adapter.require_known_labels(totals[1])
        return totals


def _divide_steps(step_count: int, part_count: int) -> tuple[int, ...]:
    """Return the boundaries, from 0 to `step_count`, of at most `part_count` nearly equal parts."""
    return tuple(sorted({step_count * index // part_count for index in range(part_count + 1)}))


def _compute_mean_loss(step_totals: Floats) -> float:
    loss, weight, _ = step_totals.sum(0).tolist()
    return loss / weight if weight else math.nan


@contextmanager
def create_trial_runner(
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    loss_spec: LossSpec,
    device: str | torch.device,
    seed: int,
    augment: Augment | None = None,
) -> Iterator[TrialRunner]:
    """Yield a runner. Afterwards the model, its gradients and the global random state are restored."""
    require_model(model)
    device = resolve_device(device, model)
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        model.zero_grad()
        with (
            torch.inference_mode(False),
            fork_random_state(seed, device),
            use_parameter_copies(model, device),
            prepare_training(model, train_data, valid_data, loss_spec, device, augment) as context,
            np.errstate(all="ignore"),  # divergence is an expected outcome of a trial
        ):
            yield TrialRunner(context, seed)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
