"""Conversion of a pair of tensors, a Dataset or a DataLoader to `Examples`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from sharpscape.core.arrays import Indices
from sharpscape.core.errors import InputError
from sharpscape.data.dataset_examples import BatchFetcher, DatasetExamples, fetches_whole_batches, has_getitem
from sharpscape.data.examples import Examples, TensorExamples
from sharpscape.data.samplers import SamplerDraw, draw_epoch

_ARRAY_TYPES = (Tensor, np.ndarray)
_COPIED_LOADER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "pin_memory")


def as_examples(data: Any, seed: int = 0) -> Examples:
    """Wrap the `data` argument of a public function. `seed` fixes its sampler and its random augmentation.

    Raises:
        InputError: `data` is empty, or does not allow random access.
    """
    if isinstance(data, Examples):
        examples = data
    elif _is_array_pair(data):
        examples = _wrap_array_pair(*data)
    elif isinstance(data, DataLoader):
        examples = _wrap_loader(data, seed)
    else:
        _require_random_access(data)
        examples = _wrap_dataset(data, np.arange(len(data)), seed)
    if not len(examples):
        raise InputError("the data has no examples")
    return examples


def _is_array_pair(data: Any) -> bool:
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    return is_pair and all(isinstance(item, _ARRAY_TYPES) for item in data)


def _wrap_array_pair(inputs: Any, targets: Any) -> Examples:
    inputs = torch.as_tensor(inputs)
    targets = torch.as_tensor(targets)
    if not inputs.ndim or inputs.shape[:1] != targets.shape[:1]:
        raise InputError(
            f"inputs of shape {tuple(inputs.shape)} and targets of shape {tuple(targets.shape)} "
            "must have one row for each example"
        )
    return TensorExamples([inputs, targets])


def _require_random_access(dataset: Any) -> None:
    is_indexable = hasattr(dataset, "__len__") and (has_getitem(dataset) or hasattr(dataset, "__getitems__"))
    if not is_indexable or isinstance(dataset, (IterableDataset, str, dict, *_ARRAY_TYPES)):
        raise InputError(
            f"cannot draw examples at random from a {type(dataset).__name__}; pass a pair of tensors "
            "(inputs, targets), a Dataset with a length (list(stream) makes one), or a DataLoader over one"
        )


def _wrap_loader(loader: DataLoader[Any], seed: int) -> Examples:
    _require_random_access(loader.dataset)
    draw = draw_epoch(loader, seed)
    dataset_indices = _sort_indices(draw)
    examples = _wrap_dataset(loader.dataset, dataset_indices, seed, loader)
    examples.loader_batch_size = draw.batch_size
    if draw.batch_lengths is not None:
        # The batches of seed 0 are preferred, so that calls with different seeds estimate one quantity.
        reference_draw = draw_epoch(loader, 0)
        has_same_examples = np.array_equal(dataset_indices, _sort_indices(reference_draw))
        examples.loader_batches = _get_batches(reference_draw if has_same_examples else draw)
    if not np.array_equal(dataset_indices, _sort_indices(draw_epoch(loader, seed + 1))):
        _, storage_indices = _unwrap_tensor_subset(loader.dataset, loader.collate_fn)
        examples.draw_storage_indices = lambda seed: storage_indices[_sort_indices(draw_epoch(loader, seed))]
    return examples


def _wrap_dataset(
    dataset: Any, dataset_indices: Indices, seed: int, loader: DataLoader[Any] | None = None
) -> Examples:
    dataset_size = len(dataset)
    collate_fn = default_collate if loader is None else loader.collate_fn
    if (collate_fn is not default_collate or not has_getitem(dataset)) and fetches_whole_batches(dataset):
        collate_fn = BatchFetcher(dataset, collate_fn)
        dataset = range(dataset_size)
    dataset, storage_indices = _unwrap_tensor_subset(dataset, collate_fn)
    examples: Examples
    if collate_fn is default_collate and type(dataset) is TensorDataset:
        examples = TensorExamples(dataset.tensors, storage_indices[dataset_indices])
    else:
        options = {} if loader is None else {name: getattr(loader, name) for name in _COPIED_LOADER_OPTIONS}
        examples = DatasetExamples(dataset, dataset_indices, collate_fn, seed, options)
    examples.dataset_indices = dataset_indices
    examples.dataset_size = dataset_size
    return examples


def _unwrap_tensor_subset(dataset: Any, collate_fn: Any) -> tuple[Any, Indices]:
    """Return the dataset that stores the items, and their indices in it.

    A Subset of a TensorDataset is unwrapped, so that a batch is read with one indexing operation.
    """
    if collate_fn is default_collate and type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        return dataset.dataset, np.asarray(dataset.indices, np.intp)
    return dataset, np.arange(len(dataset))


def _get_batches(draw: SamplerDraw) -> list[Indices]:
    """Return the batches of `draw` as example indices, which index `_sort_indices(draw)`."""
    example_indices = np.argsort(np.argsort(draw.indices, stable=True))
    return np.split(example_indices, np.cumsum(draw.batch_lengths or [])[:-1])


def _sort_indices(draw: SamplerDraw) -> Indices:
    """Sort the dataset indices, so that a sampler's shuffling has no effect."""
    return np.sort(np.array(draw.indices, np.intp))
