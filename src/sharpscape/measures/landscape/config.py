"""The options of `landscape`. Commands import this module, so it must not import torch."""

from typing import Annotated, Literal

from pydantic import Field

from sharpscape.core.validation import Integer, PositiveFloat, SampleSize
from sharpscape.engine.execution import Normalization
from sharpscape.measures.options import BatchNormConfig, Flag

SurfaceKind = Literal["random", "given", "checkpoints", "hessian", "trajectory", "imported"]
PlotStyle = Literal["contour", "3d"]
PlotQuantity = Literal["loss", "accuracy"]
Hdf5Split = Literal["train", "test"]

DEFAULT_RADIUS = 1.0  # along random or given directions
MAX_POINT_COUNT = 501  # along one axis


class LandscapeConfig(BatchNormConfig):
    """The options of `landscape`."""

    radius: PositiveFloat | None = Field(default=None, description="Each axis spans this distance from 0.")
    points: Annotated[Integer, Field(ge=2, le=MAX_POINT_COUNT)] = Field(
        default=21, description="Number of points along each axis."
    )
    line: Flag = Field(default=False, description="Use one direction instead of two.")
    normalization: Normalization = Field(default="filter", description="Scaling of random directions.")
    examples: SampleSize | None = Field(default=None, description="Use a random sample of this size.")

    @property
    def direction_count(self) -> int:
        return 1 if self.line else 2


DEFAULTS = LandscapeConfig()
