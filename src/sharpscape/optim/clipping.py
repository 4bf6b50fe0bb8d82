"""Gradient clipping as a part of an optimizer's step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer


def add_gradient_clipping(optimizer: Optimizer, max_norm: float) -> None:
    """Clip the total norm of the gradients that each step uses, without waiting for the device."""
    optimizer.register_step_pre_hook(partial(_clip_before_step, max_norm))


def _clip_before_step(
    max_norm: float, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Clip now, or after the step's closure has computed the gradients. `args[0]` is the optimizer."""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _clip_gradients(optimizer, max_norm)
        return None

    def compute_clipped_gradients() -> Any:
        loss = closure()
        _clip_gradients(optimizer, max_norm)
        return loss

    return args[:1], kwargs | {"closure": compute_clipped_gradients}


def _clip_gradients(optimizer: Optimizer, max_norm: float) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = get_total_norm([p.grad for p in parameters if p.grad is not None])
    # A GradScaler leaves the gradients of a fused optimizer scaled, and sets this attribute for the step.
    gradient_scale = getattr(optimizer, "grad_scale", None)
    clip_grads_with_norm_(parameters, max_norm, norm if gradient_scale is None else norm / gradient_scale)
