"""The options of `hessian`. Commands import this module, so it must not import torch."""

from typing import Annotated

from pydantic import Field

from sharpscape.core.validation import Float, PositiveInteger, SampleSize
from sharpscape.measures.options import (
    Flag,
    IntervalTolerance,
    MeasureConfig,
    create_tolerance_validator,
)

MAX_EIGENVALUE_COUNT = 100
DENSITY_STEP_COUNT = 50  # Lanczos steps, each one pass over the examples; empirical


class HessianConfig(MeasureConfig):
    """The options of `hessian`."""

    top: Annotated[PositiveInteger, Field(le=MAX_EIGENVALUE_COUNT)] = Field(
        default=1, description="Number of largest eigenvalues to find."
    )
    trace: Flag = Field(default=True, description="Estimate the trace, also by layer.")
    density: Flag = Field(
        default=False, description=f"Estimate the spectral density, which costs {DENSITY_STEP_COUNT} passes."
    )
    # A residual of 1% bounds the error by 1%, but where the two largest eigenvalues are close, one run in
    # twenty then converges to the second.
    tolerance: Annotated[Float, create_tolerance_validator(minimum=1e-6)] = Field(
        default=2e-4, description="Maximum residual of each eigenvalue, as a fraction of it."
    )
    trace_tolerance: IntervalTolerance = Field(
        default=0.1, description="Relative half-width of the trace's 95% confidence interval."
    )
    examples: SampleSize | None = Field(default=None, description="Use a random sample of this size.")


DEFAULTS = HessianConfig()
