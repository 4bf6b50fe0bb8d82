"""The result of one short training, and the comparison of two."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sharpscape.core.statistics import estimate_ratio, get_t_critical_value
from sharpscape.storage.serialization import declare_keys
from sharpscape.training.recipe import Recipe

TUNED_SETTINGS = ("batch_size", "learning_rate", "momentum", "weight_decay")

MIN_RELATIVE_GAIN = 0.03  # fraction of the loss, for the noise of training that more examples do not reduce


@declare_keys("train_steps", "train_loss", "valid_steps", "valid_loss", "valid_example_count")
@dataclass(frozen=True)
class TrialCurves:
    """The losses during a trial, each with the number of steps taken."""

    train_steps: tuple[int, ...]
    train_loss: tuple[float, ...]  # the mean since the previous point
    valid_steps: tuple[int, ...]
    valid_loss: tuple[float, ...]
    valid_example_count: int  # a subset of the examples that give `Trial.loss`


@declare_keys("purpose", "settings", ("steps", "step_count"), "loss", "accuracy", "curves", "required_loss")
@dataclass(frozen=True)
class Trial:
    """One short training, and its validation metrics."""

    purpose: str  # the setting that it changes, or "starting point"
    settings: dict[str, Any]  # the optimizer's name and `TUNED_SETTINGS`
    step_count: int
    loss: float  # infinity if it diverged
    accuracy: float | None
    curves: TrialCurves
    required_loss: float | None = None  # below which it replaces the best trial before it


@declare_keys("sums", "weights", "is_whole_batch")
@dataclass(frozen=True)
class UnitLosses:
    """The summed loss and the weight of each validation example, or of each batch if it has one loss."""

    sums: tuple[float, ...]
    weights: tuple[float, ...]
    is_whole_batch: bool = False  # whether the examples of a batch repeat its one loss

    @property
    def mean(self) -> float:
        """The mean loss, or infinity if it is not finite."""
        mean = sum(self.sums) / sum(self.weights)
        return mean if math.isfinite(mean) else math.inf


def get_trial_settings(recipe: Recipe) -> dict[str, Any]:
    return {"optimizer": recipe.optimizer_name} | {name: getattr(recipe, name) for name in TUNED_SETTINGS}


def format_setting(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def compute_required_loss(baseline: UnitLosses, candidate: UnitLosses) -> float:
    """Return the loss below which `candidate` is better than `baseline` by more than the noise.

    The noise is the 95% interval of their paired difference, and at least `MIN_RELATIVE_GAIN` of the loss.
    """
    if math.isinf(baseline.mean):
        return math.inf
    margin = MIN_RELATIVE_GAIN * abs(baseline.mean)
    if math.isfinite(candidate.mean):
        margin = max(margin, _compute_half_width(baseline, candidate))
    return baseline.mean - margin


def _compute_half_width(baseline: UnitLosses, candidate: UnitLosses) -> float:
    """Return the half-width of the 95% interval of the difference, or 0 if there is only one unit."""
    differences = np.subtract(baseline.sums, candidate.sums)
    weights = np.array(baseline.weights)
    if baseline.is_whole_batch:  # only the batches are independent
        _, batch_indices = np.unique(differences, return_inverse=True)
        differences = np.bincount(batch_indices, differences)
        weights = np.bincount(batch_indices, weights)
    if len(weights) < 2:
        return 0.0
    _, stderr = estimate_ratio(differences, weights)
    return get_t_critical_value(len(weights) - 1) * stderr
