"""Loss adapters for a criterion, which is a function of the model's output and the target."""

import copy
import inspect
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sharpscape.core.batches import Batch
from sharpscape.core.errors import InputError
from sharpscape.losses.adapters import (
    BatchLosses,
    Criterion,
    Likelihood,
    LossAdapter,
    sum_per_example,
    to_full_precision,
)
from sharpscape.losses.broadcasting import align_output, is_elementwise
from sharpscape.losses.model_calls import compute_output_and_target
from sharpscape.losses.options import LogitNormalization

CLASSIFICATION_CRITERIA = (nn.CrossEntropyLoss, nn.NLLLoss)

_LOGIT_VARIANCE_EPSILON = 1e-20  # added to the variance, so that equal logits are not divided by zero


@dataclass(frozen=True, kw_only=True)
class ArgumentTransform:
    """Converts the model's output and the target to the arguments of a criterion.

    Attributes:
        takes_class_indices: Whether all integer targets become int64, as torch's classification criteria
            require. Otherwise only int16 and int32 do, so that masks of bool and uint8 keep their dtype.
        normalizes_logits: As `LossSpec.normalize_logits`.
        shifts_tokens: Whether the logits of each position are paired with the target of the next.
        aligns_output: Whether the output is reshaped to the target, to prevent broadcasting.
    """

    takes_class_indices: bool
    normalizes_logits: LogitNormalization
    shifts_tokens: bool = False
    aligns_output: bool = False

    def __call__(self, output: Any, target: Any) -> tuple[Any, Any]:
        if isinstance(output, Tensor):
            output = to_full_precision(output)
        if self.normalizes_logits:
            squared_scale = output.var(1, correction=0, keepdim=True)
            if self.normalizes_logits == "l2":  # centering the logits would not change a cross-entropy
                squared_scale = squared_scale * output.shape[1]
            output = output / (squared_scale + _LOGIT_VARIANCE_EPSILON).sqrt()
        if self.shifts_tokens:
            return output[..., :-1], target[:, 1:].long()
        if self.aligns_output:
            return align_output(output, target), target.to(output.dtype)
        return output, target.long() if self._needs_int64(target) else target

    def _needs_int64(self, target: Any) -> bool:
        if not isinstance(target, Tensor) or target.is_floating_point():
            return False
        return self.takes_class_indices or target.dtype in (torch.int16, torch.int32)


@dataclass(frozen=True, kw_only=True)
class CriterionAdapter(LossAdapter):
    """Base class of the adapters that call the model themselves and pass its output to `criterion`."""

    criterion: Criterion
    reduction: str | None
    transform: ArgumentTransform

    @property
    def is_custom(self) -> bool:
        return not (type(self.criterion) in CLASSIFICATION_CRITERIA or is_elementwise(self.criterion))

    @property
    def may_hide_weights(self) -> bool:
        return self.returns_scalar or (self.is_custom and self.reduction in ("mean", "batchmean"))

    @property
    def likelihood(self) -> Likelihood | None:
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            return "bernoulli"
        if isinstance(self.criterion, nn.MSELoss):
            return "gaussian"
        return None if self.chance_loss is None else "categorical"

    def compute_batch_value(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.criterion(*self._compute_arguments(model, batch)).mean()

    def _compute_arguments(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        return self.transform(*compute_output_and_target(model, batch))


@dataclass(frozen=True, kw_only=True)
class ScalarCriterionAdapter(CriterionAdapter):
    """For a criterion that always reduces to one number. It is called once for each example."""

    @property
    def returns_scalar(self) -> bool:
        return True

    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses:
        output, target = self._compute_arguments(model, batch)
        slices = [slice(index, index + 1) for index in range(len(target))]
        losses = [self.criterion(output[example], target[example]) for example in slices]
        return BatchLosses.from_unreduced(torch.stack(losses))


@dataclass(frozen=True, kw_only=True)
class UnreducedCriterionAdapter(CriterionAdapter):
    """For a criterion that has a form, `unreduced_criterion`, which returns one row for each example."""

    unreduced_criterion: Criterion

    @property
    def returns_scalar(self) -> bool:
        return False

    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses:
        return self._apply_criterion(*self._compute_arguments(model, batch))

    def _apply_criterion(self, output: Any, target: Any) -> BatchLosses:
        losses = self.unreduced_criterion(output, target)
        if self.reduction == "batchmean":  # the mean is over examples, and not over elements
            losses = sum_per_example(losses)
        return BatchLosses.from_unreduced(losses)


@dataclass(frozen=True, kw_only=True)
class ClassificationAdapter(UnreducedCriterionAdapter):
    """For cross-entropy and NLL, with class weights, `ignore_index` and accuracy.

    A label that is out of range gets an infinite weight, which `require_known_labels` detects on the host.
    Torch's check would leave a GPU unusable, and raising during the forward pass would synchronize it.
    """

    criterion: nn.CrossEntropyLoss | nn.NLLLoss
    class_count: int

    def require_known_labels(self, weights: ArrayLike) -> None:
        if np.isinf(weights).any():
            raise InputError(
                f"a label is none of the model's {self.class_count} classes; "
                f"labels must be from 0 to {self.class_count - 1}"
            )

    def _apply_criterion(self, output: Any, target: Any) -> BatchLosses:
        # Tested for each batch, since mixup gives class probabilities in training only.
        if target.is_floating_point():
            return super()._apply_criterion(output, target)
        is_counted = target != self.criterion.ignore_index
        clamped_target = target.clamp(0, output.shape[1] - 1)
        losses = self.unreduced_criterion(output, clamped_target.where(is_counted, target))
        weights = is_counted.to(losses.dtype).masked_fill(is_counted & (clamped_target != target), math.inf)
        if self.criterion.weight is not None:
            # The infinite weights are kept, since a class weight of 0 would make them NaN.
            weights = weights.where(weights > 1, weights * self.criterion.weight[clamped_target])
        correct = weights * (output.argmax(1) == target)
        return BatchLosses(sum_per_example(losses), sum_per_example(weights), sum_per_example(correct))


def copy_criterion(loss: Criterion, device: torch.device, dtype: torch.dtype) -> Criterion:
    """Return a module as a copy on `device` in `dtype`, and a function unchanged.

    `F.cross_entropy` and `F.nll_loss`, also in a partial, become modules, which expose their class weights.
    """
    function = loss.func if isinstance(loss, partial) else loss
    keywords = loss.keywords if isinstance(loss, partial) else {}
    if function is F.cross_entropy:
        loss = nn.CrossEntropyLoss(**keywords)
    elif function is F.nll_loss:
        loss = nn.NLLLoss(**keywords)
    return copy.deepcopy(loss).to(device, dtype) if isinstance(loss, nn.Module) else loss


def get_reduction(criterion: Criterion) -> str | None:
    """Return the attribute `reduction` of a module, or the default of that parameter of a function."""
    if isinstance(criterion, nn.Module):
        return getattr(criterion, "reduction", None)
    parameter = inspect.signature(criterion).parameters.get("reduction")
    return None if parameter is None else parameter.default


def remove_reduction(criterion: Any) -> Criterion:
    """Return `criterion` with `reduction="none"`, or unchanged if it has no such option."""
    if get_reduction(criterion) is None:
        return criterion
    if not isinstance(criterion, nn.Module):
        return partial(criterion, reduction="none")
    unreduced_criterion: Any = copy.copy(criterion)
    unreduced_criterion.reduction = "none"
    return unreduced_criterion
