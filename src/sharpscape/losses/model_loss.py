"""Identification of the `.loss` that a model returns when it is given labels, as Hugging Face models do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.losses.model_calls import get_output_field

_IGNORE_INDEX = -100  # the default of F.cross_entropy

# Differences between the model's loss and a cross-entropy of its logits that rounding explains.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-6
# The smallest relative change in a cross-entropy that is not rounding: 2.5 times the float32 epsilon.
_MIN_RELATIVE_CHANGE = 3e-7


class ReferenceLosses(NamedTuple):
    """Cross-entropies of a model's logits, against the label at the same and at the next position."""

    same_token: Tensor
    next_token: Tensor
    class_count: int
    has_auxiliary_loss: bool  # such as a router's, which may be too small to tell from rounding

    def matches(self, model_loss: Tensor, shifts_tokens: bool) -> bool:
        """Return whether `model_loss` is the selected cross-entropy, or is not finite and so cannot tell."""
        if self.has_auxiliary_loss:
            return False
        expected = self.next_token if shifts_tokens else self.same_token
        return not model_loss.isfinite() or torch.allclose(
            model_loss.float(), expected.float(), rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE
        )


def compute_model_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    return get_output_field(model(**batch), "loss")


def probe_model_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, ReferenceLosses | None]:
    """Return the model's `.loss` or None, and reference losses if it also returns logits for the labels."""
    labels = batch.get("labels")
    output = model(**batch)
    model_loss = get_output_field(output, "loss")
    logits = get_output_field(output, "logits")
    if model_loss is None or logits is None or labels is None or logits.shape[:-1] != labels.shape:
        return model_loss, None
    fields = output if isinstance(output, Mapping) else {}
    has_auxiliary_loss = any(key.endswith("_loss") and value is not None for key, value in fields.items())
    class_count = logits.shape[-1]
    logits = logits.movedim(-1, 1).float()
    labels = labels.long()
    labels = labels.where(labels >= 0, _IGNORE_INDEX).clamp_max(class_count - 1)
    same_token = F.cross_entropy(logits, labels)
    next_token = F.cross_entropy(logits[..., :-1], labels[:, 1:]) if labels.ndim > 1 else same_token
    return model_loss, ReferenceLosses(same_token, next_token, class_count, has_auxiliary_loss)


def detect_token_shift(
    model: nn.Module, batch: Mapping[str, Any], model_loss: Tensor, references: ReferenceLosses
) -> bool | None:
    """Return whether the model's loss ignores the first label of each sequence, as a next-token loss does.

    The result is None if changing that label changes no cross-entropy, as when all logits are equal.
    Comparing values would not do: an untrained model has about the same loss with and without the shift,
    and some models add a penalty.
    """
    labels = batch["labels"].clone()
    if labels.ndim < 2 or not model_loss.isfinite():
        return False
    labels[:, 0] = (labels[:, 0].clamp_min(0) + 1) % references.class_count
    changed_loss, changed_references = probe_model_loss(model, {**batch, "labels": labels})
    unshifted_change = abs((changed_references or references).same_token - references.same_token)
    if unshifted_change > _MIN_RELATIVE_CHANGE * references.same_token:
        return bool(abs(changed_loss - model_loss) < unshifted_change / 2)
    return None
