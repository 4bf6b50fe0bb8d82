"""Repeatable random access to the items of a Dataset."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from sharpscape.core.arrays import Indices
from sharpscape.core.batches import (
    Batch,
    compute_batches_digest,
    estimate_size_bytes,
    make_batch_slices,
    map_tensors,
)
from sharpscape.core.errors import InputError
from sharpscape.core.random_generators import find_generators, seed_generators, serialize_random_state
from sharpscape.core.random_state import derive_seed, fork_random_state, seed_cpu_generators
from sharpscape.data.examples import Examples

MAX_CACHE_BYTES = 256 << 20  # of the items of one dataset; empirical

# A dataset and its `collate_fn` are tested for randomness on this many examples, and the `collate_fn` this
# many times. Both are empirical.
_PROBE_SIZE = 8
_COLLATION_PROBE_COUNT = 3
_MAX_COLLATOR_DEPTH = 3  # of wrappers, such as the one that a Hugging Face `Trainer` adds


class DatasetExamples(Examples):
    """Items of a Dataset, read on demand through a FIFO cache of bounded size.

    Each item is read under a seed derived from its index, so random augmentation always gives the same draw.
    `loader_options` are keywords of `DataLoader`, such as `num_workers`, and apply to training epochs only.
    """

    def __init__(
        self,
        dataset: Any,
        storage_indices: Indices,
        collate_fn: Callable[[list[Any]], Batch],
        seed: int,
        loader_options: Mapping[str, Any],
    ) -> None:
        super().__init__(storage_indices)
        self.has_custom_collation = collate_fn is not default_collate
        self._dataset = dataset
        self._collate_fn = collate_fn
        # A copy, because Hugging Face's collators create a generator on first use.
        self._seeded_collate_fn = _copy_collator(collate_fn)
        self._seed = seed
        self._loader_options = loader_options
        self._has_getitem = has_getitem(dataset)
        self._cache: OrderedDict[int, Any] = OrderedDict()
        self._cached_bytes = 0

    def read_batches(self, indices: Indices, batch_size: int) -> list[Batch]:
        with self._prepare_collation(indices, self._seed) as items:
            batch_slices = make_batch_slices(len(items), batch_size)
            return [self._collate_items(items[batch_slice]) for batch_slice in batch_slices]

    def read_fixed_batch(self, indices: Indices) -> Batch:
        with self._prepare_collation(indices, derive_seed(*indices.tolist())) as items:
            return self._collate_items(items)

    def has_random_collation(self) -> bool:
        if not self.has_custom_collation:
            return False
        with self._prepare_collation(self._get_probe_indices(), seed=0) as items:
            state = serialize_random_state(find_generators(self._seeded_collate_fn))
            self._collate_items(items)
            return state != serialize_random_state(find_generators(self._seeded_collate_fn))

    def require_repeatable(self, has_one_cache: bool) -> None:
        probe = self._get_probe_indices()
        self.read_fixed_batch(probe)  # the first call may create the collator's generator
        batches = (self.read_fixed_batch(probe) for _ in range(_COLLATION_PROBE_COUNT))
        if len({compute_batches_digest([batch]) for batch in batches}) > 1:
            raise InputError(
                "collate_fn gives different batches for the same examples and seed; let it draw from the "
                "global generators of torch, NumPy or Python"
            )
        storage_indices = self.storage_indices[probe].tolist()
        with fork_random_state(self._seed):
            items = [self._fetch_item(index) for index in storage_indices]
            repeated_items = [self._fetch_item(index) for index in storage_indices]
        estimated_bytes = estimate_size_bytes(items) / len(items) * len(self)
        # Half the limit, since the size is estimated from a few items.
        is_cached = has_one_cache and estimated_bytes < MAX_CACHE_BYTES / 2
        if not is_cached and compute_batches_digest(items) != compute_batches_digest(repeated_items):
            raise InputError(
                "the dataset gives different items for the same index and seed, so that noise would count "
                "as a change in loss; disable its augmentation"
            )

    def compute_digest(self) -> str | None:
        if not _is_in_memory(self._dataset):
            return None
        return compute_batches_digest(self._dataset[index] for index in self.storage_indices.tolist())

    def _get_probe_indices(self) -> Indices:
        return np.linspace(0, len(self) - 1, min(_PROBE_SIZE, len(self))).astype(np.intp)

    @contextmanager
    def _prepare_collation(self, indices: Indices, seed: int) -> Iterator[list[Any]]:
        """Yield the items of `indices`, while each generator that `collate_fn` may use has `seed`."""
        with fork_random_state(self._seed):
            items = [self._get_item(index) for index in self.storage_indices[indices].tolist()]
            generators = []
            if self.has_custom_collation:
                items = map_tensors(Tensor.clone, items)  # it may write to its items, or pop their keys
                generators = find_generators(self._seeded_collate_fn)
            seed_cpu_generators(seed)
            with seed_generators(generators, seed):
                yield items

    def _collate_items(self, items: list[Any]) -> Batch:
        try:
            return self._seeded_collate_fn(items)
        except RuntimeError as error:
            if self.has_custom_collation or not _is_shape_mismatch(error):
                raise
            raise InputError(
                "the examples differ in length; pass a DataLoader with the collate_fn that pads them"
            ) from None

    def _iterate_batches(self, index_batches: list[Indices]) -> Iterator[Batch]:
        batch_sampler = [indices.tolist() for indices in index_batches]
        loader = DataLoader(
            self._dataset, batch_sampler=batch_sampler, collate_fn=self._collate_fn, **self._loader_options
        )
        return iter(loader)

    def _get_item(self, storage_index: int) -> Any:
        if storage_index in self._cache:
            return self._cache[storage_index]
        item = self._fetch_item(storage_index)
        self._cache[storage_index] = item
        self._cached_bytes += estimate_size_bytes(item)
        while self._cached_bytes > MAX_CACHE_BYTES:
            _, evicted_item = self._cache.popitem(last=False)
            self._cached_bytes -= estimate_size_bytes(evicted_item)
        return item

    def _fetch_item(self, storage_index: int) -> Any:
        seed_cpu_generators(derive_seed(self._seed, storage_index))
        if self._has_getitem:
            item = self._dataset[storage_index]
        else:
            item = self._dataset.__getitems__([storage_index])[0]
        return map_tensors(Tensor.clone, item)  # a cached view would retain the storage of its base tensor


class BatchFetcher:
    """A `collate_fn` that takes indices, for a dataset whose `__getitems__` returns a collated batch."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Batch]) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn

    def __call__(self, indices: list[int]) -> Batch:
        batch = self._dataset.__getitems__(indices)
        return batch if self._collate_fn is default_collate else self._collate_fn(batch)


