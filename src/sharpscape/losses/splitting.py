"""The loss of each example, from a training step that returns only their mean."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sharpscape.core.batches import Batch
from sharpscape.core.torch_internals import get_write_count
from sharpscape.losses.adapters import count_batch_examples
from sharpscape.losses.broadcasting import is_elementwise

_CLASSIFICATION_FUNCTIONS = (F.cross_entropy, F.nll_loss)


class _CriterionCall(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    write_count: int  # of `result`, which the step may modify in place


class _CriterionRecorder(TorchFunctionMode):
    """Keeps the last call of a torch criterion that takes a mean over its elements."""

    def __init__(self) -> None:
        super().__init__()
        self.call: _CriterionCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_criterion = func in _CLASSIFICATION_FUNCTIONS or is_elementwise(func)
        # The mean of a weighted elementwise loss has another denominator in each function.
        is_weighted = func not in _CLASSIFICATION_FUNCTIONS and kwargs.get("weight") is not None
        if is_criterion and not is_weighted and kwargs.get("reduction") == "mean":
            self.call = _CriterionCall(func, args, kwargs, result, get_write_count(result))
        return result


def split_step_loss(
    compute_loss: Callable[[nn.Module, Batch], Tensor], model: nn.Module, batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return each example's loss sum and weight. With its first argument bound, this is a `batch_loss`.

    The sums are exact if `compute_loss` returns the result of one torch criterion. Otherwise the examples get
    equal shares, from which the engine concludes that the loss needs fixed batches.
    """
    example_count = count_batch_examples(batch)
    with _CriterionRecorder() as recorder:
        loss = compute_loss(model, batch)
    call = recorder.call
    if call is None or call.result is not loss or get_write_count(loss) != call.write_count:
        shares = loss.mean().expand(example_count)
        return shares, torch.ones_like(shares)
    losses = call.function(*call.args, **call.kwargs | {"reduction": "none"})
    weights = _compute_weights(call, losses)
    if losses.ndim and len(losses) % example_count == 0:  # the rows may be the tokens of all examples
        return losses.reshape(example_count, -1), weights.reshape(example_count, -1)
    return (losses.sum() / example_count).expand(example_count), (weights.sum() / example_count).expand(
        example_count
    )


def _compute_weights(call: _CriterionCall, losses: Tensor) -> Tensor:
    """Return each element's term in the denominator of the mean."""
    target = call.args[1]
    if call.function not in _CLASSIFICATION_FUNCTIONS or target.is_floating_point():
        return torch.ones_like(losses)
    is_counted = target != call.kwargs["ignore_index"]
    class_weights = call.kwargs["weight"]
    return is_counted.to(losses.dtype) * (1 if class_weights is None else class_weights[target * is_counted])
