"""The `Measure` extension point: what a study needs to compute, cache and report a measure."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from sharpscape.core.batches import Batch, make_batch_slices, move_batch_to_device
from sharpscape.core.validation import Config
from sharpscape.data.examples import Examples
from sharpscape.data.units import DEFAULT_FIXED_BATCH_SIZE
from sharpscape.losses.adapters import BatchLoss, Criterion
from sharpscape.measures.options import STATE_FILE_SUFFIX
from sharpscape.storage.serialization import Record, decode_float


class MeasureSplit(Protocol):
    """One split of a study's data."""

    @property
    def examples(self) -> Examples:
        """The examples, which a function such as `sharpness` accepts as `data`."""

    @property
    def digest(self) -> str:
        """A hash of the examples."""

    @property
    def metadata_digest(self) -> str:
        """A hash of the values that `get_field` returns."""

    def get_field(self, name: str) -> Sequence[Any]:
        """Return each example's value of a metadata field, such as "domain" or "label"."""


@dataclass(frozen=True, kw_only=True)
class MeasureContext:
    """The inputs of one measurement.

    Attributes:
        model: A new copy of the model with the weights to measure, on `device` and in eval mode. The
            measure may modify it.
        splits: The "train", "valid" and "test" splits.
        device: The device to compute on.
        output_path: A JSON file for partial results, from which an interrupted measurement can resume.
            The study deletes it once the result is stored, unless the measure is a `FileMeasure`.
        history: The stored record of each training epoch. Empty if the study did not train the model.
        build_initial_model: Returns the model with the weights that training started from, on `device`.
            None if they are unknown, as for a checkpoint that was trained elsewhere.
        unseen_domains: The values of the test split's field "domain" that training did not have.
        loss: The task's criterion, or None for the default.
        batch_loss: The task's function of model and batch, if it has one instead of `loss`.
    """

    model: nn.Module
    splits: Mapping[str, MeasureSplit]
    device: torch.device
    output_path: Path
    history: Sequence[Mapping[str, Any]]
    build_initial_model: Callable[[], nn.Module] | None
    unseen_domains: Sequence[str] = ()
    loss: Criterion | None = None
    batch_loss: BatchLoss | None = None

    def __post_init__(self) -> None:
        self.model.to(self.device).eval()

    @property
    def state_path(self) -> Path:
        """A safetensors file for partial results, which the study deletes with `output_path`."""
        return self.output_path.with_suffix(STATE_FILE_SUFFIX)

    def iterate_batches(self, split_name: str, batch_size: int = DEFAULT_FIXED_BATCH_SIZE) -> Iterator[Batch]:
        """Yield a split's examples in order, on `device`. A classifier's batch is (inputs, targets)."""
        examples = self.splits[split_name].examples
        indices = np.arange(len(examples))
        for batch_slice in make_batch_slices(len(indices), batch_size):
            yield move_batch_to_device(
                examples.read_fixed_batch(indices[batch_slice]), self.device, torch.float32
            )

    def get_keywords(self) -> dict[str, Any]:
        """Return `loss`, `batch_loss` and `device` as keywords for a function such as `sharpness`."""
        return {"loss": self.loss, "batch_loss": self.batch_loss, "device": self.device}


@dataclass(frozen=True)
class Column:
    """One scalar result of a measure.

    Attributes:
        name: The column in results.csv.
        label: The name that the report displays: a noun phrase as written inside a sentence.
        value: The value for one run, or None if it is undefined.
        stderr: Its standard error, if it has one.
    """

    name: str
    label: str
    value: float | None
    stderr: float | None = None


