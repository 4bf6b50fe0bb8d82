"""The selection of the parameters that a measure perturbs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol, Self

from torch import nn

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.tensor_names import normalize_name

Layers = str | Sequence[str | int] | None


class SelectionConfig(Protocol):
    """The validated options of a measure."""

    @property
    def layers(self) -> Layers: ...

    @property
    def trainable_only(self) -> bool: ...


class Selection(NamedTuple):
    """The options `layers` and `trainable_only` of a measure. A tensor must satisfy both."""

    layers: Layers = None
    trainable_only: bool = False

    @classmethod
    def from_config(cls, config: SelectionConfig) -> Self:
        return cls(config.layers, config.trainable_only)

    def select_names(self, model: nn.Module, names: Iterable[str]) -> list[str]:
        """Return the selected `names` of the model's tensors. Raises InputError if there are none."""
        names = select_tensor_names(names, self.layers)
        if not self.trainable_only:
            return names
        parameters = dict(model.named_parameters())
        # Buffers stay, since batch norm's statistics move between checkpoints.
        names = [name for name in names if name not in parameters or parameters[name].requires_grad]
        if parameters.keys().isdisjoint(names):
            raise InputError(
                "trainable_only selects no weights to move, since they all have requires_grad=False; "
                "name them in layers instead, such as layers='*lora_*'"
            )
        return names


ALL_PARAMETERS = Selection()


def select_tensor_names(names: Iterable[str], layers: Layers) -> list[str]:
    """Return the `names` that `layers` selects, in their order.

    Each entry of `layers` is the name of a module or of a tensor, or a pattern with *.

    Raises:
        InputError: `layers` is empty, or an entry selects nothing.
    """
    names = list(names)
    if layers is None:
        return names
    patterns = [layers] if isinstance(layers, str) else layers
    selected_names: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if _is_in_layer(name, pattern)}
        if not matches:
            module_names = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            suggestion = format_suggestion(str(pattern), module_names)
            raise InputError(f"no layer with weights to move is named {pattern!r}; {suggestion}")
        selected_names |= matches
    if not selected_names:
        raise InputError("the list of layers is empty")
    return [name for name in names if name in selected_names]


def _is_in_layer(name: str, pattern: str | int) -> bool:
    """Match `name` with and without the components that wrappers such as `checkpoint_wrapper` insert."""
    return any(
        fnmatchcase(spelling, f"{pattern}") or fnmatchcase(spelling, f"{pattern}.*")
        for spelling in (name, normalize_name(name))
    )


def freeze_layers(model: nn.Module, rate_factors: Mapping[str, float]) -> nn.Module:
    """Clear `requires_grad` where a recipe's `rate_factors` are 0, so that `trainable_only` follows them."""
    parameters = dict(model.named_parameters())
    for name, factor in resolve_rate_factors(parameters, rate_factors).items():
        if not factor:
            parameters[name].requires_grad_(False)
    return model


def resolve_rate_factors(names: Collection[str], rate_factors: Mapping[str, float]) -> dict[str, float]:
    """Return the factor of each parameter that one of the layers in `rate_factors` contains."""
    return {
        name: factor for layer, factor in rate_factors.items() for name in select_tensor_names(names, layer)
    }
