"""Every call to `torch.ops.mkldnn`, and the processors on which each is used.

These undocumented operators are those that `torch.compile` emits on x86. If one raises a RuntimeError or
gives a wrong result, fusion is disabled.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Multiplications of a linear layer above which oneDNN's operator repays its overhead. Empirical.
_MIN_LINEAR_MULTIPLICATIONS = 1 << 24

# Input channels below which the bug of `breaks_channels_last` occurs.
_MIN_SAFE_CHANNEL_COUNT = 16


def is_device_supported(device: torch.device) -> bool:
    has_avx2 = bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


def has_fast_linear(device: torch.device) -> bool:
    """With AMD's AVX-512, oneDNN multiplies matrices twice as fast as MKL. With its AVX2 it is slower."""
    capabilities = torch.cpu.get_capabilities()
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_device_supported(device) and is_amd and bool(capabilities.get("avx512_f"))


def should_use_for_linear(input: Tensor, weight: Tensor) -> bool:
    if not input.dtype == weight.dtype == torch.float32 or min(input.ndim, weight.ndim) < 2:
        return False
    return input.numel() * len(weight) > _MIN_LINEAR_MULTIPLICATIONS


def compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def supports_convolution(input: Tensor, weight: Tensor) -> bool:
    return input.ndim == weight.ndim == 4 and weight.dtype != torch.float64


def build_convolution(
    weight: Tensor,
    bias: Tensor | None,
    input_shape: torch.Size,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    applies_relu: bool,
    packs_weight: bool,
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Return a function of an input and an optional residual: a 2-D convolution, the addition and a ReLU.

    It adds and clamps while the result is still in registers, and `packs_weight` reorders the weight once
    instead of for every batch. Together they save about 15%.
    """
    geometry = (padding, stride, dilation, groups)
    if packs_weight:
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
    operator = torch.ops.mkldnn._convolution_pointwise
    activation = "relu" if applies_relu else "none"

    def convolve(input: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None:
            return operator.default(input, weight, bias, *geometry, activation, [], "")
        return operator.binary(input, residual, weight, bias, *geometry, "add", 1.0, activation, [], "")

    return convolve


def breaks_channels_last(weight: Tensor, stride: Sequence[int]) -> bool:
    """oneDNN writes past its buffer when it differentiates a strided 1 × 1 convolution of few channels.

    See github.com/uxlfoundation/oneDNN/issues/6035.
    """
    return weight.shape[1] < _MIN_SAFE_CHANNEL_COUNT and weight.shape[2:].numel() == 1 and max(stride) > 1
