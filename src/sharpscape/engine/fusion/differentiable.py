"""Fusion for losses that are differentiated once or twice.

Batch norm is folded into the weights inside the graph, since its second derivative takes a few dozen passes
over the activations. A convolution's second derivative runs on the kernels of its first derivative, where
torch would use convolutions that have the whole image as their filter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharpscape.core import torch_internals
from sharpscape.engine.cpu.onednn import breaks_channels_last
from sharpscape.engine.fusion.mode import (
    ConvolutionCall,
    FusionMode,
    Kernel,
    append_add_and_relu,
    expand_to_pair,
)
from sharpscape.engine.fusion.tracer import FusionGroup


class _Geometry(NamedTuple):
    """The arguments of aten's convolution after the bias."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class FusedAutogradMode(FusionMode):
    """Serves one forward pass. It also replaces operators that have no correct second derivative.

    With an empty plan it does only that.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_internals.WEIGHT_NORM_OPERATOR:
            return torch_internals.compute_weight_norm(*args)
        if func is F.hardsigmoid:
            return F.relu6(args[0] + 3) / 6
        return super().__torch_function__(func, types, args, kwargs)

    def _build_kernel(self, func: Any, group: FusionGroup, call: ConvolutionCall) -> Kernel:
        _, weight, bias, stride, padding, dilation, groups = call
        if group.norm is not None:
            scale, bias = group.norm.fold_into_convolution(bias, weight.ndim)
            weight = weight * scale
        if isinstance(padding, str) or not call.input.ndim == weight.ndim == 4:
            return append_add_and_relu(
                group, lambda input: func(input, weight, bias, stride, padding, dilation, groups)
            )
        weight = weight.contiguous(memory_format=torch.channels_last)
        geometry = _Geometry(
            expand_to_pair(stride), expand_to_pair(padding), expand_to_pair(dilation), False, [0, 0], groups
        )
        if not breaks_channels_last(weight, geometry.stride) or any(geometry.padding):
            return append_add_and_relu(group, lambda input: _Convolution.apply(input, weight, bias, geometry))

        # A strided 1 × 1 convolution equals an unstrided one of the subsampled input.
        row_stride, column_stride = geometry.stride
        unstrided_geometry = geometry._replace(stride=[1, 1])

        def convolve_subsampled(input: Tensor) -> Tensor:
            return _Convolution.apply(
                input[..., ::row_stride, ::column_stride], weight, bias, unstrided_geometry
            )

        return append_add_and_relu(group, convolve_subsampled)


def _compute_gradients(
    grad_output: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, needs_grad: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input and of the weight, each None unless `needs_grad` asks for it."""
    needs_input_grad, needs_weight_grad = needs_grad
    grad_input, grad_weight, _ = torch_internals.convolution_backward(
        grad_output, input, weight, None, *geometry, [needs_input_grad, needs_weight_grad, False]
    )
    return grad_input if needs_input_grad else None, grad_weight if needs_weight_grad else None


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry = geometry
        return torch.convolution(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        gradients = _ConvolutionGradient.apply(
            grad_output, input, weight, ctx.geometry, ctx.needs_input_grad[:3]
        )
        return *gradients, None


class _ConvolutionGradient(torch.autograd.Function):
    """A convolution is bilinear, so the derivatives of its gradient use the same three kernels."""

    @staticmethod
    def forward(
        ctx: Any, grad_output: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, needs_grad: Any
    ) -> Any:
        ctx.save_for_backward(grad_output, input, weight)
        ctx.set_materialize_grads(False)
        ctx.geometry = geometry
        grad_input, grad_weight = _compute_gradients(grad_output, input, weight, geometry, needs_grad[:2])
        # On narrow layers, oneDNN takes longer for the bias's gradient than for the weight's.
        grad_bias = grad_output.sum((0, 2, 3)) if needs_grad[2] else None
        return grad_input, grad_weight, grad_bias

    @staticmethod
    def backward(
        ctx: Any,
        grad_grad_input: Tensor | None,
        grad_grad_weight: Tensor | None,
        grad_grad_bias: Tensor | None,
    ) -> Any:
        grad_output, input, weight = ctx.saved_tensors
        if grad_grad_weight is not None:
            grad_grad_output = torch.convolution(input, grad_grad_weight, grad_grad_bias, *ctx.geometry)
        elif grad_grad_bias is not None:
            grad_grad_output = grad_grad_bias.view(-1, 1, 1) + torch.zeros_like(grad_output)
        else:
            grad_grad_output = torch.zeros_like(grad_output)
        if grad_grad_input is not None:
            grad_grad_output += torch.convolution(grad_grad_input, weight, None, *ctx.geometry)
        needs_grad = (
            grad_grad_weight is not None and ctx.needs_input_grad[1],
            grad_grad_input is not None and ctx.needs_input_grad[2],
        )
        # Where a gradient is not needed, the saved tensor only supplies its shape.
        grad_input, grad_weight = _compute_gradients(
            grad_output,
            input if grad_grad_input is None else grad_grad_input,
            weight if grad_grad_weight is None else grad_grad_weight,
            ctx.geometry,
            needs_grad,
        )
        return grad_grad_output, grad_input, grad_weight, None, None
