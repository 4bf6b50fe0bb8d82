"""A study's splits as examples from the cache of decoded files, each split with a digest of its content."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sharpscape.core.arrays import Indices
from sharpscape.data.examples import TensorExamples
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.tasks.data import NO_DOMAIN, DataSplit
from sharpscape.tasks.datasets.row_cache import CachedFiles, RowFile
from sharpscape.tasks.datasets.splits.partition import Item

_MAX_BYTE = 255


def convert_rows(rows: Tensor) -> Tensor:
    """Return cached rows as a model's input: bytes become floats from 0 to 1."""
    return rows.float().div_(_MAX_BYTE) if rows.dtype == torch.uint8 else rows


class CachedExamples(TensorExamples):
    """Rows of the cache. Another process maps the file again instead of receiving a copy."""

    def __init__(self, row_file: RowFile, row_indices: Indices, targets: Tensor, digest: str) -> None:
        super().__init__([torch.from_numpy(row_indices), targets])
        self._row_file = row_file
        self._digest = digest

    def compute_digest(self) -> str:
        """Return the digest of the files and labels, since another machine rounds the rows differently."""
        return self._digest

    @cached_property
    def _values(self) -> Tensor:
        return torch.from_numpy(self._row_file.map_rows())

    def read_rows(self, storage_indices: Indices) -> list[Tensor]:
        row_indices, targets = super().read_rows(storage_indices)
        return [convert_rows(self._values.index_select(0, row_indices)), targets]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_values"}


@dataclass(frozen=True, kw_only=True)
class FileSplit(DataSplit):
    """Its items are files, and its examples are their rows, such as the segments of a recording."""

    items: list[Item]
    item_indices: Indices  # of each example

    @classmethod
    def from_cache(
        cls,
        items: list[Item],
        classes: Sequence[str],
        cached_files: CachedFiles,
        digest_suffix: Sequence[str] = (),
        **subclass_fields: Any,
    ) -> Self:
        paths = [item.path for item in items]
        labels = [item.label for item in items]
        entries = [cached_files.entries[path] for path in paths]
        file_digests = [entry.file_digest for entry in entries]
        row_counts = [len(entry.input_digests) for entry in entries]
        item_indices = np.repeat(np.arange(len(items)), row_counts)
        # Part of run IDs.
        digest = compute_fingerprint(
            [list(zip(file_digests, row_counts, strict=True)), labels, *digest_suffix]
        )

        class_indices = {label: index for index, label in enumerate(classes)}
        targets = torch.tensor([class_indices[label] for label in labels], dtype=torch.long)[item_indices]
        return cls(
            examples=CachedExamples(
                cached_files.row_file, cached_files.get_row_indices(paths), targets, digest
            ),
            digest=digest,
            fields={
                "domain": [items[index].domain or NO_DOMAIN for index in item_indices],
                "label": [labels[index] or NO_DOMAIN for index in item_indices],
            },
            item_digests=dict(zip(paths, file_digests, strict=True)),
            items=items,
            item_indices=item_indices,
            **subclass_fields,
        )

    @cached_property
    def metadata_digest(self) -> str:
        return compute_fingerprint([list(item.to_record().values()) for item in self.items])
