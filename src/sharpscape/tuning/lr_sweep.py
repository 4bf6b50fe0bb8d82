"""One training in which the learning rate increases, and the analysis of its loss curve."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d, median_filter

from sharpscape.core.arrays import Floats
from sharpscape.core.progress import ProgressCallback
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.recipe import Recipe
from sharpscape.tuning.trial_runner import TrialRunner

SweepStatus = Literal["found", "not_finite", "never_fell", "never_turned"]

# The values are empirical unless a reason is given.
_VALIDATION_COUNT = 30  # in the planned number of steps
_MEDIAN_WINDOW = 3  # validations; the smallest window that removes a single spike
_GAUSSIAN_SIGMA = 1.0  # validations
_MIN_RELATIVE_CHANGE = 0.02  # fraction of the initial loss; a smaller decrease or increase does not count

# Loss thresholds, as a fraction of (initial loss − minimum loss) above the minimum.
_TURNING_FRACTION = 0.15  # above this, the loss has turned up
_RECOVERY_FRACTION = 0.7  # `failing_lr` is the last learning rate at which the smoothed loss crosses it

# Criteria for stopping a sweep early.
_DIVERGED_LOSS_RATIO = 4  # the training loss over its first value
_MIN_STOPPING_INCREASE = 0.05  # of a loss above its minimum, as a fraction of its first value
_STOPPING_WINDOW = 3  # consecutive validations that must all show the increase


class LearningRateBounds(NamedTuple):
    status: SweepStatus
    turning_lr: float | None = None  # where the loss stops decreasing
    failing_lr: float | None = None  # where most of the decrease is lost again


@declare_keys("weight_decay", "rates", "valid_loss", "valid_accuracy", "train_loss")
@dataclass(frozen=True)
class Curve:
    """The metrics at each validation of a sweep. The first entries are from before any step."""

    weight_decay: float
    rates: tuple[float, ...]  # learning rates
    valid_loss: tuple[float, ...]
    valid_accuracy: tuple[float, ...] | None
    train_loss: tuple[float, ...]  # the mean since the previous validation, so NaN at first

    def compute_smoothed_loss(self) -> Floats:
        """Smooth the validation loss. Values that are very large or not finite are clipped first."""
        losses = np.array(self.valid_loss)
        ceiling = losses[0] + abs(losses[0])
        clipped = np.nan_to_num(losses, nan=ceiling, posinf=ceiling).clip(max=ceiling)
        without_spikes = median_filter(clipped, _MEDIAN_WINDOW, mode="nearest")
        return gaussian_filter1d(without_spikes, _GAUSSIAN_SIGMA, mode="nearest")

    def find_bounds(self) -> LearningRateBounds:
        initial_loss = self.valid_loss[0]
        if not (math.isfinite(initial_loss) and math.isfinite(self.train_loss[1])):
            return LearningRateBounds("not_finite")
        smoothed = self.compute_smoothed_loss()
        log_learning_rates = np.log(self.rates)
        decrease = initial_loss - smoothed.min()
        min_change = _MIN_RELATIVE_CHANGE * abs(initial_loss)

        def find_last_crossing(fraction: float) -> float | None:
            """Return where the loss last rises through a threshold, which ignores temporary increases."""
            threshold = smoothed.min() + max(fraction * decrease, min_change)
            index = np.flatnonzero(smoothed <= threshold)[-1]
            if index == len(smoothed) - 1:
                return None
            segment = slice(index, index + 2)
            return math.exp(np.interp(threshold, smoothed[segment], log_learning_rates[segment]))

        crossing_lr = find_last_crossing(_TURNING_FRACTION)
        if decrease <= min_change:
            return LearningRateBounds("never_fell", failing_lr=crossing_lr)
        if crossing_lr is None:
            return LearningRateBounds("never_turned")
        # The argmin of a wide, noisy minimum varies with the seed, but its center of mass is stable.
        depths = (smoothed.min() + _RECOVERY_FRACTION * decrease - smoothed).clip(0)
        masses = depths**2 * np.gradient(log_learning_rates)
        if masses.any():
            turning_lr = math.exp(np.average(log_learning_rates, weights=masses))
        else:
            turning_lr = self.rates[int(smoothed.argmin())]
        failing_lr = find_last_crossing(_RECOVERY_FRACTION) or self.rates[-1]
        return LearningRateBounds("found", turning_lr, failing_lr)

    def should_stop(self) -> bool:
        """Return whether the loss has diverged, or has stayed well above its minimum."""
        if not (math.isfinite(self.train_loss[-1]) and math.isfinite(self.valid_loss[-1])):
            return True
        initial_loss = self.valid_loss[0]
        diverged_loss = self.train_loss[1] + (_DIVERGED_LOSS_RATIO - 1) * abs(self.train_loss[1])
        if self.train_loss[-1] > diverged_loss and self.valid_loss[-1] > initial_loss:
            return True
        if len(self.valid_loss) <= _STOPPING_WINDOW:
            return False
        # The training loss must have increased too, since otherwise the model only overfits.
        train_losses = median_filter(self.train_loss[1:], _MEDIAN_WINDOW, mode="nearest")
        train_threshold = train_losses.min() + _MIN_STOPPING_INCREASE * abs(train_losses[0])
        min_loss = self.compute_smoothed_loss().min()
        valid_threshold = min_loss + max(
            _RECOVERY_FRACTION * (initial_loss - min_loss), _MIN_STOPPING_INCREASE * abs(initial_loss)
        )
        recent_loss = np.min(self.valid_loss[-_STOPPING_WINDOW:])
        return bool(train_losses[-1] > train_threshold and recent_loss > valid_threshold)


def run_sweep(
    runner: TrialRunner,
    recipe: Recipe,
    schedule: Callable[[float], tuple[float, float]],
    planned_step_count: int,
    max_step_count: int,
    example_count: int,
    report_progress: ProgressCallback,
) -> Curve:
    """Train until the loss diverges or for `max_step_count` steps, and validate at regular intervals.

    `schedule` maps the fraction of the planned steps, which may exceed 1, to learning rate and momentum.
    """
    last_planned_step = max(planned_step_count - 1, 1)
    loop = runner.create_loop(
        recipe.changed(learning_rate=1.0), lambda step: schedule(step / last_planned_step)
    )
    interval = max(1, round(planned_step_count / _VALIDATION_COUNT))
    learning_rates = []
    valid_losses = []
    valid_accuracies = []
    train_losses = [math.nan]
    while True:
        learning_rate, _ = loop.schedule(max(loop.step - 1, 0))
        loss, accuracy = runner.validate_model(loop, example_count)
        learning_rates.append(learning_rate)
        valid_losses.append(loss)
        valid_accuracies.append(math.nan if accuracy is None else accuracy)
        curve = Curve(
            weight_decay=recipe.weight_decay,
            rates=tuple(learning_rates),
            valid_loss=tuple(valid_losses),
            valid_accuracy=None if math.isnan(valid_accuracies[0]) else tuple(valid_accuracies),
            train_loss=tuple(train_losses),
        )
        note = f"learning rate {learning_rate:.2g}, validation loss {loss:.3g}"
        report_progress(loop.step, max(planned_step_count, loop.step + interval), note)
        if loop.step > 0 and (curve.should_stop() or loop.step >= max_step_count):
            return curve
        train_losses.append(runner.run_steps(loop, min(interval, max_step_count - loop.step)))
