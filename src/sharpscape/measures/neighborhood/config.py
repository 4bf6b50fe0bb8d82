"""The options of `adaptive_sharpness` and `keskar_sharpness`. This module must not import torch."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from sharpscape.core.validation import PositiveFloat, PositiveInteger, SampleSize
from sharpscape.losses.options import LogitNormalization
from sharpscape.measures.options import MeasureConfig

Case = Literal["worst", "average"]
Norm = Literal["inf", "l2"]

BoundedCount = Annotated[PositiveInteger, Field(le=100_000)]

_NORM_LABELS = {"inf": "L∞", "l2": "L2"}

# From the ranges that Andriushchenko et al. (2023) use for ResNets.
_DEFAULT_WORST_CASE_RHO = {"inf": 0.002, "l2": 0.5}
_DEFAULT_AVERAGE_CASE_RHO = 0.1


def _validate_normalization(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(False if value is None else value)
    except ValidationError:
        raise ValueError(f"normalize_logits must be true, false or 'l2', got {value!r}") from None


class AdaptiveConfig(MeasureConfig):
    """The options of `adaptive_sharpness`."""

    case: Case = Field(default="worst", description="The largest or the mean rise in loss.")
    rho: PositiveFloat | None = Field(
        default=None, description="Size of the perturbation, relative to each parameter's magnitude."
    )
    norm: Norm = Field(default="inf", description="Norm that bounds the worst-case perturbation.")
    examples: SampleSize | None = Field(default=1024, description="Sample size of the worst case.")
    group_size: BoundedCount = Field(default=128, description="Examples that share one perturbation.")
    steps: BoundedCount = Field(default=20, description="Projected ascent steps of the worst case.")
    draws: BoundedCount = Field(default=100, description="Pairs of perturbations of the average case.")
    normalize_logits: Annotated[LogitNormalization, WrapValidator(_validate_normalization)] = Field(
        default=False,
        description="Divide logits by their standard deviation, or with l2 by their centered norm.",
    )

    @property
    def effective_rho(self) -> float:
        if self.rho is not None:
            return self.rho
        return _DEFAULT_WORST_CASE_RHO[self.norm] if self.case == "worst" else _DEFAULT_AVERAGE_CASE_RHO

    def format_label(self) -> str:
        label = f"adaptive {self.case}-case sharpness at ρ = {self.effective_rho:g}"
        return f"{label} in {_NORM_LABELS[self.norm]}" if self.case == "worst" else label


class KeskarConfig(MeasureConfig):
    """The options of `keskar_sharpness`."""

    epsilon: PositiveFloat = Field(default=1e-3, description="Size of the box |δ| ≤ epsilon · (|w| + 1).")
    steps: BoundedCount = Field(default=10, description="Projected ascent steps.")
    examples: SampleSize | None = Field(default=None, description="Use a random sample of this size.")

    def format_label(self) -> str:
        return f"Keskar's sharpness at ε = {self.epsilon:g}"


ADAPTIVE_DEFAULTS = AdaptiveConfig()
KESKAR_DEFAULTS = KeskarConfig()
