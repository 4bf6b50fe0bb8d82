"""The description of a user's optimizer, from which a recipe creates a new one for any copy of the model."""

import inspect
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.models import unwrap_model
from sharpscape.core.validation import Float, validate_value
from sharpscape.optim.groups import MOMENTUM_FACTOR_KEY, ParameterGroup, get_momentum, set_momentum
from sharpscape.storage.serialization import declare_keys

# Entries of a group that are not settings, unless the optimizer's defaults have them too.
_PARAMETER_KEYS = ("params", "param_names", MOMENTUM_FACTOR_KEY)
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")

_SCALED_SETTING_TYPES = {"betas": tuple[Float, ...], "momentum": Float | None, "weight_decay": Float | None}
_STORED_INFINITIES = {"inf": math.inf, "-inf": -math.inf}


@declare_keys("parameter_names", "settings")
@dataclass(frozen=True)
class CustomGroup:
    parameter_names: tuple[str, ...]
    settings: dict[str, Any]  # without the learning rate, which is the recipe's

    def __post_init__(self) -> None:
        object.__setattr__(self, "settings", normalize_values(self.settings))
        for name, annotation in _SCALED_SETTING_TYPES.items():
            if name in self.settings:
                validate_value(f"the optimizer's {name}", self.settings[name], annotation)


@declare_keys("class_path", "arguments", "groups", unstored=["optimizer_class"])
@dataclass(frozen=True)
class CustomOptimizer:
    """An optimizer's class, constructor arguments and parameter groups, without its state and hooks."""

    class_path: str  # module and qualified name
    arguments: dict[str, Any]
    groups: tuple[CustomGroup, ...]
    optimizer_class: type[Optimizer] | None = field(default=None, compare=False)  # None if read from a file

    def __post_init__(self) -> None:
        object.__setattr__(self, "arguments", normalize_values(self.arguments))

    @property
    def class_name(self) -> str:
        return self.class_path.rpartition(".")[2]

    @property
    def momenta(self) -> list[float]:
        """The distinct momenta of the groups, in descending order. Empty if the optimizer has none."""
        values = {get_momentum(group.settings) for group in self.groups}
        return sorted((value for value in values if value is not None), reverse=True)

    @property
    def weight_decays(self) -> list[float]:
        """The distinct weight decays of the groups, in descending order. Empty if the optimizer has none."""
        values = {group.settings.get("weight_decay") for group in self.groups}
        return sorted((value for value in values if value is not None), reverse=True)

    def create_optimizer(self, model: nn.Module, groups: list[ParameterGroup], momentum: float) -> Optimizer:
        """Create the optimizer for the parameters of `groups`, with the learning rates of `groups`.

        Their weight decay and `momentum` replace the largest stored ones, and the others keep their ratios.
        A parameter that no stored group has gets the settings of the group with the most values.

        Raises:
            InputError: The class is not imported or rejects the settings.
        """
        parameters = dict(unwrap_model(model).named_parameters())
        stored_names = {name for group in self.groups for name in group.parameter_names}
        other_names = tuple(name for name in parameters if name not in stored_names)
        largest_group = max(
            self.groups,
            key=lambda group: sum(
                parameters[name].numel() for name in group.parameter_names if name in parameters
            ),
        )
        new_groups = []
        for stored_group in (*self.groups, CustomGroup(other_names, largest_group.settings)):
            members = [parameters[name] for name in stored_group.parameter_names if name in parameters]
            for group in groups:
                group_parameters = set(group["params"])
                selected = [parameter for parameter in members if parameter in group_parameters]
                if selected:
                    settings = self._scale_settings(stored_group.settings, group["weight_decay"])
                    new_groups.append(settings | {"params": selected, "lr": group["lr"]})
        set_momentum(new_groups, momentum)
        optimizer_class = self.optimizer_class or _find_optimizer_class(self.class_path)
        try:
            return optimizer_class(new_groups, **self.arguments)
        except Exception as error:  # a user's constructor may raise anything
            cause = " ".join(str(error).split())
            raise InputError(
                f"cannot create another {self.class_name} from its parameter groups and defaults: {cause}"
            ) from error

    def require_storable(self) -> None:
        """Raise `InputError` if a setting has no JSON form."""
        for settings in (self.arguments, *(group.settings for group in self.groups)):
            require_json_values(settings, f"the setting {{name}} of {self.class_name}")

    def _scale_settings(self, settings: dict[str, Any], weight_decay: float) -> dict[str, Any]:
        settings = dict(settings)
        if settings.get("weight_decay") is not None:
            largest = self.weight_decays[0]
            if settings["weight_decay"] == largest:
                settings["weight_decay"] = weight_decay
            else:
                settings["weight_decay"] *= weight_decay / largest
        momentum = get_momentum(settings)
        if momentum is not None and momentum != self.momenta[0]:
            settings[MOMENTUM_FACTOR_KEY] = momentum / self.momenta[0]
        return settings


