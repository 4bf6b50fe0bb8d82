"""The options of ε-sharpness. Commands import this module, so it must not import torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sharpscape.core.validation import Integer, PositiveFloat, PositiveInteger
from sharpscape.engine.execution import Precision
from sharpscape.measures.options import BatchNormConfig, Flag, IntervalTolerance

Variant = Literal["standard", "authors"]

DEFAULT_TOLERANCE = 0.1  # applies unless `planes` is given
MAX_PLANE_COUNT = 100_000
MIN_EXAMPLE_COUNT = 16  # in the sample of one plane; empirical
MAX_EXAMPLE_COUNT = 2**62  # fits in NumPy's int64


class SharpnessConfig(BatchNormConfig):
    """The options of `sharpness`, for one radius."""

    tolerance: IntervalTolerance | None = Field(
        default=None, description="Relative half-width of the 95% confidence interval: 0.1 means ±10%."
    )
    planes: Annotated[PositiveInteger, Field(le=MAX_PLANE_COUNT)] | None = Field(
        default=None, description="Measure this many planes, each on all the data."
    )
    examples: Annotated[Integer, Field(ge=MIN_EXAMPLE_COUNT, le=MAX_EXAMPLE_COUNT)] | None = Field(
        default=None, description="With `planes`: the size of each plane's random sample."
    )
    exhaustive: Flag = Field(
        default=False, description="With `planes`: evaluate every point on all the data."
    )
    radius: PositiveFloat = Field(default=0.25, description="Radius of the disc.")
    variant: Variant = Field(
        default="standard", description="authors follows the paper's code: the rise from the lowest point."
    )
    time_budget: PositiveFloat | None = Field(
        default=None, description="Seconds for each model. Two planes are measured in any case."
    )
    precision: Precision = Field(
        default="mixed",
        description="mixed reports float32; tf32 and bfloat16 are faster on a GPU, and less exact.",
    )

    @property
    def effective_tolerance(self) -> float:
        return DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.planes is not None and self.tolerance is not None:
            raise ValueError(
                f"pass either planes or tolerance, got planes={self.planes} and tolerance={self.tolerance:g}"
            )
        requires_all_data = self.exhaustive or self.variant == "authors"
        if self.planes is None and requires_all_data:
            raise ValueError("exhaustive and variant='authors' need a number of planes, such as planes=3")
        if self.examples is not None and (self.planes is None or requires_all_data):
            raise ValueError(
                f"examples={self.examples} requires planes, such as planes=12, and cannot be combined with "
                "tolerance, exhaustive or variant='authors'"
            )
        return self


DEFAULTS = SharpnessConfig()
