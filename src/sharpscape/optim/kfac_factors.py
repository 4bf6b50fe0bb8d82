"""The Kronecker factors of a linear or convolutional layer's Fisher matrix.

A layer is a matrix that is applied to many rows: one for each example, and for each position in a sequence
or an image. A is the factor of its inputs, and G that of the gradients at its outputs. Both have a leading
axis for a convolution's groups.
"""

import math
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharpscape.core.devices import copy_to_device
from sharpscape.core.errors import InputError

_Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
Layer = nn.Linear | _Convolution
Likelihood = Literal["categorical", "bernoulli", "gaussian"]

_MAX_FACTOR_WIDTH = 8192  # rows and columns; such a factor takes 256 MiB

# Rows from which a factor is estimated. A batch of spectrograms has a million, which cost 100 times as much.
_MAX_ROW_COUNT = 8192

# Fraction of a factor's mean diagonal. Rounding to float32 leaves negative eigenvalues of about this size.
_MIN_RELATIVE_DAMPING = 1e-6


class DampedInverses(NamedTuple):
    inverse_a: Tensor
    inverse_g: Tensor
    is_positive_definite: bool  # False if a Cholesky factorization failed, and LU was used instead


def has_factors(module: nn.Module) -> bool:
    """Return whether `module` is a trainable layer that K-FAC preconditions."""
    if not isinstance(module, Layer) or not isinstance(module.weight, nn.Parameter):
        return False
    input_width = module.weight[0].numel()
    output_width = len(module.weight) // getattr(module, "groups", 1)
    return module.weight.requires_grad and max(input_width, output_width) <= _MAX_FACTOR_WIDTH


def compute_input_factor(layer: Layer, input: Tensor, has_bias: bool, generator: torch.Generator) -> Tensor:
    """Return A, the mean of a aᵀ over rows. With `has_bias`, a 1 is appended to each a."""
    if isinstance(layer, nn.Linear):
        patches = input.reshape(-1, input.shape[-1])
        row_axis_count = 1
    else:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        batched_input = input if input.ndim == layer.weight.ndim else input[None]
        patches = F.pad(batched_input, _compute_padding(layer), mode)
        geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, 2):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        row_axis_count = layer.weight.ndim - 1
        patches = patches.movedim(1, row_axis_count)  # (batch, *positions, channels, *kernel), still a view
    rows = _sample_rows(layer, patches, row_axis_count, generator)
    if has_bias:
        rows = F.pad(rows, (0, 1), value=1.0)
    return rows.mT @ rows / rows.shape[1]


def compute_output_factor(layer: Layer, gradient: Tensor, generator: torch.Generator) -> Tensor:
    """Return G, the sum of g gᵀ over rows."""
    if not isinstance(layer, nn.Linear):
        gradient = gradient.movedim(1 - layer.weight.ndim, -1)  # channels last
    gradient = torch.atleast_2d(gradient)
    rows = _sample_rows(layer, gradient, gradient.ndim - 1, generator)
    return rows.mT @ rows * (gradient.shape[:-1].numel() / rows.shape[1])


def find_logits(output: Any) -> tuple[Tensor, int]:
    """Return the logits in a model's output, and the axis of their classes."""
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    class_axis = -1
    if logits is None:
        logits = output[0] if isinstance(output, tuple) else output
        class_axis = 1
    if not isinstance(logits, Tensor) or not logits.ndim:
        raise InputError(
            "K-FAC needs the model to return its logits: alone, first in a tuple, or as `logits`"
        )
    return logits, class_axis


def sample_logit_gradient(
    logits: Tensor, class_axis: int, likelihood: Likelihood, generator: torch.Generator
) -> Tensor:
    """Return the loss's gradient in `logits`, for labels that are sampled from the model's distribution.

    It is scaled so that its covariance is the Hessian of the mean loss in `logits`.
    """
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    move_to_logits = partial(copy_to_device, device=logits.device, dtype=logits.dtype)
    if likelihood == "gaussian":  # the mean squared error
        noise = move_to_logits(torch.randn(logits.shape, generator=generator))
        return noise * math.sqrt(2 / logits.numel())
    if likelihood == "bernoulli":
        probabilities = logits.sigmoid()
        labels = move_to_logits(torch.rand(logits.shape, generator=generator)) < probabilities
        return (probabilities - labels.to(logits)) / math.sqrt(logits.numel())
    if logits.ndim < 2 or logits.shape[class_axis] < 2:
        raise InputError(
            f"K-FAC finds no classes along axis {class_axis} of an output of shape {tuple(logits.shape)}; "
            "for one output, set likelihood to 'bernoulli' or 'gaussian'"
        )
    probabilities = logits.softmax(class_axis).movedim(class_axis, -1)
    class_count = probabilities.shape[-1]
    uniform = move_to_logits(torch.rand((*probabilities.shape[:-1], 1), generator=generator))
    labels = (probabilities.cumsum(-1) < uniform).sum(-1).clamp_max(class_count - 1)
    gradient = (probabilities - F.one_hot(labels, class_count)).movedim(-1, class_axis)
    return gradient / math.sqrt(labels.numel())


def compute_damped_inverses(input_factor: Tensor, output_factor: Tensor, damping: float) -> DampedInverses:
    """Invert A and G in float64. `damping` is split by the root of the ratio of their mean diagonals."""
    device = "cpu" if input_factor.device.type == "mps" else input_factor.device  # MPS has no float64
    a = input_factor.to(device).double().clone()
    g = output_factor.to(device).double().clone()
    a_scale = a.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    g_scale = g.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    pi = torch.where(a_scale * g_scale > 0, a_scale / g_scale, 1).sqrt()

    inverses = []
    is_positive_definite = True
    for factor, scale, multiplier in ((a, a_scale, pi), (g, g_scale, 1 / pi)):
        factor_damping = (math.sqrt(damping) * multiplier).maximum(_MIN_RELATIVE_DAMPING * scale)
        factor.diagonal(dim1=1, dim2=2).add_(factor_damping)
        cholesky_factor, error_codes = torch.linalg.cholesky_ex(factor)
        if error_codes.any():
            is_positive_definite = False
            inverse = torch.linalg.inv_ex(factor).inverse
        else:
            inverse = torch.cholesky_inverse(cholesky_factor)
        inverses.append(inverse.to(input_factor).contiguous())
    return DampedInverses(inverses[0], inverses[1], is_positive_definite)


def _compute_padding(layer: _Convolution) -> list[int]:
    """Return the layer's padding as `F.pad` takes it: before and after each axis, from the last axis."""
    padding = []
    for axis in reversed(range(len(layer.kernel_size))):
        if isinstance(layer.padding, str):
            total = layer.dilation[axis] * (layer.kernel_size[axis] - 1) if layer.padding == "same" else 0
        else:
            total = 2 * layer.padding[axis]
        padding += [total // 2, total - total // 2]
    return padding


def _sample_rows(layer: Layer, values: Tensor, row_axis_count: int, generator: torch.Generator) -> Tensor:
    """Return all rows or a sample, as (groups, rows, width). The leading axes of `values` index the rows."""
    row_shape = values.shape[:row_axis_count]
    row_count = row_shape.numel()
    if row_count > _MAX_ROW_COUNT:
        indices = torch.randint(row_count, (_MAX_ROW_COUNT,), generator=generator)
        coordinates = copy_to_device(torch.stack(torch.unravel_index(indices, row_shape)), values.device)
        values = values[tuple(coordinates)]
        row_count = _MAX_ROW_COUNT
    return values.reshape(row_count, getattr(layer, "groups", 1), -1).transpose(0, 1).to(layer.weight.dtype)