def describe_optimizer(optimizer: Optimizer, model: nn.Module) -> CustomOptimizer:
    """Describe `optimizer` for those of its parameters that are in `model`."""
    names = {parameter: name for name, parameter in unwrap_model(model).named_parameters()}
    ignored_keys = {"lr", *_PARAMETER_KEYS, *(set(_SCHEDULER_KEYS) - optimizer.defaults.keys())}
    groups = []
    for group in optimizer.param_groups:
        settings = {key: value for key, value in group.items() if key not in ignored_keys}
        if "max_momentum" in group.keys() & ignored_keys:  # a scheduler has changed the momentum
            set_momentum([settings], group["max_momentum"])
        parameter_names = tuple(names[parameter] for parameter in group["params"] if parameter in names)
        if parameter_names:
            groups.append(CustomGroup(parameter_names, settings))
    optimizer_class = type(optimizer)
    return CustomOptimizer(
        _format_class_path(optimizer_class), _read_arguments(optimizer), tuple(groups), optimizer_class
    )


def require_json_values(values: Mapping[str, Any], subject: str) -> None:
    """Raise `InputError` for a value without a JSON form. `subject` has the placeholder {name}."""
    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError:
            raise InputError(
                f"{subject.format(name=repr(name))} is a {type(value).__name__} that a file cannot store; "
                "use the recipe without save and out"
            ) from None


def _read_arguments(optimizer: Optimizer) -> dict[str, Any]:
    """Return the constructor's arguments, from `defaults` or else from attributes with their names."""
    values = vars(optimizer) | optimizer.defaults
    _, *parameters = inspect.signature(type(optimizer)).parameters.values()
    return {
        parameter.name: values[parameter.name]
        for parameter in parameters
        if parameter.name in values
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def normalize_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert scalar tensors to numbers, and undo what JSON does to tuples and infinities."""

    def normalize_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(normalize_value, value))
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Tensor):
            return value.item() if value.numel() == 1 else value
        if isinstance(value, str):
            return _STORED_INFINITIES.get(value, value)
        return value

    return {name: normalize_value(value) for name, value in values.items()}


def _find_optimizer_class(class_path: str) -> type[Optimizer]:
    """Search the classes that are already imported, so that reading a recipe file imports nothing."""
    for optimizer_class in _iterate_subclasses(Optimizer):
        if _format_class_path(optimizer_class) == class_path:
            return optimizer_class
    raise InputError(f"the recipe's optimizer is {class_path}; import that class before training")


def _iterate_subclasses(base_class: type[Optimizer]) -> Iterator[type[Optimizer]]:
    """Yield the latest definitions first, since a notebook may redefine a class."""
    for subclass in reversed(base_class.__subclasses__()):
        yield subclass
        yield from _iterate_subclasses(subclass)


def _format_class_path(optimizer_class: type[Optimizer]) -> str:
    return f"{optimizer_class.__module__}.{optimizer_class.__qualname__}"
