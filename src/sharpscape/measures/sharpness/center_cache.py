"""The losses at θ*, which all planes share."""

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.core.devices import LowPrecision
from sharpscape.data.units import Units
from sharpscape.engine.base import Losses, LossRequest

# Uncached examples at θ* are requested in blocks of these sizes, so that the engine sees few batch shapes.
_CENTER_BLOCK_SIZES = (256, 64, 16)


class CenterLossCache:
    """The losses of `unit_count` units at θ*, each computed once. The units are examples or `batches`."""

    def __init__(
        self, unit_count: int, low_precision: LowPrecision | None, batches: Units | None = None
    ) -> None:
        self._low_precision = low_precision
        self._batches = batches
        self._values = np.zeros((3, unit_count))  # pages that are never written take no memory
        self._is_cached = np.zeros(unit_count, bool)

    def contains_units(self, indices: Indices) -> bool:
        return bool(self._is_cached[indices].all())

    def split_uncached(self, indices: Indices) -> list[Indices]:
        """Return the uncached `indices` in blocks. The last block is padded with repetitions."""
        uncached = np.unique(indices[~self._is_cached[indices]])
        if self._batches is not None or len(uncached) == len(self._is_cached):
            return [uncached] if len(uncached) else []
        blocks = []
        for block_size in _CENTER_BLOCK_SIZES:
            end = len(uncached) - len(uncached) % block_size
            blocks += list(uncached[:end].reshape(-1, block_size))
            uncached = uncached[end:]
        if len(uncached):
            blocks.append(np.resize(uncached, _CENTER_BLOCK_SIZES[-1]))
        return blocks

    def build_request(self, indices: Indices) -> LossRequest:
        request = LossRequest.at_center(indices if self._batches is None else self._batches[indices])
        return request._replace(low_precision=self._low_precision)

    def store_losses(self, indices: Indices, losses: Losses) -> None:
        self._values[:, indices] = np.vstack(losses)
        self._is_cached[indices] = True

    def get_losses(self, indices: Indices) -> Losses:
        sums, weights, correct = self._values[:, indices]
        return Losses(sums[None], weights, correct[None])
