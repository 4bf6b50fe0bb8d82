"""The user's loss, and the interface that computes it for each example.

The loss of a set of examples is Σ sums / Σ weights. Class weights, `ignore_index` and per-token losses
all need that ratio: the mean of `reduction="none"` is wrong for them.

`inference.infer_loss_adapter` selects the `LossAdapter` for a `LossSpec`. The adapter for `batch_loss`
is defined here, and those for a criterion in `criteria`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sharpscape.core.batches import Batch, iterate_leaves
from sharpscape.core.errors import InputError
from sharpscape.losses.options import BatchNormMode, LogitNormalization

Criterion = Callable[[Any, Any], Tensor]
BatchLoss = Callable[[nn.Module, Batch], Tensor | tuple[Tensor, Tensor]]
Likelihood = Literal["categorical", "bernoulli", "gaussian"]


@dataclass(frozen=True)
class LossSpec:
    """The loss arguments of a public function, before the model has been run.

    Attributes:
        loss: A function of output and target. Without it and `batch_loss`, the loss is the `.loss` that
            the model returns, or else cross-entropy.
        batch_loss: A function of model and batch. It returns losses, or their sums and weights.
        normalize_logits: Whether to divide each example's logits by their standard deviation, or for "l2"
            by their norm after centering.
        batch_norm: The statistics that batch-norm layers use: their running ones, or each batch's.

    Raises:
        InputError: Both functions are given, or one is not callable.
    """

    loss: Criterion | None = None
    batch_loss: BatchLoss | None = None
    normalize_logits: LogitNormalization = False
    batch_norm: BatchNormMode = "running"

    def __post_init__(self) -> None:
        if self.loss is not None and self.batch_loss is not None:
            raise InputError("give either loss or batch_loss, not both")
        if isinstance(self.loss, type) or not (self.loss is None or callable(self.loss)):
            raise InputError(
                "loss must be a criterion such as nn.CrossEntropyLoss(), with the parentheses, "
                f"got {self.loss!r}"
            )
        if not (self.batch_loss is None or callable(self.batch_loss)):
            raise InputError(f"batch_loss must be a function of model and batch, got {self.batch_loss!r}")


class BatchLosses(NamedTuple):
    """Summed losses, their weights, and the correctly classified part of each weight (NaN if undefined)."""

    sums: Tensor
    weights: Tensor
    correct: Tensor

    @classmethod
    def from_sums(cls, sums: Tensor, weights: Tensor) -> BatchLosses:
        """Create the losses of a task that has no accuracy."""
        return cls(sums, weights, torch.full_like(sums, math.nan))

    @classmethod
    def from_unreduced(cls, losses: Tensor) -> BatchLosses:
        """Sum `losses` over all axes but the first. Each element has the weight 1."""
        sums = sum_per_example(to_full_precision(losses))
        return cls.from_sums(sums, torch.full_like(sums, losses[0].numel()))


@dataclass(frozen=True, kw_only=True)
class LossAdapter(ABC):
    """Runs a model on a batch and computes each example's loss.

    One batch cannot show whether the examples' losses add up to the loss of their batch. The engine tests
    that on several batches, and corrects `is_whole_batch` and `is_summed` with `dataclasses.replace`.

    Attributes:
        is_whole_batch: Whether only the user's value for a whole batch is known to be correct. It is
            then divided equally among the examples.
        is_summed: Whether the user's value for a batch is a sum over its examples, and not a mean.
        chance_loss: The cross-entropy of a uniform prediction, or None for another loss.
        infers_token_shift: Whether next-token prediction was inferred from the data, and not from the
            loss that the model returns.
    """

    is_whole_batch: bool = False
    is_summed: bool = False
    chance_loss: float | None = None
    infers_token_shift: bool = False

    @property
    @abstractmethod
    def returns_scalar(self) -> bool:
        """Whether the user's function returns only one number for a batch."""

    @property
    def needs_single_examples(self) -> bool:
        """Whether an example's loss requires a forward pass of that example alone."""
        return False

    @property
    def is_custom(self) -> bool:
        """Whether the loss is a user-defined function, which may couple or weight the examples."""
        return True

    @property
    def may_hide_weights(self) -> bool:
        """Whether the value for a batch may differ from the mean of its examples' losses."""
        return self.returns_scalar

    @property
    def likelihood(self) -> Likelihood | None:
        """The distribution whose negative log-likelihood the loss is, or None if that is unknown."""
        return None

    @property
    def chunk_width(self) -> int | None:
        """The width of the matrices that `compute_losses` processes in chunks of a fixed size, if any."""
        return None

    def compute_losses(self, model: nn.Module, batch: Batch, example_count: int) -> BatchLosses:
        """Return tensors with one entry for each example."""
        if not self.is_whole_batch:
            return self._compute_example_losses(model, batch)
        totals = self._compute_scalar_totals(model, batch, example_count)
        return BatchLosses(*((total / example_count).expand(example_count) for total in totals))

    def compute_batch_totals(self, model: nn.Module, batch: Batch) -> BatchLosses:
        """Return scalars that are summed over the batch, as training needs them."""
        if self.returns_scalar or self.is_whole_batch:
            return self._compute_scalar_totals(model, batch, count_batch_examples(batch))
        sums, weights, correct = self._compute_example_losses(model, batch)
        return BatchLosses(sums.sum(), weights.sum(), correct.sum())

    @abstractmethod
    def compute_batch_value(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """Return what the user's function gives for a whole batch: one number, or a sum and a weight."""

    def require_known_labels(self, weights: ArrayLike) -> None:
        """Raise InputError if `weights`, copied to the host, show a label that is out of range."""
        return

    @abstractmethod
    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses: ...

    def _compute_scalar_totals(self, model: nn.Module, batch: Batch, example_count: int) -> BatchLosses:
        value = self.compute_batch_value(model, batch)
        if isinstance(value, Tensor):
            total = to_full_precision(value) * (1 if self.is_summed else example_count)
            return BatchLosses.from_sums(total, torch.full_like(total, example_count))
        total = to_full_precision(value[0])
        return BatchLosses.from_sums(total, torch.as_tensor(value[1]).to(total))


@dataclass(frozen=True, kw_only=True)
class BatchFunctionAdapter(LossAdapter):
    """For a function of model and batch: the user's `batch_loss`, or the `.loss` that the model returns."""

    function: BatchLoss
    has_scalar_output: bool
    couples_examples: bool = False  # known in advance, so that a small term is not mistaken for rounding

    @property
    def may_hide_weights(self) -> bool:
        return self.has_scalar_output and not self.couples_examples

    @property
    def returns_scalar(self) -> bool:
        return self.has_scalar_output

    @property
    def needs_single_examples(self) -> bool:
        return self.has_scalar_output and not self.is_whole_batch

    def compute_batch_value(self, model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        return self.function(model, batch)

    def _compute_example_losses(self, model: nn.Module, batch: Batch) -> BatchLosses:
        value = self.function(model, batch)
        if isinstance(value, Tensor):
            return BatchLosses.from_unreduced(torch.atleast_1d(value))
        parts = (torch.atleast_1d(torch.as_tensor(part)) for part in value)
        sums, weights = (sum_per_example(to_full_precision(part)) for part in parts)
        return BatchLosses.from_sums(sums, weights.to(sums))


def to_full_precision(values: Tensor) -> Tensor:
    """Convert a 16-bit floating-point tensor to float32, and return any other unchanged."""
    return values.float() if values.dtype in (torch.bfloat16, torch.float16) else values


def sum_per_example(values: Tensor) -> Tensor:
    """Sum over all axes but the first."""
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def count_batch_examples(batch: Batch) -> int:
    for leaf in iterate_leaves(batch):
        if isinstance(leaf, Tensor) and leaf.ndim:
            return len(leaf)
    return 1
