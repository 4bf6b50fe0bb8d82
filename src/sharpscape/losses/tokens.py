"""The loss adapter for a class at each position of a sequence, as in a language model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.batches import Batch
from sharpscape.losses.adapters import BatchLosses
from sharpscape.losses.criteria import ClassificationAdapter
from sharpscape.losses.model_calls import compute_output_and_target, get_target
from sharpscape.losses.output_layer import compute_layer_input

# Logits in one chunk. A CPU is faster on smaller ones, and a GPU needs fewer kernel launches. Empirical.
_CPU_CHUNK_LOGIT_COUNT = 1 << 23
_GPU_CHUNK_LOGIT_COUNT = 1 << 26


@dataclass(frozen=True, kw_only=True)
class TokenClassificationAdapter(ClassificationAdapter):
    """Computes the loss with the classes on the last axis, on a bounded number of tokens at a time.

    Attributes:
        output_layer: The layer that produces the logits. `compute_losses` applies it to each chunk, so the
            logits of a whole batch never exist. Training runs the whole forward pass, for its hooks.
    """

    output_layer: nn.Linear | None

    @property
    def chunk_width(self) -> int:
        return self.class_count

    def compute_losses(self, model: nn.Module, batch: Batch, example_count: int) -> BatchLosses:
        target = get_target(batch)
        if self.output_layer is None or self.is_whole_batch or target.is_floating_point():
            return super().compute_losses(model, batch, example_count)
        features = compute_layer_input(model, batch, self.output_layer)
        return self._score_tokens(features, target, self.output_layer)

    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses:
        output, target = compute_output_and_target(model, batch)
        if target.is_floating_point():
            return self._apply_criterion(*self.transform(output, target))
        return self._score_tokens(output.movedim(1, -1), target, lambda logits: logits)

    def _score_tokens(
        self, features: Tensor, target: Tensor, compute_logits: Callable[[Tensor], Tensor]
    ) -> BatchLosses:
        """`features` has the shape (examples, positions, width), and `target` its first two axes."""
        target = target.long()
        if self.transform.shifts_tokens:  # the targets are shifted, since a slice of the logits needs a copy
            target = F.pad(target[:, 1:], (0, 1), value=self.criterion.ignore_index)
        transform = replace(self.transform, shifts_tokens=False)
        logit_count = _CPU_CHUNK_LOGIT_COUNT if features.is_cpu else _GPU_CHUNK_LOGIT_COUNT
        token_count = max(logit_count // self.class_count, 1)
        chunks = zip(
            features.flatten(0, 1).split(token_count), target.flatten().split(token_count), strict=True
        )
        chunk_losses = [
            self._apply_criterion(*transform(compute_logits(rows), labels)) for rows, labels in chunks
        ]
        return BatchLosses(
            *(torch.cat(parts).view(target.shape).sum(1) for parts in zip(*chunk_losses, strict=True))
        )
