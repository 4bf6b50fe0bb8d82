"""Squared norms over the parameters with two or more axes. Tied parameters count once."""

from torch import Tensor, nn

_CHUNK_SIZE = 1 << 22  # elements that are copied to float64 at once


def compute_squared_norm(model: nn.Module) -> float:
    """Return Σ‖W‖²."""
    return sum(_sum_squares(weight) for weight in _get_weights(model).values())


def compute_squared_distance(model: nn.Module, initial_model: nn.Module) -> float | None:
    """Return Σ‖W − W₀‖², or None if `initial_model` lacks a W₀ of the shape of some W."""
    initial_weights = _get_weights(initial_model)
    total = 0.0
    for name, weight in _get_weights(model).items():
        if name not in initial_weights or initial_weights[name].shape != weight.shape:
            return None
        total += _sum_squares(weight - initial_weights[name].to(weight.device))
    return total


def _get_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if not nn.parameter.is_lazy(parameter) and parameter.ndim >= 2
    }


def _sum_squares(tensor: Tensor) -> float:
    chunks = tensor.flatten().split(_CHUNK_SIZE)
    return sum(chunk.cpu().abs().double().square().sum().item() for chunk in chunks)
