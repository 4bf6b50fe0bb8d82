"""3 × 3 convolution by Winograd's F(4 × 4, 3 × 3) (Lavin and Gray 2016): a quarter of the multiplications.

Each 4 × 4 tile of the output is computed from a 6 × 6 tile of the input, as 36 elementwise products.
The transforms cost a few passes over memory, so the algorithm is faster only on wide layers. Its results
differ from those of direct convolution by about 2e-6 of their magnitude.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sharpscape.engine.cpu.allocator import MAX_REUSED_BLOCK_BYTES

# Channel counts (input, output) from which the algorithm is faster than direct convolution. Empirical.
_MIN_INFERENCE_CHANNELS = (128, 256)
_MIN_TRAINING_CHANNELS = (64, 128)

# Positions × input channels × output channels, for training. Empirical.
_MIN_TRAINING_WORK = 1e8

# With more channels or fewer positions, transforming the weights costs more than it saves. Empirical.
_MAX_CHANNEL_COUNT = 512
_MIN_POSITION_COUNT = 900

# Ratio of padded to actual positions. The padding to whole tiles is wasted work. Empirical.
_MAX_PADDING_RATIO = 1.15

# The finite interpolation points of the Toom-Cook matrices. The sixth point is ∞.
_INTERPOLATION_POINTS = torch.tensor([0.0, 1, -1, 2, -2], dtype=torch.float64)

# The product at the point (1, 1), which adds equally to every output of a tile.
_BIAS_PRODUCT_INDEX = 7


def _build_vandermonde(column_count: int) -> Tensor:
    infinity_row = torch.eye(column_count, dtype=torch.float64)[-1:]
    return torch.cat([torch.linalg.vander(_INTERPOLATION_POINTS, N=column_count), infinity_row])


def _build_2d_transform(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_INPUT_TRANSFORM = _build_2d_transform(torch.linalg.inv(_build_vandermonde(6)).T)
_WEIGHT_TRANSFORM = _build_2d_transform(_build_vandermonde(3))
_OUTPUT_TRANSFORM = _build_2d_transform(_build_vandermonde(4).T)


def is_device_supported(device: torch.device) -> bool:
    """Return True for AVX2 only. With AVX-512, direct convolution is faster than these matrix products."""
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx2")) and not capabilities.get("avx512_f")


def should_use_for_inference(input: Tensor, weight: Tensor) -> bool:
    """Return whether it is faster for a forward pass over the whole batch at once."""
    if not _is_eligible(input, weight, *_MIN_INFERENCE_CHANNELS):
        return False
    return compute_buffer_bytes(input, weight) < MAX_REUSED_BLOCK_BYTES


def should_use_for_training(input: Tensor, weight: Tensor) -> bool:
    """Return whether it is faster for a forward and a backward pass over a few examples at a time."""
    if not _is_eligible(input, weight, *_MIN_TRAINING_CHANNELS):
        return False
    return _count_padded_positions(input) * weight.shape[:2].numel() > _MIN_TRAINING_WORK


def compute_buffer_bytes(input: Tensor, weight: Tensor) -> int:
    """Return the size of the largest intermediate tensor: 36 float32 values for every 16 positions."""
    return 36 * 4 // 16 * _count_padded_positions(input) * max(weight.shape[:2])


def _is_eligible(input: Tensor, weight: Tensor, min_input_channels: int, min_output_channels: int) -> bool:
    output_channels, input_channels = weight.shape[:2]
    return (
        min_input_channels <= input_channels <= _MAX_CHANNEL_COUNT
        and min_output_channels <= output_channels <= _MAX_CHANNEL_COUNT
        and weight.shape[2:] == (3, 3)
        and _MIN_POSITION_COUNT <= _count_padded_positions(input) <= _MAX_PADDING_RATIO * input[:, 0].numel()
    )


def _count_padded_positions(input: Tensor) -> int:
    """Return the number of positions in the batch, once each image is padded to whole tiles."""
    batch_size, _, height, width = input.shape
    return batch_size * 16 * math.ceil(height / 4) * math.ceil(width / 4)


def transform_weight(weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Transform (output channels, input channels, 3, 3) to (36, output channels, input channels)."""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    flat_out = None if out is None else out.view(36, -1)
    return torch.mm(_WEIGHT_TRANSFORM, taps, out=flat_out).view(36, *weight.shape[:2])


def convolve(input: Tensor, transformed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve with stride 1 and padding 1. The result is channels last."""
    batch_size, channel_count, height, width = input.shape
    row_count = math.ceil(height / 4)
    column_count = math.ceil(width / 4)
    products = torch.bmm(_transform_input(input, channel_count), transformed_weight.mT)
    if bias is not None:
        products[_BIAS_PRODUCT_INDEX] += bias
    tiles = (_OUTPUT_TRANSFORM @ products.view(36, -1)).view(4, 4, batch_size, row_count, column_count, -1)
    output = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch_size, 4 * row_count, 4 * column_count, -1)
    return output[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def compute_weight_gradient(inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Tensor:
    """Return the weight's gradient, summed over the chunks of a batch."""
    output_channels = grad_outputs[0].shape[1]
    input_channels = inputs[0].shape[1]
    transformed_gradient = inputs[0].new_zeros(36, output_channels, input_channels)
    for input, grad_output in zip(inputs, grad_outputs, strict=True):
        transformed_gradient.baddbmm_(
            (_OUTPUT_TRANSFORM.T @ _extract_tiles(grad_output, margin=0)).view(36, -1, output_channels).mT,
            _transform_input(input, input_channels),
        )
    gradient = _WEIGHT_TRANSFORM.T @ transformed_gradient.view(36, -1)
    return gradient.view(3, 3, output_channels, input_channels).permute(2, 3, 0, 1)


def _transform_input(input: Tensor, channel_count: int) -> Tensor:
    """Return (36, tiles, channels)."""
    return (_INPUT_TRANSFORM @ _extract_tiles(input, margin=1)).view(36, -1, channel_count)


def _extract_tiles(images: Tensor, margin: int) -> Tensor:
    """Return a column for each channel of each 4 × 4 tile, with `margin` positions around the tile."""
    tile_size = 4 + 2 * margin
    height, width = images.shape[2:]
    padding = (0, 0, margin, -width % 4 + margin, margin, -height % 4 + margin)
    tiles = F.pad(images.permute(0, 2, 3, 1), padding).unfold(1, tile_size, 4).unfold(2, tile_size, 4)
    return tiles.permute(4, 5, 0, 1, 2, 3).reshape(tile_size * tile_size, -1)