def has_getitem(dataset: Any) -> bool:
    """Return whether `dataset` implements `__getitem__`. That of the base class `Dataset` only raises."""
    if type(dataset) is Subset:
        return has_getitem(dataset.dataset)
    return getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)


def fetches_whole_batches(dataset: Any) -> bool:
    """Return whether `dataset.__getitems__` returns a collated batch, and not a list of items."""
    if not callable(getattr(dataset, "__getitems__", None)) or not len(dataset):
        return False
    with fork_random_state(0):
        results = {count: dataset.__getitems__([0] * count) for count in (1, 2)}
    return not all(isinstance(result, list) and len(result) == count for count, result in results.items())


def _copy_collator(collator: Any, depth: int = _MAX_COLLATOR_DEPTH) -> Any:
    """Return a shallow copy, in which the collators that it wraps are shallow copies too."""
    if isinstance(collator, partial):
        return partial(_copy_collator(collator.func, depth), *collator.args, **collator.keywords)
    copied = copy.copy(collator)
    if depth and copied is not collator:
        attributes = getattr(copied, "__dict__", {})
        for name, value in attributes.items():
            if callable(value) and "collat" in name:
                attributes[name] = _copy_collator(value, depth - 1)
    return copied


def _is_shape_mismatch(error: RuntimeError) -> bool:
    """Match the text of an error of `default_collate`, which has no exception type for this."""
    return "equal size" in str(error)


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (list, tuple, TensorDataset)
