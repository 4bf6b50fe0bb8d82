"""The recipe settings that the argument `optimizer` of `tune` and `range_test` implies."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.models import unwrap_model
from sharpscape.core.validation import validate_value
from sharpscape.optim.custom import describe_optimizer
from sharpscape.optim.factory import BaseOptimizerName
from sharpscape.optim.gdtuo import GDTUO
from sharpscape.optim.groups import ParameterGroup
from sharpscape.optim.kfac import KFAC
from sharpscape.optim.sam import SAM
from sharpscape.training.recipe import Recipe

_UNSUPPORTED_CLASSES = {
    torch.optim.Rprop: "reads its learning rate only at the first step",
    GDTUO: "learns its own learning rate",
    KFAC: "would record the trials through its hooks on the model",
}


def infer_optimizer_settings(optimizer: str | Optimizer, model: nn.Module) -> dict[str, Any]:
    """Return the optimizer's name, or for a torch optimizer the settings of a recipe that reproduces it.

    Raises:
        InputError: The optimizer has no learning rate to tune, or cannot be reproduced.
    """
    if not isinstance(optimizer, Optimizer):
        return {"optimizer": validate_value("the optimizer to tune", optimizer, BaseOptimizerName)}
    if isinstance(optimizer, SAM):
        group = optimizer.param_groups[0]
        return infer_optimizer_settings(optimizer.base, model) | {
            "optimizer": "asam" if group["sam_adaptive"] else "sam",
            "base_optimizer": "custom",
            "rho": group["sam_rho"],
        }
    _require_tunable(optimizer)
    rate_factors = _infer_rate_factors(optimizer, model)
    custom_optimizer = describe_optimizer(optimizer, model)
    momentum = max(custom_optimizer.momenta, default=0.0)
    settings = {
        "optimizer": "custom",
        "custom_optimizer": custom_optimizer,
        "momentum": momentum,
        "weight_decay": max(custom_optimizer.weight_decays, default=0.0),
        "rate_factors": rate_factors,
    }
    if settings["weight_decay"]:  # for a later change of the optimizer, which drops `custom_optimizer`
        undecayed_groups = (
            group for group in custom_optimizer.groups if not group.settings.get("weight_decay")
        )
        settings["undecayed"] = tuple(name for group in undecayed_groups for name in group.parameter_names)
    _require_same_attributes(optimizer, Recipe().changed(**settings).make_optimizer(model))
    return settings


def _require_tunable(optimizer: Optimizer) -> None:
    class_name = type(optimizer).__name__
    for optimizer_class, cause in _UNSUPPORTED_CLASSES.items():
        if isinstance(optimizer, optimizer_class):
            raise InputError(f"{class_name} {cause}, so it cannot be tuned; pass another optimizer")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise InputError(f"optimizer must have a learning rate, but a group of {class_name} has no 'lr'")


def _require_same_attributes(optimizer: Optimizer, new_optimizer: Optimizer) -> None:
    """Detect an argument that the constructor stored under another name, and that would take its default."""
    if len(optimizer.state) > len(new_optimizer.state):
        return  # it has taken steps, which may have changed its attributes
    for name, value in vars(new_optimizer).items():
        original_value = vars(optimizer).get(name, value)
        if isinstance(original_value, int | float | str) and original_value != value:
            raise InputError(
                f"a new {type(optimizer).__name__} has {name}={value!r} instead of {original_value!r}; "
                "store each constructor argument in defaults, or in an attribute with the argument's name"
            )


def _infer_rate_factors(optimizer: Optimizer, model: nn.Module) -> dict[str, float]:
    """Return each parameter's learning rate over the largest, where that is not 1."""
    groups = optimizer.param_groups
    groups_by_parameter = {parameter: group for group in groups for parameter in group["params"]}
    groups_by_name = {
        name: groups_by_parameter.get(parameter)
        for name, parameter in unwrap_model(model).named_parameters()
        if parameter.requires_grad
    }
    if not any(groups_by_name.values()):
        raise InputError("optimizer contains none of the trainable parameters of model")
    peak = max(map(_get_learning_rate, groups)) or 1
    learning_rates = {name: _get_learning_rate(group) for name, group in groups_by_name.items()}
    return {name: value / peak for name, value in learning_rates.items() if value != peak}


def _get_learning_rate(group: ParameterGroup | None) -> float:
    """Return the learning rate before any scheduler changed it, or 0 for a parameter without a group."""
    if group is None:
        return 0.0
    return float(group["initial_lr" if "initial_lr" in group else "lr"])
