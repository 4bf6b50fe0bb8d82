"""Adam whose learning rate and betas are trained by a second Adam (Chandra et al. 2022), in closed form."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer

from sharpscape.core.devices import copy_to_device
from sharpscape.core.random_state import CPU
from sharpscape.core.torch_internals import (
    foreach_add_,
    foreach_addcdiv_,
    foreach_addcmul_,
    foreach_clamp_max_,
    foreach_clamp_min,
    foreach_div,
    foreach_mul,
    foreach_mul_,
    foreach_sqrt_,
)
from sharpscape.core.validation import PositiveFloat, validate_value

_Beta = Annotated[PositiveFloat, Field(lt=1)]  # β = (tanh b + 1) / 2 reaches neither 0 nor 1

# Adam's defaults. The second Adam keeps these betas, and ε is also the initial second moment of both.
_EPSILON = 1e-8
_ADAM_BETAS = (0.9, 0.999)

_GRADIENT_LIMIT = 1.0  # of each element of a gradient or hypergradient, as in Milling et al. (2024)
_MIN_DENOMINATOR = 1e-30  # avoids a division by zero
_HYPERPARAMETER_COUNT = 3  # α, b1 and b2


class _Hyperparameters(NamedTuple):
    """A group's α, β1 and β2, and the second Adam's moments for α, b1 and b2, in float64."""

    values: Tensor
    m: Tensor
    v: Tensor

    @classmethod
    def from_group(cls, group: dict[str, Any]) -> Self:
        # MPS has no float64.
        device = next((p.device for p in group["params"] if p.device.type != "mps"), CPU)
        rows = [(group["lr"], *group["betas"]), group["hyper_m"], group["hyper_v"]]
        return cls(*copy_to_device(torch.tensor(rows, dtype=torch.float64), device))

    def write_to_group(self, group: dict[str, Any]) -> None:
        (learning_rate, *betas), m, v = torch.stack(self).tolist()
        group.update(lr=learning_rate, betas=betas, hyper_m=m, hyper_v=v)

    def take_step(self, hypergradients: Tensor, learning_rate: float, t: int) -> None:
        """Take one step of the second Adam, in place."""
        beta1, beta2 = _ADAM_BETAS
        self.m.lerp_(hypergradients, 1 - beta1)
        self.v.lerp_(hypergradients.square(), 1 - beta2)
        denominators = (self.v / (1 - beta2**t)).sqrt() + _EPSILON
        updates = learning_rate / (1 - beta1**t) * self.m / denominators
        self.values[:1] -= updates[:1]
        # (tanh b + 1) / 2 is the logistic function of 2b.
        self.values[1:] = (self.values[1:].logit() - 2 * updates[1:]).sigmoid()


class GDTUO(Optimizer):
    """Adam in which each parameter group learns its `lr` and `betas`, so it takes no scheduler.

    Gradients and hypergradients are clamped to ±1. It keeps three tensors for each parameter and no graph.

    Args:
        params: Parameters or parameter groups, as for any torch optimizer.
        lr: The initial learning rate.
        betas: The initial decay rates of the first and the second moment.
        hyper_lr: The learning rate of the second Adam, which trains `lr` and `betas`.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.

    Raises:
        InputError: One of `betas` is not strictly between 0 and 1.
    """

    _deferred: list[_Hyperparameters] | None = None  # by group, inside `defer_host_reads`

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = _ADAM_BETAS,
        hyper_lr: float = 1e-5,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": validate_value("betas", betas, tuple[_Beta, _Beta]),
            "weight_decay": weight_decay,
            "step": 0,
            "hyper_lr": hyper_lr,
            "hyper_m": (0.0,) * _HYPERPARAMETER_COUNT,
            "hyper_v": (_EPSILON,) * _HYPERPARAMETER_COUNT,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the hyperparameters and then the weights. Returns the result of `closure`, if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with self.defer_host_reads() as hyperparameters:
            for group, group_hyperparameters in zip(self.param_groups, hyperparameters, strict=True):
                self._step_group(group, group_hyperparameters)
        return loss

    @contextmanager
    def defer_host_reads(self) -> Iterator[list[_Hyperparameters]]:
        """Keep the learned hyperparameters on the device, so that the steps in the block do not wait for it.

        The parameter groups receive their values when the outermost block ends.
        """
        if self._deferred is not None:
            yield self._deferred
            return
        self._deferred = [_Hyperparameters.from_group(group) for group in self.param_groups]
        try:
            yield self._deferred
        finally:
            for group, hyperparameters in zip(self.param_groups, self._deferred, strict=True):
                hyperparameters.write_to_group(group)
            self._deferred = None

    def _step_group(self, group: dict[str, Any], hyperparameters: _Hyperparameters) -> None:
        gradients = {
            p: torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"] if p.requires_grad
        }
        weight_decay = group["weight_decay"]
        if weight_decay:
            gradients = {p: gradient.add(p, alpha=weight_decay) for p, gradient in gradients.items()}
        hypergradients = self._compute_hypergradients(hyperparameters.values, group["step"], gradients)
        group["step"] += 1
        hyperparameters.take_step(hypergradients, group["hyper_lr"], group["step"])
        self._update_weights(hyperparameters.values, group["step"], gradients)

    def _compute_hypergradients(self, values: Tensor, t: int, gradients: dict[Tensor, Tensor]) -> Tensor:
        """Multiply `gradients` by the last update's derivatives in α, b1 and b2, where β = (tanh b + 1) / 2.

        The moments before that update follow from those after it: m₋ − g = (m − g) / β1, and likewise for v.
        c holds Adam's two bias corrections, and s is the root of the corrected second moment.
        """
        parameters = [p for p in gradients if self.state[p]]
        if not parameters:
            return torch.zeros_like(values)
        alpha = values[0]
        betas = values[1:]
        c = 1 - betas**t
        # Concatenated, since on a GPU a kernel launch for each parameter would dominate the step.
        m, v, g = (torch.cat([self.state[p][key].flatten() for p in parameters]) for key in ("m", "v", "g"))
        s = (v / _convert_scalars(c[1], v)).sqrt_()
        m_coefficients = torch.cat([gradients[p].flatten() for p in parameters]).div_(s + _EPSILON)
        v_coefficients = (m_coefficients * m).div_(s.mul_(s + _EPSILON).clamp_min_(_MIN_DENOMINATOR))
        inner_products = [
            (m_coefficients * m).sum(),
            (v_coefficients * v).sum(),
            (m_coefficients * (m - g)).sum(),
            (v_coefficients * torch.addcmul(v, g, g, value=-1)).sum(),
        ]
        sums, changes = torch.stack(inner_products).to(values.device).to(values.dtype).view(2, 2)
        moment_terms = (changes / betas + t * betas ** (t - 1) * sums / c) * 2 * betas * (1 - betas)
        hypergradients = torch.stack(
            [-sums[0], -alpha * moment_terms[0], alpha * moment_terms[1] / (2 * c[1])]
        )
        return (hypergradients / c[0]).clamp(-_GRADIENT_LIMIT, _GRADIENT_LIMIT)

    def _update_weights(self, values: Tensor, t: int, gradients: dict[Tensor, Tensor]) -> None:
        if not gradients:
            return
        parameters = list(gradients)
        betas = values[1:]
        c = 1 - betas**t
        scalars = torch.cat([betas, 1 - betas, c[1:], -values[:1] / c[:1]])
        beta1, beta2, m_weight, v_weight, c2, step_size = _convert_scalars(scalars, parameters[0])
        g = foreach_clamp_min(list(gradients.values()), -_GRADIENT_LIMIT)
        foreach_clamp_max_(g, _GRADIENT_LIMIT)
        for parameter, clamped_gradient in zip(parameters, g, strict=True):
            state = self.state[parameter]
            if not state:
                state["m"] = torch.zeros_like(parameter)
                state["v"] = torch.full_like(parameter, _EPSILON)
            state["g"] = clamped_gradient
        m = [self.state[parameter]["m"] for parameter in parameters]
        v = [self.state[parameter]["v"] for parameter in parameters]
        foreach_mul_(m, beta1)
        foreach_add_(m, foreach_mul(g, m_weight))
        foreach_mul_(v, beta2)
        foreach_addcmul_(v, foreach_mul(g, v_weight), g)
        denominators = foreach_div(v, c2)
        foreach_sqrt_(denominators)
        foreach_add_(denominators, _EPSILON)
        foreach_addcdiv_(parameters, foreach_mul(m, step_size), denominators)


def _convert_scalars(scalars: Tensor, operand: Tensor) -> Tensor:
    """Return `scalars` on the device and in the dtype of `operand`, but at least in float32."""
    return scalars.to(operand.device, torch.promote_types(operand.dtype, torch.float32))
