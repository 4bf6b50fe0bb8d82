import itertools
from collections import Counter

import torch
import torch.nn.functional as F

from sharpscape.tasks.image.augmentation import crop_and_flip


def test_crop_and_flip_draws_every_padded_crop_uniformly(device):
    image = torch.rand(1, 3, 6, 6)
    padded = F.pad(image, [2] * 4, "reflect")[0]
    crops = [padded[:, top : top + 6, left : left + 6] for top, left in itertools.product(range(5), repeat=2)]
    candidates = torch.stack(crops + [crop.flip(2) for crop in crops])
    actual = crop_and_flip(image.expand(5000, -1, -1, -1).to(device), 2, 0.5).cpu()
    is_equal = (actual[:, None] == candidates).flatten(2).all(2)
    assert is_equal.any(1).all()
    counts = Counter(is_equal.int().argmax(1).tolist())
    assert len(counts) == 50
    assert 60 < min(counts.values()) <= max(counts.values()) < 140


def test_crop_and_flip_without_shift_only_mirrors():
    images = torch.rand(4, 3, 8, 8)
    assert torch.equal(crop_and_flip(images, 0, 1), images.flip(3))
