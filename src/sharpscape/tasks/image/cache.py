"""Resized images in the shared cache of decoded files, and the search for copies among them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharpscape.core.digests import compute_bytes_digest
from sharpscape.core.progress import show_progress
from sharpscape.tasks.datasets.components import merge_sets
from sharpscape.tasks.datasets.content import ContentAnalysis, find_equal_keys
from sharpscape.tasks.datasets.row_cache import (
    AddInput,
    CachedFiles,
    FileEntry,
    RowEncoder,
    VerifiedRows,
    load_cached_files,
)
from sharpscape.tasks.datasets.threads import choose_thread_count
from sharpscape.tasks.image.decoding import CHANNEL_COUNT, decode_image, read_file_bytes

_FILES_PER_JOB = 64  # empirical
_BYTES_PER_THREAD = 8_000  # of a file and its row, so that a 32 × 32 PNG file gets one thread; empirical
_PIXELS_PER_MEGAPIXEL = 1e6

# Two images are near-duplicates if the gradients of their gray thumbnails have this cosine similarity. Unlike
# the pixels, the gradients of different photos are nearly orthogonal. The benchmark `image_copies` tests it.
_THUMBNAIL_SIZE = 16
_MIN_SIMILARITY = 0.96
# Candidates agree on the signs of this many random projections in one table. At `_MIN_SIMILARITY` each sign
# differs with probability 0.09, so a pair is missed by all tables about once in 3,000 times.
_KEY_BIT_COUNT = 22
_TABLE_COUNT = 60
_VALUES_PER_BATCH = 1 << 22  # bounds the memory


class _ImageEncoder(RowEncoder):
    rows_filename = "rows.u8"
    dtype = np.dtype(np.uint8)

    def __init__(self, size: int) -> None:
        super().__init__({"image_size": size}, (CHANNEL_COUNT, size, size), _FILES_PER_JOB, _FILES_PER_JOB)
        self._size = size

    def decode_file(self, path: Path, add_input: AddInput) -> FileEntry:
        data = read_file_bytes(path)
        image = decode_image(data, self._size)
        megapixels = image.original_pixel_count / _PIXELS_PER_MEGAPIXEL
        return FileEntry(compute_bytes_digest(data), megapixels, [add_input(image.pixels)])

    def reserve_threads(self, file_size: float) -> AbstractContextManager[int]:
        return nullcontext(choose_thread_count(file_size + math.prod(self.row_shape), _BYTES_PER_THREAD))


def load_images(
    root: Path,
    paths: Sequence[str],
    size: int,
    cache_directory: Path | None,
    verified_rows: VerifiedRows | None = None,
) -> CachedFiles:
    with show_progress("Decoding images") as report_progress:
        return load_cached_files(
            root, paths, _ImageEncoder(size), cache_directory, report_progress, verified_rows
        )


def analyze_images(images: CachedFiles, near_duplicates: bool) -> ContentAnalysis:
    paths_by_digest = defaultdict(list)
    for path in sorted(images.entries):
        paths_by_digest[images.entries[path].input_digests[0]].append(path)
    distinct_paths = [paths[0] for paths in paths_by_digest.values()]
    signatures = _compute_signatures(images, distinct_paths)
    identical_sets = merge_sets(paths_by_digest.values())
    links = _link_similar_signatures(signatures) if near_duplicates else []
    similar_pairs = [(distinct_paths[first], distinct_paths[second]) for first, second in links]
    is_blank = (~signatures.any(axis=1)).tolist()
    blank_sets = (paths for paths, blank in zip(paths_by_digest.values(), is_blank, strict=True) if blank)
    return ContentAnalysis(
        identical_sets=identical_sets,
        similar_sets=merge_sets([*identical_sets, *similar_pairs]),
        sizes={path: entry.size for path, entry in images.entries.items()},
        errors=images.errors,
        warnings={path: "is blank" for paths in blank_sets for path in paths},
    )


def _compute_signatures(images: CachedFiles, paths: Sequence[str]) -> NDArray[np.float32]:
    """Return a unit vector for each image, or zeros for one of a single color."""
    signatures = np.zeros((len(paths), 2 * _THUMBNAIL_SIZE * (_THUMBNAIL_SIZE - 1)), np.float32)
    if not paths:
        return signatures
    rows = images.row_file.map_rows()
    row_indices = images.get_row_indices(paths)
    batch_size = max(1, _VALUES_PER_BATCH // rows[0].size)
    for start in range(0, len(paths), batch_size):
        batch_slice = slice(start, start + batch_size)
        thumbnails = _compute_thumbnails(rows[row_indices[batch_slice]])
        gradients = np.hstack(
            [np.diff(thumbnails, axis=axis).reshape(len(thumbnails), -1) for axis in (1, 2)]
        )
        norms = np.linalg.vector_norm(gradients, axis=1, keepdims=True)
        np.divide(gradients, norms, out=signatures[batch_slice], where=norms > 0)
    return signatures


def _compute_thumbnails(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Sum the channels, and average over the windows of torch's `adaptive_avg_pool2d`.

    The sums are integers below 2**24, and so exact. An image of one color therefore gives a constant.
    """
    size = images.shape[-1]
    edges = np.arange(_THUMBNAIL_SIZE + 1)[:, None] * size / _THUMBNAIL_SIZE
    positions = np.arange(size)
    windows = ((positions + 1 > edges[:-1]) & (positions < edges[1:])).astype(np.float32)
    widths = windows.sum(axis=1)
    return windows @ images.sum(axis=1, dtype=np.float32) @ windows.T / np.outer(widths, widths)


def _link_similar_signatures(signatures: NDArray[np.float32]) -> list[list[int]]:
    """Return pairs of indices, found by locality-sensitive hashing in time proportional to their number."""
    indices = np.flatnonzero(signatures.any(axis=1))
    vectors = signatures[indices]
    generator = np.random.default_rng(0)
    bit_values = 2 ** np.arange(_KEY_BIT_COUNT)
    batch_size = _VALUES_PER_BATCH // vectors.shape[1]
    links: list[list[int]] = []
    for _ in range(_TABLE_COUNT):
        projection = generator.standard_normal((vectors.shape[1], _KEY_BIT_COUNT), np.float32)
        candidates = find_equal_keys((vectors @ projection > 0) @ bit_values)
        for start in range(0, len(candidates), batch_size):
            pairs = candidates[start : start + batch_size]
            similarities = np.vecdot(vectors[pairs[:, 0]], vectors[pairs[:, 1]])
            links += indices[pairs[similarities >= _MIN_SIMILARITY]].tolist()
    return links
