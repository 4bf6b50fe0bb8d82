"""The [data] section of an image study, and how the shared dataset code reads images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from sharpscape.tasks.datasets.content import ContentAnalysis
from sharpscape.tasks.datasets.manifests.source import Media, Source
from sharpscape.tasks.image.cache import analyze_images, load_images
from sharpscape.tasks.image.decoding import IMAGE_FILES, sample_image_sizes

DEFAULT_SIZE = 32  # pixels on each side, as in CIFAR
MIN_SIZE = 8  # so that the last stage of a built-in network has several pixels


class ImageMedia(Media):
    file_type = IMAGE_FILES
    noun = "images"
    content_noun = "pixels"
    size_unit = "megapixels"

    def analyze_files(
        self, root: Path, paths: Sequence[str], near_duplicates: bool, cache_directory: Path | None
    ) -> ContentAnalysis:
        return analyze_images(load_images(root, paths, DEFAULT_SIZE, cache_directory), near_duplicates)

    def read_extents(self, paths: Sequence[Path]) -> list[float]:
        return [max(size) / min(size) for size in sample_image_sizes(paths)]


@dataclass(frozen=True)
class ImageSource(Source):
    media: ClassVar[Media] = ImageMedia()
