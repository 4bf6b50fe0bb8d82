"""`nn.CTCLoss`, which takes lengths besides the output and the target."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.batches import Batch, repeat_examples
from sharpscape.core.errors import InputError
from sharpscape.losses.adapters import BatchLoss, to_full_precision
from sharpscape.losses.model_calls import call_model, extract_logits

_BATCH_LENGTH_WITH_LENGTHS = 4  # inputs, targets, output lengths and target lengths


class _CtcArguments(NamedTuple):
    logits: Tensor
    targets: Tensor
    output_lengths: Any  # None if neither the batch nor the model gives them
    target_lengths: Any  # None if the batch does not give them


def create_ctc_loss(criterion: nn.CTCLoss, model: nn.Module, batch: Batch, example_count: int) -> BatchLoss:
    """Return the function for each example's loss, which `reduction="mean"` divides by its target's length.

    A batch is (inputs, targets, output lengths, target lengths), as `criterion` takes them. Without the
    lengths, targets are padded with a negative number or the blank, and the model may return the lengths of
    its outputs as a second value. The examples may be on either of the output's first two axes.
    """
    shape = _compute_arguments(model, batch).logits.shape
    if shape[0] == shape[1]:
        shape = _compute_arguments(model, repeat_examples(batch, example_count)).logits.shape
        example_count *= 2
    return partial(_compute_losses, criterion, shape[0] == example_count)


def _compute_arguments(model: nn.Module, batch: Batch) -> _CtcArguments:
    output_lengths = None
    target_lengths = None
    if isinstance(batch, tuple | list) and len(batch) == _BATCH_LENGTH_WITH_LENGTHS:
        *batch, output_lengths, target_lengths = batch
    output, targets = call_model(model, batch)
    if isinstance(output, tuple) and output_lengths is None:
        output_lengths = output[1]
    # An empty target, so that the classes stay on the last axis.
    return _CtcArguments(extract_logits(output, torch.empty(0)), targets, output_lengths, target_lengths)


def _compute_losses(criterion: nn.CTCLoss, is_batch_first: bool, model: nn.Module, batch: Batch) -> Tensor:
    logits, targets, output_lengths, target_lengths = _compute_arguments(model, batch)
    if target_lengths is None:
        if targets.ndim != 2:
            raise InputError(
                f"CTCLoss needs a padded row of targets for each example, got {tuple(targets.shape)}"
            )
        target_lengths = ((targets >= 0) & (targets != criterion.blank)).sum(1)
    target_lengths = torch.as_tensor(target_lengths, device=logits.device)
    log_probabilities = to_full_precision(logits.transpose(0, 1) if is_batch_first else logits).log_softmax(2)
    if output_lengths is None:
        output_lengths = torch.full_like(target_lengths, len(log_probabilities))
    losses = F.ctc_loss(
        log_probabilities,
        targets.long().clamp_min(0),
        torch.as_tensor(output_lengths, device=logits.device),
        target_lengths,
        criterion.blank,
        "none",
        criterion.zero_infinity,
    )
    return losses / target_lengths.clamp_min(1) if criterion.reduction == "mean" else losses
