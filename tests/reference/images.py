"""Generated images whose class is a color, and which differ from seed to seed as photos do."""

import numpy as np
from PIL import Image

CLASS_COLORS = {"blue": (0, 0, 100), "green": (0, 100, 0), "red": (100, 0, 0)}


def generate_image(seed, label="red", size=24):
    texture = np.random.default_rng(seed).integers(0, 150, (8, 8, 1)) + CLASS_COLORS[label]
    return Image.fromarray(texture.astype(np.uint8)).resize((size, size), Image.Resampling.BICUBIC)


def write_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_domain_directories(root, domains=("art", "photo", "sketch"), image_count=10):
    """Write DOMAIN/CLASS/NUMBER.png, with a different number for every image."""
    seeds = iter(range(len(domains) * len(CLASS_COLORS) * image_count))
    for domain in domains:
        for label in CLASS_COLORS:
            for _ in range(image_count):
                seed = next(seeds)
                write_image(root / domain / label / f"{seed}.png", generate_image(seed, label))