class Measure(Config):
    """One section of a study file. Its fields are the section's keys.

    To add a measure, subclass this class: set `name`, declare each option as a pydantic field, and
    implement `compute`, `get_identity` and `get_columns`. Then list the class in `registry.MEASURES`.

    Attributes:
        name: The name of the section, and the prefix of its cache files.
        repeatable: Whether a study file may have several such sections.
        supports_groups: Whether `compute` implements the key `by`.
        extra_splits: The splits besides `on` that `compute` reads. A change in one invalidates the cache.
    """

    name: ClassVar[str]
    repeatable: ClassVar[bool] = True
    supports_groups: ClassVar[bool] = False
    extra_splits: ClassVar[tuple[str, ...]] = ()

    on: Literal["train", "test"] = Field(default="train", description="The split to measure on.")
    by: Literal["domain", "label"] | None = Field(
        default=None, description="Also measure each group of examples that share this field."
    )
    over_epochs: bool = Field(default=False, description="Also measure each epoch's stored weights.")

    @abstractmethod
    def compute(self, context: MeasureContext) -> Record:
        """Measure `context.model` on `context.splits[self.on]`, and return a JSON record to cache."""

    @abstractmethod
    def get_identity(self) -> Record:
        """Return the options under literal keys. The cache file is named by their hash.

        Pass an option that is added later through `omit_unset`, so that cached results stay valid.
        """

    @abstractmethod
    def get_columns(self, record: Record) -> list[Column]:
        """Return the scalar results in a `record` of `compute`.

        The record has been read back from JSON, so infinity and NaN are strings. A column may hold those.
        """

    def estimate_cost(self, example_count: int) -> float | None:
        """Return the expected number of single-example forward passes, or None if there is no estimate."""
        return None

    def get_options(self) -> dict[str, Any]:
        """Return the measure's options as keywords, without the keys that only a study has."""
        return {name: value for name, value in self if name not in Measure.model_fields}

    def omit_unset(self, options: Record) -> Record:
        """Return the entries of `options` whose keys the study file sets, even if to their defaults."""
        return {key: value for key, value in options.items() if key in self.model_fields_set}

    def get_cache_key(
        self,
        splits: Mapping[str, MeasureSplit],
        checkpoint_name: str | None = None,
        unseen_domains: Sequence[str] = (),
    ) -> list[object]:
        """Return what a result depends on, besides the run's final weights and the examples of `on`.

        `checkpoint_name` is the file name of an epoch's weights, if those are measured instead.
        `unseen_domains` is as in `MeasureContext`, for a subclass that reads it.
        """
        grouping = None if self.by is None else (self.by, splits[self.on].metadata_digest)
        extra_digests = [splits[name].digest for name in self.extra_splits]
        return [grouping, self._get_verified_identity(), checkpoint_name, *extra_digests]

    def get_result_columns(self, record: Record) -> list[Column]:
        """Return `get_columns`, marked with the split, and with the strings "inf" and "nan" decoded."""
        columns = []
        for column in self.get_columns(record):
            if self.on == "test":
                column = replace(column, name=f"{column.name}_test", label=f"{column.label} on test data")
            columns.append(
                replace(column, value=decode_float(column.value), stderr=decode_float(column.stderr))
            )
        return columns

    def to_record(self) -> Record:
        """Return the section's settings, for the study's results."""
        return {"on": self.on, **self.get_identity(), "by": self.by, "over_epochs": self.over_epochs}

    def _get_verified_identity(self) -> Record:
        """Return `get_identity()`, or raise if it omits an option and so would reuse a wrong result."""
        identity = self.get_identity()
        for name, value in self.get_options().items():
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            if name not in identity and value != default:
                raise TypeError(f"{type(self).__name__}.get_identity() omits the option {name}={value!r}")
        return identity

    @model_validator(mode="after")
    def _validate_grouping(self) -> Self:
        if self.by is not None and not self.supports_groups:
            raise ValueError(f"{self.name} does not measure groups; remove by = {self.by!r}")
        return self


class FileMeasure(Measure):
    """A measure whose result is the file that `compute` writes to `context.output_path`."""

    @abstractmethod
    def is_complete(self, path: Path) -> bool:
        """Return whether `path` exists and holds a finished result."""

    def get_columns(self, record: Record) -> list[Column]:
        return []

    def get_cache_key(
        self,
        splits: Mapping[str, MeasureSplit],
        checkpoint_name: str | None = None,
        unseen_domains: Sequence[str] = (),
    ) -> list[object]:
        return [self._get_verified_identity(), *(splits[name].digest for name in self.extra_splits)]


def omit_none(record: Record) -> Record:
    """Return `record` without the keys whose value is None."""
    return {key: value for key, value in record.items() if value is not None}
