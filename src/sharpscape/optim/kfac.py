"""Kronecker-factored approximate curvature (Martens and Grosse 2015; Grosse and Martens 2016)."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim import Optimizer

from sharpscape.core.errors import InputError
from sharpscape.core.fallbacks import Fallback, report_fallback
from sharpscape.core.random_state import derive_seed
from sharpscape.core.validation import PositiveFloat, PositiveInteger, validate_value
from sharpscape.optim import kfac_factors
from sharpscape.optim.kfac_factors import Layer, Likelihood


class _Hook:
    """A hook that does not keep the optimizer alive, and that does nothing in a copied or pickled model.

    Users' pickled models refer to this class by name, so it cannot be renamed or moved.
    """

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._reference = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *arguments: Any) -> Any:
        method = None if self._reference is None else self._reference()
        return None if method is None else method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _LayerCall(NamedTuple):
    layer: Layer
    input_factor: Tensor
    output_edge: GradientEdge


class KFAC(Optimizer):
    """K-FAC as a torch optimizer. Hooks on the model estimate the factors during its forward pass.

    Linear and convolutional layers are preconditioned, and all other parameters get SGD with momentum.
    `close()` removes the hooks, as does garbage collection of the optimizer. A copy of the optimizer
    registers hooks on its copy of the model.

    Args:
        model: The model to train. It must be called directly, in train mode.
        lr: The learning rate.
        momentum: The momentum of the preconditioned updates.
        weight_decay: The coefficient of the L2 penalty, which is added to the gradient.
        params: Parameters or parameter groups. The default is all parameters of `model`.
        likelihood: The meaning of the model's output: the logits of cross-entropy ("categorical") or of
            binary cross-entropy ("bernoulli"), or the mean under a squared error ("gaussian").
        damping: The Tikhonov damping of the Fisher matrix, which is split between the two factors.
        kl_limit: The bound on the change in the model's predictions that one step makes.
        decay: The decay rate of the factors' running averages.
        refresh: The number of steps between updates of the factors.
        invert: The number of steps between updates of their inverses.
        seed: The seed for the sampled labels and rows.

    Attributes:
        fallbacks: One record if a Cholesky factorization failed, and otherwise empty.

    Raises:
        InputError: `likelihood`, `damping`, `kl_limit`, `decay`, `refresh` or `invert` is invalid.
    """

    fallbacks: tuple[Fallback, ...] = ()

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        params: Iterable[Any] | None = None,
        likelihood: Likelihood = "categorical",
        damping: float = 1e-3,
        kl_limit: float = 1e-3,
        decay: float = 0.95,
        refresh: int = 10,
        invert: int = 100,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "step": 0,
            "damping": validate_value("damping", damping, PositiveFloat),
            "kl_limit": validate_value("kl_limit", kl_limit, PositiveFloat),
            "decay": validate_value("decay", decay, PositiveFloat),
            "refresh": validate_value("refresh", refresh, PositiveInteger),
            "invert": validate_value("invert", invert, PositiveInteger),
            "likelihood": validate_value("likelihood", likelihood, Likelihood),
            "seed": seed,
        }
        super().__init__(model.parameters() if params is None else params, defaults)
        trained = {p for group in self.param_groups for p in group["params"] if p.requires_grad}
        # The weight of each preconditioned layer, and its bias if that is trained too.
        self._layer_parameters: dict[Any, list[Tensor]] = {
            layer: [p for p in (layer.weight, layer.bias) if p is not None and p in trained]
            for layer in model.modules()
            if isinstance(layer, Layer) and kfac_factors.has_factors(layer) and layer.weight in trained
        }
        self._model = model
        self._generator = torch.Generator()
        # (A, G) of each forward pass since the last step; several if gradients are accumulated.
        self._estimates: dict[Layer, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._register_hooks()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_model": self._model,
            "_layer_parameters": self._layer_parameters,
            "_generator": self._generator,
            "_estimates": self._estimates,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" in state:  # `load_state_dict` calls this too, without the model
            self._register_hooks()

    def _register_hooks(self) -> None:
        self._is_recording = False
        self._calls: list[_LayerCall] = []  # of the current forward pass
        handles = [
            *(layer.register_forward_hook(_Hook(self._record_call)) for layer in self._layer_parameters),
            self._model.register_forward_pre_hook(_Hook(self._start_recording)),
            self._model.register_forward_hook(_Hook(self._estimate_factors)),
        ]
        self.close = weakref.finalize(self, lambda: [handle.remove() for handle in handles])

    @property
    def _settings(self) -> dict[str, Any]:
        """The step count and K-FAC's settings. They are in the first group, and so in the state dict."""
        return self.param_groups[0]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the result of `closure`, if any.

        Raises:
            InputError: The hooks saw no forward pass before the first step.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        step = self._settings["step"]
        if step == 0 and self._layer_parameters and not self._estimates:
            raise InputError(
                "K-FAC saw no forward pass; call model(...) itself, in train mode, before the step"
            )
        self._update_factors(update_inverses=step % self._settings["invert"] == 0)
        groups = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None}
        updates = {p: p.grad.add(p, alpha=group["weight_decay"]) for p, group in groups.items()}
        updates |= self._compute_natural_gradients(updates, groups)
        for parameter, group in groups.items():
            state = self.state[parameter]
            if "velocity" not in state:
                state["velocity"] = torch.zeros_like(parameter)
            state["velocity"].mul_(group["momentum"]).add_(updates[parameter])
            parameter.sub_(state["velocity"], alpha=group["lr"])
        self._settings["step"] += 1
        return loss

    def _compute_natural_gradients(
        self, gradients: dict[Tensor, Tensor], groups: dict[Tensor, dict[str, Any]]
    ) -> dict[Tensor, Tensor]:
        """Precondition the gradients of the layers that have inverses, and scale them down to `kl_limit`."""
        natural_gradients: dict[Tensor, Tensor] = {}
        kl_terms = []
        for parameters in self._layer_parameters.values():
            if "inverse_a" not in self.state[parameters[0]] or not all(p in gradients for p in parameters):
                continue
            preconditioned = self._precondition_layer(parameters, gradients)
            for parameter, natural_gradient in zip(parameters, preconditioned, strict=True):
                natural_gradients[parameter] = natural_gradient
                kl_terms.append(
                    (natural_gradient * gradients[parameter]).sum() * groups[parameter]["lr"] ** 2
                )
        if kl_terms:
            kl_limit = self._settings["kl_limit"]
            scale = (kl_limit / torch.stack(kl_terms).sum().clamp_min(kl_limit)).sqrt()
            for natural_gradient in natural_gradients.values():
                natural_gradient.mul_(scale)
        return natural_gradients

    def _precondition_layer(self, parameters: list[Tensor], gradients: dict[Tensor, Tensor]) -> list[Tensor]:
        """Return G⁻¹ [weight gradient, bias gradient] A⁻¹, in the shapes of `parameters`."""
        state = self.state[parameters[0]]
        matrices = [gradients[p].reshape(*state["inverse_g"].shape[:2], -1) for p in parameters]
        product = state["inverse_g"] @ torch.cat(matrices, -1) @ state["inverse_a"]
        blocks = product.split([matrix.shape[-1] for matrix in matrices], -1)
        return [block.reshape(p.shape) for block, p in zip(blocks, parameters, strict=True)]

    def _update_factors(self, update_inverses: bool) -> None:
        finite_estimates = self._pop_finite_estimates()
        for layer, parameters in self._layer_parameters.items():
            state = self.state[parameters[0]]
            estimates = finite_estimates[layer]
            if estimates:
                for key, factors in zip(("a", "g"), zip(*estimates, strict=True), strict=True):
                    mean = sum(factors[1:], factors[0]).div_(len(factors))
                    state[key] = state[key].lerp_(mean, 1 - self._settings["decay"]) if key in state else mean
            if "a" in state and (update_inverses or "inverse_a" not in state):
                self._update_inverses(state)

    def _pop_finite_estimates(self) -> dict[Layer, list[tuple[Tensor, Tensor]]]:
        """Return the estimates, without those of steps that a gradient scaler skipped for overflow."""
        entries = [(layer, a, g) for layer, estimates in self._estimates.items() for a, g in estimates]
        self._estimates.clear()
        finite_estimates = defaultdict(list)
        if entries:
            flags = [a.isfinite().all() & g.isfinite().all() for _, a, g in entries]
            are_finite = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
            for layer, a, g in compress(entries, are_finite):
                finite_estimates[layer].append((a, g))
        return finite_estimates

    def _update_inverses(self, state: dict[str, Tensor]) -> None:
        damping = self._settings["damping"]
        inverses = kfac_factors.compute_damped_inverses(state["a"], state["g"], damping)
        state["inverse_a"] = inverses.inverse_a
        state["inverse_g"] = inverses.inverse_g
        if not inverses.is_positive_definite and not self.fallbacks:
            cause = f"a factor is not positive definite at step {self._settings['step']}, damping={damping}"
            self.fallbacks = (
                report_fallback("cholesky", "K-FAC inverts a factor by LU decomposition", cause),
            )

    def _start_recording(self, model: nn.Module, inputs: Any) -> None:
        step = self._settings["step"]
        is_refresh_step = step % self._settings["refresh"] == 0
        self._is_recording = is_refresh_step and model.training and torch.is_grad_enabled()
        self._calls.clear()
        if self._is_recording and not self._estimates:
            # The seed depends on the step, so that a restored state dict resumes exactly.
            self._generator.manual_seed(derive_seed(self._settings["seed"], step))

    def _record_call(self, layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if not (self._is_recording and inputs and output.requires_grad and output.numel()):
            return None
        has_bias = len(self._layer_parameters[layer]) > 1
        with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
            input_factor = kfac_factors.compute_input_factor(layer, inputs[0], has_bias, self._generator)
        output = output.clone()  # an in-place operation on a view would bypass the view's gradient edge
        self._calls.append(_LayerCall(layer, input_factor, get_gradient_edge(output)))
        return output

    def _estimate_factors(self, model: nn.Module, inputs: Any, output: Any) -> None:
        """Backpropagate a sampled gradient from the model's output, which gives each recorded call its G."""
        calls = self._calls
        self._calls = []
        self._is_recording = False
        if not calls:
            return
        logits, class_axis = kfac_factors.find_logits(output)
        logit_gradient = kfac_factors.sample_logit_gradient(
            logits, class_axis, self._settings["likelihood"], self._generator
        )
        with torch.autocast(logits.device.type, enabled=False):
            edges = [call.output_edge for call in calls]
            gradients = torch.autograd.grad(
                logits, edges, logit_gradient.to(logits.dtype), retain_graph=True, allow_unused=True
            )
            call_counts = Counter(call.layer for call in calls)  # a layer that runs twice has twice the rows
            for (layer, input_factor, _), gradient in zip(calls, gradients, strict=True):
                if gradient is not None:
                    output_factor = kfac_factors.compute_output_factor(layer, gradient, self._generator)
                    self._estimates[layer].append((input_factor, output_factor * call_counts[layer]))
