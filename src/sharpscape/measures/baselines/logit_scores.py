"""Each example's confidence, entropy and margin under a single-label classifier."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sharpscape.core.arrays import Floats, Indices
from sharpscape.core.batches import Batch, make_batch_slices
from sharpscape.data.examples import Examples
from sharpscape.engine.session import EngineContext
from sharpscape.engine.validator import Validator
from sharpscape.losses.adapters import BatchLosses, to_full_precision
from sharpscape.losses.criteria import CLASSIFICATION_CRITERIA, ClassificationAdapter, CriterionAdapter
from sharpscape.losses.model_calls import compute_output_and_target, get_target

# Examples whose targets show whether the task has one class for each example.
_CHECKED_EXAMPLE_COUNT = 256


class LogitScores(NamedTuple):
    """One value for each example.

    Attributes:
        negative_entropies: Σ p ln p.
        confidences: The largest probability. It is NaN where the logits define no probabilities.
        margins: The true class's logit minus the largest other one, or NaN for an ignored label. It is
            negative for a misclassified example, and −0.0 for one that loses a tie.
    """

    negative_entropies: Floats
    confidences: Floats
    margins: Floats

    @property
    def is_defined(self) -> bool:
        """Whether there are examples, and all of them have probabilities."""
        return bool(len(self.confidences) and np.isfinite(self.confidences).all())

    def select_examples(self, index: Indices | NDArray[np.bool_]) -> LogitScores:
        return LogitScores(*(values[index] for values in self))

    def select_labeled(self) -> LogitScores:
        return self.select_examples(~np.isnan(self.margins))

    def count_errors(self) -> int:
        """Return the number of misclassified examples among the labeled ones."""
        return int(np.signbit(self.select_labeled().margins).sum())


@dataclass(frozen=True, kw_only=True)
class _ScoreAdapter(CriterionAdapter):
    """Returns the three fields of `LogitScores` as the three fields of `BatchLosses`."""

    @property
    def returns_scalar(self) -> bool:
        return False

    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses:
        output, target = compute_output_and_target(model, batch)
        logits = to_full_precision(output)
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            logits = F.pad(logits.reshape(-1, 1), (1, 0))  # the logit of class 0 is 0
        labels = target.flatten().long()
        probabilities = logits.softmax(1)
        is_true_class = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
        true_logits = logits.masked_fill(~is_true_class, -math.inf).amax(1)
        distances = (true_logits - logits.masked_fill(is_true_class, -math.inf).amax(1)).abs()
        margins = distances.where(logits.argmax(1) == labels, -distances)
        if isinstance(self.criterion, CLASSIFICATION_CRITERIA):
            margins = margins.masked_fill(labels == self.criterion.ignore_index, math.nan)
        return BatchLosses(torch.xlogy(probabilities, probabilities).sum(1), probabilities.amax(1), margins)


class LogitScorer:
    """Scores any split with the kernels, batch sizes and fixed batches that probing chose for the model."""

    def __init__(self, context: EngineContext, loss_adapter: CriterionAdapter) -> None:
        score_adapter = _ScoreAdapter(
            criterion=loss_adapter.criterion, reduction=None, transform=loss_adapter.transform
        )
        self._runner = replace(context.runner, loss_adapter=score_adapter)
        self._profile = context.profile

    def compute_scores(self, examples: Examples, indices: Indices | None = None) -> LogitScores:
        """Return the scores of the examples `indices`, by default of all, in that order."""
        all_indices = np.arange(len(examples))
        if indices is None:
            indices = all_indices
        if not len(indices):
            return LogitScores(np.zeros(0), np.zeros(0), np.zeros(0))
        if not self._profile.has_fixed_batches:
            return self._evaluate_examples(examples, indices)
        # An example keeps the batch that it has in the whole split. Batch statistics need two examples.
        padded_indices = np.resize(all_indices, max(len(examples), self._profile.batch_sizes.minimum))
        return self._evaluate_examples(examples, padded_indices).select_examples(indices)

    def _evaluate_examples(self, examples: Examples, indices: Indices) -> LogitScores:
        profile = replace(self._profile, example_count=len(examples), loader_batches=examples.loader_batches)
        validator = Validator(replace(self._runner, examples=examples), profile, has_loader_batch_size=False)
        negative_entropies, confidences, margins = validator.compute_losses(indices)
        return LogitScores(negative_entropies[0], confidences, margins[0])


def create_scorer(context: EngineContext) -> LogitScorer | None:
    """Return None unless the loss shows that the model gives logits for one label of each example.

    The shape of the output does not show that: an embedding has the shape of logits.
    """
    loss_adapter = context.profile.loss_adapter
    if not isinstance(loss_adapter, CriterionAdapter):
        return None
    is_binary = isinstance(loss_adapter.criterion, nn.BCEWithLogitsLoss)
    has_several_classes = isinstance(loss_adapter, ClassificationAdapter) and loss_adapter.class_count > 1
    if not (is_binary or has_several_classes):
        return None
    example_count = len(context.examples)
    indices = np.linspace(0, example_count - 1, min(_CHECKED_EXAMPLE_COUNT, example_count)).astype(np.intp)
    for batch_slice in make_batch_slices(len(indices), context.profile.batch_sizes.forward):
        target = get_target(context.examples.read_fixed_batch(indices[batch_slice]))
        if not _holds_class_labels(target, len(indices[batch_slice]), is_binary):
            return None
    return LogitScorer(context, loss_adapter)


def _holds_class_labels(target: object, example_count: int, is_binary: bool) -> bool:
    if not isinstance(target, Tensor):
        return False
    if is_binary:
        return target.numel() == example_count and bool(((target == 0) | (target == 1)).all())
    return target.shape == (example_count,) and not target.is_floating_point()
