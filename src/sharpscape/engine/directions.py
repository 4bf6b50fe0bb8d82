"""Random filter-normalized directions in a model's weight space (Li et al. 2018)."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sharpscape.core.errors import InputError
from sharpscape.core.models import require_local_weights, require_model
from sharpscape.core.random_state import CPU
from sharpscape.core.validation import Seed, validate_value
from sharpscape.engine.execution import Normalization
from sharpscape.engine.selection import ALL_PARAMETERS, Layers, Selection

Direction = dict[str, Tensor]

_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_MIN_NORM = 1e-30  # prevents a division by zero


def directions(
    model: nn.Module,
    seed: int = 0,
    *,
    normalization: Normalization = "filter",
    layers: Layers = None,
    trainable_only: bool = False,
) -> tuple[Direction, Direction]:
    """Return the directions δ and η of the plane with this seed.

    Both are Gaussian. They are drawn on the CPU, so a seed gives the same plane on every device.

    Args:
        model: The model whose weights set the scale of the directions.
        seed: The seed of the plane, such as `Plane.seed`.
        normalization: "filter" scales each filter to the norm of the same filter of the model, "layer"
            does that for each whole tensor, and "none" scales nothing.
        layers: Names of modules or parameters, or patterns with *, to limit the directions to.
        trainable_only: Limit them to the parameters with `requires_grad`.

    Returns:
        Two dicts from each parameter's name to a tensor on its device. The tensor is zero for a parameter
            that has fewer than two axes or is not selected.

    Raises:
        InputError: An argument is invalid, or the model has no parameter with two or more axes.
    """
    require_model(model)
    require_local_weights(model)
    weights = dict(model.named_parameters())

    def fill_direction(direction: Direction) -> Direction:
        return {
            name: direction[name].to(weight.device) if name in direction else torch.zeros_like(weight)
            for name, weight in weights.items()
        }

    selection = Selection(layers, validate_value("trainable_only", trainable_only, bool))
    delta, eta = DirectionSampler(model, weights, normalization, selection).draw_plane(seed)
    return fill_direction(delta), fill_direction(eta)


class _FilterLayout(NamedTuple):
    """A weight viewed as (groups, inputs, filters, rest), in which a filter is [group, :, filter, :]."""

    view_shape: tuple[int, ...]
    filter_norms: Tensor


class DirectionSampler:
    """Draws planes through `weights`, whose filter norms it computes once.

    An unselected parameter's entries are drawn and discarded, so that the others do not depend on the
    selection. A frozen one is skipped, so that an adapter's planes do not take the time of its base model's,
    unless `draws_frozen` requests the planes of release 0.1.0.

    Attributes:
        names: The parameters that the directions move.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        normalization: Normalization = "filter",
        selection: Selection = ALL_PARAMETERS,
        draws_frozen: bool = False,
    ) -> None:
        self._normalization = validate_value("normalization", normalization, Normalization)
        transposed_group_counts = _find_transposed_weights(model)
        candidates = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.ndim >= 2 and parameter.is_floating_point() and parameter.numel()
        }
        if not candidates:
            raise InputError("the model has no parameter with two or more axes, so no weight would move")
        self.names = tuple(selection.select_names(model, candidates))
        self._drawn_shapes = {
            name: parameter.shape
            for name, parameter in candidates.items()
            if name in self.names or parameter.requires_grad or draws_frozen
        }
        self._layouts: dict[str, _FilterLayout] = {}
        for name in self.names:
            weight = weights[name].detach()
            group_count = transposed_group_counts.get(id(candidates[name]))
            if normalization != "filter":
                view_shape = (1, 1, 1, -1)
            elif group_count:
                view_shape = (group_count, weight.shape[0] // group_count, weight.shape[1], -1)
            else:
                view_shape = (1, 1, weight.shape[0], -1)
            cpu_weight = weight.to("cpu", torch.promote_types(weight.dtype, torch.float32))
            filter_norms = _compute_filter_norms(cpu_weight.reshape(view_shape))
            self._layouts[name] = _FilterLayout(view_shape, filter_norms)

    def draw_plane(self, seed: int, device: torch.device = CPU) -> tuple[Direction, Direction]:
        """Return the two directions of the plane with this seed. The CPU holds one tensor at a time."""
        generator = torch.Generator().manual_seed(validate_value("seed", seed, Seed))
        return self._draw_direction(generator, device), self._draw_direction(generator, device)

    def _draw_direction(self, generator: torch.Generator, device: torch.device) -> Direction:
        direction = {}
        for name, shape in self._drawn_shapes.items():
            noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            if name not in self._layouts:
                continue
            view_shape, filter_norms = self._layouts[name]
            noise = noise.to(filter_norms.dtype).view(view_shape)
            if self._normalization != "none":
                noise *= filter_norms / _compute_filter_norms(noise).clamp_min(_MIN_NORM)
            direction[name] = noise.view(shape).to(device)
        return direction


def _compute_filter_norms(filters: Tensor) -> Tensor:
    return torch.linalg.vector_norm(filters, dim=(1, 3), keepdim=True)


def _find_transposed_weights(model: nn.Module) -> dict[int, int]:
    """Return the group count of each weight whose output units lie along axis 1, by the weight's id."""
    group_counts = {}
    for module in model.modules():
        is_gpt2_linear = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
        if isinstance(module, _TRANSPOSED_CONVOLUTIONS) or is_gpt2_linear:
            for parameter in module.parameters():
                group_counts[id(parameter)] = getattr(module, "groups", 1)
    return group_counts
