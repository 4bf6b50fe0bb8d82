"""The checks of a dataset's files that do not depend on the split, and so run once for all folds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from sharpscape.tasks.data import DataRequest
from sharpscape.tasks.datasets.content import Copies
from sharpscape.tasks.datasets.row_cache import VerifiedRows
from sharpscape.tasks.datasets.splits.dataset import SplitDataset, split_with_copies


@dataclass(frozen=True)
class FileChecks:
    verified_rows: VerifiedRows = field(default_factory=dict)
    _copies_by_paths: dict[frozenset[str], Copies] = field(default_factory=dict)

    @classmethod
    def from_request(cls, request: DataRequest) -> Self:
        return request.memo.setdefault(cls.__name__, cls())

    def separate_copies(self, dataset: SplitDataset, search_copies: Callable[[], Copies]) -> SplitDataset:
        """Split `dataset` again so that no two splits share content. The same files are searched once."""
        paths = frozenset(dataset.paths)
        if paths not in self._copies_by_paths:
            self._copies_by_paths[paths] = search_copies()
        return split_with_copies(dataset, self._copies_by_paths[paths])
