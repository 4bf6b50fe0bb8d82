"""What decoding a dataset's files reveals: their sizes, their defects, and which are copies of others."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sharpscape.tasks.datasets.components import merge_sets

# The number of files with the same key that each file is compared with. It keeps the time linear.
_NEIGHBOR_COUNT = 3

Copies = Sequence[Sequence[str]]  # sets of paths that have the same content
IndexArray = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class ContentAnalysis:
    """Paths are relative to the dataset's directory.

    Attributes:
        identical_sets: The sets of files that decode to the same values.
        similar_sets: Those sets, joined with any near-duplicates that were searched for.
        sizes: Of each readable file, in `Media.size_unit`.
        errors: Why each other file cannot be read, as the predicate of a sentence.
        warnings: Likewise, what is suspicious about a readable file.
    """

    identical_sets: Copies
    similar_sets: Copies
    sizes: Mapping[str, float]
    errors: Mapping[str, str]
    warnings: Mapping[str, str]

    def select_linked_copies(self, labels: Mapping[str, str]) -> list[list[str]]:
        """Return the sets that must share a split: identical files, and near-duplicates with one label.

        Near-duplicates with different labels are more likely different subjects on the same background.
        """
        return merge_sets([*self.identical_sets, *divide_by_label(self.similar_sets, labels)])


def divide_by_label(path_sets: Iterable[Sequence[str]], labels: Mapping[str, str]) -> list[list[str]]:
    """Divide each set by label, and return the subsets of two or more paths."""
    subsets = defaultdict(list)
    for index, paths in enumerate(path_sets):
        for path in paths:
            subsets[index, labels[path]].append(path)
    return [paths for paths in subsets.values() if len(paths) > 1]


def find_equal_keys(keys: IndexArray) -> IndexArray:
    """Return an array of shape (pairs, 2) with the indices of records that have equal keys."""
    entries = np.sort(keys << 32 | np.arange(len(keys)))  # several times as fast as argsort
    sorted_keys = entries >> 32
    positions = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1])
    pairs = []
    for distance in range(1, _NEIGHBOR_COUNT + 1):
        positions = positions[positions + distance < len(keys)]
        positions = positions[sorted_keys[positions] == sorted_keys[positions + distance]]
        pairs.append(np.stack([entries[positions], entries[positions + distance]], axis=1))
        if not len(positions):
            break
    return np.concatenate(pairs) & 0xFFFF_FFFF
