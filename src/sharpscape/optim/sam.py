"""Sharpness-aware minimization (Foret et al. 2021), and its adaptive form (Kwon et al. 2021)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.validation import PositiveFloat, validate_value

# Radii of the perturbation, as in the two papers. The adaptive one is relative to each weight's magnitude.
_DEFAULT_RHO = 0.05
_DEFAULT_ADAPTIVE_RHO = 0.5
_ADAPTIVE_SCALE_OFFSET = 0.01  # added to |w| in the adaptive form, so that a zero weight can be perturbed
_MIN_GRADIENT_NORM = 1e-30  # avoids a division by zero


class SAM(Optimizer):
    """Steps `base` with the gradient at a point `rho` away along the gradient.

    `step` needs a closure that zeroes the gradients, computes the loss and calls `backward`. It runs twice,
    and the model's buffers, such as batch norm statistics, keep only the update of the first call.

    Args:
        model: The model whose parameters `base` updates.
        base: The optimizer that takes the step. SAM shares its parameter groups and its state.
        rho: The radius of the perturbation. The default is 0.05, or 0.5 if `adaptive`.
        adaptive: Scale the perturbation by the magnitude of each weight (ASAM).

    Raises:
        InputError: `rho` is not a positive number.
    """

    def __init__(
        self, model: nn.Module, base: Optimizer, rho: float | None = None, adaptive: bool = False
    ) -> None:
        if rho is None:
            rho = _DEFAULT_ADAPTIVE_RHO if adaptive else _DEFAULT_RHO
        # In a parameter group, the settings are part of the state dict.
        base.param_groups[0].update(sam_rho=validate_value("rho", rho, PositiveFloat), sam_adaptive=adaptive)
        super().__init__(base.param_groups, base.defaults)
        self.model = model
        self.base = base
        self._share_base_state()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"model": self.model, "base": self.base}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the result of the first call of `closure`.

        Raises:
            InputError: `closure` is None.
        """
        if closure is None:
            raise InputError(
                "SAM needs two gradients: pass step a closure that computes the loss and calls backward"
            )
        with torch.enable_grad():
            loss = closure()
        parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        backups = [(tensor, tensor.clone()) for tensor in (*parameters, *self.model.buffers())]
        settings = self.param_groups[0]
        scales = [
            p.abs().add_(_ADAPTIVE_SCALE_OFFSET) if settings["sam_adaptive"] else 1.0 for p in parameters
        ]
        directions = [p.grad * scale for p, scale in zip(parameters, scales, strict=True)]
        norm = torch.nn.utils.get_total_norm(directions).clamp_min(_MIN_GRADIENT_NORM)
        step_size = settings["sam_rho"] / norm
        try:
            for parameter, direction, scale in zip(parameters, directions, scales, strict=True):
                parameter += direction.mul_(step_size).mul_(scale)
            self.zero_grad()
            with torch.enable_grad():
                closure()
        finally:
            for tensor, backup in backups:
                tensor.copy_(backup)
        self.base.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)
        self._share_base_state()

    def _share_base_state(self) -> None:
        self.param_groups = self.base.param_groups
        self.state = self.base.state
