"""Training of wide 3 × 3 convolutions by Winograd's algorithm, on the CPUs where that takes half the time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from sharpscape.core import torch_internals
from sharpscape.engine.cpu import winograd

_REQUIRED_ATTRIBUTES = {
    "kernel_size": (3, 3),
    "stride": (1, 1),
    "padding": (1, 1),
    "dilation": (1, 1),
    "groups": 1,
    "padding_mode": "zeros",
}

# Stride, padding, dilation, transposed, output padding and groups, as aten's convolution takes them.
_ATEN_GEOMETRY = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)

# Bytes of a chunk's tiles. They should stay in cache, unless the weights are costly to reread. Empirical.
_MIN_CHUNK_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 16 << 20
_CHUNK_BYTES_PER_WEIGHT_BYTE = 4


def find_eligible_convolutions(model: nn.Module, device: torch.device) -> list[nn.Conv2d]:
    """Return the unmodified 3 × 3 convolutions of `model`, if the algorithm can be faster on `device`."""
    if not winograd.is_device_supported(device):
        return []
    return [
        layer
        for layer in model.modules()
        if type(layer) is nn.Conv2d and "forward" not in vars(layer)
        if all(getattr(layer, name) == value for name, value in _REQUIRED_ATTRIBUTES.items())
    ]


@contextmanager
def use_winograd(layers: Sequence[nn.Conv2d]) -> Iterator[None]:
    """Make each layer use the algorithm on the inputs for which it is faster. Hooks run as usual."""
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(_run_layer, layer)
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _run_layer(layer: nn.Conv2d, input: Tensor) -> Tensor:
    if _is_call_supported(input, layer.weight) and winograd.should_use_for_training(input, layer.weight):
        return _WinogradConvolution.apply(input, layer.weight, layer.bias)
    return nn.Conv2d.forward(layer, input)


def _is_call_supported(input: Tensor, weight: Tensor) -> bool:
    """Require float32, none of torch's transforms, and a layout for which torch returns channels last too."""
    if torch.compiler.is_compiling() or torch_internals.is_function_transform_active():
        return False
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and input.ndim == 4 and weight.stride(1) == 1 and unpack_dual(input).tangent is None


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _convolve_in_chunks(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        # The loss may itself take gradients: to differentiate them again, or several at once.
        if torch.is_grad_enabled() or torch_internals.is_batched_gradient(grad_output):
            return torch_internals.convolution_backward(
                grad_output, input, weight, [len(weight)], *_ATEN_GEOMETRY, ctx.needs_input_grad
            )
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        if needs_input_grad:
            grad_input = _convolve_in_chunks(grad_output, weight.flip(2, 3).transpose(0, 1), None)
        if needs_weight_grad:
            chunk_size = _compute_chunk_size(input, weight)
            grad_weight = winograd.compute_weight_gradient(
                input.split(chunk_size), grad_output.split(chunk_size)
            )
        if needs_bias_grad:
            grad_bias = grad_output.sum((0, 2, 3))
        return grad_input, grad_weight, grad_bias


def _convolve_in_chunks(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    transformed_weight = winograd.transform_weight(weight)
    chunk_size = _compute_chunk_size(input, weight)
    output_shape = (len(input), len(weight), *input.shape[2:])
    output = torch.empty(output_shape, dtype=input.dtype, memory_format=torch.channels_last)
    for input_chunk, output_chunk in zip(input.split(chunk_size), output.split(chunk_size), strict=True):
        output_chunk.copy_(winograd.convolve(input_chunk, transformed_weight, bias))
    return output


def _compute_chunk_size(input: Tensor, weight: Tensor) -> int:
    """Return the number of examples that are convolved at once."""
    chunk_bytes = min(max(_CHUNK_BYTES_PER_WEIGHT_BYTE * weight.nbytes, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    return max(1, chunk_bytes // winograd.compute_buffer_bytes(input[:1], weight))
