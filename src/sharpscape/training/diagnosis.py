"""Classification of learning curves, in the terms of Smith (2018). This module does not import torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.storage.serialization import declare_keys

DiagnosisState = Literal["underfitting", "overfitting", "plateau", "diverged", "inconclusive"]

# The thresholds are empirical unless a reason is given. benchmarks/diagnosis.py measures their effect.

# A change of a loss counts if it exceeds both of the first two.
_MIN_RELATIVE_CHANGE = 0.08  # fraction of its lowest value
_NEGLIGIBLE_FRACTION = 0.01  # of the chance loss, since a cross-entropy near zero varies by its own size
_CHANCE_LOSS_DIVISOR = 100  # where no chance loss is known, the first loss over this replaces it
_MIN_PROGRESS_FRACTION = 0.1  # of the total decrease so far: a slow, steady decrease counts too

# Progress is the decrease of the training loss, as a fraction of an untrained model's loss.
_MIN_PROGRESS = 0.1  # below this the loss has barely fallen
_DIVERGED_PROGRESS = -2  # below this it has diverged
_MAX_REBOUND = 0.25  # a larger decrease of the progress shows instability
_RECOVERED_PROGRESS = 0.5  # above this a run has recovered from instability

_FITTED_ACCURACY = 0.99  # training accuracy; below 1 since it is measured with dropout
_LARGE_GAP_LOSS_RATIO = 0.6  # training loss over validation loss

_TREND_START_FRACTION = 0.5  # of the sum of the epochs' learning rates
_MEDIAN_WINDOW = 3  # epochs; the smallest window that removes a single spike
_MIN_EPOCHS_FOR_SMOOTHING = 5
_MIN_EPOCHS_FOR_NOISE = 6
_MIN_EPOCHS_FOR_FINAL_MEDIAN = 8

# For Gaussian noise, the median absolute second difference is 0.6745 × √6 standard deviations.
_SECOND_DIFFERENCE_MEDIAN = 1.65
_OVERFITTING_NOISE_MULTIPLE = 3  # standard deviations of the noise that an increase must exceed
_TREND_NOISE_MULTIPLE = 2  # the same for a decrease, or for a distance from the plateau

# Each advice begins with one action, which the benchmark parses and applies.
_LOWER_RATE_ADVICE = "Divide the learning rate by 10, or let range_test find one."
_MORE_DATA_ACTION = "Double the training data"


@declare_keys(
    "train_loss",
    "valid_loss",
    "train_accuracy",
    "valid_accuracy",
    "learning_rate",
    "momentum",
    "seconds",
    "valid_balanced_accuracy",
)
@dataclass(frozen=True)
class Epoch:
    """The metrics of one epoch.

    Attributes:
        train_loss: The mean loss over the epoch's steps, in train mode.
        valid_loss: The validation loss after the epoch.
        train_accuracy: The mean accuracy over the epoch's steps, or None unless the model classifies.
        valid_accuracy: The validation accuracy after the epoch, or None unless the model classifies.
        learning_rate: The learning rate in the middle of the epoch; for GDTUO, at its end.
        momentum: The momentum at the same step.
        seconds: The duration of training and validation.
        valid_balanced_accuracy: The mean recall of the classes, or None unless it selects the best epoch.
    """

    train_loss: float
    valid_loss: float
    train_accuracy: float | None
    valid_accuracy: float | None
    learning_rate: float
    momentum: float
    seconds: float
    valid_balanced_accuracy: float | None = None

    @property
    def is_finite(self) -> bool:
        """Whether both losses are finite."""
        return math.isfinite(self.train_loss) and math.isfinite(self.valid_loss)


@declare_keys("state", "since", "gap", "finding", "advice")
@dataclass(frozen=True)
class Diagnosis:
    """The classification of a run's learning curves.

    Attributes:
        state: "underfitting", "overfitting", "plateau", "diverged", or "inconclusive" if the curves
            do not show whether more epochs would help.
        since: The epoch since which the state holds, counted from 1.
        gap: Validation loss minus training loss in the last epoch: Smith's generalization error.
        finding: A sentence that describes the state.
        advice: What to change, beginning with the action to try first.
    """

    state: DiagnosisState
    since: int
    gap: float
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


class _Classification(NamedTuple):
    state: DiagnosisState
    epoch_index: int
    finding_template: str  # `{epoch}` is replaced by epoch_index + 1
    advice: str


@dataclass(frozen=True)
class _Curves:
    """The statistics of a finite history that the rules use."""

    train_losses: Floats
    valid_losses: Floats  # after the median filter
    progress: Floats
    first_loss: float
    noise: float  # standard deviation of the validation loss around its trend
    negligible_change: float
    trend_start_index: int
    is_annealed: bool
    is_at_chance_level: bool  # of the training loss; with dropout, first_loss is far above that level
    is_fitted: bool  # whether the training accuracy has reached _FITTED_ACCURACY

    @property
    def last_index(self) -> int:
        return len(self.train_losses) - 1

    @property
    def has_large_gap(self) -> bool:
        return bool(self.train_losses[-1] < _LARGE_GAP_LOSS_RATIO * self.valid_losses[-1])

    def compute_min_change(self, losses: Floats) -> float:
        return max(_MIN_RELATIVE_CHANGE * abs(float(losses.min())), self.negligible_change)

    def is_decreasing(self, losses: Floats, noise: float = 0) -> bool:
        """Return whether `losses` ends significantly below its minimum up to `trend_start_index`."""
        earlier_loss = losses[: self.trend_start_index + 1].min() if self.last_index else self.first_loss
        total_decrease = max(self.first_loss, losses[0]) - losses[-1]
        min_decrease = min(self.compute_min_change(losses), _MIN_PROGRESS_FRACTION * total_decrease)
        threshold = max(min_decrease, _TREND_NOISE_MULTIPLE * noise, self.negligible_change)
        return bool(earlier_loss - losses[-1] > threshold)


def diagnose_history(
    history: Sequence[Epoch],
    first_loss: float,
    chance_loss: float | None,
    is_annealed: bool,
    has_nonfinite_input: bool,
) -> Diagnosis:
    """Classify a run's learning curves by the first rule that applies.

    Args:
        history: At least one epoch.
        first_loss: The loss of the first batch, before any step.
        chance_loss: The loss of a uniform prediction, if known.
        is_annealed: Whether the learning rate decays.
        has_nonfinite_input: Whether a batch with NaN or infinity made the loss non-finite.
    """
    classification = _detect_nonfinite_loss(history, first_loss, has_nonfinite_input)
    if classification is None:
        curves = _summarize_curves(history, first_loss, chance_loss, is_annealed)
        classification = (
            _detect_instability(curves)
            or _detect_overfitting(curves)
            or _detect_underfitting(curves)
            or _detect_plateau(curves)
            or _classify_as_inconclusive(curves)
        )
    since = classification.epoch_index + 1
    return Diagnosis(
        state=classification.state,
        since=since,
        gap=history[-1].valid_loss - history[-1].train_loss,
        finding=classification.finding_template.format(epoch=since),
        advice=classification.advice,
    )


def _detect_nonfinite_loss(
    history: Sequence[Epoch], first_loss: float, has_nonfinite_input: bool
) -> _Classification | None:
    last_index = len(history) - 1
    if not math.isfinite(first_loss) or has_nonfinite_input:
        advice = "No learning rate can fix that: look for NaN or infinity in the data, and check the loss."
        return _Classification("diverged", last_index, "The loss was not finite in epoch {epoch}.", advice)
    if not history[-1].is_finite:
        finding = "It diverged in epoch {epoch}: the loss is not finite."
        return _Classification("diverged", last_index, finding, _LOWER_RATE_ADVICE)
    return None


def _detect_instability(curves: _Curves) -> _Classification | None:
    """Detect a sharp increase of the training loss from which the run did not fully recover."""
    progress = curves.progress
    rebound = np.maximum.accumulate(progress) - progress
    is_diverged = (progress < _DIVERGED_PROGRESS) | (rebound > _MAX_REBOUND)
    if progress[-1] < _MIN_PROGRESS and is_diverged.any():
        finding = "It diverged in epoch {epoch}: the training loss increased sharply and did not recover."
        return _Classification("diverged", int(is_diverged.argmax()), finding, _LOWER_RATE_ADVICE)
    is_unstable = is_diverged | (progress < -_MAX_REBOUND)  # also a rebound from the untrained loss
    if progress[-1] < _RECOVERED_PROGRESS and is_unstable.any():
        finding = "It underfits: the training loss increased sharply in epoch {epoch} and is still high."
        return _Classification("underfitting", int(is_unstable.argmax()), finding, _LOWER_RATE_ADVICE)
    return None


def _detect_overfitting(curves: _Curves) -> _Classification | None:
    """Detect a validation loss that has increased, or that is flat while the training loss decreases."""
    losses = curves.valid_losses
    lowest_index = int(losses.argmin())
    if not curves.has_large_gap or curves.train_losses[-1] >= curves.train_losses[lowest_index]:
        return None
    late_losses = losses[max(curves.trend_start_index, lowest_index) :]
    increase = (losses[-1] if curves.is_annealed else np.median(late_losses)) - losses[lowest_index]
    has_increased = increase > max(
        curves.compute_min_change(losses), _OVERFITTING_NOISE_MULTIPLE * curves.noise
    )
    has_stalled = (
        lowest_index <= curves.trend_start_index
        and curves.is_decreasing(curves.train_losses)
        and not curves.is_fitted
    )
    if not (has_increased or has_stalled):
        return None
    finding = "It overfits after epoch {epoch}: training loss falls, but validation loss does not."
    advice = f"{_MORE_DATA_ACTION}. If there is no more, try augmentation, dropout or weight decay."
    return _Classification("overfitting", lowest_index, finding, advice)


def _detect_underfitting(curves: _Curves) -> _Classification | None:
    gap = curves.valid_losses[-1] - curves.train_losses[-1]
    if curves.progress[-1] < _MIN_PROGRESS and gap < curves.compute_min_change(curves.valid_losses):
        finding = "It underfits from the start: the loss has barely fallen."
        advice = (
            "Multiply the learning rate by 10, or let range_test find one. "
            "If the loss still does not fall and the model was not trained already, check the labels."
        )
        return _Classification("underfitting", 0, finding, advice)
    if not curves.is_fitted and curves.is_decreasing(curves.valid_losses, curves.noise):
        finding = "It underfits: validation loss has not converged by epoch {epoch}."
        advice = "Multiply the epochs by 3. A higher learning rate or less regularization may help too."
        return _Classification("underfitting", curves.last_index, finding, advice)
    return None


def _detect_plateau(curves: _Curves) -> _Classification | None:
    """Detect convergence. A flat validation loss alone is no evidence of it."""
    if not (_has_converged_to_zero(curves) or _has_flat_losses(curves)):
        return None
    tolerance = max(curves.compute_min_change(curves.valid_losses), _TREND_NOISE_MULTIPLE * curves.noise)
    start_index = _find_plateau_start(curves.valid_losses, tolerance)
    finding = "Validation loss reached its plateau at epoch {epoch}."
    advice = f"{_select_plateau_action(curves)}. More epochs would gain little."
    return _Classification("plateau", start_index, finding, advice)


def _has_converged_to_zero(curves: _Curves) -> bool:
    if not curves.is_fitted or curves.train_losses[-1] > curves.negligible_change:
        return False
    # Annealing decreases the validation loss until the end, also where more epochs gain nothing.
    return curves.is_annealed or not curves.is_decreasing(curves.valid_losses, curves.noise)


def _has_flat_losses(curves: _Curves) -> bool:
    """Return whether both losses are flat, below chance level, and with enough precision to tell."""
    return (
        len(curves.train_losses) >= _MIN_EPOCHS_FOR_NOISE
        and _TREND_NOISE_MULTIPLE * curves.noise <= curves.compute_min_change(curves.valid_losses)
        and not curves.is_at_chance_level
        and not curves.is_decreasing(curves.train_losses)
        and not curves.is_decreasing(curves.valid_losses, curves.noise)
    )


def _select_plateau_action(curves: _Curves) -> str:
    if curves.is_fitted or curves.has_large_gap:
        return _MORE_DATA_ACTION
    if curves.is_annealed:
        return "Use a larger model or less regularization, unless label noise is the limit"
    return "Divide the learning rate by 3, or use a larger model"


def _classify_as_inconclusive(curves: _Curves) -> _Classification:
    finding = "The curves up to epoch {epoch} cannot tell whether more epochs would help."
    advice = "Multiply the epochs by 3, and compare. More validation data makes the curves less noisy."
    return _Classification("inconclusive", curves.last_index, finding, advice)


def _summarize_curves(
    history: Sequence[Epoch], first_loss: float, chance_loss: float | None, is_annealed: bool
) -> _Curves:
    train_losses, valid_losses = np.array([(epoch.train_loss, epoch.valid_loss) for epoch in history]).T
    untrained_loss = max(first_loss, chance_loss or -math.inf)  # the model may have been trained before
    return _Curves(
        train_losses=train_losses,
        valid_losses=_smooth_losses(valid_losses, is_annealed),
        progress=(untrained_loss - train_losses) / (abs(untrained_loss) or 1),
        first_loss=first_loss,
        noise=_estimate_noise(valid_losses),
        negligible_change=_NEGLIGIBLE_FRACTION * (chance_loss or abs(first_loss) / _CHANCE_LOSS_DIVISOR),
        trend_start_index=_find_trend_start(history),
        is_annealed=is_annealed,
        is_at_chance_level=bool(train_losses[-1] > (1 - _MIN_PROGRESS) * (chance_loss or math.inf)),
        is_fitted=(history[-1].train_accuracy or 0) >= _FITTED_ACCURACY,
    )


def _find_trend_start(history: Sequence[Epoch]) -> int:
    """Return the index of the epoch from which the trend of a loss is measured.

    Epochs are weighted by their learning rate, since a decayed rate flattens any curve, converged or not.
    """
    cumulative_rates = np.cumsum([abs(epoch.learning_rate) for epoch in history])
    distances = np.abs(cumulative_rates - _TREND_START_FRACTION * cumulative_rates[-1])
    return int(distances[: max(len(history) - 1, 1)].argmin())


def _smooth_losses(losses: Floats, is_annealed: bool) -> Floats:
    """Apply a median filter. The last loss of an annealed run is its result, and stays unchanged."""
    smoothed = losses.copy()
    if len(losses) >= _MIN_EPOCHS_FOR_SMOOTHING:
        margin = _MEDIAN_WINDOW // 2
        windows = np.lib.stride_tricks.sliding_window_view(losses, _MEDIAN_WINDOW)
        smoothed[margin:-margin] = np.median(windows, axis=1)
    if len(losses) >= _MIN_EPOCHS_FOR_FINAL_MEDIAN and not is_annealed:
        smoothed[-1] = np.median(losses[-_MEDIAN_WINDOW:])
    return smoothed


def _estimate_noise(losses: Floats) -> float:
    """Estimate the standard deviation of the loss around its trend, from the second half of the epochs."""
    if len(losses) < _MIN_EPOCHS_FOR_NOISE:
        return 0.0
    second_differences = np.diff(losses[len(losses) // 2 :], 2)
    return float(np.median(np.abs(second_differences))) / _SECOND_DIFFERENCE_MEDIAN


def _find_plateau_start(losses: Floats, tolerance: float) -> int:
    """Return the first index from which all losses are within `tolerance` of the last."""
    distant_indices = np.flatnonzero(np.abs(losses - losses[-1]) > tolerance)
    return int(distant_indices[-1]) + 1 if len(distant_indices) else 0
