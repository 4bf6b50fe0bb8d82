"""The linear layer that produces a language model's logits, and forward passes that stop before it."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharpscape.core.batches import Batch
from sharpscape.core.host_reads import HostReadRecorder
from sharpscape.core.torch_internals import get_write_count, has_forward_hooks
from sharpscape.losses.model_calls import compute_output_and_target


class _LayerCall(NamedTuple):
    layer: nn.Linear
    output: Tensor
    values: Tensor  # a copy of `output`
    write_count: int
    host_read_count: int  # of the forward pass before this call


class _OutputLayerReached(BaseException):
    """Ends a forward pass. It is no `Exception`, so that a model's own handlers do not catch it."""


def find_output_layer(model: nn.Module, batch: Batch, class_count: int) -> nn.Linear | None:
    """Return the plain linear layer whose only call produces the logits, or None if they may be changed."""
    calls: list[_LayerCall] = []
    host_reads = HostReadRecorder()

    def record_call(layer: nn.Linear, inputs: Any, output: Tensor) -> None:
        if not output.is_inference():  # whose writes are not counted
            calls.append(
                _LayerCall(layer, output, output.clone(), get_write_count(output), len(host_reads.names))
            )

    with ExitStack() as stack:
        for module in model.modules():
            is_plain = (
                type(module) is nn.Linear and "forward" not in vars(module) and not has_forward_hooks(module)
            )
            if is_plain and module.out_features == class_count:
                stack.enter_context(module.register_forward_hook(record_call))
        with host_reads:
            logits = compute_output_and_target(model, batch)[0].movedim(1, -1)
    for call in calls:
        is_returned = call.output.is_set_to(logits) and sum(other.layer is call.layer for other in calls) == 1
        is_unchanged = get_write_count(call.output) == call.write_count and torch.equal(
            call.output, call.values
        )
        # A branch on a tensor's values may change the logits of other batches.
        if is_returned and is_unchanged and len(host_reads.names) == call.host_read_count:
            return call.layer
    return None


def compute_layer_input(model: nn.Module, batch: Batch, layer: nn.Linear) -> Tensor:
    """Run `model` until it calls `layer`, and return the input of that call.

    Raises:
        RuntimeError: The model did not call `layer`.
    """

    def stop_forward(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        raise _OutputLayerReached(*args, *kwargs.values())

    try:
        with layer.register_forward_pre_hook(stop_forward, with_kwargs=True):
            compute_output_and_target(model, batch)
    except _OutputLayerReached as stop:
        features: Tensor = stop.args[0]
        return features
    raise RuntimeError("the model computed its logits without the output layer that it used before")
