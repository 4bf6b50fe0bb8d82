"""What a user's function returns to a study or to a single command."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.random_state import fork_random_state
from sharpscape.data.examples import Examples
from sharpscape.losses.adapters import LossSpec
from sharpscape.results.data_summary import MetricSummary
from sharpscape.tasks.model_factory import ModelFactory
from sharpscape.tasks.user_code import compute_source_digest, find_function

DATA_SEED = 0  # under which the function is called for its data, so that every call gets the same

# The keys of a returned dict. A tuple has the first two or three.
_SPLIT_KEYS = ("train", "valid", "test")
_FIELD_KEYS = {"domain": "domains", "group": "groups"}
_METRIC_KEYS = ("metric", "higher_is_better", "metric_name")
_KEYS = ("model", *_SPLIT_KEYS, "loss", "batch_loss", *_FIELD_KEYS.values(), "classes", *_METRIC_KEYS)
_CONTRACT = "(model, train), (model, train, valid), or a dict with the keys model and train"
_RESERVED_METRIC_NAMES = ("loss", "log_loss", "balanced_accuracy")  # results.csv has such columns


@dataclass(frozen=True)
class Metric:
    compute: Callable[[Any, Any], Any]  # of the outputs and targets of all examples
    summary: MetricSummary


@dataclass(frozen=True, kw_only=True)
class FunctionResult:
    """The validated return value of the function `name`."""

    name: str
    source_digest: str  # of its module and all that it imports
    model: nn.Module | ModelFactory | None
    splits: Mapping[str, Any]  # each in a form that `as_examples` takes
    loss: LossSpec
    fields: Mapping[str, Mapping[str, Sequence[str]]]  # by "domain" or "group", then by split
    classes: Sequence[str] | None
    metric: Metric | None

    def get_field(self, field_name: str, split_name: str, examples: Examples) -> list[str]:
        """Return the field's value for each of the split's `examples`, which a sampler may have selected."""
        key = _FIELD_KEYS.get(field_name)
        if field_name not in self.fields:
            advice = f"; return it as {key!r}" if key else ""
            raise InputError(f"{self.name} gives its examples no {field_name}{advice}")
        values = self.fields[field_name][split_name]
        if len(values) != examples.dataset_size:
            raise InputError(
                f"{self.name} returns {len(values):,} {key} for {examples.dataset_size:,} {split_name} "
                "examples; give one for each"
            )
        return [values[index] for index in examples.dataset_indices.tolist()]


def call_user_function(name: str, base_directory: Path, seed: int = DATA_SEED) -> FunctionResult:
    with fork_random_state(seed):  # the module may draw random numbers when it is imported
        # Hashing evicts edited modules, so that the code that runs is the code that was hashed.
        source_digest = compute_source_digest(name, base_directory)
        function = find_function(name, base_directory)
        try:
            inspect.signature(function).bind()
        except TypeError:
            raise InputError(f"{name} must take no arguments and return {_CONTRACT}") from None
        result = function()
    if isinstance(result, tuple | list) and len(result) in (2, 3):
        result = dict(zip(_KEYS, result, strict=False))
    if not isinstance(result, Mapping):
        raise InputError(f"{name} must return {_CONTRACT}")
    for key in result:
        if key not in _KEYS:
            raise InputError(f"{name} returns the unknown key {key!r}; {format_suggestion(str(key), _KEYS)}")
    result = {key: value for key, value in result.items() if value is not None}
    if "train" not in result or ("model" in result and not callable(result["model"])):
        raise InputError(f"{name} must return {_CONTRACT}")
    splits = {key: result[key] for key in _SPLIT_KEYS if key in result}
    return FunctionResult(
        name=name,
        source_digest=source_digest,
        model=result.get("model"),
        splits=splits,
        loss=LossSpec(result.get("loss"), result.get("batch_loss")),
        fields={
            field_name: _parse_field(name, key, result[key], list(splits))
            for field_name, key in _FIELD_KEYS.items()
            if key in result
        },
        classes=_parse_classes(name, result["classes"]) if "classes" in result else None,
        metric=_parse_metric(name, result),
    )


def _parse_field(name: str, key: str, values: Any, split_names: list[str]) -> dict[str, list[str]]:
    values_by_split = values if isinstance(values, Mapping) else {"train": values}
    if set(values_by_split) != set(split_names):
        raise InputError(
            f"{name} must return {key} as a dict with a list for each of {', '.join(split_names)}"
        )
    return {split_name: _parse_names(name, key, values_by_split[split_name]) for split_name in split_names}


def _parse_classes(name: str, values: Any) -> list[str]:
    classes = _parse_names(name, "classes", values)
    if len(set(classes)) < len(classes):
        raise InputError(f"{name} returns a name twice in classes; make them distinct")
    return classes


def _parse_names(name: str, key: str, values: Any) -> list[str]:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values, dtype=object)
    if array.ndim != 1:
        raise InputError(f"{name} must return {key} as a flat list of names or numbers")
    # NaN, which pandas has for an empty cell, is the only value that differs from itself.
    if any(value is None or value == "" or value != value for value in array):
        raise InputError(f"{name} returns an empty value in {key}; fill it in")
    return [str(value.item() if isinstance(value, Tensor) else value) for value in array]


def _parse_metric(name: str, result: Mapping[str, Any]) -> Metric | None:
    if not result.keys() & _METRIC_KEYS:
        return None
    function = result.get("metric")
    if not callable(function):
        raise InputError(f"{name} must return metric as a function of the outputs and the targets")
    if not isinstance(result.get("higher_is_better"), bool):
        raise InputError(f"{name} returns a metric, so it must also return higher_is_better as True or False")
    metric_name = result.get("metric_name", getattr(function, "__name__", None))
    if (
        not isinstance(metric_name, str)
        or not metric_name.isidentifier()
        or metric_name in _RESERVED_METRIC_NAMES
    ):
        raise InputError(
            f'{name} must return a metric_name such as "rmse": an identifier other than '
            f"{', '.join(_RESERVED_METRIC_NAMES)}; got {metric_name!r}"
        )
    return Metric(function, MetricSummary(metric_name, result["higher_is_better"]))
