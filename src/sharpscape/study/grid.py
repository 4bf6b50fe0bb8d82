"""A study's grid, and its expansion into runs."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, create_model

from sharpscape.core.errors import InputError
from sharpscape.core.validation import Config, Seed
from sharpscape.optim.factory import BaseOptimizerName, OptimizerName
from sharpscape.optim.schedules import DEFAULT_WARMUP_FRACTION, ScheduleName
from sharpscape.results.run_labels import TUNED
from sharpscape.storage.serialization import Record
from sharpscape.tasks.base import SCRATCH, RunSpec, Task
from sharpscape.tasks.model_factory import PRETRAINED_KEYWORD, normalize_network_name
from sharpscape.training.recipe import Recipe
from sharpscape.training.settings import (
    AdamBeta2,
    AdamEpsilon,
    BatchSize,
    EpochCount,
    GradientNorm,
    LabelSmoothing,
    LearningRate,
    Momentum,
    Period,
    Rho,
    SelectionMetric,
    TrainingPrecision,
    WarmupFraction,
    WeightDecay,
    find_unused_settings,
)
from sharpscape.tuning.trial import TUNED_SETTINGS

MAX_RUNS = 10_000  # a guard against a mistyped grid, whose expansion could exhaust the memory

_DEFAULTS = Recipe().settings()
# Always among a run's settings. The others are included only where they differ from their defaults.
_MAIN_SETTINGS = (
    "optimizer",
    "learning_rate",
    "momentum",
    "batch_size",
    "epochs",
    "seed",
    "schedule",
    "weight_decay",
)


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _convert_to_lowercase(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _wrap_layer_list(value: object) -> object:
    """A list of layers is one value of `freeze`, and a list of such lists is an axis."""
    return [value] if isinstance(value, list) and all(isinstance(item, str) for item in value) else value


T = TypeVar("T")

# One value, or a list of values to cross with the other axes.
Axis = Annotated[list[T], BeforeValidator(_wrap_in_list), Field(min_length=1)]

_Tuned = Literal["tuned"]
_Lowercase = BeforeValidator(_convert_to_lowercase)
_NetworkName = Annotated[str, AfterValidator(normalize_network_name)]
_LayerList = Annotated[list[str], BeforeValidator(_wrap_in_list)]

# The type of one value of each setting of a recipe. Their order is that in which the runs vary.
_RECIPE_AXES: dict[str, Any] = {
    "optimizer": Annotated[OptimizerName, _Lowercase],
    "learning_rate": LearningRate | _Tuned,
    "momentum": Momentum | _Tuned,
    "batch_size": BatchSize | _Tuned,
    "epochs": EpochCount,
    "seed": Seed,
    "schedule": Annotated[Literal[ScheduleName, _Tuned], _Lowercase],
    "weight_decay": WeightDecay | _Tuned,
    "lowest_momentum": Momentum,
    "period": Period,
    "accumulate": BatchSize,
    "precision": TrainingPrecision,
    "rho": Rho,
    "base_optimizer": Annotated[BaseOptimizerName, _Lowercase],
    "choose_by": SelectionMetric,
    "warmup_fraction": WarmupFraction,
    "max_grad_norm": GradientNorm,
    "label_smoothing": LabelSmoothing,
    "adam_beta2": AdamBeta2,
    "adam_epsilon": AdamEpsilon,
}


def create_grid_class(task_class: type[Task]) -> type[Config]:
    """Return the model of one [grid] block, with the task's keys. A key that is left out is None."""

    def define_axis(value_type: Any, default: list[Any] | None = None) -> Any:
        return Axis[value_type] | None, default

    fields: dict[str, Any] = {
        "network": define_axis(_NetworkName, [task_class.default_network]),
        **{name: define_axis(value_type) for name, value_type in task_class.network_axes.items()},
        "options": (dict[str, Axis[JsonValue]], {}),
        "weights": define_axis(str),
        "freeze": (Annotated[Axis[_LayerList] | None, BeforeValidator(_wrap_layer_list)], None),
        **{name: define_axis(value_type) for name, value_type in task_class.augmentation_axes.items()},
    }
    for name, value_type in _RECIPE_AXES.items():
        fields[name] = define_axis(value_type, [_DEFAULTS[name]] if name in _MAIN_SETTINGS else None)
    return create_model("Grid", __base__=Config, **fields)


def expand_grid(block: Record, task: Task) -> Iterator[RunSpec]:
    """Yield a run for each combination of the axes in `block`, which has every key of the grid."""
    options = block["options"]
    axes = {name: values for name, values in block.items() if values and name != "options"}
    # A key such as `width` may be given as an option instead.
    unused_network_axes = task.network_axes.keys() - axes.keys()
    reserved_names = {PRETRAINED_KEYWORD, *task.provided_keywords, *block, *_DEFAULTS} - unused_network_axes
    conflicts = sorted(options.keys() & reserved_names)
    if conflicts:
        raise InputError(f"grid.options.{conflicts[0]} has the name of one of the study's own settings")
    if any(axes.get("freeze", ())) and set(axes.get("weights", ())) <= {SCRATCH}:
        raise InputError("freeze keeps layers at given weights, so it needs weights too")

    axes = {"network": axes["network"]} | options | axes
    run_count = math.prod(map(len, axes.values()))
    if run_count > MAX_RUNS:
        raise InputError(f"the grid has {run_count:,} runs and the limit is {MAX_RUNS:,}; shorten its lists")
    for values in itertools.product(*axes.values()):
        yield _create_run(dict(zip(axes, values, strict=True)), {*task.network_axes, *options}, task)


def get_fixed_settings(run: RunSpec) -> Record:
    """Return the run's training settings without those that are to be tuned."""
    return {name: value for name, value in run.training.items() if value != TUNED}


def is_tuned(run: RunSpec) -> bool:
    return TUNED in run.training.values()


def _create_run(point: Record, option_names: set[str], task: Task) -> RunSpec:
    options = {name: value for name, value in point.items() if name in option_names}
    training = _normalize_training_settings({name: point[name] for name in _DEFAULTS if name in point})
    augmentation = {name: point[name] for name in task.augmentation_axes if point.get(name)}
    weights = point.get("weights", SCRATCH)
    frozen_layers = point.get("freeze", []) if weights != SCRATCH else []

    factors = {"network": point["network"], **options}
    if "weights" in point:
        factors["weights"] = weights
    if frozen_layers:
        factors["freeze"] = " ".join(frozen_layers)
    factors |= augmentation | training
    if frozen_layers:
        training["rate_factors"] = dict.fromkeys(frozen_layers, 0.0)
    return RunSpec(point["network"], options, training, factors, weights, augmentation)


def _normalize_training_settings(settings: Record) -> Record:
    """Validate `settings`, and drop those without effect, which would give one training a second ID."""
    if settings["schedule"] == TUNED:
        settings |= dict.fromkeys(TUNED_SETTINGS, TUNED)
    unused_names = set(find_unused_settings(_DEFAULTS | settings))
    if settings.get("warmup_fraction") == DEFAULT_WARMUP_FRACTION:
        unused_names.add("warmup_fraction")
    settings = {
        name: value
        for name, value in settings.items()
        if name in _MAIN_SETTINGS or (name not in unused_names and value != _DEFAULTS[name])
    }
    optimizer = settings["optimizer"]
    if TUNED not in settings.values():
        Recipe(**settings)
    elif optimizer not in get_args(BaseOptimizerName):
        choices = ", ".join(get_args(BaseOptimizerName))
        raise InputError(f"the optimizer of a tuned run must be one of {choices}, got {optimizer!r}")
    return settings
