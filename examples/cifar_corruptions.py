"""Write CIFAR-10 images as files, with four generated corruptions of each test image as unseen domains.

python examples/cifar_corruptions.py SUBSET.npz data/cifar

The file has the arrays train_images, train_labels, test_images, test_labels and classes.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

generator = np.random.default_rng(0)


def add_noise(image):
    pixels = np.asarray(image) + generator.normal(0, 40, (image.height, image.width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def compress_image(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=5)
    return Image.open(file)


CORRUPTIONS = {
    "noise": add_noise,
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.4),
    "jpeg": compress_image,
}


def write_images(subset_file, output_directory):
    arrays = np.load(subset_file)
    classes = arrays["classes"]
    for split in ("train", "test"):
        examples = zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)
        for index, (pixels, label) in enumerate(examples):
            versions = {"clean": Image.fromarray(pixels)}
            if split == "test":
                versions |= {name: corrupt(versions["clean"]) for name, corrupt in CORRUPTIONS.items()}
            for domain, image in versions.items():
                directory = Path(output_directory, split, domain, classes[label])
                directory.mkdir(parents=True, exist_ok=True)
                image.save(directory / f"{split}{index}.png")


if __name__ == "__main__":
    write_images(*sys.argv[1:])
