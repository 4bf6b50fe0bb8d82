"""The interface for random access to examples, and its implementation for tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import Batch, compute_batches_digest, estimate_size_bytes, make_batch_slices
from sharpscape.core.devices import copy_to_device

# Bounds the memory that hashing needs. The digest depends on it, so a change invalidates resume files.
_DIGEST_CHUNK_BYTES = 16 << 20


class Examples(ABC):
    """Examples with indices from 0. Reading an example always gives the same values.

    Attributes:
        storage_indices: Each example's index in the underlying tensors or dataset.
        dataset_indices: Each example's index in the user's dataset, of which a sampler may omit items.
        dataset_size: The length of the user's dataset.
        loader_batch_size: The batch size of the user's DataLoader, if it has one.
        loader_batches: The batches of the loader's custom batch sampler, as example indices.
        has_custom_collation: Whether the loader has a `collate_fn` other than torch's default.
        draw_storage_indices: A function from a seed to one epoch's storage indices, for a sampler that
            selects other examples in each epoch.
    """

    def __init__(self, storage_indices: Indices) -> None:
        self.storage_indices = storage_indices
        self.dataset_indices = np.arange(len(storage_indices))
        self.dataset_size = len(storage_indices)
        self.loader_batch_size: int | None = None
        self.loader_batches: list[Indices] | None = None
        self.has_custom_collation = False
        self.draw_storage_indices: Callable[[int], Indices] | None = None

    def __len__(self) -> int:
        return len(self.storage_indices)

    @abstractmethod
    def read_batches(self, indices: Indices, batch_size: int) -> list[Batch]:
        """Return the examples `indices` in order, divided as by `make_batch_slices`."""

    def read_fixed_batch(self, indices: Indices) -> Batch:
        """Return one batch, collated under a seed that depends only on `indices`."""
        return self.read_batches(indices, len(indices))[0]

    def has_random_collation(self) -> bool:
        """Return whether `collate_fn` draws a random number, even if that changes only some batches."""
        return False

    def require_repeatable(self, has_one_cache: bool) -> None:
        """Raise InputError unless the same indices always give the same batch.

        `has_one_cache` is False if other processes read the examples too, so that caching cannot ensure it.
        """
        return

    def compute_digest(self) -> str | None:
        """Return a digest of all examples, or None if they are not in memory."""
        return None

    def iterate_epoch(self, batch_slices: Sequence[slice], seed: int) -> Iterator[Batch]:
        """Yield one shuffled training epoch, with new draws of any augmentation."""
        indices = self.draw_storage_indices(seed) if self.draw_storage_indices else self.storage_indices
        shuffled_indices = np.resize(np.random.default_rng(seed).permutation(indices), len(self))
        return self._iterate_batches([shuffled_indices[batch_slice] for batch_slice in batch_slices])

    def allocate_device_cache(self, is_training: bool = False) -> None:
        """Start caching the examples on their device, if they support that (see `data.device_cache`)."""
        return

    def release_device_cache(self) -> bool:
        """Stop caching on the device, and return whether that released memory."""
        return False

    @abstractmethod
    def _iterate_batches(self, index_batches: list[Indices]) -> Iterator[Batch]:
        """Yield one batch for each array of storage indices."""


class TensorExamples(Examples):
    """Rows of tensors. Only the requested rows are read, so the tensors may be memory-mapped."""

    def __init__(self, tensors: Sequence[Tensor], storage_indices: Indices | None = None) -> None:
        super().__init__(np.arange(len(tensors[0])) if storage_indices is None else storage_indices)
        self.tensors = [tensor.detach() for tensor in tensors]

    def read_batches(self, indices: Indices, batch_size: int) -> list[Batch]:
        tensors = self.read_rows(self.storage_indices[indices])
        batch_slices = make_batch_slices(len(indices), batch_size)
        return [[tensor[batch_slice] for tensor in tensors] for batch_slice in batch_slices]

    def compute_digest(self) -> str | None:
        example_bytes = estimate_size_bytes([tensor[0] for tensor in self.tensors])
        chunk_size = max(1, _DIGEST_CHUNK_BYTES // example_bytes)
        chunks = [self.storage_indices[chunk] for chunk in make_batch_slices(len(self), chunk_size)]
        return compute_batches_digest(self._iterate_batches(chunks))

    def read_rows(self, storage_indices: Indices) -> list[Tensor]:
        """Return one batch. Every other read calls this, so a subclass overrides only this."""
        return select_rows(self.tensors, storage_indices)

    def _iterate_batches(self, index_batches: list[Indices]) -> Iterator[Batch]:
        return map(self.read_rows, index_batches)


def select_rows(tensors: Sequence[Tensor], indices: Indices) -> list[Tensor]:
    """Return the rows `indices` of each tensor, on that tensor's device."""
    host_indices = torch.tensor(indices)
    devices = {tensor.device for tensor in tensors}
    device_indices = {device: copy_to_device(host_indices, device) for device in devices}
    return [tensor.index_select(0, device_indices[tensor.device]) for tensor in tensors]
