"""Scheduled steps and state serialization for any optimizer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback
from sharpscape.optim.custom import normalize_values, require_json_values
from sharpscape.optim.gdtuo import GDTUO
from sharpscape.optim.groups import ParameterGroup, set_momentum
from sharpscape.optim.kfac import KFAC
from sharpscape.optim.sam import SAM

_ATTRIBUTE = "attribute"  # in the name of a stored value, in place of a parameter's index


class Stepper:
    """Steps an optimizer at a scheduled learning rate and momentum, and flattens its state for storage."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.learns_hyperparameters = isinstance(optimizer, GDTUO)
        self._update_optimizer = optimizer.base if isinstance(optimizer, SAM) else optimizer
        self._needs_closure = _needs_closure(optimizer)
        self._peak_learning_rates = [group["lr"] for group in optimizer.param_groups]

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return self.optimizer.fallbacks if isinstance(self.optimizer, KFAC) else ()

    def step(self, closure: Callable[[], Tensor], learning_rate_factor: float, momentum: float) -> None:
        """Take one step. `learning_rate_factor` multiplies the initial learning rate of each group."""
        if not self.learns_hyperparameters:
            for group, peak in zip(self.optimizer.param_groups, self._peak_learning_rates, strict=True):
                group["lr"] = peak * learning_rate_factor
            set_momentum(self.optimizer.param_groups, momentum)
        if self._needs_closure:
            self.optimizer.step(torch.enable_grad()(closure))  # type: ignore[arg-type]
        else:
            closure()
            self.optimizer.step()

    @contextmanager
    def use_training_mode(self) -> Iterator[None]:
        """Prepare the optimizer for a series of steps.

        GDTUO writes its hyperparameters to its groups only afterwards. An optimizer with `train` and `eval`,
        such as a schedule-free one, has the weights for validation only afterwards.
        """
        optimizer = self._update_optimizer
        with ExitStack() as stack:
            if isinstance(optimizer, GDTUO):
                stack.enter_context(optimizer.defer_host_reads())
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                optimizer.train()
                stack.callback(optimizer.eval)
            yield

    def close(self) -> None:
        """Remove the optimizer's hooks from the model."""
        if isinstance(self.optimizer, KFAC):
            self.optimizer.close()

    def get_parameter_groups(self) -> list[ParameterGroup]:
        return self.optimizer.state_dict()["param_groups"]

    def get_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the other values of the state, each named "PARAMETER_INDEX.KEY".

        Raises:
            InputError: A value is neither a tensor nor JSON.
        """
        state = self.optimizer.state_dict()["state"]
        if not all(isinstance(index, int) for index in state):
            raise InputError(
                f"{type(self.optimizer).__name__} has state that belongs to no parameter, which a checkpoint "
                "cannot store; train without out"
            )
        entries = {
            f"{index}.{key}": value
            for index, parameter_state in state.items()
            for key, value in parameter_state.items()
        }
        if _is_user_class(self._update_optimizer):  # it may count its steps in an attribute
            attributes = vars(self._update_optimizer).items()
            entries |= {
                f"{_ATTRIBUTE}.{name}": value
                for name, value in attributes
                if isinstance(value, int | float | Tensor)
            }
        tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        values = {name: value for name, value in entries.items() if name not in tensors}
        require_json_values(values, f"the state {{name}} of {type(self.optimizer).__name__}")
        return tensors, values

    def load_state(self, entries: dict[str, Any], groups: list[ParameterGroup]) -> None:
        """Restore the union of what `get_state` returned, and the result of `get_parameter_groups`."""
        state: dict[int, dict[str, Any]] = {}
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for name, value in entries.items():
            index, key = name.split(".", 1)
            if index == _ATTRIBUTE:
                setattr(self._update_optimizer, key, value)
                continue
            parameter = parameters[int(index)]
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                # Fused updates need each state tensor in its parameter's memory format.
                value = torch.empty_like(parameter).copy_(value)
            state.setdefault(int(index), {})[key] = value
        self.optimizer.load_state_dict(
            {"state": state, "param_groups": [normalize_values(group) for group in groups]}
        )


def _is_user_class(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.partition(".")[0] not in ("torch", "sharpscape")


def _needs_closure(optimizer: Optimizer) -> bool:
    """A user's class may lack an optional `closure`, or ignore it."""
    if not _is_user_class(optimizer) or isinstance(optimizer, SAM | KFAC | GDTUO):
        return True
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
