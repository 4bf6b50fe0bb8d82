"""The options that several measures share. Commands import this module, so it must not import torch."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from sharpscape.core.validation import Config, Float, Seed
from sharpscape.losses.options import BatchNormMode

STATE_FILE_SUFFIX = ".safetensors"  # of the `out` of an iterative measure


def _convert_layers(layers: object) -> object:
    if isinstance(layers, str):
        return (layers,)
    if isinstance(layers, Iterable):
        return tuple(str(layer) for layer in layers)  # the layers of a Sequential may be given as integers
    return layers


def _convert_none_to_false(flag: object) -> object:
    return False if flag is None else flag


def create_tolerance_validator(minimum: float) -> AfterValidator:
    """Return the validator of a relative tolerance. Its message covers a value given as a percentage."""

    def validate_tolerance(value: float, info: ValidationInfo) -> float:
        if not minimum <= value < 1:
            raise ValueError(
                f"{info.field_name} must be a fraction from {minimum:g} to below 1 (0.1 means ±10%), "
                f"got {value:g}"
            )
        return value

    return AfterValidator(validate_tolerance)


Flag = Annotated[bool, BeforeValidator(_convert_none_to_false)]
LayerPatterns = Annotated[tuple[str, ...] | None, BeforeValidator(_convert_layers)]
# The half-width of a confidence interval, as a fraction of the value. The cost grows as 1 / tolerance².
IntervalTolerance = Annotated[Float, create_tolerance_validator(minimum=0.001)]


class MeasureConfig(Config):
    """Base class of the built-in measures' options.

    Each field holds the default, the limits and the help text of one option, for the Python call, the
    command and the study file.
    """

    seed: Seed = Field(default=0, description="Seed of all random draws.")
    layers: LayerPatterns = Field(default=None, description="Perturb only these layers.")
    trainable_only: Flag = Field(default=False, description="Perturb only the parameters that are trained.")

    def get_selection_identity(self) -> dict[str, object]:
        """Return the options that restrict the measure to a part of the model, for a hash or a record."""
        identity: dict[str, object] = {} if self.layers is None else {"layers": self.layers}
        if self.trainable_only:
            identity["trainable_only"] = True
        return identity

    def format_selection(self) -> str:
        """Return a phrase for the selected part of the model, or an empty string for all of it."""
        parts = ["trainable parameters"] if self.trainable_only else []
        if self.layers is not None:
            parts.append(", ".join(self.layers))
        return " in ".join(parts)


class BatchNormConfig(MeasureConfig):
    """Base class of the options of a measure that has `batch_norm`."""

    batch_norm: BatchNormMode = Field(
        default="running", description="Batch norm uses its running statistics, or those of each batch."
    )

    def get_batch_norm_identity(self) -> dict[str, object]:
        """Return `batch_norm` for a hash or a record. Those of the default have no such key."""
        return {} if self.batch_norm == "running" else {"batch_norm": self.batch_norm}
