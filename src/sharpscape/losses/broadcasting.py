"""Prevention of broadcasting between outputs and targets, as in (N, 1) minus (N,), which gives (N, N)."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.core.tensor_provenance import ProvenanceTracker

_ELEMENTWISE_CRITERIA = {
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
    nn.HuberLoss: F.huber_loss,
    nn.KLDivLoss: F.kl_div,
    nn.L1Loss: F.l1_loss,
    nn.MSELoss: F.mse_loss,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
}
# Functions that broadcast two operands and then reduce them, besides those whose names end in "_loss".
_REDUCING_FUNCTIONS = frozenset(
    {"dist", "pairwise_distance", "cosine_similarity"}
    | {function.__name__ for function in _ELEMENTWISE_CRITERIA.values()}
)


class BroadcastError(InputError):
    """A loss would broadcast the model's output against the target."""

    def __init__(self, output_shape: torch.Size, target_shape: torch.Size) -> None:
        super().__init__(output_shape, target_shape)
        self.output_shape = tuple(output_shape)
        self.target_shape = tuple(target_shape)

    def __str__(self) -> str:
        return (
            f"the loss would broadcast outputs of shape {self.output_shape} against targets of shape "
            f"{self.target_shape}; give them the same shape"
        )


def is_elementwise(criterion: Any) -> bool:
    """Return whether `criterion` is a torch loss that requires outputs and targets of the same shape."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    return type(criterion) in _ELEMENTWISE_CRITERIA or function in _ELEMENTWISE_CRITERIA.values()


def align_output(output: Tensor, target: Tensor) -> Tensor:
    """Reshape `output` to `target`. Raises BroadcastError unless they differ only in axes of size 1."""
    if output.shape == target.shape:
        return output
    if output.squeeze().shape != target.squeeze().shape:
        raise BroadcastError(output.shape, target.shape)
    return output.reshape(target.shape)


class BroadcastDetector(ProvenanceTracker):
    """Raises BroadcastError where a user's loss pairs each example's output with every example's target.

    An intended pairing, as in a contrastive loss, has outputs on both sides or targets on both sides, or
    operands with the same number of axes.
    """

    def __init__(self, output_sources: Iterable[Any], target_sources: Iterable[Any], example_count: int):
        super().__init__()
        self._example_count = example_count
        self.add_tag(output_sources, "output")
        self.add_tag(target_sources, "target")

    def observe_call(self, function_name: str, operands: list[Tensor], outputs: list[Tensor]) -> None:
        if len(operands) < 2 or self._example_count < 2:
            return
        output, target = sorted(operands[:2], key=lambda operand: "output" not in self.get_tags(operand))
        if "output" not in self.get_tags(output) or self.get_tags(target) != {"target"}:
            return
        higher_rank_shape, lower_rank_shape = sorted((output.shape, target.shape), key=len, reverse=True)
        if lower_rank_shape[:1] != (self._example_count,):
            return
        if higher_rank_shape != (self._example_count, 1, *lower_rank_shape[1:]):
            return
        is_reduced = function_name.endswith("_loss") or function_name in _REDUCING_FUNCTIONS
        if is_reduced or outputs[0].shape == (self._example_count, *lower_rank_shape):
            raise BroadcastError(output.shape, target.shape)
