"""Loss, accuracy and balanced accuracy."""

import math
from typing import NamedTuple

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.core.statistics import compute_total_weight
from sharpscape.engine.base import Losses


class MeanMetrics(NamedTuple):
    loss: float
    accuracy: float | None  # None unless the loss is a classification loss


def compute_mean_metrics(totals: Floats) -> MeanMetrics:
    """Compute the means from `totals`: the summed loss, its weight, and the weight classified correctly."""
    weight = compute_total_weight(totals[1:2])
    accuracy = float(totals[2]) / weight
    return MeanMetrics(float(totals[0]) / weight, None if math.isnan(accuracy) else accuracy)


def sum_losses(losses: Losses) -> Floats:
    """Sum over the examples, which gives the `totals` of `compute_mean_metrics`."""
    return np.array([losses.sums.sum(), losses.weights.sum(), losses.correct.sum()])


def compute_balanced_accuracy(correct: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `labels`."""
    class_indices = np.unique(labels, return_inverse=True)[1]
    correct_by_class = np.bincount(class_indices, correct)
    weight_by_class = np.bincount(class_indices, weights)
    is_present = weight_by_class > 0
    return float(np.mean(correct_by_class[is_present] / weight_by_class[is_present]))
