"""A cache of tensor data in the memory of an accelerator."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.arrays import Indices
from sharpscape.core.devices import copy_to_device
from sharpscape.core.memory import get_spare_bytes
from sharpscape.data.examples import Examples, TensorExamples, select_rows


class DeviceCachedExamples(TensorExamples):
    """Copies each example to `device` when it is first read, so a small sample of large data stays cheap.

    Without an allocated cache, batches are returned from the source, and the caller streams them.
    """

    def __init__(self, examples: TensorExamples, device: torch.device) -> None:
        super().__init__(examples.tensors, examples.storage_indices)
        self.dataset_indices = examples.dataset_indices
        self.dataset_size = examples.dataset_size
        self.loader_batch_size = examples.loader_batch_size
        self.loader_batches = examples.loader_batches
        self._source = examples
        self._device = device
        self._slot_storage_indices = np.unique(self.storage_indices)
        self._is_slot_filled = np.zeros(len(self._slot_storage_indices), bool)
        self._caches: list[Tensor] = []
        self._may_allocate = True

    def allocate_device_cache(self, is_training: bool = False) -> None:
        """Allocate the cache if it fits in the device's spare memory. Only the first call has an effect."""
        if not self._may_allocate:
            return
        self._may_allocate = False
        slot_count = len(self._slot_storage_indices)
        first_rows = self._source.read_rows(self.storage_indices[:1])
        if slot_count * sum(row.nbytes for row in first_rows) > get_spare_bytes(self._device, is_training):
            return
        with suppress(torch.OutOfMemoryError):  # another process, or a limit on this one, leaves less
            self._caches = [
                row.new_empty((slot_count, *row.shape[1:]), device=self._device) for row in first_rows
            ]

    def release_device_cache(self) -> bool:
        was_allocated = bool(self._caches)
        self._caches = []
        return was_allocated

    def compute_digest(self) -> str | None:
        return self._source.compute_digest()

    def read_rows(self, storage_indices: Indices) -> list[Tensor]:
        if not self._caches:
            return self._source.read_rows(storage_indices)
        slots = np.searchsorted(self._slot_storage_indices, storage_indices)
        empty_slots = np.unique(slots[~self._is_slot_filled[slots]])
        if len(empty_slots):
            self._fill_slots(empty_slots)
        return select_rows(self._caches, slots)

    def _fill_slots(self, slots: Indices) -> None:
        device_slots = copy_to_device(torch.from_numpy(slots), self._device)
        source_rows = self._source.read_rows(self._slot_storage_indices[slots])
        for cache, rows in zip(self._caches, source_rows, strict=True):
            cache.index_copy_(0, device_slots, copy_to_device(rows, self._device))
        self._is_slot_filled[slots] = True


def add_device_cache(examples: Examples, device: torch.device) -> Examples:
    """Return examples that can be cached on `device`, or `examples` if that is impossible or useless."""
    if device.type == "cpu" or not isinstance(examples, TensorExamples) or examples.draw_storage_indices:
        return examples
    if all(tensor.device.type == device.type for tensor in examples.tensors):
        return examples
    if device.type == "mps" and any(tensor.dtype == torch.float64 for tensor in examples.tensors):
        return examples  # MPS has no float64
    return DeviceCachedExamples(examples, device)
