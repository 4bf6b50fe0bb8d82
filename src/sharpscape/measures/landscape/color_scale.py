"""The scale that the surfaces of one figure share. A value's position on it is called its height."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator
from scipy.interpolate import griddata, interpn
from scipy.spatial import QhullError

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.measures.landscape.config import PlotQuantity
from sharpscape.measures.landscape.panel import Panel

COLOR_MAP = "viridis"

# All are empirical.
_MIN_RATIO_FOR_LOG_SCALE = 30  # of the highest loss to the lowest
_MIN_RANGE = 1e-6  # of the scale of a constant surface
_MIN_DECADES_FOR_LOG_TICKS = 0.7
_MAX_DECADES_FOR_MINOR_TICKS = 2.5  # those at 2 and 5 times a power of ten
_MAX_DECADE_TICK_COUNT = 7
_LINEAR_TICK_COUNT = 6


@dataclass(frozen=True)
class ColorScale:
    quantity: PlotQuantity
    low: float
    high: float
    is_log: bool

    @property
    def label(self) -> str:
        name = "Loss" if self.quantity == "loss" else "Accuracy (%)"
        return f"{name}, log scale" if self.is_log else name

    @property
    def height_limits(self) -> tuple[float, float]:
        return float(self.to_heights(self.low)), float(self.to_heights(self.high))

    def to_heights(self, values: float | Floats) -> Floats:
        """Map values to the scale, and infinity to its top."""
        clipped = np.clip(values, self.low, self.high)
        return np.log10(clipped) if self.is_log else clipped

    def interpolate_heights(self, panel: Panel) -> Floats:
        """Return the heights of a plane's points, interpolating those missing between computed ones."""
        heights = self.to_heights(panel.values)
        is_known = ~np.isnan(heights)
        if is_known.all() or is_known.sum() < 3:  # a triangulation needs three points
            return heights
        points = np.stack([panel.alpha, panel.beta], -1)
        try:
            return griddata(points[is_known], heights[is_known], points, rescale=True)
        except QhullError:  # the computed points are collinear
            return heights

    def lift_labeled_points(self, panel: Panel) -> dict[str, Floats]:
        """Return the 3D position of each labeled checkpoint that has a finite height."""
        positions = {
            label: self.lift_points(panel, point[None])[0]
            for label, point in panel.get_labeled_points().items()
        }
        return {label: position for label, position in positions.items() if np.isfinite(position).all()}

    def lift_points(self, panel: Panel, points: Floats) -> Floats:
        """Append the surface's height to each row (α, β). It is NaN outside the plane's grid."""
        axes = (panel.alpha[:, 0], panel.beta[0])
        return np.column_stack(
            [points, interpn(axes, self.interpolate_heights(panel), points, bounds_error=False)]
        )

    def make_ticks(self) -> tuple[list[float], list[str]]:
        """Return the heights and the labels of round values."""
        low, high = self.height_limits
        decade_count = high - low
        if self.is_log and decade_count > _MIN_DECADES_FOR_LOG_TICKS:
            exponent_step = 1 + decade_count // _MAX_DECADE_TICK_COUNT
            powers = 10.0 ** np.arange(np.floor(low), np.floor(high) + 1, exponent_step)
            mantissas = [1] if decade_count > _MAX_DECADES_FOR_MINOR_TICKS else [1, 2, 5]
            values = np.outer(powers, mantissas).ravel().astype(float)
        else:
            values = np.array(MaxNLocator(_LINEAR_TICK_COUNT).tick_values(self.low, self.high))
        values = values[(self.low <= values) & (values <= self.high)]
        return self.to_heights(values).tolist(), [f"{value:g}" for value in values]


def fit_color_scale(panels: Sequence[Panel], quantity: PlotQuantity, log: bool | None) -> ColorScale:
    """Return the scale that spans the panels' finite values. If `log` is None, their range decides."""
    values = np.concatenate([panel.values.ravel() for panel in panels])
    finite_values = values[np.isfinite(values)]
    low = float(finite_values.min()) if len(finite_values) else 1.0
    high = float(finite_values.max()) if len(finite_values) else 1.0
    if log and low <= 0:
        raise InputError(f"a logarithmic scale needs values above zero, but the lowest is {low:g}")
    if log is None:
        log = quantity == "loss" and 0 < _MIN_RATIO_FOR_LOG_SCALE * low < high
    if high == low:
        high = low + max(abs(low) / 10, _MIN_RANGE)
    return ColorScale(quantity, low, high, log)
