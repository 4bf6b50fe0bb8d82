"""Data augmentation for batches of features: microphones, Freq-MixStyle, SpecAugment and mixup.

Random numbers come from torch's CPU generator, so a seed gives the same augmentation on every device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sharpscape.core.devices import copy_to_device
from sharpscape.tasks.audio.microphones import MicrophoneAugmentation
from sharpscape.tasks.mixup import apply_mixup, sample_beta

_MASKS_PER_AXIS = 2  # of SpecAugment; empirical
_MIXSTYLE_ALPHA = 0.3  # α of the beta distribution, as in Schmid et al. (2022)
_VARIANCE_EPSILON = 1e-6  # dB²; avoids a division by zero in a constant band


@dataclass(frozen=True)
class Augmentation:
    """Applies the enabled augmentations to a batch of (inputs, labels). A value of 0 disables one."""

    class_count: int
    mixstyle: float = 0.0  # the probability that Freq-MixStyle changes a clip
    spec_augment: float = 0.0  # the maximum mask width, as a fraction of its axis
    mixup: float = 0.0  # α of the beta distribution
    microphones: MicrophoneAugmentation | None = None

    def __call__(self, batch: list[Tensor]) -> list[Tensor]:
        inputs, targets = batch
        if self.microphones:
            inputs = self.microphones(inputs)
        if self.mixstyle:
            inputs = apply_freq_mixstyle(inputs, self.mixstyle)
        if self.spec_augment:
            inputs = apply_spec_augment(inputs, self.spec_augment)
        if self.mixup:
            return apply_mixup(inputs, targets, self.class_count, self.mixup)
        return [inputs, targets]

    def __repr__(self) -> str:
        # A stored format: this text is hashed into the identity of a training checkpoint.
        suffix = f", microphones={self.microphones.probability!r}" if self.microphones else ""
        return (
            f"Augmentation(classes={self.class_count!r}, mixstyle={self.mixstyle!r}, "
            f"spec_augment={self.spec_augment!r}, mixup={self.mixup!r}{suffix})"
        )


def apply_freq_mixstyle(inputs: Tensor, probability: float) -> Tensor:
    """Interpolate each band's mean and standard deviation over time toward those of another clip."""
    clip_count = len(inputs)
    weights = sample_beta(_MIXSTYLE_ALPHA, clip_count) * (torch.rand(clip_count) < probability)
    weights = copy_to_device(weights, inputs.device, inputs.dtype).view(-1, 1, 1, 1)
    variance, mean = torch.var_mean(inputs, 2, correction=0, keepdim=True)
    std = (variance + _VARIANCE_EPSILON).sqrt()
    permutation = copy_to_device(torch.randperm(clip_count), inputs.device)
    mixed_std = std.lerp(std[permutation], weights)
    mixed_mean = mean.lerp(mean[permutation], weights)
    return (inputs - mean) / std * mixed_std + mixed_mean


def apply_spec_augment(inputs: Tensor, max_width_fraction: float) -> Tensor:
    """Replace random ranges of frames and of bands by the clip's mean (Park et al. 2019)."""

    def sample_mask(axis_size: int) -> Tensor:
        widths = torch.randint(round(max_width_fraction * axis_size) + 1, (len(inputs), _MASKS_PER_AXIS, 1))
        offsets = torch.arange(axis_size) - (torch.rand(widths.shape) * (axis_size - widths + 1)).long()
        return copy_to_device(((offsets >= 0) & (offsets < widths)).any(1), inputs.device)

    frame_mask = sample_mask(inputs.shape[2])[:, None, :, None]
    band_mask = sample_mask(inputs.shape[3])[:, None, None, :]
    return torch.where(frame_mask | band_mask, inputs.mean((1, 2, 3), keepdim=True), inputs)
