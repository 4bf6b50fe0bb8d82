"""Fusion without gradients: each convolution runs channels last, with its batch norm folded into it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharpscape.engine.cpu import onednn, winograd
from sharpscape.engine.fusion.mode import (
    ConvolutionCall,
    FusionMode,
    Kernel,
    append_add_and_relu,
    expand_to_pair,
)
from sharpscape.engine.fusion.tracer import FusionGroup, FusionPlan

# By the number of axes of the weight.
_MEMORY_FORMATS = {3: torch.contiguous_format, 4: torch.channels_last, 5: torch.channels_last_3d}


class FusedInferenceMode(FusionMode):
    """Call `reset_kernels` before the first forward pass, and whenever the weights have changed."""

    def __init__(self, plan: FusionPlan, device: torch.device) -> None:
        super().__init__(plan, torch.float32)
        self._uses_onednn = onednn.is_device_supported(device)
        self._uses_onednn_linear = onednn.has_fast_linear(device)
        self._uses_winograd = winograd.is_device_supported(device)
        self._packs_weights = True
        self._folded_norms: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the weight
        # Buffers that every point reuses: faulting in new pages takes far longer than filling them.
        self._folded_weights: dict[int, Tensor] = {}
        self._winograd_weights: dict[int, Tensor] = {}

    def reset_kernels(self, dtype: torch.dtype, batch_count: int, keeps_norms: bool) -> None:
        """Discard what was computed from the weights. On a single batch, computing that is half the work.

        Args:
            dtype: The dtype in which the convolutions will run.
            batch_count: The number of batches until the next reset.
            keeps_norms: Whether all biases and batch norms are unchanged since the last reset.
        """
        self._kernels.clear()
        self._dtype = dtype
        self._packs_weights = batch_count > 1
        if not keeps_norms:
            self._folded_norms.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_reroute = func is F.linear and self._uses_onednn_linear and self._dtype == torch.float32
        if may_reroute and len(args) == 3 and onednn.should_use_for_linear(*args[:2]):
            return onednn.compute_linear(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def _build_kernel(self, func: Any, group: FusionGroup, call: ConvolutionCall) -> Kernel:
        weight, bias = self._fold_norm(group, call.weight, call.bias)
        can_use_onednn = self._uses_onednn and onednn.supports_convolution(call.input, weight)
        if not can_use_onednn or isinstance(call.padding, str):
            geometry = (call.stride, call.padding, call.dilation, call.groups)
            return append_add_and_relu(group, lambda input: func(input, weight, bias, *geometry))

        stride = expand_to_pair(call.stride)
        padding = expand_to_pair(call.padding)
        dilation = expand_to_pair(call.dilation)
        has_unit_geometry = stride == padding == dilation == [1, 1] and call.groups == 1
        can_use_winograd = self._uses_winograd and has_unit_geometry and weight.dtype == torch.float32
        if can_use_winograd and winograd.should_use_for_inference(call.input, weight):
            weight_id = id(call.weight)
            transformed_weight = winograd.transform_weight(weight, self._winograd_weights.get(weight_id))
            self._winograd_weights[weight_id] = transformed_weight
            return append_add_and_relu(
                group, lambda input: winograd.convolve(input, transformed_weight, bias)
            )
        return onednn.build_convolution(
            weight,
            bias,
            call.input.shape,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=call.groups,
            applies_relu="relu" in group.operations,
            packs_weight=self._packs_weights,
        )

    def _fold_norm(
        self, group: FusionGroup, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the convolution's weight and bias with the group's batch norm, in the kernels' dtype."""
        weight_id = id(weight)
        if weight_id not in self._folded_weights:
            self._folded_weights[weight_id] = torch.empty_like(
                weight, memory_format=_MEMORY_FORMATS[weight.ndim]
            )
        folded_weight = self._folded_weights[weight_id]
        if group.norm is None:
            folded_weight.copy_(weight)
        else:
            if weight_id not in self._folded_norms:
                self._folded_norms[weight_id] = group.norm.fold_into_convolution(bias, weight.ndim)
            scale, bias = self._folded_norms[weight_id]
            torch.mul(weight, scale, out=folded_weight)
        return folded_weight.to(self._dtype), None if bias is None else bias.to(self._dtype)
