"""Random crops, flips and mixup for batches of images, on their device.

Random numbers come from torch's CPU generator, so a seed gives the same augmentation on every device.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sharpscape.core.devices import copy_to_device
from sharpscape.tasks.mixup import apply_mixup


@dataclass(frozen=True)
class ImageAugmentation:
    """Applies the enabled augmentations to a batch of (images, labels). A value of 0 disables one."""

    class_count: int
    crop: float = 0.0  # the largest shift, as a fraction of the image's side
    flip: float = 0.0  # the probability of a horizontal flip
    mixup: float = 0.0  # α of the beta distribution

    def __call__(self, batch: list[Tensor]) -> list[Tensor]:
        images, labels = batch
        if self.crop or self.flip:
            images = crop_and_flip(images, round(self.crop * images.shape[-1]), self.flip)
        if self.mixup:
            return apply_mixup(images, labels, self.class_count, self.mixup)
        return [images, labels]

    def __repr__(self) -> str:
        # A stored format: this text is hashed into the identity of a training checkpoint.
        return f"ImageAugmentation({self.class_count}, {self.crop!r}, {self.flip!r}, {self.mixup!r})"


def crop_and_flip(images: Tensor, max_shift: int, flip_probability: float) -> Tensor:
    """Take a random crop of each square image padded by reflection. Two gathers replace a loop."""
    image_count, _, _, size = images.shape
    shifted = torch.arange(size) + torch.randint(-max_shift, max_shift + 1, (2, image_count, 1))
    reflected = size - 1 - (size - 1 - shifted.abs()).abs()
    is_flipped = torch.rand(image_count, 1) < flip_probability
    reflected[1] = torch.where(is_flipped, reflected[1].flip(1), reflected[1])
    rows, columns = copy_to_device(reflected, images.device)
    cropped = images.gather(2, rows[:, None, :, None].expand_as(images))
    return cropped.gather(3, columns[:, None, None, :].expand_as(images))
