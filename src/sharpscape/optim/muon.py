"""Muon (Jordan et al. 2024) for weight matrices and AdamW for the other parameters, as one optimizer."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sharpscape.core.errors import InputError

# The Newton-Schulz iteration, with the defaults of torch.optim.Muon.
_ITERATION_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5
_MIN_NORM = 1e-7  # avoids a division by zero

_UPDATE_RMS = 0.2  # that of a typical AdamW update, so that one learning rate suits both

# Their parameters may have several axes, but are not linear maps.
_NON_MATRIX_MODULES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


class Muon(Optimizer):
    """Takes Muon's step in the groups with `orthogonalize=True`, and AdamW's in the others.

    torch.optim.Muon takes only 2-D parameters, and iterates in bfloat16 even on a CPU that emulates it.

    Args:
        params: Parameter groups, such as those of `split_matrix_groups`.
        lr: The learning rate of both methods.
        betas: Muon's Nesterov momentum, which is also AdamW's β1, and AdamW's β2.
        eps: AdamW's ε.
        weight_decay: The decoupled weight decay.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # With `fused`, `load_state_dict` puts the step counts on their parameters' devices.
        super().__init__(params, defaults | {"orthogonalize": False, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the result of `closure`, if any.

        Raises:
            InputError: A gradient is sparse or complex.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            gradients = {p: p.grad for p in group["params"] if p.grad is not None}
            if any(gradient.is_sparse or gradient.is_complex() for gradient in gradients.values()):
                raise InputError("optimizer='muon' needs dense, real gradients; use optimizer='sgd'")
            if group["orthogonalize"]:
                self._step_muon(group, gradients)
            else:
                self._step_adamw(group, gradients)
        return loss

    def _step_muon(self, group: dict[str, Any], gradients: dict[Tensor, Tensor]) -> None:
        momentum = group["betas"][0]
        for parameter, gradient in gradients.items():
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            state["momentum_buffer"].lerp_(gradient, 1 - momentum)
            update = orthogonalize_matrix(gradient.lerp(state["momentum_buffer"], momentum).flatten(1))
            step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(update.shape))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.sub_(update.reshape(parameter.shape), alpha=step_size)

    def _step_adamw(self, group: dict[str, Any], gradients: dict[Tensor, Tensor]) -> None:
        states = [self.state[parameter] for parameter in gradients]
        for parameter, state in zip(gradients, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        torch.optim.functional.adamw(
            params=list(gradients),
            grads=list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1, and keep its singular vectors."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix of the shorter axis is the smaller one
        return orthogonalize_matrix(matrix.T).T
    a, b, c = _ITERATION_COEFFICIENTS
    x = matrix.to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    x = x / x.norm().clamp_min(_MIN_NORM)
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def count_orthogonalization_flops(parameter: Tensor) -> int:
    """Return the floating-point operations of the matrix products in one Muon step for `parameter`."""
    short_side, long_side = sorted(parameter.flatten(1).shape)
    return _ITERATION_COUNT * 2 * short_side**2 * (2 * long_side + short_side)


def split_matrix_groups(model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split each group into the weight matrices, with `orthogonalize=True`, and the other parameters.

    A convolution's kernel is a matrix with one row for each entry of its first axis.
    """
    excluded = {
        parameter
        for module in model.modules()
        if isinstance(module, _NON_MATRIX_MODULES)
        for parameter in module.parameters()
    }

    def is_matrix(parameter: Tensor) -> bool:
        return parameter.ndim > 1 and 1 < len(parameter) < parameter.numel() and parameter not in excluded

    split_groups = [
        group | {"params": [p for p in group["params"] if is_matrix(p) == flag], "orthogonalize": flag}
        for group in groups
        for flag in (True, False)
    ]
    return [group for group in split_groups if group["params"]]
