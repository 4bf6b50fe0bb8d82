"""Detection of a causal language model whose targets are its input tokens, without a shift."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from sharpscape.core.batches import Batch, map_tensors
from sharpscape.losses.model_calls import TARGET_KEYS, compute_output_and_target

# Change in a logit, relative to the largest, that rounding explains.
_CAUSALITY_TOLERANCE = 1e-4


def needs_token_shift(
    model: nn.Module, batch: Batch, logits: Tensor, target: Tensor, ignore_index: int
) -> bool:
    """Return whether the targets repeat the input tokens, and the model is causal in those tokens.

    The logits at each position of such a model depend on the target at that position, so its task must be
    the next token. `logits` has the shape (examples, classes, positions).
    """
    if target.ndim != 2 or target.is_floating_point() or logits.shape[::2] != target.shape:
        return False
    is_scored = (target >= 0) & (target != ignore_index)
    for token_ids in _iterate_inputs(batch):
        is_candidate = token_ids is not target and token_ids.shape == target.shape and is_scored.any()
        if is_candidate and not token_ids.is_floating_point() and (token_ids == target)[is_scored].all():
            return _is_causal(model, batch, token_ids, logits)
    return False


def reads_first_target(criterion: Callable[[Tensor, Tensor], Tensor], logits: Tensor, target: Tensor) -> bool:
    """Return whether the first position's target affects `criterion`. If not, it applies the shift itself."""
    losses = []
    for class_indices in (logits[..., 0].argmin(1), logits[..., 0].argmax(1)):
        changed_target = target.clone()
        changed_target[:, 0] = class_indices
        losses.append(criterion(logits, changed_target))
    return not torch.equal(*losses)


def _iterate_inputs(batch: Batch) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping):
        yield from _iterate_inputs([item for key, item in batch.items() if key not in TARGET_KEYS])
    elif isinstance(batch, tuple | list):
        for item in batch:
            yield from _iterate_inputs(item)


def _is_causal(model: nn.Module, batch: Batch, token_ids: Tensor, logits: Tensor) -> bool:
    """Return whether a token affects the logits at its position and at later ones, but no earlier ones.

    In a model that shifts its input, it does not affect the same position. In an autoencoder of single
    tokens, it does not affect later ones.
    """
    length = token_ids.shape[1]
    threshold = _CAUSALITY_TOLERANCE * logits.nan_to_num(0, 0, 0).abs().max()
    affects_same_position = False
    affects_later_positions = False
    # Both ends are tested, since padding may mask either.
    for position in {0, 1, length - 2, length - 1} & set(range(length)):
        changed_logits, _ = compute_output_and_target(model, _change_token(batch, token_ids, position))
        has_changed = (changed_logits - logits).nan_to_num(0).abs().amax((0, 1)) > threshold
        if has_changed[:position].any():
            return False
        affects_same_position |= bool(has_changed[position])
        affects_later_positions |= bool(has_changed[position + 1 :].any())
    return affects_same_position and affects_later_positions


def _change_token(batch: Batch, token_ids: Tensor, position: int) -> Batch:
    changed_ids = token_ids.clone()
    changed_ids[:, position] = torch.where(token_ids[:, position] > 0, token_ids[:, position] - 1, 1)
    return map_tensors(lambda tensor: changed_ids if tensor is token_ids else tensor, batch)
