"""Traversal, hashing, device transfer and slicing of batches, which are nested tuples, lists and mappings."""

import copy
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from sharpscape.core.devices import copy_to_device
from sharpscape.core.digests import DIGEST_LENGTH, compute_bytes_digest

Batch = Any

# Estimates of memory use. They determine the chunks of `TensorExamples.compute_digest`, and so its value.
_ARRAY_OVERHEAD_BYTES = 256  # the Python object around an array's data
_UNKNOWN_OBJECT_BYTES = 4 << 20  # about one decoded photograph

_CONTAINER_TYPES = (tuple, list, Mapping)  # a constant, since building a union costs more than the test


def iterate_leaves(batch: Batch) -> Iterator[Any]:
    """Yield, depth first, each value in `batch` that is not a mapping, tuple or list."""
    if isinstance(batch, _CONTAINER_TYPES):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from iterate_leaves(item)
    else:
        yield batch


def estimate_size_bytes(batch: Batch) -> int:
    return sum(map(_estimate_leaf_bytes, iterate_leaves(batch)))


def _estimate_leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, Tensor | np.ndarray | np.generic):
        return leaf.nbytes + _ARRAY_OVERHEAD_BYTES
    if leaf is None or isinstance(leaf, int | float | str | bytes):
        return sys.getsizeof(leaf)
    return _UNKNOWN_OBJECT_BYTES


def compute_tensors_digest(values: Iterable[Any]) -> str:
    """Hash the bytes of the tensors among `values`. Other values are ignored."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            digest.update(_get_bytes(value))
    return digest.hexdigest()[:DIGEST_LENGTH]


def _get_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A single element counts as contiguous with any stride, but a view as bytes needs the stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def compute_batches_digest(batches: Iterable[Batch]) -> str:
    """Hash every tensor, array, number and string in `batches`, also those in the user's dataclasses."""
    digest = hashlib.sha256()
    for batch in batches:
        for leaf in iterate_leaves(batch):
            if isinstance(leaf, Tensor):
                dense_tensors = leaf.unbind() if leaf.is_nested else [leaf.to_dense()]
                digest.update(compute_tensors_digest(dense_tensors).encode())
            elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
                digest.update(leaf.tobytes())
            elif isinstance(leaf, int | float | str | bytes):
                digest.update(repr(leaf).encode())
            elif is_dataclass(leaf):
                values = [getattr(leaf, field.name) for field in fields(leaf)]
                digest.update(compute_batches_digest([values]).encode())
    return digest.hexdigest()[:DIGEST_LENGTH]


def compute_row_digests(tensors: Sequence[Tensor]) -> list[str]:
    """Return `compute_batches_digest` of each row of dense `tensors`, without a call to torch for each."""
    row_count = len(tensors[0])
    columns = []
    for tensor in tensors:
        rows = np.asarray(_get_bytes(tensor)).reshape(row_count, -1)
        columns.append([compute_bytes_digest(row.data) for row in rows])
    return [compute_bytes_digest("".join(digests).encode()) for digests in zip(*columns, strict=True)]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    """Return a batch of the same structure, with `function` applied to each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
        data, *indices = map_tensors(function, (batch.data, batch.sorted_indices, batch.unsorted_indices))
        return PackedSequence(data, batch.batch_sizes, *indices)
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        mapped.update({key: map_tensors(function, item) for key, item in batch.items()})
        return mapped
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def repeat_examples(batch: Batch, example_count: int) -> Batch:
    """Return a copy of `batch` that holds each example twice."""

    def repeat_rows(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor]) if tensor.shape[:1] == (example_count,) else tensor.clone()

    return map_tensors(repeat_rows, batch)


def move_batch_to_device(batch: Batch, device: torch.device, dtype: torch.dtype = torch.float32) -> Batch:
    """Return `batch` on `device`, with its floating-point tensors in `dtype`."""

    def move_tensor(tensor: Tensor) -> Tensor:
        new_dtype = dtype if tensor.is_floating_point() else tensor.dtype
        return copy_to_device(tensor, device, new_dtype)

    return map_tensors(move_tensor, batch)


def make_batch_slices(example_count: int, batch_size: int) -> list[slice]:
    """Divide `example_count` examples into consecutive batches.

    A single remaining example is added to the previous batch, because batch norm in train mode, and any
    model that calls `squeeze()`, fail on a batch of one.
    """
    starts = list(range(0, example_count, batch_size))
    if batch_size > 1 and len(starts) > 1 and example_count - starts[-1] == 1:
        starts.pop()
    return [slice(start, stop) for start, stop in pairwise([*starts, example_count])]
