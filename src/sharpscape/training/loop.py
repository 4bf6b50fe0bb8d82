"""The training loop, which `train`, the range test and the tuner's trials share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from sharpscape.core.arrays import Floats
from sharpscape.core.batches import Batch, iterate_leaves, make_batch_slices, move_batch_to_device
from sharpscape.core.devices import copy_to_host
from sharpscape.core.random_state import derive_seed, fork_random_state
from sharpscape.core.torch_internals import foreach_div_
from sharpscape.engine.cpu.winograd_training import find_eligible_convolutions, use_winograd
from sharpscape.engine.weight_caches import clear_global_weight_caches
from sharpscape.optim.stepper import Stepper
from sharpscape.training.context import TrainingContext
from sharpscape.training.label_smoothing import add_label_smoothing
from sharpscape.training.recipe import Recipe

# Maps a step to the learning rate, as a multiple of the recipe's, and the momentum.
Schedule = Callable[[int], tuple[float, float]]

_MIN_WEIGHT = 1e-30  # avoids a division by zero for a batch whose targets are all ignored
_MODEL_SEED_KEY = 1  # separates the seeds of dropout and augmentation from those of shuffling


class TrainingLoop:
    """Takes optimizer steps. All randomness derives from the seed and the step, so resuming is exact."""

    def __init__(
        self, context: TrainingContext, recipe: Recipe, schedule: Schedule | None = None, first_epoch: int = 0
    ) -> None:
        self.context = context
        self.recipe = recipe
        self._loss_adapter = add_label_smoothing(context.loss_adapter, recipe.label_smoothing)
        if recipe.custom_optimizer:  # it may flatten a gradient with `view`, which channels last prevents
            context.model.to(memory_format=torch.contiguous_format)
        self.stepper = Stepper(recipe.make_optimizer(context.model, context.loss_adapter.likelihood))
        self.steps_per_epoch = recipe.steps(len(context.train_examples)) // recipe.epochs
        self.schedule = schedule or partial(recipe.at, steps_per_epoch=self.steps_per_epoch)
        self.step = first_epoch * self.steps_per_epoch
        self.has_nonfinite_input = False  # whether NaN or infinity in a batch made a loss non-finite
        trained = {p for group in self.stepper.optimizer.param_groups for p in group["params"]}
        self._frozen_parameters = {
            p for p in context.model.parameters() if p.requires_grad and p not in trained
        }
        # A batch norm layer that the recipe freezes keeps its statistics too.
        self.frozen_batch_norms = [
            norm for norm in context.batch_norms if norm.weight in self._frozen_parameters
        ]
        self._winograd_layers = find_eligible_convolutions(context.model, context.device)
        # A generator method would form a reference cycle, which keeps the model in memory after the run.
        self._step_batches = _iterate_step_batches(context, recipe, first_epoch)

    def run_steps(self, step_count: int) -> Floats:
        """Take `step_count` optimizer steps, which may cross the end of an epoch, and wait for them once.

        Returns:
            A row for each step: the summed loss before it, its weight, and the weight classified correctly.
        """
        return self.run_segments([step_count])

    def run_segments(
        self, step_counts: Sequence[int], after_segment: Callable[[], object] | None = None
    ) -> Floats:
        """Equal `run_steps` of their sum, and call `after_segment` after each of `step_counts`.

        The callback may validate the model. Its random numbers do not affect the training.
        """
        seed = derive_seed(self.recipe.seed, self.step, _MODEL_SEED_KEY)
        segment_rows = []
        with fork_random_state(seed, self.context.device):
            for step_count in step_counts:
                segment_rows.append(self._take_steps(step_count))
                if after_segment:
                    with fork_random_state(seed, self.context.device):
                        after_segment()
        rows = np.concatenate(segment_rows)
        losses, _, _, input_sums = rows.T
        # Only the first non-finite loss is informative: after it, the model's weights are non-finite too.
        nonfinite_steps = np.flatnonzero(~np.isfinite(losses))
        if len(nonfinite_steps) and not np.isfinite(input_sums[nonfinite_steps[0]]):
            self.has_nonfinite_input = True
        return rows[:, :3]

    def get_epoch_hyperparameters(self) -> tuple[float, float]:
        """Return the learning rate and momentum in the middle of the last epoch; for GDTUO, at its end."""
        if self.stepper.learns_hyperparameters:
            group = self.stepper.optimizer.param_groups[0]
            return group["lr"], group["betas"][0]
        middle_step = self.step - self.steps_per_epoch + self.steps_per_epoch // 2
        learning_rate_factor, momentum = self.schedule(middle_step)
        return self.recipe.learning_rate * learning_rate_factor, momentum

    def _take_steps(self, step_count: int) -> Floats:
        """Return the rows of `run_steps`, with the sum of each step's inputs as a fourth column."""
        context = self.context
        step_totals: list[Tensor] = []
        context.model.train()
        for norm in self.frozen_batch_norms:
            norm.eval()
        with (
            _disable_gradients(self._frozen_parameters),
            use_winograd(self._winograd_layers),
            self.stepper.use_training_mode(),
        ):
            for batches in itertools.islice(self._step_batches, step_count):
                batches = [move_batch_to_device(batch, context.device, context.dtype) for batch in batches]
                if context.augment:
                    batches = [context.augment(batch) for batch in batches]
                pass_totals: list[Tensor] = []  # SAM makes two passes
                closure = partial(self._compute_gradients, batches, pass_totals)
                self.stepper.step(closure, *self.schedule(self.step))
                step_totals.append(pass_totals[0])
                self.step += 1
                context.allocate_device_caches()
        rows = copy_to_host(torch.stack(step_totals))
        context.loss_adapter.require_known_labels(rows[:, 1])
        return rows

    def _compute_gradients(self, batches: list[Batch], pass_totals: list[Tensor]) -> Tensor:
        """Backpropagate the mean loss of `batches`, and return it. Appends one row to `pass_totals`."""
        context = self.context
        use_bfloat16 = self.recipe.precision == "bfloat16"
        is_accumulating = len(batches) > 1
        self.stepper.optimizer.zero_grad()
        clear_global_weight_caches()  # a caller's autocast block would keep the weights of the first step
        batch_totals = []
        for batch in batches:
            input_sum = _sum_floating_tensors(batch, context.device)
            with torch.autocast(context.device.type, torch.bfloat16, enabled=use_bfloat16):
                loss, weight, correct = self._loss_adapter.compute_batch_totals(context.model, batch)
            objective = loss if is_accumulating else loss / weight.clamp_min(_MIN_WEIGHT)
            objective.backward()
            batch_totals.append(torch.stack([loss, weight, correct, input_sum]).detach())
        totals = sum(batch_totals[1:], batch_totals[0])
        pass_totals.append(totals)
        if is_accumulating:
            groups = self.stepper.optimizer.param_groups
            gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            foreach_div_(gradients, totals[1].clamp_min(_MIN_WEIGHT))
        return totals[0] / totals[1]


def _sum_floating_tensors(batch: Batch, device: torch.device) -> Tensor:
    """Return a scalar that is not finite if `batch` contains NaN or infinity, without synchronizing."""
    tensors = [
        leaf for leaf in iterate_leaves(batch) if isinstance(leaf, Tensor) and leaf.is_floating_point()
    ]
    return sum((tensor.detach().sum() for tensor in tensors), torch.zeros((), device=device))


def _iterate_step_batches(
    context: TrainingContext, recipe: Recipe, first_epoch: int
) -> Iterator[list[Batch]]:
    """Yield the batches of each optimizer step, without end."""
    batch_slices = make_batch_slices(len(context.train_examples), recipe.batch_size)
    for epoch in itertools.count(first_epoch):
        batches = context.train_examples.iterate_epoch(batch_slices, derive_seed(recipe.seed, epoch))
        while step_batches := list(itertools.islice(batches, recipe.accumulate)):
            yield step_batches


@contextmanager
def _disable_gradients(parameters: set[nn.Parameter]) -> Iterator[None]:
    """Turn off `requires_grad`, so that the backward pass stops at the first trained layer."""
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)
