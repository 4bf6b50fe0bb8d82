"""The data that a task gives a study: its splits, and what is known of them before they are loaded."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from sharpscape.core.arrays import Indices
from sharpscape.core.errors import InputError
from sharpscape.data.examples import Examples
from sharpscape.results.data_summary import DataSummary
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.storage.serialization import Record

NO_DOMAIN = "all"  # the domain of data that has none
AS_LISTED_KEY = "as_listed"  # in origin.json: the `DataRequest.uses_listed_splits` of the run


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """One of a study's splits. An item, such as a file, may give several examples.

    Attributes:
        examples: What the model is trained or measured on.
        digest: Of the inputs and targets, and not of their location, since a copied dataset is the same data.
        fields: For each metadata field that a measure's `by` may name, its value for each example.
        item_digests: The digest of each item, by its name. With these, a study refuses to test weights on
            items that they were trained on.
    """

    examples: Examples
    digest: str
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)
    item_digests: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def metadata_digest(self) -> str:
        """Covers what `digest` leaves out and results show, such as the items' names and domains."""
        fields = {name: list(values) for name, values in self.fields.items()}
        return compute_fingerprint([list(self.item_digests), fields])

    def get_field(self, name: str) -> Sequence[str]:
        if name not in self.fields:
            raise InputError(f"by={name!r}, but the data has no such field")
        return self.fields[name]

    def require_digest(self, expected_digest: str, run_directory: Path, message: str) -> None:
        """Raise `InputError` with `message` unless the run in `run_directory` was trained on this split."""
        if self.digest != expected_digest:
            raise InputError(message)


@dataclass(frozen=True, kw_only=True)
class TaskData:
    """A task's loaded data. It is pickled for the workers of a cluster.

    Attributes:
        splits: "train", "valid" and "test".
        summary: What results.json and the report state about the splits.
        seen_domains: The domains whose test accuracies are averaged as the in-distribution accuracy. By
            default, all that are not in `summary.unseen_domains`.
        input_settings: Stored in results.json as "features", for the report on an audio study.
        origin_entries: Stored in each run's origin.json, for `Task.load_run_data`.
        shared_paths: The files that every node of a cluster must see.
    """

    splits: Mapping[str, DataSplit]
    summary: DataSummary
    seen_domains: Sequence[str] | None = None
    input_settings: Record | None = None
    origin_entries: Record = field(default_factory=dict)
    shared_paths: Sequence[Path] = ()

    @property
    def classes(self) -> list[str]:
        return list(self.summary.classes)

    def average_domains(self, values: Mapping[str, float]) -> tuple[float | None, float | None]:
        """Return the means of `values` over the seen domains and over the unseen ones, where there are any.

        Domains count equally, however many items each has, as in Milling et al. (2024).
        """
        unseen_domains = self.summary.unseen_domains
        seen_domains = values.keys() - set(unseen_domains) if self.seen_domains is None else self.seen_domains

        def average_values(domains: Collection[str]) -> float | None:
            present_values = [values[domain] for domain in domains if domain in values]
            return fmean(present_values) if present_values else None

        return average_values(seen_domains), average_values(unseen_domains)


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """What the data is loaded for.

    Attributes:
        cache_directory: For preprocessed data, unless the task's settings name another.
        study: The study's output directory, if there is one. Its runs may have fixed the split.
        weights_paths: The weights that will be fine-tuned or measured.
        uses_listed_splits: Whether the task must use the splits as the data lists them. For weights that were
            trained elsewhere, a split of its own could put training items in the test split.
        memo: For the results that a task would otherwise compute for each fold. They share one request.
    """

    cache_directory: Path
    study: StudyDirectory | None = None
    weights_paths: Sequence[Path] = ()
    uses_listed_splits: bool = False
    memo: dict[Hashable, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class DataSize:
    example_counts: Mapping[str, int]  # by split
    cache_bytes: int = 0


class DataPlan(ABC):
    """A task's data as far as it is known without preprocessing, for early checks and the dry run."""

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @abstractmethod
    def check_splits(self) -> None:
        """Raise `InputError` if the splits cannot serve a study."""

    @abstractmethod
    def has_field(self, name: str) -> bool: ...

    @abstractmethod
    def estimate_size(self) -> DataSize: ...

    @abstractmethod
    def create_timing_data(self, example_count: int) -> Examples:
        """Return examples that take as long to process as real ones."""

    @abstractmethod
    def load_data(self) -> TaskData: ...


@dataclass(frozen=True)
class LoadedDataPlan(DataPlan):
    """The plan of a task whose data is cheap enough to be loaded at once."""

    data: TaskData

    @property
    def classes(self) -> list[str]:
        return self.data.classes

    def check_splits(self) -> None:
        for name in ("train", "valid", "test"):
            if name not in self.data.splits:
                raise InputError(f"the task's data has no {name!r} split")

    def has_field(self, name: str) -> bool:
        return name in self.data.splits["train"].fields

    def estimate_size(self) -> DataSize:
        return DataSize({name: len(split.examples) for name, split in self.data.splits.items()})

    def create_timing_data(self, example_count: int) -> Examples:
        return select_examples(self.data.splits["train"].examples, np.arange(example_count))

    def load_data(self) -> TaskData:
        return self.data


def select_examples(examples: Examples, indices: Indices) -> Examples:
    """Return the examples at `indices`, as if the user's dataset had no others and no custom sampler."""
    selected = copy.copy(examples)
    selected.storage_indices = examples.storage_indices[indices]
    selected.dataset_indices = np.arange(len(indices))
    selected.dataset_size = len(indices)
    selected.draw_storage_indices = None
    selected.loader_batches = None
    return selected
