"""Smith's learning rate range test: the largest learning rate at which a model still learns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback
from sharpscape.core.progress import ProgressCallback, show_progress
from sharpscape.core.validation import Integer, SampleSize, validate_value
from sharpscape.losses.adapters import BatchLoss, Criterion, LossSpec
from sharpscape.optim.schedules import CYCLICAL_MIN_FACTOR
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.recipe import Recipe, get_default_batch_size
from sharpscape.training.settings import LearningRate, Momentum, WeightDecay
from sharpscape.tuning.lr_sweep import Curve, LearningRateBounds, SweepStatus, run_sweep
from sharpscape.tuning.optimizer_settings import infer_optimizer_settings
from sharpscape.tuning.trial_runner import TrialRunner, create_trial_runner

if TYPE_CHECKING:
    from sharpscape.rendering.figures import StyledFigure

SweepMode = Literal["exponential", "linear"]

_StepCount = Annotated[Integer, Field(ge=10, le=100_000)]
_Momenta = Annotated[list[Momentum], Field(min_length=1, max_length=2)]
_WeightDecays = Annotated[list[WeightDecay], Field(min_length=1, max_length=20)]

# The values are empirical unless a reason is given.
# Without `end`, the learning rate increases by these powers of ten.
_PLANNED_DECADES = 3  # in the planned number of steps
_MAX_DECADES = 7  # if the loss does not diverge earlier

# Without `start`.
_PROBE_LEARNING_RATE = 1e-3  # of the one step whose size is measured
_INITIAL_RELATIVE_STEP = 3e-4  # the norm of the first step over that of the weights
_GRID_POINTS_PER_DECADE = 2  # the initial learning rate is rounded down to this grid
_MIN_END_RATIO = 100  # `end` over the initial learning rate
_EARLY_FAILURE_RATIO = 30  # a loss that only increases, within this ratio of the start, needs a lower start
_RESTART_DIVISOR = 1000  # of the initial learning rate, in that case

# `failing_lr` over the largest `max_lr`. Instability takes some steps to show, while the sweep continues.
_SAFETY_FACTOR = 4
CONSTANT_LR_FRACTION = 1 / 10  # of `max_lr`

# Super-convergence is likely if the loss is near its minimum over a wide range of learning rates.
_NEAR_MINIMUM_FRACTION = 0.25  # of (initial loss − minimum loss), above the minimum
_MIN_SUPER_CONVERGENCE_RATIO = 10  # the highest learning rate of that range over the lowest

_ADVICE = {
    "not_finite": "The loss is not finite, and no learning rate can fix that: look for NaN or infinity in "
    "the data and the weights, and check the loss.",
    "never_fell": "The validation loss never fell, so there is no learning rate to advise. The model may be "
    "trained already, or its labels wrong; otherwise try more steps or a lower start.",
    "never_turned": "The validation loss never turned up, so there is no learning rate to advise. "
    "Raise the end.",
}


@declare_keys(
    "status",
    "max_lr",
    "min_lr",
    "constant_lr",
    "failing_lr",
    "super_convergence",
    "weight_decay",
    "curves",
    "mode",
    "settings",
    "fallbacks",
    omit_if_default=["fallbacks"],
)
@dataclass(frozen=True, repr=False)
class RangeTest(Result):
    """The result of `range_test`. The advised learning rates are None unless `status` is "found".

    Attributes:
        status: "found", "not_finite", "never_fell" or "never_turned".
        max_lr: The advised learning rate for the peak of a cycle.
        min_lr: A quarter of `max_lr`, for the minimum of a cycle.
        constant_lr: A tenth of `max_lr`, for a constant schedule.
        failing_lr: The learning rate at which the loss has risen again by 70% of its decrease.
        super_convergence: Whether the loss stays near its minimum over a tenfold range of learning rates.
        weight_decay: The weight decay that the advice is for: the one that reached the lowest loss.
        curves: The losses and accuracies of one sweep for each weight decay.
        mode: How the learning rate increased: "exponential" or "linear".
        settings: The optimizer, batch size, momentum and seed.
        fallbacks: The methods that validation abandoned, with their causes.
    """

    status: SweepStatus
    max_lr: float | None
    min_lr: float | None
    constant_lr: float | None
    failing_lr: float | None
    super_convergence: bool | None
    weight_decay: float
    curves: tuple[Curve, ...]
    mode: SweepMode
    settings: dict[str, Any]
    fallbacks: tuple[Fallback, ...] = ()

    def plot(self, file: str | PathLike[str] | None = None) -> "StyledFigure":
        """Plot validation loss and accuracy against the learning rate, and write `file` if given."""
        from sharpscape.tuning.plots import draw_range_test

        figure = draw_range_test(
            self.curves,
            is_logarithmic=self.mode == "exponential",
            min_lr=self.min_lr,
            max_lr=self.max_lr,
            constant_lr=self.constant_lr,
            failing_lr=self.failing_lr,
        )
        return figure.write(file)

    def __repr__(self) -> str:
        advice = f", max_lr {self.max_lr:.2g}" if self.max_lr else ""
        return f"<RangeTest {self.status}{advice}>"

    def __str__(self) -> str:
        if self.max_lr is None:
            return _ADVICE[self.status]
        condition = ""
        if len(self.curves) > 1:
            condition = f" with weight decay {self.weight_decay:g}, which reached the lowest loss"
        return (
            f"The advised peak learning rate for {self.settings['optimizer']} is {self.max_lr:.2g}"
            f"{condition}; by {self.failing_lr:.2g} the loss has risen again. "
            f"Cycle between {self.min_lr:.2g} and {self.max_lr:.2g}, "
            f"or use a constant {self.constant_lr:.2g}. "
            f"Super-convergence is {'likely' if self.super_convergence else 'unlikely'}."
        )


def range_test(
    model: nn.Module,
    train_data: Any,
    valid_data: Any,
    *,
    optimizer: str | Optimizer = "adamw",
    mode: SweepMode = "exponential",
    start: float | None = None,
    end: float | None = None,
    steps: int = 200,
    momentum: float | tuple[float, float] | None = None,
    weight_decay: float | Sequence[float] | None = None,
    batch_size: int | None = None,
    accumulate: int = Recipe.accumulate,
    examples: int = 256,
    seed: int = Recipe.seed,
    loss: Criterion | None = None,
    batch_loss: BatchLoss | None = None,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> RangeTest:
    """Increase the learning rate during one short training, and find where the validation loss turns up.

    The model, its gradients and the global random state are restored afterwards.

    Args:
        model: The model to test.
        train_data: The training data, in any form that `sharpness` accepts.
        valid_data: The validation data.
        optimizer: "sgd", "adam", "adamw" or "muon"; or a torch optimizer of the model, whose class and
            groups' settings are kept. The advice is then for its group with the largest learning rate.
        mode: How the learning rate increases: "exponential" or "linear".
        start: The initial learning rate. By default, one at which a step barely changes the weights.
        end: The final learning rate. By default it increases a thousandfold in `steps`, and continues until
            the loss diverges.
        steps: The number of optimizer steps from `start` to `end`.
        momentum: One value, or the first and the last, such as (0.95, 0.85). By default that of a torch
            optimizer, or else 0.9.
        weight_decay: One value, or a list with one sweep for each. The advice is for the best. By default
            that of a torch optimizer, or else 0.
        batch_size: By default that of a `DataLoader`, or else 32.
        accumulate: The number of batches in one optimizer step.
        examples: The number of validation examples that are used.
        seed: The seed for the order of the examples, dropout and the validation sample.
        loss: The loss of an output and its target, as for `sharpness`.
        batch_loss: The loss of the model and a batch, as for `sharpness`.
        device: The device to train on.
        progress: Show a progress bar.

    Returns:
        The advised learning rates and the curves. If the curve gives no advice, `status` says why.

    Raises:
        InputError: An argument is invalid.
    """
    mode = validate_value("mode", mode, SweepMode)
    step_count = validate_value("steps", steps, _StepCount)
    example_count = validate_value("examples", examples, SampleSize)
    start = validate_value("start", start, LearningRate | None)
    end = validate_value("end", end, LearningRate | None)
    if start and end and start >= end:
        raise InputError(f"start must be below end, got start={start:g} and end={end:g}")
    base_recipe = Recipe(
        batch_size=get_default_batch_size(train_data) if batch_size is None else batch_size,
        accumulate=accumulate,
        seed=seed,
        **infer_optimizer_settings(optimizer, model),
    )
    if momentum is None:
        momentum = base_recipe.momentum
    if weight_decay is None:
        weight_decay = base_recipe.weight_decay
    momenta = validate_value("momentum", np.atleast_1d(momentum).tolist(), _Momenta)
    weight_decays = validate_value("weight_decay", np.atleast_1d(weight_decay).tolist(), _WeightDecays)
    recipes = [
        base_recipe.changed(momentum=momenta[0], lowest_momentum=momenta[-1], weight_decay=value)
        for value in weight_decays
    ]
    with (
        create_trial_runner(
            model, train_data, valid_data, LossSpec(loss, batch_loss), device, seed
        ) as runner,
        show_progress("Range test", progress) as report_progress,
    ):
        return run_range_test(runner, recipes, step_count, example_count, report_progress, mode, start, end)


def run_range_test(
    runner: TrialRunner,
    recipes: list[Recipe],
    step_count: int,
    example_count: int,
    report_progress: ProgressCallback,
    mode: SweepMode = "exponential",
    start: float | None = None,
    end: float | None = None,
) -> RangeTest:
    """Run one sweep for each recipe, in which the momentum moves from `momentum` to `lowest_momentum`."""

    def sweep_range(recipe: Recipe, low: float, high: float | None, is_linear: bool = False) -> Curve:
        planned_high = high or low * 10**_PLANNED_DECADES
        max_step_count = step_count if high else round(_MAX_DECADES / _PLANNED_DECADES * step_count)

        def evaluate_schedule(fraction: float) -> tuple[float, float]:
            momentum = recipe.momentum + (recipe.lowest_momentum - recipe.momentum) * min(fraction, 1)
            if is_linear:
                return low + (planned_high - low) * fraction, momentum
            return low * (planned_high / low) ** fraction, momentum

        return run_sweep(
            runner, recipe, evaluate_schedule, step_count, max_step_count, example_count, report_progress
        )

    low = start or min(
        _estimate_initial_learning_rate(runner, recipes[0]), (end or math.inf) / _MIN_END_RATIO
    )
    curves = []
    if mode == "exponential" or not end:  # a linear test without `end` takes it from an exponential sweep
        curve = sweep_range(recipes[0], low, end)
        if not start and _is_start_too_high(curve, low):
            low /= _RESTART_DIVISOR
            curve = sweep_range(recipes[0], low, end)
        curves = [curve]
        if mode == "linear":
            end = curve.find_bounds().failing_lr
    if mode == "linear" and end:
        curves = [sweep_range(recipe, start or end / step_count, end, is_linear=True) for recipe in recipes]
    else:
        mode = "exponential"
        curves += [sweep_range(recipe, low, end) for recipe in recipes[1:]]
    return _summarize_curves(runner, curves, mode, recipes[0])


def _summarize_curves(runner: TrialRunner, curves: list[Curve], mode: SweepMode, recipe: Recipe) -> RangeTest:
    """Derive the advice from the curve with the lowest loss, preferring those that give advice."""
    best_curve = min(
        curves, key=lambda curve: (curve.find_bounds().status != "found", curve.compute_smoothed_loss().min())
    )
    bounds = LearningRateBounds("not_finite") if runner.has_nonfinite_input else best_curve.find_bounds()
    max_lr = None
    if bounds.turning_lr and bounds.failing_lr:
        max_lr = min(bounds.turning_lr, bounds.failing_lr / _SAFETY_FACTOR)
    return RangeTest(
        status=bounds.status,
        max_lr=max_lr,
        min_lr=max_lr * CYCLICAL_MIN_FACTOR if max_lr else None,
        constant_lr=max_lr * CONSTANT_LR_FRACTION if max_lr else None,
        failing_lr=bounds.failing_lr,
        super_convergence=_suggests_super_convergence(best_curve) if max_lr else None,
        weight_decay=best_curve.weight_decay,
        curves=tuple(curves),
        mode=mode,
        settings={
            "optimizer": recipe.optimizer_name,
            "batch_size": recipe.batch_size,
            "momentum": recipe.momentum,
            "seed": recipe.seed,
        },
        fallbacks=runner.context.fallbacks,
    )


def _estimate_initial_learning_rate(runner: TrialRunner, recipe: Recipe) -> float:
    """Extrapolate from the size of one step, which suits any optimizer and any scale of the loss."""
    loop = runner.create_loop(
        recipe.changed(
            learning_rate=_PROBE_LEARNING_RATE, weight_decay=0.0, schedule="constant", warmup_fraction=None
        )
    )
    parameters = [parameter for parameter in runner.context.model.parameters() if parameter.requires_grad]
    # The gains of normalization layers are near 1, and would hide how small the weights are.
    weights = [parameter for parameter in parameters if parameter.ndim > 1] or parameters
    initial_weights = [weight.detach().clone() for weight in weights]
    runner.run_steps(loop, 1)
    updates = (weight.detach() - initial for weight, initial in zip(weights, initial_weights, strict=True))
    weight_norm = math.sqrt(sum(float(weight.square().sum()) for weight in initial_weights)) or 1
    update_norm = math.sqrt(sum(float(update.square().sum()) for update in updates))
    learning_rate = _PROBE_LEARNING_RATE
    if 0 < update_norm < math.inf:
        learning_rate = _PROBE_LEARNING_RATE * _INITIAL_RELATIVE_STEP * weight_norm / update_norm
    return 10 ** (math.floor(_GRID_POINTS_PER_DECADE * math.log10(learning_rate)) / _GRID_POINTS_PER_DECADE)


def _is_start_too_high(curve: Curve, start: float) -> bool:
    bounds = curve.find_bounds()
    return bounds.status == "never_fell" and (bounds.failing_lr or math.inf) < _EARLY_FAILURE_RATIO * start


def _suggests_super_convergence(curve: Curve) -> bool:
    """Apply Smith's criterion: the loss stays near its minimum over a wide range of learning rates."""
    smoothed = curve.compute_smoothed_loss()
    threshold = smoothed.min() + _NEAR_MINIMUM_FRACTION * (curve.valid_loss[0] - smoothed.min())
    learning_rates = np.array(curve.rates)[smoothed <= threshold]
    return bool(learning_rates.max() >= _MIN_SUPER_CONVERGENCE_RATIO * learning_rates.min())
