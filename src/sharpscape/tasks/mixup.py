"""Mixup, for any classifier. Random numbers come from torch's CPU generator, the same for every device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Beta

from sharpscape.core.devices import copy_to_device


def apply_mixup(inputs: Tensor, labels: Tensor, class_count: int, alpha: float) -> list[Tensor]:
    """Interpolate each example and its one-hot target toward another example (Zhang et al. 2018)."""
    weights = copy_to_device(sample_beta(alpha, len(inputs)), inputs.device, inputs.dtype)
    permutation = copy_to_device(torch.randperm(len(inputs)), inputs.device)
    return [
        tensor.lerp(tensor[permutation], weights.view(-1, *[1] * (tensor.ndim - 1)))
        for tensor in (inputs, F.one_hot(labels, class_count).to(inputs))
    ]


def sample_beta(alpha: float, sample_count: int) -> Tensor:
    return Beta(*torch.tensor([alpha, alpha], dtype=torch.float64)).sample((sample_count,)).float()
