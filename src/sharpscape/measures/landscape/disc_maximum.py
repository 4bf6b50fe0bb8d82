"""The ε-sharpness of one plane, from the losses on a grid that is already computed."""

import math
from dataclasses import dataclass

import numpy as np

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.losses.options import BatchNormMode
from sharpscape.measures.sharpness.config import Variant
from sharpscape.measures.sharpness.grid import AUTHORS_DISC_INDICES
from sharpscape.storage.result import Result
from sharpscape.storage.serialization import declare_keys

_COORDINATE_TOLERANCE = 1e-6  # fraction of the radius; covers axes that were stored in float32


@declare_keys(
    "value", "alpha", "beta", "loss", "radius", "points", "batch_norm", omit_if_default=["batch_norm"]
)
@dataclass(frozen=True)
class DiscMaximum(Result):
    """The ε-sharpness of one surface, from its points inside the disc.

    Attributes:
        value: The ε-sharpness.
        alpha: α of the point with the highest loss.
        beta: β of that point.
        loss: The loss at that point.
        radius: The radius of the disc.
        points: The number of points inside the disc.
        batch_norm: That of the surface.
    """

    value: float
    alpha: float
    beta: float
    loss: float
    radius: float
    points: int
    batch_norm: BatchNormMode = "running"

    def format_value(self) -> str:
        """Mark the value as a lower bound if the grid is coarser than the paper's.

        Such a grid has no points on the boundary, where the maximum usually lies.
        """
        prefix = "at least " if self.points < len(AUTHORS_DISC_INDICES) else ""
        return f"{prefix}{self.value:.4g}"

    def __str__(self) -> str:
        statistics = " with batch statistics" if self.batch_norm == "batch" else ""
        return (
            f"ε-sharpness{statistics} at radius {self.radius:g} is {self.format_value()} on this one "
            f"surface, at α = {self.alpha:.3g}, β = {self.beta:.3g} (the highest of {self.points} points)."
        )


def find_disc_maximum(
    alpha: Floats, beta: Floats, loss: Floats, radius: float, variant: Variant
) -> DiscMaximum:
    """Compute ε-sharpness from arrays of one shape. Raises `InputError` unless they span the disc."""
    tolerance = _COORDINATE_TOLERANCE * radius
    distance = np.hypot(alpha, beta)
    extent = min(-alpha.min(), alpha.max(), -beta.min(), beta.max())
    if distance.min() > tolerance or extent < radius - tolerance:
        raise InputError(f"the surface must have a point at the center and reach {radius:g} on all sides")
    if variant == "authors":
        in_disc = alpha**2 + beta**2 <= radius**2
        in_baseline = np.maximum(abs(alpha), abs(beta)) <= radius + tolerance
    else:
        in_disc = distance <= radius + tolerance
        in_baseline = distance == distance.min()
    if in_disc.sum() < 2:
        raise InputError(f"the surface is too coarse: only its center lies within {radius:g}")
    if np.isnan(loss[in_disc | in_baseline]).any():
        raise InputError(f"some points within {radius:g} of the center are not computed yet")
    baseline_loss = float(loss[in_baseline].min())
    if not -1 < baseline_loss < math.inf:
        raise InputError(f"sharpness needs a finite loss above -1 at the center, got {baseline_loss:g}")
    max_index = loss[in_disc].argmax()
    max_loss = float(loss[in_disc][max_index])
    return DiscMaximum(
        value=100 * (max_loss - baseline_loss) / (1 + baseline_loss),
        alpha=float(alpha[in_disc][max_index]),
        beta=float(beta[in_disc][max_index]),
        loss=max_loss,
        radius=radius,
        points=int(in_disc.sum()),
    )
