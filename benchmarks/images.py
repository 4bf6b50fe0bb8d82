"""Images: the cache and a training epoch beside torchvision's `ImageFolder`, and the search for copies."""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import sharpscape
from benchmarks.workloads import CACHE_DIRECTORY
from sharpscape.tasks.data import DataRequest
from sharpscape.tasks.image.augmentation import ImageAugmentation
from sharpscape.tasks.image.cache import analyze_images, load_images
from sharpscape.tasks.image.decoding import IMAGE_FILES
from sharpscape.tasks.image.models import BUILT_IN_MODELS
from sharpscape.tasks.image.source import ImageSource
from sharpscape.tasks.image.task import ImageTask
from tests.reference.profiling import time_call

_SIZE = 32
_BATCH_SIZE = 128
_WORKER_COUNT = 2
_PHOTO_SIZE = (500, 375)  # typical of ImageNet
_COPY_COUNT = 500  # of each kind


def benchmark_images(data_directory):
    """10,000 image files, beside ImageFolder with two workers"""
    for name, extension in (("32 × 32 PNG", "png"), ("500 × 375 JPEG", "jpg")):
        root = _write_images(data_directory, extension)
        resize = [transforms.Resize(_SIZE), transforms.CenterCrop(_SIZE)]
        augment = [transforms.RandomCrop(_SIZE, 4, padding_mode="reflect"), transforms.RandomHorizontalFlip()]
        _read_all_files(root)
        peer_pass_seconds, _ = time_call(lambda: list(_create_loader(root, resize)))  # noqa: B023
        peer_epoch_seconds, _ = time_call(_run_plain_epoch, _create_loader(root, resize + augment))
        with tempfile.TemporaryDirectory() as directory:
            paths = IMAGE_FILES.list_paths(root)
            cache_seconds, _ = time_call(load_images, root, paths, _SIZE, Path(directory))
            request = DataRequest(cache_directory=Path(directory), uses_listed_splits=True)
            check_seconds, data = time_call(ImageTask(data=ImageSource(path=str(root))).load_data, request)
            epoch_seconds, _ = time_call(_run_epoch, data.splits["train"].examples)
        yield {
            "files": name,
            "to the cache": f"{cache_seconds:.1f} s",
            "ImageFolder, one pass": f"{peer_pass_seconds:.1f} s ({peer_pass_seconds / cache_seconds:.1f}×)",
            "splitting and checks": f"{check_seconds:.1f} s",
            "epoch": f"{epoch_seconds:.1f} s",
            "ImageFolder, epoch": f"{peer_epoch_seconds:.1f} s ({peer_epoch_seconds / epoch_seconds:.1f}×)",
        }


def benchmark_image_copies(data_directory):
    """Planted copies that are found among 10,000 CIFAR images, and the sets that join different originals"""
    originals = [Image.fromarray(pixels) for pixels in _load_subset(data_directory)["train_images"]]
    edits = {
        "JPEG, quality 75": lambda image: _compress_image(image, 75),
        "JPEG, quality 40": lambda image: _compress_image(image, 40),
        "enlarged to 75 × 75": lambda image: image.resize((75, 75), Image.Resampling.BICUBIC),
        "20% darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
        "cropped by 2 pixels": lambda image: image.crop((2, 2, 32, 32)),
    }
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        for index, image in enumerate(originals):
            image.save(root / f"{index}.png")
        copy_indices = np.arange(len(edits) * _COPY_COUNT).reshape(len(edits), -1)
        for edit, indices in zip(edits.values(), copy_indices, strict=True):
            for index in indices:
                edit(originals[index]).save(root / f"{index}.copy.png")
        images = load_images(root, IMAGE_FILES.list_paths(root), _SIZE, root / ".cache")
        copies = analyze_images(images, near_duplicates=True).similar_sets
    set_indices = {path: index for index, paths in enumerate(copies) for path in paths}
    row = {}
    for name, indices in zip(edits, copy_indices, strict=True):
        is_found = [
            set_indices.get(f"{index}.png", -1) == set_indices.get(f"{index}.copy.png") for index in indices
        ]
        row[name] = f"{np.mean(is_found):.1%}"
    yield row | {"other sets": sum(len({path.split(".")[0] for path in paths}) > 1 for paths in copies)}


def _load_subset(data_directory):
    return np.load(data_directory / "cifar10" / "subset.npz")


def _compress_image(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def _write_images(data_directory, extension):
    """The JPEG files are generated: enlarged CIFAR images, with noise that gives them a photo's file size."""
    root = CACHE_DIRECTORY / f"images-{extension}"
    if root.exists():
        return root
    subset = _load_subset(data_directory)
    noise = np.random.default_rng(0).integers(0, 256, (*_PHOTO_SIZE[::-1], 3), np.uint8)
    partial_root = root.with_suffix(".partial")
    for index, (pixels, label) in enumerate(zip(subset["train_images"], subset["train_labels"], strict=True)):
        image = Image.fromarray(pixels)
        if extension == "jpg":
            image = Image.blend(image.resize(_PHOTO_SIZE), Image.fromarray(noise), 0.2)
        path = partial_root / str(label) / f"{index}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=90)
    return partial_root.rename(root)


def _read_all_files(root):
    """Fill the operating system's cache, so that the first timing does not include disk reads."""
    for path in IMAGE_FILES.list_paths(root):
        (root / path).read_bytes()


def _create_loader(root, image_transforms):
    dataset = ImageFolder(root, transforms.Compose([*image_transforms, transforms.ToTensor()]))
    return DataLoader(
        dataset, _BATCH_SIZE, shuffle=True, num_workers=_WORKER_COUNT, multiprocessing_context="fork"
    )


def _build_model():
    return BUILT_IN_MODELS["resnet8"](classes=10, size=_SIZE)


def _run_plain_epoch(loader):
    model = _build_model()
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()


def _run_epoch(examples):
    valid_data = tuple(examples.read_batches(np.arange(_BATCH_SIZE), _BATCH_SIZE)[0])
    augment = ImageAugmentation(10, crop=0.125, flip=0.5)
    sharpscape.train(
        _build_model(),
        examples,
        valid_data,
        epochs=1,
        batch_size=_BATCH_SIZE,
        augment=augment,
        progress=False,
    )
