import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sharpscape.tasks.image.cache import _compute_thumbnails, analyze_images, load_images
from tests.reference.images import generate_image, write_image


@pytest.mark.parametrize("size", [8, 24, 32, 75])
def test_compute_thumbnails_matches_adaptive_pooling(size):
    images = np.random.default_rng(0).integers(0, 256, (2, 3, size, size), np.uint8)
    expected = F.adaptive_avg_pool2d(torch.from_numpy(images).double().sum(1), 16)
    np.testing.assert_allclose(_compute_thumbnails(images), expected, rtol=1e-6)


@pytest.mark.parametrize("size", [32, 75])
def test_analyze_images_reports_blank_images_without_linking_them(size, tmp_path):
    write_image(tmp_path / "photo.png", generate_image(0))
    for color in ("white", "teal"):
        write_image(tmp_path / f"{color}.png", Image.new("RGB", (40, 40), color))
    images = load_images(tmp_path, ["photo.png", "teal.png", "white.png"], size, tmp_path / "cache")
    analysis = analyze_images(images, near_duplicates=True)
    assert analysis.warnings == {"teal.png": "is blank", "white.png": "is blank"}
    assert analysis.similar_sets == []
