"""The [data] section of a task on files, and what the shared code needs to know of their type."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from sharpscape.core.errors import InputError
from sharpscape.storage.files import resolve_relative_path
from sharpscape.storage.serialization import Record
from sharpscape.tasks.datasets.content import ContentAnalysis
from sharpscape.tasks.datasets.manifests.layouts import FileType
from sharpscape.tasks.datasets.manifests.published import Recognition

MAX_FOLD_COUNT = 100  # a guard against a typing error; each fold is split and checked separately

# A fraction of the files, or a mapping from field names to the values that select a file.
Selection = float | Mapping[str, Sequence[str | int]]


class Media(ABC):
    """A kind of file, such as audio. It imports no torch, so that listing files stays quick.

    Attributes:
        noun: What a summary calls the files.
        content_noun: What two copies have in common.
        size_unit: Of `ContentAnalysis.sizes`.
    """

    file_type: ClassVar[FileType]
    noun: ClassVar[str]
    content_noun: ClassVar[str]
    size_unit: ClassVar[str]

    @abstractmethod
    def analyze_files(
        self, root: Path, paths: Sequence[str], near_duplicates: bool, cache_directory: Path | None
    ) -> ContentAnalysis:
        """Decode `paths`. An unreadable file is recorded in the result, and raises no error."""

    @abstractmethod
    def read_extents(self, paths: Sequence[Path]) -> list[float]:
        """For each readable file, return a number from its header that all versions of one take share."""

    def recognize_dataset(self, root: Path) -> Recognition | None:
        """Return the published dataset under `root`, if any."""
        return None

    def recognize_files(self, root: Path, paths: Sequence[str]) -> Recognition | None:
        """Return the published dataset that `paths` are from, even if they are a rearranged subset of it."""
        return None

    def read_unseen_domains(self, root: Path) -> list[str]:
        """Return the domains that the dataset itself reserves for testing, if its splits do not show them."""
        return []

    def is_published_table(self, root: Path, table_path: str) -> bool:
        return False


@dataclass(frozen=True)
class SplitSettings:
    """How items are split. The fields are keys of [data].

    Attributes:
        folds: The number of folds of a cross-validation.
        fold: The fold to test on, counted from 1. Without it, a study runs all of them.
    """

    test: Selection | None = None
    validation: Selection | Literal["test"] | None = None
    unseen: Sequence[str | int] | str | int = ()
    folds: int | None = None
    fold: int | None = None

    def __post_init__(self) -> None:
        if self.folds is not None and not 2 <= self.folds <= MAX_FOLD_COUNT:
            raise InputError(f"folds must be from 2 to {MAX_FOLD_COUNT}, got {self.folds!r}")
        if self.fold is not None and not 1 <= self.fold <= (self.folds or 0):
            raise InputError(f"fold must be from 1 to the value of folds, got {self.fold!r}")
        if self.folds and self.test is not None:
            raise InputError("folds chooses the test data of each run; remove test")

    @property
    def selects_test(self) -> bool:
        """Whether the settings replace the test split that the data marks."""
        return self.test is not None or self.folds is not None

    def to_record(self) -> Record:
        """Return the stored settings. A key that release 0.1.0 lacks is omitted while it has its default."""
        record: Record = {"test": self.test, "validation": self.validation, "unseen": self.unseen}
        if self.folds:
            record |= {"folds": self.folds, "fold": self.fold}
        return record

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            test=record["test"],
            validation=record["validation"],
            unseen=record["unseen"],
            folds=record.get("folds"),
            fold=record.get("fold"),
        )


@dataclass(frozen=True)
class Source(SplitSettings):
    """How a directory is read and split. Each task on files has a subclass, which sets `media`.

    Without `table` and `pattern`, the directory is a published dataset or has one subdirectory per class.
    Paths are relative to the study file, except `table` and `subset`, which are relative to `path`.
    """

    media: ClassVar[Media]

    path: str = "."
    cache: str | None = None  # for decoded files; by default inside the study's output directory
    table: str | None = None
    columns: dict[Literal["path", "label", "domain", "group", "split"], str] = field(default_factory=dict)
    pattern: str | None = None
    subset: str | None = None  # a table of the training files to keep
    parallel: bool | None = None  # whether files whose paths differ only in their domain are one take
    near_duplicates: bool = True  # whether the search for copies goes beyond identical content

    def resolve_paths(self, base_directory: Path, data_directory: Path | None = None) -> Self:
        """Return the section with absolute paths. `data_directory` replaces `path`."""
        if data_directory is None:
            data_directory = resolve_relative_path(base_directory, self.path)
        cache = self.cache and str(resolve_relative_path(base_directory, self.cache))
        return replace(self, path=str(data_directory.resolve()), cache=cache)

    def to_record(self) -> Record:
        record: Record = {"table": self.table, "columns": self.columns, "pattern": self.pattern}
        record |= super().to_record() | {"parallel": self.parallel}
        if not self.near_duplicates:
            record["near_duplicates"] = False
        if self.subset:
            record["subset"] = self.subset
        return record | {"path": self.path, "cache": self.cache}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return replace(
            super().from_record(record),
            path=record["path"],
            cache=record["cache"],
            table=record["table"],
            columns=record["columns"],
            pattern=record["pattern"],
            subset=record.get("subset"),
            parallel=record["parallel"],
            near_duplicates=record.get("near_duplicates", True),
        )
