"""Label smoothing of the training gradient."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.losses.adapters import LossAdapter
from sharpscape.losses.criteria import ClassificationAdapter, remove_reduction


class _SmoothedGradientLoss(nn.CrossEntropyLoss):
    """Has the gradient of the smoothed cross-entropy and the value of the plain one.

    The diagnosis compares training and validation loss, so both must be the same function.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        smoothed = super().forward(input, target)
        plain = F.cross_entropy(
            input.detach(), target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )
        return plain + (smoothed - smoothed.detach())


def add_label_smoothing(adapter: LossAdapter, label_smoothing: float) -> LossAdapter:
    """Return a copy of `adapter` whose gradient is smoothed, or `adapter` itself for 0.

    Raises:
        InputError: The loss is not a plain cross-entropy.
    """
    if not label_smoothing:
        return adapter
    if not isinstance(adapter, ClassificationAdapter) or type(adapter.criterion) is not nn.CrossEntropyLoss:
        criterion = getattr(adapter, "criterion", None)
        if criterion is None:
            actual = "computed by batch_loss or by the model"
        else:
            actual = getattr(criterion, "__name__", type(criterion).__name__)
        raise InputError(
            f"label_smoothing={label_smoothing:g} needs loss=nn.CrossEntropyLoss(), but the loss is "
            f"{actual}; pass that loss, or omit label_smoothing"
        )
    plain = adapter.criterion
    if plain.label_smoothing:
        raise InputError(
            f"the recipe has label_smoothing={label_smoothing:g} and the loss has {plain.label_smoothing:g}; "
            "keep the recipe's to smooth in training only, or the loss's to smooth in validation too"
        )
    smoothed = _SmoothedGradientLoss(
        plain.weight,
        ignore_index=plain.ignore_index,
        reduction=plain.reduction,
        label_smoothing=label_smoothing,
    )
    return replace(adapter, criterion=smoothed, unreduced_criterion=remove_reduction(smoothed))
