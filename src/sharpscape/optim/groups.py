"""Parameter groups: their construction from a model, and their momentum."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from sharpscape.core.errors import InputError
from sharpscape.core.models import unwrap_model
from sharpscape.engine.selection import resolve_rate_factors, select_tensor_names

ParameterGroup = dict[str, Any]

# The key of a group whose momentum is a multiple of the scheduled one.
MOMENTUM_FACTOR_KEY = "momentum_factor"


def group_parameters(
    model: nn.Module,
    learning_rate: float,
    weight_decay: float,
    rate_factors: Mapping[str, float],
    undecayed: Sequence[str | int],
) -> list[ParameterGroup]:
    """Group the trained parameters by learning rate and weight decay.

    Raises:
        InputError: A named layer does not exist, or no parameter is trainable.
    """
    parameters = dict(unwrap_model(model).named_parameters())
    factors = resolve_rate_factors(parameters, rate_factors)
    undecayed_names = set(select_tensor_names(parameters, undecayed) if undecayed else ())
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        group_learning_rate = learning_rate * factors.get(name, 1)
        group_weight_decay = 0.0 if name in undecayed_names else weight_decay
        if parameter.requires_grad and group_learning_rate:
            groups.setdefault((group_learning_rate, group_weight_decay), []).append(parameter)
    if not groups:
        raise InputError("the model has no parameter to train; all are frozen")
    return [{"params": group, "lr": key[0], "weight_decay": key[1]} for key, group in groups.items()]


def get_momentum(group: Mapping[str, Any]) -> float | None:
    """Return the group's β1 or momentum, or None if it has neither."""
    return group["betas"][0] if "betas" in group else group.get("momentum")


def set_momentum(groups: Sequence[ParameterGroup], momentum: float) -> None:
    """Set β1 or the momentum in each group that has one."""
    for group in groups:
        value = momentum * group.get(MOMENTUM_FACTOR_KEY, 1)
        if "betas" in group:
            group["betas"] = (value, *group["betas"][1:])
        elif "momentum" in group:
            group["momentum"] = value
